"""FlashAttention 3's `qv`. Scores `q . k + qv . v` are those of plain attention over the joined channels."""

from typing import Any

import torch
from torch import Tensor

from .._attention.internal import check_tensor
from ._arguments import autocasting


def check_qv(qv: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`qv`, which under autocast takes the dtype of `q`."""
    if not isinstance(qv, Tensor):
        raise TypeError(f"qv must be a tensor, got {type(qv).__name__}")
    qv = qv.to(q.dtype) if autocasting() else qv
    if qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise ValueError(f"qv must have shape {(*q.shape[:-1], v.shape[-1])}, got {tuple(qv.shape)}")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k and v must agree on all but their last axis, got {tuple(k.shape)} and {tuple(v.shape)}")
    if q.itemsize == 1 or not qv.dtype == q.dtype == k.dtype == v.dtype:
        raise TypeError(f"qv, q, k and v must share a dtype other than fp8, got {[t.dtype for t in (qv, q, k, v)]}")
    return qv


def joined(qv: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The wider queries and keys. The keys are a view if K and V lie side by side, as in a latent cache."""
    if is_latent(k, v):
        return torch.cat([qv, q], -1), v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    if _continues(k, v):
        return torch.cat([q, qv], -1), k.as_strided((*k.shape[:-1], k.shape[-1] + v.shape[-1]), k.stride())
    return torch.cat([q, qv], -1), torch.cat([k, v], -1)


def is_latent(k: Tensor, v: Tensor) -> bool:
    """Whether V and K are the head and the tail of one buffer's last axis."""
    return _continues(v, k)


def joined_tokens(k: Any, v: Any, k_cache: Tensor, v_cache: Tensor) -> Tensor:
    """New tokens for a latent cache."""
    for name, tokens, cache in ("k", k, k_cache), ("v", v, v_cache):
        check_tensor(name, tokens, (cache.dtype,), cache.device)
    if (k.shape[-1:], v.shape) != (k_cache.shape[-1:], (*k.shape[:-1], *v_cache.shape[-1:])):
        raise ValueError(
            f"k and v must have the dims of their caches, {k_cache.shape[-1]} and {v_cache.shape[-1]}, and agree on "
            f"their other axes, got {tuple(k.shape)} and {tuple(v.shape)}"
        )
    return torch.cat([v, k], -1)


def _continues(first: Tensor, second: Tensor) -> bool:
    needs_gradients = torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)
    if needs_gradients or torch.compiler.is_compiling() or type(first) is not Tensor:
        return False
    # An axis of size one may have any stride, and `view` gives each half its own.
    strides = zip(first.shape[:-1], first.stride(), second.stride(), strict=False)
    return (
        first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and all(a == b or size == 1 for size, a, b in strides)
        and first.stride(-1) == second.stride(-1)
        and second.storage_offset() == first.storage_offset() + first.shape[-1] * first.stride(-1)
    )
