"""Attention's backends. Each has the passes `forward` and `backward`."""

from .hopper.support import HOPPER
from .torch.support import TORCH
from .triton.support import TRITON

BACKENDS = (HOPPER, TRITON, TORCH)

__all__ = ["BACKENDS", "HOPPER", "TORCH", "TRITON"]
