"""The kernels that combine the partial results of split-KV, and store the output and the LSE."""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime import Plan, maximum, next_power_of_2
from ..._runtime.pdl import pdl_wait_and_launch, supports_pdl
from . import tiles
from .epilogue import scale_or_zero, store_output, store_row_outputs
from .equal_shares import has_equal_shares, row_group_from_shares
from .records import Config, Params, RowOutputs, Schedule, View, WorkTable, common_config
from .scores import LOG2E, Scales, get_scales
from .seqlen import get_seqlen_info
from .softmax import SoftmaxState, finalize
from .split_kv import Partials
from .tile_scheduler import Split, WorkTile, get_work_tile, query_and_head
from .work_queue import row_group_from_queue
from .work_table import FEW_SPLITS, GROUP_ROWS, ROW_GROUPS

BLOCKS_PER_SM = 4


class Combine(NamedTuple):
    """What the combine reads and writes."""

    partials: Partials
    out: View
    row_outputs: RowOutputs


@triton.jit
def _load_parts(partials: Partials, index: tl.tensor, used: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """Return the (splits, rows, v_dim) accumulators at a (splits, rows) index, as a tuple of chunks."""
    rows = (partials.acc_o + index * cfg.v_dim)[:, :, None]
    parts: tl.tuple = ()
    for i in tl.static_range(len(cfg.v_dim_chunks)):
        columns = i * cfg.v_dim_chunks[0] + tl.arange(0, cfg.v_dim_chunks[i])[None, None, :]
        parts += (tl.load(rows + columns, used[:, :, None] & (columns < cfg.v_dim), 0.0),)
    return parts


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
        maxes = tl.load(partials.row_max + index, used, float("-inf"))
        sums, parts = tl.load(partials.row_sum + index, used, 0.0), _load_parts(partials, index, used, cfg)
        old_max, row_max = row_max, tl.maximum(row_max, tl.max(maxes, 0))
        rescale = tl.where(old_max == float("-inf"), 0.0, tl.exp2((old_max - row_max) * scale_log2))
        weights = tl.where(maxes == float("-inf"), 0.0, tl.exp2((maxes - row_max[None, :]) * scale_log2))
        row_sum = row_sum * rescale + tl.sum(sums * weights, 0)
        summed: tl.tuple = ()
        for i in tl.static_range(len(parts)):
            weighted = scale_or_zero(parts[i], weights[:, :, None])
            summed += (acc_o[i] * rescale[:, None] + tl.sum(weighted, 0),)
        acc_o = summed
    return acc_o, SoftmaxState(row_max, row_max, row_sum)


@triton.jit
def _combine_rows(
    work: WorkTile,
    rows: tl.tensor,
    combine: Combine,
    params: Params,
    schedule: Schedule | WorkTable,
    AT_ONCE: tl.constexpr,
    cfg: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Combine the splits of some of a tile's rows, and store their output and LSE."""
    seqlen = get_seqlen_info(params.seqlens, work.sequence)
    query, head = query_and_head(work, schedule, rows, cfg)
    scales = get_scales(params, seqlen, work.head * cfg.pack_gqa // params.group)
    if PDL:
        pdl_wait_and_launch()
    acc_o, softmax = _sum_of_splits(combine.partials, work.split, rows, query < seqlen.q_length, scales, AT_ONCE, cfg)
    row_scale, row_values = finalize(softmax, head, scales, params, cfg)
    store_row_outputs(combine.row_outputs, row_values, query, head, seqlen, params)
    store_output(combine.out, acc_o, row_scale, query, head, seqlen, cfg)


@triton.jit
def combine_uniform_splits(
    combine: Combine,
    params: Params,
    schedule: Schedule,
    splits: int,
    AT_ONCE: tl.constexpr,
    cfg: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each thread block takes one row."""
    tile = tl.cast(tl.program_id(0) // combine.partials.rows, tl.int32)
    whole = get_work_tile(tile, schedule, params.seqlens, cfg)
    if whole.block >= 0:
        work = WorkTile(whole.sequence, whole.head, whole.block, Split(0, splits, splits, tile * splits))
        rows = tl.program_id(0) % combine.partials.rows + tl.arange(0, 1)
        _combine_rows(work, rows, combine, params, schedule, AT_ONCE, cfg, PDL)
    elif PDL:  # Even with nothing to do, this kernel must not end before the one that it follows.
        pdl_wait_and_launch()


@triton.jit
def combine_splits(
    combine: Combine, params: Params, table: WorkTable, AT_ONCE: tl.constexpr, cfg: tl.constexpr, PDL: tl.constexpr
) -> None:
    """A thread block loads AT_ONCE partial rows at a time: several rows of a few splits, or one row of many."""
    for index in range(tl.program_id(0), tl.load(table.base + ROW_GROUPS), tl.num_programs(0)):
        if has_equal_shares(table):
            work, group = row_group_from_shares(index, table, params.seqlens, cfg)
        else:
            work, group = row_group_from_queue(index, table, params.seqlens, cfg)
        if work.block >= 0:
            if work.split.count <= FEW_SPLITS:
                rows = group * GROUP_ROWS + tl.arange(0, GROUP_ROWS)
                _combine_rows(work, rows, combine, params, table, AT_ONCE // GROUP_ROWS, cfg, PDL)
            else:
                _combine_rows(work, group + tl.arange(0, 1), combine, params, table, AT_ONCE, cfg, PDL)
    if PDL:
        pdl_wait_and_launch()


def plan_combine(
    plan: Plan, combine: Combine, params: Params, schedule: Schedule | WorkTable, cfg: Config, splits: int | None = None
) -> None:
    """Give a Schedule with its number of `splits`, or a WorkTable."""
    width, pdl = next_power_of_2(sum(cfg.v_dim_chunks)), supports_pdl(plan.device)
    cfg = replace(common_config(cfg), tile_inner=0, page_size=0, fused_exp=False)
    if isinstance(schedule, WorkTable):
        at_once = 32 if width <= 128 else 16
        plan.launch(
            combine_splits, (BLOCKS_PER_SM * plan.device.multiprocessors,), combine, params, schedule, at_once, cfg,
            pdl, num_warps=4 if width <= 256 else 8, maxnreg=128, launch_pdl=pdl,
        )  # fmt: skip
    else:
        assert splits is not None
        at_once = next_power_of_2(maximum(splits, 32)) if splits > 8 else 8
        plan.launch(
            combine_uniform_splits, (schedule.total * combine.partials.rows,), combine, params, schedule, splits,
            at_once, cfg, pdl, launch_pdl=pdl,
        )  # fmt: skip
