"""From the fp32 accumulator to dQ: each strip is put back in row order, scaled and rounded.

Two spare warps of the backward kernel do this beside the main loop, for heads whose work tiles are all done. They stop
when the tiles run out, and the postprocess kernel takes what is left. So nothing ever waits for them.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...._runtime import Buffer, Plan
from ...._runtime.pdl import pdl_wait_and_launch
from ...common import tiles
from ...common.bwd_preprocess import dq_accum_blocks, dq_accum_pointers
from ...common.params import view
from ...common.records import Config, Params, RowStats, Schedule, View, common_config, without_functions
from ...common.seqlen import SeqlenInfo, get_seqlen_info
from ...common.tile_scheduler import WorkTile, get_work_tile, make_schedule, num_outer_blocks
from ...problem import Operands
from ..gluon.intrinsics import exit_warps, sleep
from .dq_accum import STRIP

TILE = tl.constexpr(32)  # queries
COLUMNS = gl.constexpr(32)
# Each thread loads 16 bytes twice, and stores to two rows.
STRIP_LAYOUT = gl.constexpr(
    gl.DistributedLinearLayout([[1], [2], [256]], [[4], [8], [128], [16], [32]], [[64]], [], [512])
)
POLL_NANOSECONDS = gl.constexpr(1000)


class Postprocess(NamedTuple):
    """Thread block `b` of the backward kernel takes every `thread_blocks`-th tile of `schedule`, from the `b`-th."""

    dq: View
    schedule: Schedule
    thread_blocks: int
    stopped_at: Any  # (thread_blocks,): the first tile that each has left


@triton.jit
def _in_row_order(strips: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return the (rows, COLUMNS) values of whole strips."""
    STRIPS: tl.constexpr = strips.numel // (STRIP * COLUMNS)
    return strips.reshape(STRIPS, COLUMNS // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5).reshape(STRIPS * STRIP, COLUMNS)


@gluon.jit
def _postprocess_tile(
    work: WorkTile, seqlen: SeqlenInfo, dq: View, row_stats: RowStats, params: Params, cfg: gl.constexpr
) -> None:
    """The role has so few registers that it takes COLUMNS of one strip at a time."""
    block, _ = dq_accum_blocks(row_stats, work.head, seqlen, params)
    for first in range(work.block * TILE, gl.minimum(work.block * TILE + TILE, seqlen.q_length), STRIP):
        offsets = gl.arange(0, STRIP * COLUMNS, STRIP_LAYOUT)
        LAYOUT: gl.constexpr = _in_row_order(offsets, COLUMNS).type.layout
        query = first + gl.arange(0, STRIP, gl.SliceLayout(1, LAYOUT))[:, None]
        columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        strip = dq_accum_pointers(row_stats.dq_accum, block, first, cfg) + offsets % 256
        rows = tiles.row_pointers(dq, seqlen.q_batch, work.head, seqlen.q_start, query) + columns % 16
        for column in gl.static_range(0, cfg.dim, COLUMNS):
            inside = None if column + COLUMNS <= cfg.padded_dim else offsets < (cfg.padded_dim - column) * STRIP
            sums = gl.load(strip + column * STRIP + offsets // 256 * 256, inside, cache_modifier=".cg")
            real = query < seqlen.q_length
            if column + COLUMNS > cfg.dim:
                real &= columns < cfg.dim - column
            gl.store(rows + column + columns // 16 * 16, _in_row_order(sums, COLUMNS) * params.score.scale, real)


@gluon.jit
def postprocess_finished_heads(
    post: Postprocess,
    row_stats: RowStats,
    counter: gl.tensor,
    params: Params,
    schedule: Schedule,
    cfg: gl.constexpr,
) -> None:
    """The role of the two spare warps. `counter` and `schedule` are those of the work tiles."""
    index = gl.program_id(0)
    while (index < post.schedule.total) & (gl.atomic_add(counter, 0, sem="relaxed") <= schedule.total):
        work = get_work_tile(index, post.schedule, params.seqlens, cfg.postprocess)
        seqlen = get_seqlen_info(params.seqlens, work.sequence)
        if (work.block < 0) | (seqlen.k_length == 0):
            index += post.thread_blocks
        else:  # Work tiles are counted at the first head that they span.
            block, _ = dq_accum_blocks(row_stats, work.head - work.head % schedule.heads_per_block, seqlen, params)
            if gl.atomic_add(row_stats.dq_accum.tiles_done + block, 0, sem="acquire") < num_outer_blocks(seqlen, cfg):
                sleep(POLL_NANOSECONDS)
            else:
                _postprocess_tile(work, seqlen, post.dq, row_stats, params, cfg)
                index += post.thread_blocks
    gl.store(post.stopped_at + gl.program_id(0), index)
    exit_warps()


@triton.jit
def dq_postprocess(post: Postprocess, row_stats: RowStats, params: Params, cfg: tl.constexpr) -> None:
    """Take the tiles that the role has left. Those of a sequence with no keys may not have been zeroed."""
    pdl_wait_and_launch()
    # The tiles go in reverse, because those that were accumulated last are still in the L2 cache.
    index = post.schedule.total - 1 - tl.program_id(0)
    work = get_work_tile(index, post.schedule, params.seqlens, cfg)
    seqlen = get_seqlen_info(params.seqlens, work.sequence)
    has_keys = seqlen.k_length > 0
    if (work.block < 0) | (has_keys & (index < tl.load(post.stopped_at + index % post.thread_blocks))):
        return
    block, _ = dq_accum_blocks(row_stats, work.head, seqlen, params)
    first = work.block * TILE
    starts = dq_accum_pointers(row_stats.dq_accum, block, first + STRIP * tl.arange(0, TILE // STRIP), cfg)[:, None]
    tile: tl.tuple = ()
    for i in tl.static_range(len(cfg.head_dim_chunks)):
        offsets = i * cfg.head_dim_chunks[0] * STRIP + tl.arange(0, STRIP * cfg.head_dim_chunks[i])[None, :]
        sums = tl.load(starts + offsets, has_keys, 0.0)
        tile += (_in_row_order(sums, cfg.head_dim_chunks[i]) * params.score.scale,)
    query = first + tl.arange(0, TILE)
    rows = tiles.row_pointers(post.dq, seqlen.q_batch, work.head, seqlen.q_start, query)
    tiles.store(rows, query < seqlen.q_length, tile, cfg.head_dim_chunks, cfg.dim)


def postprocess_config(cfg: Config) -> Config:
    return replace(common_config(cfg), tile_outer=TILE.value, tile_inner=0, kv_outer=False)


def make_postprocess(plan: Plan, operands: Operands, dq: Buffer, cfg: Config, thread_blocks: int) -> Postprocess:
    schedule = make_schedule(operands, postprocess_config(cfg))
    return Postprocess(view(dq), schedule, thread_blocks, plan.empty((thread_blocks,), torch.int32))


def plan_dq_postprocess(plan: Plan, post: Postprocess, row_stats: RowStats, params: Params, cfg: Config) -> None:
    params, cfg = without_functions(params, postprocess_config(cfg))
    plan.launch(dq_postprocess, (post.schedule.total,), post, row_stats, params, cfg, launch_pdl=True)
