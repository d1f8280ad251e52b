"""The role that zeroes the dQ accumulator ahead of the work tiles, and counts the tiles that have added to it.

The main loop leaves most of the memory's bandwidth unused, so this costs less here than in the preprocess kernel. All
thread blocks take the accumulator's blocks from one counter, in the order in which tiles need them. A warp that finds
its own tile's blocks not ready zeroes more, so it never depends on a thread block that has not started.
"""

from dataclasses import replace

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...._runtime import Plan, cdiv, maximum, minimum
from ...._runtime.gluon import warpgroup_barrier
from ...common.bwd_preprocess import STATS_PADDING, dq_accum_blocks, dq_accum_pointers
from ...common.records import Config, DqAccum, Params, RowStats, Schedule
from ...common.seqlen import get_seqlen_info
from ...common.tile_scheduler import make_schedule, num_outer_blocks
from ...problem import Operands
from ..gluon.intrinsics import acquire_fence, exit_warps
from ..gluon.pipeline import Pipeline, make_pipeline, producer_commit, producer_wait_released
from ..gluon.scheduler import next_work

WARP = gl.constexpr(gl.BlockedLayout([4], [32], [1], [0]))
ZEROS = gl.constexpr(1024)  # stored in each iteration
FLAGS = gl.constexpr(128)  # checked at once


def plan_dq_accum(plan: Plan, operands: Operands, cfg: Config, schedule: Schedule, thread_blocks: int) -> DqAccum:
    """Allocate the accumulator. The blocks that the first wave of `schedule` needs are zeroed before the kernel."""
    blocks = make_schedule(operands, replace(cfg, tile_outer=STATS_PADDING.value, kv_outer=False)).total
    base = plan.empty((blocks, STATS_PADDING.value, cfg.padded_dim), torch.float32)
    one_more_head = 0 if operands.cu_seqlens_k is not None else schedule.tiles
    prezeroed = cdiv(blocks * (thread_blocks + one_more_head), maximum(schedule.total, 1))
    words = (plan.empty((size,), torch.int32) for size in (1, blocks, blocks))
    return DqAccum(base, blocks, minimum(prezeroed, blocks), *words)


@gluon.jit
def make_accum_pipeline(cfg: gl.constexpr) -> Pipeline:
    """A work tile's stage is full once its blocks are zeroed, and empty once the consumers have added their last."""
    return make_pipeline((), 1, cfg.warpgroups, 2)


@gluon.jit
def _zero_next_block(accum: DqAccum, cfg: gl.constexpr) -> None:
    if gl.load(accum.next_to_zero, volatile=True) < accum.blocks:
        block = gl.atomic_add(accum.next_to_zero, 1, sem="relaxed")
        if block < accum.blocks:
            pointers = dq_accum_pointers(accum, block, 0, cfg) + gl.arange(0, ZEROS, WARP)
            for offset in range(0, STATS_PADDING * cfg.padded_dim, ZEROS):
                gl.store(pointers + offset, 0.0)
            warpgroup_barrier()
            gl.atomic_xchg(accum.is_zeroed + block, 1, sem="release")


@gluon.jit
def _ensure_zeroed(accum: DqAccum, first: gl.tensor, stop: gl.tensor, cfg: gl.constexpr) -> None:
    """Wait for these blocks, and zero others meanwhile."""
    first = gl.maximum(first, accum.prezeroed)
    if first < stop:
        while first < stop:
            blocks = first + gl.arange(0, FLAGS, WARP)
            if gl.min(gl.load(accum.is_zeroed + blocks, blocks < stop, 1, volatile=True), 0) != 0:
                first += FLAGS
            else:
                _zero_next_block(accum, cfg)
        acquire_fence()
        warpgroup_barrier()


@gluon.jit
def zero_dq_accum(
    accum_pipeline: Pipeline,
    work_pipeline: Pipeline,
    row_stats: RowStats,
    params: Params,
    schedule: Schedule,
    cfg: gl.constexpr,
) -> None:
    """For each work tile: see that its blocks are zeroed, count the tile before it as done, and zero a share ahead.

    Zeroing any faster would hold up the consumers' atomics.
    """
    accum = row_stats.dq_accum
    count, previous = 0, -1
    work = next_work(work_pipeline, count)
    while work.block >= 0:
        seqlen = get_seqlen_info(params.seqlens, work.sequence)
        first, per_head = dq_accum_blocks(row_stats, work.head * schedule.heads_per_block, seqlen, params)
        blocks = per_head * schedule.heads_per_block
        if first != previous:
            _ensure_zeroed(accum, first, first + blocks, cfg)
        producer_commit(accum_pipeline, count)
        if count > 0:
            producer_wait_released(accum_pipeline, count - 1)
            gl.atomic_add(accum.tiles_done + previous, 1, sem="release")
        GAPS: gl.constexpr = params.seqlens.cu_seqlens_q is not None  # Up to a block follows each head.
        for _ in range(gl.cdiv(blocks + GAPS, num_outer_blocks(seqlen, cfg))):
            _zero_next_block(accum, cfg)
        count, previous = count + 1, first
        work = next_work(work_pipeline, count)
    exit_warps()
