"""Run a call on the backend chosen for it. The choice, and a GPU backend's plan, are kept for each problem."""

import functools
import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import PLANS_KEPT, Device, KernelCompileError, Plan, dense, describe, device_of, tf32_allowed
from .backends import torch as torch_backend
from .backends.hopper.support import is_mappable
from .choice import Explanation, choose, has_no_scores, required_backend
from .problem import Gradients, Incoming, Operands, Options, Result

_OPERANDS = len(Operands._fields)


def explanation(operands: Operands, options: Options) -> Explanation:
    plan = Plan(device_of(operands.q.device))
    return choose(Operands._make(_buffers(plan, _described(operands))), options, plan.device)


def forward_plan(operands: Operands, options: Options, keep_stats: bool) -> Plan | None:
    return _plan("forward", operands.q.device, _described(operands), options, keep_stats, _uses_tf32(operands.q))


def forward(operands: Operands, options: Options, keep_stats: bool) -> Result:
    plan = forward_plan(operands, options, keep_stats)
    if plan is None:
        return torch_backend.forward(operands, options, keep_stats)
    return plan.run([tensor for tensor in operands if tensor is not None])


def backward_plan(operands: Operands, options: Options, incoming: Incoming, bias_grad: bool) -> Plan | None:
    tensors = _described((*operands, *incoming))
    return _plan("backward", operands.q.device, tensors, options, bias_grad, _uses_tf32(operands.q))


def backward(operands: Operands, options: Options, incoming: Incoming, bias_grad: bool) -> Gradients:
    if operands.q.is_cuda and not has_dense_rows(incoming.dout):  # as a rule, the broadcast gradient of a sum
        incoming = incoming._replace(dout=incoming.dout.clone(memory_format=torch.contiguous_format))
    plan = backward_plan(operands, options, incoming, bias_grad)
    if plan is None:
        return torch_backend.backward(operands, options, incoming, bias_grad)
    results = plan.run([tensor for tensor in (*operands, *incoming) if tensor is not None])
    return gradients_from(results, operands.k, operands.v, operands.sink_logits)


def gradients_from(results: Sequence[Any], k: Tensor, v: Tensor, sink_logits: Any = None) -> Gradients:
    """Finish the sums that a backward plan leaves in parts."""
    dq, dk, dv, dbias, sink_shares = results
    dsink = None if sink_shares is None else sink_shares.sum(0).to(sink_logits.dtype)
    return Gradients(dq, _summed_over_groups(dk, k), _summed_over_groups(dv, v), dbias, dsink)


@functools.lru_cache(PLANS_KEPT)
def _plan(direction: str, place: torch.device, tensors: tuple[Any, ...], options: Options, *flags: bool) -> Plan | None:
    """None if there is no kernel to launch."""
    device = device_of(place)
    operands = Operands._make(_buffers(Plan(device), tensors[:_OPERANDS]))
    chosen = required_backend(choose(operands, options, device), options)
    if chosen == "torch" or has_no_scores(operands):
        return None

    def loaded(backend: str) -> Plan:
        is_training = direction == "forward" and flags[0]
        ahead = (
            functools.partial(compile_backward, backend, device, tensors, options, flags[1]) if is_training else None
        )
        plan = planned_on(backend, direction, Plan(device, ahead), tensors, options, *flags)
        plan.load()
        return plan

    try:
        return loaded(chosen)
    except KernelCompileError:
        if options.backend or chosen != "hopper":
            raise
        _warn_of_fallback()
        return loaded("triton")


def planned_on(
    backend: str, direction: str, plan: Plan, tensors: tuple[Any, ...], options: Options, *flags: bool
) -> Plan:
    """Fill in a plan from the descriptions of the operands and, for the backward pass, of what is incoming."""
    buffers = _buffers(plan, tensors)
    incoming = [Incoming._make(buffers[_OPERANDS:])] if direction == "backward" else []
    fill = getattr(importlib.import_module(f".backends.{backend}.plans", __package__), direction)
    return plan.returns(fill(plan, Operands._make(buffers[:_OPERANDS]), options, *incoming, *flags))


def compile_backward(backend: str, device: Device, tensors: tuple[Any, ...], options: Options, tf32: bool) -> None:
    """For the likeliest pass: one that is given a contiguous gradient of the output, and none of the LSE."""
    operands = Operands._make(_buffers(Plan(device), tensors))
    lse, stats = (dense(shape, operands.lse_dtype) for shape in (operands.lse_shape, (2, *operands.lse_shape)))
    out = dense(operands.out_shape, operands.out_dtype)
    incoming = Incoming(dout=out, dlse=None, out=out, lse=lse, stats=stats)
    planned_on(backend, "backward", Plan(device), (*tensors, *incoming), options, False, tf32).compile()


@functools.cache
def _warn_of_fallback() -> None:
    warnings.warn(
        "The installed Triton cannot compile foveal's Hopper kernels, so the slower portable ones are used. "
        "To see the error, pass backend='hopper'.",
        RuntimeWarning,
        stacklevel=2,
    )


def _described(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple([None if tensor is None else describe(tensor) for tensor in tensors])


def _buffers(plan: Plan, descriptions: Sequence[Any]) -> list[Any]:
    return [description and plan.input(description) for description in descriptions]


def has_dense_rows(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return not tensor.data_ptr() & 15
    return is_mappable(Plan(device_of(tensor.device)).input(describe(tensor)))


def _uses_tf32(q: Tensor) -> bool:
    return q.dtype is torch.float32 and tf32_allowed()


def _summed_over_groups(gradient: Tensor, like: Tensor) -> Tensor:
    """Where too few blocks would be left to fill the card, each query head gets a dK and dV of its own."""
    heads = like.shape[2]
    return gradient if gradient.shape[2] == heads else gradient.unflatten(2, (heads, -1)).sum(3)
