"""The pass before the backward kernels: three terms for each query.

A probability is exp2((score - anchor) * rate - shift), and delta is out . dout - dlse. With the row's peak for its
anchor, that is exact however large the scores are. A kernel that wants to save the subtraction gives a flag: the anchor
is then zero for all but huge peaks, and the flag is raised if there are any.

With dropout, the two words of the query's key follow, so that they can be fetched with its terms.
Each sequence is padded to whole tiles with terms that make every probability zero, so that they can be read unmasked.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._runtime import Buffer, Divisible, Int64, Plan
from ..._runtime.pdl import pdl_wait_and_launch, supports_pdl
from ..problem import Incoming, Operands
from . import tiles
from .describe import schedule_of, view
from .records import Config, Problem, RowOutputs, Schedule, Terms, View
from .scores import LOG2E, row_words
from .sequence import Sequence, first_slot, locate, sequence_at

PADDING = tl.constexpr(128)
SLICE = tl.constexpr(32)
LARGEST_SHIFT = tl.constexpr(1024.0)  # its last place is an eighth of that of fp16


class RowVector(NamedTuple):
    """A tensor of shape (B, H, Lq)."""

    base: tl.tensor
    batch: int
    head: int
    row: int


@triton.jit
def first_term(sequence: Sequence, problem: Problem) -> tl.tensor:
    """On the terms' last axis."""
    return first_slot(problem.layout.cu_seqlens_q, sequence.number, problem.layout.queries, PADDING, 1) * PADDING


@triton.jit
def terms_start(terms: Terms, head: tl.tensor, sequence: Sequence, problem: Problem) -> tl.tensor:
    return (sequence.q_batch.to(tl.int64) * problem.heads + head) * terms.rows + first_term(sequence, problem)


@triton.jit
def load_terms(terms: Terms, at: tl.tensor) -> tl.tuple:
    pointers = terms.base + at
    return tl.load(pointers), tl.load(pointers + terms.plane), tl.load(pointers + terms.plane + terms.plane)


@triton.jit
def sums_at(
    terms: Terms, query: tl.tensor, head: tl.tensor, sequence: Sequence, problem: Problem, cfg: tl.constexpr
) -> tl.tensor:
    width: tl.constexpr = cfg.widths[0] + (cfg.widths[1] if len(cfg.widths) > 1 else 0)
    return terms.dq_sums + (terms_start(terms, head, sequence, problem) + query) * width


@triton.jit
def _read(vector: RowVector, query: tl.tensor, head: tl.tensor, sequence: Sequence, other: tl.constexpr) -> tl.tensor:
    pointers = vector.base + sequence.q_batch * vector.batch + head * vector.head
    return tl.load(pointers + (sequence.q_start + query) * vector.row, query < sequence.q_length, other).to(tl.float32)


@triton.jit
def _rows(tensor: View, query: tl.tensor, head: tl.tensor, sequence: Sequence) -> tl.tensor:
    return tiles.row_pointers(tensor, sequence.q_batch, head, sequence.q_start, query)


@triton.jit
def _out_dot_dout(
    out: View, dout: View, query: tl.tensor, head: tl.tensor, sequence: Sequence, cfg: tl.constexpr
) -> tl.tensor:
    real = query < sequence.q_length
    values = tiles.load(_rows(out, query, head, sequence), real, out.dim, cfg.v_widths, cfg.v_dim)
    gradients = tiles.load(_rows(dout, query, head, sequence), real, dout.dim, cfg.v_widths, cfg.v_dim)
    total = tl.zeros([SLICE], tl.float32)
    for i in tl.static_range(len(values)):
        total += tl.sum(values[i].to(tl.float32) * gradients[i].to(tl.float32), 1)
    return total


