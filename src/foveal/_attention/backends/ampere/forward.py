"""The forward kernel. Each warp has 16 or 32 whole rows of the scores and of O, so the softmax needs no shared memory.

K and V are copied in turn: a V during Q K^T, and a K during P V. With one stage each, those are this step's V and the
next step's K, and with two they are a step further ahead. Tiles are small enough that a second thread block shares the
SM, and its products fill the gaps.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ...._runtime.gluon import async_copy_to_shared, warpgroup_barrier
from ...common import tiles
from ...common.epilogue import scale_or_zero, store_row_outputs
from ...common.mask import BlockRange, Positions, block_at, get_block_range
from ...common.records import BlockLists, Params, RowOutputs, Schedule, View
from ...common.scores import (
    Scales,
    apply_dropout,
    compute_scores,
    dropout_column_pointers,
    dropout_row_words,
    get_scales,
)
from ...common.seqlen import SeqlenInfo, get_seqlen_info
from ...common.softmax import SoftmaxState, finalize, init_softmax, online_softmax
from ...common.tile_scheduler import get_work_tile
from ..gluon.speculative_softmax import add_row_sums, per_row, raise_row_max, speculative_exp, thread_row_sums
from . import mma
from .mma import Rows

SUM_MARGIN = gl.constexpr(2.0**64)  # A row's sum counts as overflowed if it is within this factor of doing so.


class QueryTile(NamedTuple):
    """What the main loop needs of a work tile."""

    q: gl.tuple  # in registers or in shared memory
    k: Rows
    v: Rows
    first: gl.tensor
    head: gl.tensor
    seqlen: SeqlenInfo
    scales: Scales
    blocks: BlockRange
    dropout_words: gl.tuple  # the rows' keys, or empty


class Stages(NamedTuple):
    """The inner tiles in shared memory. Each buffer has the stages on its first axis."""

    k: gl.tuple
    v: gl.tuple
    dropout_words: gl.tuple  # the columns' keys, or empty


class Step(NamedTuple):
    number: gl.tensor
    start: gl.tensor  # its first key
    needs_mask: gl.tensor


@gluon.jit
def _step_at(number: gl.tensor, tile: QueryTile, block_lists: BlockLists, cfg: gl.constexpr) -> Step:
    """Return a step. The one after the last lies past the keys, so that copying its K reads nothing."""
    exists = number < tile.blocks.count
    start, needs_mask = block_at(tile.blocks, gl.where(exists, number, 0), block_lists, cfg)
    return Step(number, gl.where(exists, start, tile.seqlen.k_length), needs_mask | ~exists)


@gluon.jit
def _copy_keys(stages: Stages, step: Step, tile: QueryTile, cfg: gl.constexpr) -> None:
    mma.copy_tile(mma.stage(stages.k, step.number), mma.rows_from(tile.k, step.start), cfg.dim)
    async_copy.commit_group()


@gluon.jit
def _copy_values(stages: Stages, step: Step, tile: QueryTile, params: Params, cfg: gl.constexpr) -> None:
    mma.copy_tile(mma.stage(stages.v, step.number), mma.rows_from(tile.v, step.start), cfg.v_dim)
    if params.dropout is not None:
        words = dropout_column_pointers(mma.inner_rows(step.start, cfg), tile.seqlen, params)
        for i in gl.static_range(2):
            async_copy_to_shared(mma.stage_of(stages.dropout_words[i], step.number), words[i])
    async_copy.commit_group()


@gluon.jit
def _wait_for_copy(cfg: gl.constexpr) -> None:
    """Wait for the oldest copy, and until every warp has finished with the stage that the next one fills."""
    async_copy.wait_group(2 * (cfg.stages - 1))
    warpgroup_barrier()


@gluon.jit
def _scores(
    step: Step,
    needs_mask: gl.tensor,
    tile: QueryTile,
    stages: Stages,
    params: Params,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> gl.tuple:
    """Return a step's (M, N) scores, their Positions and the next step. This step's V has then arrived."""
    LAYOUT: gl.constexpr = mma.acc_layout(cfg.warps, 1)
    _wait_for_copy(cfg)
    ahead = step if cfg.stages == 1 else _step_at(step.number + 1, tile, block_lists, cfg)
    _copy_values(stages, ahead, tile, params, cfg)
    acc_s = mma.matmul_nt(tile.q, mma.stage(stages.k, step.number), cfg.outer_in_registers > 0, LAYOUT, cfg)
    _wait_for_copy(cfg)
    _copy_keys(stages, _step_at(step.number + cfg.stages, tile, block_lists, cfg), tile, cfg)
    following = _step_at(step.number + 1, tile, block_lists, cfg)
    query, key = mma.positions(tile.first, step.start, LAYOUT, cfg)
    pos, corner = Positions(query, key, tile.head), (tile.first, step.start)
    return compute_scores(acc_s, needs_mask, pos, tile.seqlen, tile.scales, params, cfg, corner).final, pos, following


@gluon.jit
def _add_pv(
    acc_o: gl.tuple,
    p: gl.tensor,
    pos: Positions,
    step: Step,
    tile: QueryTile,
    stages: Stages,
    params: Params,
    cfg: gl.constexpr,
) -> gl.tuple:
    LAYOUT: gl.constexpr = mma.acc_layout(cfg.warps, 1)
    columns = mma.load_vectors(stages.dropout_words, step.number, LAYOUT)
    p = apply_dropout(p, tile.dropout_words, pos, tile.seqlen, params, cfg, columns)
    operand = mma.as_operand(p, tile.v.first.dtype.element_ty, cfg)
    return mma.matmul_acc(acc_o, operand, mma.stage(stages.v, step.number), LAYOUT, cfg)


@gluon.jit
def _mainloop(
    tile: QueryTile,
    is_redo: gl.tensor,
    overflowed: gl.tensor,
    params: Params,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> gl.tuple:
    """Run over a tile's key blocks, and return O and the softmax's state.

    A speculative softmax updates row_max in the first block, in those that need masking, and in the one after each. So
    every row has a maximum before it goes without. In a redo, the (M,) rows that `overflowed` update it in all blocks.
    """
    LAYOUT: gl.constexpr = mma.acc_layout(cfg.warps, 1)
    dtype: gl.constexpr = tile.k.first.dtype.element_ty
    stages = Stages(
        mma.allocate(dtype, cfg.tile_inner, cfg.head_dim_chunks, cfg.stages, cfg),
        mma.allocate(dtype, cfg.tile_inner, cfg.v_dim_chunks, cfg.stages, cfg),
        mma.allocate_vectors(gl.int32, len(tile.dropout_words), cfg),
    )
    step = _step_at(tile.first * 0, tile, block_lists, cfg)
    _copy_keys(stages, step, tile, cfg)
    if cfg.stages == 2:
        _copy_values(stages, step, tile, params, cfg)
        _copy_keys(stages, _step_at(step.number + 1, tile, block_lists, cfg), tile, cfg)

    acc_o = mma.zeros(cfg.tile_outer, cfg.v_dim_chunks, LAYOUT)
    softmax = init_softmax(gl.zeros([cfg.tile_outer], gl.float32, gl.SliceLayout(1, LAYOUT)))
    partial_row_sum, was_masked = thread_row_sums(gl.zeros([cfg.tile_outer, cfg.tile_inner], gl.float32, LAYOUT)), True
    while step.number < tile.blocks.count:
        scores, pos, following = _scores(step, step.needs_mask, tile, stages, params, block_lists, cfg)
        if cfg.speculative:
            block_max = gl.max(scores, 1)
            rises = (step.needs_mask | was_masked | overflowed) & (block_max > softmax.row_max)
            rescale, raised = raise_row_max(block_max, rises, softmax, tile.scales, cfg)
            softmax = SoftmaxState(raised.row_max, raised.shift, softmax.row_sum)  # The sums are all partial.
            p = speculative_exp(scores, softmax, tile.scales, cfg)
            partial_row_sum = gl.fma(partial_row_sum, per_row(rescale, partial_row_sum), thread_row_sums(p))
        else:
            p, rescale, softmax = online_softmax(scores, softmax, tile.scales, cfg)
        acc_o = tiles.scaled(acc_o, rescale[:, None])
        acc_o = _add_pv(acc_o, p, pos, step, tile, stages, params, cfg)
        step, was_masked = following, step.needs_mask
        if cfg.speculative:
            while not (step.needs_mask | was_masked | is_redo):  # With no branch inside, ptxas overlaps all its parts.
                scores, pos, following = _scores(step, False, tile, stages, params, block_lists, cfg)
                p = speculative_exp(scores, softmax, tile.scales, cfg)
                partial_row_sum += thread_row_sums(p)
                acc_o = _add_pv(acc_o, p, pos, step, tile, stages, params, cfg)
                step = following
    async_copy.wait_group(0)
    return acc_o, add_row_sums(softmax, partial_row_sum) if cfg.speculative else softmax


@gluon.jit
def _has_overflowed(acc_o: gl.tuple, softmax: SoftmaxState) -> gl.tensor:
    """Return the (M,) rows whose sums are not finite. A P beyond the range of its dtype shows in O."""
    total = softmax.row_sum * SUM_MARGIN
    for i in gl.static_range(len(acc_o)):
        total += gl.sum(acc_o[i], 1)
    return ~(gl.abs(total) < float("inf"))


@gluon.jit
def ampere_forward(
    q: View,
    k: View,
    v: View,
    out: View,
    row_outputs: RowOutputs,
    params: Params,
    schedule: Schedule,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = mma.acc_layout(cfg.warps, 1)
    work = get_work_tile(gl.program_id(0), schedule, params.seqlens, cfg)
    if work.block < 0:
        return
    seqlen, first = get_seqlen_info(params.seqlens, work.sequence), work.block * cfg.tile_outer
    q_rows = mma.rows_from(mma.sequence_rows(q, work.head, seqlen, False), first)
    queries = mma.outer_tile(q_rows, cfg.head_dim_chunks, cfg.dim, cfg.outer_in_registers > 0, LAYOUT, cfg)
    kv_head = work.head // params.group
    k_rows, v_rows = mma.sequence_rows(k, kv_head, seqlen, True), mma.sequence_rows(v, kv_head, seqlen, True)
    scales = get_scales(params, seqlen, kv_head)
    query = first + gl.arange(0, cfg.tile_outer, gl.SliceLayout(1, LAYOUT))
    words = () if params.dropout is None else dropout_row_words(query[:, None], work.head, seqlen, params)
    blocks = get_block_range(work, work.head, seqlen, params, block_lists, cfg)
    tile = QueryTile(queries, k_rows, v_rows, first, work.head, seqlen, scales, blocks, words)

    if cfg.speculative:  # An overflow is so rare that it is looked for only at the end, and the whole tile is redone.
        acc_o, softmax = mma.zeros(cfg.tile_outer, cfg.v_dim_chunks, LAYOUT), init_softmax(query.to(gl.float32))
        overflowed, is_redo, is_due = query < 0, False, True
        while is_due:
            acc_o, softmax = _mainloop(tile, is_redo, overflowed, params, block_lists, cfg)
            overflowed = _has_overflowed(acc_o, softmax)
            is_due, is_redo = (gl.max(overflowed.to(gl.int32), 0) > 0) & (not is_redo), True
    else:
        acc_o, softmax = _mainloop(tile, False, False, params, block_lists, cfg)

    row_scale, row_values = finalize(softmax, work.head, scales, params, cfg)
    store_row_outputs(row_outputs, row_values, query, work.head, seqlen, params)
    result = [scale_or_zero(chunk, row_scale[:, None]) for chunk in acc_o]
    mma.store_tile(result, out, work.head, first, seqlen, cfg.v_dim, cfg)
