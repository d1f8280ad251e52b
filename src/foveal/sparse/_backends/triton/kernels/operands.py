"""What both strategies of attention are given."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .matrices import Matrices, Place, matrix_at, read, read_fields, row_sums, write_fields
from .weights import Scale


class Inputs(NamedTuple):
    q: Matrices
    k: Matrices
    v: Matrices
    scale: Scale
    heads: Any
    group: Any  # query heads for each key head


class Saved(NamedTuple):
    """What else the backward pass reads. The kernel of dQ leaves `terms` for the kernel of dK and dV."""

    out: Matrices
    stats: Matrices  # each row's peak and normaliser
    dout: Matrices
    terms: Matrices  # those, and the mean of its probabilities' gradient


@triton.jit
def keys_and_values(inputs: Inputs, place: Place) -> tl.tuple:
    head = place.head // inputs.group
    return matrix_at(inputs.k, place.batch, head), matrix_at(inputs.v, place.batch, head)


@triton.jit
def row_terms(
    saved: Saved, place: Place, rows: tl.tensor, real: tl.tensor, DIM: tl.constexpr, LEAST: tl.constexpr = 1
) -> tl.tuple:
    """These rows of dout, and their terms, which are also stored."""
    dout = read(matrix_at(saved.dout, place.batch, place.head), rows, real, DIM, LEAST)
    out = read(matrix_at(saved.out, place.batch, place.head), rows, real, DIM, LEAST)
    peak, normaliser = read_fields(matrix_at(saved.stats, place.batch, place.head), rows, real, 2)
    terms = (peak, normaliser, row_sums(dout.to(tl.float32) * out.to(tl.float32)))
    write_fields(matrix_at(saved.terms, place.batch, place.head), rows, real, terms)
    return dout, terms
