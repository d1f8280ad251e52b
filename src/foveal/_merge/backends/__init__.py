"""The backends of merging. Each has the passes `forward` and `backward`."""

from collections.abc import Iterator

from torch import float64

from ..._runtime import Backend, Device, triton_unsupported_reasons
from ..problem import Merge


def _triton_limits(merge: Merge, device: Device) -> Iterator[str]:
    yield from triton_unsupported_reasons(device)
    if float64 in (merge.outs[0].dtype, merge.lses[0].dtype, merge.out_dtype):
        yield "has no fp64"


BACKENDS: tuple[Backend[Merge], ...] = (
    Backend(
        name="triton",
        module=f"{__package__}.triton.plans",
        launches_kernels=True,
        limits=_triton_limits,
        priority=lambda merge, device: 1,
    ),
    Backend(name="torch", module=f"{__package__}.torch", launches_kernels=False),
)
