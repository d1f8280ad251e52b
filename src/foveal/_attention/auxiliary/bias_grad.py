"""The gradient of a bias, which is dS summed over the axes along which the bias is broadcast.

If nothing is summed, a launch of the backward kernel stores the dS that it has at hand. Where sequences or heads share
the bias and the scores are dear to recompute, it adds them atomically, in fp32.

Otherwise this module's kernel runs. Each thread block takes one tile of the bias, and recomputes dS for the tiles of
scores that it was broadcast to. A small bias that many sequences or heads share would leave most of the GPU idle, so
those are split among several blocks. Each sums its part on chip, and dispatch.py adds up the partial sums. Nothing is
atomic, so the result is deterministic.
"""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl

from ..._runtime import Buffer, Device, Divisible, Plan, cdiv, maximum, minimum
from ..common import tiles
from ..common.mask import Positions, key_bounds, load_score_tensor
from ..common.params import view
from ..common.records import BiasGrad, Config, Params, RowStats, Tiling, View
from ..common.scores import apply_dropout, compute_scores, get_scales, recompute_p, score_mod_backward, softmax_backward
from ..common.seqlen import SeqlenInfo, get_seqlen_info
from ..problem import UNBOUNDED, BackwardInputs, Operands, Options, has_mask
from .bwd_preprocess import load_row_stats, row_stats_offset
from .copy import plan_copy, with_aligned_rows
from .tangents import ALL_REGISTERS, SecondOrder, Side, TangentParams, backward_tangents, load_dual_stats

MOST_FP32_TERMS = 1 << 14  # Each may be rounded the same way, by up to 2^-24 of the sum. Longer sums are in fp64.
SEQUENCES = tl.constexpr(128)  # that are tested at once
WARPS_PER_SM = 32  # Splitting aims at this many, which makes a few waves. So the partial sums take at most about 20 MB.
SCRATCH_BYTES = 2048  # of shared memory, beside the stages
SHORTEST_SPLIT = 4  # sequences or heads; fewer would not pay for the launches that add up the partial sums


@triton.jit
def _tile_gradient(
    inputs: tl.tuple,
    row_stats: RowStats,
    second_order: tl.tuple,
    bias: tl.tensor,
    pos: Positions,
    seqlen: SeqlenInfo,
    params: Params,
    cfg: tl.constexpr,
    TANGENT: tl.constexpr,
) -> tl.tensor:
    """Return the (M, N) gradient of the scores of (M,) queries and (N,) keys. It is zero outside the sequence.

    If TANGENT, return the gradient's tangent instead. Otherwise `second_order` is empty.
    """
    q, k, v, dout = inputs
    query, key, head = pos
    kv_head = head // params.group
    valid_q = (query >= 0) & (query < seqlen.q_length)
    valid_k = (key >= 0) & (key < seqlen.k_length)
    queries = _load(q, seqlen.q_batch, head, seqlen.q_start + query, valid_q, cfg.head_dim_chunks, cfg.dim)
    douts = _load(dout, seqlen.q_batch, head, seqlen.q_start + query, valid_q, cfg.v_dim_chunks, cfg.v_dim)
    keys = _load(k, seqlen.k_batch, kv_head, seqlen.k_start + key, valid_k, cfg.head_dim_chunks, cfg.dim)
    values = _load(v, seqlen.k_batch, kv_head, seqlen.k_start + key, valid_k, cfg.v_dim_chunks, cfg.v_dim)
    rows = row_stats_offset(row_stats, head, seqlen, params) + tl.where(valid_q, query, 0)[:, None]
    row_max, lse_log2, delta = load_row_stats(row_stats, rows)
    pos_2d = Positions(query[:, None], key[None, :], head)
    scales = get_scales(params, seqlen, kv_head)
    if TANGENT:
        q_tangents, k_tangents, v_tangents = _load_tangents(second_order.tangents, pos, kv_head, seqlen, cfg)
        outer, inner = Side(queries, q_tangents, douts, douts), Side(keys, k_tangents, values, v_tangents)
        stats = load_dual_stats(row_stats, second_order, tl.where(valid_q, query, 0)[:, None], head, seqlen, params)
        ds = backward_tangents(outer, inner, stats, True, pos_2d, seqlen, scales, params, second_order, cfg).dz_tangent
    else:
        acc_s = tiles.matmul_nt(queries, keys, cfg)
        scores = compute_scores(acc_s, True, pos_2d, seqlen, scales, params, cfg, None, bias)
        p = recompute_p(scores.final - row_max, lse_log2, scales, cfg)
        p_dropped = apply_dropout(p, (), pos_2d, seqlen, params, cfg)
        ds = softmax_backward(p, p_dropped, tiles.matmul_nt(douts, values, cfg), delta, params)
        ds = score_mod_backward(ds, p, scores.slope, params, cfg)
    return tl.where(valid_q[:, None] & valid_k[None, :], ds, 0.0)


