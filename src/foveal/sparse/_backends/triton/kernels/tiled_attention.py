"""Attention on the tensor cores. A program owns a block of rows, and visits only the keys that some of them see."""

import triton
import triton.language as tl

from ..schedules import Tiles
from .matrices import Matrices, Matrix, get_work_tile, matrix_at, padded, row_pointers, write, write_fields
from .operands import Inputs, Saved, bwd_preprocess, keys_and_values
from .softmax_math import NEG_INF, exp_scores, reciprocal, recompute_p_ds, safe_max
from .tiles import MIN_DOT_DIM, gather_rows, load_block, load_columns, load_rows


@triton.jit
def _load_mask(masks: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    words = masks + tile * (TILE.width // 32 * TILE.height) + tl.arange(0, TILE.height)
    column = tl.arange(0, TILE.width)[None, :]
    word = tl.load(words)[:, None]
    if TILE.width > 32:
        word = tl.where(column < 32, word, tl.load(words + TILE.height)[:, None])
    return word >> column % 32 & 1 != 0


@triton.jit
def _load_bwd_stats(bwd_stats: Matrix, queries: tl.tensor) -> tl.tuple:
    """Return row_max, inv_sum and delta, each of shape (1, queries). One vector load fetches a query's three."""
    fields = tl.load(row_pointers(bwd_stats, queries[:, None]) + tl.arange(0, 4)[None, :])
    even, odd = tl.split(tl.reshape(fields, queries.shape[0], 2, 2))
    row_max, delta = tl.split(even)
    return row_max[None, :], tl.split(odd)[0][None, :], delta[None, :]


@triton.jit
def _signed(x: tl.tensor, inputs: Inputs) -> tl.tensor:
    return (x * inputs.scale.sign).to(x.dtype)


@triton.jit
def _dots(a: tl.tensor, b: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.dot(a, tl.trans(b), input_precision=TILE.precision)


@triton.jit
def _accumulate(acc: tl.tensor, p: tl.tensor, b: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.dot(p.to(b.dtype), b, acc, TILE.precision)


@triton.jit
def forward(
    out: Matrices, stats: Matrices, inputs: Inputs, tiles: Tiles, masks: tl.tensor, blocks: int,
    DIM: tl.constexpr, V_DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    work = get_work_tile(blocks, inputs.heads)
    rows, first, end = load_block(tiles, work, TILE)
    keys, values = keys_and_values(inputs, work)
    columns = load_columns(tiles, first, TILE)
    q = _signed(load_rows(matrix_at(inputs.q, work.batch, work.head), rows, DIM), inputs)
    row_max = tl.full((TILE.height,), NEG_INF, tl.float32)
    row_sum = tl.zeros((TILE.height,), tl.float32)
    acc = tl.zeros((TILE.height, padded(V_DIM, MIN_DOT_DIM)), tl.float32)
    for tile in range(first, end):
        k, v, visible = (
            gather_rows(keys, columns, DIM),
            gather_rows(values, columns, V_DIM),
            _load_mask(masks, tile, TILE),
        )
        columns = load_columns(tiles, tile + 1, TILE)
        scores = tl.where(visible, _dots(q, k, TILE), NEG_INF)
        old_max, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1))
        rescale, p = (
            exp_scores(old_max, row_max, inputs.scale.scale_log2),
            exp_scores(scores, row_max[:, None], inputs.scale.scale_log2),
        )
        row_sum = row_sum * rescale + tl.sum(p, 1)
        acc = _accumulate(acc * rescale[:, None], p, v, TILE)

    inv_sum = reciprocal(row_sum)[:, None]
    result = tl.where(inv_sum == 0.0, 0.0, acc * inv_sum)
    write(matrix_at(out, work.batch, work.head), rows, rows >= 0, result, V_DIM)
    write_fields(matrix_at(stats, work.batch, work.head), rows, rows >= 0, (safe_max(row_max)[:, None], inv_sum))


@triton.jit
def query_gradient(
    dq: Matrices, inputs: Inputs, saved: Saved, tiles: Tiles, masks: tl.tensor, blocks: int,
    DIM: tl.constexpr, V_DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    work = get_work_tile(blocks, inputs.heads)
    rows, first, end = load_block(tiles, work, TILE)
    keys, values = keys_and_values(inputs, work)
    columns = load_columns(tiles, first, TILE)
    q = _signed(load_rows(matrix_at(inputs.q, work.batch, work.head), rows, DIM), inputs)
    dout, bwd_stats = bwd_preprocess(saved, work, rows, rows >= 0, V_DIM, MIN_DOT_DIM)
    acc = tl.zeros((TILE.height, padded(DIM, MIN_DOT_DIM)), tl.float32)
    for tile in range(first, end):
        k, v, visible = (
            gather_rows(keys, columns, DIM),
            gather_rows(values, columns, V_DIM),
            _load_mask(masks, tile, TILE),
        )
        columns = load_columns(tiles, tile + 1, TILE)
        ds = recompute_p_ds(_dots(q, k, TILE), _dots(dout, v, TILE), bwd_stats, visible, inputs.scale.scale_log2)[1]
        acc = _accumulate(acc, ds, k, TILE)
    write(matrix_at(dq, work.batch, work.head), rows, rows >= 0, acc * inputs.scale.value, DIM)


@triton.jit
def key_gradients(
    dk: Matrices, dv: Matrices, inputs: Inputs, saved: Saved, tiles: Tiles, masks: tl.tensor, blocks: int,
    DIM: tl.constexpr, V_DIM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """The tiles are those of the transposed pattern."""
    work = get_work_tile(blocks, inputs.heads // inputs.group)
    rows, first, end = load_block(tiles, work, TILE)
    k = _signed(load_rows(matrix_at(inputs.k, work.batch, work.head), rows, DIM), inputs)
    v = load_rows(matrix_at(inputs.v, work.batch, work.head), rows, V_DIM)
    acc_dk = tl.zeros((TILE.height, padded(DIM, MIN_DOT_DIM)), tl.float32)
    acc_dv = tl.zeros((TILE.height, padded(V_DIM, MIN_DOT_DIM)), tl.float32)
    for head in range(work.head * inputs.group, (work.head + 1) * inputs.group):
        queries, douts = matrix_at(inputs.q, work.batch, head), matrix_at(saved.dout, work.batch, head)
        columns = load_columns(tiles, first, TILE)
        for tile in range(first, end):
            q, dout = gather_rows(queries, columns, DIM), gather_rows(douts, columns, V_DIM)
            visible = _load_mask(masks, tile, TILE)
            bwd_stats = _load_bwd_stats(matrix_at(saved.bwd_stats, work.batch, head), columns)
            columns = load_columns(tiles, tile + 1, TILE)
            p, ds = recompute_p_ds(_dots(k, q, TILE), _dots(v, dout, TILE), bwd_stats, visible, inputs.scale.scale_log2)
            acc_dk = _accumulate(acc_dk, ds, q, TILE)
            acc_dv = _accumulate(acc_dv, p, dout, TILE)
    write(matrix_at(dk, work.batch, work.head), rows, rows >= 0, acc_dk * inputs.scale.value, DIM)
    write(matrix_at(dv, work.batch, work.head), rows, rows >= 0, acc_dv, V_DIM)
