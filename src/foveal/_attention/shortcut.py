"""The way past the checks, for a call that is just like an earlier one.

Checking a call and finding its plan takes longer than a small kernel runs. So a call whose only tensors are Q, K and
V, and which nothing traces, is remembered, and so is its backward pass.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import PLANS_KEPT, is_transformed, recogniser
from . import dispatch
from .backends import torch as torch_backend
from .op import attend_backward
from .problem import Incoming, Operands, Options

Run = Callable[[Sequence[Tensor]], Sequence[Any]]


class _Call(NamedTuple):
    matches: Callable[..., bool]
    run: Run


_calls: dict[Hashable, _Call] = {}


def repeat(q: Tensor, k: Tensor, v: Tensor, settings: tuple[Any, ...]) -> Sequence[Any] | None:
    """The output and the LSE, if a call like this one is remembered, and otherwise None."""
    if is_transformed():
        return None
    try:
        matches, run = _calls[_key(q, k, settings)]
    except (KeyError, AttributeError, RuntimeError, TypeError):  # new, or bad in a way that the checks will name
        return None
    return run((q, k, v)) if matches(q, k, v) and not (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15 else None


def remember(operands: Operands, options: Options, settings: tuple[Any, ...], training: bool) -> None:
    """Note a call that has run, if its tensors and settings alone decide what it does."""
    q, k, v = operands[:3]
    may_use_tf32 = q.is_cuda and q.dtype == torch.float32
    if options.dropout_p or may_use_tf32 or (matches := recogniser(q, k, v)) is None:
        return
    if len(_calls) >= PLANS_KEPT:
        _calls.clear()
    plan = dispatch.forward_plan(operands, options, training)
    run: Run = plan.run if plan else lambda qkv: torch_backend.forward(Operands(*qkv), options, training)
    with contextlib.suppress(TypeError):  # a setting without a hash, such as a window given as a list
        _calls[_key(q, k, settings)] = _Call(matches, _Training(run, options, plan is not None) if training else run)


def _key(q: Tensor, k: Tensor, settings: tuple[Any, ...]) -> Hashable:
    return q.shape, k.shape, settings, torch.is_grad_enabled(), torch._C._get_deterministic_algorithms()


class _Training:
    """Both passes of a remembered call."""

    def __init__(self, forward: Run, options: Options, has_kernels: bool) -> None:
        self.forward, self._options, self._has_kernels = forward, options, has_kernels
        self._last_backward: _Call | None = None

    def __call__(self, qkv: Sequence[Tensor]) -> Sequence[Any]:
        return _apply(self, *qkv)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, incoming: Incoming) -> Sequence[Any]:
        """Hooks may have changed the saved tensors, so all are matched again."""
        dout, dlse, out, lse, stats = incoming
        tensors, last = (q, k, v, dout, out, lse, stats), self._last_backward
        is_plain = self._has_kernels and dlse is None and not (torch.is_grad_enabled() or is_transformed())
        if is_plain and last and last.matches(*tensors) and not any(t.data_ptr() & 15 for t in tensors):
            return dispatch.gradients_from(last.run(tensors), k, v)
        operands = Operands(q, k, v)
        gradients = attend_backward(operands, self._options, incoming)
        if is_plain and (matches := recogniser(*tensors)) and dispatch.has_dense_rows(dout):
            plan = dispatch.backward_plan(operands, self._options, incoming, False)
            self._last_backward = _Call(matches, plan.run) if plan else None
        return gradients


class FovealRepeatedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, training: _Training, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, stats = training.forward((q, k, v))
        ctx.training = training
        ctx.save_for_backward(q, k, v, out, lse, stats)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (q, k, v, out, lse, stats), (dout, dlse) = ctx.saved_tensors, grads
        incoming = Incoming(torch.zeros_like(out) if dout is None else dout, dlse, out, lse, stats)
        return None, *ctx.training.backward(q, k, v, incoming)[:3]


# The public `apply` adds only a look for functorch's transforms, which a match has ruled out.
_apply = super(torch.autograd.Function, FovealRepeatedAttention).apply  # type: ignore[misc]
