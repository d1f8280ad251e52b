"""The backends of the sparse operators. Each has a pass for every operator."""

from collections.abc import Iterator

from torch import float64

from ..._runtime import Backend, Device, triton_unsupported_reasons
from .._problem import SparseCall

MAX_GATHERED_DIM = 1024


def _triton_limits(call: SparseCall, device: Device) -> Iterator[str]:
    if device.torch_device.type != "cuda":
        yield f"needs a CUDA GPU, and the tensors are on {device.torch_device}"
    elif call.operands[0].dtype == float64:
        yield "needs fp32, fp16 or bf16"
    else:
        yield from triton_unsupported_reasons(device)


def _triton_priority(call: SparseCall, device: Device) -> int:
    return -1 if any(dim > MAX_GATHERED_DIM for dim in call.head_dims) else 1


TRITON = Backend(
    name="triton",
    module=f"{__package__}.triton.passes",
    launches_kernels=True,
    features=frozenset({"tiles"}),
    limits=_triton_limits,
    priority=_triton_priority,
)
TORCH: Backend[SparseCall] = Backend(name="torch", module=f"{__package__}.torch", launches_kernels=False)
BACKENDS = (TRITON, TORCH)
