"""The online softmax.

P is exp2((score - row_max) * scale_log2). With `fused_exp` the exponent is one FMA, score * scale_log2 - shift, where
the shift is row_max * scale_log2, rounded. That rounding error is common to the row and so cancels, but with a very
large row_max it would overflow exp2. Such rows round scale_log2 to a power of two instead, which makes the shift
exact. It changes the temperature only among scores whose ulp already exceeds it.

fp8 and fp16 have few exponents. Beside one dominant key the others' P would round to zero, though a long row has enough
of them to matter. So with `block_scaled`, each block's own maximum takes the place of row_max, and O is rescaled up as
well as down. But exp2 is approximate, and its errors add up over thousands of rescalings. So in fp16, which has a few
exponents to spare, the shift does not follow a fall of less than `shift_slack`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .records import Params, RowOutputs
from .scores import LOG2E, Scales

LARGE_MAX = tl.constexpr(2.0**24)
MOST_GAIN = tl.constexpr(24.0)  # A block is scaled up by at most this power of two, so that O stays finite.
LN2 = tl.constexpr(0.6931471805599453)


class SoftmaxState(NamedTuple):
    """The running statistics of a tile's rows. Each field is (M,)."""

    row_max: tl.tensor
    shift: tl.tensor  # what has been subtracted: from the exponents with `fused_exp`, and otherwise from the scores
    row_sum: tl.tensor


@triton.jit
def init_softmax(zeros: tl.tensor) -> SoftmaxState:
    """Return the state before the first block, with the shape and layout of the (M,) `zeros`."""
    return SoftmaxState(zeros + float("-inf"), zeros + float("-inf"), zeros)


@triton.jit
def exact_scale_log2(row_max: tl.tensor, scale_log2: tl.tensor) -> tl.tensor:
    """Return each row's scale, (M,): rounded up to a power of two where `row_max` is very large."""
    power_of_two = ((tl.cast(scale_log2, tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(row_max) < LARGE_MAX / scale_log2, scale_log2, power_of_two)


@triton.jit
def _settled(shift: tl.tensor, last: tl.tensor, slack: tl.tensor) -> tl.tensor:
    """Keep the last shift in the rows where the new one is lower by less than `slack`."""
    return tl.where((shift < last) & (shift > last - slack), last, shift)


@triton.jit
def online_softmax(scores: tl.tensor, softmax: SoftmaxState, scales: Scales, cfg: tl.constexpr) -> tl.tuple:
    """Take in (M, N) scores. Return the unnormalised P, the (M,) factor that rescales O, and the new state."""
    block_max, scale_log2 = tl.max(scores, 1), scales.softmax_scale * LOG2E
    row_max = tl.maximum(softmax.row_max, block_max)
    peak = tl.maximum(block_max, row_max - MOST_GAIN / scale_log2) if cfg.block_scaled else row_max
    if cfg.fused_exp:
        row_scale_log2 = exact_scale_log2(row_max, scale_log2)
        shift = peak * row_scale_log2 - cfg.max_offset
        shift = _settled(shift, softmax.shift, cfg.shift_slack) if cfg.shift_slack > 0 else shift
        safe_shift = tl.where(row_max == float("-inf"), 0.0, shift)
        rescale = tl.exp2(softmax.shift - safe_shift)
        p = tl.exp2(tl.fma(scores, row_scale_log2[:, None], (safe_shift * -1.0)[:, None]))
    else:
        # For batch invariance, a block that a row masks must leave its sums exactly as they are.
        shift = tl.where(block_max == float("-inf"), softmax.shift, peak) if cfg.block_scaled else peak
        shift = _settled(shift, softmax.shift, cfg.shift_slack / scale_log2) if cfg.shift_slack > 0 else shift
        safe_shift = tl.where(row_max == float("-inf"), 0.0, shift)
        rescale = tl.exp2((softmax.shift - safe_shift) * scale_log2)
        p = tl.exp2((scores - safe_shift[:, None]) * scale_log2 + cfg.max_offset)
    return p, rescale, SoftmaxState(row_max, shift, softmax.row_sum * rescale + tl.sum(p, 1))


@triton.jit
def largest_exponent(softmax: SoftmaxState, scales: Scales, cfg: tl.constexpr) -> tl.tensor:
    """Return log2 of the unnormalised P at row_max. That is `max_offset`, but for the shift's rounding or a gain."""
    scale_log2 = scales.softmax_scale * LOG2E
    if cfg.fused_exp:
        return tl.fma(softmax.row_max, exact_scale_log2(softmax.row_max, scale_log2), softmax.shift * -1.0)
    elif cfg.block_scaled:
        return (softmax.row_max - softmax.shift) * scale_log2 + cfg.max_offset
    else:
        return cfg.max_offset


@triton.jit
def finalize(softmax: SoftmaxState, head: tl.tensor, scales: Scales, params: Params, cfg: tl.constexpr) -> tl.tuple:
    """Return the (M,) factor that turns the accumulator into the output, and the rows' RowOutputs.

    The sink logit joins the sum here. A row that saw no key gets a factor of zero. Where the compiler could choose
    among FMAs they are written out, since batch invariance needs the same rounding in every kernel.
    """
    empty = softmax.row_sum == 0
    log_sum = tl.log2(softmax.row_sum) - largest_exponent(softmax, scales, cfg)
    lse = tl.where(empty, float("-inf"), tl.fma(softmax.row_max, scales.softmax_scale, log_sum * LN2))
    row_scale = scales.out / softmax.row_sum
    if params.score.sink_logits is not None:
        logits = params.score.sink_logits
        sink = tl.load(logits.base + head * logits.stride).to(tl.float32)
        sink_gap = tl.fma(softmax.row_max, -scales.softmax_scale, sink)
        sink_log_odds = sink_gap * LOG2E - log_sum  # against all the keys
        lesser = tl.log2(1 + tl.exp2(-tl.abs(sink_log_odds)))
        lse = tl.where(empty, sink, tl.maximum(lse, sink) + lesser * LN2)
        log_sum += tl.maximum(sink_log_odds, 0.0) + lesser
        row_scale /= 1 + tl.exp2(sink_log_odds)
    row_max, log_sum = tl.where(empty, 0.0, softmax.row_max), tl.where(empty, float("inf"), log_sum)
    row_values = RowOutputs(lse, row_max, log_sum, softmax.row_max * scales.softmax_scale)
    return tl.where(empty, 0.0, row_scale), row_values
