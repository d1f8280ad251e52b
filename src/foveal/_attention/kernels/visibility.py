"""Which keys each query sees: first tile by tile, to skip work, then entry by entry in the tiles at the edges."""

from typing import NamedTuple

import triton
import triton.language as tl

from .records import Grid, Layout, Problem, Rule, Survey
from .sequence import Sequence, Work, at_most, owned_first_slot

NEVER = tl.constexpr(2**31 - 1)


class Span(NamedTuple):
    """The streamed positions that an owned one meets."""

    start: tl.tensor
    stop: tl.tensor
    edge: tl.tensor  # the window's left bound, kept apart because sink tokens escape it


class Listing(NamedTuple):
    """A survey's list of tiles. Where wrong offsets make sequences overlap it may hold anything, so it is clamped."""

    at: tl.tensor
    last_tile: tl.tensor


class Walk(NamedTuple):
    """The streamed tiles that an owned tile meets: `lead` tiles from the start, then a run from `first`."""

    steps: tl.tensor
    lead: tl.tensor
    first: tl.tensor
    clear_start: tl.tensor  # between these positions the rule hides nothing
    clear_stop: tl.tensor
    listing: tl.tuple  # empty without a survey


class Positions(NamedTuple):
    """Of a tile of scores, in its sequence."""

    query: tl.tensor
    key: tl.tensor
    head: tl.tensor


@triton.jit
def keys_of(query: tl.tensor, sequence: Sequence, rule: Rule) -> Span:
    home = query + sequence.diagonal
    start = query * 0
    stop = start + sequence.k_length
    if rule.right is not None:
        stop = tl.minimum(stop, tl.maximum(home + rule.right + 1, 0))
    if rule.chunk is not None:
        start = tl.maximum(home, 0) // rule.chunk * rule.chunk
        stop = tl.where(home < 0, 0, tl.minimum(stop, start + rule.chunk))
    return Span(start, stop, start if rule.left is None else tl.maximum(start, home - rule.left))


@triton.jit
def queries_of(key: tl.tensor, sequence: Sequence, rule: Rule) -> Span:
    home = key - sequence.diagonal
    start = key * 0
    stop = tl.where(key < sequence.k_length, sequence.q_length, 0)
    if rule.right is not None:
        start = tl.maximum(start, home - rule.right)
    if rule.chunk is not None:
        chunk_start = home - key % rule.chunk
        start = tl.maximum(start, chunk_start)
        stop = tl.minimum(stop, chunk_start + rule.chunk)
    return Span(start, stop, stop if rule.left is None else tl.minimum(stop, home + rule.left + 1))


