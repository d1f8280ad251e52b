"""The public function of attention over a cache."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime import autocast_inputs
from ..api import checked_options, with_scores
from ..op import attend, in_public_layout
from ..problem import FP8
from . import checks
from .backends import torch as portable
from .op import append_and_attend


def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | int | None,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    page_table: Tensor | None = None,
    cache_rows: Tensor | None = None,
    k_start: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary: tuple[Tensor, Tensor] | None = None,
    rotary_interleaved: bool = False,
    rotary_start: Tensor | None = None,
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
    descale: tuple[Tensor | None, Tensor | None, Tensor | None] | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Write `k` and `v` into the caches, in place, and attend over all that they then hold. There is no backward pass.

    The options from `causal` on, and the results, are those of `foveal.attention`.

    Args:
        q: `(batch, length, heads, dim)`, or `(tokens, heads, dim)` with `cu_seqlens_q`.
        k_cache, v_cache: `(rows, slots, kv heads, dim)`, or `(pages, page_size, kv heads, dim)` with `page_table`.
        lengths: The slots of each sequence that are filled before this call, left padding included. It is not updated.
            `None` means all. On the host, lengths that leave no room for the new tokens raise. On a GPU they are
            never read back: a token that has no slot, page or row is dropped.
        k, v: The new tokens, `(batch, new, kv heads, dim)` or packed `(tokens, kv heads, dim)`. For an fp8 cache they
            are either fp8 already, or have q's dtype and are divided by their `descale`.
        page_table: `(sequences, pages)`: slot `j` lies in page `page_table[b, j // page_size]`.
        cache_rows: `(sequences,)`: each sequence's row of the caches. By default, sequence `b` has row `b`.
        k_start: `(sequences,)`: the first slot that is not left padding.
        cu_seqlens_q, max_seqlen_q: As in `foveal.Packed`.
        cu_seqlens_new: The offsets of packed `k` and `v`. By default, those of the queries.
        rotary: `(cos, sin)`, each `(positions, R / 2)`: rotate the first R channels of `q` and `k`. New key `t` has
            position `lengths + t`, and so has query `t` under a causal rule, a window or chunks. Otherwise every
            query has position `lengths`.
        rotary_interleaved: Pair the channels as `(2t, 2t + 1)`, rather than as `(t, t + R / 2)`.
        rotary_start: `(sequences,)`: takes the place of `lengths` in those positions.
    """
    checks.check_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    q, k, v = _autocast(q, k_cache), _autocast(k, k_cache), _autocast(v, k_cache)
    operands = checks.laid_out(q, k_cache, v_cache, cu_seqlens_q, page_table, cache_rows, k_start)
    operands = with_scores(operands, mask, bias, alibi_slopes, sink_logits, descale)
    options = checked_options(
        operands, causal, window, sink_tokens, chunk, align, scale, softcap, 0.0, max_seqlen_q, False, backend
    )
    new = checks.checked_new_tokens(operands, lengths, k, v, cu_seqlens_new, rotary, rotary_start)
    checks.check_no_gradients((*operands, *new))
    if k is not None:
        out, lse = append_and_attend(operands, options, new, bool(rotary_interleaved))
    else:
        filled = None if new.lengths is None else checks.beside_cache(new.lengths, operands)
        out, lse = attend(operands._replace(k_lengths=filled), options)
    out, lse = in_public_layout(operands, out, lse)
    return (out, lse) if return_lse else out


def append(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | int,
    *,
    k: Tensor,
    v: Tensor,
    queries_advance: bool,
    page_table: Tensor | None = None,
    cache_rows: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_new: Tensor | None = None,
    rotary: tuple[Tensor, Tensor] | None = None,
    rotary_interleaved: bool = False,
    rotary_start: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The first half of `attention_with_cache`, in PyTorch. Returns the rotated queries and the new lengths."""
    operands = checks.laid_out(q, k_cache, v_cache, cu_seqlens_q, page_table, cache_rows, None)
    new = checks.checked_new_tokens(operands, lengths, k, v, cu_seqlens_new, rotary, rotary_start)
    rotated, ends = portable.append(operands, checks.with_room(operands, new), rotary_interleaved, queries_advance)
    return q if rotated is None else rotated.view(q.shape), ends


def _autocast(tensor: Any, cache: Tensor) -> Any:
    """A cast would copy the cache, so under autocast it is the cache that sets the dtype."""
    if not (isinstance(tensor, Tensor) and torch._C._is_any_autocast_enabled()):
        return tensor
    (cast,) = autocast_inputs(tensor)
    if cache.dtype == FP8 or cast.dtype == FP8 or not torch.is_autocast_enabled(tensor.device.type):
        return cast
    return tensor.to(cache.dtype)
