"""What the Hopper kernels cannot do."""

import math

import torch

from ...._runtime import Buffer, Device, triton_unsupported_reasons
from ...problem import FP8, Operands, Options

MAX_DIM = 256


def objections(operands: Operands, options: Options, device: Device) -> list[str]:
    if device.capability != 90 or device.interpreted:
        return [f"needs a Hopper GPU such as the H100, and the tensors are on {device.name}"]
    found = list(triton_unsupported_reasons(device))
    q, k, v = operands[:3]
    if q.dtype not in (torch.float16, torch.bfloat16, FP8):
        found.append(f"takes fp16, bf16 and fp8, not {q.dtype}")
    elif k.dtype != q.dtype:
        found.append("takes fp8 keys and values only with fp8 queries")
    if max(q.shape[3], v.shape[3]) > MAX_DIM:
        found.append(f"takes head dims up to {MAX_DIM}, not {max(q.shape[3], v.shape[3])}")
    if operands.page_table is not None:
        found.append("reads no pages")
    if unaligned := [name for name, tensor in zip("qkv", (q, k, v), strict=True) if not is_mappable(tensor)]:
        found.append(f"needs dense rows that start and end on multiples of 16 bytes, unlike {' and '.join(unaligned)}")
    return found


def is_mappable(tensor: Buffer) -> bool:
    """Whether the TMA unit can move the tensor's rows. A sequence's offset is one 32-bit coordinate: see maps.py."""
    (batch, length), (batch_stride, row_stride) = tensor.shape[:2], tensor.strides[:2]
    steps = (batch * batch_stride + length * row_stride) // max(math.gcd(batch_stride, row_stride), 1)
    return tensor.has_aligned_rows and steps < 2**31 - 1 and row_stride < 2**34
