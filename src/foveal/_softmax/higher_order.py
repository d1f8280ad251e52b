"""How the backward pass, `scale * y * (grad - sum(grad * y))`, changes with `y`.

These are PyTorch's operators, so they have derivatives of every order.
"""

import torch
from torch import Tensor


def gradient_of_output(incoming: Tensor, grad: Tensor, y: Tensor, scale: float) -> Tensor:
    incoming, grad, p = _visible(y, incoming, grad, y)
    return (scale * (incoming * (grad - _dot(grad, p)) - grad * _dot(incoming, p))).to(y.dtype)


def tangent_along_output(y_tangent: Tensor, grad: Tensor, y: Tensor, scale: float) -> Tensor:
    y_tangent, grad, p = _visible(y, y_tangent, grad, y)
    return (scale * (y_tangent * (grad - _dot(grad, p)) - p * _dot(grad, y_tangent))).to(y.dtype)


def _visible(y: Tensor, *tensors: Tensor) -> list[Tensor]:
    """In fp32 at least. They may hold anything where `y` is hidden."""
    shown, dtype = y != 0, torch.promote_types(y.dtype, torch.float32)
    return [torch.where(shown, tensor, 0).to(dtype) for tensor in tensors]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
