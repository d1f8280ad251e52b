"""FlashAttention 2's functions. Each returns the output or, with `return_attn_probs`, `(out, lse, S_dmask)`."""

from typing import Any

import torch
from torch import Tensor

from ..._attention import attention, attention_with_cache
from ..._attention.internal import with_fresh_dropout
from .._flash import attended, raising_runtime_errors, rotary_of, suits_public_function
from .._problem import check_tensors
from .._registry import InvalidInput, claim_operators, refuse_others
from . import _low_level
from ._low_level import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)
from ._translate import Lengths, Settings, signed_probabilities, translated

__getattr__ = refuse_others(__name__)

_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward

claim_operators("flash_attn", _low_level.define_operators)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over `(batch, length, heads, dim)`."""
    settings = Settings(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(q, k, v, None, settings, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `(batch, length, 2, heads, dim)`."""
    settings = Settings(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    k, v = _unstacked("kv", kv, 2)
    return _attend(q, k, v, None, settings, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `(batch, length, 3, heads, dim)`."""
    settings = Settings(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    q, k, v = _unstacked("qkv", qkv, 3)
    return _attend(q, k, v, None, settings, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over packed `(tokens, heads, dim)`. With `block_table`, K and V are in pages."""
    settings = Settings(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table)
    return _attend(q, k, v, lengths, settings, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `(tokens, 2, heads, dim)`."""
    settings = Settings(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    k, v = _unstacked("kv", kv, 2)
    return _attend(q, k, v, lengths, settings, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `(tokens, 3, heads, dim)`."""
    settings = Settings(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    lengths = Lengths(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    q, k, v = _unstacked("qkv", qkv, 3)
    return _attend(q, k, v, lengths, settings, return_attn_probs)


@raising_runtime_errors
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append `k` and `v` to the cache, in place, and attend to it. There is no backward pass."""
    check_tensors(q, k_cache, v_cache)
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    with torch.no_grad():
        return attention_with_cache(
            q, k_cache, v_cache, cache_seqlens, k=k, v=v,
            page_table=block_table, cache_rows=cache_batch_idx, k_start=cache_leftpad,
            rotary=rotary_of(rotary_cos, rotary_sin), rotary_interleaved=rotary_interleaved,
            return_lse=return_softmax_lse,
            **Settings(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes).cache_keywords(capacity),
        )  # fmt: skip


@raising_runtime_errors
def _attend(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths | None, settings: Settings, return_all: bool) -> Any:
    check_tensors(q, k, v)
    if lengths is None and not return_all and k.ndim == 4 and suits_public_function(k):
        return attention(q, k, v, **settings.keywords(k.shape[1]))
    operands, options = translated(q, k, v, lengths, settings)
    operands = with_fresh_dropout(operands, options)
    out, lse = attended(operands, options)
    return (out, lse, signed_probabilities(operands, options, lengths)) if return_all else out


def _unstacked(name: str, stacked: Tensor, count: int) -> tuple[Tensor, ...]:
    if stacked.ndim < 4 or stacked.shape[-3] != count:
        raise InvalidInput(f"{name} must have shape (..., {count}, heads, dim), got {tuple(stacked.shape)}")
    return stacked.unbind(-3)
