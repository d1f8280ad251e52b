"""The backward kernel.

Q and K make the scores, and dO and V make dP. A thread block keeps an outer tile of one tensor from each pair
(`outer_qk`, `outer_dov`), and loops over tiles of the other two (`inner_qk`, `inner_dov`). With keys outside it
computes dK and dV, and can add dQ to an accumulator as well, which makes the whole pass five products. With queries
outside it computes dQ, and sums nothing across thread blocks.

If each warp has whole rows of the scores and of the accumulators, P and dS go from product to product in registers.
Otherwise they pass through shared memory, as dS always does for dQ.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ...._runtime.gluon import async_copy_to_shared, warpgroup_barrier
from ...auxiliary.bwd_preprocess import (
    dq_accum_blocks,
    dq_accum_pointers,
    load_row_stats,
    row_stats_offset,
    zero_past_end,
)
from ...auxiliary.dq_postprocess import STRIP
from ...common import tiles
from ...common.mask import BlockRange, Positions, block_at, get_block_range, part_of_range
from ...common.records import BlockLists, Params, RowStats, Schedule, View
from ...common.scores import (
    Scales,
    apply_dropout,
    compute_scores,
    get_scales,
    recompute_p,
    score_mod_backward,
    softcap_backward,
    softmax_backward,
    store_bias_grad,
)
from ...common.seqlen import SeqlenInfo, get_seqlen_info
from ...common.tile_scheduler import get_work_tile, unsplit_head
from ..gluon.sync import no_hoist
from . import mma
from .mma import Rows
from .split import split


class OuterTile(NamedTuple):
    """What the main loop needs of a work tile."""

    qk: gl.tuple  # in registers or in shared memory
    dov: gl.tuple
    first: gl.tensor
    seqlen: SeqlenInfo
    scales: Scales


class Sources(NamedTuple):
    """Where one head's inner tiles come from."""

    qk: Rows
    dov: Rows
    row_stats: gl.tensor  # a pointer to the first query's
    plane: gl.tensor


class Stages(NamedTuple):
    """The inner tiles in shared memory. Each buffer has the stages on its first axis."""

    qk: gl.tuple
    dov: gl.tuple
    row_stats: gl.tuple  # a buffer for each plane, if the inner rows are queries


@gluon.jit
def _allocate_stages(dtype: gl.constexpr, params: Params, cfg: gl.constexpr) -> Stages:
    planes = mma.allocate_vectors(gl.float32, (3 if params.dropout is None else 5) if cfg.kv_outer else 0, cfg)
    qk = mma.allocate(dtype, cfg.tile_inner, cfg.head_dim_chunks, cfg.stages, cfg)
    return Stages(qk, mma.allocate(dtype, cfg.tile_inner, cfg.v_dim_chunks, cfg.stages, cfg), planes)


@gluon.jit
def _prefetch(
    stages: Stages, step: gl.tensor, sources: Sources, blocks: BlockRange, block_lists: BlockLists, cfg: gl.constexpr
) -> None:
    """Start copying a step's inner tiles to its stage, if there is such a step. Either way it is one commit group."""
    if step < blocks.count:
        start = block_at(blocks, step, block_lists, cfg)[0]
        mma.copy_tile(mma.stage(stages.qk, step), mma.rows_from(sources.qk, start), cfg.dim)
        mma.copy_tile(mma.stage(stages.dov, step), mma.rows_from(sources.dov, start), cfg.v_dim)
        pointers = sources.row_stats + mma.inner_rows(start, cfg)
        for plane in gl.static_range(len(stages.row_stats)):
            async_copy_to_shared(mma.stage_of(stages.row_stats[plane], step), pointers)
            pointers += sources.plane
    async_copy.commit_group()


