"""The backward kernel. It is launched owning queries, for dQ, and owning keys, for dK and dV.

The two are mirror images. One pair of tensors makes the scores (Q and K) and the other their gradient (dO and V);
a block owns one of each pair and streams the other. Nothing is summed across blocks, so it is deterministic.
"""

import triton
import triton.language as tl

from ...kernels import tiles
from ...kernels.records import Problem, Schedule, Survey, Terms, View
from ...kernels.scores import biased, capped, dropped, factors_of, recomputed, through_cap, through_softmax
from ...kernels.sequence import Sequence, extent_of, locate, sequence_at
from ...kernels.terms import load_terms, terms_start
from ...kernels.visibility import Positions, hide, tile_at, walk_of


@triton.jit
def _rows(
    tensor: View, head: tl.tensor, start: tl.tensor, sequence: Sequence, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> tl.tuple:
    lanes = tl.arange(0, ROWS)
    batch, first, length = extent_of(sequence, KEYS)
    return tiles.row_pointers(tensor, batch, head, first + start, lanes), start + lanes < length


@triton.jit
def _load_pair(
    pair: tl.tuple,
    head: tl.tensor,
    start: tl.tensor,
    sequence: Sequence,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    cfg: tl.constexpr,
) -> tl.tuple:
    """Tiles of (K, V) or of (Q, dO)."""
    first, real = _rows(pair[0], head, start, sequence, ROWS, KEYS)
    second = _rows(pair[1], head, start, sequence, ROWS, KEYS)[0]
    return (
        tiles.load(first, real, pair[0].dim, cfg.widths, cfg.dim),
        tiles.load(second, real, pair[1].dim, cfg.v_widths, cfg.v_dim),
    )


@triton.jit
def attention_backward(
    owned: tl.tuple,
    streamed: tl.tuple,
    terms: Terms,
    gradient: View,
    dv: View,
    problem: Problem,
    schedule: Schedule,
    survey: Survey,
    cfg: tl.constexpr,
) -> None:
    """`gradient` is dQ or dK. Either it or `dv` may be left to another launch."""
    work = locate(tl.program_id(0), schedule, problem.layout, cfg)
    if work.tile < 0:
        return
    sequence = sequence_at(problem.layout, work.sequence)
    kv_head = work.head * schedule.fold // problem.group
    factors = factors_of(problem, sequence, kv_head)
    first = work.tile * cfg.own
    own = first + tl.arange(0, cfg.own)[:, None]
    own_qk, own_ov = _load_pair(
        owned, kv_head if cfg.by_keys else work.head, first, sequence, cfg.own, cfg.by_keys, cfg
    )
    sums = tiles.zeros(cfg.own, cfg.widths)
    v_sums = tiles.zeros(cfg.own, cfg.v_widths)
    for member in range(schedule.fold if cfg.by_keys else 1):
        head = work.head * schedule.fold + member
        walk = walk_of(work, head, sequence, problem, survey, cfg)
        terms_at = terms_start(terms, head, sequence, problem)
        if not cfg.by_keys:
            anchor, shift, delta = load_terms(terms, terms_at + own)
        for step in range(walk.steps):
            start, partial = tile_at(walk, step, survey, cfg)
            other = start + tl.arange(0, cfg.step)[None, :]
            qk, ov = _load_pair(
                streamed, head if cfg.by_keys else kv_head, start, sequence, cfg.step, not cfg.by_keys, cfg
            )
            if cfg.by_keys:
                anchor, shift, delta = load_terms(terms, terms_at + other)
            at = Positions(other if cfg.by_keys else own, own if cfg.by_keys else other, head)
            tanh = capped(tiles.dots(own_qk, qk, cfg), factors, problem, cfg)
            scores = biased(tanh, None, at, sequence, factors, problem)
            if partial:
                scores = hide(scores, at, sequence, problem, cfg)
            p = recomputed(scores - anchor, shift, factors, cfg)
            weights = dropped(p, (), at, sequence, problem, cfg)
            ds = through_softmax(p, weights, tiles.dots(own_ov, ov, cfg), delta, problem)
            if dv is not None:
                v_sums = tiles.accumulate(v_sums, weights.to(ov[0].dtype), ov, cfg)
            if gradient is not None:
                sums = tiles.accumulate(sums, through_cap(ds, tanh, problem).to(qk[0].dtype), qk, cfg)
    if gradient is not None:
        rows, real = _rows(gradient, work.head, first, sequence, cfg.own, cfg.by_keys)
        tiles.store(rows, real, tiles.scaled(sums, problem.scoring.scale), cfg.widths, cfg.dim)
    if dv is not None:
        rows, real = _rows(dv, work.head, first, sequence, cfg.own, True)
        tiles.store(rows, real, tiles.scaled(v_sums, factors.out), cfg.v_widths, cfg.v_dim)
