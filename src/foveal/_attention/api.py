"""The public functions of attention."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from .._runtime import autocast_inputs
from . import checks, shortcut
from .dispatch import Explanation, explanation
from .dropout import with_fresh_dropout
from .op import attend, in_public_layout
from .problem import MAX_LENGTH, Operands, Options
from .sequences import Packed, Padded, Paged


@overload
def attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Any) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Any) -> Any: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    sink_tokens: int = 0,
    chunk: int | None = None,
    align: str = "bottom_right",
    mask: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sink_logits: Tensor | None = None,
    dropout_p: float = 0.0,
    descale: tuple[Tensor | None, Tensor | None, Tensor | None] | None = None,
    sequences: Packed | Padded | Paged | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Exact attention over tensors of shape `(batch, length, heads, dim)`, in memory linear in the length.

    K and V may have fewer heads than Q, and V its own dim. A score is scaled, then capped, then gets ALiBi and
    the bias, then is masked. Dropout follows the softmax. A query that sees no key has output 0 and LSE `-inf`.

    Args:
        causal: Query `i`, which sits on key `d`, sees keys `j <= d`.
        window: `(left, right)`: keys `d - left <= j <= d + right`. `None` is unbounded.
        sink_tokens: So many first keys escape the window's left bound.
        chunk: Keys with `j // chunk == d // chunk`.
        align: `"bottom_right"`: `d = i + Lk - Lq`, from each sequence's real lengths. `"top_left"`: `d = i`.
        mask: Boolean, True where visible. Broadcasts to `(batch, heads, Lq, Lk)`.
        scale: By default, `dim ** -0.5`.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        bias: Added to the scores, and differentiable. Broadcasts as `mask` does.
        alibi_slopes: `(heads,)` or `(batch, heads)`: adds `-slope * abs(d - j)`.
        sink_logits: `(heads,)`, differentiable: one more logit in the denominator, with no value.
        dropout_p: The share of probabilities dropped, by PyTorch's generator.
        descale: Non-negative factors for fp8 `(q, k, v)`, each fp32 `(batch, kv heads)` or `None`.
        sequences: How the batch holds sequences of different lengths.
        return_lse: Also return each row's log-sum-exp, `(batch, heads, Lq)` or packed `(heads, tokens)`.
            It is differentiable.
        deterministic: Make gradients equal bit for bit from run to run. By default, as
            `torch.are_deterministic_algorithms_enabled()` says.
        backend: `"hopper"`, `"triton"` or `"torch"`, which then runs or raises. By default, the fastest that can.
    """
    settings = (causal, window, sink_tokens, chunk, align, scale, softcap, dropout_p, deterministic, backend)
    plain = mask is None and bias is None and alibi_slopes is None and sink_logits is None and descale is None
    plain = plain and sequences is None
    if plain and (result := shortcut.repeat(q, k, v, settings)) is not None:
        return (result[0], result[1]) if return_lse else result[0]

    operands = with_scores(with_layout(q, k, v, sequences), mask, bias, alibi_slopes, sink_logits, descale)
    longest = getattr(sequences, "max_seqlen_q", None)
    options = checked_options(operands, *settings[:-2], longest, deterministic, backend)
    out, lse = in_public_layout(operands, *attend(with_fresh_dropout(operands, options), options))
    if plain:
        shortcut.remember(operands, options, settings, out.requires_grad)
    return (out, lse) if return_lse else out


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Explanation:
    """Say which backend `attention(q, k, v, **options)` would run on, and why not on each other one."""
    return explanation(*normalised(q, k, v, **options))


def normalised(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sink_logits: Tensor | None = None,
    descale: Any = None,
    sequences: Packed | Padded | Paged | None = None,
    return_lse: bool = False,
    **options: Any,
) -> tuple[Operands, Options]:
    """The records that `attention` makes of its arguments, less the dropout keys."""
    operands = with_scores(with_layout(q, k, v, sequences), mask, bias, alibi_slopes, sink_logits, descale)
    return operands, checked_options(operands, max_seqlen_q=getattr(sequences, "max_seqlen_q", None), **options)


def with_layout(q: Tensor, k: Tensor, v: Tensor, sequences: Packed | Padded | Paged | None) -> Operands:
    checks.check_tensors(q, k, v)
    q, k, v = autocast_inputs(q, k, v)
    return checks.laid_out(q, k, v, sequences)


def with_scores(
    operands: Operands,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sink_logits: Tensor | None = None,
    descale: Any = None,
) -> Operands:
    if mask is None and bias is None and alibi_slopes is None and sink_logits is None and descale is None:
        return operands
    q_descale, k_descale, v_descale = checks.checked_descale(descale, operands)
    return operands._replace(
        mask=checks.checked_score_grid("mask", mask, (torch.bool,), operands),
        bias=checks.checked_score_grid("bias", bias, checks.FLOATS, operands),
        alibi_slopes=checks.checked_slopes(alibi_slopes, operands),
        sink_logits=checks.checked_sink_logits(sink_logits, operands),
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
    )


def checked_options(
    operands: Operands,
    causal: bool = False,
    window: Any = None,
    sink_tokens: int = 0,
    chunk: int | None = None,
    align: str = "bottom_right",
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    max_seqlen_q: int | None = None,
    deterministic: bool | None = None,
    backend: str | None = None,
) -> Options:
    left, right = checks.checked_window(causal, window)
    checks.check_count("sink_tokens", sink_tokens, 0)
    if chunk is not None:
        checks.check_count("chunk", chunk, 1)
    if max_seqlen_q is not None:
        checks.check_count("max_seqlen_q", max_seqlen_q, 0)
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"align must be 'bottom_right' or 'top_left', got {align!r}")
    if softcap is not None and checks.checked_real("softcap", softcap) <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    if not 0 <= checks.checked_real("dropout_p", dropout_p) <= 1:
        raise ValueError(f"dropout_p must lie between 0 and 1, got {dropout_p}")
    if backend is not None and backend not in checks.BACKENDS:
        raise ValueError(f"backend must be one of {checks.BACKENDS} or None, got {backend!r}")
    return Options(
        operands.q.shape[3] ** -0.5 if scale is None else checks.checked_real("scale", scale),
        left,
        right,
        min(int(sink_tokens), MAX_LENGTH) if left >= 0 else 0,
        0 if chunk is None else min(int(chunk), MAX_LENGTH),
        align == "top_left",
        0.0 if softcap is None else float(softcap),
        float(dropout_p),
        0 if max_seqlen_q is None else int(max_seqlen_q),
        torch.are_deterministic_algorithms_enabled() if deterministic is None else bool(deterministic),
        backend or "",
    )