@gluon.jit
def _p_and_ds(
    tile: OuterTile,
    inner_qk: gl.tuple,
    inner_dov: gl.tuple,
    stats: gl.tuple,
    step: gl.tensor,
    head: gl.tensor,
    start: gl.tensor,
    needs_mask: gl.tensor,
    params: Params,
    cfg: gl.constexpr,
) -> gl.tuple:
    """Return P after dropout, and dS, both (M, N). `stats` are in shared memory if the inner rows are queries."""
    LAYOUT: gl.constexpr = mma.acc_layout(cfg.warps, cfg.score_columns)
    outer, inner = mma.positions(tile.first, start, LAYOUT, cfg)
    seqlen = tile.seqlen
    pos = Positions(inner if cfg.kv_outer else outer, outer if cfg.kv_outer else inner, head)
    acc_s = mma.matmul_nt(tile.qk, inner_qk, cfg.outer_in_registers > 1, LAYOUT, cfg)
    scores = compute_scores(acc_s, needs_mask, pos, seqlen, tile.scales, params, cfg, (tile.first, start))
    if cfg.kv_outer:
        stats = mma.load_vectors(stats, step, LAYOUT)
    row_max, lse_log2, delta = stats[0], stats[1], stats[2]
    p = zero_past_end(recompute_p(scores.final - row_max, lse_log2, tile.scales, cfg), pos.query, seqlen, params)
    p_dropped = apply_dropout(p, [words.to(gl.int32, bitcast=True) for words in stats[3:]], pos, seqlen, params, cfg)
    dp = mma.matmul_nt(tile.dov, inner_dov, cfg.outer_in_registers > 0, LAYOUT, cfg)
    ds = score_mod_backward(softmax_backward(p, p_dropped, dp, delta, params), p, scores.slope, params, cfg)
    ds = zero_past_end(ds, pos.query, seqlen, params)
    store_bias_grad(ds, pos, seqlen, params)
    return p_dropped, softcap_backward(ds, scores.capped, params)


