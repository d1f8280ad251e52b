"""The launches of forward mode and of second derivatives."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...._runtime import Buffer, Plan
from ...common.bias_grad import plan_bias_grad
from ...common.block_lists import plan_block_lists
from ...common.bwd_preprocess import plan_bwd_preprocess
from ...common.fill_padding import plan_fill_padding
from ...common.params import allocate_dk_dv, allocate_result, make_params, view
from ...common.records import Config
from ...common.tangents import ALL_REGISTERS, SecondOrder, TangentParams
from ...common.tile_scheduler import dkv_heads_per_block, swizzled_schedule
from ...problem import BackwardInputs, DualResult, Operands, Options, Tangents
from . import tuning
from .hvp import attention_hvp
from .jvp import attention_jvp
from .plans import base_config, launch_fitting, launch_options
from .tuning import Tiling

_smaller = partial(tuning.smaller, min_inner=16)


def jvp(plan: Plan, operands: Operands, options: Options, tangents: Tangents, tf32: bool) -> DualResult:
    params, base = make_params(operands, options), base_config(operands, options, plan.device, tf32)
    result, row_outputs = allocate_result(plan, operands, options, keep_stats=True)
    out_tangent, lse_tangent, _ = allocate_result(plan, operands, options, keep_stats=False)[0]
    # The fill writes zeros to `row_max`, so the LSE's tangent takes its place. The second launch is the usual one.
    plan_fill_padding(plan, params, out_tangent, row_outputs=row_outputs._replace(row_max=lse_tangent.unaligned()))
    plan_fill_padding(plan, params, result.out, row_outputs=row_outputs)
    q, k, v = map(view, operands[:3])
    tensors = (q, (k, v), _tangent_params(operands, options, tangents), view(result.out), row_outputs)

    def launch(tiling: Tiling) -> None:
        cfg = replace(base, tile_outer=tiling.tile_outer, tile_inner=tiling.tile_inner)
        schedule = swizzled_schedule(operands, options, plan.device, cfg)
        block_lists = plan_block_lists(plan, operands, options, params, schedule, cfg)
        plan.launch(
            attention_jvp, (schedule.total,), *tensors, view(out_tangent), lse_tangent, params, schedule, block_lists,
            cfg, **ALL_REGISTERS, **launch_options(tiling, *operands[:3], *tangents[:3]),
        )  # fmt: skip

    launch_fitting(plan, launch, _tiling(plan, tuning.JVP, operands, base), _smaller)
    return DualResult(*result, out_tangent, lse_tangent)


def hvp(
    plan: Plan,
    operands: Operands,
    options: Options,
    tangents: Tangents,
    inputs: BackwardInputs,
    dual: DualResult,
    bias_grad: bool,
    tf32: bool,
) -> tuple[Any, ...]:
    """Return the tangents of dQ, dK, dV and the bias's gradient."""
    device, params = plan.device, make_params(operands, options, backward=True)
    base = base_config(operands, options, device, tf32)
    row_stats, tangent_stats = (
        plan_bwd_preprocess(plan, operands._replace(sink_logits=None), given, params, base)[0]
        for given in (inputs, inputs._replace(out=dual.out_tangent, dlse=None))
    )
    second_order = SecondOrder(_tangent_params(operands, options, tangents), tangent_stats, dual.lse_tangent)
    key_tiling = _tiling(plan, tuning.HVP_DKV, operands, base)
    group = dkv_heads_per_block(operands, device, replace(base, tile_outer=key_tiling.tile_outer, kv_outer=True))
    dq, (dk, dv) = plan.empty(operands.q.shape, operands.q.dtype), allocate_dk_dv(plan, operands, group)
    plan_fill_padding(plan, params, dq)
    plan_fill_padding(plan, params, dk, dv, keys=True)
    pairs = (view(operands.q), view(inputs.dout)), (view(operands.k), view(operands.v))

    def launch(kv_outer: bool, results: tuple[Buffer | None, Buffer | None], tiling: Tiling) -> None:
        cfg = replace(base, tile_outer=tiling.tile_outer, tile_inner=tiling.tile_inner, kv_outer=kv_outer)
        schedule = swizzled_schedule(operands, options, device, cfg, group if kv_outer else 1)
        block_lists = plan_block_lists(plan, operands, options, params, schedule, cfg)
        plan.launch(
            attention_hvp, (schedule.total,), pairs[kv_outer], pairs[not kv_outer], row_stats, second_order,
            *[result and view(result) for result in results], params, schedule, block_lists, cfg,
            **ALL_REGISTERS, **launch_options(tiling, *operands[:3], *tangents[:3], inputs.dout),
        )  # fmt: skip

    launch_fitting(plan, partial(launch, False, (dq, None)), _tiling(plan, tuning.HVP_DQ, operands, base), _smaller)
    both_fit = base.max_padded_dim * operands.q.dtype.itemsize <= 256  # in the registers
    for results in [(dk, dv)] if both_fit else [(dk, None), (None, dv)]:
        launch_fitting(plan, partial(launch, True, results), key_tiling, _smaller)
    dbias = plan_bias_grad(plan, operands, inputs, row_stats, params, base, second_order) if bias_grad else None
    return dq, dk, dv, dbias


def _tiling(plan: Plan, for_hopper: dict[int, dict[int, Tiling]], operands: Operands, cfg: Config) -> Tiling:
    has_wgmma = plan.device.capability == 90 or plan.device.interpreted
    return tuning.from_table(for_hopper if has_wgmma else tuning.HIGHER_ORDER_WITHOUT_WGMMA, operands, cfg)


def _tangent_params(operands: Operands, options: Options, tangents: Tangents) -> TangentParams:
    score = make_params(operands._replace(bias=tangents.bias, sink_logits=tangents.sink_logits), options).score
    return TangentParams(view(tangents.q), view(tangents.k), view(tangents.v), score.bias, score.sink_logits)
