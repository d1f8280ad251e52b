"""dQ, where the dK/dV kernel computes it too.

Both warpgroups store their dS in shared memory. One step later, so that neither waits for the other, each multiplies
all of dS by K for its half of dQ, and adds that atomically to an fp32 accumulator. See dq_zeroing.py and
dq_postprocess.py for what comes before and after.

In the accumulator each head is padded to blocks of 128 rows. Each strip of 16 rows is stored in the order of a
warp's registers, so that threads add straight from those, and a warp covers 512 adjacent bytes at a time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...common.bwd_preprocess import dq_accum_blocks, dq_accum_pointers
from ...common.records import Config, Params, RowStats
from ...common.seqlen import SeqlenInfo
from ..gluon.intrinsics import address_of, no_hoist, reduce_add
from ..gluon.pipeline import Pipeline, consumer_wait, make_pipeline, stage_buffers
from . import mma
from .mma import ROWS

STRIP = gl.constexpr(16)  # rows
STRIPS = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))  # Each warp has one.
RUN = gl.constexpr(128)  # values that a warp adds at a time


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
def dq_half_addresses(
    row_stats: RowStats,
    head: gl.tensor,
    start: gl.tensor,
    seqlen: SeqlenInfo,
    params: Params,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> gl.tensor:
    """Return, in the shape of its strips, where each thread's part of `issue_dq_half`'s result begins.

    `start` is the step's first query.
    """
    CHUNKS: gl.constexpr = cfg.head_dim_chunks if len(cfg.head_dim_chunks) == 2 else (64, 64)
    row, column = (start + WG * ROWS, 0) if cfg.tile_inner > ROWS else (start, WG * CHUNKS[0])
    WIDTH: gl.constexpr = cfg.head_dim_chunks[0] if cfg.tile_inner > ROWS else CHUNKS[WG]
    block, _ = dq_accum_blocks(row_stats, head, seqlen, params)
    warps = gl.arange(0, ROWS // STRIP, gl.SliceLayout(1, STRIPS))
    rows = STRIP * (no_hoist(warps) if cfg.saves_registers else warps)[:, None]
    lanes = gl.arange(0, STRIP * WIDTH, gl.SliceLayout(0, STRIPS))[None, :] & (RUN - 4)
    first = dq_accum_pointers(row_stats.dq_accum, block, row, cfg) + column * STRIP
    return address_of(first + (rows * cfg.padded_dim + lanes))


@gluon.jit
def accumulate_dq_half(dq_half: gl.tensor, addresses: gl.tensor) -> None:
    """Add the (64, width) result of `issue_dq_half` to the accumulator."""
    strips = dq_half.reshape(ROWS // STRIP, 2, 8, dq_half.shape[1] // 8, 4, 2).permute(0, 3, 2, 4, 1, 5)
    strips = gl.convert_layout(strips.reshape(addresses.shape), STRIPS, assert_trivial=True)
    runs = gl.arange(0, strips.shape[1], gl.SliceLayout(0, STRIPS))[None, :] // RUN
    reduce_add(addresses + runs * (RUN * 4), strips)
