"""The launches of the Hopper backend."""

import math
from dataclasses import replace
from typing import Any

import torch

from ...._runtime import Buffer, Device, Plan, gcd, minimum
from ...._runtime.gluon import registers_of
from ...auxiliary.bias_grad import plan_bias_grad, with_dbias
from ...auxiliary.block_lists import plan_block_lists
from ...auxiliary.block_table import plan_block_table
from ...auxiliary.bwd_preprocess import Flags, plan_bwd_preprocess
from ...auxiliary.copy import plan_copy, with_aligned_rows
from ...auxiliary.dq_postprocess import make_postprocess, plan_dq_postprocess, postprocess_config
from ...auxiliary.draft_tree import plan_depths
from ...auxiliary.fill_padding import has_padding, plan_fill_padding
from ...auxiliary.tangents import plan_dual_result
from ...common.params import allocate_dk_dv, allocate_dq, allocate_result, make_config, make_params, small_tensor, view
from ...common.records import Config, Params, RowOutputs, RowStats, Schedule
from ...common.tile_scheduler import dkv_heads_per_block, inner_splits, make_schedule, swizzled_schedule, with_splits
from ...heuristics import is_serving, with_bias_as_mask
from ...problem import (
    FP8,
    UNBOUNDED,
    BackwardInputs,
    DualResult,
    Gradients,
    Operands,
    Options,
    Result,
    Tangents,
    has_mask,
    has_very_long_sums,
)
from ...serving.prologue import plan_serving_prologue
from ...serving.split_kv import Combine, allocate_partials, may_split, plan_combine, split_policy
from ...serving.work_table import COUNTER
from ..gluon.kv_loader import kv_source, transposed_v_source
from ..gluon.scheduler import plan_counters
from ..gluon.tma import TmaTensor, dense_tma_tensor, sequence_tma_tensor, stage_bytes
from ..triton.shared_pages import reading_shared_pages_once
from . import tuning
from .backward import hopper_backward
from .backward_step import BackwardLoads
from .chosen_backward import backward_over_lists
from .dq_accum import ds_pipeline_bytes, plan_dq_accum
from .dq_order import plan_turns
from .epilogue import output_tensor, smem_out_bytes
from .forward import hopper_forward
from .fp8 import WIDE_STAGES, plan_transpose_v
from .jvp import DualLoads, DualOutputs, hopper_jvp
from .latent import hopper_latent_forward, with_halves
from .long_sums import for_long_rows, plan_scratch, with_segments
from .mma import ROWS
from .one_token_pages import forward_over_pages
from .producer import ForwardLoads
from .support import is_mappable, is_wide
from .tuning import HopperConfig

BIAS_READERS = 2  # of each entry, from which a bias is copied into aligned rows


@reading_shared_pages_once
def forward(plan: Plan, operands: Operands, options: Options, keep_stats: bool, tf32: bool) -> Result:
    if operands.key_indices is not None:
        return forward_over_pages(plan, operands, options, keep_stats, _plan_serving)
    if not is_wide(operands):
        operands = with_bias_as_mask(operands, options, _can_stage_bias(operands))
    params = plan_block_table(plan, operands, options, make_params(operands, options))
    params = plan_depths(plan, operands, options, params)
    base = make_config(operands, options, plan.device, tuning.narrowest_chunk(operands, options))
    result, row_outputs = allocate_result(plan, operands, options, keep_stats)
    if operands.q.dtype != FP8 and (is_serving(operands, options) or is_wide(operands)):
        _plan_serving(plan, operands, options, params, result.out, row_outputs, base)
        return result
    bias = _staged_bias(plan, operands)
    counter = plan.empty((1,), torch.int32).unaligned() if has_padding(params) else None
    plan_fill_padding(plan, params, result.out, row_outputs=row_outputs, counter=counter)
    cfg = tuning.forward_config(base, operands, options, plan.device, bias is not None)
    cfg = for_long_rows(cfg, operands, options)
    sources = _forward_sources(plan, operands._replace(bias=bias), params, base, cfg)
    cfg = _fit_forward(cfg, sources, plan.device)
    out = output_tensor(result.out, cfg.v_dim_chunks, cfg)
    _launch(plan, hopper_forward, (sources, out, row_outputs, None), operands, options, params, cfg, counter=counter)
    return result


