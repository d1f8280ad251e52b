"""The producer of the forward kernels. It finds each work tile, and loads its Q, K and V."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common import tiles
from ...common.records import BlockLists, Params, Schedule, View, WorkTable
from ..gluon.kv_loader import (
    KeyBlock,
    RowSource,
    copy_layout,
    find_pages,
    gather,
    gather_pipeline,
    load_block,
    load_transposed_v,
)
from ..gluon.pipeline import Pipeline, tma_pipeline
from ..gluon.scheduler import find_serving_work, find_work, first_index, next_index, publish_work
from ..gluon.tma import TmaTensor, load_bias, load_rows
from .forward_mainloop import ForwardPipelines
from .mma import ROWS
from .work_tile import ForwardTile, block_of, first_row, get_forward_tile, kv_head_of, queries_and_heads


class ForwardLoads(NamedTuple):
    """What the producer loads."""

    q: TmaTensor | View  # In serving, a tile's rows come from several heads, and are gathered.
    k: TmaTensor | RowSource
    v: TmaTensor | RowSource
    bias: gl.tuple  # a TmaTensor with `staged_bias`; otherwise empty, and the consumers load any bias themselves


@gluon.jit
def q_pipeline(q: TmaTensor | View, cfg: gl.constexpr) -> Pipeline:
    """Allocate a pipeline whose stage holds 64 rows, and has one consumer."""
    STAGES: gl.constexpr = cfg.stages[0] * cfg.tile_outer // ROWS
    if cfg.serving:
        return gather_pipeline(q.base.dtype.element_ty, ROWS, cfg.head_dim_chunks, STAGES, 1)  # type: ignore[union-attr]
    else:
        return tma_pipeline(q.maps, STAGES, 1)  # type: ignore[union-attr]


@gluon.jit
def _load_q(pipe: Pipeline, q: TmaTensor | View, tile: ForwardTile, cfg: gl.constexpr) -> None:
    seqlen = tile.seqlen
    for wg in gl.static_range(cfg.tile_outer // ROWS):
        if cfg.serving:
            queries, heads = queries_and_heads(tile.work, copy_layout(pipe.buffers.type), wg, cfg)
            rows = tiles.row_pointers(q, seqlen.q_batch, heads, seqlen.q_start, queries)
            gather(pipe, tile.q_count + wg, rows, queries < seqlen.q_length, cfg.dim)
        else:
            load_rows(pipe, tile.q_count + wg, q, seqlen, tile.work.head, first_row(tile.work, wg, cfg), False)


@gluon.jit
def _load_v(
    pipes: ForwardPipelines, count: gl.tensor, sources: ForwardLoads, block: KeyBlock, params: Params, cfg: gl.constexpr
) -> None:
    if pipes.q.buffers[0].dtype.is_fp8():
        load_transposed_v(pipes.v, count, sources.v, block, params.seqlens)
    else:
        load_block(pipes.v, count, sources.v, block, params.seqlens, cfg.v_dim, cfg)


@gluon.jit
def producer(
    sources: ForwardLoads,
    pipes: ForwardPipelines,
    work_pipeline: Pipeline,
    counter: gl.tensor,
    params: Params,
    schedule: Schedule | WorkTable,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> None:
    count, work_count = 0, 0
    if cfg.serving:
        work, index = find_serving_work(gl.program_id(0) * 0 - 1, counter, schedule, params.seqlens, cfg)
    else:
        work, index = find_work(first_index(counter, cfg), counter, schedule, params.seqlens, cfg)
    publish_work(work_pipeline, work_count, work)
    while work.block >= 0:
        tile = get_forward_tile(work, work_count * (cfg.tile_outer // ROWS), params, schedule, block_lists, cfg)
        kv_head = kv_head_of(work, params, cfg)
        pages = find_pages(block_of(tile, 0, block_lists, cfg)[0], tile.seqlen, params, cfg)
        if not cfg.serving:
            _load_q(pipes.q, sources.q, tile, cfg)
        work_count += 1
        for step in range(tile.steps):
            block = KeyBlock(tile.seqlen, kv_head, block_of(tile, step, block_lists, cfg)[0], pages)
            if params.seqlens.page_table is not None:
                ahead = block_of(tile, gl.minimum(step + 1, tile.steps - 1), block_lists, cfg)[0]
                pages = find_pages(ahead, tile.seqlen, params, cfg)
            if cfg.v_first:
                _load_v(pipes, count, sources, block, params, cfg)
            load_block(pipes.k, count, sources.k, block, params.seqlens, cfg.dim, cfg)
            if cfg.staged_bias:
                first = first_row(tile.work, 0, cfg)
                load_bias(pipes.bias, count, sources.bias, tile.seqlen, tile.work.head, first, block.start, False)
            if cfg.serving:
                if not cfg.v_first:
                    _load_v(pipes, count, sources, block, params, cfg)
                if step == 0:  # Q may have a single stage, which the previous tile holds to its end.
                    _load_q(pipes.q, sources.q, tile, cfg)
                # The search and the next tile's setup each take a step or two, so the stages refill between them.
                if step == gl.maximum(tile.steps - 3, 0):
                    work, index = find_serving_work(index, counter, schedule, params.seqlens, cfg)
                    publish_work(work_pipeline, work_count, work)
            else:
                if step == tile.steps - 1:  # The next stage is not empty yet, so the search costs no time here.
                    work, index = find_work(next_index(index, counter, cfg), counter, schedule, params.seqlens, cfg)
                    publish_work(work_pipeline, work_count, work)
                _load_v(pipes, count, sources, block, params, cfg)
            count += 1
