"""The launches of the `triton` backend."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ...._runtime import Buffer, Device, Plan, cdiv, maximum, minimum, next_power_of_2
from ...._runtime.pdl import supports_pdl
from ...auxiliary.bias_grad import plan_bias_grad, with_dbias
from ...auxiliary.block_lists import plan_block_lists
from ...auxiliary.block_table import plan_block_table
from ...auxiliary.bwd_preprocess import plan_bwd_preprocess
from ...auxiliary.draft_tree import plan_depths
from ...auxiliary.fill_padding import plan_fill_padding
from ...auxiliary.tangents import ALL_REGISTERS, SecondOrder, TangentParams, plan_dual_result
from ...common.params import (
    allocate_dk_dv,
    allocate_dq,
    allocate_result,
    captured_gradients,
    make_params,
    view,
    with_two_levels,
)
from ...common.records import BlockLists, Config, Params, RowOutputs, RowStats, Schedule, Tiling, WorkTable
from ...common.tile_scheduler import dkv_heads_per_block, inner_splits, swizzled_schedule, with_splits
from ...heuristics import (
    DECODING_ROWS,
    decodes_in_full_waves,
    decoding_rows,
    is_serving,
    is_small_decoding,
    with_bias_as_mask,
)
from ...problem import (
    FP8,
    BackwardInputs,
    DualResult,
    Gradients,
    Operands,
    Options,
    Result,
    Tangents,
    has_very_long_sums,
    most_keys_seen,
)
from ...serving.fixed_splits import with_fixed_splits
from ...serving.prologue import plan_serving_prologue
from ...serving.split_kv import (
    Combine,
    Partials,
    allocate_partials,
    may_split,
    plan_combine,
    split_policy,
)
from . import chosen, tuning, wide_plans
from .backward import attention_backward
from .forward import attention_forward
from .higher_order import attention_hvp, attention_jvp
from .launching import (
    BLOCKS_PER_SM,
    base_config,
    launch_fitting,
    launch_options,
    readable,
    uniform_splits,
)
from .shared_pages import reading_shared_pages_once

_smaller = partial(tuning.smaller, min_inner=16)


@reading_shared_pages_once
def forward(plan: Plan, operands: Operands, options: Options, keep_stats: bool, tf32: bool) -> Result:
    if operands.key_indices is not None:
        return chosen.forward(plan, operands, options, keep_stats, tf32)
    if wide_plans.takes(operands, options, plan.device, backward=False):
        return wide_plans.forward(plan, operands, options, keep_stats, tf32)
    operands = with_bias_as_mask(operands, options)
    device, params = plan.device, plan_block_table(plan, operands, options, make_params(operands, options))
    params, base = plan_depths(plan, operands, options, params), base_config(operands, options, device, tf32)
    result, row_outputs = allocate_result(plan, operands, options, keep_stats)
    serves = is_serving(operands, options)
    if serves:
        base = replace(base, pack_gqa=params.group)
    if serves or options.batch_invariant:
        base = replace(base, fused_exp=False)
    if options.batch_invariant:  # A short row must get the same bits beside a very long one.
        dtype = operands.q.dtype
        base = with_two_levels(base, operands) if dtype == FP8 else with_fixed_splits(base, dtype)

    def launch(tiling: Tiling) -> None:
        cfg, schedule, block_lists = plan_tiles(plan, operands, options, params, base, tiling, base.pack_gqa)
        if serves:
            division = _divide_serving(plan, operands, options, params, schedule, (result.out, row_outputs), cfg)
        else:
            plan_fill_padding(plan, params, result.out, row_outputs=row_outputs)
            division = Division(schedule, (schedule.total, 1))
        from_table, pdl = isinstance(division.schedule, WorkTable), serves and supports_pdl(device)
        inputs, results = [view(readable(tensor, device)) for tensor in operands[:3]], (view(result.out), row_outputs)
        plan.launch(
            attention_forward, division.grid, *inputs, *results, division.partials, params, division.schedule,
            block_lists, from_table, cfg, pdl, launch_pdl=pdl, **launch_options(tiling, *operands[:3]),
        )  # fmt: skip
        if division.partials is not None:
            splits = None if from_table else division.grid[1]
            plan_combine(plan, Combine(division.partials, *results), params, division.schedule, cfg, splits)

    if options.batch_invariant:
        best = tuning.from_table(tuning.BATCH_INVARIANT, operands, base)
        launch_fitting(plan, launch, best, tuning.fewer_stages)
    else:
        best = (
            _serving_tiling(operands, options, device, base)
            if serves
            else tuning.for_call(tuning.from_table(tuning.FORWARD, operands, base), operands, options, kv_outer=False)
        )
        launch_fitting(plan, launch, best, partial(tuning.smaller, min_inner=32 if operands.q.dtype == FP8 else 16))
    return result


def backward(
    plan: Plan, operands: Operands, options: Options, inputs: BackwardInputs, bias_grad: bool, tf32: bool
) -> Gradients:
    if operands.key_indices is not None:
        return chosen.backward(plan, operands, options, inputs, tf32)
    if wide_plans.takes(operands, options, plan.device, backward=True):
        return wide_plans.backward(plan, operands, options, inputs, bias_grad, tf32)
    operands = operands if bias_grad else with_bias_as_mask(operands, options)
    device, params = plan.device, plan_block_table(plan, operands, options, make_params(operands, options, True))
    base = base_config(operands, options, device, tf32)
    row_stats, dsink = plan_bwd_preprocess(plan, operands, inputs, params, base)
    key_tiling = tuning.from_table(tuning.BACKWARD_DKV, operands, base)
    splits = [inner_splits(operands, options, device, replace(base, kv_outer=keys)) for keys in (False, True)]
    dq, dk, dv, heads_per_block = plan_gradients(plan, operands, options, params, base, key_tiling, *splits)
    run_pass = partial(_backward_pass, plan, operands, options, inputs.dout, row_stats)
    writer = with_dbias(plan, operands, options, params) if bias_grad else params
    run_pass(writer, base, 1, tuning.from_table(tuning.BACKWARD_DQ, operands, base), False, dq, splits=splits[0])
    run_pass = partial(run_pass, params, base, heads_per_block, kv_outer=True, splits=splits[1])
    if dk_and_dv_fit(operands, base):
        run_pass(key_tiling, dq_or_dk=dk, dv=dv)
    else:
        run_pass(key_tiling, dq_or_dk=dk)
        run_pass(tuning.from_table(tuning.FORWARD, operands, base), dv=dv)
    dbias = plan_bias_grad(plan, operands, inputs, row_stats, writer, base) if bias_grad else None
    return Gradients(dq, dk, dv, dbias, dsink)


def captured_backward(
    plan: Plan,
    operands: Operands,
    options: Options,
    inputs: BackwardInputs,
    slots: tuple[int, ...],
    sums: list[Buffer],
    tf32: bool,
) -> None:
    """Add the gradients of the score function's tensors in `slots` to `sums`."""
    params = plan_block_table(plan, operands, options, make_params(operands, options, True))
    base = base_config(operands, options, plan.device, tf32)
    row_stats, _ = plan_bwd_preprocess(plan, operands, inputs, params, base)
    base = replace(base, captured_gradients=captured_gradients(operands, options, slots, base))
    tiling = tuning.from_table(tuning.BACKWARD_DQ, operands, base)
    _backward_pass(plan, operands, options, inputs.dout, row_stats, params, base, 1, tiling, False, sums=tuple(sums))


