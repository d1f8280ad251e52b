"""What the shims for FlashAttention 2 and 3 share."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from .._attention.internal import Operands, Options, forward
from ._problem import FP8, autocasting
from ._registry import InvalidInput

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def raising_runtime_errors(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Programs that fall back from FlashAttention on bad input catch `RuntimeError`."""

    @functools.wraps(function)
    def translating(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError) as error:
            raise InvalidInput(str(error)) from error

    return translating


def options_of(softmax_scale: float | None, causal: bool, window_size: Any, softcap: float | None) -> dict[str, Any]:
    """In foveal's words."""
    if len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = _bound(window_size[0]), _bound(window_size[1])
    return {
        "scale": float(softmax_scale) if isinstance(softmax_scale, Tensor) else softmax_scale,
        "causal": bool(causal),
        "window": None if left is None and right is None else (left, right),
        "softcap": softcap if softcap is not None and softcap > 0 else None,
    }


def _bound(bound: int | None) -> int | None:
    return None if bound is None or bound < 0 else bound


def hint_of(max_seqlen: int | Tensor | None) -> int | None:
    """A longest length only guides the choice of tiles, so one in a tensor is not worth waiting for."""
    return None if isinstance(max_seqlen, Tensor) else max_seqlen


def rotary_of(cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, Tensor] | None:
    if (cos is None) != (sin is None):
        raise ValueError("rotary_cos and rotary_sin must be given together")
    return None if cos is None or sin is None else (cos, sin)


def suits_public_function(k: Tensor) -> bool:
    """Whether a call without pages means the same to `foveal.attention`, which has a quicker way to the kernels."""
    return k.dtype != FP8 and not autocasting()


def attended(operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    """The output and the LSE in the caller's layout."""
    q, k, v = operands[:3]
    forward_only = k.dtype == FP8 or operands.page_table is not None
    if forward_only and torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        out, lse = _ForwardOnly.apply(q, k, v, operands[3:], options)
    else:
        out, lse = forward(operands, options)
    return (out, lse) if operands.cu_seqlens_q is None else (out.squeeze(0), lse.squeeze(0))


class _ForwardOnly(torch.autograd.Function):
    """foveal refuses such a call at once. The originals take it, and programs rely on that."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, rest: tuple[Any, ...], options: Options) -> Any:
        return forward(Operands(q, k, v, *rest), options)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError("attention over fp8 inputs or over pages has no backward pass")
