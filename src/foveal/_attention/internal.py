"""The one entry through which `compat` and `distributed` reach attention's private parts.

A call is `normalise`, then `forward` or `backward`. Results of packed queries keep a batch axis of one.
"""

from typing import Any, NamedTuple

from torch import Tensor

from .._runtime import autocast_inputs
from . import checks
from .api import checked_options, with_scores
from .cache.api import append
from .checks import FLOATS, INTEGERS, check_count, check_tensor
from .dropout import kept_entries, with_fresh_dropout
from .op import attend as forward
from .op import attend_backward
from .problem import UNBOUNDED, Gradients, Incoming, Operands, Options

__all__ = [
    "FLOATS",
    "INTEGERS",
    "UNBOUNDED",
    "Gradients",
    "Incoming",
    "Operands",
    "Options",
    "Seqlens",
    "append",
    "backward",
    "check_count",
    "check_tensor",
    "forward",
    "kept_entries",
    "normalise",
    "with_fresh_dropout",
]


class Seqlens(NamedTuple):
    """The fields of `Operands` that place the sequences, in more combinations than the public classes allow.

    Q is `(tokens, heads, dim)` with `cu_seqlens_q`, and so are K and V with `cu_seqlens_k`, which needs the former.
    """

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    q_lengths: Tensor | None = None
    k_lengths: Tensor | None = None
    k_start: Tensor | None = None
    page_table: Tensor | None = None


def normalise(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqlens: Seqlens | None = None,
    *,
    autocast: bool = False,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sink_logits: Tensor | None = None,
    descale: Any = None,
    **options: Any,
) -> tuple[Operands, Options]:
    """Check the arguments and make their records. The options are `attention`'s, and `max_seqlen_q`."""
    checks.check_tensors(q, k, v)
    if autocast:
        q, k, v = autocast_inputs(q, k, v)
    operands = checks.laid_out(q, k, v, None) if seqlens is None else _with_seqlens(q, k, v, seqlens)
    operands = with_scores(operands, mask, bias, alibi_slopes, sink_logits, descale)
    return operands, checked_options(operands, **options)


def backward(operands: Operands, options: Options, incoming: Incoming, bias_grad: bool = False) -> Gradients:
    """The backward pass alone, unknown to autograd."""
    checks.check_differentiable(operands)
    return attend_backward(operands, options, incoming, bias_grad)


def _with_seqlens(q: Tensor, k: Tensor, v: Tensor, seqlens: Seqlens) -> Operands:
    cu_q, cu_k, q_lengths, k_lengths, k_start, page_table = seqlens
    q, k, v = checks.checked_qkv(q, k, v, cu_q is not None, cu_k is not None)
    operands = Operands(
        q, k, v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, q_lengths=q_lengths, k_lengths=k_lengths, k_start=k_start,
        page_table=page_table,
    )  # fmt: skip
    if cu_q is not None or cu_k is not None:
        checks.check_offsets("cu_seqlens_q", operands.cu_seqlens_q, q.device)
    if cu_k is not None:
        checks.check_offsets("cu_seqlens_k", cu_k, q.device)
        checks.check_shape("cu_seqlens_k", cu_k, (operands.sequences + 1,), "(sequences + 1,)")
    elif page_table is not None:
        checks.check_page_table(operands)
    elif k.shape[0] != operands.sequences:
        raise ValueError(f"q and k must have the same batch size, got {operands.sequences} and {k.shape[0]}")
    checks.check_per_sequence(operands, q_lengths=q_lengths, k_lengths=k_lengths, k_start=k_start)
    return operands
