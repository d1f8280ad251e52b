"""Attention on the tensor cores. A program owns a block of rows, and visits only the keys that some of them see."""

import triton
import triton.language as tl

from ..schedules import Tiles
from .matrices import Matrices, Matrix, locate, matrix_at, padded, starts, write, write_fields
from .operands import Inputs, Saved, keys_and_values, row_terms
from .tiles import NARROWEST, block_at, columns_of, own, visit
from .weights import NOTHING, finite, reciprocal, through_softmax, weigh


@triton.jit
def _kept(masks: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    words = masks + tile * (TILE.width // 32 * TILE.height) + tl.arange(0, TILE.height)
    column = tl.arange(0, TILE.width)[None, :]
    word = tl.load(words)[:, None]
    if TILE.width > 32:
        word = tl.where(column < 32, word, tl.load(words + TILE.height)[:, None])
    return word >> column % 32 & 1 != 0


@triton.jit
def _terms(terms: Matrix, queries: tl.tensor) -> tl.tuple:
    """Each as a row. A query's are fetched in one load."""
    fields = tl.load(starts(terms, queries[:, None]) + tl.arange(0, 4)[None, :])
    even, odd = tl.split(tl.reshape(fields, queries.shape[0], 2, 2))
    peak, mean = tl.split(even)
    return peak[None, :], tl.split(odd)[0][None, :], mean[None, :]


@triton.jit
def _signed(x: tl.tensor, inputs: Inputs) -> tl.tensor:
    return (x * inputs.scale.sign).to(x.dtype)


@triton.jit
def _dots(owned: tl.tensor, visited: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.dot(owned, tl.trans(visited), input_precision=TILE.precision)


@triton.jit
def _accumulate(sums: tl.tensor, weights: tl.tensor, visited: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.dot(weights.to(visited.dtype), visited, sums, TILE.precision)


@triton.jit
def forward(
    out: Matrices, stats: Matrices, inputs: Inputs, tiles: Tiles, masks: tl.tensor, blocks: int,
    DIM: tl.constexpr, V_DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    place = locate(blocks, inputs.heads)
    rows, first, end = block_at(tiles, place, TILE)
    keys, values = keys_and_values(inputs, place)
    columns = columns_of(tiles, first, TILE)
    q = _signed(own(matrix_at(inputs.q, place.batch, place.head), rows, DIM), inputs)
    peak = tl.full((TILE.height,), NOTHING, tl.float32)
    total = tl.zeros((TILE.height,), tl.float32)
    sums = tl.zeros((TILE.height, padded(V_DIM, NARROWEST)), tl.float32)
    for tile in range(first, end):
        k, v, kept = visit(keys, columns, DIM), visit(values, columns, V_DIM), _kept(masks, tile, TILE)
        columns = columns_of(tiles, tile + 1, TILE)
        scores = tl.where(kept, _dots(q, k, TILE), NOTHING)
        old_peak, peak = peak, tl.maximum(peak, tl.max(scores, 1))
        shrink, weights = weigh(old_peak, peak, inputs.scale.rate), weigh(scores, peak[:, None], inputs.scale.rate)
        total = total * shrink + tl.sum(weights, 1)
        sums = _accumulate(sums * shrink[:, None], weights, v, TILE)

    normaliser = reciprocal(total)[:, None]
    means = tl.where(normaliser == 0.0, 0.0, sums * normaliser)
    write(matrix_at(out, place.batch, place.head), rows, rows >= 0, means, V_DIM)
    write_fields(matrix_at(stats, place.batch, place.head), rows, rows >= 0, (finite(peak)[:, None], normaliser))


@triton.jit
def query_gradient(
    dq: Matrices, inputs: Inputs, saved: Saved, tiles: Tiles, masks: tl.tensor, blocks: int,
    DIM: tl.constexpr, V_DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    place = locate(blocks, inputs.heads)
    rows, first, end = block_at(tiles, place, TILE)
    keys, values = keys_and_values(inputs, place)
    columns = columns_of(tiles, first, TILE)
    q = _signed(own(matrix_at(inputs.q, place.batch, place.head), rows, DIM), inputs)
    dout, terms = row_terms(saved, place, rows, rows >= 0, V_DIM, NARROWEST)
    sums = tl.zeros((TILE.height, padded(DIM, NARROWEST)), tl.float32)
    for tile in range(first, end):
        k, v, kept = visit(keys, columns, DIM), visit(values, columns, V_DIM), _kept(masks, tile, TILE)
        columns = columns_of(tiles, tile + 1, TILE)
        ds = through_softmax(_dots(q, k, TILE), _dots(dout, v, TILE), terms, kept, inputs.scale.rate)[1]
        sums = _accumulate(sums, ds, k, TILE)
    write(matrix_at(dq, place.batch, place.head), rows, rows >= 0, sums * inputs.scale.value, DIM)


@triton.jit
def key_gradients(
    dk: Matrices, dv: Matrices, inputs: Inputs, saved: Saved, tiles: Tiles, masks: tl.tensor, blocks: int,
    DIM: tl.constexpr, V_DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The tiles are those of the transposed pattern."""
    place = locate(blocks, inputs.heads // inputs.group)
    rows, first, end = block_at(tiles, place, TILE)
    k = _signed(own(matrix_at(inputs.k, place.batch, place.head), rows, DIM), inputs)
    v = own(matrix_at(inputs.v, place.batch, place.head), rows, V_DIM)
    k_sums = tl.zeros((TILE.height, padded(DIM, NARROWEST)), tl.float32)
    v_sums = tl.zeros((TILE.height, padded(V_DIM, NARROWEST)), tl.float32)
    for head in range(place.head * inputs.group, (place.head + 1) * inputs.group):
        queries, douts = matrix_at(inputs.q, place.batch, head), matrix_at(saved.dout, place.batch, head)
        columns = columns_of(tiles, first, TILE)
        for tile in range(first, end):
            q, dout = visit(queries, columns, DIM), visit(douts, columns, V_DIM)
            kept = _kept(masks, tile, TILE)
            terms = _terms(matrix_at(saved.terms, place.batch, head), columns)
            columns = columns_of(tiles, tile + 1, TILE)
            p, ds = through_softmax(_dots(k, q, TILE), _dots(v, dout, TILE), terms, kept, inputs.scale.rate)
            k_sums = _accumulate(k_sums, ds, q, TILE)
            v_sums = _accumulate(v_sums, p, dout, TILE)
    write(matrix_at(dk, place.batch, place.head), rows, rows >= 0, k_sums * inputs.scale.value, DIM)
    write(matrix_at(dv, place.batch, place.head), rows, rows >= 0, v_sums, V_DIM)
