"""Reading and writing chosen rows of dense matrices."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Matrices(NamedTuple):
    """A matrix with contiguous rows for each batch and head, and the strides that reach them."""

    base: Any
    batch: Any
    row: Any
    head: Any


class Matrix(NamedTuple):
    base: Any
    row: Any


class WorkTile(NamedTuple):
    """The matrix, and the block of its rows, that a program works on."""

    batch: Any
    head: Any
    block: Any


@triton.jit
def get_work_tile(blocks: int, heads: int) -> WorkTile:
    """Programs that run together share a matrix, which therefore stays in the cache."""
    matrix = tl.program_id(0) // blocks
    return WorkTile(matrix // heads, matrix % heads, tl.program_id(0) % blocks)


@triton.jit
def matrix_at(matrices: Matrices, batch: tl.tensor, head: tl.tensor) -> Matrix:
    offset = tl.cast(batch, tl.int64) * matrices.batch + tl.cast(head, tl.int64) * matrices.head
    return Matrix(matrices.base + offset, matrices.row)


@triton.jit
def row_pointers(matrix: Matrix, rows: tl.tensor) -> tl.tensor:
    return matrix.base + rows.to(tl.int64) * matrix.row


@triton.constexpr_function
def padded(dim: int, min_width: int = 1) -> int:
    return max(1 << (dim - 1).bit_length(), min_width)


@triton.jit
def _pointers(matrix: Matrix, rows: tl.tensor, valid: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    lanes = tl.arange(0, WIDTH)[None, :]
    if WIDTH > DIM:
        valid &= lanes < DIM
    return row_pointers(matrix, rows) + lanes, valid


@triton.jit
def read(
    matrix: Matrix, rows: tl.tensor, valid: tl.tensor, DIM: tl.constexpr, MIN_WIDTH: tl.constexpr = 1
) -> tl.tensor:
    """Load (n, padded DIM) values for `rows` of shape (n, 1). Invalid rows and the padding read as zeros."""
    pointers, inside = _pointers(matrix, rows, valid, DIM, padded(DIM, MIN_WIDTH))
    return tl.load(pointers, inside, 0.0)


@triton.jit
def write(matrix: Matrix, rows: tl.tensor, valid: tl.tensor, values: tl.tensor, DIM: tl.constexpr) -> None:
    pointers, inside = _pointers(matrix, rows, valid, DIM, values.shape[1])
    tl.store(pointers, values, inside)


@triton.jit
def write_fields(matrix: Matrix, rows: tl.tensor, valid: tl.tensor, fields: tl.tuple) -> None:
    """Store a few numbers side by side in each row. `rows` and every field have shape (n, 1)."""
    for i in tl.static_range(len(fields)):
        tl.store(row_pointers(matrix, rows) + i, fields[i], valid)


@triton.jit
def read_fields(matrix: Matrix, rows: tl.tensor, valid: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    fields: tl.tuple = ()
    for i in tl.static_range(COUNT):
        fields += (tl.load(row_pointers(matrix, rows) + i, valid, 0.0),)
    return fields


@triton.jit
def sum_rows(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)
