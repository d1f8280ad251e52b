"""The fused softmax as PyTorch operators, and the choice between the kernels and plain PyTorch."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._runtime import Operator, device_of, triton_unsupported_reasons
from .backends import torch as fallback


@functools.cache
def implementation(place: torch.device, dtype: torch.dtype) -> Any:
    """The module whose `forward` and `backward` serve such tensors."""
    if dtype == torch.float64 or triton_unsupported_reasons(device_of(place)):
        return fallback
    from .backends.triton import plans

    return plans


def _run_forward(x: Tensor, mask: Tensor | None, hiding: int, scale: float, causal: bool) -> Tensor:
    """`hiding` is the value in the mask that hides an entry."""
    # Only the part of the scale that cannot overflow a finite score is applied before the row's peak is subtracted.
    stretch = max(abs(scale), 1.0)
    return implementation(x.device, x.dtype).forward(x, mask, hiding, scale / stretch, stretch, causal)


def _run_backward(grad: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    return implementation(y.device, y.dtype).backward(grad, y, scale, causal)


def _fake(first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(first.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.scale, ctx.causal = inputs[-2:]
    ctx.save_for_backward(output)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (y,) = ctx.saved_tensors
    return backward(grad, y, ctx.scale, ctx.causal), None, None, None, None


forward = Operator("softmax", _run_forward, _fake, save=_save, backward=_differentiate)
backward = Operator("softmax_backward", _run_backward, _fake)
