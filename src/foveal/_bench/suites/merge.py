"""Merging lists of fp32 chunks, beside eager and compiled PyTorch and xFormers' kernels."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._merge import merge
from .. import Case, Recorded, backward

GROUPS, HEADS, DIM = 2, 8, 128
LARGE = 256e6  # bytes: far more than a cache holds

# (chunks, batch, length): microseconds forward and backward of xFormers 0.0.31, built from source.
XFORMERS = {
    (2, 1, 1): (2.5, 3.4),
    (16, 1, 1): (4.1, 8.6),
    (8, 32, 32): (28.7, 78.4),
    (2, 128, 512): (666, 1076),
    (8, 32, 512): (404, 1180),
    (16, 32, 512): (817, 3292),
}


def cases(device: torch.device) -> Iterator[Case]:
    sizes = list(itertools.product((2, 4, 8, 16), (1, 32, 128), (1, 32, 512)))
    for is_backward, (chunks, batch, length) in itertools.product((False, True), sizes):
        # The backward pass reads each chunk and one gradient, and writes a gradient for each chunk.
        moved = (chunks * (1 + is_backward) + 1) * batch * length * GROUPS * HEADS * DIM * torch.float32.itemsize
        recorded = XFORMERS.get((chunks, batch, length))
        yield Case(
            f"{chunks} chunks of {batch} x {length}",
            partial(implementations, chunks, batch, length, is_backward, device),
            group=f"{'backward' if is_backward else 'forward'}, {'over' if moved > LARGE else 'under'} 256 MB",
            bytes=moved,
            recorded=[Recorded("xFormers", recorded[is_backward])] if recorded else [],
        )


def implementations(chunks: int, batch: int, length: int, is_backward: bool, device: torch.device) -> dict[str, Any]:
    outs = [torch.randn(batch, length, GROUPS, HEADS, DIM, device=device) for _ in range(chunks)]
    lses = [torch.randn(batch, GROUPS, HEADS, length, device=device) for _ in range(chunks)]
    merges = {"foveal": merge, "PyTorch": _unfused, "PyTorch, compiled": _compiled()}
    if not is_backward:
        return {name: partial(function, outs, lses) for name, function in merges.items()}

    def output(function: Callable[..., Any], *leaves: Tensor) -> Tensor:
        return function(list(leaves[:chunks]), list(leaves[chunks:]))[0]

    incoming = torch.randn_like(outs[0])
    return {name: backward(partial(output, function), outs + lses, incoming) for name, function in merges.items()}


def _unfused(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    stacked = torch.stack(lses)
    weights = stacked.softmax(0).movedim(-1, 2).unsqueeze(-1)
    return (torch.stack(outs) * weights).sum(0), stacked.logsumexp(0)


def _compiled() -> Callable[..., Any]:
    torch.compiler.reset()  # each shape gets kernels of its own, however many came before
    return torch.compile(_chunk_by_chunk, dynamic=False)


def _chunk_by_chunk(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The compiler fuses this sum into one kernel, and stacks no output."""
    stacked = torch.stack(lses)
    weights = stacked.softmax(0).movedim(-1, 2).unsqueeze(-1)
    terms = [out * weight for out, weight in zip(outs, weights.unbind(), strict=True)]
    return sum(terms[1:], terms[0]), stacked.logsumexp(0)
