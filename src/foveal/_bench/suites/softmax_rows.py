"""Softmax in bf16 with no mask, over rows of odd and of great lengths, beside `torch.softmax`."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ..._softmax import softmax
from .. import Case, backward

ELEMENTS = 1 << 28
LENGTHS = (17, 127, 1023, 4095, 16_384, 50_257, 65_536, 1_000_000)
PASSES = {"forward": 2, "backward": 3}


def cases(device: torch.device) -> Iterator[Case]:
    for work, length in itertools.product(PASSES, LENGTHS):
        rows = ELEMENTS // length
        yield Case(
            f"{rows} x {length}",
            partial(implementations, (rows, length), work == "backward", device),
            group=work,
            bytes=PASSES[work] * rows * length * torch.bfloat16.itemsize,
        )


def implementations(shape: tuple[int, int], is_backward: bool, device: torch.device) -> dict[str, Any]:
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)
    forwards: dict[str, Any] = {"foveal": softmax, "PyTorch": partial(torch.softmax, dim=-1)}
    if not is_backward:
        return {name: partial(forward, x) for name, forward in forwards.items()}
    incoming = torch.randn_like(x)
    return {name: backward(forward, [x], incoming) for name, forward in forwards.items()}
