"""Whether the tensor that a call writes shares memory with those that it reads."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class OverlapError(ValueError):
    """`out` overlaps an input. Nothing has been written."""


def extent(tensor: Any, period: int = 0) -> int:
    """The bytes from its first element to the end of its last, less the axes that step by whole periods."""
    steps = [(size, stride * tensor.itemsize) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return sum((size - 1) * step for size, step in steps if not period or step % period) + tensor.itemsize


def check_apart(out: Tensor, names: Sequence[str], *inputs: Tensor) -> None:
    for name, tensor in zip(names, inputs, strict=True):
        if _may_overlap(out, tensor):
            raise OverlapError(f"out must not overlap {name}: give it memory of its own")


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    distance = b.data_ptr() - a.data_ptr()
    if a.device != b.device or not (a.numel() and b.numel() and -extent(b) < distance < extent(a)):
        return False
    # Slices of one buffer interleave. They are apart if each keeps to its own part of some stride.
    periods = {stride * tensor.itemsize for tensor in (a, b) for stride in tensor.stride() if stride}
    return not any(extent(a, period) <= distance % period <= period - extent(b, period) for period in periods)
