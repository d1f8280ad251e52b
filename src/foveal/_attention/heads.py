"""Give each rank that shares a KV head a copy of it."""

from torch import Tensor


def repeated_heads(tensor: Tensor, axis: int, copies: int) -> Tensor:
    """As `repeat_interleave`, but for fp8 too, and with no copy where there is nothing to repeat."""
    if copies == 1:
        return tensor
    shape = (*tensor.shape[: axis + 1], copies, *tensor.shape[axis + 1 :])
    return tensor.unsqueeze(axis + 1).expand(shape).flatten(axis, axis + 1)
