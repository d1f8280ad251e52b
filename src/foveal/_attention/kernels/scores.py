"""From dot products to scores, and back from the probabilities' gradient to the scores'."""

from typing import NamedTuple

import triton
import triton.language as tl

from .records import Problem, Table
from .sequence import Sequence, at_most
from .visibility import Positions, read_grid

LOG2E = tl.constexpr(1.4426950408889634)


class Factors(NamedTuple):
    """The multipliers of one sequence and key head."""

    gain: tl.tensor
    unit: tl.tensor
    out: tl.tensor


@triton.jit
def _times(value: tl.tensor, factors: Table, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    if factors is not None:
        value *= tl.load(factors.base + sequence.number * factors.stride + head * factors.column_stride)
    return value


@triton.jit
def factors_of(problem: Problem, sequence: Sequence, kv_head: tl.tensor) -> Factors:
    one = 1.0
    descale = _times(
        _times(one, problem.scoring.q_descale, sequence, kv_head), problem.scoring.k_descale, sequence, kv_head
    )
    out = _times(one if problem.dropout is None else problem.dropout.gain, problem.scoring.v_descale, sequence, kv_head)
    if problem.scoring.gain is not None:
        return Factors(problem.scoring.gain * descale, problem.scoring.unit, out)
    elif problem.scoring.q_descale is None and problem.scoring.k_descale is None:
        return Factors(one, problem.scoring.unit, out)
    else:
        # A unit of zero would turn a hidden score into NaN.
        return Factors(one, tl.maximum(problem.scoring.unit * descale, 1e-30), out)


@triton.jit
def _tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        square = x * x
        series = (62 / 2835) + square * ((-1382 / 155925) + square * (21844 / 6081075))
        series = (-1 / 3) + square * ((2 / 15) + square * ((-17 / 315) + square * series))
        return tl.where(square < 0.2, x + x * square * series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))


@triton.jit
def capped(dots: tl.tensor, factors: Factors, problem: Problem, cfg: tl.constexpr) -> tl.tensor:
    if problem.scoring.softcap is not None:
        dots = _tanh(dots * factors.gain, cfg.fast_tanh)
    return dots


@triton.jit
def biased(
    x: tl.tensor, staged_bias: tl.tensor, at: Positions, sequence: Sequence, factors: Factors, problem: Problem
) -> tl.tensor:
    """Scores, in the problem's unit, from what `capped` gave. The bias is read here unless it is given."""
    gain = factors.gain if problem.scoring.softcap is None else problem.scoring.softcap
    if staged_bias is not None:
        x = tl.fma(x, gain, staged_bias.to(tl.float32))
    elif problem.scoring.bias is not None:
        x = tl.fma(x, gain, read_grid(problem.scoring.bias, at, sequence, problem.layout).to(tl.float32))
    elif problem.scoring.alibi_slopes is not None or (
        problem.scoring.gain is not None and problem.scoring.softcap is None
    ):
        x *= gain
    if problem.scoring.alibi_slopes is not None:
        slopes = problem.scoring.alibi_slopes
        slope = tl.load(slopes.base + sequence.number * slopes.stride + at.head * slopes.column_stride).to(tl.float32)
        distance = tl.abs((at.query + sequence.diagonal).to(tl.float32) - at.key.to(tl.float32))
        x = tl.fma(distance, -slope, x)
    return x


@triton.jit
def _words(keys: tl.tensor, position: tl.tensor, count: int, problem: Problem) -> tl.tuple:
    index = at_most(position, count - 1)
    return tl.load(keys + index), tl.load(keys + problem.dropout.second_word + index)


@triton.jit
def row_words(query: tl.tensor, head: tl.tensor, sequence: Sequence, problem: Problem) -> tl.tuple:
    queries = problem.layout.queries
    keys = problem.dropout.row_keys + (sequence.q_batch.to(tl.int64) * problem.heads + head) * queries
    return _words(keys, sequence.q_start + query, queries, problem)


@triton.jit
def _zero_below(p: tl.tensor, draw: tl.tensor, threshold: int, cfg: tl.constexpr) -> tl.tensor:
    if cfg.interpreted:
        return tl.where(draw >= threshold, p, 0.0)
    else:  # LLVM would pack the comparisons into words, and take them apart again
        ASM: tl.constexpr = "{ .reg .pred kept; setp.ge.s32 kept, $2, $3; selp.f32 $0, $1, 0f00000000, kept; }"
        return tl.inline_asm_elementwise(ASM, "=f,f,r,r", [p, draw, threshold], tl.float32, True, 1)


@triton.jit
def dropped(
    p: tl.tensor, staged_rows: tl.tuple, at: Positions, sequence: Sequence, problem: Problem, cfg: tl.constexpr
) -> tl.tensor:
    """What dropout leaves: see dropout.py. The rows' words are read here unless they are given."""
    if problem.dropout is not None:
        rows = staged_rows if len(staged_rows) > 0 else row_words(at.query, at.head, sequence, problem)
        columns = _words(problem.dropout.column_keys, sequence.k_start + at.key, problem.layout.keys, problem)
        p = _zero_below(p, rows[0] * columns[0] + rows[1] * columns[1], problem.dropout.threshold, cfg)
    return p


@triton.jit
def recomputed(centred: tl.tensor, shift: tl.tensor, factors: Factors, cfg: tl.constexpr) -> tl.tensor:
    """The probabilities again, from the scores less their row's anchor: see terms.py."""
    exponent = centred * (factors.unit * LOG2E) - shift
    if not cfg.fused_exp:
        # These scores can differ from the forward pass's in the last place, and that place can be large.
        exponent = tl.where(exponent > 0, 0.0, exponent)
    return tl.exp2(exponent)


@triton.jit
def through_softmax(p: tl.tensor, weights: tl.tensor, dp: tl.tensor, delta: tl.tensor, problem: Problem) -> tl.tensor:
    """The scores' gradient. `weights` are the probabilities that dropout let meet V."""
    if problem.dropout is None:
        return p * (dp - delta)
    else:
        return tl.fma(weights, dp * problem.dropout.gain, p * (delta * -1.0))


@triton.jit
def through_cap(ds: tl.tensor, tanh: tl.tensor, problem: Problem) -> tl.tensor:
    if problem.scoring.softcap is not None:
        ds *= 1 - tanh * tanh
    return ds