@triton.jit
def _load(
    tensor: View,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    CHUNKS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    return tiles.load(tiles.row_pointers(tensor, batch, head, 0, rows), valid, tensor.dim, CHUNKS, DIM)


@triton.jit
def _load_tangents(
    tangents: TangentParams, pos: Positions, kv_head: tl.tensor, seqlen: SeqlenInfo, cfg: tl.constexpr
) -> tl.tuple:
    """Load the tangents of Q for (M,) queries, and those of K and V for (N,) keys."""
    q_rows, valid_q = seqlen.q_start + pos.query, (pos.query >= 0) & (pos.query < seqlen.q_length)
    k_rows, valid_k = seqlen.k_start + pos.key, (pos.key >= 0) & (pos.key < seqlen.k_length)
    return (
        _load(tangents.q, seqlen.q_batch, pos.head, q_rows, valid_q, cfg.head_dim_chunks, cfg.dim),
        _load(tangents.k, seqlen.k_batch, kv_head, k_rows, valid_k, cfg.head_dim_chunks, cfg.dim),
        _load(tangents.v, seqlen.k_batch, kv_head, k_rows, valid_k, cfg.v_dim_chunks, cfg.v_dim),
    )


@triton.jit
def summed_range(index: tl.tensor, size: int, full: tl.tensor) -> tl.tuple:
    """Return the part of `range(full)` that is summed into one index of an axis of this size."""
    each = tl.cdiv(full, size)
    return index * each, tl.minimum((index + 1) * each, full)


@triton.jit
def _sequences_in_tile(
    row: tl.tensor, column: tl.tensor, first: tl.tensor, stop: tl.tensor, params: Params, cfg: tl.constexpr
) -> tl.tuple:
    """Narrow a range of sequences to those that may have scores in the tile from this row and column of the tensors."""
    low, high = stop, first
    for start in range(first, stop, SEQUENCES):
        seq_idx = tl.minimum(start + tl.arange(0, SEQUENCES), stop - 1)
        seqlen = get_seqlen_info(params.seqlens, seq_idx)
        query, key = tl.maximum(row - seqlen.q_start, 0), column - seqlen.k_start
        last_query = tl.minimum(row + cfg.tile_outer - seqlen.q_start, seqlen.q_length) - 1
        meets = (last_query >= query) & (key < key_bounds(last_query, seqlen, params.local).stop)
        meets &= key + cfg.tile_inner > key_bounds(query, seqlen, params.local).start
        low = tl.minimum(low, tl.min(tl.where(meets, seq_idx, stop)))
        high = tl.maximum(high, tl.max(tl.where(meets, seq_idx + 1, first)))
    return low, high


@triton.jit
def bias_grad_kernel(
    inputs: tl.tuple,
    row_stats: RowStats,
    second_order: tl.tuple,
    dbias: tl.tensor,
    shape: tl.tuple,
    params: Params,
    cfg: tl.constexpr,
    TANGENT: tl.constexpr,
    LONG_SUMS: tl.constexpr,
) -> None:
    batches, heads, rows, columns = shape
    row_tiles, column_tiles = tl.cdiv(rows, cfg.tile_outer), tl.cdiv(columns, cfg.tile_inner)
    plane, tile = tl.program_id(0) // (row_tiles * column_tiles), tl.program_id(0) % (row_tiles * column_tiles)
    first_seq, last_seq = summed_range(plane // heads, batches, params.seqlens.sequences)
    first_head, last_head = summed_range(plane % heads, heads, params.heads)
    first_m, last_m = summed_range(tile // column_tiles, row_tiles, tl.cdiv(params.seqlens.queries, cfg.tile_outer))
    first_n, last_n = summed_range(tile % column_tiles, column_tiles, tl.cdiv(params.seqlens.keys, cfg.tile_inner))
    acc = tl.zeros([cfg.tile_outer, cfg.tile_inner], tl.float64 if LONG_SUMS else tl.float32)
    for m in range(first_m, last_m):
        for n in range(first_n, last_n):
            low, high = _sequences_in_tile(m * cfg.tile_outer, n * cfg.tile_inner, first_seq, last_seq, params, cfg)
            query = m * cfg.tile_outer + tl.arange(0, cfg.tile_outer)
            key = n * cfg.tile_inner + tl.arange(0, cfg.tile_inner)
            one = get_seqlen_info(params.seqlens, first_seq)
            place = Positions(query[:, None] - one.q_start, key[None, :] - one.k_start, first_head)
            bias = load_score_tensor(params.score.bias, place, one, params.seqlens)  # All the terms share it.
            for term in range((high - low) * (last_head - first_head)):
                seqlen = get_seqlen_info(params.seqlens, low + term // (last_head - first_head))
                head = first_head + term % (last_head - first_head)
                pos = Positions(query - seqlen.q_start, key - seqlen.k_start, head)
                acc += _tile_gradient(inputs, row_stats, second_order, bias, pos, seqlen, params, cfg, TANGENT)
    if rows == 1:
        acc = tl.broadcast_to(tl.sum(acc, 0)[None, :], acc.shape)
    if columns == 1:
        acc = tl.broadcast_to(tl.sum(acc, 1)[:, None], acc.shape)
    row = first_m * cfg.tile_outer + tl.arange(0, cfg.tile_outer)[:, None]
    column = first_n * cfg.tile_inner + tl.arange(0, cfg.tile_inner)[None, :]
    tl.store(
        dbias + (plane.to(tl.int64) * rows + row) * columns + column,
        acc.to(tl.float32),
        (row < rows) & (column < columns),
    )


def split_count(terms: int, warps: int, device: Device) -> int:
    """Return into how many parts to split a sum over sequences or heads, if each part keeps so many warps busy."""
    splits = maximum(minimum(WARPS_PER_SM * device.multiprocessors // warps, terms // SHORTEST_SPLIT), 1)
    return cdiv(terms, cdiv(terms, splits))


def allocate_dbias(plan: Plan, bias: Buffer, shape: tuple[int, ...]) -> Buffer:
    """Allocate the gradient or, if `shape` is larger than the bias's, its partial sums in fp32."""
    return plan.empty(shape, bias.dtype if shape == bias.shape else torch.float32)


def with_dbias(plan: Plan, operands: Operands, options: Options, params: Params) -> Params:
    """Return the params for one launch of a backward kernel: with the bias's gradient, if it should write that."""
    bias, shape = operands.bias, operands.bias.shape
    terms = operands.q.shape[0] * params.heads // (shape[0] * shape[1])
    if shape[2] == 1 or shape[3] == 1 or (terms > 1 and not _atomics_pay(operands, options, terms)):
        return params
    skips_blocks = operands.ragged or has_mask(operands, options) or options.chunk > 0
    if terms > 1:
        dbias = plan_copy(plan, None, with_aligned_rows(shape, torch.float32), torch.float32)
    elif skips_blocks or options.left != UNBOUNDED or options.right != UNBOUNDED:
        dbias = plan_copy(plan, None, shape, bias.dtype)
    else:
        dbias = plan.empty(shape, bias.dtype)
    batch, head, row = dbias.strides[:3]
    return params._replace(dbias=BiasGrad(dbias, batch, head, row, Divisible(dbias.shape[3]), bool(terms > 1)))


def _atomics_pay(operands: Operands, options: Options, terms: int) -> bool:
    """Return whether adding dS in memory is allowed, and costs less than two more products."""
    has_dear_products = operands.q.dtype == torch.float32 or max(operands.q.shape[3], operands.v.shape[3]) > 128
    return has_dear_products and not options.deterministic and terms <= MOST_FP32_TERMS


def _tiling(operands: Operands, cfg: Config, device: Device, second_order: bool) -> Tiling:
    row_bytes = (sum(cfg.head_dim_chunks) + sum(cfg.v_dim_chunks)) * operands.q.dtype.itemsize
    row_bytes *= 4 if second_order else 1  # It holds twice the tiles, and more than twice the scores.
    if row_bytes > 512 or operands.q.dtype.itemsize > 2:
        return Tiling(32, 32, 4, 1) if row_bytes <= 1024 else Tiling(16, 16, 4, 1)
    if second_order:
        return Tiling(64, 64, 4, 1)
    stages = (device.shared_memory - SCRATCH_BYTES) // ((128 + 64) * row_bytes)
    return Tiling(128, 64, 8, min(stages, 3)) if stages > 1 else Tiling(64, 32, 4, 1)


def plan_bias_grad(
    plan: Plan,
    operands: Operands,
    inputs: BackwardInputs,
    row_stats: RowStats,
    params: Params,
    cfg: Config,
    second_order: SecondOrder | tuple[()] = (),
) -> Buffer:
    """Return the gradient, or partial sums that `sum_to_size` turns into it. `params` may come from `with_dbias`."""
    if params.dbias is not None:
        written, bias = params.dbias.base, operands.bias
        return plan_copy(plan, written, bias.shape, bias.dtype) if params.dbias.is_shared else written
    tiling = _tiling(operands, cfg, plan.device, bool(second_order))
    cfg = replace(cfg, tile_outer=tiling.tile_outer, tile_inner=tiling.tile_inner, kv_outer=False)
    batches, heads, rows, columns = operands.bias.shape
    tiles_of_plane = cdiv(rows, tiling.tile_outer) * cdiv(columns, tiling.tile_inner)
    if batches == 1:
        batches = split_count(operands.sequences, tiling.warps * heads * tiles_of_plane, plan.device)
    if heads == 1:
        heads = split_count(params.heads, tiling.warps * batches * tiles_of_plane, plan.device)
    dbias = allocate_dbias(plan, operands.bias, (batches, heads, rows, columns))
    views = tuple(map(view, (operands.q, operands.k, operands.v, inputs.dout)))
    grid = (batches * heads * tiles_of_plane,)
    shape = (batches, heads, rows, Divisible(columns))
    tiles_of_head = cdiv(operands.q.shape[1], tiling.tile_outer) * cdiv(operands.key_positions, tiling.tile_inner)
    long_sums = math.prod(operands.lse_shape[:2]) * tiles_of_head > MOST_FP32_TERMS * grid[0]
    arguments = (views, row_stats, second_order, dbias, shape, params, cfg, bool(second_order), long_sums)
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, **(ALL_REGISTERS if second_order else {})}
    plan.launch(bias_grad_kernel, grid, *arguments, unpipelined=True, **options)
    return dbias
