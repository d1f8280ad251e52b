"""What the Hopper kernels can run."""

from collections.abc import Iterator

import torch

from ...._runtime import Backend, Buffer, Device, gcd, maximum, triton_unsupported_reasons
from ...problem import FP8, Call, decoding_rows

MAX_DIM = 256


def _limits(call: Call, device: Device) -> Iterator[str]:
    if device.capability != 90 or device.interpreted:
        yield f"needs a Hopper GPU such as the H100, and the tensors are on {device.name}"
        return
    yield from triton_unsupported_reasons(device)
    q, k, v = call.operands[:3]
    if q.dtype not in (torch.float16, torch.bfloat16, FP8):
        yield f"takes fp16, bf16 and fp8, not {q.dtype}"
    elif k.dtype != q.dtype:
        yield "takes fp8 keys and values only with fp8 queries"
    if q.shape[3] > MAX_DIM or v.shape[3] > MAX_DIM:
        yield f"takes head dims up to {MAX_DIM}, not {max(q.shape[3], v.shape[3])}"
    if unaligned := [name for name, tensor in zip("qkv", (q, k, v), strict=True) if not is_mappable(tensor)]:
        yield f"needs dense rows that start and end on multiples of 16 bytes, unlike {' and '.join(unaligned)}"


def _priority(call: Call, device: Device) -> int:
    """The Triton kernels decode faster, since they split the keys."""
    return -1 if call.has_no_scores or decoding_rows(*call) else 2


def is_mappable(tensor: Buffer) -> bool:
    """Whether the TMA unit can move the tensor's rows. A sequence's offset must fit in one 32-bit coordinate."""
    (batch, length), (batch_stride, row_stride) = tensor.shape[:2], tensor.strides[:2]
    steps = (batch * batch_stride + length * row_stride) // maximum(gcd(batch_stride, row_stride), 1)
    return tensor.has_aligned_rows and steps < 2**31 - 1 and row_stride < 2**34


HOPPER = Backend(
    name="hopper",
    module=f"{__package__}.plans",
    launches_kernels=True,
    features=frozenset({
        "bias", "sink_logits", "mask", "alibi_slopes", "q_descale", "k_descale", "v_descale", "dropout_keys",
        "cu_seqlens_q", "cu_seqlens_k", "q_lengths", "k_lengths", "k_start", "cache_rows",
        "left", "right", "sink_tokens", "chunk", "top_left", "softcap", "dropout_p", "deterministic", "overfull",
    }),
    limits=_limits,
    priority=_priority,
)  # fmt: skip