def backward(
    plan: Plan, operands: Operands, options: Options, inputs: BackwardInputs, bias_grad: bool, tf32: bool
) -> Gradients:
    if operands.key_indices is not None:
        return backward_over_lists(plan, operands, options, inputs)
    operands = operands if bias_grad else with_bias_as_mask(operands, options)
    params = plan_block_table(plan, operands, options, make_params(operands, options, backward=True))
    base = make_config(operands, options, plan.device, tuning.narrowest_chunk(operands, options, backward=True))
    bias = _staged_bias(plan, operands)
    passes = tuning.backward_passes(base, operands, options, plan.device, bias is not None)
    splits = [inner_splits(operands, options, plan.device, cfg) for cfg in passes]
    is_reset = not tuning.is_bound_by_launches(operands, passes[0], plan.device)
    needs_max, *counters = plan_counters(plan, is_reset)
    flags = Flags(needs_max, int(is_reset))
    heads_per_block = dkv_heads_per_block(operands, options, plan.device, passes[-1])
    dq = allocate_dq(plan, operands, splits[0])
    dq_accum, post, turns = None, None, None
    if passes[0].accumulates_dq:
        passes[0] = replace(passes[0], postprocess=postprocess_config(base))
        schedule = make_schedule(operands, passes[0], heads_per_block)
        thread_blocks = _thread_blocks(schedule, options, plan.device)
        dq_accum = plan_dq_accum(plan, operands, passes[0], schedule, thread_blocks)
        post = make_postprocess(plan, operands, dq, base, thread_blocks)
        turns = plan_turns(plan, dq_accum, passes[0]) if passes[0].orders_dq else None
    row_stats, dsink = plan_bwd_preprocess(plan, operands, inputs, params, base, dq_accum, flags)
    dk, dv = allocate_dk_dv(plan, operands, heads_per_block, splits[-1])
    plan_fill_padding(plan, params, dq)
    plan_fill_padding(plan, params, dk, dv, keys=True)
    writer = with_dbias(plan, operands, options, params) if bias_grad else params
    if writer.dbias is not None and writer.dbias.base.dtype.itemsize == 2 and _starts_at_first_key(operands):
        passes[0] = replace(passes[0], vector_dbias=bool(writer.dbias.base.has_aligned_rows))
    for cfg, own, parts, counter in zip(passes, (writer, params, params), splits, counters, strict=False):
        sources = _backward_sources(operands._replace(bias=bias), inputs.dout, row_stats, cfg)
        cfg = _fit_backward(cfg, sources, plan.device)
        if has_very_long_sums(operands, options, cfg.kv_outer, heads_per_block):
            cfg = with_segments(cfg, operands)
        dq_or_dk = output_tensor(dk if cfg.kv_outer else dq, cfg.head_dim_chunks, cfg)
        dv_out = output_tensor(dv, cfg.v_dim_chunks, cfg) if cfg.computes_dv else ()
        of_dq_accum = (post, turns) if cfg.accumulates_dq else (None, None)
        arguments = (sources, row_stats, needs_max, dq_or_dk, dv_out, *of_dq_accum)
        _launch(plan, hopper_backward, arguments, operands, options, own, cfg, heads_per_block, counter, parts)
    if post is not None:
        plan_dq_postprocess(plan, post, row_stats, params, base, vectors=True)
    dbias = plan_bias_grad(plan, operands, inputs, row_stats, writer, base) if bias_grad else None
    return Gradients(dq, dk, dv, dbias, dsink)


