"""The forward kernel. With few queries it packs a group of heads into one tile, and splits the keys over blocks."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...._runtime.pdl import pdl_wait_and_launch
from ...kernels import tiles
from ...kernels.records import Layout, Problem, RowOutputs, Schedule, Survey, View
from ...kernels.scores import biased, capped, dropped, factors_of
from ...kernels.sequence import Sequence, locate, owned_rows, sequence_at
from ...kernels.softmax import absorb, conclude, normalised, nothing_seen, row_index, store_rows
from ...kernels.visibility import Positions, hide, tile_at, walk_of


class Partials(NamedTuple):
    """The state that each split leaves of each row: (B, H, Lq, splits), and one more axis for the sums."""

    sums: tl.tensor
    peak: tl.tensor
    total: tl.tensor
    splits: int
    least_steps: int  # a short sequence leaves its last splits empty


@triton.jit
def _key_rows(
    k: View, v: View, head: tl.tensor, start: tl.tensor, sequence: Sequence, layout: Layout, cfg: tl.constexpr
) -> tl.tuple:
    lanes = tl.arange(0, cfg.step)
    real = start + lanes < sequence.k_length
    batch, first = sequence.k_batch, sequence.k_start + start
    if layout.page_table is not None:
        table = layout.page_table
        position = (first + lanes).to(tl.uint32)
        entries = table.base + sequence.number * table.stride + (position // cfg.page_size) * table.column_stride
        batch = tl.minimum(tl.maximum(tl.load(entries, real, 0), 0), layout.k_batches - 1)
        first, lanes = first * 0, position % cfg.page_size
    return tiles.row_pointers(k, batch, head, first, lanes), tiles.row_pointers(v, batch, head, first, lanes), real


@triton.jit
def store_output(
    out: View,
    sums: tl.tuple,
    normaliser: tl.tensor,
    query: tl.tensor,
    head: tl.tensor,
    sequence: Sequence,
    cfg: tl.constexpr,
) -> None:
    rows = tiles.row_pointers(out, sequence.q_batch, head, sequence.q_start, query)
    tile: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        tile += (normalised(sums[i], normaliser[:, None]),)
    tiles.store(rows, query < sequence.q_length, tile, cfg.v_widths, cfg.v_dim)


@triton.jit
def attention_forward(
    q: View,
    k: View,
    v: View,
    out: View,
    outputs: RowOutputs,
    partials: Partials,
    problem: Problem,
    schedule: Schedule,
    survey: Survey,
    cfg: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_wait_and_launch()
    work = locate(tl.program_id(0), schedule, problem.layout, cfg)
    if work.tile < 0:
        return
    sequence = sequence_at(problem.layout, work.sequence)
    query, head = owned_rows(work, schedule, tl.arange(0, cfg.own), cfg)
    kv_head = work.head * cfg.pack // problem.group
    factors = factors_of(problem, sequence, kv_head)
    rows = tiles.row_pointers(q, sequence.q_batch, head, sequence.q_start, query)
    queries = tiles.load(rows, query < sequence.q_length, q.dim, cfg.widths, cfg.dim)

    walk = walk_of(work, work.head * cfg.pack, sequence, problem, survey, cfg)
    first_step, last_step = 0, walk.steps
    if partials is not None:
        share = tl.maximum(tl.cdiv(walk.steps, partials.splits), partials.least_steps)
        first_step = tl.program_id(1) * share
        last_step = tl.minimum(first_step + share, walk.steps)
    running = nothing_seen(tl.zeros([cfg.own], tl.float32))
    sums = tiles.zeros(cfg.own, cfg.v_widths)
    for step in range(first_step, last_step):
        start, partial = tile_at(walk, step, survey, cfg)
        k_rows, v_rows, real = _key_rows(k, v, kv_head, start, sequence, problem.layout, cfg)
        key = start + tl.arange(0, cfg.step)
        at = Positions(query[:, None], key[None, :], work.head if cfg.pack == 1 else head[:, None])
        dots = tiles.dots(queries, tiles.load(k_rows, real, k.dim, cfg.widths, cfg.dim), cfg)
        scores = biased(capped(dots, factors, problem, cfg), None, at, sequence, factors, problem)
        if partial:
            scores = hide(scores, at, sequence, problem, cfg)
        p, rescale, running = absorb(scores, running, factors, cfg)
        p = dropped(p, (), at, sequence, problem, cfg)
        values = tiles.load(v_rows, real, v.dim, cfg.v_widths, cfg.v_dim)
        sums = tiles.accumulate(tiles.scaled(sums, rescale[:, None]), p.to(queries[0].dtype), values, cfg)

    if partials is None:
        normaliser, kept_rows = conclude(running, head, factors, problem, cfg)
        store_rows(outputs, kept_rows, query, head, sequence, problem)
        store_output(out, sums, normaliser, query, head, sequence, cfg)
    else:
        index = row_index(query, head, sequence, problem) * partials.splits + tl.program_id(1)
        tiles.store(partials.sums + index * cfg.v_dim, query < sequence.q_length, sums, cfg.v_widths, cfg.v_dim)
        tl.store(partials.peak + index, running.peak, query < sequence.q_length)
        tl.store(partials.total + index, running.total, query < sequence.q_length)
