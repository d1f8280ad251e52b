"""Attention as PyTorch operators: schemas, fake kernels and the backward formula."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import Operator
from . import dispatch
from .checks import check_differentiable
from .problem import Gradients, Incoming, Operands, Options

_OPERANDS = len(Operands._fields)
_PROBLEM = _OPERANDS + len(Options._fields)
_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool", str: "str"}
PROBLEM_SCHEMA = ", ".join(
    [f"Tensor{'?' if name in Operands._field_defaults else ''} {name}" for name in Operands._fields]
    + [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Options.__annotations__.items()]
)


def attend(operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    """The output and the LSE, both differentiable."""
    training = False
    if torch.is_grad_enabled():
        for operand in operands[: len(Gradients._fields)]:
            training = training or (operand is not None and operand.requires_grad)
    if training:
        check_differentiable(operands)
    out, lse, _ = _forward(*operands, *options, training)
    return out, lse


def in_public_layout(operands: Operands, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Packed results have no batch axis."""
    return (out, lse) if operands.cu_seqlens_q is None else (out.squeeze(0), lse.squeeze(0))


def attend_backward(operands: Operands, options: Options, incoming: Incoming, bias_grad: bool = False) -> Gradients:
    return Gradients(*_backward(*operands, *options, *incoming, bias_grad))


def unpacked(args: tuple[Any, ...]) -> tuple[Operands, Options]:
    return Operands._make(args[:_OPERANDS]), Options._make(args[_OPERANDS:_PROBLEM])


def _run_forward(*args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    return dispatch.forward(*unpacked(args), args[-1])


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    operands, _ = unpacked(args)
    lse = operands.q.new_empty(operands.lse_shape, dtype=operands.lse_dtype)
    stats = lse.new_empty((2, *lse.shape)) if args[-1] else None
    return operands.q.new_empty(operands.out_shape, dtype=operands.out_dtype), lse, stats


def _run_backward(*args: Any) -> tuple[Tensor | None, ...]:
    return tuple(dispatch.backward(*unpacked(args), Incoming._make(args[_PROBLEM:-1]), args[-1]))


def _fake_backward(*args: Any) -> tuple[Tensor | None, ...]:
    q, k, v, bias, sink_logits = args[: len(Gradients._fields)]
    return tuple(
        None if t is None else t.new_empty(t.shape) for t in (q, k, v, bias if args[-1] else None, sink_logits)
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.options = Options._make(inputs[_OPERANDS:_PROBLEM])
    ctx.save_for_backward(*inputs[:_OPERANDS], *output)
    ctx.set_materialize_grads(False)
    if output[2] is not None:
        ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    *saved, out, lse, stats = ctx.saved_tensors
    incoming = Incoming(torch.zeros_like(out) if dout is None else dout, dlse, out, lse, stats)
    bias_grad = ctx.needs_input_grad[Operands._fields.index("bias")]
    gradients = attend_backward(Operands._make(saved), ctx.options, incoming, bias_grad)
    return (*gradients, *[None] * (_PROBLEM + 1 - len(gradients)))


_forward = Operator(
    "attention",
    _run_forward,
    _fake_forward,
    save=_save,
    backward=_differentiate,
    schema=f"({PROBLEM_SCHEMA}, bool keep_stats) -> (Tensor, Tensor, Tensor?)",
)
_backward = Operator(
    "attention_backward",
    _run_backward,
    _fake_backward,
    schema=f"({PROBLEM_SCHEMA}, Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor? stats, bool bias_grad)"
    " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)",
)
