"""Split-KV: several thread blocks share the keys of one query tile, and a second kernel combines their results.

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
from ..problem import Operands, Options, most_keys_seen
from . import tiles
from .epilogue import scale_or_zero, store_output, store_row_outputs
from .records import Config, Params, RowOutputs, Schedule, View, WorkTable, common_config
from .scores import LOG2E, Scales, get_scales
from .seqlen import get_seqlen_info
from .softmax import SoftmaxState, exact_scale_log2, finalize
from .tile_scheduler import Split, WorkTile, get_work_tile, query_and_head
from .work_table import ROW_GROUPS, SplitPolicy, row_group_from_table

SLOTS_PER_WORKER = 6
SHORTEST_SPLIT = 128  # keys
NEVER_SPLIT = 512  # keys, up to which a second launch costs more than it saves
COMBINED_AT_ONCE = 4096  # elements
COMBINE_BLOCKS_PER_SM = 4


class Partials(NamedTuple):
    """The unnormalised state that each split leaves of its tile, as it would be without `fused_exp`."""

    acc_o: tl.tensor  # (slots, rows, v_dim)
    row_max: tl.tensor  # (slots, rows)
    row_sum: tl.tensor
    rows: int


@triton.jit
def split_range(steps: tl.tensor, split: Split) -> tl.tuple:
    """Return the first of a tile's `steps` that belongs to a split, and the step at which it stops."""
    each, extra = steps // split.count, steps % split.count
    first = split.number * each + tl.minimum(split.number, extra)
    return first, first + each + (split.number < extra).to(tl.int32)


@triton.jit
def partial_scale(softmax: SoftmaxState, scales: Scales, cfg: tl.constexpr) -> tl.tensor:
    """Return the (M,) factor that takes the rounding error of `fused_exp` out of O and row_sum."""
    if cfg.fused_exp:
        scale_log2 = exact_scale_log2(softmax.row_max, scales.softmax_scale * LOG2E)
        excess = tl.fma(softmax.row_max, scale_log2, softmax.max_scaled * -1.0)
        return tl.where(softmax.row_sum == 0, 0.0, tl.exp2(cfg.max_offset - excess))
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


@triton.jit
def _sum_of_splits(
    partials: Partials,
    split: Split,
    rows: tl.tensor,
    real: tl.tensor,
    scales: Scales,
    AT_ONCE: tl.constexpr,
    cfg: tl.constexpr,
) -> tl.tuple:
    """Return the (ROWS, v_dim) accumulator and the softmax's state of some rows, over all the splits of their tile."""
    ROWS: tl.constexpr = rows.shape[0]
    acc_o, row_sum = tiles.zeros(ROWS, cfg.v_dim_chunks), tl.zeros([ROWS], tl.float32)
    row_max, scale_log2 = row_sum + float("-inf"), scales.softmax_scale * LOG2E
    for first in range(0, split.count, AT_ONCE):
        number = first + tl.arange(0, AT_ONCE)[:, None]
        index, used = (split.slot + number) * partials.rows + rows[None, :], (number < split.count) & real[None, :]
        pointers = (partials.acc_o + index * cfg.v_dim).reshape(AT_ONCE * ROWS)
        parts = tiles.load(pointers, used.reshape(AT_ONCE * ROWS), 1, cfg.v_dim_chunks, cfg.v_dim)
        maxes, sums = (
            tl.load(partials.row_max + index, used, float("-inf")),
            tl.load(partials.row_sum + index, used, 0.0),
        )
        old_max, row_max = row_max, tl.maximum(row_max, tl.max(maxes, 0))
        rescale = tl.where(old_max == float("-inf"), 0.0, tl.exp2((old_max - row_max) * scale_log2))
        weights = tl.where(maxes == float("-inf"), 0.0, tl.exp2((maxes - row_max[None, :]) * scale_log2))
        row_sum = row_sum * rescale + tl.sum(sums * weights, 0)
        summed: tl.tuple = ()
        for i in tl.static_range(len(parts)):
            weighted = scale_or_zero(parts[i].reshape(AT_ONCE, ROWS, cfg.v_dim_chunks[i]), weights[:, :, None])
            summed += (acc_o[i] * rescale[:, None] + tl.sum(weighted, 0),)
        acc_o = summed
    return acc_o, SoftmaxState(row_max, row_max, row_sum)


