"""The backward kernel. One producer warp loads tiles, and each of two consumer warpgroups takes 64 outer rows.

Q and K make the scores, and dO and V make dP. A thread block keeps an outer tile of one tensor from each pair
(`outer_qk`, `outer_dov`), and loops over tiles of the other two (`inner_qk`, `inner_dov`). With keys outside it
computes dK, dV or both, and can accumulate dQ as well, with the help of three spare warps: see dq_accum.py. With
queries outside it computes dQ, and sums nothing across thread blocks.

Above dim 128, dK and dV do not fit in one warpgroup's registers. Each then has a launch, or a warpgroup, of its own.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ...._runtime.gluon import warp_specialize
from ...auxiliary.bwd_preprocess import load_row_stats, row_stats_first_row, row_stats_offset
from ...auxiliary.dq_postprocess import Postprocess
from ...common import tiles
from ...common.mask import BlockRange, block_at, get_block_range, part_of_range
from ...common.records import BlockLists, Params, RowStats, Schedule, View
from ...common.scores import get_scales
from ...common.seqlen import SeqlenInfo, get_seqlen_info
from ...common.tile_scheduler import WorkTile, unsplit_head
from ..gluon import sync
from ..gluon.pipeline import Pipeline, consumer_wait, load_stage, tma_pipeline
from ..gluon.scheduler import (
    find_work,
    first_index,
    make_work_pipeline,
    next_index,
    next_work,
    publish_work,
    wait_for_inputs,
)
from ..gluon.sync import exit_warps
from ..gluon.tma import TmaTensor, load_bias, load_rows
from . import mma
from .backward_step import (
    BackwardLoads,
    BackwardTile,
    LoopState,
    Step,
    backward_step,
    finish_dq,
    outer_positions,
    prefetch_row_stats,
    release_outer,
)
from .dq_accum import first_dq_tile, make_accum_pipeline, make_ds_pipeline, postprocess_finished_heads
from .dq_order import guard_dq_accum, last_tile_first
from .epilogue import OutputRows, allocate_smem_out, store_tile
from .long_sums import flush, plus_flushed
from .mma import ROWS


class HeadRun(NamedTuple):
    """The inner blocks that a work tile visits for one of its query heads."""

    head: gl.tensor
    blocks: BlockRange
    is_last: gl.tensor


@gluon.jit
def _heads_per_tile(schedule: Schedule, cfg: gl.constexpr) -> gl.tensor:
    """Return how many query heads the main loop runs over. Only dK and dV sum over a GQA group."""
    return schedule.heads_per_block if cfg.kv_outer else 1


@gluon.jit
def _find_work(index: gl.tensor, counter: gl.tensor, schedule: Schedule, params: Params, cfg: gl.constexpr) -> gl.tuple:
    work, index = find_work(index, counter, schedule, params.seqlens, cfg)
    return last_tile_first(work, params, cfg) if cfg.orders_dq else work, index


@gluon.jit
def _load_row_stats(
    pipe: Pipeline,
    count: gl.tensor,
    source: TmaTensor,
    seqlen: SeqlenInfo,
    head: gl.tensor,
    start: gl.tensor,
    params: Params,
) -> None:
    """Fill a stage with each plane of the row statistics, for the queries from `start`."""
    coords: gl.tuple = ()
    for plane in gl.static_range(len(source.maps)):
        coords += ((plane, seqlen.q_batch, head, row_stats_first_row(seqlen, params) + start),)
    load_stage(pipe, count, source.maps, coords)


@gluon.jit
def _producer(
    sources: BackwardLoads,
    pipes: BackwardLoads,
    work_pipeline: Pipeline,
    counter: gl.tensor,
    params: Params,
    schedule: Schedule,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> None:
    STATS_LAST: gl.constexpr = cfg.stages[4] < cfg.stages[3]  # The pipeline with the fewest stages is free last.
    count, work_count = 0, 0
    work, index = _find_work(first_index(counter, cfg), counter, schedule, params, cfg)
    publish_work(work_pipeline, work_count, work)
    while work.block >= 0:
        seqlen = get_seqlen_info(params.seqlens, work.sequence)
        own_head = unsplit_head(work, schedule)
        kv_head = own_head * schedule.heads_per_block // params.group
        outer_head, first = kv_head if cfg.kv_outer else own_head, work.block * cfg.tile_outer
        load_rows(pipes.outer_qk, work_count, sources.outer_qk, seqlen, outer_head, first, cfg.kv_outer)
        if cfg.computes_dq_or_dk:
            load_rows(pipes.outer_dov, work_count, sources.outer_dov, seqlen, outer_head, first, cfg.kv_outer)
        for head_in_group in range(_heads_per_tile(schedule, cfg)):
            head = own_head * schedule.heads_per_block + head_in_group
            blocks = part_of_range(get_block_range(work, head, seqlen, params, block_lists, cfg), work, schedule)
            for step in range(blocks.count):
                start, inner_head = block_at(blocks, step, block_lists, cfg)[0], head if cfg.kv_outer else kv_head
                if cfg.kv_outer and not STATS_LAST:
                    _load_row_stats(pipes.row_stats, count, sources.row_stats, seqlen, head, start, params)
                load_rows(pipes.inner_qk, count, sources.inner_qk, seqlen, inner_head, start, not cfg.kv_outer)
                load_rows(pipes.inner_dov, count, sources.inner_dov, seqlen, inner_head, start, not cfg.kv_outer)
                if cfg.staged_bias:
                    load_bias(pipes.bias, count, sources.bias, seqlen, head, first, start, cfg.kv_outer)
                if cfg.kv_outer and STATS_LAST:
                    _load_row_stats(pipes.row_stats, count, sources.row_stats, seqlen, head, start, params)
                count += 1
        work_count += 1
        work, index = _find_work(next_index(index, counter, cfg), counter, schedule, params, cfg)
        publish_work(work_pipeline, work_count, work)
    if cfg.accumulates_dq:
        exit_warps()


@gluon.jit
def _begin_tile(
    work: WorkTile,
    work_count: gl.tensor,
    pipes: BackwardLoads,
    row_stats: RowStats,
    needs_max: gl.tensor,
    params: Params,
    schedule: Schedule,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> BackwardTile:
    """Work out what the main loop needs of a work tile, and wait for its outer tiles."""
    seqlen = get_seqlen_info(params.seqlens, work.sequence)
    own_head, outer_stats = unsplit_head(work, schedule), ()
    if not cfg.kv_outer:
        outer = outer_positions(work, pipes.inner_qk.buffers[0].dtype, WG, cfg)
        outer_stats = load_row_stats(row_stats, row_stats_offset(row_stats, own_head, seqlen, params) + outer)
    consumer_wait(pipes.outer_qk, work_count)
    if cfg.computes_dq_or_dk:
        consumer_wait(pipes.outer_dov, work_count)
    scales = get_scales(params, seqlen, own_head * schedule.heads_per_block // params.group)
    return BackwardTile(work, seqlen, scales, work_count, outer_stats, gl.load(needs_max) != 0)


@gluon.jit
def _with_scratch(
    state: LoopState,
    function: gl.constexpr,
    has_flushed: gl.tensor,
    params: Params,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> LoopState:
    """Apply `flush` or `plus_flushed` to both accumulators."""
    decay = gl.full([ROWS], has_flushed, gl.float32, gl.SliceLayout(1, mma.acc_layout(ROWS, gl.float16)))
    acc = function(state.acc, decay, params, WG, cfg)
    acc_dv = function(state.acc_dv, decay, params, WG, cfg, cfg.padded_dim)
    return LoopState(state.count, acc, acc_dv, state.last_dq_tile, state.prefetched_stats)


@gluon.jit
def _steps(
    state: LoopState,
    run: HeadRun,
    first: gl.tensor,
    stop: gl.tensor,
    tile: BackwardTile,
    pipes: BackwardLoads,
    dq_pipelines: gl.tuple,
    row_stats: RowStats,
    params: Params,
    block_lists: BlockLists,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> LoopState:
    """Run one head's steps from `first` to `stop`."""
    first_tile = first_dq_tile(row_stats, run.head, tile.seqlen, params, cfg) if cfg.accumulates_dq else 0
    for index in range(first, stop):
        start, needs_mask = block_at(run.blocks, index, block_lists, cfg)
        ends_head = index == run.blocks.count - 1
        dq_tile = first_tile + (start.to(gl.uint32) // cfg.tile_inner).to(gl.int32)
        step = Step(run.head, start, needs_mask, ends_head, ends_head & run.is_last, dq_tile)
        state = backward_step(state, step, tile, pipes, dq_pipelines, row_stats.dq_accum, params, WG, cfg)
    return state


@gluon.jit
def _mainloop(
    count: gl.tensor,
    tile: BackwardTile,
    pipes: BackwardLoads,
    dq_pipelines: gl.tuple,
    row_stats: RowStats,
    params: Params,
    schedule: Schedule,
    block_lists: BlockLists,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> LoopState:
    """Run over every head and inner block of a work tile. The state that is returned holds the accumulators."""
    dtype: gl.constexpr = pipes.inner_qk.buffers[0].dtype
    acc = mma.zeros(cfg.head_dim_chunks, dtype) if cfg.computes_dq_or_dk else ()
    acc_dv = mma.zeros(cfg.v_dim_chunks, dtype) if cfg.computes_dv else ()
    state, released = LoopState(count, acc, acc_dv, -1, prefetch_row_stats(pipes, count, False, cfg)), False
    for head_in_group in range(_heads_per_tile(schedule, cfg)):
        head = unsplit_head(tile.work, schedule) * schedule.heads_per_block + head_in_group
        blocks = get_block_range(tile.work, head, tile.seqlen, params, block_lists, cfg)
        blocks = part_of_range(blocks, tile.work, schedule)
        first_stats = prefetch_row_stats(pipes, state.count, blocks.count > 0, cfg)
        state = LoopState(state.count, state.acc, state.acc_dv, state.last_dq_tile, first_stats)
        run = HeadRun(head, blocks, head_in_group == _heads_per_tile(schedule, cfg) - 1)
        if cfg.segment_steps:
            first = 0
            while first < blocks.count:
                done = state.count - count
                if (done > 0) & (done % cfg.segment_steps == 0):
                    state = _with_scratch(state, flush, done > cfg.segment_steps, params, WG, cfg)
                stop = gl.minimum(first + cfg.segment_steps - done % cfg.segment_steps, blocks.count)
                state = _steps(
                    state, run, first, stop, tile, pipes, dq_pipelines, row_stats, params, block_lists, WG, cfg
                )
                first = stop
        else:
            state = _steps(
                state, run, 0, blocks.count, tile, pipes, dq_pipelines, row_stats, params, block_lists, WG, cfg
            )
        released = blocks.count > 0
    release_outer(pipes, tile, not released, cfg)  # A mask can leave the last head without a step.
    if cfg.segment_steps:
        if state.count - count > cfg.segment_steps:
            state = _with_scratch(state, plus_flushed, True, params, WG, cfg)
    return state


@gluon.jit
def _consumer(
    pipes: BackwardLoads,
    work_pipeline: Pipeline,
    dq_pipelines: gl.tuple,
    row_stats: RowStats,
    needs_max: gl.tensor,
    results: gl.tuple,
    params: Params,
    schedule: Schedule,
    block_lists: BlockLists,
    launch: gl.constexpr,
    WARPGROUP: gl.constexpr,
) -> None:
    # With `splits_gradients`, each warpgroup acts as the only one in a launch for its own gradient.
    cfg: gl.constexpr = launch.of_each_warpgroup[WARPGROUP] if launch.splits_gradients else launch
    WG: gl.constexpr = WARPGROUP % cfg.warpgroups
    dq_or_dk, dv, smem_out = results
    if cfg.accumulates_dq:
        sync.pingpong_begin(WG)
    count, work_count = 0, 0
    work = next_work(work_pipeline, work_count)
    while work.block >= 0:
        tile = _begin_tile(work, work_count, pipes, row_stats, needs_max, params, schedule, WG, cfg)
        if cfg.accumulates_dq and not cfg.orders_dq:
            consumer_wait(dq_pipelines[1], work_count)
        state = _mainloop(count, tile, pipes, dq_pipelines, row_stats, params, schedule, block_lists, WG, cfg)
        rows_out = OutputRows(tile.seqlen, work.head, work.block * cfg.tile_outer + WG * ROWS)
        if cfg.saves_registers:
            finish_dq(state, tile, pipes, dq_pipelines, row_stats.dq_accum, WG, cfg)
        if cfg.computes_dv:
            store_tile(tiles.scaled(state.acc_dv, tile.scales.out), dv, smem_out, rows_out, cfg.v_dim, WG, cfg)
        if cfg.accumulates_dq and not cfg.saves_registers:  # The other warpgroup's last dS has had time to arrive.
            finish_dq(state, tile, pipes, dq_pipelines, row_stats.dq_accum, WG, cfg)
        if cfg.computes_dq_or_dk:
            store_tile(tiles.scaled(state.acc, params.score.scale), dq_or_dk, smem_out, rows_out, cfg.dim, WG, cfg)
        count, work_count = state.count, work_count + 1
        work = next_work(work_pipeline, work_count)
    if cfg.accumulates_dq:
        sync.pingpong_end(WG)
    tma.store_wait(0)
    if cfg.accumulates_dq:  # Exit only here: without dQ accumulation some warps have no role.
        exit_warps()


@gluon.jit
def hopper_backward(
    sources: BackwardLoads,
    row_stats: RowStats,
    needs_max: gl.tensor,
    dq_or_dk: TmaTensor | View,
    dv: TmaTensor | View,
    post: Postprocess,
    turns: gl.tensor,
    counter: gl.tensor,
    params: Params,
    schedule: Schedule,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> None:
    """Compute gradients. `cfg` says which of `dq_or_dk` and `dv` this launch writes."""
    pipes = BackwardLoads(
        tma_pipeline(sources.outer_qk.maps, cfg.stages[0], cfg.warpgroups),
        tma_pipeline(sources.outer_dov.maps, cfg.stages[1], cfg.tile_outer // ROWS) if cfg.computes_dq_or_dk else (),
        tma_pipeline(sources.inner_qk.maps, cfg.stages[2], cfg.warpgroups),
        tma_pipeline(sources.inner_dov.maps, cfg.stages[3], cfg.warpgroups),
        tma_pipeline(sources.row_stats.maps, cfg.stages[4], cfg.warpgroups) if cfg.kv_outer else (),
        tma_pipeline(sources.bias.maps, cfg.stages[5], cfg.warpgroups) if cfg.staged_bias else (),
    )
    ds_pipeline = make_ds_pipeline(sources.inner_qk.maps[0].dtype, cfg) if cfg.accumulates_dq else ()
    accum_pipeline = make_accum_pipeline(cfg) if cfg.accumulates_dq else ()
    smem_out = allocate_smem_out(dq_or_dk, cfg)
    work_pipeline = make_work_pipeline(cfg.warpgroups + cfg.accumulates_dq, False)
    fence_async_shared()
    wait_for_inputs(cfg)
    results, dq_pipelines = (dq_or_dk, dv, smem_out), (ds_pipeline, accum_pipeline)
    warp_specialize(
        cfg,
        _consumer,
        (pipes, work_pipeline, dq_pipelines, row_stats, needs_max, results, params, schedule, block_lists, cfg),
        _producer,
        (sources, pipes, work_pipeline, counter, params, schedule, block_lists, cfg),
        guard_dq_accum,
        (dq_pipelines, work_pipeline, turns, row_stats, params, schedule, cfg),
        postprocess_finished_heads,
        (post, row_stats, counter, params, schedule, cfg),
    )
