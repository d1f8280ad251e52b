"""Scale, mask and softmax in bf16, beside eager and compiled PyTorch and Megatron's kernels."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._softmax import softmax
from .. import Case, Recorded, backward

SCALE = 0.125

# How many times the bytes of the scores must move. Under the causal rule, half of each input is never read.
PASSES = {"masked forward": 2, "masked backward": 3, "causal forward": 1.5, "causal backward": 2}

# (batch, heads, length): microseconds of the kernels in flash-attn 2.7.4, built from source, in the order of PASSES.
MEGATRON = {
    (256, 16, 128): (102, 134, 91, 104),
    (32, 16, 512): (190, 266, 149, 201),
    (16, 16, 1024): (419, 529, 311, 470),
    (8, 16, 2048): (1177, 1052, 708, 1164),
    (2, 16, 4096): (1799, 1199, 1100, 1533),
    (1, 8, 8192): (2970, 2979, 1565, 2777),
}


def cases(device: torch.device) -> Iterator[Case]:
    for (column, work), (batch, heads, length) in itertools.product(enumerate(PASSES), MEGATRON):
        yield Case(
            f"{batch} x {heads} x {length} x {length}",
            partial(implementations, (batch, heads, length, length), "causal" in work, "backward" in work, device),
            group=work,
            bytes=PASSES[work] * batch * heads * length**2 * torch.bfloat16.itemsize,
            recorded=[Recorded("Megatron", MEGATRON[batch, heads, length][column])],
        )


def implementations(shape: tuple[int, ...], causal: bool, is_backward: bool, device: torch.device) -> dict[str, Any]:
    x = torch.randn(shape, dtype=torch.bfloat16, device=device).div_(SCALE)
    mask = None if causal else torch.rand(shape[0], 1, *shape[2:], device=device) < 0.8
    hidden = torch.ones(shape[2:], dtype=torch.bool, device=device).triu_(1) if mask is None else ~mask
    torch.compiler.reset()  # each shape gets kernels of its own, however many came before
    compiled = torch.compile(_causal_by_index if causal else partial(_unfused, hidden=hidden), dynamic=False)
    forwards: dict[str, Any] = {
        "foveal": partial(softmax, mask=mask, scale=SCALE, causal=causal),
        "PyTorch": partial(_unfused, hidden=hidden),
        "PyTorch, compiled": compiled,
    }
    if not is_backward:
        return {name: partial(forward, x) for name, forward in forwards.items()}
    incoming = torch.randn_like(x)
    return {name: backward(forward, [x], incoming) for name, forward in forwards.items()}


def _unfused(x: Tensor, hidden: Tensor) -> Tensor:
    return (x * SCALE).masked_fill_(hidden, -math.inf).softmax(-1)


def _causal_by_index(x: Tensor) -> Tensor:
    """The compiler folds this mask into its kernel, and reads none."""
    positions = torch.arange(x.shape[-1], device=x.device)
    return _unfused(x, positions > positions[:, None])
