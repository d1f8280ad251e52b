"""The gather and scatter of stochastic depth, in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._registry import refuse_others

__getattr__ = refuse_others(__name__)


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """`input[index] += alpha * scaling * source`, in place. `scaling` has one factor for each channel."""
    if scaling is not None and scaling.shape != source.shape[-1:]:
        raise ValueError(f"scaling must have shape {tuple(source.shape[-1:])}, got {tuple(scaling.shape)}")
    scaled = source if scaling is None else source * scaling
    return input.index_add_(0, index, scaled.to(input.dtype), alpha=alpha)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The chosen rows of each source, flattened and joined."""
    if len(sources) != len(indices):
        raise ValueError(f"sources and indices must be equally many, got {len(sources)} and {len(indices)}")
    return torch.cat([source.index_select(0, rows).flatten() for source, rows in zip(sources, indices, strict=True)])
