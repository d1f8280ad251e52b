"""The forward kernel for head dims above 256, and for a latent cache (MLA), where V is the first 512 of K's channels.

The accumulator of a tile's 64 rows fills the registers of two warpgroups, so each takes half of its chunks. The right
half's warpgroup also computes the scores and the softmax, and passes P on through shared memory.

A latent block is loaded once for both products. The V pipeline holds its first 256 channels, and the K pipeline the
rest, so that each part is refilled as soon as its own warpgroup is done with it. The left half's warpgroup holds back
its P V until the next block's softmax, when the tensor cores would otherwise idle.

That needs two stages, for which there is no room if V lies apart from K. Both halves then take their P V at once. K is
refilled meanwhile, and V during the next Q K^T. An fp8 latent's narrow stages leave room for two of V and one of K. So
there V comes first throughout, and K is widened while the left half's P V and the first part of Q K^T run.

Rows keep their row_max until a score exceeds it by `headroom`, as in FlashAttention-4, so O is seldom rescaled.
"""

from dataclasses import replace

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...._runtime.gluon import warp_specialize, warpgroup_barrier
from ...common.params import with_chunks_up_to
from ...common.records import BlockLists, Config, Params, RowOutputs, View, WorkTable
from ...common.scores import LOG2E, apply_dropout
from ...common.softmax import exact_scale_log2, init_softmax
from ...problem import FP8, Operands, Options, has_very_long_rows
from ...serving.split_kv import Partials
from ..gluon import sync
from ..gluon.kv_loader import kv_pipeline
from ..gluon.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    make_pipeline,
    producer_acquire,
    producer_commit,
    stage_buffers,
    swizzled_tiles,
)
from ..gluon.scheduler import make_work_pipeline, next_work, wait_for_inputs
from ..gluon.speculative_softmax import add_row_sums, raise_row_max, speculative_exp, thread_row_sums
from . import mma
from .epilogue import ForwardEpilogue, finish_rows, store_packed, store_packed_stats
from .forward_mainloop import ForwardPipelines, masked_scores, none_exceeds
from .fp8 import WIDE_STAGES, dequantise
from .long_sums import begins_segment, init_decay, rescale_o, whole_o
from .mma import ROWS
from .producer import ForwardLoads, producer, q_pipeline
from .work_tile import ForwardTile, get_forward_tile

WIDEST_CHUNK = 256  # of a TMA box, and of a `wgmma`'s result


