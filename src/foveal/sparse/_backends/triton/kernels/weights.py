"""Softmax arithmetic. A weight is exp2((score - peak) * rate): the difference comes first, and so is exact near a
peak of any size.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

NOTHING = tl.constexpr(float("-inf"))


class Scale(NamedTuple):
    """Attention's scale. A score is a dot product times its sign, and the rate holds the rest."""

    value: Any
    sign: Any
    rate: Any


@triton.jit
def finite(peak: tl.tensor) -> tl.tensor:
    return tl.where(peak == NOTHING, 0.0, peak)


@triton.jit
def weigh(scores: tl.tensor, peak: tl.tensor, rate: float) -> tl.tensor:
    return tl.exp2((scores - finite(peak)) * rate)


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0.0, 0.0, 1.0 / total)


@triton.jit
def through_softmax(scores: tl.tensor, dp: tl.tensor, terms: tl.tuple, kept: tl.tensor, rate: float) -> tl.tuple:
    """The probabilities again, and the gradient of the scores. `terms` are a row's peak, normaliser and mean dp."""
    peak, normaliser, mean = terms
    # A score may differ from the forward pass's in its last place, and that place may be large.
    p = tl.exp2(tl.minimum((scores - peak) * rate, 0.0)) * normaliser
    return tl.where(kept, p, 0.0), tl.where(kept, p * (dp - mean), 0.0)
