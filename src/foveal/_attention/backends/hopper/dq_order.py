"""A fixed order for the additions to dQ's accumulator, which makes the fused backward pass deterministic.

A head's key tiles take turns at each dQ tile, from the last keys to the first, and a word in global memory names the
one that added last. A spare warp waits for the turns and passes them on, so the consumers only wait for dS.

Under a causal mask each key tile starts at earlier queries than the one before it, so it trails that one by itself. Key
tiles are taken from a counter in the same order, so none waits for a thread block that has not started.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...._runtime import Buffer, Plan
from ...auxiliary.bwd_preprocess import STATS_PADDING, dq_accum_blocks
from ...auxiliary.copy import plan_copy
from ...common.mask import local_block_range
from ...common.records import Config, DqAccum, Params, RowStats, Schedule, Vector
from ...common.seqlen import get_seqlen_info, load_clamped
from ...common.tile_scheduler import WorkTile, num_outer_blocks
from ..gluon.pipeline import Pipeline, consumer_wait, producer_commit
from ..gluon.scheduler import next_work
from ..gluon.sync import exit_warps, wait_until_equal
from .dq_accum import WARP, dq_tile_pointer, first_dq_tile, zero_dq_accum, zero_rows


def plan_turns(plan: Plan, accum: DqAccum, cfg: Config) -> Buffer:
    """Return a zeroed word for each dQ tile. It holds one more than the number of the key tile that added last."""
    return plan_copy(plan, None, (1, 1, 1, accum.blocks * STATS_PADDING.value // cfg.tile_inner), torch.int32)


@gluon.jit
def last_tile_first(work: WorkTile, params: Params, cfg: gl.constexpr) -> WorkTile:
    block = num_outer_blocks(get_seqlen_info(params.seqlens, work.sequence), cfg) - 1 - work.block
    return WorkTile(work.sequence, work.head, gl.where(work.block < 0, -1, block), ())


@gluon.jit
def _is_out_of_order(offsets: Vector, sequences: int, rows: int) -> gl.tensor:
    """Return whether packed offsets fall anywhere but into the zeros that may end them."""
    first_fall, last_end = gl.to_tensor(sequences), -1
    if offsets is not None:
        for first in range(0, sequences, 128):
            index = gl.minimum(first + gl.arange(0, 128, WARP), sequences - 1)
            starts, ends = load_clamped(offsets, index, rows), load_clamped(offsets, index + 1, rows)
            first_fall = gl.minimum(first_fall, gl.min(gl.where(ends < starts, index, sequences), 0))
            last_end = gl.maximum(last_end, gl.max(gl.where(ends > 0, index, -1), 0))
    return first_fall <= last_end


@gluon.jit
def _pass_turn(accum_pipeline: Pipeline, count: gl.tensor, turn: gl.tensor, work: WorkTile) -> None:
    consumer_wait(accum_pipeline, count)
    gl.atomic_xchg(turn, work.block + 1, sem="release")


@gluon.jit
def _take_turns(
    dq_pipelines: gl.tuple,
    work_pipeline: Pipeline,
    turns: gl.tensor,
    row_stats: RowStats,
    params: Params,
    schedule: Schedule,
    cfg: gl.constexpr,
) -> None:
    """Commit each step's stage of dS when its turn comes. The first to add to a dQ tile zeroes it instead."""
    ds_pipeline, accum_pipeline = dq_pipelines
    accum = row_stats.dq_accum
    # Wrong offsets make sequences overlap or lose tiles, so that a turn might never come.
    never_waits = _is_out_of_order(params.seqlens.cu_seqlens_q, params.seqlens.sequences, params.seqlens.queries)
    never_waits |= _is_out_of_order(params.seqlens.cu_seqlens_k, params.seqlens.sequences, params.seqlens.keys)
    count, work_count = 0, 0
    work = next_work(work_pipeline, work_count)
    while work.block >= 0:
        seqlen = get_seqlen_info(params.seqlens, work.sequence)
        first_head = work.head * schedule.heads_per_block
        first_key = work.block * cfg.tile_outer
        own = local_block_range(first_key, cfg.tile_outer, seqlen, params.local, cfg)
        before = local_block_range(first_key + cfg.tile_outer, cfg.tile_outer, seqlen, params.local, cfg)
        is_first, held = never_waits | (first_key + cfg.tile_outer >= seqlen.k_length), -1
        for head in range(first_head, first_head + schedule.heads_per_block):
            start = first_dq_tile(row_stats, head, seqlen, params, cfg)
            if work.block == 0:
                for blind in range(own.first):  # These queries see no key.
                    zero_rows(dq_tile_pointer(accum, start + blind, cfg), cfg.tile_inner, cfg)
            for block in range(own.first, own.first + own.count):
                if is_first | (block < before.first):
                    zero_rows(dq_tile_pointer(accum, start + block, cfg), cfg.tile_inner, cfg)
                else:
                    wait_until_equal(turns + start + block, work.block + 2)
                producer_commit(ds_pipeline, count)
                if held >= 0:  # A turn is taken a step ahead, so that the consumers never wait for the fence here.
                    _pass_turn(accum_pipeline, count - 1, turns + held, work)
                count, held = count + 1, start + block
        if held >= 0:
            _pass_turn(accum_pipeline, count - 1, turns + held, work)
        gl.atomic_add(accum.tiles_done + dq_accum_blocks(row_stats, first_head, seqlen, params)[0], 1, sem="release")
        work_count += 1
        work = next_work(work_pipeline, work_count)
    exit_warps()


@gluon.jit
def guard_dq_accum(
    dq_pipelines: gl.tuple,
    work_pipeline: Pipeline,
    turns: gl.tensor,
    row_stats: RowStats,
    params: Params,
    schedule: Schedule,
    cfg: gl.constexpr,
) -> None:
    """Run the spare warp that tells the consumers when they may add to the accumulator."""
    if cfg.orders_dq:
        _take_turns(dq_pipelines, work_pipeline, turns, row_stats, params, schedule, cfg)
    else:
        zero_dq_accum(dq_pipelines[1], work_pipeline, row_stats, params, schedule, cfg)
