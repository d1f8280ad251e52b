"""FlashAttention 3, on foveal.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` tune the original's kernels. They change no result,
and foveal makes those choices for itself.
"""

from typing import Any

import torch
from torch import Tensor

from .._attention import Packed, Padded, attention, attention_with_cache
from .._attention.internal import Seqlens, append, normalise
from .._merge import merge
from ._flash import attended, hint_of, options_of, raising_runtime_errors, rotary_of, suits_public_function
from ._problem import FP8, check_tensors
from ._qv import check_qv, joined
from ._registry import refuse_others

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
__getattr__ = refuse_others(__name__)


@raising_runtime_errors
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `(batch, length, heads, dim)`: the output or, with `return_attn_probs`, `(out, lse)`."""
    descale = _descale(q, k, v, q_descale, k_descale, v_descale)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, descale)
    return _attend(q, k, v, qv, None, options, deterministic, return_attn_probs)


@raising_runtime_errors
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over packed `(tokens, heads, dim)` or, if both offsets are None, over a padded batch."""
    sequences: Packed | Padded
    if cu_seqlens_q is None and cu_seqlens_k is None:
        sequences = Padded(q_lengths=seqused_q, k_lengths=seqused_k)
    else:
        longest = hint_of(max_seqlen_q)
        sequences = Packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q=longest, used_q=seqused_q, used_k=seqused_k)
    descale = _descale(q, k, v, q_descale, k_descale, v_descale)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, descale)
    return _attend(q, k, v, qv, sequences, options, deterministic, return_attn_probs)


@raising_runtime_errors
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `(batch, length, 3, heads, dim)`, or `(batch, length, num_heads_q + 2 * kv heads, dim)`."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and num_heads_q and qkv.shape[2] > num_heads_q and (qkv.shape[2] - num_heads_q) % 2 == 0:
        q, k, v = qkv.split([num_heads_q] + [(qkv.shape[2] - num_heads_q) // 2] * 2, dim=2)
    else:
        raise ValueError(
            "qkv must have shape (batch, length, 3, heads, dim) or (batch, length, num_heads_q + 2 * kv heads, dim), "
            f"got {tuple(qkv.shape)} with num_heads_q={num_heads_q}"
        )
    descale = _descale(q, k, v, q_descale, k_descale, v_descale)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, descale)
    return _attend(q, k, v, None, None, options, deterministic, return_attn_probs)


@raising_runtime_errors
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append `k` and `v` to the cache, in place, and attend to it. There is no backward pass.

    With `return_softmax_lse`, the output and the LSE are followed by two empty tensors, where the original has
    the results of each split.
    """
    descale = _descale(q, k_cache, v_cache, q_descale, k_descale, v_descale)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, descale)
    options |= {"k_start": cache_leftpad, "max_seqlen_q": hint_of(max_seqlen_q), "return_lse": True}
    layout: dict[str, Any] = {"page_table": page_table, "cache_rows": cache_batch_idx, "cu_seqlens_q": cu_seqlens_q}
    new: dict[str, Any] = {
        "k": k,
        "v": v,
        "cu_seqlens_new": cu_seqlens_k_new,
        "rotary": rotary_of(rotary_cos, rotary_sin),
        "rotary_interleaved": rotary_interleaved,
        "rotary_start": None if rotary_cos is None else rotary_seqlens,
    }
    with torch.no_grad():
        if qv is not None:
            check_qv(qv, q, k_cache, v_cache)
            if k is not None and cache_seqlens is not None:  # the joined keys may be a copy, so they are made after
                advance = bool(options["causal"] or options["window"] or options["chunk"])
                q, cache_seqlens = append(q, k_cache, v_cache, cache_seqlens, queries_advance=advance, **layout, **new)
                new = {}
            q, k_cache = joined(qv, q, k_cache, v_cache)
        out, lse = attention_with_cache(q, k_cache, v_cache, cache_seqlens, **layout, **new, **options)
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


@raising_runtime_errors
def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge outputs `(splits, batch, length, heads, dim)` and LSEs `(splits, batch, length, heads)`."""
    if out_partial.ndim != 5 or lse_partial.shape != out_partial.shape[:4]:
        raise ValueError(
            "out_partial must have shape (splits, batch, length, heads, dim) and lse_partial the first four of those, "
            f"got {tuple(out_partial.shape)} and {tuple(lse_partial.shape)}"
        )
    if out is not None and (out.shape != out_partial.shape[1:] or out_dtype not in (None, out.dtype)):
        raise ValueError(
            f"out must be {tuple(out_partial.shape[1:])} in out_dtype, got {tuple(out.shape)} in {out.dtype}"
        )
    merged, lse = merge(out_partial, lse_partial.mT, out_dtype=out_dtype if out is None else out.dtype)
    return merged if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """foveal's kernels schedule themselves, so this is one zero, which `flash_attn_with_kvcache` does not read."""
    return cache_seqlens.new_zeros(1, dtype=torch.int32)


def _descale(q: Tensor, k: Tensor, v: Tensor, *factors: Tensor | None) -> tuple[Tensor | None, ...] | None:
    """Servers pass factors whatever the dtype. As in the original, they apply only to fp8."""
    check_tensors(q, k, v)
    if k.dtype != FP8:
        return None
    return factors if q.dtype == FP8 else (None, *factors[1:])


def _options(
    softmax_scale: float | None, causal: bool, window_size: Any, chunk: int, softcap: float, descale: Any
) -> dict[str, Any]:
    return {**options_of(softmax_scale, causal, window_size, softcap), "chunk": chunk or None, "descale": descale}


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    sequences: Packed | Padded | None,
    options: dict[str, Any],
    deterministic: bool,
    return_lse: bool,
) -> Any:
    if qv is not None:
        check_qv(qv, q, k, v)
        q, k = joined(qv, q, k, v)
    if suits_public_function(k):
        options |= {"sequences": sequences, "deterministic": deterministic or None}
        return attention(q, k, v, return_lse=return_lse, **options)
    seqlens = None
    if isinstance(sequences, Packed):
        cu_k = sequences.cu_seqlens_q if sequences.cu_seqlens_k is None else sequences.cu_seqlens_k
        seqlens = Seqlens(sequences.cu_seqlens_q, cu_k, sequences.used_q, sequences.used_k)
        options["max_seqlen_q"] = sequences.max_seqlen_q
    elif sequences is not None:
        seqlens = Seqlens(q_lengths=sequences.q_lengths, k_lengths=sequences.k_lengths)
    out, lse = attended(*normalise(q, k, v, seqlens, deterministic=deterministic or None, **options))
    return (out, lse) if return_lse else out
