"""The backward kernel. One launch has queries outside, for dQ, and another has keys outside, for dK and dV.

The two are mirror images. Q and K make the scores, and dO and V make dP. A thread block keeps an outer tile of one
tensor from each pair (`outer_qk`, `outer_dov`), and loops over tiles of the other two (`inner_qk`, `inner_dov`).
Nothing is summed across thread blocks, so the result is deterministic.
"""

import triton
import triton.language as tl

from ...auxiliary.bwd_preprocess import load_row_stats, row_stats_offset, zero_past_end
from ...common import tiles
from ...common.mask import Positions, block_at, get_block_range, part_of_range
from ...common.records import BlockLists, Params, RowStats, Schedule, View
from ...common.scores import (
    apply_dropout,
    compute_scores,
    get_scales,
    recompute_p,
    score_mod_backward,
    softcap_backward,
    softmax_backward,
    store_bias_grad,
)
from ...common.seqlen import SeqlenInfo, get_extent, get_seqlen_info
from ...common.tile_scheduler import get_work_tile, unsplit_head


@triton.jit
def sequence_rows(
    tensor: View, head: tl.tensor, start: tl.tensor, seqlen: SeqlenInfo, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    """Return (ROWS,) pointers to the rows from `start`, and which of them lie inside the sequence."""
    tile_rows = tl.arange(0, ROWS)
    batch, first, length = get_extent(seqlen, KEYS)
    return tiles.row_pointers(tensor, batch, head, first + start, tile_rows), start + tile_rows < length


@triton.jit
def load_pair(
    pair: tl.tuple,
    head: tl.tensor,
    start: tl.tensor,
    seqlen: SeqlenInfo,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    cfg: tl.constexpr,
) -> tl.tuple:
    """Load tiles of (K, V) if KEYS, or else of (Q, dO): (ROWS, dim) and (ROWS, v_dim)."""
    first, valid = sequence_rows(pair[0], head, start, seqlen, ROWS, KEYS)
    second = sequence_rows(pair[1], head, start, seqlen, ROWS, KEYS)[0]
    return (
        tiles.load(first, valid, pair[0].dim, cfg.head_dim_chunks, cfg.dim),
        tiles.load(second, valid, pair[1].dim, cfg.v_dim_chunks, cfg.v_dim),
    )


@triton.jit
def attention_backward(
    outer_pair: tl.tuple,
    inner_pair: tl.tuple,
    row_stats: RowStats,
    dq_or_dk: View,
    dv: View,
    captured_sums: tl.tuple,
    params: Params,
    schedule: Schedule,
    block_lists: BlockLists,
    cfg: tl.constexpr,
) -> None:
    """The two pairs are (Q, dO) and (K, V), in either order. Any of the three results may be None.

    `captured_sums` are the gradients of a score function's tensors. They alone are added to atomically.
    """
    work = get_work_tile(tl.program_id(0), schedule, params.seqlens, cfg)
    if work.block < 0:
        return
    seqlen = get_seqlen_info(params.seqlens, work.sequence)
    own_head = unsplit_head(work, schedule)
    kv_head = own_head * schedule.heads_per_block // params.group
    scales = get_scales(params, seqlen, kv_head)
    first = work.block * cfg.tile_outer
    outer = first + tl.arange(0, cfg.tile_outer)[:, None]
    outer_qk, outer_dov = load_pair(
        outer_pair, kv_head if cfg.kv_outer else own_head, first, seqlen, cfg.tile_outer, cfg.kv_outer, cfg
    )
    acc = tiles.zeros(cfg.tile_outer, cfg.head_dim_chunks)
    acc_dv = tiles.zeros(cfg.tile_outer, cfg.v_dim_chunks)
    for head_in_group in range(schedule.heads_per_block if cfg.kv_outer else 1):
        head = own_head * schedule.heads_per_block + head_in_group
        blocks = part_of_range(get_block_range(work, head, seqlen, params, block_lists, cfg), work, schedule)
        stats_offset = row_stats_offset(row_stats, head, seqlen, params)
        if not cfg.kv_outer:
            row_max, lse_log2, delta = load_row_stats(row_stats, stats_offset + outer)
        for step in range(blocks.count):
            start, needs_mask = block_at(blocks, step, block_lists, cfg)
            inner = start + tl.arange(0, cfg.tile_inner)[None, :]
            inner_qk, inner_dov = load_pair(
                inner_pair, head if cfg.kv_outer else kv_head, start, seqlen, cfg.tile_inner, not cfg.kv_outer, cfg
            )
            if cfg.kv_outer:
                row_max, lse_log2, delta = load_row_stats(row_stats, stats_offset + inner)
            pos = Positions(inner if cfg.kv_outer else outer, outer if cfg.kv_outer else inner, head)
            acc_s = tiles.matmul_nt(outer_qk, inner_qk, cfg)
            scores, tanh, biased, slope, _ = compute_scores(
                acc_s, needs_mask, pos, seqlen, scales, params, cfg, (first, start)
            )
            p = recompute_p(scores - row_max, lse_log2, scales, cfg)
            p = zero_past_end(p, pos.query, seqlen, params)
            p_dropped = apply_dropout(p, (), pos, seqlen, params, cfg)
            ds = softmax_backward(p, p_dropped, tiles.matmul_nt(outer_dov, inner_dov, cfg), delta, params)
            if captured_sums is not None:
                visible, query = (p != 0) & (pos.query < seqlen.q_length), pos.query + seqlen.trimmed
                cfg.captured_gradients(
                    biased, seqlen.seq_idx, head, query, pos.key, params.score_mod, ds, visible, captured_sums
                )
            ds = zero_past_end(score_mod_backward(ds, p, slope, params, cfg), pos.query, seqlen, params)
            store_bias_grad(ds, pos, seqlen, params)
            if dv is not None:
                acc_dv = tiles.matmul_acc(acc_dv, p_dropped.to(inner_dov[0].dtype), inner_dov, cfg)
            if dq_or_dk is not None:
                acc = tiles.matmul_acc(acc, softcap_backward(ds, tanh, params).to(inner_qk[0].dtype), inner_qk, cfg)
    if dq_or_dk is not None:
        rows, valid = sequence_rows(dq_or_dk, work.head, first, seqlen, cfg.tile_outer, cfg.kv_outer)
        tiles.store(rows, valid, tiles.scaled(acc, params.score.scale), cfg.head_dim_chunks, cfg.dim)
    if dv is not None:
        rows, valid = sequence_rows(dv, work.head, first, seqlen, cfg.tile_outer, True)
        tiles.store(rows, valid, tiles.scaled(acc_dv, scales.out), cfg.v_dim_chunks, cfg.v_dim)
