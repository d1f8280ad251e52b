"""Softmax over each row's entries. A run is short, so only the first of the passes over it reaches memory.

Where rows are split, each kernel is launched twice: first with no output, to summarise the pieces, and again once
the summaries are joined.
"""

import triton
import triton.language as tl

from ..schedules import Runs
from .matrices import Matrices, Place, locate, matrix_at, read_fields, row_sums, write_fields
from .runs import Abreast, Target, longest, runs_at
from .weights import NOTHING, reciprocal, weigh

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def _stretch(values: Matrices, place: Place, run: Abreast, start: tl.tensor, WALK: tl.constexpr) -> tl.tuple:
    steps = start + tl.arange(0, WALK.stride)[None, :]
    return matrix_at(values, place.batch, 0).base + run.first + steps, steps < run.length


@triton.jit
def _read(
    values: Matrices, place: Place, run: Abreast, start: tl.tensor, other: float, WALK: tl.constexpr
) -> tl.tensor:
    cells, real = _stretch(values, place, run, start, WALK)
    return tl.load(cells, real, other).to(tl.float32)


@triton.jit
def _write(out: Matrices, place: Place, run: Abreast, start: tl.tensor, values: tl.tensor, WALK: tl.constexpr) -> None:
    cells, real = _stretch(out, place, run, start, WALK)
    tl.store(cells, values, real)


@triton.jit
def softmax(out: Matrices, x: Matrices, stats: Target, runs: Runs, blocks: int, WALK: tl.constexpr) -> None:
    place = locate(blocks, 1)
    run = runs_at(runs, place, WALK.abreast)
    end = longest(run)
    peaks = tl.full((WALK.abreast, WALK.stride), NOTHING, tl.float32)
    for start in range(0, end, WALK.stride):
        peaks = tl.maximum(peaks, _read(x, place, run, start, NOTHING, WALK))
    peak = tl.max(peaks, 1, keep_dims=True)
    totals = tl.zeros((WALK.abreast, WALK.stride), tl.float32)
    for start in range(0, end, WALK.stride):
        totals += weigh(_read(x, place, run, start, NOTHING, WALK), peak, LOG2E)
    total = row_sums(totals)

    if out is None:
        write_fields(matrix_at(stats.pieces, place.batch, 0), run.number, run.piece, (peak, total))
    else:
        normaliser = reciprocal(total)
        if stats is not None:
            row_peak, row_normaliser = read_fields(matrix_at(stats.rows, place.batch, 0), run.row, run.piece, 2)
            peak, normaliser = tl.where(run.piece, row_peak, peak), tl.where(run.piece, row_normaliser, normaliser)
        for start in range(0, end, WALK.stride):
            weights = weigh(_read(x, place, run, start, NOTHING, WALK), peak, LOG2E)
            _write(out, place, run, start, weights * normaliser, WALK)


@triton.jit
def softmax_backward(
    out: Matrices, y: Matrices, grad: Matrices, means: Target, runs: Runs, blocks: int, WALK: tl.constexpr
) -> None:
    """out = y * (grad - mean), where the mean of grad is weighted by y."""
    place = locate(blocks, 1)
    run = runs_at(runs, place, WALK.abreast)
    end = longest(run)
    products = tl.zeros((WALK.abreast, WALK.stride), tl.float32)
    for start in range(0, end, WALK.stride):
        products += _read(y, place, run, start, 0.0, WALK) * _read(grad, place, run, start, 0.0, WALK)
    mean = row_sums(products)

    if out is None:
        write_fields(matrix_at(means.pieces, place.batch, 0), run.number, run.piece, (mean,))
    else:
        if means is not None:
            row_mean = read_fields(matrix_at(means.rows, place.batch, 0), run.row, run.piece, 1)[0]
            mean = tl.where(run.piece, row_mean, mean)
        for start in range(0, end, WALK.stride):
            excess = _read(grad, place, run, start, 0.0, WALK) - mean
            _write(out, place, run, start, _read(y, place, run, start, 0.0, WALK) * excess, WALK)
