"""Attention on the CPU, plain and causal, beside PyTorch's own."""

from collections.abc import Iterator

import torch

from .. import Case
from ..attention import Shape, both_cases, usual_implementations

DEVICES = ("cpu",)
SIZES = (4, 256, 8, 64), (1, 1024, 8, 64), (1, 2048, 2, 128)


def cases(device: torch.device) -> Iterator[Case]:
    for sizes in SIZES:
        for causal in (False, True):
            yield from both_cases(Shape(*sizes, causal, dtype=torch.float32), usual_implementations(device), device)
