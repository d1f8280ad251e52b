"""Sparse times dense. A few lanes own each row of the result, and add up the dense rows that its entries name."""

import triton
import triton.language as tl

from ..schedules import RowSegments
from .matrices import Matrices, get_work_tile, matrix_at, padded, read
from .segments import Output, load_entry, load_segments, max_length, store_output


@triton.jit
def spmm(
    out: Output, values: Matrices, dense: Matrices, columns: tl.tensor, segments: RowSegments, blocks: int, slices: int,
    DIM: tl.constexpr, CFG: tl.constexpr,
) -> None:  # fmt: skip
    """A wide matrix is cut into slices of DIM columns, which take the place of heads."""
    work = get_work_tile(blocks, slices)
    seg = load_segments(segments, work, CFG.rows_per_block)
    factors = matrix_at(values, work.batch, 0).base + seg.first
    matrix = matrix_at(dense, work.batch, work.head)
    acc = tl.zeros((CFG.rows_per_block, padded(DIM)), tl.float32)
    for start in range(0, max_length(seg), CFG.entries_per_step):
        for i in tl.static_range(CFG.entries_per_step):
            column, valid = load_entry(columns, seg, start + i)
            factor = tl.load(factors + start + i, valid, 0.0)
            acc += factor.to(tl.float32) * read(matrix, column, valid, DIM).to(tl.float32)
    store_output(out, work, seg, acc, DIM)
