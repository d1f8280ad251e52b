"""Walking along rows, a few abreast, and joining the pieces of those that were split."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..schedules import Runs
from .matrices import Matrices, Place, locate, matrix_at, padded, read, read_fields, write, write_fields
from .weights import NOTHING, finite, reciprocal, weigh

PIECES_AT_ONCE = tl.constexpr(32)


class Abreast(NamedTuple):
    """A program's runs. Each field is a column."""

    number: Any
    row: Any
    first: Any
    length: Any
    whole: Any
    piece: Any


class Target(NamedTuple):
    """Where results go: those of whole rows to `rows`, and those of pieces, in fp32, to `pieces`."""

    rows: Matrices
    pieces: Any  # None if no row is split


@triton.jit
def runs_at(runs: Runs, place: Place, COUNT: tl.constexpr) -> Abreast:
    number = place.block.to(runs.table.dtype.element_ty) * COUNT + tl.arange(0, COUNT)[:, None]
    real, piece = number < runs.total, number < runs.pieces
    row, first, length = read_triple(runs.table, number, real)
    return Abreast(number, row, first, length.to(tl.int32), real & ~piece, piece)


@triton.jit
def read_triple(table: tl.tensor, number: tl.tensor, real: tl.tensor) -> tl.tuple:
    at = table + 3 * number
    return tl.load(at, real, 0), tl.load(at + 1, real, 0), tl.load(at + 2, real, 0)


@triton.jit
def longest(run: Abreast) -> tl.tensor:
    return tl.max(tl.max(run.length, 1))


@triton.jit
def entry(columns: tl.tensor, run: Abreast, step: tl.tensor) -> tl.tuple:
    """The column of each run's `step`th entry, and whether it has one."""
    real = step < run.length
    return tl.load(columns + run.first + step, real, 0), real


@triton.jit
def deliver(target: Target, place: Place, run: Abreast, sums: tl.tensor, DIM: tl.constexpr) -> None:
    write(matrix_at(target.rows, place.batch, place.head), run.row, run.whole, sums, DIM)
    if target.pieces is not None:
        write(matrix_at(target.pieces, place.batch, place.head), run.number, run.piece, sums, DIM)


@triton.jit
def _split_row(runs: Runs, place: Place) -> tl.tuple:
    """Its number, as a column of one, and the range of its pieces."""
    row, first, count = read_triple(runs.splits, place.block, True)
    return row + tl.zeros((1, 1), tl.int32), first, first + count


@triton.jit
def add_pieces(target: Target, runs: Runs, splits: int, heads: int, DIM: tl.constexpr) -> None:
    place = locate(splits, heads)
    row, first, end = _split_row(runs, place)
    pieces = matrix_at(target.pieces, place.batch, place.head)
    sums = tl.zeros((PIECES_AT_ONCE, padded(DIM)), tl.float32)
    for start in range(first, end, PIECES_AT_ONCE):
        piece = start + tl.arange(0, PIECES_AT_ONCE)[:, None]
        sums += read(pieces, piece, piece < end, DIM)
    write(matrix_at(target.rows, place.batch, place.head), row, row >= 0, tl.sum(sums, 0, keep_dims=True), DIM)


@triton.jit
def merge_pieces(
    stats: Target, out: Target, runs: Runs, rate: float, splits: int, heads: int, DIM: tl.constexpr
) -> None:
    """From the pieces' peaks and totals, the row's peak and normaliser; and from their sums, if any, its mean."""
    place = locate(splits, heads)
    row, first, end = _split_row(runs, place)
    summaries = matrix_at(stats.pieces, place.batch, place.head)
    peaks = tl.full((PIECES_AT_ONCE, 1), NOTHING, tl.float32)
    for start in range(first, end, PIECES_AT_ONCE):
        piece = start + tl.arange(0, PIECES_AT_ONCE)[:, None]
        peaks = tl.where(piece < end, tl.maximum(peaks, read_fields(summaries, piece, piece < end, 1)[0]), peaks)
    peak = tl.max(peaks, 0, keep_dims=True)

    totals = tl.zeros((PIECES_AT_ONCE, 1), tl.float32)
    sums = tl.zeros((PIECES_AT_ONCE, padded(DIM)), tl.float32)
    for start in range(first, end, PIECES_AT_ONCE):
        piece = start + tl.arange(0, PIECES_AT_ONCE)[:, None]
        its_peak, its_total = read_fields(summaries, piece, piece < end, 2)
        share = tl.where(piece < end, weigh(its_peak, peak, rate), 0.0)
        totals += share * its_total
        if out is not None:
            sums += share * read(matrix_at(out.pieces, place.batch, place.head), piece, piece < end, DIM)
    normaliser = reciprocal(tl.sum(totals, 0, keep_dims=True))
    write_fields(matrix_at(stats.rows, place.batch, place.head), row, row >= 0, (finite(peak), normaliser))
    if out is not None:
        mean = tl.sum(sums, 0, keep_dims=True) * normaliser
        write(matrix_at(out.rows, place.batch, place.head), row, row >= 0, mean, DIM)
