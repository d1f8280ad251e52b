"""The fused softmax as PyTorch operators, with the backward formula."""

from typing import Any

from torch import Tensor

from .._runtime import Operator, backend_for, fast_path, planned
from .backends import BACKENDS
from .problem import Softmax


@planned
def _run_forward(x: Tensor, mask: Tensor | None, hiding: int, scale: float, causal: bool) -> Tensor:
    """`hiding` is the value in the mask that hides an entry."""
    # Only the part of the scale that cannot overflow a finite score is applied before row_max is subtracted.
    stretch = max(abs(scale), 1.0)
    backend = backend_for(BACKENDS, Softmax(x, mask, causal))
    return backend.run("forward", _fake, x, mask, hiding, scale / stretch, stretch, causal)


@planned
def _run_backward(grad: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    return backend_for(BACKENDS, Softmax(y, causal=causal)).run("backward", _fake, grad, y, scale, causal)


def _fake(first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(first.shape)


def _save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
    ctx.scale, ctx.causal = args[-2:]
    ctx.save_for_backward(output)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor]:
    return (gradient(grad, ctx.saved_tensors[0], ctx.scale, ctx.causal),)


@fast_path
def gradient(grad: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    return _backward(grad, y, scale, causal)


forward = Operator(
    "softmax",
    "(Tensor x, Tensor? mask, SymInt hiding, float scale, bool causal) -> Tensor",
    _run_forward,
    _fake,
    save=_save,
    backward=_differentiate,
)
_backward = Operator(
    "softmax_backward", "(Tensor grad, Tensor y, float scale, bool causal) -> Tensor", _run_backward, _fake
)
