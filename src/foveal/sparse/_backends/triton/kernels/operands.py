"""The arguments that the gather and the tiled attention kernels share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .matrices import Matrices, WorkTile, matrix_at, read, read_fields, sum_rows, write_fields
from .softmax_math import Scale


class Inputs(NamedTuple):
    q: Matrices
    k: Matrices
    v: Matrices
    scale: Scale
    heads: Any
    group: Any  # query heads for each key head


class Saved(NamedTuple):
    """The further inputs of the backward pass. The dQ kernel writes `bwd_stats`, and the dK/dV kernel reads it."""

    out: Matrices
    stats: Matrices  # each row's row_max and inv_sum
    dout: Matrices
    bwd_stats: Matrices  # those two, and delta = rowsum(dO * O)


@triton.jit
def keys_and_values(inputs: Inputs, work: WorkTile) -> tl.tuple:
    head = work.head // inputs.group
    return matrix_at(inputs.k, work.batch, head), matrix_at(inputs.v, work.batch, head)


@triton.jit
def bwd_preprocess(
    saved: Saved, work: WorkTile, rows: tl.tensor, valid: tl.tensor, DIM: tl.constexpr, MIN_WIDTH: tl.constexpr = 1
) -> tl.tuple:
    """Return these rows of dO, and their (row_max, inv_sum, delta), which are also stored for the dK/dV kernel."""
    dout = read(matrix_at(saved.dout, work.batch, work.head), rows, valid, DIM, MIN_WIDTH)
    out = read(matrix_at(saved.out, work.batch, work.head), rows, valid, DIM, MIN_WIDTH)
    row_max, inv_sum = read_fields(matrix_at(saved.stats, work.batch, work.head), rows, valid, 2)
    bwd_stats = (row_max, inv_sum, sum_rows(dout.to(tl.float32) * out.to(tl.float32)))
    write_fields(matrix_at(saved.bwd_stats, work.batch, work.head), rows, valid, bwd_stats)
    return dout, bwd_stats
