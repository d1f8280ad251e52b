"""Softmax arithmetic. A probability is exp2((score - row_max) * scale_log2) / row_sum.

The subtraction comes before the scaling, so it is exact near the maximum, however large that is.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

NEG_INF = tl.constexpr(float("-inf"))


class Scale(NamedTuple):
    """Attention's scale. A score is a dot product times `sign`, and `scale_log2` is |scale| * log2(e)."""

    value: Any
    sign: Any
    scale_log2: Any


@triton.jit
def safe_max(row_max: tl.tensor) -> tl.tensor:
    return tl.where(row_max == NEG_INF, 0.0, row_max)


@triton.jit
def exp_scores(scores: tl.tensor, row_max: tl.tensor, scale_log2: float) -> tl.tensor:
    return tl.exp2((scores - safe_max(row_max)) * scale_log2)


@triton.jit
def reciprocal(row_sum: tl.tensor) -> tl.tensor:
    return tl.where(row_sum == 0.0, 0.0, 1.0 / row_sum)


@triton.jit
def recompute_p_ds(
    scores: tl.tensor, dp: tl.tensor, bwd_stats: tl.tuple, visible: tl.tensor, scale_log2: float
) -> tl.tuple:
    """Return P and dS, shaped like the scores. `bwd_stats` is (row_max, inv_sum, delta) for their rows."""
    row_max, inv_sum, delta = bwd_stats
    # A score may differ from the forward pass's by an ulp, which is large if the score is, so clamp the exponent.
    p = tl.exp2(tl.minimum((scores - row_max) * scale_log2, 0.0)) * inv_sum
    return tl.where(visible, p, 0.0), tl.where(visible, p * (dp - delta), 0.0)
