"""Split-KV: several thread blocks share the keys of one query tile, and a combine kernel adds up their results.

The splits are those of a WorkTable. Or else, where a call is too short to pay for building one, every tile of a
Schedule has the same number.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._runtime import Plan, cdiv, maximum, minimum, next_power_of_2
from ..._runtime.pdl import pdl_wait_and_launch, supports_pdl
from ..common import tiles
from ..common.epilogue import scale_or_zero, store_output, store_row_outputs
from ..common.records import Config, Params, RowOutputs, Schedule, View, WorkTable, common_config
from ..common.scores import Scales, get_scales
from ..common.seqlen import SeqlenInfo, get_seqlen_info
from ..common.softmax import SoftmaxState, finalize, largest_exponent
from ..common.tile_scheduler import Split, get_work_tile, query_and_head
from ..problem import UNBOUNDED, Operands, Options, has_mask, most_keys_seen
from .fixed_splits import Sum, add_split, split_weight
from .stream_k import is_stream_k, stream_k_row_group
from .work_queue import has_row_per_lane, row_group_from_queue
from .work_table import COUNTER, GROUP_ROWS, ROW_GROUPS, SplitPolicy

SLOTS_PER_WORKER = 6
SHORTEST_SPLIT = 128  # keys
NEVER_SPLIT = 512  # keys, up to which a second launch costs more than it saves


class Partials(NamedTuple):
    """The unnormalised state that each split leaves of its tile, with row_max for its shift."""

    acc_o: tl.tensor  # (slots, rows, v_dim)
    row_max: tl.tensor  # (slots, rows)
    row_sum: tl.tensor
    rows: int


@triton.jit
def split_range(steps: tl.tensor, split: Split, cfg: tl.constexpr) -> tl.tuple:
    """Return the first of a tile's `steps` that belongs to a split, and the step at which it stops."""
    # A product of integers could overflow. Neighbouring splits round alike, so they meet at the same step.
    ratio = cfg.fixed_split / cfg.tile_inner if cfg.fixed_split else steps.to(tl.float32) / split.count
    first = tl.minimum(tl.fma(tl.cast(split.first, tl.float32), ratio, 0.5).to(tl.int32), steps)
    stop = tl.minimum(tl.fma(tl.cast(split.stop, tl.float32), ratio, 0.5).to(tl.int32), steps)
    return first, tl.where(split.stop == split.count, steps, stop)


@triton.jit
def partial_scale(softmax: SoftmaxState, scales: Scales, cfg: tl.constexpr) -> tl.tensor:
    """Return the (M,) factor that makes O and row_sum relative to row_max itself, and not to the shift."""
    if cfg.fused_exp or cfg.block_scaled:
        return tl.where(softmax.row_sum == 0, 0.0, tl.exp2(cfg.max_offset - largest_exponent(softmax, scales, cfg)))
    else:
        return softmax.row_sum * 0 + 1


