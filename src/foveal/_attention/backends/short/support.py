"""What the kernels for short sequences can run."""

from collections.abc import Iterator

import torch

from ...._runtime import Device, triton_unsupported_reasons
from ...heuristics import SHORT_TOKENS, has_many_short_sequences, largest_short_tile
from ...problem import AttentionProblem, BackwardInputs, Operands, Options
from ..backend import AttentionBackend, Pass, kernel_stats_units
from ..triton.support import TRITON

DTYPES = torch.float16, torch.bfloat16, torch.float32
MAX_DIM = 256
MAX_TOKENS = 2 * SHORT_TOKENS
FEATURES = frozenset({
    "bias", "sink_logits", "mask", "alibi_slopes", "dropout_keys",
    "cu_seqlens_q", "cu_seqlens_k", "q_lengths", "k_lengths", "k_start",
    "left", "right", "sink_tokens", "chunk", "top_left", "softcap", "dropout_p", "deterministic", "max_scores",
})  # fmt: skip


def _limits(call: AttentionProblem, device: Device) -> Iterator[str]:
    """Yield the reasons for refusing. Packed lengths are not known here, so the kernels take any."""
    yield from triton_unsupported_reasons(device)
    q, k, v = call.operands[:3]
    if k.dtype not in DTYPES:
        yield f"takes fp16, bf16 and fp32, not {k.dtype}"
    elif device.interpreted and k.dtype == torch.bfloat16:
        yield "has no bf16 arithmetic in Triton's interpreter"
    elif max(k.shape[3], v.shape[3]) > MAX_DIM:
        yield f"takes head dims up to {MAX_DIM}, not {k.shape[3]} / {v.shape[3]}"
    elif call.operands.cu_seqlens_q is None and call.operands.page_table is None:
        if k.shape[1] > MAX_TOKENS or q.shape[1] > MAX_TOKENS:
            yield f"takes sequences of up to {MAX_TOKENS} queries and keys"


def _priority(call: AttentionProblem, device: Device) -> float:
    """Prefer these kernels on the cards whose own have large tiles. They cannot leave SMs to other streams."""
    if call.has_no_scores or not 80 <= device.capability <= 90 or call.options.sm_margin > 0:
        return -3
    return 2.5 if has_many_short_sequences(call.operands, call.options) else -3


def fits_one_tile(operands: Operands) -> bool:
    """Return whether the shapes prove that no sequence has more queries or keys than the largest tile."""
    tile = largest_short_tile(operands)
    return operands.cu_seqlens_q is None and operands.k.shape[1] <= tile and operands.q.shape[1] <= tile


def _takes_backward(operands: Operands, options: Options, inputs: BackwardInputs, bias_grad: bool) -> bool:
    """The bias's gradient is summed in registers, so every sequence's dS must be one tile, at the same place."""
    return not bias_grad or (fits_one_tile(operands) and operands.k_start is None)


SHORT = AttentionBackend(
    name="short",
    module=f"{__package__}.plans",
    launches_kernels=True,
    features=FEATURES,
    limits=_limits,
    priority=_priority,
    passes={"forward": Pass(), "backward": Pass(_takes_backward)},
    fallback=TRITON,
    stats_units=kernel_stats_units,
)
