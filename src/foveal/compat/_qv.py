"""FlashAttention 3's `qv`. Scores `q . k + qv . v` are those of plain attention over the joined channels."""

import torch
from torch import Tensor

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
    if _continues(v, k):
        return torch.cat([qv, q], -1), v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    if _continues(k, v):
        return torch.cat([q, qv], -1), k.as_strided((*k.shape[:-1], k.shape[-1] + v.shape[-1]), k.stride())
    return torch.cat([q, qv], -1), torch.cat([k, v], -1)


def _continues(first: Tensor, second: Tensor) -> bool:
    needs_gradients = torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)
    if needs_gradients or torch.compiler.is_compiling() or type(first) is not Tensor:
        return False
    return (
        first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and first.stride() == second.stride()
        and second.storage_offset() == first.storage_offset() + first.shape[-1] * first.stride(-1)
    )
