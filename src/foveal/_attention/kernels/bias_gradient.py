"""The gradient of a bias. Each block owns a tile of the bias and recomputes every tile of scores that it was
broadcast to, so the sum needs no temporary and no atomics."""

from dataclasses import replace

import triton
import triton.language as tl

from ..._runtime import Buffer, Divisible, Plan, cdiv
from ..problem import Incoming, Operands
from . import tiles
from .describe import view
from .records import Config, Problem, Terms, View
from .scores import biased, capped, dropped, factors_of, recomputed, through_softmax
from .sequence import Sequence, sequence_at
from .terms import load_terms, terms_start
from .visibility import Positions, hide, keys_of


@triton.jit
def _tile_gradient(
    inputs: tl.tuple, terms: Terms, at: Positions, sequence: Sequence, problem: Problem, cfg: tl.constexpr
) -> tl.tensor:
    q, k, v, dout = inputs
    query, key, head = at
    kv_head = head // problem.group
    real_q = (query >= 0) & (query < sequence.q_length)
    real_k = (key >= 0) & (key < sequence.k_length)
    queries = _load(q, sequence.q_batch, head, sequence.q_start + query, real_q, cfg.widths, cfg.dim)
    douts = _load(dout, sequence.q_batch, head, sequence.q_start + query, real_q, cfg.v_widths, cfg.v_dim)
    keys = _load(k, sequence.k_batch, kv_head, sequence.k_start + key, real_k, cfg.widths, cfg.dim)
    values = _load(v, sequence.k_batch, kv_head, sequence.k_start + key, real_k, cfg.v_widths, cfg.v_dim)
    rows = terms_start(terms, head, sequence, problem) + tl.where(real_q, query, 0)[:, None]
    anchor, shift, delta = load_terms(terms, rows)
    grid = Positions(query[:, None], key[None, :], head)
    factors = factors_of(problem, sequence, kv_head)
    scores = biased(
        capped(tiles.dots(queries, keys, cfg), factors, problem, cfg), None, grid, sequence, factors, problem
    )
    p = recomputed(hide(scores, grid, sequence, problem, cfg) - anchor, shift, factors, cfg)
    ds = through_softmax(
        p, dropped(p, (), grid, sequence, problem, cfg), tiles.dots(douts, values, cfg), delta, problem
    )
    return tl.where(real_q[:, None] & real_k[None, :], ds, 0.0)


@triton.jit
def _load(
    tensor: View,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    WIDTHS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    return tiles.load(tiles.row_pointers(tensor, batch, head, 0, rows), real, tensor.dim, WIDTHS, DIM)


@triton.jit
def _covered(index: tl.tensor, size: int, full: tl.tensor) -> tl.tuple:
    """The range of indices that one index of the bias stands for."""
    return index, tl.where(size == 1, full, index + 1)


@triton.jit
def bias_gradient(
    inputs: tl.tuple, terms: Terms, dbias: tl.tensor, shape: tl.tuple, problem: Problem, cfg: tl.constexpr
) -> None:
    batches, heads, rows, columns = shape
    row_tiles, column_tiles = tl.cdiv(rows, cfg.own), tl.cdiv(columns, cfg.step)
    plane, tile = tl.program_id(0) // (row_tiles * column_tiles), tl.program_id(0) % (row_tiles * column_tiles)
    first_number, numbers = _covered(plane // heads, batches, problem.layout.sequences)
    first_head, last_head = _covered(plane % heads, heads, problem.heads)
    first_m, last_m = _covered(tile // column_tiles, rows, tl.cdiv(problem.layout.queries, cfg.own))
    first_n, last_n = _covered(tile % column_tiles, columns, tl.cdiv(problem.layout.keys, cfg.step))
    total = tl.zeros([cfg.own, cfg.step], tl.float32)
    for number in range(first_number, numbers):
        sequence = sequence_at(problem.layout, tl.cast(number, tl.int32))
        for m in range(first_m, last_m):
            query = m * cfg.own - sequence.q_start
            last_query = tl.minimum(query + cfg.own, sequence.q_length) - 1
            start = keys_of(tl.maximum(query, 0), sequence, problem.rule).start
            stop = tl.where(last_query >= tl.maximum(query, 0), keys_of(last_query, sequence, problem.rule).stop, 0)
            low = tl.maximum(first_n, (sequence.k_start + start) // cfg.step)
            high = tl.where(stop > 0, tl.minimum(last_n, tl.cdiv(sequence.k_start + stop, cfg.step)), 0)
            for n in range(low, high):
                key = n * cfg.step - sequence.k_start
                for head in range(first_head, last_head):
                    at = Positions(query + tl.arange(0, cfg.own), key + tl.arange(0, cfg.step), head)
                    total += _tile_gradient(inputs, terms, at, sequence, problem, cfg)
    if rows == 1:
        total = tl.broadcast_to(tl.sum(total, 0)[None, :], total.shape)
    if columns == 1:
        total = tl.broadcast_to(tl.sum(total, 1)[:, None], total.shape)
    row = first_m * cfg.own + tl.arange(0, cfg.own)[:, None]
    column = first_n * cfg.step + tl.arange(0, cfg.step)[None, :]
    tl.store(dbias + (plane.to(tl.int64) * rows + row) * columns + column, total, (row < rows) & (column < columns))


def plan_bias_gradient(
    plan: Plan, operands: Operands, incoming: Incoming, terms: Terms, problem: Problem, cfg: Config
) -> Buffer:
    row_bytes = (sum(cfg.widths) + sum(cfg.v_widths)) * operands.q.dtype.itemsize
    size = 64 if row_bytes <= 512 and operands.q.dtype.itemsize == 2 else 32 if row_bytes <= 1024 else 16
    cfg = replace(cfg, own=size, step=size, by_keys=False)
    batches, heads, rows, columns = operands.bias.shape
    dbias = plan.empty(operands.bias.shape, operands.bias.dtype)
    inputs = tuple(map(view, (operands.q, operands.k, operands.v, incoming.dout)))
    grid = (batches * heads * cdiv(rows, size) * cdiv(columns, size),)
    shape = (batches, heads, rows, Divisible(columns))
    plan.launch(bias_gradient, grid, inputs, terms, dbias, shape, problem, cfg, num_stages=1, unpipelined=True)
    return dbias
