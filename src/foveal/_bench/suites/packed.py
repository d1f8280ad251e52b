"""Causal attention over packed sequences of 50 to 6,000 tokens."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ..._attention import Packed, attention
from .. import Case, backward
from ..attention import BACKWARD_COST, Shape, fa3, uneven_lengths

SHAPE = Shape(1, 32768, 16, 128, causal=True)
LENGTHS = uneven_lengths(SHAPE.length, 50, 6000)


def cases(device: torch.device) -> Iterator[Case]:
    label = f"{len(LENGTHS)} sequences in {SHAPE.label}"
    flops = SHAPE.flops_over(sum(length**2 / 2 for length in LENGTHS))
    yield Case(label, partial(_implementations, False, device), group="forward", flops=flops)
    yield Case(
        label, partial(_implementations, True, device), group="backward", flops=BACKWARD_COST * flops, timing="events"
    )


def _implementations(is_backward: bool, device: torch.device) -> dict[str, Any]:
    inputs = [tensor[0] for tensor in SHAPE.inputs(device)]
    offsets = torch.tensor([0, *itertools.accumulate(LENGTHS)], dtype=torch.int32, device=device)
    longest = max(LENGTHS)
    layout = offsets, offsets, longest, longest
    attends: dict[str, Any] = {
        "foveal": partial(attention, causal=True, sequences=Packed(offsets, max_seqlen_q=longest)),
        "FlashAttention-3": lambda q, k, v: fa3(q, k, v, *layout, causal=True),
        "PyTorch varlen": lambda q, k, v: _pytorch(q, k, v, *layout),
    }
    if not is_backward:
        return {name: partial(attend, *inputs) for name, attend in attends.items()}
    dout = SHAPE.incoming(device)[0]
    return {name: backward(attend, inputs, dout) for name, attend in attends.items()}


def _pytorch(*arguments: Any) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    return cast(Tensor, varlen_attn(*arguments, window_size=(-1, 0)))
