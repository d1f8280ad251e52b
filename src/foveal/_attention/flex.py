"""`torch.nn.attention.flex_attention.flex_attention`, on foveal's kernels."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .api import attention


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """A swap for PyTorch's function, which needs no `torch.compile`. Tensors are `(batch, heads, length, dim)`.

    `kernel_options` only tune PyTorch's kernels, and have no effect here. `return_aux` is an `AuxRequest`.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.ndim != 4:
            raise ValueError(f"{name} must have shape (batch, heads, length, dim), got {tuple(tensor.shape)}")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}, which needs enable_gqa=True")
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux cannot both be given")
    if key.shape[0] == value.shape[0] == 1 != query.shape[0]:
        key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
    wants_max = return_aux is not None and bool(return_aux.max_scores)
    out, lse, *max_scores = attention(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), scale=scale, score_mod=score_mod,
        block_mask=block_mask, return_lse=True, return_max_scores=wants_max,
    )  # fmt: skip
    out = out.transpose(1, 2)
    if return_aux is None:
        return (out, lse) if return_lse else out
    aux = sys.modules["torch.nn.attention.flex_attention"].AuxOutput
    return out, aux(lse=lse if return_aux.lse else None, max_scores=max_scores[0] if wants_max else None)
