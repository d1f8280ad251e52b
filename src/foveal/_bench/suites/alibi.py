"""Causal attention with ALiBi, beside causal attention alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._attention import attention
from .. import REFERENCE, Case, Implementation, backward, close
from ..attention import BACKWARD_COST, Attend, Shape
from ..compare import compare

SHAPES = [Shape(4, 4096, 2048 // dim, dim, causal=True) for dim in (64, 128, 256)]


def cases(device: torch.device) -> Iterator[Case]:
    for group, cost in ("forward", 1), ("backward", BACKWARD_COST):
        for shape in SHAPES:
            implementations = partial(_implementations, shape, group == "backward", device)
            yield Case(shape.label, implementations, group=group, flops=cost * shape.flops)


def _implementations(shape: Shape, is_backward: bool, device: torch.device) -> dict[str, Any]:
    """Their results differ, so each is checked on its own, against the `torch` backend on the first sequence."""
    inputs, dout = shape.inputs(device), shape.incoming(device)

    def on_sequences(attend: Attend, count: int) -> Implementation:
        some = [tensor[:count] for tensor in inputs]
        return backward(attend, some, dout[:count]) if is_backward else Implementation(lambda: lambda: [attend(*some)])

    def checked(**options: Any) -> Implementation:
        attend = partial(attention, causal=True, **options)

        def check(results: list[Tensor]) -> list[Tensor]:
            expected = on_sequences(partial(attend, backend="torch"), 1).prepare()()
            compare([tensor[:1] for tensor in results], expected, close)
            return []

        return Implementation(on_sequences(attend, shape.batch).prepare, check)

    slopes = torch.logspace(-8 / shape.heads, -8, shape.heads, 2, device=device)
    return {"foveal": checked(alibi_slopes=slopes), "causal alone": checked(), REFERENCE: list}
