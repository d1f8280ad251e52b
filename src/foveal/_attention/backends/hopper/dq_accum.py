"""dQ, where the dK/dV kernel computes it too.

Both warpgroups store their dS in shared memory. One step later, so that neither waits for the other, each multiplies
all of dS by K for its half of dQ, and adds that atomically to an fp32 accumulator. Afterwards `dq_postprocess` scales
the accumulator and rounds it.

Its rows are padded like the row statistics (see bwd_preprocess.py). Each strip of 16 rows is stored in the order of a
warp's registers, so that threads add straight from those, and a warp covers 512 adjacent bytes at a time.
"""

from dataclasses import replace

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...._runtime import Buffer, Plan
from ...._runtime.pdl import pdl_wait_and_launch
from ...common import tiles
from ...common.bwd_preprocess import dq_accum_pointers
from ...common.params import view
from ...common.records import Config, Params, RowStats, Schedule, View, without_functions
from ...common.seqlen import SeqlenInfo, get_seqlen_info
from ...common.tile_scheduler import get_work_tile, make_schedule
from ...problem import Operands
from ..gluon.intrinsics import no_hoist
from ..gluon.pipeline import Pipeline, consumer_wait, make_pipeline, stage_buffers
from . import mma
from .mma import ROWS

STRIP = tl.constexpr(16)


def ds_pipeline_bytes(cfg: Config) -> int:
    return 2 * cfg.tile_outer * cfg.tile_inner * 2


@gluon.jit
def make_ds_pipeline(dtype: gl.constexpr, cfg: gl.constexpr) -> Pipeline:
    """Allocate two stages of dS^T, (keys, queries), which both warpgroups fill.

    A warpgroup commits a stage only after it has finished reading the other, so no empty barriers are needed.
    """
    ds = gl.allocate_shared_memory(dtype, [2, cfg.tile_outer, cfg.tile_inner], gl.NVMMASharedLayout(128, 16, rank=2))
    return make_pipeline((ds,), 2, 0)


@gluon.jit
def issue_dq_half(
    ds_pipeline: Pipeline, count: gl.tensor, when: gl.tensor, keys: gl.tuple, WG: gl.constexpr, cfg: gl.constexpr
) -> gl.tensor:
    """Issue dS @ K for this warpgroup's half of dQ: 64 queries if a step has 128, or else half of the head dim."""
    ds = consumer_wait(ds_pipeline, count, when)[0]
    if cfg.tile_inner > ROWS:
        ds, k = ds.slice(WG * ROWS, ROWS, dim=1), keys[0]
    else:
        k = keys[WG] if len(keys) == 2 else keys[0].slice(WG * 64, 64, dim=1)
    WIDTH: gl.constexpr = k.shape[1]
    unused = mma.zeros((WIDTH,), k.dtype)[0]
    return warpgroup_mma(ds.permute((1, 0)), k, unused, use_acc=False, is_async=True)


@gluon.jit
def store_ds(ds_pipeline: Pipeline, count: gl.tensor, ds: gl.tensor, WG: gl.constexpr) -> None:
    """Store this warpgroup's (64, queries) rows of dS^T."""
    stage_buffers(ds_pipeline, count)[0].slice(WG * ROWS, ROWS).store(ds)


@gluon.jit
def accumulate_dq_half(
    dq_half: gl.tensor,
    row_stats: RowStats,
    head: gl.tensor,
    start: gl.tensor,
    seqlen: SeqlenInfo,
    params: Params,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    """Add the (64, width) result of `issue_dq_half` to the accumulator. `start` is the step's first query."""
    FIRST_HALF: gl.constexpr = cfg.head_dim_chunks[0] if len(cfg.head_dim_chunks) == 2 else 64
    row, column = (start + WG * ROWS, 0) if cfg.tile_inner > ROWS else (start, WG * FIRST_HALF)
    SIZE: gl.constexpr = STRIP * dq_half.shape[1]
    strips = dq_half.reshape(ROWS // STRIP, 2, 8, dq_half.shape[1] // 8, 4, 2).permute(0, 3, 2, 4, 1, 5)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])
    strips = gl.convert_layout(strips.reshape(ROWS // STRIP, SIZE), LAYOUT, assert_trivial=True)
    rows = row + STRIP * no_hoist(gl.arange(0, ROWS // STRIP, gl.SliceLayout(1, LAYOUT)))
    offsets = gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT))[None, :]
    first = dq_accum_pointers(row_stats, rows, head, seqlen, params, cfg)[:, None] + column * STRIP
    gl.atomic_add(first + offsets % 128 + offsets // 128 * 128, strips, sem="relaxed")


@triton.jit
def dq_postprocess(row_stats: RowStats, dq: View, params: Params, schedule: Schedule, cfg: tl.constexpr) -> None:
    """Put the accumulator back in row order, scale it, and store it as dQ."""
    pdl_wait_and_launch()
    # The tiles go in reverse, because those that were accumulated last are still in the L2 cache.
    work = get_work_tile(schedule.total - 1 - tl.program_id(0), schedule, params.seqlens, cfg)
    if work.block < 0:
        return
    seqlen = get_seqlen_info(params.seqlens, work.sequence)
    first = work.block * cfg.tile_outer
    strip_rows = first + STRIP * tl.arange(0, cfg.tile_outer // STRIP)
    starts = dq_accum_pointers(row_stats, strip_rows, work.head, seqlen, params, cfg)[:, None]
    tile: tl.tuple = ()
    for i in tl.static_range(len(cfg.head_dim_chunks)):
        chunk_starts = starts + i * cfg.head_dim_chunks[0] * STRIP
        strips = tl.load(chunk_starts + tl.arange(0, STRIP * cfg.head_dim_chunks[i])[None, :])
        strips = strips.reshape(cfg.tile_outer // STRIP, cfg.head_dim_chunks[i] // 8, 8, 4, 2, 2)
        strips = strips.permute(0, 4, 2, 1, 3, 5)
        tile += (strips.reshape(cfg.tile_outer, cfg.head_dim_chunks[i]) * params.score.scale,)
    query = first + tl.arange(0, cfg.tile_outer)
    rows = tiles.row_pointers(dq, seqlen.q_batch, work.head, seqlen.q_start, query)
    tiles.store(rows, query < seqlen.q_length, tile, cfg.head_dim_chunks, cfg.dim)


def plan_dq_postprocess(
    plan: Plan, operands: Operands, row_stats: RowStats, dq: Buffer, params: Params, cfg: Config
) -> None:
    params, cfg = without_functions(params, replace(cfg, tile_outer=32, tile_inner=0, kv_outer=False))
    schedule = make_schedule(operands, cfg)
    plan.launch(dq_postprocess, (schedule.total,), row_stats, view(dq), params, schedule, cfg, launch_pdl=True)
