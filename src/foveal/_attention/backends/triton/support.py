"""What the portable kernels cannot do."""

import torch

from ...._runtime import Device, triton_unsupported_reasons
from ...problem import FP8, Operands, Options

MAX_DIM = 576


def objections(operands: Operands, options: Options, device: Device) -> list[str]:
    found = list(triton_unsupported_reasons(device))
    q, v = operands.q, operands.v
    if q.dtype == torch.float64:
        found.append("has no fp64")
    if device.interpreted and q.dtype in (torch.bfloat16, FP8):
        found.append("has no bf16 or fp8 arithmetic in Triton's interpreter")
    if v.dtype == FP8 and 0 < device.capability < 89:
        found.append(f"needs compute capability 8.9 for fp8, and {device.name} has less")
    if max(q.shape[3], v.shape[3]) > MAX_DIM:
        found.append(f"takes head dims up to {MAX_DIM}, not {max(q.shape[3], v.shape[3])}")
    return found
