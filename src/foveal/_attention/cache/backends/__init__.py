"""The backends that append to a cache. Each has the pass `append`."""

from collections.abc import Iterator

from torch import float64

from ...._runtime import Backend, Device, triton_unsupported_reasons
from ...problem import FP8
from ..problem import Append

_FEATURES = frozenset({"cu_seqlens_new", "cos", "sin", "rotary_start", "interleaved"})


def _triton_limits(append: Append, device: Device) -> Iterator[str]:
    yield from triton_unsupported_reasons(device)
    if append.operands.k.dtype == float64:
        yield "has no fp64"
    if append.operands.k.dtype == FP8 and 0 < device.capability < 89:
        yield f"needs compute capability 8.9 for fp8, and {device.name} has less"


def _triton_priority(append: Append, device: Device) -> int:
    """Follow the caller's choice for attention, between PyTorch and kernels."""
    named = append.options.backend
    return -1 if named == "torch" or (device.interpreted and not named) else 1


BACKENDS: tuple[Backend[Append], ...] = (
    Backend(
        name="triton",
        module=f"{__package__}.triton",
        launches_kernels=True,
        features=_FEATURES,
        limits=_triton_limits,
        priority=_triton_priority,
    ),
    Backend(name="torch", module=f"{__package__}.torch", launches_kernels=False, features=_FEATURES),
)
