"""The launches of forward mode and of second derivatives."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ...._runtime import Buffer, Plan
from ...common.bias_grad import plan_bias_grad
from ...common.block_table import plan_block_table
from ...common.bwd_preprocess import plan_bwd_preprocess
from ...common.dual_result import plan_dual_result
from ...common.mod_source import gradient_function
from ...common.params import make_params, view
from ...common.records import Config, Params, RowStats
from ...common.tangents import ALL_REGISTERS, SecondOrder, TangentParams
from ...problem import BackwardInputs, DualResult, Operands, Options, Tangents
from . import tuning
from .hvp import attention_hvp
from .jvp import attention_jvp
from .plans import base_config, dk_and_dv_fit, launch_fitting, launch_options, plan_gradients, plan_tiles
from .tuning import Tiling

_smaller = partial(tuning.smaller, min_inner=16)


def jvp(plan: Plan, operands: Operands, options: Options, tangents: Tangents, tf32: bool) -> DualResult:
    params = plan_block_table(plan, operands, options, make_params(operands, options))
    base = base_config(operands, options, plan.device, tf32)
    result, row_outputs = plan_dual_result(plan, operands, options, params)
    q, k, v = map(view, operands[:3])
    tensors = (q, (k, v), _tangent_params(operands, options, tangents), view(result.out), row_outputs)

    def launch(tiling: Tiling) -> None:
        cfg, schedule, block_lists = plan_tiles(plan, operands, options, params, base, tiling)
        plan.launch(
            attention_jvp, (schedule.total,), *tensors, view(result.out_tangent), result.lse_tangent, params, schedule,
            block_lists, cfg, **ALL_REGISTERS, **launch_options(tiling, *operands[:3], *tangents[:3]),
        )  # fmt: skip

    launch_fitting(plan, launch, _tiling(plan, tuning.JVP, operands, base), _smaller)
    return result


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
    shared = _prepare_hvp(plan, operands, options, tangents, inputs, dual, tf32)
    base, params = shared.base, shared.params
    key_tiling = _tiling(plan, tuning.HVP_DKV, operands, base)
    dq, dk, dv, group = plan_gradients(plan, operands, params, base, key_tiling)
    _launch_hvp(plan, shared, _tiling(plan, tuning.HVP_DQ, operands, base), (view(dq), None, None))
    both_fit = dk_and_dv_fit(operands, base)
    for results in [(view(dk), view(dv))] if both_fit else [(view(dk), None), (None, view(dv))]:
        _launch_hvp(plan, shared._replace(base=replace(base, kv_outer=True)), key_tiling, (*results, None), group)
    if not bias_grad:
        return dq, dk, dv, None
    return dq, dk, dv, plan_bias_grad(plan, operands, inputs, shared.row_stats, params, base, shared.second_order)


def captured_hvp(
    plan: Plan,
    operands: Operands,
    options: Options,
    inputs: BackwardInputs,
    slots: tuple[int, ...],
    sums: list[Buffer],
    tangents: Tangents,
    dual: DualResult,
    tf32: bool,
) -> None:
    """Add the tangents of the gradients of the score function's tensors in `slots` to `sums`."""
    shared = _prepare_hvp(plan, operands, options, tangents, inputs, dual, tf32)
    scatter = partial(gradient_function, options.score_mod, slots, shared.base.fast_tanh)
    base = replace(shared.base, captured_gradients=scatter(), captured_gradients_of_slope=scatter(True))
    tiling = _tiling(plan, tuning.HVP_DQ, operands, base)
    _launch_hvp(plan, shared._replace(base=base), tiling, (None, None, tuple(sums)))


class _Hvp(NamedTuple):
    """What the launches of a second derivative share."""

    operands: Operands
    options: Options
    tangents: Tangents
    dout: Buffer
    row_stats: RowStats
    second_order: SecondOrder
    params: Params
    base: Config


def _prepare_hvp(
    plan: Plan,
    operands: Operands,
    options: Options,
    tangents: Tangents,
    inputs: BackwardInputs,
    dual: DualResult,
    tf32: bool,
) -> _Hvp:
    params = plan_block_table(plan, operands, options, make_params(operands, options, backward=True))
    base = base_config(operands, options, plan.device, tf32)
    row_stats, tangent_stats = (
        plan_bwd_preprocess(plan, operands._replace(sink_logits=None), given, params, base)[0]
        for given in (inputs, inputs._replace(out=dual.out_tangent, dlse=None))
    )
    second_order = SecondOrder(_tangent_params(operands, options, tangents), tangent_stats, dual.lse_tangent)
    return _Hvp(operands, options, tangents, inputs.dout, row_stats, second_order, params, base)


def _launch_hvp(plan: Plan, shared: _Hvp, best: Tiling, results: tuple[Any, ...], heads_per_block: int = 1) -> None:
    operands, options, tangents, dout, row_stats, second_order, params, base = shared
    pairs = (view(operands.q), view(dout)), (view(operands.k), view(operands.v))

    def launch(tiling: Tiling) -> None:
        cfg, schedule, block_lists = plan_tiles(plan, operands, options, params, base, tiling, heads_per_block)
        plan.launch(
            attention_hvp, (schedule.total,), pairs[cfg.kv_outer], pairs[not cfg.kv_outer], row_stats, second_order,
            *results, params, schedule, block_lists, cfg,
            **ALL_REGISTERS, **launch_options(tiling, *operands[:3], *tangents[:3], dout),
        )  # fmt: skip

    launch_fitting(plan, launch, best, _smaller)


def _tiling(plan: Plan, for_hopper: dict[int, dict[int, Tiling]], operands: Operands, cfg: Config) -> Tiling:
    has_wgmma = plan.device.capability == 90 or plan.device.interpreted
    return tuning.from_table(for_hopper if has_wgmma else tuning.HIGHER_ORDER_WITHOUT_WGMMA, operands, cfg)


def _tangent_params(operands: Operands, options: Options, tangents: Tangents) -> TangentParams:
    score = make_params(operands._replace(bias=tangents.bias, sink_logits=tangents.sink_logits), options).score
    return TangentParams(view(tangents.q), view(tangents.k), view(tangents.v), score.bias, score.sink_logits)
