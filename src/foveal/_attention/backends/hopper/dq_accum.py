"""dQ, where the dK/dV kernel computes it too.

Both warpgroups store their dS in shared memory. One step later, so that neither waits for the other, each multiplies
all of dS by K for its half of dQ, and adds that atomically to an fp32 accumulator. Spare warps zero the
accumulator beforehand, and turn it into dQ afterwards. See dq_postprocess.py for its layout.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...._runtime import Plan, cdiv, maximum, minimum
from ...._runtime.gluon import warpgroup_barrier
from ...auxiliary.bwd_preprocess import STATS_PADDING, dq_accum_blocks, dq_accum_pointers
from ...auxiliary.dq_postprocess import STRIP, TILE, Postprocess, allocate_dq_accum, in_row_order
from ...common import tiles
from ...common.records import Config, DqAccum, Params, RowStats, Schedule, View
from ...common.seqlen import SeqlenInfo, get_seqlen_info
from ...common.tile_scheduler import WorkTile, get_work_tile, num_outer_blocks
from ...problem import Operands
from ..gluon.pipeline import (
    Pipeline,
    consumer_wait,
    make_pipeline,
    producer_commit,
    producer_wait_released,
    stage_buffers,
)
from ..gluon.scheduler import next_work
from ..gluon.sync import acquire_fence, address_of, exit_warps, no_hoist, reduce_add, sleep
from . import mma
from .mma import ROWS
from .tuning import HopperConfig

STRIPS = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))  # Each warp has one.
RUN = gl.constexpr(128)  # values that a warp adds at a time


def ds_pipeline_bytes(cfg: Config) -> int:
    return 2 * cfg.tile_outer * cfg.tile_inner * 2


@gluon.jit
def make_ds_pipeline(dtype: gl.constexpr, cfg: gl.constexpr) -> Pipeline:
    """Allocate two stages of dS^T, (keys, queries), which both warpgroups fill.

    A warpgroup commits a stage only after it has finished reading the other, so no empty barriers are needed.
    With `orders_dq`, a stage is full only once its turn has come as well.
    """
    ds = gl.allocate_shared_memory(dtype, [2, cfg.tile_outer, cfg.tile_inner], gl.NVMMASharedLayout(128, 16, rank=2))
    return make_pipeline((ds,), 2 + cfg.orders_dq, 0)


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
def first_dq_tile(row_stats: RowStats, head: gl.tensor, seqlen: SeqlenInfo, params: Params, cfg: gl.constexpr) -> int:
    """Return the number of a head's first dQ tile. Those are the accumulator's rows, cut as the steps are."""
    return dq_accum_blocks(row_stats, head, seqlen, params)[0] * (STATS_PADDING // cfg.tile_inner)


@gluon.jit
def dq_tile_pointer(accum: DqAccum, dq_tile: gl.tensor, cfg: gl.constexpr) -> gl.tensor:
    return accum.base + dq_tile.to(gl.int64) * (cfg.tile_inner * cfg.padded_dim)


@gluon.jit
def dq_half_addresses(accum: DqAccum, dq_tile: gl.tensor, WG: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    """Return, in the shape of its strips, where each thread's part of `issue_dq_half`'s result begins."""
    CHUNKS: gl.constexpr = cfg.head_dim_chunks if len(cfg.head_dim_chunks) == 2 else (64, 64)
    HALF: gl.constexpr = ROWS * cfg.padded_dim if cfg.tile_inner > ROWS else CHUNKS[0] * STRIP
    WIDTH: gl.constexpr = cfg.head_dim_chunks[0] if cfg.tile_inner > ROWS else CHUNKS[WG]
    warps = gl.arange(0, ROWS // STRIP, gl.SliceLayout(1, STRIPS))
    rows = STRIP * (no_hoist(warps) if cfg.saves_registers else warps)[:, None]
    lanes = gl.arange(0, STRIP * WIDTH, gl.SliceLayout(0, STRIPS))[None, :] & (RUN - 4)
    return address_of(dq_tile_pointer(accum, dq_tile, cfg) + WG * HALF + (rows * cfg.padded_dim + lanes))


@gluon.jit
def accumulate_dq_half(dq_half: gl.tensor, addresses: gl.tensor) -> None:
    """Add the (64, width) result of `issue_dq_half` to the accumulator."""
    strips = dq_half.reshape(ROWS // STRIP, 2, 8, dq_half.shape[1] // 8, 4, 2).permute(0, 3, 2, 4, 1, 5)
    strips = gl.convert_layout(strips.reshape(addresses.shape), STRIPS, assert_trivial=True)
    runs = gl.arange(0, strips.shape[1], gl.SliceLayout(0, STRIPS))[None, :] // RUN
    reduce_add(addresses + runs * (RUN * 4), strips)


# The role that zeroes the dQ accumulator ahead of the work tiles, and counts the tiles that have added to it.
#
# The main loop leaves most of the memory's bandwidth unused, so this costs less here than in the preprocess kernel. All
# thread blocks take the accumulator's blocks from one counter, in the order in which tiles need them. A warp that finds
# its own tile's blocks not ready zeroes more, so it never depends on a thread block that has not started.

WARP = gl.constexpr(gl.BlockedLayout([4], [32], [1], [0]))
ZEROS = gl.constexpr(1024)  # stored in each iteration
FLAGS = gl.constexpr(128)  # checked at once


def plan_dq_accum(plan: Plan, operands: Operands, cfg: HopperConfig, schedule: Schedule, thread_blocks: int) -> DqAccum:
    """Allocate the accumulator. The blocks that the first wave of `schedule` needs are zeroed before the kernel."""
    one_more_head = 0 if operands.cu_seqlens_k is not None else schedule.tiles
    accum = allocate_dq_accum(plan, operands, cfg)
    if cfg.orders_dq:
        return accum._replace(prezeroed=0)
    prezeroed = cdiv(accum.blocks * (thread_blocks + one_more_head), maximum(schedule.total, 1))
    return accum._replace(prezeroed=minimum(prezeroed, accum.blocks))


@gluon.jit
def make_accum_pipeline(cfg: gl.constexpr) -> Pipeline:
    """Make the pipeline that guards the dQ accumulator.

    A work tile's stage is full once its blocks are zeroed, and empty once the consumers have added their last.
    With `orders_dq` each step has a stage instead, which is full once the consumers have added its dQ.
    """
    return make_pipeline((), cfg.warpgroups, 0, 2) if cfg.orders_dq else make_pipeline((), 1, cfg.warpgroups, 2)


@gluon.jit
def zero_rows(first: gl.tensor, COUNT: gl.constexpr, cfg: gl.constexpr) -> None:
    pointers = first + gl.arange(0, ZEROS, WARP)
    for offset in range(0, COUNT * cfg.padded_dim, ZEROS):
        gl.store(pointers + offset, 0.0)
    warpgroup_barrier()


@gluon.jit
def _zero_next_block(accum: DqAccum, cfg: gl.constexpr) -> None:
    if gl.load(accum.next_to_zero, volatile=True) < accum.blocks:
        block = gl.atomic_add(accum.next_to_zero, 1, sem="relaxed")
        if block < accum.blocks:
            zero_rows(dq_accum_pointers(accum, block, 0, cfg), STATS_PADDING, cfg)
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


# From the fp32 accumulator to dQ: each strip is put back in row order, scaled and rounded.
#
# Two spare warps of the backward kernel do this beside the main loop, for heads whose work tiles are all done. They
# stop when the tiles run out, and the postprocess kernel takes what is left. So nothing ever waits for them.

COLUMNS = gl.constexpr(32)
# Each thread loads 16 bytes twice, and stores to two rows.
STRIP_LAYOUT = gl.constexpr(
    gl.DistributedLinearLayout([[1], [2], [256]], [[4], [8], [128], [16], [32]], [[64]], [], [512])
)
POLL_NANOSECONDS = gl.constexpr(1000)


@gluon.jit
def _postprocess_tile(
    work: WorkTile, seqlen: SeqlenInfo, dq: View, row_stats: RowStats, params: Params, cfg: gl.constexpr
) -> None:
    """The role has so few registers that it takes COLUMNS of one strip at a time."""
    block, _ = dq_accum_blocks(row_stats, work.head, seqlen, params)
    for first in range(work.block * TILE, gl.minimum(work.block * TILE + TILE, seqlen.q_length), STRIP):
        offsets = gl.arange(0, STRIP * COLUMNS, STRIP_LAYOUT)
        LAYOUT: gl.constexpr = in_row_order(offsets, COLUMNS, True).type.layout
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
            gl.store(rows + column + columns // 16 * 16, in_row_order(sums, COLUMNS, True) * params.score.scale, real)


@gluon.jit
def postprocess_finished_heads(
    post: Postprocess,
    row_stats: RowStats,
    counter: gl.tensor,
    params: Params,
    schedule: Schedule,
    cfg: gl.constexpr,
) -> None:
    """Run the two spare warps. `counter` and `schedule` are those of the work tiles."""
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
