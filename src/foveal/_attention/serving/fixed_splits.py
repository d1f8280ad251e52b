"""Split-KV that keeps batch invariance: a split ends at every multiple of FIXED_SPLIT keys, whatever the batch is.

Each split has a softmax of its own, and a row's result is the sum of its splits in their order. A thread block that has
a whole tile takes that sum itself, and otherwise the combine does. The operations are the same, and so are the bits.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..common.epilogue import scale_or_zero
from ..common.mask import BlockRange, block_at
from ..common.records import AnyConfig, BlockLists
from ..common.scores import LOG2E, Scales
from ..common.softmax import SoftmaxState

# With 8 KV heads, a sequence of 32k keys has a split for nearly every SM of an H100. Shorter splits would slow prompts.
FIXED_SPLIT = 2048  # keys
FP16_OFFSET = 8.0  # P is scaled up by this power of two, or the keys in the split of a sink would round to zero.


class Sum(NamedTuple):
    """The unnormalised results of N rows over some of their keys, with row_max for the shift."""

    acc_o: tl.tuple  # (N, v_dim)
    row_max: tl.tensor  # (N,)
    row_sum: tl.tensor


def with_fixed_splits(cfg: AnyConfig, dtype: torch.dtype) -> AnyConfig:
    return replace(cfg, fixed_split=FIXED_SPLIT, max_offset=FP16_OFFSET if dtype == torch.float16 else 0.0)


@triton.jit
def end_of_split(
    step: tl.tensor, stop: tl.tensor, blocks: BlockRange, block_lists: BlockLists, cfg: tl.constexpr
) -> tl.tensor:
    """Return the first step that lies in a later split than `step`, or `stop` if that is sooner.

    A window or a mask skips blocks, so this is a binary search among the steps that a split can hold.
    """
    limit = (block_at(blocks, step, block_lists, cfg)[0] // cfg.fixed_split + 1) * cfg.fixed_split
    jump = cfg.fixed_split // cfg.tile_inner // 2
    while jump > 0:
        later = tl.minimum(step + jump, stop - 1)
        step, jump = tl.where(block_at(blocks, later, block_lists, cfg)[0] < limit, later, step), jump // 2
    return step + 1


@triton.jit
def split_weight(row_max: tl.tensor, new_max: tl.tensor, scales: Scales) -> tl.tensor:
    """Return the factor that makes sums relative to `new_max`, and no longer to `row_max`."""
    return tl.where(row_max == float("-inf"), 0.0, tl.exp2((row_max - new_max) * (scales.softmax_scale * LOG2E)))


@triton.jit
def add_split_stats(total: SoftmaxState | Sum, row_max: tl.tensor, row_sum: tl.tensor, scales: Scales) -> tl.tuple:
    """Return the (N,) factors for the earlier splits' O and for the next one's, and the statistics of them all."""
    new_max = tl.maximum(total.row_max, row_max)
    decay, weight = split_weight(total.row_max, new_max, scales), split_weight(row_max, new_max, scales)
    return decay, weight, SoftmaxState(new_max, new_max, tl.fma(total.row_sum, decay, row_sum * weight))


@triton.jit
def add_split(total: Sum, split: Sum, scales: Scales) -> Sum:
    """Add a row's next split. One in which it sees no key changes no bit."""
    decay, weight, stats = add_split_stats(total, split.row_max, split.row_sum, scales)
    acc_o: tl.tuple = ()
    for i in tl.static_range(len(total.acc_o)):
        acc_o += (tl.fma(total.acc_o[i], decay[:, None], scale_or_zero(split.acc_o[i], weight[:, None])),)
    return Sum(acc_o, stats.row_max, stats.row_sum)