def jvp(plan: Plan, operands: Operands, options: Options, tangents: Tangents, tf32: bool) -> DualResult:
    params = plan_block_table(plan, operands, options, make_params(operands, options))
    base = make_config(operands, options, plan.device, min_chunk=64)
    result, row_outputs = plan_dual_result(plan, operands, options, params)
    cfg = tuning.jvp_config(base, options)
    of_tangents = operands._replace(q=tangents.q, k=tangents.k, v=tangents.v)
    primal, tangent = (_forward_sources(plan, one, params, base, cfg) for one in (operands, of_tangents))
    sources = DualLoads((primal.q, tangent.q), (primal.k, tangent.k), (primal.v, tangent.v))
    cfg = _fit_forward(cfg, primal, plan.device, copies=2)
    out, out_tangent = (output_tensor(x, cfg.v_dim_chunks, cfg) for x in (result.out, result.out_tangent))
    outputs = DualOutputs(out, out_tangent, row_outputs, result.lse_tangent)
    _launch(plan, hopper_jvp, (sources, small_tensor(tangents.sink_logits), outputs), operands, options, params, cfg)
    return result


def _launch(
    plan: Plan,
    kernel: Any,
    arguments: tuple[Any, ...],
    operands: Operands,
    options: Options,
    params: Params,
    cfg: HopperConfig,
    heads_per_block: int = 1,
    counter: Buffer | None = None,
    splits: int = 1,
) -> None:
    """Launch a persistent kernel, with no more thread blocks than the SMs hold at once."""
    schedule = swizzled_schedule(operands, options, plan.device, cfg, heads_per_block if cfg.kv_outer else cfg.pack_gqa)
    if cfg.orders_dq:
        schedule = tuning.staggered(schedule, operands, options, plan.device, cfg)
    block_lists = plan_block_lists(plan, operands, options, params, schedule, cfg)
    schedule = with_splits(schedule, splits)
    blocks = _thread_blocks(schedule, options, plan.device, cfg.blocks_per_sm)
    if counter is None and (cfg.shares_gpu or (schedule.total > blocks and _needs_counter(operands, options))):
        counter = plan_counters(plan)[0]
    registers = registers_of(cfg.warpgroups, cfg.other_warps, cfg.blocks_per_sm, cfg.wide)
    plan.launch(
        kernel, (blocks,), *arguments, counter, plan_scratch(plan, params, blocks, cfg), schedule, block_lists, cfg,
        num_warps=4, maxnreg=registers.at_launch, launch_pdl=True,
    )  # fmt: skip


def _thread_blocks(schedule: Schedule, options: Options, device: Device, per_sm: int = 1) -> int:
    return minimum(schedule.total, per_sm * tuning.persistent_blocks(options, device))


def _needs_counter(operands: Operands, options: Options) -> bool:
    """Tiles that differ in length need one. Long ones can afford it, and then lose less to other streams' kernels."""
    bounded = options.left != UNBOUNDED or options.right != UNBOUNDED or options.chunk > 0
    return bounded or operands.ragged or has_mask(operands, options) or operands.key_positions >= tuning.LONG_TILES


def _can_stage_bias(operands: Operands) -> bool:
    """Return whether the bias can go through shared memory.

    TMA needs each box to start on a multiple of 16 bytes, so the keys of every sequence must start at column 0.
    """
    bias = operands.bias
    if bias is None or not _starts_at_first_key(operands):
        return False
    return bias.shape[2] > 1 and bias.dtype.itemsize <= 4 and (is_mappable(bias) or _copy_pays(operands))


def _starts_at_first_key(operands: Operands) -> bool:
    return operands.k_start is None and operands.cu_seqlens_k is None


def _copy_pays(operands: Operands) -> bool:
    """Return whether enough sequences or heads read a bias to pay for a copy with aligned rows."""
    batch, heads, _, columns = operands.bias.shape
    readers = math.prod(operands.lse_shape[:2])
    return columns > 1 and operands.bias.strides[2] != 0 and readers >= BIAS_READERS * batch * heads


def _staged_bias(plan: Plan, operands: Operands) -> Buffer | None:
    """Return the bias as TMA can load it, or None if it cannot go through shared memory."""
    bias = operands.bias
    if not _can_stage_bias(operands):
        return None
    return bias if is_mappable(bias) else plan_copy(plan, bias, with_aligned_rows(bias.shape, bias.dtype), bias.dtype)