@triton.jit
def walk_by_rule(first_row: tl.tensor, ROWS: tl.constexpr, sequence: Sequence, rule: Rule, cfg: tl.constexpr) -> Walk:
    lead = first_row * 0
    if cfg.by_keys:
        low = queries_of(first_row, sequence, rule)
        high = queries_of(tl.minimum(first_row + ROWS, sequence.k_length) - 1, sequence, rule)
        start, stop = low.start, high.edge
        if rule.sink_tokens is not None:
            stop = tl.where(first_row < rule.sink_tokens, high.stop, stop)
        clear_start, clear_stop = high.start, tl.where(first_row + ROWS <= sequence.k_length, low.edge, 0)
    else:
        low = keys_of(first_row // cfg.pack, sequence, rule)
        high = keys_of(tl.minimum((first_row + ROWS - 1) // cfg.pack, sequence.q_length - 1), sequence, rule)
        start, stop = low.edge, high.stop
        clear_start, clear_stop = high.edge, low.stop
    stop = tl.maximum(stop, 0)
    first = tl.minimum(start, stop) // cfg.step
    if not cfg.by_keys and rule.sink_tokens is not None:
        lead = tl.where(low.start < rule.sink_tokens, tl.minimum(tl.cdiv(rule.sink_tokens, cfg.step), first), 0)
    return Walk(lead + tl.cdiv(stop, cfg.step) - first, lead, first, clear_start, clear_stop, ())


@triton.jit
def list_of(survey: Survey, work: Work, head: tl.tensor, layout: Layout, cfg: tl.constexpr) -> tl.tensor:
    slot = owned_first_slot(layout, work.sequence, cfg) + work.tile
    return work.sequence * survey.sequence_stride + head * survey.head_stride + slot * survey.tile_stride


@triton.jit
def walk_of(
    work: Work, head: tl.tensor, sequence: Sequence, problem: Problem, survey: Survey, cfg: tl.constexpr
) -> Walk:
    walk = walk_by_rule(work.tile * cfg.own, cfg.own, sequence, problem.rule, cfg)
    if survey is None:
        return walk
    else:
        streamed = sequence.q_length if cfg.by_keys else sequence.k_length
        listing = Listing(list_of(survey, work, head, problem.layout, cfg), tl.maximum(streamed - 1, 0) // cfg.step)
        steps = at_most(tl.load(survey.lists + listing.at), walk.steps).to(tl.int32)
        return Walk(steps, walk.lead, walk.first, walk.clear_start, walk.clear_stop, listing)


@triton.jit
def narrowed(
    walk: Walk, first_row: tl.tensor, ROWS: tl.constexpr, sequence: Sequence, rule: Rule, cfg: tl.constexpr
) -> Walk:
    """A walk by rule, for some of its queries alone: it may hide less from them, and end sooner."""
    own = walk_by_rule(first_row, ROWS, sequence, rule, cfg)
    steps = walk.lead + (own.first + own.steps - own.lead) - walk.first
    steps = tl.where(first_row < sequence.q_length, steps, 0)
    return Walk(tl.minimum(steps, walk.steps), walk.lead, walk.first, own.clear_start, own.clear_stop, walk.listing)


@triton.jit
def tile_at(walk: Walk, step: tl.tensor, survey: Survey, cfg: tl.constexpr) -> tl.tuple:
    """Where a step's streamed tile starts, and whether any of it is hidden."""
    if survey is None:
        start = tl.where(step < walk.lead, step, walk.first + step - walk.lead) * cfg.step
        return start, (start < walk.clear_start) | (start + cfg.step > walk.clear_stop)
    else:
        entry = tl.load(survey.lists + walk.listing.at + 1 + step)
        return at_most(entry >> 1, walk.listing.last_tile).to(tl.int32) * cfg.step, (entry & 1) != 0


@triton.jit
def read_grid(grid: Grid, at: Positions, sequence: Sequence, layout: Layout) -> tl.tensor:
    """Bounded by the tensor and not the sequence, whose length would make every load narrow."""
    column = sequence.k_start + at.key
    pointers = grid.base + sequence.q_batch * grid.batch + at.head * grid.head
    if grid.rows_differ:
        pointers += tl.minimum(sequence.q_start + at.query, layout.queries - 1) * grid.row
    return tl.load(pointers + column * grid.column, column < grid.columns, 0)


@triton.jit
def hide(scores: tl.tensor, at: Positions, sequence: Sequence, problem: Problem, cfg: tl.constexpr) -> tl.tensor:
    if cfg.by_keys:
        span = queries_of(at.key, sequence, problem.rule)
        stop = span.edge
        if problem.rule.sink_tokens is not None:
            stop = tl.where(at.key < problem.rule.sink_tokens, span.stop, stop)
        visible = tl.where(stop > 0, span.start, NEVER) <= at.query
        # Queries beyond the sequence have terms that hide every key, but for a NaN in the bias.
        if problem.rule.left is not None or problem.rule.chunk is not None or problem.scoring.bias is not None:
            visible &= at.query < stop
    else:
        span = keys_of(at.query, sequence, problem.rule)
        visible = at.key < span.stop
        if problem.rule.sink_tokens is not None:
            visible &= (span.edge <= at.key) | ((span.start <= at.key) & (at.key < problem.rule.sink_tokens))
        elif problem.rule.left is not None or problem.rule.chunk is not None:
            visible &= span.edge <= at.key
    if problem.mask is not None:
        visible &= read_grid(problem.mask, at, sequence, problem.layout)
    return tl.where(visible, scores, float("-inf"))