@gluon.jit
def _accum_offsets(rows: gl.tensor, columns: gl.tensor, cfg: gl.constexpr) -> gl.tensor:
    """Return where entries of dQ lie in the accumulator: see dq_postprocess.py."""
    of_rows = rows // STRIP * (STRIP * cfg.padded_dim) + (rows & 8) * 8 + (rows & 7) * 4
    return of_rows + (columns // 8 * 128 + (columns & 1) * 32 + (columns & 6) // 2)


@gluon.jit
def _accumulate_dq(
    smem_ds: gl.tuple,
    keys: gl.tuple,
    head: gl.tensor,
    start: gl.tensor,
    row_stats: RowStats,
    seqlen: SeqlenInfo,
    params: Params,
    cfg: gl.constexpr,
) -> None:
    """Add dS @ K to the accumulator's rows from `start`. Shared memory holds dS^T."""
    LAYOUT: gl.constexpr = mma.acc_layout(cfg.warps, cfg.dq_columns)
    # These bits of an index differ between threads. The others make constants, so all addresses share one register.
    OWN_ROWS: gl.constexpr = STRIP * cfg.warps // cfg.dq_columns - 1 - 8
    OWN_COLUMNS: gl.constexpr = 8 * cfg.dq_columns - 1 - 1
    origin = dq_accum_pointers(row_stats.dq_accum, dq_accum_blocks(row_stats, head, seqlen, params)[0], start, cfg)
    ds = [part.permute((1, 0)).load(mma.a_layout(LAYOUT)) for part in smem_ds]
    zeros = mma.zeros(cfg.tile_inner, cfg.head_dim_chunks, LAYOUT)
    for i in gl.static_range(len(zeros)):
        rows, columns = mma.indices(cfg.tile_inner, cfg.head_dim_chunks[i], LAYOUT)
        own = origin + _accum_offsets(rows & OWN_ROWS, columns & OWN_COLUMNS, cfg)
        pointers = own + _accum_offsets(rows & ~OWN_ROWS, i * cfg.head_dim_chunks[0] + (columns & ~OWN_COLUMNS), cfg)
        gl.atomic_add(pointers, mma.add_product(zeros[i], ds, [part[i] for part in keys], LAYOUT, False), sem="relaxed")


@gluon.jit
def _allocate_scores(dtype: gl.constexpr, cfg: gl.constexpr) -> gl.tuple:
    """Allocate the (M, N) parts of P or dS."""
    return [part[0].index(0) for part in mma.allocate(dtype, cfg.tile_outer, (cfg.tile_inner,), 1, cfg)]


@gluon.jit
def _store_parts(smem: gl.tuple, parts: gl.tuple) -> None:
    for i in gl.static_range(len(parts)):
        smem[i].store(parts[i])


@gluon.jit
def ampere_backward(
    outer_pair: gl.tuple,
    inner_pair: gl.tuple,
    row_stats: RowStats,
    dq_or_dk: View,
    dv: View,
    params: Params,
    schedule: Schedule,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> None:
    """The two pairs are (Q, dO) and (K, V), in either order. `dv` is None with queries outside."""
    SCORES: gl.constexpr = mma.acc_layout(cfg.warps, cfg.score_columns)
    ACC: gl.constexpr = mma.acc_layout(cfg.warps, cfg.acc_columns)
    STAYS_IN_REGISTERS: gl.constexpr = cfg.score_columns == 1 and cfg.acc_columns == 1
    dtype: gl.constexpr = outer_pair[0].base.dtype.element_ty
    work = get_work_tile(gl.program_id(0), schedule, params.seqlens, cfg)
    if work.block < 0:
        return
    seqlen, first = get_seqlen_info(params.seqlens, work.sequence), work.block * cfg.tile_outer
    own_head = unsplit_head(work, schedule)
    kv_head = own_head * schedule.heads_per_block // params.group
    outer_head = kv_head if cfg.kv_outer else own_head
    qk_rows, dov_rows = [
        mma.rows_from(mma.sequence_rows(tensor, outer_head, seqlen, cfg.kv_outer), first) for tensor in outer_pair
    ]
    outer_qk = mma.outer_tile(qk_rows, cfg.head_dim_chunks, cfg.dim, cfg.outer_in_registers > 1, SCORES, cfg)
    outer_dov = mma.outer_tile(dov_rows, cfg.v_dim_chunks, cfg.v_dim, cfg.outer_in_registers > 0, SCORES, cfg)
    tile, keys = OuterTile(outer_qk, outer_dov, first, seqlen, get_scales(params, seqlen, kv_head)), outer_qk
    if cfg.accumulates_dq and cfg.outer_in_registers > 1:  # For dQ, K is the B operand.
        keys = mma.outer_tile(qk_rows, cfg.head_dim_chunks, cfg.dim, False, SCORES, cfg)
    stages = _allocate_stages(dtype, params, cfg)
    smem_p, smem_ds = _allocate_scores(dtype, cfg), _allocate_scores(dtype, cfg)
    acc = mma.zeros(cfg.tile_outer, cfg.head_dim_chunks, ACC)
    acc_dv = mma.zeros(cfg.tile_outer, cfg.v_dim_chunks, ACC) if cfg.kv_outer else ()

    for head_in_group in range(schedule.heads_per_block if cfg.kv_outer else 1):
        head = own_head * schedule.heads_per_block + head_in_group
        blocks = part_of_range(get_block_range(work, head, seqlen, params, block_lists, cfg), work, schedule)
        inner_head, stats_offset = head if cfg.kv_outer else kv_head, row_stats_offset(row_stats, head, seqlen, params)
        inner_rows = [mma.sequence_rows(tensor, inner_head, seqlen, not cfg.kv_outer) for tensor in inner_pair]
        sources = Sources(inner_rows[0], inner_rows[1], no_hoist(row_stats.base + stats_offset), row_stats.plane)
        for ahead in gl.static_range(cfg.stages):
            _prefetch(stages, ahead, sources, blocks, block_lists, cfg)
        if not cfg.kv_outer:
            queries = first + mma.indices(cfg.tile_outer, cfg.tile_inner, SCORES)[0]
            outer_stats = load_row_stats(row_stats, stats_offset + queries)
        for step in range(blocks.count):
            start, needs_mask = block_at(blocks, step, block_lists, cfg)
            inner_qk, inner_dov = mma.stage(stages.qk, step), mma.stage(stages.dov, step)
            stats = stages.row_stats if cfg.kv_outer else outer_stats
            async_copy.wait_group(cfg.stages - 1)
            warpgroup_barrier()
            p, ds = _p_and_ds(tile, inner_qk, inner_dov, stats, step, head, start, needs_mask, params, cfg)
            if STAYS_IN_REGISTERS:
                p_parts, ds_parts = mma.as_operand(p, dtype, cfg), mma.as_operand(ds, dtype, cfg)
                if cfg.accumulates_dq:
                    _store_parts(smem_ds, ds_parts)
            else:
                if cfg.kv_outer:
                    _store_parts(smem_p, split(p, dtype, cfg.parts))
                _store_parts(smem_ds, split(ds, dtype, cfg.parts))
                warpgroup_barrier()
                p_parts = [part.load(mma.a_layout(ACC)) for part in smem_p] if cfg.kv_outer else ()
                ds_parts = [part.load(mma.a_layout(ACC)) for part in smem_ds]
            if cfg.kv_outer:
                acc_dv = mma.matmul_acc(acc_dv, p_parts, inner_dov, ACC, cfg)
            acc = mma.matmul_acc(acc, ds_parts, inner_qk, ACC, cfg)
            warpgroup_barrier()
            _prefetch(stages, step + cfg.stages, sources, blocks, block_lists, cfg)
            if cfg.accumulates_dq:  # This product needs no inner tile, so it hides the copies even with one stage.
                _accumulate_dq(smem_ds, keys, head, start, row_stats, seqlen, params, cfg)

    async_copy.wait_group(0)  # A tile with no steps has still begun to copy its outer tiles.
    mma.store_tile(tiles.scaled(acc, params.score.scale), dq_or_dk, work.head, first, seqlen, cfg.dim, cfg)
    if cfg.kv_outer:
        mma.store_tile(tiles.scaled(acc_dv, tile.scales.out), dv, work.head, first, seqlen, cfg.v_dim, cfg)
