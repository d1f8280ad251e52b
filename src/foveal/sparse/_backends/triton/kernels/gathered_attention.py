"""Attention entry by entry. A few lanes own each row, and fetch the keys and values that its entries name."""

import triton
import triton.language as tl

from ..schedules import Runs
from .matrices import Matrix, locate, matrix_at, padded, read, read_fields, row_sums, write, write_fields
from .operands import Inputs, Saved, keys_and_values, row_terms
from .runs import Target, deliver, entry, longest, runs_at
from .weights import NOTHING, finite, reciprocal, through_softmax, weigh


@triton.jit
def _fetch(matrix: Matrix, rows: tl.tensor, real: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return read(matrix, rows, real, DIM).to(tl.float32)


@triton.jit
def forward(
    out: Target, stats: Target, inputs: Inputs, columns: tl.tensor, runs: Runs, blocks: int,
    DIM: tl.constexpr, V_DIM: tl.constexpr, WALK: tl.constexpr,
) -> None:  # fmt: skip
    place = locate(blocks, inputs.heads)
    run = runs_at(runs, place, WALK.abreast)
    keys, values = keys_and_values(inputs, place)
    q = _fetch(matrix_at(inputs.q, place.batch, place.head), run.row, run.length > 0, DIM) * inputs.scale.sign
    peak = tl.full((WALK.abreast, 1), NOTHING, tl.float32)
    total = tl.zeros((WALK.abreast, 1), tl.float32)
    sums = tl.zeros((WALK.abreast, padded(V_DIM)), tl.float32)
    for start in range(0, longest(run), WALK.stride):
        old_peak = peak
        scores: tl.tuple = ()
        fetched: tl.tuple = ()
        for i in tl.static_range(WALK.stride):
            column, real = entry(columns, run, start + i)
            scores += (tl.where(real, row_sums(q * _fetch(keys, column, real, DIM)), NOTHING),)
            fetched += (read(values, column, real, V_DIM),)
            peak = tl.maximum(peak, scores[i])
        shrink = weigh(old_peak, peak, inputs.scale.rate)
        total *= shrink
        sums *= shrink
        for i in tl.static_range(WALK.stride):
            weight = weigh(scores[i], peak, inputs.scale.rate)
            total += weight
            sums += weight * fetched[i].to(tl.float32)

    normaliser = reciprocal(total)
    write(matrix_at(out.rows, place.batch, place.head), run.row, run.whole, sums * normaliser, V_DIM)
    write_fields(matrix_at(stats.rows, place.batch, place.head), run.row, run.whole, (finite(peak), normaliser))
    if out.pieces is not None:
        write(matrix_at(out.pieces, place.batch, place.head), run.number, run.piece, sums, V_DIM)
        write_fields(matrix_at(stats.pieces, place.batch, place.head), run.number, run.piece, (peak, total))


@triton.jit
def query_gradient(
    dq: Target, inputs: Inputs, saved: Saved, columns: tl.tensor, runs: Runs, blocks: int,
    DIM: tl.constexpr, V_DIM: tl.constexpr, WALK: tl.constexpr,
) -> None:  # fmt: skip
    place = locate(blocks, inputs.heads)
    run = runs_at(runs, place, WALK.abreast)
    keys, values = keys_and_values(inputs, place)
    q = _fetch(matrix_at(inputs.q, place.batch, place.head), run.row, run.length > 0, DIM) * inputs.scale.sign
    dout, terms = row_terms(saved, place, run.row, run.length > 0, V_DIM)
    dout = dout.to(tl.float32)
    sums = tl.zeros((WALK.abreast, padded(DIM)), tl.float32)
    for start in range(0, longest(run), WALK.stride):
        for i in tl.static_range(WALK.stride):
            column, real = entry(columns, run, start + i)
            k, v = _fetch(keys, column, real, DIM), _fetch(values, column, real, V_DIM)
            sums += through_softmax(row_sums(q * k), row_sums(dout * v), terms, real, inputs.scale.rate)[1] * k
    deliver(dq, place, run, sums * inputs.scale.value, DIM)


@triton.jit
def key_gradients(
    dk: Target, dv: Target, inputs: Inputs, saved: Saved, rows: tl.tensor, runs: Runs, blocks: int,
    DIM: tl.constexpr, V_DIM: tl.constexpr, WALK: tl.constexpr,
) -> None:  # fmt: skip
    """The runs are those of the transposed pattern."""
    place = locate(blocks, inputs.heads // inputs.group)
    run = runs_at(runs, place, WALK.abreast)
    k = _fetch(matrix_at(inputs.k, place.batch, place.head), run.row, run.length > 0, DIM) * inputs.scale.sign
    v = _fetch(matrix_at(inputs.v, place.batch, place.head), run.row, run.length > 0, V_DIM)
    k_sums = tl.zeros((WALK.abreast, padded(DIM)), tl.float32)
    v_sums = tl.zeros((WALK.abreast, padded(V_DIM)), tl.float32)
    end = longest(run)
    for head in range(place.head * inputs.group, (place.head + 1) * inputs.group):
        queries, douts = matrix_at(inputs.q, place.batch, head), matrix_at(saved.dout, place.batch, head)
        for start in range(0, end, WALK.stride):
            for i in tl.static_range(WALK.stride):
                row, real = entry(rows, run, start + i)
                q, dout = _fetch(queries, row, real, DIM), _fetch(douts, row, real, V_DIM)
                terms = read_fields(matrix_at(saved.terms, place.batch, head), row, real, 3)
                p, ds = through_softmax(row_sums(q * k), row_sums(dout * v), terms, real, inputs.scale.rate)
                k_sums += ds * q
                v_sums += p * dout
    deliver(dk, place, run, k_sums * inputs.scale.value, DIM)
    deliver(dv, place, run, v_sums, V_DIM)
