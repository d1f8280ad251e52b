"""Sparse attention in bf16 beside attention with a dense mask, and the density at which that wins."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import sparse
from ...sparse import Pattern
from .. import Case, backward
from ..attention import cudnn, efficient, pytorch

Shape = tuple[int, int, int, int]
Build = Callable[..., Pattern]

PATTERNS: list[tuple[str, Shape, Build]] = [
    ("99% sparse", (4, 4096, 8, 64), partial(Pattern.random, 4096, 0.01)),
    ("99% sparse", (4, 4096, 8, 128), partial(Pattern.random, 4096, 0.01)),
    ("99% sparse", (16, 1024, 8, 64), partial(Pattern.random, 1024, 0.01)),
    ("Swin", (32, 3136, 3, 32), partial(Pattern.windows_2d, 56, 7)),
    ("Swin, shifted", (32, 3136, 3, 32), partial(Pattern.windows_2d, 56, 7, 3)),
    ("Swin", (32, 784, 6, 32), partial(Pattern.windows_2d, 28, 7)),
]
DENSITIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
SWEPT = (4, 4096, 8, 64)


def cases(device: torch.device) -> Iterator[Case]:
    for work in ("forward", "backward"):
        for name, shape, build in PATTERNS:
            yield Case(f"{name}, {shape}", partial(implementations, shape, build, work, False, device), group=work)
        for density in DENSITIES:
            build = partial(Pattern.random, SWEPT[1], density)
            swept = partial(implementations, SWEPT, build, work, True, device)
            yield Case(f"density {density:.1%}, {SWEPT}", swept, group=f"{work} by density")


def implementations(shape: Shape, build: Build, work: str, sweeping: bool, device: torch.device) -> dict[str, Any]:
    pattern = build(device=device)
    *qkv, incoming = (torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(4))
    mask = pattern.to_mask()
    bias = incoming.new_zeros(1, 1, *pattern.shape).masked_fill_(~mask, -torch.inf)  # PyTorch would make it each call
    ours = partial(sparse.attention, pattern=pattern)
    forwards: dict[str, Callable[..., Tensor]] = {
        "foveal": ours,
        "foveal, gather": partial(ours, strategy="gather"),
        "foveal, tiles": partial(ours, strategy="tiles"),
        "PyTorch efficient": partial(efficient, bias=bias),
        "cuDNN": partial(cudnn, bias=bias),
    }
    if not sweeping:
        forwards["PyTorch"] = partial(pytorch, bias=mask)
    if work == "forward":
        return {name: partial(forward, *qkv) for name, forward in forwards.items()}
    return {name: backward(forward, qkv, incoming) for name, forward in forwards.items()}
