"""Sparse times dense. A few lanes own each row of the result, and add up the dense rows that its entries name."""

import triton
import triton.language as tl

from ..schedules import Runs
from .matrices import Matrices, locate, matrix_at, padded, read
from .runs import Target, deliver, entry, longest, runs_at


@triton.jit
def spmm(
    out: Target, values: Matrices, dense: Matrices, columns: tl.tensor, runs: Runs, blocks: int, slices: int,
    DIM: tl.constexpr, WALK: tl.constexpr,
) -> None:  # fmt: skip
    """A wide matrix is cut into slices of DIM columns, which take the place of heads."""
    place = locate(blocks, slices)
    run = runs_at(runs, place, WALK.abreast)
    factors = matrix_at(values, place.batch, 0).base + run.first
    terms = matrix_at(dense, place.batch, place.head)
    sums = tl.zeros((WALK.abreast, padded(DIM)), tl.float32)
    for start in range(0, longest(run), WALK.stride):
        for i in tl.static_range(WALK.stride):
            column, real = entry(columns, run, start + i)
            factor = tl.load(factors + start + i, real, 0.0)
            sums += factor.to(tl.float32) * read(terms, column, real, DIM).to(tl.float32)
    deliver(out, place, run, sums, DIM)
