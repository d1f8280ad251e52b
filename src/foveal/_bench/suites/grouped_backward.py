"""The causal backward pass with GQA and MQA."""

from collections.abc import Iterator

import torch

from .. import Case
from ..attention import Shape, backward_case, usual_implementations

SHAPES = [
    Shape(2, 8192, 32, 128, causal=True, kv_heads=8),
    Shape(4, 4096, 64, 64, causal=True, kv_heads=8),
    Shape(1, 16384, 16, 128, causal=True, kv_heads=1),
]


def cases(device: torch.device) -> Iterator[Case]:
    for shape in SHAPES:
        yield backward_case(shape, usual_implementations(device), device)
