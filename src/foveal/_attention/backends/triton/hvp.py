"""The second-derivative kernel: the tangents of the backward pass's results. See common/tangents.py for the notation.

    dQ' = scale (dX' K + dX K')        dK' = scale (dX'^T Q + dX^T Q')        dV' = P'^T dO

As in backward.py, one launch has queries outside and another keys, and nothing is summed across thread blocks.
"""

import triton
import triton.language as tl

from ...common import tiles
from ...common.mask import Positions, block_at, get_block_range
from ...common.records import BlockLists, Params, RowStats, Schedule, View
from ...common.scores import get_scales
from ...common.seqlen import SeqlenInfo, get_seqlen_info
from ...common.tangents import SecondOrder, Side, backward_tangents, load_dual_stats
from ...common.tile_scheduler import get_work_tile
from .backward import load_pair, sequence_rows
from .jvp import load_queries


@triton.jit
def _load_side(
    pair: tl.tuple,
    second_order: SecondOrder,
    head: tl.tensor,
    start: tl.tensor,
    seqlen: SeqlenInfo,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    cfg: tl.constexpr,
) -> Side:
    """Load ROWS rows of (K, V) if KEYS, or else of (Q, dO), with their tangents."""
    qk, dov = load_pair(pair, head, start, seqlen, ROWS, KEYS, cfg)
    if KEYS:
        k_tangent, v_tangent = load_pair(
            (second_order.tangents.k, second_order.tangents.v), head, start, seqlen, ROWS, True, cfg
        )
        return Side(qk, k_tangent, dov, v_tangent)
    else:
        return Side(qk, load_queries(second_order.tangents.q, head, start, seqlen, ROWS, cfg), dov, dov)


@triton.jit
def attention_hvp(
    outer_pair: tl.tuple,
    inner_pair: tl.tuple,
    row_stats: RowStats,
    second_order: SecondOrder,
    dq_or_dk: View,
    dv: View,
    captured_sums: tl.tuple,
    params: Params,
    schedule: Schedule,
    block_lists: BlockLists,
    cfg: tl.constexpr,
) -> None:
    """The arguments are those of `attention_backward`, but the three results receive tangents."""
    work = get_work_tile(tl.program_id(0), schedule, params.seqlens, cfg)
    if work.block < 0:
        return
    seqlen = get_seqlen_info(params.seqlens, work.sequence)
    kv_head, first = work.head * schedule.heads_per_block // params.group, work.block * cfg.tile_outer
    scales = get_scales(params, seqlen, kv_head)
    rows, outer_head = first + tl.arange(0, cfg.tile_outer)[:, None], kv_head if cfg.kv_outer else work.head
    outer = _load_side(outer_pair, second_order, outer_head, first, seqlen, cfg.tile_outer, cfg.kv_outer, cfg)
    acc, acc_dv = tiles.zeros(cfg.tile_outer, cfg.head_dim_chunks), tiles.zeros(cfg.tile_outer, cfg.v_dim_chunks)
    for head_in_group in range(schedule.heads_per_block if cfg.kv_outer else 1):
        head = work.head * schedule.heads_per_block + head_in_group
        blocks = get_block_range(work, head, seqlen, params, block_lists, cfg)
        if not cfg.kv_outer:
            stats = load_dual_stats(row_stats, second_order, rows, head, seqlen, params)
        for step in range(blocks.count):
            start, needs_mask = block_at(blocks, step, block_lists, cfg)
            columns, inner_head = start + tl.arange(0, cfg.tile_inner)[None, :], head if cfg.kv_outer else kv_head
            inner = _load_side(
                inner_pair, second_order, inner_head, start, seqlen, cfg.tile_inner, not cfg.kv_outer, cfg
            )
            if cfg.kv_outer:
                stats = load_dual_stats(row_stats, second_order, columns, head, seqlen, params)
            pos = Positions(columns if cfg.kv_outer else rows, rows if cfg.kv_outer else columns, head)
            tile = backward_tangents(
                outer,
                inner,
                stats,
                needs_mask,
                pos,
                seqlen,
                scales,
                params,
                second_order,
                cfg,
                (first, start),
                captured_sums,
            )
            if dv is not None:
                acc_dv = tiles.matmul_acc(acc_dv, tile.p_tangent.to(inner.dov[0].dtype), inner.dov, cfg)
            if dq_or_dk is not None:
                acc = tiles.matmul_acc(acc, tile.dx_tangent.to(inner.qk[0].dtype), inner.qk, cfg)
                acc = tiles.matmul_acc(acc, tile.dx.to(inner.qk[0].dtype), inner.qk_tangent, cfg)
    if dq_or_dk is not None:
        targets, valid = sequence_rows(dq_or_dk, work.head, first, seqlen, cfg.tile_outer, cfg.kv_outer)
        tiles.store(targets, valid, tiles.scaled(acc, params.score.scale), cfg.head_dim_chunks, cfg.dim)
    if dv is not None:
        targets, valid = sequence_rows(dv, work.head, first, seqlen, cfg.tile_outer, True)
        tiles.store(targets, valid, tiles.scaled(acc_dv, scales.out), cfg.v_dim_chunks, cfg.v_dim)