def _backward_pass(
    plan: Plan,
    operands: Operands,
    options: Options,
    dout: Buffer,
    row_stats: RowStats,
    params: Params,
    base: Config,
    heads_per_block: int,
    best: Tiling,
    kv_outer: bool,
    dq_or_dk: Buffer | None = None,
    dv: Buffer | None = None,
    sums: tuple[Buffer, ...] | None = None,
    splits: int = 1,
) -> None:
    query_side, key_side = (view(operands.q), view(dout)), (view(operands.k), view(operands.v))
    sides = (key_side, query_side) if kv_outer else (query_side, key_side)
    base, heads_per_block = replace(base, kv_outer=kv_outer), heads_per_block if kv_outer else 1

    def launch(tiling: Tiling) -> None:
        cfg, schedule, block_lists = plan_tiles(plan, operands, options, params, base, tiling, heads_per_block)
        schedule = with_splits(schedule, splits)
        plan.launch(
            attention_backward, (schedule.total,), *sides, row_stats, dq_or_dk and view(dq_or_dk), dv and view(dv),
            sums, params, schedule, block_lists, cfg, **launch_options(tiling, *operands[:3], dout),
        )  # fmt: skip

    launch_fitting(plan, launch, tuning.for_call(best, operands, options, kv_outer, backward=True), _smaller)


def plan_tiles(
    plan: Plan,
    operands: Operands,
    options: Options,
    params: Params,
    base: Config,
    tiling: Tiling,
    heads_per_block: int = 1,
) -> tuple[Config, Schedule, BlockLists | None]:
    """Return the config for a tiling, the order of its outer tiles, and the inner ones that each visits."""
    cfg = replace(base, tile_outer=tiling.tile_outer, tile_inner=tiling.tile_inner)
    if not cfg.fixed_split and has_very_long_sums(operands, options, cfg.kv_outer, heads_per_block):
        cfg = with_two_levels(cfg, operands)
    schedule = swizzled_schedule(operands, options, plan.device, cfg, heads_per_block)
    return cfg, schedule, plan_block_lists(plan, operands, options, params, schedule, cfg)


