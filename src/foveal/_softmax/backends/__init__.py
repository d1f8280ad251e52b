"""The backends of the fused softmax. Each has the passes `forward` and `backward`."""

from collections.abc import Iterator

from torch import float64

from ..._runtime import Backend, Device, triton_unsupported_reasons
from ..problem import Softmax

_FEATURES = frozenset({"mask", "causal"})


def _triton_limits(softmax: Softmax, device: Device) -> Iterator[str]:
    yield from triton_unsupported_reasons(device)
    if softmax.scores.dtype == float64:
        yield "has no fp64"


BACKENDS: tuple[Backend[Softmax], ...] = (
    Backend(
        name="triton",
        module=f"{__package__}.triton.plans",
        launches_kernels=True,
        features=_FEATURES,
        limits=_triton_limits,
        priority=lambda softmax, device: 1,
    ),
    Backend(name="torch", module=f"{__package__}.torch", launches_kernels=False, features=_FEATURES),
)
