"""The helpers of FlashAttention 3's tests, in the form that has `sink_token_length`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..testing import random_padding_mask, reference_attention
from ._registry import refuse_others
from .padding import pad_input, unpad_input

__all__ = ["attention_ref", "construct_local_mask", "generate_qkv", "generate_random_padding_mask"]
__getattr__ = refuse_others(__name__)

Place = torch.device | str | None


def generate_random_padding_mask(
    max_seqlen: int, batch_size: int, device: Place, mode: str = "random", zero_lengths: bool = False
) -> Tensor:
    """`(batch_size, max_seqlen)`, with a True prefix in each row. `zero_lengths` empties every fifth and the last."""
    shortest = {"full": max_seqlen, "random": max(max_seqlen - 20, 1 - zero_lengths), "third": max_seqlen // 3}
    _require(mode in shortest, f"mode must be 'full', 'random' or 'third', got {mode!r}")
    if mode == "full":  # draws nothing, so that a seeded test's later tensors stay as they were
        mask = torch.ones(batch_size, max_seqlen, dtype=torch.bool, device=device)
    else:
        mask = random_padding_mask(batch_size, max_seqlen, min_length=shortest[mode], device=device)
    if zero_lengths:
        mask[::5] = mask[-1:] = False
    return mask


class _Unpadded(NamedTuple):
    tokens: Tensor
    cu_seqlens: Tensor
    longest: int
    seqused: Tensor | None
    pad: Callable[[Tensor], Tensor]


def generate_qkv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_padding_mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    kvpacked: bool = False,
    qkvpacked: bool = False,
    query_unused_mask: Tensor | None = None,
    key_unused_mask: Tensor | None = None,
) -> tuple[Any, ...]:
    """The packed tensors, their lengths, the padded tensors, and functions that pad. Tensors are new leaves."""
    _require(not (kvpacked and qkvpacked), "kvpacked and qkvpacked exclude each other")
    _require(k.shape[:3] == v.shape[:3] and len(q) == len(k), "q, k and v must share a batch, and k and v their keys")
    if query_unused_mask is not None or key_unused_mask is not None:
        _require(not (kvpacked or qkvpacked), "unused masks do not go with kvpacked or qkvpacked")
    queries = _unpadded(q, query_padding_mask, query_unused_mask)
    keys, values = (_unpadded(t, key_padding_mask, key_unused_mask) for t in (k, v))
    if qkvpacked:
        same = query_padding_mask is key_padding_mask or (
            query_padding_mask is not None
            and key_padding_mask is not None
            and query_padding_mask.equal(key_padding_mask)
        )
        _require(same and q.shape == k.shape, "qkvpacked needs equal padding masks, lengths and numbers of heads")
        packed, padded = _leaves(
            torch.stack([queries.tokens, keys.tokens, values.tokens], 1), torch.stack([q, k, v], 2)
        )
        return packed, queries.cu_seqlens, queries.longest, padded, queries.pad, queries.pad
    offsets, longest = (queries.cu_seqlens, keys.cu_seqlens), (queries.longest, keys.longest)
    pads = queries.pad, queries.pad, keys.pad
    if kvpacked:
        tokens = _leaves(queries.tokens, torch.stack([keys.tokens, values.tokens], 1))
        return *tokens, *offsets, *longest, *_leaves(q, torch.stack([k, v], 2)), *pads
    tokens = _leaves(queries.tokens, keys.tokens, values.tokens)
    return *tokens, *offsets, queries.seqused, keys.seqused, *longest, *_leaves(q, k, v), *pads


def construct_local_mask(
    seqlen_q: int,
    seqlen_k: int,
    window_size: tuple[int, int] = (-1, -1),
    sink_token_length: int = 0,
    query_padding_mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    key_leftpad: Tensor | None = None,
    device: Place = None,
) -> Tensor:
    """**True where hidden**: `(Lq, Lk)`, or `(B, 1, Lq, Lk)` with padding. A right bound of -1 is taken literally."""

    def length(mask: Tensor | None, full: int) -> Any:
        return full if mask is None else mask.sum(-1).view(-1, 1, 1, 1)

    left, right = window_size
    keys = length(key_padding_mask, seqlen_k)
    d = torch.arange(seqlen_q, device=device)[:, None] + keys - length(query_padding_mask, seqlen_q)
    j = torch.arange(seqlen_k, device=device)
    if key_leftpad is not None:
        j = j - key_leftpad.view(-1, 1, 1, 1)
    hidden = (j < 0) | (j > d + right)
    return hidden if left < 0 else hidden | (j > keys) | ((j < d - left) & (j >= sink_token_length))


def attention_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_padding_mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    key_leftpad: Tensor | None = None,
    attn_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_mask: Tensor | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    sink_token_length: int = 0,
    softcap: float = 0.0,
    upcast: bool = True,
    reorder_ops: bool = False,
    intermediate_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The output `(B, Lq, H, D)`, and the probabilities before dropout `(B, H, Lq, Lk)`, in q's dtype."""
    precision = torch.float32 if upcast and q.itemsize < 4 else q.dtype
    window = (window_size[0], 0) if causal else window_size
    visible = torch.ones((), dtype=torch.bool, device=q.device)
    if max(window) >= 0:
        visible = ~construct_local_mask(
            q.shape[1],
            k.shape[1],
            window,
            sink_token_length,
            query_padding_mask,
            key_padding_mask,
            key_leftpad,
            q.device,
        )
    if query_padding_mask is not None:
        visible = visible & query_padding_mask[:, None, :, None]
    if key_padding_mask is not None:
        visible = visible & key_padding_mask[:, None, None, :]

    # The probabilities alone are wanted, so V is given no channels.
    probabilities = reference_attention(
        q, k, v[..., :0], mask=visible, bias=attn_bias, softcap=softcap if softcap > 0 else None,
        descale=(q_descale, k_descale, None), precision=precision, reorder=reorder_ops, return_probs=True,
    )[1]  # fmt: skip
    weights = probabilities if dropout_mask is None else probabilities.where(dropout_mask, 0)
    if intermediate_dtype is not None:
        weights = weights.to(intermediate_dtype).to(precision)
    values = v.to(precision) if v_descale is None else (v.float() * v_descale[:, None, :, None]).to(precision)
    if key_padding_mask is not None:
        values = values.where(key_padding_mask[:, :, None, None], 0)
    values = values.repeat_interleave(q.shape[2] // v.shape[2], dim=2) * (1 / (1 - dropout_p))
    return torch.einsum("bhqk,bkhd->bqhd", weights, values).to(q.dtype), probabilities.to(q.dtype)


def _unpadded(padded: Tensor, mask: Tensor | None, unused: Tensor | None) -> _Unpadded:
    batch, length = padded.shape[:2]
    if mask is None:
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=padded.device) * length
        return _Unpadded(padded.flatten(0, 1), offsets, length, None, lambda t: t.unflatten(0, (batch, length)))
    tokens, indices, offsets, longest, used = unpad_input(padded, mask, unused)
    pad = functools.partial(pad_input, indices=indices, batch=batch, seqlen=length)
    return _Unpadded(tokens, offsets, longest, used, pad)


def _leaves(*tensors: Tensor) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in tensors]


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)