@triton.jit
def prepare_terms(
    out: View,
    dout: View,
    dlse: RowVector,
    saved: RowOutputs,
    terms: Terms,
    anchored: tl.tensor,
    sink_shares: tl.tensor,
    problem: Problem,
    schedule: Schedule,
    cfg: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Also zeroes the sums of dQ, and leaves each block's share of its sink logit's gradient."""
    if PDL:
        pdl_wait_and_launch()
    SLICES: tl.constexpr = PADDING // SLICE
    index, part = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES
    work = locate(index, schedule, problem.layout, cfg)
    share = 0.0
    if work.tile >= 0:
        sequence = sequence_at(problem.layout, work.sequence)
        query = work.tile * PADDING + part * SLICE + tl.arange(0, SLICE)
        delta = _out_dot_dout(out, dout, query, work.head, sequence, cfg)
        if dlse is not None:
            delta -= _read(dlse, query, work.head, sequence, 0.0)
        lse = _read(saved.lse, query, work.head, sequence, float("-inf"))
        empty = tl.abs(lse) == float("inf")
        if saved.peak is not None:
            peak = _read(saved.peak, query, work.head, sequence, 0.0)
            log_sum = _read(saved.log_sum, query, work.head, sequence, float("inf"))
        else:
            peak = tl.where(empty, 0.0, lse / problem.scoring.unit)
            log_sum = tl.where(empty, float("inf"), 0.0)
        anchor = peak
        if anchored is not None:
            huge = tl.abs(peak) * (problem.scoring.unit * LOG2E) > LARGEST_SHIFT
            anchor = tl.where(huge, peak, 0.0)
            tl.store(anchored + query * 0, 1, huge)
        pointers = terms.base + terms_start(terms, work.head, sequence, problem) + query
        tl.store(pointers, anchor)
        tl.store(pointers + terms.plane, log_sum + (peak - anchor) * (problem.scoring.unit * LOG2E))
        tl.store(pointers + terms.plane + terms.plane, tl.where(log_sum == float("inf"), 0.0, delta))
        if problem.dropout is not None:
            words = row_words(query, work.head, sequence, problem)
            for i in tl.static_range(2):
                tl.store(pointers + (3 + i) * tl.cast(terms.plane, tl.int64), words[i].to(tl.float32, bitcast=True))
        if terms.dq_sums is not None:
            rows = sums_at(terms, query, work.head, sequence, problem, cfg)[:, None]
            for i in tl.static_range(len(cfg.widths)):
                tl.store(rows + i * cfg.widths[0] + tl.arange(0, cfg.widths[i])[None, :], 0.0)
        if sink_shares is not None:
            logits = problem.scoring.sink_logits
            sink = tl.load(logits.base + work.head * logits.stride).to(tl.float32)
            share = -tl.sum(tl.where(empty, 0.0, tl.exp2((sink - lse) * LOG2E) * delta))
    if sink_shares is not None:
        # With one section, the head is the schedule's fastest axis.
        tl.store(
            sink_shares + (index // schedule.heads * SLICES + part) * schedule.heads + index % schedule.heads, share
        )


def plan_terms(
    plan: Plan,
    operands: Operands,
    incoming: Incoming,
    problem: Problem,
    cfg: Config,
    sums_dq: bool = False,
    anchored: Buffer | None = None,
) -> tuple[Terms, Buffer | None]:
    """The terms, and the shares of the sink logits' gradient, `(shares, H)`."""
    batch, heads, _ = operands.lse_shape
    cfg = replace(cfg, own=PADDING.value, step=0, by_keys=False)
    schedule = schedule_of(operands, cfg)._replace(lead=0)
    rows = schedule.tiles * PADDING.value
    planes = plan.empty((3 if problem.dropout is None else 5, batch, heads, rows), torch.float32)
    dq_sums = plan.empty((batch, heads, rows, sum(cfg.widths)), torch.float32) if sums_dq else None
    terms = Terms(planes, Divisible(batch * heads * rows), Divisible(rows), dq_sums)
    blocks = schedule.total * PADDING.value // SLICE.value
    shares = None if operands.sink_logits is None else plan.empty((blocks // heads, heads), torch.float32)
    stats = (None, None) if incoming.stats is None else (incoming.stats[0], incoming.stats[1])
    saved = RowOutputs(*map(_row_vector, (incoming.lse, *stats)))
    tensors = (view(incoming.out), view(incoming.dout), _row_vector(incoming.dlse), saved, terms)
    overlap = supports_pdl(plan.device)
    plan.launch(
        prepare_terms, (blocks,), *tensors, anchored, shares, problem, schedule, cfg, overlap, launch_pdl=overlap
    )
    return terms, shares


def _row_vector(buffer: Buffer | None) -> RowVector | None:
    return None if buffer is None else RowVector(buffer.unaligned(), *map(Int64, buffer.strides))
