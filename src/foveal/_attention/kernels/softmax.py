"""The online softmax.

A probability is exp2((score - peak) * rate). With `fused_exp` that is one multiply-add, score * rate - shift, where
shift is peak * rate, rounded. The rounding error is common to the row and so cancels, but for a huge peak it would
overflow. There the rate is rounded to a power of two instead, which makes the shift exact, and changes the
temperature only among scores whose last places are already further apart than it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .records import Problem, RowOutputs
from .scores import LOG2E, Factors
from .sequence import Sequence

HUGE = tl.constexpr(2.0**24)
LN2 = tl.constexpr(0.6931471805599453)


class Running(NamedTuple):
    """For each row."""

    peak: tl.tensor
    shift: tl.tensor
    total: tl.tensor


@triton.jit
def nothing_seen(zeros: tl.tensor) -> Running:
    return Running(zeros + float("-inf"), zeros + float("-inf"), zeros)


@triton.jit
def exact_rate(peak: tl.tensor, rate: tl.tensor) -> tl.tensor:
    power_of_two = ((tl.cast(rate, tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(peak) < HUGE / rate, rate, power_of_two)


@triton.jit
def absorb(scores: tl.tensor, running: Running, factors: Factors, cfg: tl.constexpr) -> tl.tuple:
    """A tile's unnormalised probabilities, the factor for what was summed before, and the new state."""
    peak = tl.maximum(running.peak, tl.max(scores, 1))
    rate = factors.unit * LOG2E
    if cfg.fused_exp:
        row_rate = exact_rate(peak, rate)
        shift = peak * row_rate - cfg.lift
        base = tl.where(peak == float("-inf"), 0.0, shift)
        rescale = tl.exp2(running.shift - base)
        p = tl.exp2(tl.fma(scores, row_rate[:, None], (base * -1.0)[:, None]))
    else:
        shift = running.shift
        base = tl.where(peak == float("-inf"), 0.0, peak)
        rescale = tl.exp2((running.peak - base) * rate)
        p = tl.exp2((scores - base[:, None]) * rate + cfg.lift)
    return p, rescale, Running(peak, shift, running.total * rescale + tl.sum(p, 1))


@triton.jit
def conclude(running: Running, head: tl.tensor, factors: Factors, problem: Problem, cfg: tl.constexpr) -> tl.tuple:
    """The factor that turns each row's sum of values into the output, and what is kept of the row."""
    empty = running.total == 0
    if cfg.fused_exp:
        excess = tl.fma(running.peak, exact_rate(running.peak, factors.unit * LOG2E), running.shift * -1.0)
        log_sum = tl.log2(running.total) - excess
    else:
        log_sum = tl.log2(running.total) - cfg.lift
    lse = tl.where(empty, float("-inf"), running.peak * factors.unit + log_sum * LN2)
    normaliser = factors.out / running.total
    if problem.scoring.sink_logits is not None:
        logits = problem.scoring.sink_logits
        sink = tl.load(logits.base + head * logits.stride).to(tl.float32)
        lead = (sink - running.peak * factors.unit) * LOG2E - log_sum  # of the sink over all the keys
        lesser = tl.log2(1 + tl.exp2(-tl.abs(lead)))
        lse = tl.where(empty, sink, tl.maximum(lse, sink) + lesser * LN2)
        log_sum += tl.maximum(lead, 0.0) + lesser
        normaliser /= 1 + tl.exp2(lead)
    kept = RowOutputs(lse, tl.where(empty, 0.0, running.peak), tl.where(empty, float("inf"), log_sum))
    return tl.where(empty, 0.0, normaliser), kept


@triton.jit
def store_rows(
    outputs: RowOutputs, rows: RowOutputs, query: tl.tensor, head: tl.tensor, sequence: Sequence, problem: Problem
) -> None:
    at, real = row_index(query, head, sequence, problem), query < sequence.q_length
    tl.store(outputs.lse + at, rows.lse, real)
    if outputs.peak is not None:
        tl.store(outputs.peak + at, rows.peak, real)
        tl.store(outputs.log_sum + at, rows.log_sum, real)


@triton.jit
def normalised(values: tl.tensor, normaliser: tl.tensor) -> tl.tensor:
    """Zero for a row that saw nothing, whatever the values that it passed over."""
    return tl.where(normaliser == 0, 0.0, values * normaliser)


@triton.jit
def row_index(query: tl.tensor, head: tl.tensor, sequence: Sequence, problem: Problem) -> tl.tensor:
    """In a contiguous (B, H, Lq)."""
    return (sequence.q_batch.to(tl.int64) * problem.heads + head) * problem.layout.queries + sequence.q_start + query
