"""The operators behind attention's forward mode and second derivatives.

With x for the operands, J for attention's Jacobian, and H(g) for the Hessian of g . attention(x):

| Operator | Computes | Its gradients, given u | Its tangent |
|---|---|---|---|
| `jvp(x, t)` | attention(x), and J t | of the second: H(u) t for x, and J^T u for t | raises |
| `vjp(x, g)` | J^T g | H(g) u for x, and J u for g | H(g) x' + J^T g' |
| `hvp(x, g, t)` | H(g) t | H(g) u for t; the others raise | raises |

These are total derivatives. The output and the LSE that an operator is given only spare it work, and get no gradient.
A score function's tensors are part of x, but have no tangents. `captured_vjp` and `captured_hvp` give their part.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._runtime import Operator, planned, sum_of_given
from .._runtime.trees import leaves
from . import batching, dispatch, flops
from .captured import fake_gradients, wanted_slots, with_captured
from .checks import check_differentiable, check_lengths
from .problem import BackwardInputs, DualResult, Gradients, Operands, Options, Tangents
from .schema import OWN_ARGUMENTS, arguments, flattened, position_of, save_operands, saved_operands, unflattened

_TANGENTS = "Tensor q_tangent, Tensor k_tangent, Tensor v_tangent, Tensor? bias_tangent, Tensor? sink_tangent"
_INPUTS = "Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor? stats"
_HVP_INPUTS = f"{_TANGENTS}, {_INPUTS}, Tensor out_tangent, Tensor lse_tangent"
_GRADIENTS = "(Tensor, Tensor, Tensor, Tensor?, Tensor?)"
_MOVING = len(Tangents._fields)
_NO_GRADIENTS = Gradients._make([None] * _MOVING)
_NO_THIRD = "attention has no third derivative"
_CONSTANT_TABLES = "the tensors that score_mod has captured take no tangent, and their gradients have no gradient"
_VJP_ARGUMENTS, _HVP_ARGUMENTS = len(BackwardInputs._fields) + 1, _MOVING + 2 + len(DualResult._fields) + 1
# The arguments' checks cannot see that an outer level of a transform wants these gradients.
CONSTANTS = {
    Operands._fields.index(name): f"attention has no gradient of {name}: detach it"
    for name in ("alibi_slopes", "q_descale", "k_descale", "v_descale")
}


def jvp(operands: Operands, options: Options, tangents: Tangents) -> DualResult:
    check_differentiable(operands)
    return DualResult(*_jvp(*flattened(operands, options, *tangents)))


def vjp(operands: Operands, options: Options, inputs: BackwardInputs, bias_grad: bool) -> Gradients:
    """The backward pass, where `inputs` holds the true output and LSE of these operands."""
    check_differentiable(operands)
    return Gradients(*_vjp(*flattened(operands, options, *inputs, bias_grad)))


def hvp(
    operands: Operands, options: Options, tangents: Tangents, dout: Any, dlse: Any, dual: DualResult, bias_grad: bool
) -> Gradients:
    return Gradients(*_hvp(*flattened(operands, options, *tangents, dout, dlse, *dual, bias_grad)))


def captured_vjp(operands: Operands, options: Options, inputs: BackwardInputs, slots: list[int]) -> Any:
    return _captured_vjp(*flattened(operands, options, *inputs, slots))


def captured_hvp(
    operands: Operands, options: Options, tangents: Tangents, dout: Any, dlse: Any, dual: DualResult, slots: list[int]
) -> Any:
    return _captured_hvp(*flattened(operands, options, *tangents, dout, dlse, *dual, slots))


def forward_mode(args: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """The `jvp` rule of the operator `attention`."""
    operands, options, (keep_stats,) = unflattened(args)
    dual = jvp(operands, options, _direction(operands, _operand_tangents(tangents)))
    stats = dual.stats if keep_stats else dual.stats[-1:] if options.max_scores else None
    return (dual.out, dual.lse, stats), (dual.out_tangent, dual.lse_tangent, None)


def _operand_tangents(tangents: tuple[Any, ...]) -> tuple[Any, ...]:
    moving = unflattened(tangents)[0]
    if _any(*leaves(moving.captured)):
        raise NotImplementedError(_CONSTANT_TABLES)
    for name, tangent in zip(Operands._fields[_MOVING:], moving[_MOVING:], strict=True):
        if _any(*leaves(tangent)):
            raise NotImplementedError(f"attention has no forward-mode derivative in {name}: detach it")
    return moving[:_MOVING]


def _direction(operands: Operands, given: tuple[Any, ...]) -> Tangents:
    """One row of zeros stands in for a missing tangent of Q, K or V, so that one kernel serves every case."""
    q, k, v = (
        operand.new_zeros(operand.shape[3]).expand(operand.shape) if tangent is None else tangent
        for operand, tangent in zip(operands[:3], given, strict=False)
    )
    return Tangents(q, k, v, *given[3:])


def _incoming(dout: Any, dlse: Any, out: Tensor, lse: Tensor, stats: Any) -> BackwardInputs:
    return BackwardInputs(torch.zeros_like(out) if dout is None else dout, dlse, out, lse, stats)


def _any(*tensors: Any) -> bool:
    return any(tensor is not None for tensor in tensors)


def _sum(one: Gradients, other: Gradients) -> Gradients:
    return Gradients._make(map(sum_of_given, one, other))


def _by_position(of_operands: Gradients, *of_own: Any) -> tuple[Any, ...]:
    return *of_operands, *[None] * (OWN_ARGUMENTS - _MOVING), *of_own


def _save(ctx: Any, args: tuple[Any, ...], *results: Tensor) -> None:
    operands, ctx.options, own = unflattened(args)
    save_operands(ctx, operands, *[arg for arg in own if not isinstance(arg, bool)], *results)
    ctx.slots = wanted_slots(operands, ctx.options)
    ctx.wanted = {index for index, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad}
    ctx.set_materialize_grads(False)


def _wanted(ctx: Any, first: int) -> Gradients:
    """Which of the five arguments from `first` on need gradients."""
    return Gradients._make(first + index in ctx.wanted for index in range(_MOVING))


@planned
def _run_jvp(*args: Any) -> tuple[Tensor, ...]:
    operands, options, tangents = unflattened(args)
    check_lengths(operands)
    return tuple(dispatch.jvp(operands, options, Tangents(*tangents)))


def _fake_jvp(*args: Any) -> tuple[Tensor, ...]:
    operands, options, tangents = unflattened(args)
    return tuple(dispatch.empty_dual_result(operands, options, Tangents(*tangents)))


def _save_jvp(ctx: Any, args: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
    _save(ctx, args, *results)
    ctx.mark_non_differentiable(DualResult(*results).stats)


def _differentiate_jvp(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    (operands, own), options, grad = saved_operands(ctx), ctx.options, DualResult(*grads)
    tangents, dual = Tangents(*own[:_MOVING]), DualResult(*own[_MOVING:])
    operands_want, tangents_want = _wanted(ctx, 0), _wanted(ctx, OWN_ARGUMENTS)
    of_operands = of_tangents = _NO_GRADIENTS
    if any(operands_want) and _any(grad.out, grad.lse):
        of_operands = vjp(operands, options, _incoming(grad.out, grad.lse, *dual[:3]), operands_want.bias)
    if _any(grad.out_tangent, grad.lse_tangent):
        inputs = _incoming(grad.out_tangent, grad.lse_tangent, *dual[:3])
        if any(operands_want):
            of_operands = _sum(of_operands, hvp(operands, options, tangents, *inputs[:2], dual, operands_want.bias))
        if any(tangents_want):
            of_tangents = vjp(operands, options, inputs, tangents_want.bias)
    of_captured = _captured_gradients_of_jvp(operands, options, tangents, dual, grad, ctx.slots) if ctx.slots else []
    return with_captured(_by_position(of_operands, *of_tangents), _MOVING, operands, ctx.slots, of_captured)


def _captured_gradients_of_jvp(
    operands: Operands, options: Options, tangents: Tangents, dual: DualResult, grad: DualResult, slots: list[int]
) -> list[Any]:
    first = second = [None] * len(slots)
    if _any(grad.out, grad.lse):
        first = captured_vjp(operands, options, _incoming(grad.out, grad.lse, *dual[:3]), slots)
    if _any(grad.out_tangent, grad.lse_tangent):
        dout, dlse, *_ = _incoming(grad.out_tangent, grad.lse_tangent, *dual[:3])
        second = captured_hvp(operands, options, tangents, dout, dlse, dual, slots)
    return list(map(sum_of_given, first, second))


_jvp = Operator(
    "attention_jvp",
    f"{arguments(_TANGENTS)} -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_jvp,
    _fake_jvp,
    save=_save_jvp,
    backward=_differentiate_jvp,
    vmap=batching.jvp_rule,
    flops=flops.jvp,
    refused=CONSTANTS,
    refusal="attention has no forward-mode derivative of a forward-mode derivative: take one of them in reverse mode",
)


@planned
def _run_backward(*args: Any) -> tuple[Tensor | None, ...]:
    operands, options, (*inputs, bias_grad) = unflattened(args)
    check_lengths(operands)
    return tuple(dispatch.backward(operands, options, BackwardInputs(*inputs), bias_grad))


def _fake_gradients(*args: Any) -> tuple[Tensor | None, ...]:
    operands, options, (*_, bias_grad) = unflattened(args)
    return tuple(dispatch.empty_gradients(operands, options, None, bias_grad))


def backward_operator(name: str, **rules: Any) -> Operator:
    schema = f"{arguments(_INPUTS, 'bool bias_grad')} -> {_GRADIENTS}"
    return Operator(
        name, schema, _run_backward, _fake_gradients, vmap=batching.backward_rule, flops=flops.backward, **rules
    )


def _differentiate_vjp(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    if not _any(*grads):
        return ()
    (operands, (dout, dlse, *_)), options, wants = saved_operands(ctx), ctx.options, _wanted(ctx, 0)
    tangents = _direction(operands, grads)
    dual = jvp(operands, options, tangents)
    of_operands = hvp(operands, options, tangents, dout, dlse, dual, wants.bias) if any(wants) else _NO_GRADIENTS
    of_captured = captured_hvp(operands, options, tangents, dout, dlse, dual, ctx.slots) if ctx.slots else []
    gradients = _by_position(of_operands, dual.out_tangent, dual.lse_tangent)
    return with_captured(gradients, _VJP_ARGUMENTS, operands, ctx.slots, of_captured)


def _tangent_of_gradients(
    first: Callable[..., Any], second: Callable[..., Any], args: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Any, tuple[Any, ...]]:
    """The `jvp` rule of `vjp`, given that and `hvp`, or of `captured_vjp`. `which` is their last argument."""
    operands, options, (dout, dlse, *results, which) = unflattened(args)
    moving, incoming = _operand_tangents(tangents), unflattened(tangents)[2][:2]
    gradients = first(operands, options, BackwardInputs(dout, dlse, *results), which)
    by_operands = by_incoming = [None] * len(gradients)
    if _any(*moving):
        direction = _direction(operands, moving)
        by_operands = second(operands, options, direction, dout, dlse, jvp(operands, options, direction), which)
    if _any(*incoming):
        by_incoming = first(operands, options, _incoming(*incoming, *results), which)
    return tuple(gradients), tuple(map(sum_of_given, by_operands, by_incoming))


_vjp = backward_operator(
    "attention_vjp",
    save=lambda ctx, args, _: _save(ctx, args),
    backward=_differentiate_vjp,
    jvp=partial(_tangent_of_gradients, vjp, hvp),
)


@planned
def _run_hvp(*args: Any) -> tuple[Tensor | None, ...]:
    operands, options, own = unflattened(args)
    check_lengths(operands)
    tangents, (dout, dlse, *dual, bias_grad) = Tangents(*own[:_MOVING]), own[_MOVING:]
    return tuple(dispatch.hvp(operands, options, tangents, dout, dlse, DualResult(*dual), bias_grad))


def _differentiate_hvp(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    """This is how `torch.autograd.functional.hvp` gets its result, which is still a second derivative."""
    wants = _wanted(ctx, OWN_ARGUMENTS)
    if not (any(wants) and _any(*grads)):
        return ()
    (operands, own), options = saved_operands(ctx), ctx.options
    tangents, (dout, dlse) = _direction(operands, grads), own[_MOVING : _MOVING + 2]
    dual = jvp(operands, options, tangents)
    return _by_position(_NO_GRADIENTS, *hvp(operands, options, tangents, dout, dlse, dual, wants.bias))


_hvp = Operator(
    "attention_hvp",
    f"{arguments(_HVP_INPUTS, 'bool bias_grad')} -> {_GRADIENTS}",
    _run_hvp,
    _fake_gradients,
    save=lambda ctx, args, _: _save(ctx, args),
    backward=_differentiate_hvp,
    vmap=batching.hvp_rule,
    flops=flops.hvp,
    refused=dict.fromkeys(
        [
            *range(_MOVING),
            OWN_ARGUMENTS + _MOVING,
            OWN_ARGUMENTS + _MOVING + 1,
            position_of("captured", _HVP_ARGUMENTS),
        ],
        _NO_THIRD,
    ),
    refusal=_NO_THIRD,
)


@planned
def _run_captured_vjp(*args: Any) -> list[Tensor]:
    operands, options, (*inputs, slots) = unflattened(args)
    return dispatch.captured_backward(operands, options, BackwardInputs(*inputs), tuple(map(int, slots)))


@planned
def _run_captured_hvp(*args: Any) -> list[Tensor]:
    operands, options, own = unflattened(args)
    tangents, (dout, dlse, *dual, slots) = Tangents(*own[:_MOVING]), own[_MOVING:]
    return dispatch.captured_hvp(operands, options, tangents, dout, dlse, DualResult(*dual), tuple(map(int, slots)))


def _refuse_gradient_of_captured(*_: Any) -> Any:
    raise NotImplementedError(_CONSTANT_TABLES)


def _captured_operator(name: str, inputs: str, run: Callable[..., Any], **rules: Any) -> Operator:
    schema = f"{arguments(inputs, 'int[] slots')} -> Tensor[]"
    rules |= {"backward": _refuse_gradient_of_captured, "vmap": batching.captured_rule}
    return Operator(name, schema, run, fake_gradients, **rules)


_captured_vjp = _captured_operator(
    "attention_captured_backward",
    _INPUTS,
    _run_captured_vjp,
    jvp=partial(_tangent_of_gradients, captured_vjp, captured_hvp),
)
_captured_hvp = _captured_operator("attention_captured_hvp", _HVP_INPUTS, _run_captured_hvp, refusal=_NO_THIRD)
