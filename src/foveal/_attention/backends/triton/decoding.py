"""Decoding: so few queries that the speed is that of reading K and V.

The query heads of a group share one tile, so each key is read once. If the tiles are too few to keep the whole card
reading, each one's keys are split over several blocks, and a second kernel combines what they found.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from ...._runtime import Device, Plan, cdiv, next_power_of_2
from ...._runtime.pdl import pdl_wait_and_launch, supports_pdl
from ...kernels import tiles
from ...kernels.records import Config, Problem, RowOutputs, Schedule, View
from ...kernels.scores import LOG2E, factors_of
from ...kernels.sequence import locate, owned_rows, sequence_at
from ...kernels.softmax import Running, conclude, normalised, row_index, store_rows
from ...problem import Operands, Options
from .forward import Partials, store_output
from .tuning import Tiling

TILING = Tiling(16, 64, 4, 3)
BLOCKS = 2  # for each multiprocessor
MIN_SPLIT = 128  # keys
MAX_SPLITS = 128


def tiling_of(operands: Operands, cfg: Config, rows: int) -> Tiling:
    tiling = TILING._replace(own=max(next_power_of_2(rows), 16))
    if cfg.widest * operands.q.dtype.itemsize > 512:
        return Tiling(min(tiling.own, 32), 32, 8, 2)
    # Page ids take stages of their own, ahead of the keys that they locate.
    return tiling if operands.page_table is None else tiling._replace(stages=2 * tiling.stages - 1)


def splits_of(blocks: int, keys: int, device: Device) -> int:
    """As many as keep the whole card reading, in one wave."""
    return max(min(BLOCKS * device.multiprocessors // blocks, cdiv(keys, MIN_SPLIT), MAX_SPLITS), 1)


def allocate_partials(plan: Plan, operands: Operands, options: Options, blocks: int, cfg: Config) -> Partials | None:
    """None if the keys are not to be split."""
    keys = operands.key_positions
    if options.left >= 0 and options.right >= 0:
        keys = min(keys, options.left + options.right + options.sink_tokens + 1)
    steps = cdiv(keys, cfg.step)
    splits = cdiv(steps, cdiv(steps, splits_of(blocks, keys, plan.device)))  # none that rounding would leave empty
    if splits == 1:
        return None
    shape = (*operands.lse_shape, splits)
    state, sums = plan.empty((2, *shape), torch.float32), plan.empty((*shape, cfg.v_dim), torch.float32)
    return Partials(sums, state[0].unaligned(), state[1].unaligned(), splits, cdiv(MIN_SPLIT, cfg.step))


def plan_combining(
    plan: Plan, partials: Partials, out: View, outputs: RowOutputs, problem: Problem, schedule: Schedule, cfg: Config
) -> None:
    grid = (schedule.total, min(cfg.own, problem.layout.queries * cfg.pack))
    most = max(next_power_of_2(partials.splits), 32) if partials.splits > 8 else 8
    overlap, cfg = supports_pdl(plan.device), replace(cfg, step=0, page_size=0)
    plan.launch(combine_splits, grid, partials, out, outputs, problem, schedule, cfg, most, overlap, launch_pdl=overlap)


@triton.jit
def combine_splits(
    partials: Partials,
    out: View,
    outputs: RowOutputs,
    problem: Problem,
    schedule: Schedule,
    cfg: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One block for each row."""
    work = locate(tl.program_id(0), schedule, problem.layout, cfg)
    sequence = sequence_at(problem.layout, work.sequence)
    query, head = owned_rows(work, schedule, tl.program_id(1) + tl.arange(0, 1), cfg)
    factors = factors_of(problem, sequence, work.head * cfg.pack // problem.group)
    if PDL:
        pdl_wait_and_launch()
    if (work.tile < 0) | (tl.max(query) >= sequence.q_length):
        return
    split = tl.arange(0, SPLITS)
    index = row_index(query, head, sequence, problem) * partials.splits + split
    used = split < partials.splits
    parts = tiles.load(partials.sums + index * cfg.v_dim, used, 1, cfg.v_widths, cfg.v_dim)
    peaks, totals = tl.load(partials.peak + index, used, float("-inf")), tl.load(partials.total + index, used, 0.0)
    peak = tl.max(peaks, 0, keep_dims=True)
    weights = tl.where(peaks == float("-inf"), 0.0, tl.exp2((peaks - peak) * (factors.unit * LOG2E)))
    sums: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        sums += (tl.sum(normalised(parts[i], weights[:, None]), 0, keep_dims=True),)
    running = Running(peak, peak, tl.sum(totals * weights, 0, keep_dims=True))
    normaliser, kept_rows = conclude(running, head, factors, problem, cfg)
    store_rows(outputs, kept_rows, query, head, sequence, problem)
    store_output(out, sums, normaliser, query, head, sequence, cfg)