@triton.jit
def store_partial_stats(
    partials: Partials, slot: tl.tensor, rows: tl.tensor, real: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> None:
    """Store the (M,) statistics of the `real` ones among a tile's `rows`."""
    tl.store(partials.row_max + slot * partials.rows + rows, row_max, real)
    tl.store(partials.row_sum + slot * partials.rows + rows, row_sum, real)


@triton.jit
def partial_rows(partials: Partials, slot: tl.tensor, rows: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return pointers to rows of a slot's accumulator."""
    return partials.acc_o + (slot * partials.rows + rows) * cfg.v_dim


def may_split(operands: Operands, options: Options, cfg: Config) -> bool:
    """Return whether several thread blocks may share a tile's keys.

    Splits that follow the batch change the order of a row's sums. Fixed ones need a tile to visit every block in turn.
    """
    if cfg.fixed_split:
        skips_blocks = options.left != UNBOUNDED or options.chunk > 0 or has_mask(operands, options)
        return not skips_blocks and operands.key_positions > cfg.fixed_split
    return not options.batch_invariant and most_keys_seen(operands, options) > NEVER_SPLIT


def split_policy(
    workers: int, splits: bool, overhead: float, params: Params, cfg: Config, group_heads: int = 0
) -> SplitPolicy:
    """Return the limits within which keys are split. `overhead` is the cost of a split, in keys."""
    slots, group_heads = (SLOTS_PER_WORKER * workers, group_heads) if splits else (0, 0)
    if cfg.fixed_split:  # Its splits cannot grow with the batch, so a call whose slots have few rows gets more slots.
        slots, group_heads = slots * minimum(cdiv(128, _slot_rows(params, cfg)), 4), 0
    return SplitPolicy(workers, overhead / cfg.tile_inner, cdiv(SHORTEST_SPLIT, cfg.tile_inner), slots, group_heads)


def _slot_rows(params: Params, cfg: Config) -> int:
    return minimum(cfg.tile_outer, params.seqlens.queries * cfg.pack_gqa)


def allocate_partials(plan: Plan, params: Params, slots: int, cfg: Config) -> Partials:
    rows = _slot_rows(params, cfg)
    stats, acc_o = plan.empty((2, slots, rows), torch.float32), plan.empty((slots, rows, cfg.v_dim), torch.float32)
    return Partials(acc_o=acc_o, row_max=stats[0].unaligned(), row_sum=stats[1].unaligned(), rows=rows)


REGISTERS_PER_SM = 65536


class Combine(NamedTuple):
    """What the combine reads and writes."""

    partials: Partials
    out: View
    row_outputs: RowOutputs


@triton.jit
def _load_splits(partials: Partials, slots: tl.tensor, rows: tl.tensor, used: tl.tensor, cfg: tl.constexpr) -> Sum:
    index = slots * partials.rows + rows
    return Sum(
        tiles.load(partials.acc_o + index * cfg.v_dim, used, 1, cfg.v_dim_chunks, cfg.v_dim),
        tl.load(partials.row_max + index, used, float("-inf")),
        tl.load(partials.row_sum + index, used, 0.0),
    )


@triton.jit
def _sum_by_lane(
    partials: Partials,
    split: Split,
    rows: tl.tensor,
    real: tl.tensor,
    firsts: tl.tensor,
    stride: tl.tensor,
    scales: Scales,
    UNROLL: tl.constexpr,
    cfg: tl.constexpr,
) -> Sum:
    """Sum partial results.

    Each lane adds up its row's splits from its first, by `stride`. No thread needs another's values.
    """
    acc_o, row_sum = tiles.zeros(rows.shape[0], cfg.v_dim_chunks), tl.zeros(rows.shape, tl.float32)
    row_max = row_sum + float("-inf")
    for start in range(0, split.count, stride * UNROLL):
        loaded: tl.tuple = ()
        new_max = row_max
        for i in tl.static_range(UNROLL):  # All the loads are issued before any is used.
            number = start + i * stride + firsts
            part = _load_splits(partials, split.slot + number, rows, real & (number < split.count), cfg)
            loaded += (part,)
            new_max = tl.maximum(new_max, part.row_max)
        if cfg.fixed_split:
            for i in tl.static_range(UNROLL):
                acc_o, row_max, row_sum = add_split(Sum(acc_o, row_max, row_sum), Sum(*loaded[i]), scales)
        else:
            rescale = split_weight(row_max, new_max, scales)
            acc_o, row_max, row_sum = tiles.scaled(acc_o, rescale[:, None]), new_max, row_sum * rescale
            for i in tl.static_range(UNROLL):
                part_o, part_max, part_sum = loaded[i]
                weight = split_weight(part_max, row_max, scales)
                acc_o, row_sum = add_weighted(acc_o, part_o, weight), row_sum + part_sum * weight
    return Sum(acc_o, row_max, row_sum)


@triton.jit
def add_weighted(acc_o: tl.tuple, part: tl.tuple, weight: tl.tensor) -> tl.tuple:
    total: tl.tuple = ()
    for i in tl.static_range(len(acc_o)):
        total += (acc_o[i] + scale_or_zero(part[i], weight[:, None]),)
    return total


@triton.jit
def _sum_of_lanes(lanes: Sum, scales: Scales, COPIES: tl.constexpr) -> Sum:
    """Add up lanes that all hold the same row, and return so many copies of the result."""
    row_max, zeros = tl.max(lanes.row_max, 0), tl.zeros([COPIES], tl.float32)
    weight = split_weight(lanes.row_max, row_max, scales)
    acc_o = [tl.sum(scale_or_zero(chunk, weight[:, None]), 0)[None, :] + zeros[:, None] for chunk in lanes.acc_o]
    return Sum(acc_o, row_max + zeros, tl.sum(lanes.row_sum * weight, 0) + zeros)


@triton.jit
def _store(
    combine: Combine,
    total: Sum,
    query: tl.tensor,
    head: tl.tensor,
    seqlen: SeqlenInfo,
    scales: Scales,
    params: Params,
    cfg: tl.constexpr,
) -> None:
    softmax = SoftmaxState(total.row_max, total.row_max, total.row_sum)
    row_scale, row_values = finalize(softmax, head, scales, params, cfg)
    store_row_outputs(combine.row_outputs, row_values, query, head, seqlen, params)
    store_output(combine.out, total.acc_o, row_scale, query, head, seqlen, cfg)


@triton.jit
def combine_uniform_splits(
    combine: Combine,
    params: Params,
    schedule: Schedule,
    splits: int,
    LANES: tl.constexpr,
    cfg: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Combine the splits of rows that all have as many.

    Each thread block takes one row, and has a lane for each split, so that one wave of loads fetches them all.
    """
    partials, tile, row = combine.partials, tl.program_id(0), tl.program_id(1)
    work = get_work_tile(tile, schedule, params.seqlens, cfg)
    seqlen = get_seqlen_info(params.seqlens, work.sequence)
    query, head = query_and_head(work, schedule, row + tl.arange(0, 1), cfg)
    scales = get_scales(params, seqlen, work.head * cfg.pack_gqa // params.group)
    if PDL:
        pdl_wait_and_launch()
    if (work.block >= 0) & (tl.max(query) < seqlen.q_length):
        number = tl.arange(0, LANES)
        parts = _load_splits(partials, tile * splits + number, row, number < splits, cfg)
        _store(combine, _sum_of_lanes(parts, scales, 1), query, head, seqlen, scales, params, cfg)


@triton.jit
def combine_splits(
    combine: Combine, params: Params, table: WorkTable, UNROLL: tl.constexpr, cfg: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Combine the splits that a work table lists.

    A thread block's lanes take a row each of a tile that has few splits. Of any other, they share one row.
    """
    lanes = tl.arange(0, GROUP_ROWS)
    for index in range(tl.program_id(0), tl.load(table.base + ROW_GROUPS), tl.num_programs(0)):
        if is_stream_k(table):
            work, group = stream_k_row_group(index, table, params.seqlens, cfg)
        else:
            work, group = row_group_from_queue(index, table, params.seqlens, cfg)
        if work.block >= 0:
            few = has_row_per_lane(work.split.count, cfg)
            rows, firsts = tl.where(few, group * GROUP_ROWS + lanes, group), tl.where(few, 0, lanes)
            seqlen = get_seqlen_info(params.seqlens, work.sequence)
            query, head = query_and_head(work, table, rows, cfg)
            scales = get_scales(params, seqlen, work.head * cfg.pack_gqa // params.group)
            if PDL:
                pdl_wait_and_launch()
            real, stride = query < seqlen.q_length, tl.where(few, 1, GROUP_ROWS)
            total = _sum_by_lane(combine.partials, work.split, rows, real, firsts, stride, scales, UNROLL, cfg)
            if not few:
                total = _sum_of_lanes(total, scales, GROUP_ROWS)
            _store(combine, total, tl.where(firsts == 0, query, seqlen.q_length), head, seqlen, scales, params, cfg)
    if PDL:  # Even with nothing to do, this kernel must not end before the one that it follows.
        pdl_wait_and_launch()
    tl.store(table.base + COUNTER, 0, tl.program_id(0) == 0)  # The next layer may use this table again.


class Launch(NamedTuple):
    blocks_per_sm: int
    warps: int
    unroll: int


def _launch_of(cfg: Config) -> Launch:
    """Choose the combine's launch.

    Latency bounds the combine. Tall tiles need many thread blocks to hide it, and short ones many loads in each.
    """
    if cfg.fixed_split and cfg.v_dim <= 256:  # One lane adds up all of a row's splits.
        return Launch(2, 4, 8)
    if cfg.tile_outer >= 128 and cfg.v_dim <= 128:
        return Launch(8, 4, 2)
    return Launch(4, 4, 4 if cfg.v_dim <= 256 else 1)


def plan_combine(
    plan: Plan, combine: Combine, params: Params, schedule: Schedule | WorkTable, cfg: Config, splits: int | None = None
) -> None:
    """Give a Schedule with its number of `splits`, or a WorkTable."""
    cfg = replace(common_config(cfg), tile_inner=0, page_size=0, two_level=False)
    cfg = replace(cfg, fused_exp=False, block_scaled=False, shift_slack=0.0)
    pdl = supports_pdl(plan.device)
    if isinstance(schedule, WorkTable):
        # In one chunk a row spans all the warps. Triton's sum across warps would be full of bank conflicts.
        cfg = replace(cfg, v_dim_chunks=(512,)) if 256 < cfg.v_dim <= 512 else cfg
        blocks_per_sm, warps, unroll = _launch_of(cfg)
        plan.launch(
            combine_splits, (blocks_per_sm * plan.device.multiprocessors,), combine, params, schedule, unroll, cfg, pdl,
            num_warps=warps, maxnreg=min(REGISTERS_PER_SM // (blocks_per_sm * warps * 32), 255), launch_pdl=pdl,
        )  # fmt: skip
    else:
        assert splits is not None
        lanes = next_power_of_2(maximum(splits, 32)) if splits > 8 else 8
        grid = (schedule.total, combine.partials.rows)
        plan.launch(combine_uniform_splits, grid, combine, params, schedule, splits, lanes, cfg, pdl, launch_pdl=pdl)
