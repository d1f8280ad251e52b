"""The backends that write to a cache. Each has the passes `append` and `write`."""

from collections.abc import Iterator

from torch import float64

from ...._runtime import Backend, Device, triton_unsupported_reasons
from ...problem import FP8
from ..problem import Append, Write

_FEATURES = frozenset(
    {"cu_seqlens_new", "cos", "sin", "rotary_start", "interleaved", "rotary_positions", "k_descale", "v_descale"}
)


def _triton_limits(problem: Append | Write, device: Device) -> Iterator[str]:
    yield from triton_unsupported_reasons(device)
    if problem.cache.dtype == float64:
        yield "has no fp64"
    if problem.cache.dtype == FP8 and 0 < device.capability < 89:
        yield f"needs compute capability 8.9 for fp8, and {device.name} has less"


def _triton_priority(problem: Append | Write, device: Device) -> int:
    """Follow the caller's choice for attention, between PyTorch and kernels."""
    named = problem.named_backend
    return -1 if named == "torch" or (device.interpreted and not named) else 1


BACKENDS: tuple[Backend[Append | Write], ...] = (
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
