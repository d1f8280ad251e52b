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


class Place(NamedTuple):
    """What a program works on."""

    batch: Any
    head: Any
    block: Any


@triton.jit
def locate(blocks: int, heads: int) -> Place:
    """Programs that run together share a matrix, which therefore stays in the cache."""
    matrix = tl.program_id(0) // blocks
    return Place(matrix // heads, matrix % heads, tl.program_id(0) % blocks)


@triton.jit
def matrix_at(matrices: Matrices, batch: tl.tensor, head: tl.tensor) -> Matrix:
    offset = tl.cast(batch, tl.int64) * matrices.batch + tl.cast(head, tl.int64) * matrices.head
    return Matrix(matrices.base + offset, matrices.row)


@triton.jit
def starts(matrix: Matrix, rows: tl.tensor) -> tl.tensor:
    return matrix.base + rows.to(tl.int64) * matrix.row


@triton.constexpr_function
def padded(dim: int, least: int = 1) -> int:
    return max(1 << (dim - 1).bit_length(), least)


@triton.jit
def _cells(matrix: Matrix, rows: tl.tensor, real: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    lanes = tl.arange(0, WIDTH)[None, :]
    if WIDTH > DIM:
        real &= lanes < DIM
    return starts(matrix, rows) + lanes, real


@triton.jit
def read(matrix: Matrix, rows: tl.tensor, real: tl.tensor, DIM: tl.constexpr, LEAST: tl.constexpr = 1) -> tl.tensor:
    """`rows` is a column. Rows that are not `real`, and the padding up to a power of two, read as zeros."""
    cells, inside = _cells(matrix, rows, real, DIM, padded(DIM, LEAST))
    return tl.load(cells, inside, 0.0)


@triton.jit
def write(matrix: Matrix, rows: tl.tensor, real: tl.tensor, values: tl.tensor, DIM: tl.constexpr) -> None:
    cells, inside = _cells(matrix, rows, real, DIM, values.shape[1])
    tl.store(cells, values, inside)


@triton.jit
def write_fields(matrix: Matrix, rows: tl.tensor, real: tl.tensor, fields: tl.tuple) -> None:
    """A few numbers for each row."""
    for i in tl.static_range(len(fields)):
        tl.store(starts(matrix, rows) + i, fields[i], real)


@triton.jit
def read_fields(matrix: Matrix, rows: tl.tensor, real: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    fields: tl.tuple = ()
    for i in tl.static_range(COUNT):
        fields += (tl.load(starts(matrix, rows) + i, real, 0.0),)
    return fields


@triton.jit
def row_sums(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)