@triton.jit
def combine_splits(
    partials: Partials,
    out: View,
    row_outputs: RowOutputs,
    params: Params,
    schedule: Schedule | WorkTable,
    splits: int,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    cfg: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Combine the splits of groups of ROWS rows, and store their output and LSE. With a table, `splits` is None."""
    groups = tl.load(schedule.base + ROW_GROUPS) if splits is None else schedule.total * partials.rows
    for index in range(tl.program_id(0), groups, tl.num_programs(0)):
        if splits is None:
            work, first_row = row_group_from_table(index, schedule, params.seqlens, ROWS, cfg)
        else:
            tile, first_row = tl.cast(index // partials.rows, tl.int32), index % partials.rows
            whole = get_work_tile(tile, schedule, params.seqlens, cfg)
            work = WorkTile(whole.sequence, whole.head, whole.block, Split(0, splits, tile * splits))
        seqlen, rows = get_seqlen_info(params.seqlens, work.sequence), first_row + tl.arange(0, ROWS)
        query, head = query_and_head(work, schedule, rows, cfg)
        query = tl.where(work.block >= 0, query, seqlen.q_length)
        scales = get_scales(params, seqlen, work.head * cfg.pack_gqa // params.group)
        if PDL:
            pdl_wait_and_launch()
        acc_o, softmax = _sum_of_splits(partials, work.split, rows, query < seqlen.q_length, scales, AT_ONCE, cfg)
        if work.block >= 0:
            row_scale, row_values = finalize(softmax, head, scales, params, cfg)
            store_row_outputs(row_outputs, row_values, query, head, seqlen, params)
            store_output(out, acc_o, row_scale, query, head, seqlen, cfg)
    if PDL:  # Even with nothing to do, this kernel must not end before the one that it follows.
        pdl_wait_and_launch()


def may_split(operands: Operands, options: Options) -> bool:
    """Splits follow the whole batch, and they change the order of a row's sums."""
    return not options.batch_invariant and most_keys_seen(operands, options) > NEVER_SPLIT


def split_policy(workers: int, splits: bool, overhead: float, cfg: Config) -> SplitPolicy:
    """`overhead` is the cost of a split, in keys."""
    slots = SLOTS_PER_WORKER * workers if splits else 0
    return SplitPolicy(float(workers), overhead / cfg.tile_inner, cdiv(SHORTEST_SPLIT, cfg.tile_inner), slots)


def allocate_partials(plan: Plan, params: Params, slots: int, cfg: Config) -> Partials:
    rows = minimum(cfg.tile_outer, params.seqlens.queries * cfg.pack_gqa)
    stats, acc_o = plan.empty((2, slots, rows), torch.float32), plan.empty((slots, rows, cfg.v_dim), torch.float32)
    return Partials(acc_o=acc_o, row_max=stats[0].unaligned(), row_sum=stats[1].unaligned(), rows=rows)


def rows_per_group(cfg: Config) -> int:
    """Return how many rows a thread block combines at once, where a table gives the splits."""
    return 4 if sum(cfg.v_dim_chunks) <= 256 else 2


def plan_combine(
    plan: Plan,
    partials: Partials,
    out: View,
    row_outputs: RowOutputs,
    params: Params,
    schedule: Schedule | WorkTable,
    cfg: Config,
    splits: int | None = None,
) -> None:
    """Give a Schedule with its number of `splits`, or a WorkTable."""
    if isinstance(schedule, WorkTable):
        rows, blocks = rows_per_group(cfg), COMBINE_BLOCKS_PER_SM * plan.device.multiprocessors
        at_once = COMBINED_AT_ONCE // (rows * next_power_of_2(sum(cfg.v_dim_chunks)))
    else:
        assert splits is not None
        rows, blocks = 1, schedule.total * partials.rows
        at_once = next_power_of_2(maximum(splits, 32)) if splits > 8 else 8
    cfg = replace(common_config(cfg), tile_inner=0, page_size=0, fused_exp=False)
    pdl = supports_pdl(plan.device)
    plan.launch(
        combine_splits, (blocks,), partials, out, row_outputs, params, schedule, splits, rows, at_once, cfg, pdl,
        launch_pdl=pdl,
    )  # fmt: skip