def with_halves(base: Config, operands: Operands, options: Options) -> Config:
    """Return the config with an even number of chunks in V."""
    # A fourth warpgroup, to dequantise, leaves each thread 128 registers at launch. A `wgmma` must fit in those.
    widest = WIDEST_CHUNK // 2 if operands.k.dtype == FP8 else WIDEST_CHUNK
    halves = base.v_dim_chunks if len(base.v_dim_chunks) == 2 else (base.v_dim_chunks[0] // 2,) * 2
    if halves[0] != halves[1] and has_very_long_rows(operands, options):  # Their scratch must be equally wide.
        halves = halves[0], halves[0]
    return with_chunks_up_to(widest, replace(base, v_dim_chunks=halves))


@gluon.jit
def _p_pipeline(dtype: gl.constexpr, cfg: gl.constexpr) -> Pipeline:
    """Allocate one stage of P, and of a factor for each row of O. A tile's last stage holds only the factors."""
    factors = gl.allocate_shared_memory(gl.float32, [1, ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return make_pipeline((swizzled_tiles(dtype, ROWS, (cfg.tile_inner,), 1)[0], factors), 1, 1)


@gluon.jit
def _widened(dtype: gl.constexpr, CHUNKS: gl.constexpr, STAGES: gl.constexpr, cfg: gl.constexpr) -> Pipeline:
    """Allocate the stages into which a part of an fp8 latent is dequantised."""
    return make_pipeline(swizzled_tiles(dtype, cfg.tile_inner, CHUNKS, STAGES), 1, 1)


@gluon.jit
def _send(p_pipeline: Pipeline, count: gl.tensor, factors: gl.tensor, p: gl.tensor = None) -> None:
    smem_p, smem_factors = producer_acquire(p_pipeline, count)
    smem_factors.store(factors)
    if p is not None:
        smem_p.store(p)
        fence_async_shared()
    warpgroup_barrier()
    producer_commit(p_pipeline, count)


@gluon.jit
def _issue_qk(count: gl.tensor, tile: ForwardTile, pipes: ForwardPipelines, cfg: gl.constexpr) -> gl.tensor:
    """Start with the part of a latent that is filled first. Other keys are summed as a 16-bit latent is."""
    q = stage_buffers(pipes.q, tile.q_count)
    if cfg.v_first:
        pending = mma.issue_ss(q[: cfg.half], consumer_wait(pipes.v, count))
        pending = mma.issue_ss(q[cfg.half :], consumer_wait(pipes.k, count), pending)
    elif cfg.latent:
        pending = mma.issue_ss(q[cfg.half :], consumer_wait(pipes.k, count))
        pending = mma.issue_ss(q[: cfg.half], consumer_wait(pipes.v, count), pending)
    else:
        k = consumer_wait(pipes.k, count)
        pending = mma.issue_ss(q[cfg.half :] + q[: cfg.half], k[cfg.half :] + k[: cfg.half])
    return pending


@gluon.jit
def _receive_factors(p_pipeline: Pipeline, count: gl.tensor, acc_o: gl.tuple) -> gl.tensor:
    return consumer_wait(p_pipeline, count)[1].load(gl.SliceLayout(1, acc_o[0].type.layout))


@gluon.jit
def _must_rescale(
    change: gl.tensor, MOST: gl.constexpr, step: gl.tensor, tile: ForwardTile, block_lists: BlockLists,
    WG: gl.constexpr, cfg: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Return whether any row's (64,) `change` exceeds MOST, or O is to be flushed."""
    must = ~none_exceeds(change, MOST, WG)
    return must | begins_segment(tile, step, block_lists, cfg) if cfg.segment_steps else must


@gluon.jit
def _right_half(
    count: gl.tensor,
    tile: ForwardTile,
    pipes: ForwardPipelines,
    p_pipeline: Pipeline,
    epilogue: ForwardEpilogue,
    params: Params,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> None:
    dtype: gl.constexpr = pipes.q.buffers[0].dtype
    acc_o = mma.zeros(cfg.v_dim_chunks[cfg.half :], dtype)
    softmax = init_softmax(gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, mma.acc_layout(cfg.tile_inner, dtype))))
    decay, partial_row_sum = init_decay(softmax.row_sum, cfg), thread_row_sums(mma.zeros((cfg.tile_inner,), dtype)[0])
    consumer_wait(pipes.q, tile.q_count)
    for step in range(tile.steps):
        pending_s = _issue_qk(count, tile, pipes, cfg)
        if cfg.holds_back and step > 0:
            sync.pingpong_arrive(0)
        acc_s = warpgroup_mma_wait(0, deps=[pending_s])
        if not cfg.latent:
            consumer_release(pipes.k, count)
        consumer_release(pipes.q, tile.q_count, step == tile.steps - 1)
        scores, pos = masked_scores(acc_s, count, step, tile, pipes, params, block_lists, 0, cfg)
        block_max, rescale = gl.max(scores, 1), gl.full_like(softmax.row_sum, 1.0)
        growth = (block_max - softmax.row_max) * exact_scale_log2(softmax.row_max, tile.scales.softmax_scale * LOG2E)
        if _must_rescale(growth, cfg.headroom, step, tile, block_lists, 0, cfg):
            rescale, softmax = raise_row_max(block_max, growth > cfg.headroom, softmax, tile.scales, cfg)
            partial_row_sum *= mma.per_row(rescale, partial_row_sum)
            acc_o, decay = rescale_o(acc_o, decay, rescale, step, tile, params, block_lists, 0, cfg)
        p = speculative_exp(scores, softmax, tile.scales, cfg)
        dropped = apply_dropout(p, (), pos, tile.seqlen, params, cfg)
        v = stage_buffers(pipes.k, count)[: cfg.half] if cfg.latent else consumer_wait(pipes.v, count)[cfg.half :]
        pending_o = mma.issue_rs(acc_o, mma.acc_to_operand(dropped, cfg.v_dim_chunks[cfg.half], dtype), v)
        _send(p_pipeline, count + tile.q_count, rescale, dropped.to(dtype))
        partial_row_sum += thread_row_sums(p)
        acc_o = mma.wait(pending_o)
        consumer_release(pipes.k if cfg.latent else pipes.v, count)
        count += 1
    if cfg.holds_back and tile.steps > 0:
        sync.pingpong_arrive(0)
    rows = finish_rows(add_row_sums(softmax, partial_row_sum), tile, params, 0, cfg)
    _send(p_pipeline, count + tile.q_count, rows.scale)
    acc_o = whole_o(acc_o, decay, tile, params, block_lists, 0, cfg)
    store_packed(epilogue, mma.scale_rows(acc_o, rows.scale), rows.scale, tile, cfg.half * cfg.v_dim_chunks[0], 0, cfg)
    store_packed_stats(epilogue, rows, tile, params, 0, cfg)


@gluon.jit
def _left_half(
    count: gl.tensor,
    tile: ForwardTile,
    pipes: ForwardPipelines,
    p_pipeline: Pipeline,
    epilogue: ForwardEpilogue,
    params: Params,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> None:
    acc_o = mma.zeros(cfg.v_dim_chunks[: cfg.half], pipes.q.buffers[0].dtype)
    decay = init_decay(gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, acc_o[0].type.layout)), cfg)
    for step in range(tile.steps):
        rescale = _receive_factors(p_pipeline, count + tile.q_count, acc_o)
        if _must_rescale(gl.abs(rescale - 1), 0.0, step, tile, block_lists, 1, cfg):
            acc_o, decay = rescale_o(acc_o, decay, rescale, step, tile, params, block_lists, 1, cfg)
        p, v = stage_buffers(p_pipeline, count + tile.q_count)[0], consumer_wait(pipes.v, count)
        if cfg.holds_back:
            sync.pingpong_sync(1)
        pending_o: gl.tuple = ()
        for i in gl.static_range(cfg.half):
            pending_o += (warpgroup_mma(p, v[i], acc_o[i], is_async=True),)
        acc_o = mma.wait(pending_o)
        warpgroup_barrier()
        consumer_release(p_pipeline, count + tile.q_count)
        consumer_release(pipes.v, count)
        count += 1
    row_scale = _receive_factors(p_pipeline, count + tile.q_count, acc_o)
    warpgroup_barrier()
    consumer_release(p_pipeline, count + tile.q_count)
    acc_o = whole_o(acc_o, decay, tile, params, block_lists, 1, cfg)
    store_packed(epilogue, mma.scale_rows(acc_o, row_scale), row_scale, tile, 0, 0, cfg)


@gluon.jit
def _consumer(
    pipes: ForwardPipelines,
    p_pipeline: Pipeline,
    work_pipeline: Pipeline,
    epilogue: ForwardEpilogue,
    params: Params,
    table: WorkTable,
    block_lists: BlockLists,
    cfg: gl.constexpr,
    WG: gl.constexpr,
) -> None:
    count, work_count = 0, 0
    work = next_work(work_pipeline, work_count)
    while work.block >= 0:
        tile = get_forward_tile(work, work_count, params, table, block_lists, cfg)
        if WG == 0:
            _right_half(count, tile, pipes, p_pipeline, epilogue, params, block_lists, cfg)
        else:
            _left_half(count, tile, pipes, p_pipeline, epilogue, params, block_lists, cfg)
        count, work_count = count + tile.steps, work_count + 1
        work = next_work(work_pipeline, work_count)


@gluon.jit
def hopper_latent_forward(
    sources: ForwardLoads,
    out: View,
    row_outputs: RowOutputs,
    partials: Partials,
    counter: gl.tensor,
    params: Params,
    table: WorkTable,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> None:
    if cfg.latent:
        k_pipeline = kv_pipeline(sources.k, cfg.head_dim_chunks[cfg.half :], cfg.stages[1], 1, cfg)
        v_pipeline = kv_pipeline(sources.v, cfg.head_dim_chunks[: cfg.half], cfg.stages[2], 1, cfg)
    else:
        k_pipeline = kv_pipeline(sources.k, cfg.head_dim_chunks, cfg.stages[1], 1, cfg)
        v_pipeline = kv_pipeline(sources.v, cfg.v_dim_chunks, cfg.stages[2], cfg.warpgroups, cfg)
    loaded = ForwardPipelines(q_pipeline(sources.q, cfg), k_pipeline, v_pipeline, ())  # type: ignore[arg-type]
    dtype: gl.constexpr = loaded.q.buffers[0].dtype
    pipes = loaded
    if cfg.dequantises:
        k = _widened(dtype, cfg.head_dim_chunks[cfg.half :], 1, cfg)
        v = _widened(dtype, cfg.head_dim_chunks[: cfg.half], WIDE_STAGES, cfg)
        pipes = ForwardPipelines(loaded.q, k, v, ())
    p_pipeline = _p_pipeline(dtype, cfg)
    work_pipeline = make_work_pipeline(cfg.warpgroups + len(cfg.other_warps) - 1, True)
    epilogue = ForwardEpilogue(out, (), row_outputs, partials)
    fence_async_shared()
    wait_for_inputs(cfg)
    warp_specialize(
        cfg,
        _consumer,
        (pipes, p_pipeline, work_pipeline, epilogue, params, table, block_lists, cfg),
        producer,
        (sources, loaded, work_pipeline, counter, params, table, block_lists, cfg),
        dequantise,
        (loaded, pipes, work_pipeline, params, table, block_lists, cfg),
    )
