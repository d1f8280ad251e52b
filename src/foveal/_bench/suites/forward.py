"""Attention's forward pass over the standard grid."""

from collections.abc import Iterator

import torch

from .. import Case
from ..attention import forward_case, grid, usual_implementations


def cases(device: torch.device) -> Iterator[Case]:
    for label, shape in grid():
        yield forward_case(shape, usual_implementations(device), device, label=label)
