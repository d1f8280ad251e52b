"""Attention entry by entry. A few lanes own each row, and fetch the keys and values that its entries name."""

import triton
import triton.language as tl

from ..schedules import RowSegments
from .matrices import Matrix, get_work_tile, matrix_at, padded, read, read_fields, sum_rows, write, write_fields
from .operands import Inputs, Saved, bwd_preprocess, keys_and_values
from .segments import Output, load_entry, load_segments, max_length, store_output
from .softmax_math import NEG_INF, exp_scores, reciprocal, recompute_p_ds, safe_max


@triton.jit
def _load_fp32(matrix: Matrix, rows: tl.tensor, valid: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return read(matrix, rows, valid, DIM).to(tl.float32)


@triton.jit
def forward(
    out: Output, stats: Output, inputs: Inputs, columns: tl.tensor, segments: RowSegments, blocks: int,
    DIM: tl.constexpr, V_DIM: tl.constexpr, CFG: tl.constexpr,
) -> None:  # fmt: skip
    work = get_work_tile(blocks, inputs.heads)
    seg = load_segments(segments, work, CFG.rows_per_block)
    keys, values = keys_and_values(inputs, work)
    q = _load_fp32(matrix_at(inputs.q, work.batch, work.head), seg.row, seg.length > 0, DIM) * inputs.scale.sign
    row_max = tl.full((CFG.rows_per_block, 1), NEG_INF, tl.float32)
    row_sum = tl.zeros((CFG.rows_per_block, 1), tl.float32)
    acc = tl.zeros((CFG.rows_per_block, padded(V_DIM)), tl.float32)
    for start in range(0, max_length(seg), CFG.entries_per_step):
        old_max = row_max
        scores: tl.tuple = ()
        fetched: tl.tuple = ()
        for i in tl.static_range(CFG.entries_per_step):
            column, valid = load_entry(columns, seg, start + i)
            scores += (tl.where(valid, sum_rows(q * _load_fp32(keys, column, valid, DIM)), NEG_INF),)
            fetched += (read(values, column, valid, V_DIM),)
            row_max = tl.maximum(row_max, scores[i])
        rescale = exp_scores(old_max, row_max, inputs.scale.scale_log2)
        row_sum *= rescale
        acc *= rescale
        for i in tl.static_range(CFG.entries_per_step):
            p = exp_scores(scores[i], row_max, inputs.scale.scale_log2)
            row_sum += p
            acc += p * fetched[i].to(tl.float32)

    inv_sum = reciprocal(row_sum)
    write(matrix_at(out.rows, work.batch, work.head), seg.row, seg.is_whole_row, acc * inv_sum, V_DIM)
    write_fields(matrix_at(stats.rows, work.batch, work.head), seg.row, seg.is_whole_row, (safe_max(row_max), inv_sum))
    if out.partials is not None:
        write(matrix_at(out.partials, work.batch, work.head), seg.index, seg.is_partial, acc, V_DIM)
        write_fields(matrix_at(stats.partials, work.batch, work.head), seg.index, seg.is_partial, (row_max, row_sum))


@triton.jit
def query_gradient(
    dq: Output, inputs: Inputs, saved: Saved, columns: tl.tensor, segments: RowSegments, blocks: int,
    DIM: tl.constexpr, V_DIM: tl.constexpr, CFG: tl.constexpr,
) -> None:  # fmt: skip
    work = get_work_tile(blocks, inputs.heads)
    seg = load_segments(segments, work, CFG.rows_per_block)
    keys, values = keys_and_values(inputs, work)
    q = _load_fp32(matrix_at(inputs.q, work.batch, work.head), seg.row, seg.length > 0, DIM) * inputs.scale.sign
    dout, bwd_stats = bwd_preprocess(saved, work, seg.row, seg.length > 0, V_DIM)
    dout = dout.to(tl.float32)
    acc = tl.zeros((CFG.rows_per_block, padded(DIM)), tl.float32)
    for start in range(0, max_length(seg), CFG.entries_per_step):
        for i in tl.static_range(CFG.entries_per_step):
            column, valid = load_entry(columns, seg, start + i)
            k, v = _load_fp32(keys, column, valid, DIM), _load_fp32(values, column, valid, V_DIM)
            acc += recompute_p_ds(sum_rows(q * k), sum_rows(dout * v), bwd_stats, valid, inputs.scale.scale_log2)[1] * k
    store_output(dq, work, seg, acc * inputs.scale.value, DIM)


@triton.jit
def key_gradients(
    dk: Output, dv: Output, inputs: Inputs, saved: Saved, rows: tl.tensor, segments: RowSegments, blocks: int,
    DIM: tl.constexpr, V_DIM: tl.constexpr, CFG: tl.constexpr,
) -> None:  # fmt: skip
    """The segments are those of the transposed pattern."""
    work = get_work_tile(blocks, inputs.heads // inputs.group)
    seg = load_segments(segments, work, CFG.rows_per_block)
    k = _load_fp32(matrix_at(inputs.k, work.batch, work.head), seg.row, seg.length > 0, DIM) * inputs.scale.sign
    v = _load_fp32(matrix_at(inputs.v, work.batch, work.head), seg.row, seg.length > 0, V_DIM)
    acc_dk = tl.zeros((CFG.rows_per_block, padded(DIM)), tl.float32)
    acc_dv = tl.zeros((CFG.rows_per_block, padded(V_DIM)), tl.float32)
    end = max_length(seg)
    for head in range(work.head * inputs.group, (work.head + 1) * inputs.group):
        queries, douts = matrix_at(inputs.q, work.batch, head), matrix_at(saved.dout, work.batch, head)
        for start in range(0, end, CFG.entries_per_step):
            for i in tl.static_range(CFG.entries_per_step):
                row, valid = load_entry(rows, seg, start + i)
                q, dout = _load_fp32(queries, row, valid, DIM), _load_fp32(douts, row, valid, V_DIM)
                bwd_stats = read_fields(matrix_at(saved.bwd_stats, work.batch, head), row, valid, 3)
                p, ds = recompute_p_ds(sum_rows(q * k), sum_rows(dout * v), bwd_stats, valid, inputs.scale.scale_log2)
                acc_dk += ds * q
                acc_dv += p * dout
    store_output(dk, work, seg, acc_dk * inputs.scale.value, DIM)
    store_output(dv, work, seg, acc_dv, V_DIM)
