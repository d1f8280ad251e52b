"""Merging as PyTorch operators. `outs` and `lses` are lists: of the chunks, or of the one tensor that stacks them."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._runtime import Operator, device_of, needs_dispatcher, triton_unsupported_reasons
from .backends import torch as portable
from .layout import lse_shape_of


def merged(outs: list[Tensor], lses: list[Tensor], *options: Any) -> tuple[Tensor, Tensor]:
    """`options` are `outs_stacked`, `lses_stacked` and `out_dtype`."""
    tensors = outs + lses
    if needs_dispatcher(tensors):
        return _forward.op(outs, lses, *options)
    # In forward mode the function refuses the tangents, which the kernels would drop.
    if forward_ad._current_level >= 0 or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
        return FovealMerge.apply(len(outs), options, *tensors)
    return _run_forward(outs, lses, *options)


@functools.cache
def _backend(place: torch.device, *dtypes: torch.dtype) -> Any:
    if torch.float64 in dtypes or triton_unsupported_reasons(device_of(place)):
        return portable
    return importlib.import_module(".backends.triton.plans", __package__)


def _run_forward(
    outs: list[Tensor], lses: list[Tensor], outs_stacked: bool, lses_stacked: bool, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    backend = _backend(outs[0].device, outs[0].dtype, lses[0].dtype, out_dtype)
    return backend.forward(outs[0] if outs_stacked else outs, lses[0] if lses_stacked else lses, out_dtype)


def _fake_forward(
    outs: list[Tensor], lses: list[Tensor], outs_stacked: bool, lses_stacked: bool, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    shape = outs[0].shape[outs_stacked:]
    return outs[0].new_empty(shape, dtype=out_dtype), lses[0].new_empty(lse_shape_of(shape))


def _run_backward(
    dout: Tensor, dlse: Tensor | None, outs: list[Tensor], lses: list[Tensor], outs_stacked: bool, lses_stacked: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of the outputs and of the LSEs, each stacked."""
    backend = _backend(dout.device, outs[0].dtype, lses[0].dtype, dout.dtype)
    douts, dlses = backend.backward(outs[0] if outs_stacked else outs, lses[0] if lses_stacked else lses, dout, dlse)
    return douts, dlses.to(lses[0].dtype)


def _fake_backward(
    dout: Tensor, dlse: Tensor | None, outs: list[Tensor], lses: list[Tensor], outs_stacked: bool, lses_stacked: bool
) -> tuple[Tensor, Tensor]:
    count = outs[0].shape[0] if outs_stacked else len(outs)
    return outs[0].new_empty((count, *dout.shape)), lses[0].new_empty((count, *lse_shape_of(dout.shape)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    outs, lses, ctx.outs_stacked, ctx.lses_stacked, ctx.out_dtype = inputs
    ctx.out_tensors = len(outs)
    ctx.save_for_backward(*outs, *lses)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    outs, lses = saved[: ctx.out_tensors], saved[ctx.out_tensors :]
    if dout is None:
        dout = outs[0].new_zeros(outs[0].shape[ctx.outs_stacked :], dtype=ctx.out_dtype)
    # With gradients enabled a second derivative may follow, and the operator is there to refuse it.
    seen = torch.is_grad_enabled() or needs_dispatcher([dout, *saved] if dlse is None else [dout, dlse, *saved])
    douts, dlses = (_backward.op if seen else _run_backward)(dout, dlse, outs, lses, ctx.outs_stacked, ctx.lses_stacked)
    return (
        [douts] if ctx.outs_stacked else list(douts.unbind()),
        [dlses] if ctx.lses_stacked else list(dlses.unbind()),
        None,
        None,
        None,
    )


class FovealMerge(torch.autograd.Function):
    """The eager path. Autograd does not look inside lists, so the tensors come one by one."""

    @staticmethod
    def forward(ctx: Any, out_tensors: int, options: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, Tensor]:
        inputs: tuple[Any, ...] = (list(tensors[:out_tensors]), list(tensors[out_tensors:]), *options)
        output = _run_forward(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        douts, dlses, *_ = _differentiate(ctx, *grads)
        return None, None, *douts, *dlses


_forward = Operator("merge", _run_forward, _fake_forward, save=_save, backward=_differentiate)
_backward = Operator("merge_backward", _run_backward, _fake_backward)
