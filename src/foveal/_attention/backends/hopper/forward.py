"""The forward kernel. One producer warp loads tiles, and each consumer warpgroup attends with 64 of the queries.

This module joins the parts: work_tile.py says what a tile covers, kv_loader.py fills the K and V stages,
forward_mainloop.py runs over them, and epilogue.py stores the results.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ...._runtime.gluon import warp_specialize
from ...._runtime.pdl import pdl_wait_and_launch
from ...common.mask import block_at
from ...common.records import BlockLists, Params, RowOutputs, Schedule, View
from ...common.softmax import finalize
from ..gluon.kv_loader import KVLoader, load_k, load_v, make_k_pipeline, make_v_pipeline
from ..gluon.pipeline import Pipeline, consumer_release, load_stage, tma_pipeline
from ..gluon.scheduler import find_work, make_work_pipeline, next_index, next_work, publish_work
from ..gluon.tma import TmaTensor, load_rows
from . import mma
from .epilogue import ForwardEpilogue, allocate_smem_out, normalise, store_forward
from .forward_mainloop import ForwardPipelines, issue_pv, mainloop, skip_steps
from .mma import ROWS
from .two_level import two_level_mainloop
from .work_tile import ForwardTile, first_query, get_forward_tile, kv_head_of, warpgroup_tile


class ForwardLoads(NamedTuple):
    """What the producer loads."""

    q: TmaTensor
    kv: KVLoader
    bias: gl.tuple  # a TmaTensor with `staged_bias`; otherwise empty, and the consumers load any bias themselves


@gluon.jit
def _bias_coords(maps: gl.tuple, tile: ForwardTile, start: gl.tensor, cfg: gl.constexpr) -> gl.tuple:
    """Return the TMA coordinates of each warpgroup's (64, N) box of the bias. Axes of size one broadcast."""
    batch = gl.minimum(tile.seqlen.q_batch, maps[0].shape[0] - 1)
    head = gl.minimum(tile.work.head, maps[0].shape[1] - 1)
    coords: gl.tuple = ()
    for wg in gl.static_range(len(maps)):
        coords += ((batch, head, tile.seqlen.q_start + tile.work.block * cfg.tile_outer + wg * ROWS, start),)
    return coords


@gluon.jit
def _producer(
    sources: ForwardLoads,
    pipes: ForwardPipelines,
    work_pipeline: Pipeline,
    counter: gl.tensor,
    params: Params,
    schedule: Schedule,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> None:
    count, work_count = 0, 0
    work, index = find_work(gl.program_id(0), counter, schedule, params.seqlens, cfg)
    publish_work(work_pipeline, work_count, work)
    while work.block >= 0:
        tile = get_forward_tile(work, work_count * cfg.warpgroups, params, block_lists, cfg)
        kv_head = kv_head_of(work, params)
        for wg in gl.static_range(cfg.warpgroups):
            first = first_query(work, wg, cfg)
            load_rows(pipes.q, tile.q_count + wg, sources.q, tile.seqlen, work.head, first, False)
        work_count += 1
        for step in range(tile.blocks.count):
            start = block_at(tile.blocks, step, block_lists, cfg)[0]
            load_k(sources.kv, pipes.k, count, tile.seqlen, kv_head, start)
            if cfg.staged_bias:
                load_stage(pipes.bias, count, sources.bias.maps, _bias_coords(sources.bias.maps, tile, start, cfg))
            if step == tile.blocks.count - 1:  # The V stage is not empty yet, so the search costs no time here.
                work, index = find_work(next_index(index, counter), counter, schedule, params.seqlens, cfg)
                publish_work(work_pipeline, work_count, work)
            load_v(sources.kv, pipes.v, count, tile.seqlen, kv_head, start, params.seqlens)
            count += 1


@gluon.jit
def _consumer(
    pipes: ForwardPipelines,
    work_pipeline: Pipeline,
    epilogue: ForwardEpilogue,
    params: Params,
    block_lists: BlockLists,
    cfg: gl.constexpr,
    WG: gl.constexpr,
) -> None:
    count, work_count = 0, 0
    work = next_work(work_pipeline, work_count)
    while work.block >= 0:
        whole = get_forward_tile(work, work_count * cfg.warpgroups + WG, params, block_lists, cfg)
        tile = warpgroup_tile(whole, params, WG, cfg)
        if cfg.two_level:
            acc_o, softmax = two_level_mainloop(count, tile, pipes, params, block_lists, WG, cfg)
            result = normalise(acc_o, finalize(softmax, work.head, tile.scales, params, cfg))
        else:
            state = mainloop(count, tile, pipes, params, block_lists, WG, cfg)
            pending_o = issue_pv(state, pipes)
            consumer_release(pipes.q, tile.q_count)
            row_results = finalize(state.softmax, work.head, tile.scales, params, cfg)  # The last P V runs meanwhile.
            result = normalise(mma.wait(pending_o), row_results)
            consumer_release(pipes.v, state.count - 1)
        if cfg.skips_masked:
            skip_steps(pipes, count + tile.blocks.count, count + whole.blocks.count, cfg)
        count, work_count = count + whole.blocks.count, work_count + 1
        store_forward(epilogue, result, tile, params, pipes.q.buffers[0].dtype, WG, cfg)
        work = next_work(work_pipeline, work_count)
    tma.store_wait(0)


@gluon.jit
def hopper_forward(
    sources: ForwardLoads,
    out: TmaTensor | View,
    row_outputs: RowOutputs,
    counter: gl.tensor,
    params: Params,
    schedule: Schedule,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> None:
    pipes = ForwardPipelines(
        tma_pipeline(sources.q.maps, cfg.stages[0] * cfg.warpgroups, 1),
        make_k_pipeline(sources.kv, cfg.stages[1], cfg.warpgroups),
        make_v_pipeline(sources.kv, cfg.stages[2], cfg.warpgroups),
        tma_pipeline(sources.bias.maps, cfg.stages[3], cfg.warpgroups) if cfg.staged_bias else (),
    )
    epilogue = ForwardEpilogue(out, allocate_smem_out(out, cfg), row_outputs)
    work_pipeline = make_work_pipeline(cfg.warpgroups)
    fence_async_shared()
    pdl_wait_and_launch()
    warp_specialize(
        _producer,
        (sources, pipes, work_pipeline, counter, params, schedule, block_lists, cfg),
        _consumer,
        (pipes, work_pipeline, epilogue, params, block_lists, cfg),
        cfg.warpgroups,
    )
