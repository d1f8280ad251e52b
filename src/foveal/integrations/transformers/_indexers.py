"""The keys that a sparse indexer has chosen, as a mask."""

from typing import Any

import torch
from torch import Tensor


def chosen_keys(indices: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """`indices` is `(batch, queries, top-k)`, or has heads after the batch. One that names no key chooses none."""
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]
    by_head = indices[:, None] if indices.ndim == 3 else indices
    if by_head.ndim != 4 or (by_head.shape[0], by_head.shape[2]) != (batch, queries) or heads % by_head.shape[1]:
        raise ValueError(f"indices must have shape ({batch}, {queries}, top-k), got {tuple(indices.shape)}")
    columns = by_head.long().where((by_head >= 0) & (by_head < keys), keys)
    width = keys // 16 * 16 + 16  # It leaves a spare column, and keeps the rows aligned.
    chosen = columns.new_zeros((*columns.shape[:3], width), dtype=torch.bool).scatter(-1, columns, True)[..., :keys]
    return chosen if chosen.shape[1] == 1 else chosen.repeat_interleave(heads // chosen.shape[1], 1)


def with_chosen_blocks(
    module: Any, mask: Tensor | None, block_indices: Tensor, position_ids: Tensor | None, q: Tensor, k: Tensor
) -> Tensor:
    """Only the model knows its blocks. Either it has built their mask, or it has a method that does."""
    if (build := getattr(getattr(module, "indexer", None), "build_block_mask", None)) is not None:
        if position_ids is None:
            position_ids = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)
        return build(block_indices, mask, k.shape[1], q.dtype, q.device, position_ids.expand(q.shape[:2]))
    if mask is None or mask.ndim != 4 or mask.shape[1] != q.shape[2]:  # The mask of blocks differs by head.
        raise ValueError('foveal got block_indices without their mask: this model needs attn_implementation="sdpa"')
    return mask