def plan_gradients(
    plan: Plan,
    operands: Operands,
    options: Options,
    params: Params,
    base: Config,
    key_tiling: Tiling,
    dq_splits: int = 1,
    dkv_splits: int = 1,
) -> tuple[Buffer, Buffer, Buffer, int]:
    """Return dQ, dK and dV with their padding filled, and the query heads that a thread block sums over."""
    cfg = replace(base, tile_outer=key_tiling.tile_outer, kv_outer=True)
    heads_per_block = dkv_heads_per_block(operands, options, plan.device, cfg)
    dq, (dk, dv) = allocate_dq(plan, operands, dq_splits), allocate_dk_dv(plan, operands, heads_per_block, dkv_splits)
    plan_fill_padding(plan, params, dq)
    plan_fill_padding(plan, params, dk, dv, keys=True)
    return dq, dk, dv, heads_per_block


def dk_and_dv_fit(operands: Operands, cfg: Config) -> bool:
    """Return whether both accumulators fit in the registers together."""
    return cfg.max_padded_dim * operands.q.dtype.itemsize <= 256


# Tile sizes and splits for serving, where reading K and V mostly sets the speed.
#
# The query heads of a group share one tile, so each key is read once, and long rows are split: see split_kv.py.

TILING = Tiling(16, 64, 4, 3)
UNSPLIT_TILING = Tiling(16, 128, 4, 3)  # One such thread block has as many bytes in flight as two of the others.
SPLIT_OVERHEAD = 128.0  # keys


class Division(NamedTuple):
    """How a launch's thread blocks find their work."""

    schedule: Any  # a Schedule or a WorkTable
    grid: tuple[int, int]
    partials: Partials | None = None


def _serving_tiling(operands: Operands, options: Options, device: Device, cfg: Config) -> Tiling:
    if _fills_gpu_unsplit(operands, options, device):
        return UNSPLIT_TILING
    tiling = TILING._replace(tile_outer=next_power_of_2(maximum(decoding_rows(operands, options) or DECODING_ROWS, 16)))
    if cfg.max_padded_dim * operands.q.dtype.itemsize > 512:
        return Tiling(min(tiling.tile_outer, 32), 32, 8, 2)
    # Loads of page ids take pipeline stages of their own, ahead of the keys that they locate.
    return tiling if operands.page_table is None else tiling._replace(stages=2 * tiling.stages - 1)


def _fills_gpu_unsplit(operands: Operands, options: Options, device: Device) -> bool:
    """Return whether decoding fills the GPU without splits.

    A combine would then cost more than splitting saves. The tiling needs an H100's shared memory.
    """
    return device.capability == 90 and decodes_in_full_waves(operands, options, device.multiprocessors)


def _divide_serving(
    plan: Plan,
    operands: Operands,
    options: Options,
    params: Params,
    schedule: Schedule,
    results: tuple[Buffer, RowOutputs],
    cfg: Config,
) -> Division:
    """Plan what runs before the main kernel, which includes filling the rows outside every sequence."""
    keys, workers = most_keys_seen(operands, options), BLOCKS_PER_SM * plan.device.multiprocessors
    can_split = may_split(operands, options, cfg)
    if can_split and (cfg.fixed_split or (operands.ragged and not is_small_decoding(operands, options))):
        policy = split_policy(workers, True, SPLIT_OVERHEAD, params, cfg)
        if cfg.fixed_split:  # Every slot costs a thread block, and the queue counts on only three quarters of them.
            policy = policy._replace(slots=minimum(policy.slots, 2 * schedule.total * cdiv(keys, cfg.fixed_split)))
        table = plan_serving_prologue(plan, policy, *results, params, cfg)
        return Division(table, (schedule.total + policy.slots, 1), allocate_partials(plan, params, policy.slots, cfg))
    plan_fill_padding(plan, params, results[0], row_outputs=results[1])
    splits = 1
    if can_split and not _fills_gpu_unsplit(operands, options, plan.device):
        splits = uniform_splits(workers // schedule.total, keys, cfg)
    if splits == 1:
        return Division(schedule, (schedule.total, 1))
    return Division(schedule, (schedule.total, splits), allocate_partials(plan, params, schedule.total * splits, cfg))


# The launches of forward mode and of second derivatives.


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
    dq, dk, dv, group = plan_gradients(plan, operands, options, params, base, key_tiling)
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
    scatter = partial(captured_gradients, operands, options, slots, shared.base)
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
