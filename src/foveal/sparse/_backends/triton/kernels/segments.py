"""Helpers for kernels that loop over row segments, and the kernels that combine the partial results of split rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..schedules import RowSegments
from .matrices import Matrices, WorkTile, get_work_tile, matrix_at, padded, read, read_fields, write, write_fields
from .softmax_math import NEG_INF, exp_scores, reciprocal, safe_max

PARTIALS_PER_STEP = tl.constexpr(32)


class SegmentBlock(NamedTuple):
    """The row segments of one program. Each field has shape (rows_per_block, 1)."""

    index: Any
    row: Any
    first: Any
    length: Any
    is_whole_row: Any
    is_partial: Any


class Output(NamedTuple):
    """Where results go: those of whole rows to `rows`, and those of partial segments, in fp32, to `partials`."""

    rows: Matrices
    partials: Any  # None if no row is split


@triton.jit
def load_segments(segments: RowSegments, work: WorkTile, COUNT: tl.constexpr) -> SegmentBlock:
    index = work.block.to(segments.table.dtype.element_ty) * COUNT + tl.arange(0, COUNT)[:, None]
    valid, partial = index < segments.total, index < segments.partials
    row, first, length = _load_record(segments.table, index, valid)
    return SegmentBlock(index, row, first, length.to(tl.int32), valid & ~partial, partial)


@triton.jit
def _load_record(table: tl.tensor, index: tl.tensor, valid: tl.tensor) -> tl.tuple:
    at = table + 3 * index
    return tl.load(at, valid, 0), tl.load(at + 1, valid, 0), tl.load(at + 2, valid, 0)


@triton.jit
def max_length(seg: SegmentBlock) -> tl.tensor:
    return tl.max(tl.max(seg.length, 1))


@triton.jit
def load_entry(columns: tl.tensor, seg: SegmentBlock, step: tl.tensor) -> tl.tuple:
    """Return the column of each segment's `step`th entry, and whether the segment has so many entries."""
    valid = step < seg.length
    return tl.load(columns + seg.first + step, valid, 0), valid


@triton.jit
def store_output(output: Output, work: WorkTile, seg: SegmentBlock, acc: tl.tensor, DIM: tl.constexpr) -> None:
    write(matrix_at(output.rows, work.batch, work.head), seg.row, seg.is_whole_row, acc, DIM)
    if output.partials is not None:
        write(matrix_at(output.partials, work.batch, work.head), seg.index, seg.is_partial, acc, DIM)


@triton.jit
def _split_row(segments: RowSegments, work: WorkTile) -> tl.tuple:
    """Return this program's row, of shape (1, 1), and the range of its partial segments."""
    row, first, count = _load_record(segments.split_rows, work.block, True)
    return row + tl.zeros((1, 1), tl.int32), first, first + count


@triton.jit
def sum_partials(output: Output, segments: RowSegments, split_rows: int, heads: int, DIM: tl.constexpr) -> None:
    work = get_work_tile(split_rows, heads)
    row, first, end = _split_row(segments, work)
    partials = matrix_at(output.partials, work.batch, work.head)
    acc = tl.zeros((PARTIALS_PER_STEP, padded(DIM)), tl.float32)
    for start in range(first, end, PARTIALS_PER_STEP):
        partial = start + tl.arange(0, PARTIALS_PER_STEP)[:, None]
        acc += read(partials, partial, partial < end, DIM)
    write(matrix_at(output.rows, work.batch, work.head), row, row >= 0, tl.sum(acc, 0, keep_dims=True), DIM)


@triton.jit
def combine_partials(
    stats: Output, out: Output, segments: RowSegments, scale_log2: float, split_rows: int, heads: int, DIM: tl.constexpr
) -> None:
    """Combine a split row's partial maxima and sums into `row_max` and `inv_sum`, and its partial outputs, if any."""
    work = get_work_tile(split_rows, heads)
    row, first, end = _split_row(segments, work)
    partial_stats = matrix_at(stats.partials, work.batch, work.head)
    maxima = tl.full((PARTIALS_PER_STEP, 1), NEG_INF, tl.float32)
    for start in range(first, end, PARTIALS_PER_STEP):
        partial = start + tl.arange(0, PARTIALS_PER_STEP)[:, None]
        maxima = tl.where(
            partial < end, tl.maximum(maxima, read_fields(partial_stats, partial, partial < end, 1)[0]), maxima
        )
    row_max = tl.max(maxima, 0, keep_dims=True)

    sums = tl.zeros((PARTIALS_PER_STEP, 1), tl.float32)
    acc = tl.zeros((PARTIALS_PER_STEP, padded(DIM)), tl.float32)
    for start in range(first, end, PARTIALS_PER_STEP):
        partial = start + tl.arange(0, PARTIALS_PER_STEP)[:, None]
        partial_max, partial_sum = read_fields(partial_stats, partial, partial < end, 2)
        rescale = tl.where(partial < end, exp_scores(partial_max, row_max, scale_log2), 0.0)
        sums += rescale * partial_sum
        if out is not None:
            acc += rescale * read(matrix_at(out.partials, work.batch, work.head), partial, partial < end, DIM)
    inv_sum = reciprocal(tl.sum(sums, 0, keep_dims=True))
    write_fields(matrix_at(stats.rows, work.batch, work.head), row, row >= 0, (safe_max(row_max), inv_sum))
    if out is not None:
        mean = tl.sum(acc, 0, keep_dims=True) * inv_sum
        write(matrix_at(out.rows, work.batch, work.head), row, row >= 0, mean, DIM)
