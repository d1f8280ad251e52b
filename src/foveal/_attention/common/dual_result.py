"""The results of forward mode: their buffers, and the tangent of the LSE. See tangents.py for the notation."""

import triton
import triton.language as tl

from ..._runtime import Plan
from ..problem import DualResult, Operands, Options
from .epilogue import row_index, scale_or_zero, store_row_outputs
from .fill_padding import plan_fill_padding
from .params import allocate_result
from .records import Params, RowOutputs, Vector
from .scores import Scales
from .seqlen import SeqlenInfo
from .softmax import SoftmaxState, finalize


def plan_dual_result(plan: Plan, operands: Operands, options: Options, params: Params) -> tuple[DualResult, RowOutputs]:
    """Allocate the results, and fill their rows that lie outside every sequence."""
    result, row_outputs = allocate_result(plan, operands, options, keep_stats=True)
    out_tangent, lse_tangent = (plan.empty(like.shape, like.dtype) for like in result[:2])
    # The fill writes zeros to `row_max`, so the LSE's tangent takes its place. The second launch is the usual one.
    plan_fill_padding(plan, params, out_tangent, row_outputs=row_outputs._replace(row_max=lse_tangent.unaligned()))
    plan_fill_padding(plan, params, result.out, row_outputs=row_outputs)
    return DualResult(*result, out_tangent, lse_tangent), row_outputs


@triton.jit
def finish_dual_rows(
    softmax: SoftmaxState,
    sum_tangent: tl.tensor,
    sink_tangents: Vector,
    row_outputs: RowOutputs,
    lse_tangent: tl.tensor,
    query: tl.tensor,
    head: tl.tensor,
    seqlen: SeqlenInfo,
    scales: Scales,
    params: Params,
    cfg: tl.constexpr,
) -> tl.tuple:
    """Store the rows' statistics and l'. Return the (M,) factor that turns the accumulators into outputs, and l'."""
    normaliser, row_values = finalize(softmax, head, Scales(scales.pre_scale, scales.softmax_scale, 1.0), params, cfg)
    row_tangent = scale_or_zero(sum_tangent, normaliser)
    if sink_tangents is not None:
        sink_tangent = tl.load(sink_tangents.base + head * sink_tangents.stride).to(tl.float32)
        row_tangent += tl.where(row_values.lse == float("-inf"), 0.0, (1 - softmax.row_sum * normaliser) * sink_tangent)
    store_row_outputs(row_outputs, row_values, query, head, seqlen, params)
    tl.store(lse_tangent + row_index(query, head, seqlen, params), row_tangent, query < seqlen.q_length)
    return normaliser * scales.out, row_tangent