def _bias_source(bias: Buffer, cfg: HopperConfig) -> TmaTensor | tuple[()]:
    box = (cfg.tile_inner, ROWS.value) if cfg.kv_outer else (ROWS.value, cfg.tile_inner)
    return dense_tma_tensor(bias, *[box] * (cfg.tile_outer // ROWS.value)) if cfg.staged_bias else ()


def _forward_sources(plan: Plan, operands: Operands, params: Params, base: Config, cfg: HopperConfig) -> ForwardLoads:
    if operands.v.dtype == FP8:
        v = transposed_v_source(
            plan_transpose_v(plan, operands, params.seqlens, base), cfg.tile_inner, cfg.v_dim_chunks
        )
    else:
        v = sequence_tma_tensor(operands.v, cfg.tile_inner, cfg.v_dim_chunks)
    return ForwardLoads(
        q=sequence_tma_tensor(operands.q, ROWS.value, cfg.head_dim_chunks, cfg.pack_gqa),
        k=sequence_tma_tensor(operands.k, cfg.tile_inner, cfg.head_dim_chunks),
        v=v,
        bias=_bias_source(operands.bias, cfg),
    )


def _fit_forward(cfg: HopperConfig, sources: ForwardLoads, device: Device, copies: int = 1) -> HopperConfig:
    q, k, v, bias = range(4)
    sizes = [stage_bytes(sources.q) * cfg.warpgroups, *map(stage_bytes, sources[1:])]  # type: ignore[arg-type]
    return tuning.fit_stages(
        cfg,
        stage_bytes=[copies * size for size in sizes],
        min_stages=(1, 2, 2, 1),
        # A block mask's blocks lie apart, so their loads take longer.
        extra_stage_order=[k, v, q] if cfg.block_size and cfg.blocks_per_sm > 1 else [bias, q, k, v, bias, k, v],
        smem_out_bytes=smem_out_bytes(cfg.v_dim_chunks),
        free=tuning.shared_memory_of(cfg, device),
    )


def _backward_sources(operands: Operands, dout: Buffer, row_stats: RowStats, cfg: HopperConfig) -> BackwardLoads:
    query_side, key_side = (operands.q, dout), (operands.k, operands.v)
    outer, inner = (key_side, query_side) if cfg.kv_outer else (query_side, key_side)
    stats_boxes = [(cfg.tile_inner,)] * row_stats.base.shape[0]
    return BackwardLoads(
        outer_qk=sequence_tma_tensor(outer[0], cfg.tile_outer, cfg.head_dim_chunks),
        outer_dov=sequence_tma_tensor(outer[1], cfg.tile_outer, cfg.v_dim_chunks) if cfg.computes_dq_or_dk else (),
        inner_qk=sequence_tma_tensor(inner[0], cfg.tile_inner, cfg.head_dim_chunks),
        inner_dov=sequence_tma_tensor(inner[1], cfg.tile_inner, cfg.v_dim_chunks),
        row_stats=dense_tma_tensor(row_stats.base, *stats_boxes, swizzled=False) if cfg.kv_outer else (),
        bias=_bias_source(operands.bias, cfg),
    )


def _fit_backward(cfg: HopperConfig, sources: BackwardLoads, device: Device) -> HopperConfig:
    outer_qk, outer_dov, inner_qk, inner_dov, row_stats, bias = range(6)
    # At dim 256, two stages of statistics that include dropout's keys do not fit.
    stats_stages = 1 if cfg.max_padded_dim > 192 and not cfg.prefetched_stats else 2
    # Loads queue behind the atomics, so the shortest steps need a third stage more than the next tile's K.
    deeper = [inner_qk, inner_dov] if cfg.exp_overlaps_dp and cfg.tile_inner == 64 else []
    inner, outer = [inner_dov, bias, *deeper], [outer_qk, outer_dov]
    # Tiles of 64 keys change twice as often, so the next one's K and V come first.
    first = outer + inner if cfg.splits_gradients and not cfg.staged_bias else inner + outer
    return tuning.fit_stages(
        cfg,
        stage_bytes=[stage_bytes(source) for source in sources],
        min_stages=(1, 1, 2, 1, stats_stages, 1),
        extra_stage_order=[*first, inner_qk, inner_dov, row_stats, bias],
        smem_out_bytes=smem_out_bytes(cfg.head_dim_chunks),
        free=device.shared_memory - (ds_pipeline_bytes(cfg) + tuning.SPARE_ROLE_BYTES if cfg.accumulates_dq else 0),
    )


SPLIT_OVERHEAD = 192.0  # keys
CTA_GROUP_HEADS = 8  # A token's heads lie side by side, so reading them together suits the DRAM's pages.
SCRATCH_BYTES = 1024  # through which the producer's warps exchange row numbers


def _plan_serving(
    plan: Plan, operands: Operands, options: Options, params: Params, out: Buffer, row_outputs: RowOutputs,
    base: Config, has_all_pages: bool = False,
) -> None:  # fmt: skip
    """Plan a serving call: the prologue that divides the work, a forward kernel, and the combine."""
    base = with_halves(base, operands, options) if is_wide(operands) else base
    cfg = for_long_rows(tuning.serving_config(base, operands, options), operands, options)
    cfg = _with_stages(replace(cfg, has_all_pages=has_all_pages), operands, plan.device)
    block_lists = plan_block_lists(plan, operands, options, params, make_schedule(operands, cfg, cfg.pack_gqa), cfg)
    group_heads = gcd(operands.k.shape[2], CTA_GROUP_HEADS)
    blocks = tuning.persistent_blocks(options, plan.device)
    policy = split_policy(blocks, may_split(operands, options, cfg), SPLIT_OVERHEAD, params, cfg, group_heads)
    table = plan_serving_prologue(plan, policy, out, row_outputs, params, cfg, checks_pages=not has_all_pages)
    partials = allocate_partials(plan, params, policy.slots, cfg)
    k, v = (kv_source(tensor, cfg.tile_inner, chunks, cfg.gathers_kv) for tensor, chunks in _staged(operands, cfg))
    sources = ForwardLoads(q=view(operands.q), k=k, v=v, bias=())
    counter, with_scratch = table.base[COUNTER.value].unaligned(), plan_scratch(plan, params, blocks, cfg)
    plan.launch(
        hopper_latent_forward if cfg.wide else hopper_forward, (blocks,),
        sources, view(out), row_outputs, partials, counter, with_scratch, table, block_lists, cfg,
        num_warps=4, maxnreg=registers_of(cfg.warpgroups, cfg.other_warps, 1, cfg.wide).at_launch, launch_pdl=True,
    )  # fmt: skip
    if policy.slots:
        plan_combine(plan, Combine(partials, view(out), row_outputs), params, table, cfg)


def _staged(operands: Operands, cfg: HopperConfig) -> list[tuple[Buffer, tuple[int, ...]]]:
    """Return what the K and the V pipeline hold, each with its chunks. For a latent cache, see latent.py."""
    if cfg.latent:
        k, left, right = operands.k, cfg.head_dim_chunks[: cfg.half], cfg.head_dim_chunks[cfg.half :]
        return [(k.channels(sum(left), k.shape[3]), right), (k.channels(0, sum(left)), left)]
    return [(operands.k, cfg.head_dim_chunks), (operands.v, cfg.v_dim_chunks)]


def _with_stages(cfg: HopperConfig, operands: Operands, device: Device) -> HopperConfig:
    """Choose the number of stages.

    Decoding is as fast as the bytes in flight allow, so K and V get all the memory that Q leaves.
    """
    q, k, v = range(3)
    keys, values = (cfg.tile_inner * sum(chunks) for _, chunks in _staged(operands, cfg))
    stored, taken = operands.k.dtype.itemsize, SCRATCH_BYTES
    if cfg.dequantises:
        taken += 2 * ((1 if cfg.latent else WIDE_STAGES.value) * keys + WIDE_STAGES.value * values)
    if cfg.wide:
        taken += 2 * cfg.tile_outer * cfg.tile_inner
    return tuning.fit_stages(
        cfg,
        stage_bytes=[2 * cfg.tile_outer * sum(cfg.head_dim_chunks), stored * keys, stored * values],
        min_stages=(1, 1, 1) if cfg.dequantises or (cfg.wide and not cfg.holds_back) else (1, 2, 2),
        extra_stage_order=[k, v, q, *[k, v] * 5],
        smem_out_bytes=0,
        free=device.shared_memory - taken,
    )
