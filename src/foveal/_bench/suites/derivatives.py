"""Attention's forward mode and second derivative, beside PyTorch's math backend."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._attention import attention
from .. import Case, Implementation, backward
from ..attention import Attend, Shape, backward_case, unfused
from ..case import REFERENCE, Call

DIMS = 64, 128
SHAPES = [Shape(2, 8192, 2048 // dim, dim, causal) for dim, causal in itertools.product(DIMS, (False, True))]
BESIDE_MATH = [Shape(1, 8192, 4, dim) for dim in DIMS]  # It has no room for many more heads.
FOR_MEMORY = [Shape(1, length, 4, 128) for length in (8 << 10, 64 << 10)]
JVP_COST = 3  # six matrix products to the forward pass's two

# Given Q, K, V, their tangents and the output's gradient, it does the untimed work and returns the call.
Derivative = Callable[..., Call]


def cases(device: torch.device) -> Iterator[Case]:
    for name, derivative, cost in ("forward mode", _jvp, JVP_COST), ("second derivative", _second_derivative, 0):
        for group, shapes, attends in (
            (name, SHAPES, {"foveal": attention, REFERENCE: None}),
            (f"{name}, few heads", BESIDE_MATH, {"foveal": attention, "PyTorch math": unfused}),
            (f"{name}, memory", FOR_MEMORY, {"foveal": attention}),
        ):
            for shape in shapes:
                implementations = partial(_implementations, derivative, shape, attends, device)
                yield Case(shape.label, implementations, group=group, flops=cost * shape.flops, timing="events")
    for shape in SHAPES:
        yield backward_case(shape, {"foveal": attention}, device, group="backward, for scale")


def _implementations(
    derivative: Derivative, shape: Shape, attends: Mapping[str, Any], device: torch.device
) -> dict[str, Any]:
    tensors = (*shape.inputs(device), *shape.inputs(device), shape.incoming(device))
    return {
        name: partial(_head_by_head, derivative, shape, tensors)
        if attend is None
        else Implementation(partial(derivative, partial(attend, causal=shape.causal), *tensors))
        for name, attend in attends.items()
    }


def _jvp(attend: Attend, *tensors: Tensor) -> Call:
    return partial(torch.func.jvp, attend, tensors[:3], tensors[3:6])


def _second_derivative(attend: Attend, *tensors: Tensor) -> Call:
    """As in a gradient penalty: the backward pass of the gradients, to Q, K, V and the output's gradient."""

    def gradients(q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(attend(q, k, v), (q, k, v), dout, create_graph=True)

    return backward(gradients, (*tensors[:3], tensors[6]), tensors[3:6]).prepare()


def _head_by_head(derivative: Derivative, shape: Shape, tensors: tuple[Tensor, ...]) -> list[Tensor]:
    """The math backend's results in fp32."""
    heads = zip(*(tensor.float().split(1, 2) for tensor in tensors), strict=True)
    results = [derivative(partial(unfused, causal=shape.causal), *head)() for head in heads]
    return [torch.cat(parts, 2) for parts in zip(*results, strict=True)]
