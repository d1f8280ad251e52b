"""What the `mma.sync` kernels can run."""

from collections.abc import Iterator

import torch

from ...._runtime import Device, tf32_allowed, triton_unsupported_reasons
from ...heuristics import has_few_narrow_queries, is_key_mask, is_serving, suits_fp32_slabs
from ...problem import AttentionProblem, Operands, Options
from ..backend import EVERY_FEATURE, AttentionBackend, Pass, kernel_stats_units
from ..triton.support import TRITON

MAX_DIMS = {torch.float16: 256, torch.bfloat16: 256, torch.float32: 128}


def _limits(call: AttentionProblem, device: Device) -> Iterator[str]:
    yield from triton_unsupported_reasons(device)
    _, k, v = call.operands[:3]
    if k.dtype not in MAX_DIMS:
        yield f"takes fp16, bf16 and fp32, not {k.dtype}"
    elif max(k.shape[3], v.shape[3]) > MAX_DIMS[k.dtype]:
        yield f"takes head dims up to {MAX_DIMS[k.dtype]} in {k.dtype}, not {k.shape[3]} / {v.shape[3]}"


def _priority(call: AttentionProblem, device: Device) -> float:
    """Prefer these kernels where `mma.sync` is the card's fastest product, unless the keys are to be split.

    On Hopper they win the backward pass in fp32, which they take in five products and not in seven. They also win it
    for a few queries, where their tiles are smaller and several share an SM.
    """
    if device.capability == 90:
        if call.trains and has_few_narrow_queries(call.operands) and not call.options.shares_gpu:
            return 2.25
        is_fp32 = call.operands.q.dtype == torch.float32
        return 2 if is_fp32 and (call.trains or _forward_pays(call.operands, call.options, device)) else -2
    has_nothing_faster = device.capability // 10 in (8, 12)
    return 2 if has_nothing_faster and (call.trains or not is_serving(call.operands, call.options)) else -2


def _forward_pays(operands: Operands, options: Options, device: Device) -> bool:
    return (device.capability != 90 or _spills_on_wgmma(operands)) and not is_serving(operands, options)


def _spills_on_wgmma(operands: Operands) -> bool:
    """Return whether the portable kernel would load a tile of a mask or a bias beside the parts of wide fp32 heads."""
    has_square = any(grid is not None and not is_key_mask(grid) for grid in (operands.mask, operands.bias))
    return has_square and operands.q.dtype == torch.float32 and operands.q.shape[3] > 64 and not tf32_allowed()


def _backward_pays(operands: Operands, options: Options, device: Device) -> bool:
    """On Hopper, the portable kernels have `wgmma`, which wins with TF32 and in some slabs."""
    if device.capability != 90 or operands.q.dtype != torch.float32:
        return True
    return not (tf32_allowed() or suits_fp32_slabs(operands, options, device))


AMPERE = AttentionBackend(
    name="ampere",
    module=f"{__package__}.plans",
    launches_kernels=True,
    features=EVERY_FEATURE - {"page_table", "q_descale", "k_descale", "v_descale", "batch_invariant"},
    limits=_limits,
    priority=_priority,
    passes={"forward": Pass(pays=_forward_pays), "backward": Pass(pays=_backward_pays)},
    fallback=TRITON,
    stats_units=kernel_stats_units,
)
