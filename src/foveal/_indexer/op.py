"""The indexer as PyTorch operators, with its backends and its derivative.

Each operator takes Q, K and the tensors that place the sequences, and then the fields of its own record.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._attention.checks import check_lengths, filled
from .._attention.problem import Operands, Options, scatter_dtype
from .._runtime import (
    Backend,
    Device,
    KernelTooLargeError,
    Operator,
    backend_for,
    fast_path,
    planned,
    triton_unsupported_reasons,
)
from .._runtime.batching import one_by_one
from .._runtime.placeholder import plan_of
from .._runtime.torch_internals import is_deterministic
from .problem import IndexerProblem, Rule, Softmax, choice_like, score_dtype

MOST_HEADS = 128  # that score one list
WIDEST_HEAD = 256
LONGEST_BLOCK = 128

_LAYOUT = ("cu_seqlens_q", "cu_seqlens_k", "q_lengths", "k_lengths", "k_start", "page_table")
_OPERANDS = ", ".join(["Tensor q, Tensor k", *(f"Tensor? {name}" for name in _LAYOUT)])
_RULE = (
    "Tensor? weights, Tensor? first, Tensor? stop, Tensor? key_mask, SymInt key_block, SymInt local_blocks, "
    "bool causal, bool relu"
)
_FEATURES = frozenset({*_LAYOUT, *Rule._field_defaults, *Softmax._field_defaults})


def _triton_limits(problem: IndexerProblem, device: Device) -> Iterator[str]:
    yield from triton_unsupported_reasons(device)
    q, k = problem.operands.q, problem.operands.k
    if q.dtype == torch.float64:
        yield "has no fp64"
    if device.interpreted and q.dtype == torch.bfloat16:
        yield "has no bf16 arithmetic in Triton's interpreter"
    if problem.options.key_block > LONGEST_BLOCK:
        yield f"takes blocks of up to {LONGEST_BLOCK} keys"
    if isinstance(problem.options, Rule) and (q.shape[2] > MOST_HEADS * k.shape[2] or q.shape[3] > WIDEST_HEAD):
        yield f"scores a list with up to {MOST_HEADS} heads of dim {WIDEST_HEAD}"
    if problem.needs_ordered_sums:
        yield "adds up the gradient of k in any order"


# Each has the passes `select`, `backward` and `weigh`.
BACKENDS: tuple[Backend[IndexerProblem], ...] = (
    Backend(
        name="triton",
        module=f"{__package__}.plans",
        launches_kernels=True,
        features=_FEATURES,
        limits=_triton_limits,
        priority=lambda problem, device: 1 if device.torch_device.type == "cuda" else -1,
    ),
    Backend(name="torch", module=f"{__package__}.torch", launches_kernels=False, features=_FEATURES),
)


def select(operands: Operands, rule: Rule, count: int, with_scores: bool) -> tuple[Tensor, Tensor, Tensor]:
    return _select(*_flattened(operands), *rule, count, with_scores)


def weigh(operands: Operands, softmax: Softmax) -> Tensor:
    return _weigh(*_flattened(operands), *softmax)


def _flattened(operands: Operands) -> tuple[Any, ...]:
    return operands.q, operands.k, *[getattr(operands, name) for name in _LAYOUT]


def _unflattened(args: tuple[Any, ...]) -> tuple[Operands, tuple[Any, ...]]:
    """Return the operands, and the arguments that follow them."""
    q, k, *others = args
    return Operands(q, k, k, **dict(zip(_LAYOUT, others, strict=False))), tuple(others[len(_LAYOUT) :])


def _has_no_scores(operands: Operands) -> bool:
    return 0 in (*operands.q.shape, *operands.k.shape, operands.sequences, operands.key_positions)


def _run(name: str, problem: IndexerProblem, fake: Any, *args: Any) -> Any:
    """Add a pass to the plan. If its kernels do not fit the card's shared memory, it runs in PyTorch."""
    args = (problem.operands, problem.options, *args)
    try:
        with plan_of(args).attempt():
            return backend_for(BACKENDS, problem).run(name, fake, *args)
    except KernelTooLargeError:
        return backend_for(BACKENDS, problem, "torch").run(name, fake, *args)


def _selection(args: tuple[Any, ...]) -> tuple[Operands, Rule, int, bool]:
    operands, (*rule, count, with_scores) = _unflattened(args)
    return operands, Rule(*rule), count, with_scores


@planned
def _run_select(*args: Any) -> tuple[Tensor, ...]:
    operands, rule, count, with_scores = call = _selection(args)
    check_lengths(operands, Options(1.0))
    if count == 0 or _has_no_scores(operands):
        blanks = zip(choice_like(*call), (-1, -math.inf, -1), strict=True)
        return tuple(filled(operands.q, shape, blank, dtype) for (shape, dtype), blank in blanks)
    return tuple(_run("select", IndexerProblem(operands, rule), _empty_choice, count, with_scores))


def _empty_choice(operands: Operands, *others: Any) -> tuple[Tensor, ...]:
    return tuple(operands.q.new_empty(shape, dtype=dtype) for shape, dtype in choice_like(operands, *others))


def _save(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, Tensor, Tensor]) -> None:
    operands, rule, *_ = _selection(args)
    ctx.relu = rule.relu
    ctx.save_for_backward(*_flattened(operands), rule.weights, outputs[2 if rule.key_block > 1 else 0])


def _differentiate(ctx: Any, _: Any, dscores: Tensor, *__: Any) -> tuple[Any, ...]:
    dq, dk, dweights = _gradients(*ctx.saved_tensors, dscores, ctx.relu)
    return dq, dk, *[None] * len(_LAYOUT), dweights


@fast_path
def _gradients(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _backward(*args)


@planned
def _run_backward(*args: Any) -> tuple[Tensor, ...]:
    """Return the gradients of Q, K and the weights. Without weights, the last is that of weights of one."""
    operands, (weights, keys, dscores, relu) = _unflattened(args)
    if keys.shape[3] == 0 or _has_no_scores(operands):
        return tuple(filled(operands.q, shape, 0, dtype) for shape, dtype in _gradients_like(operands, weights))
    rule, k = Rule(weights, relu=relu), operands.k
    dk = filled(k, k.shape, 0, scatter_dtype(k.dtype, k.device))
    problem = IndexerProblem(operands, rule, bool(is_deterministic()))
    dq, dweights = _run("backward", problem, lambda *_: _empty_gradients(*args, of_k=False), keys, dscores, dk)
    return dq, dk.to(k.dtype), dweights


def _gradients_like(operands: Operands, weights: Tensor | None) -> list[tuple[Any, torch.dtype]]:
    q, k = operands.q, operands.k
    return [(q.shape, q.dtype), (k.shape, k.dtype), (q.shape[:3], (q if weights is None else weights).dtype)]


def _empty_gradients(*args: Any, of_k: bool = True) -> tuple[Tensor, ...]:
    operands, (weights, *_) = _unflattened(args)
    wanted = _gradients_like(operands, weights)[:: 1 if of_k else 2]
    return tuple(operands.q.new_empty(shape, dtype=dtype) for shape, dtype in wanted)


def _weighing(args: tuple[Any, ...]) -> tuple[Operands, Softmax]:
    operands, others = _unflattened(args)
    return operands, Softmax(*others)


@planned
def _run_weigh(*args: Any) -> Tensor:
    operands, softmax = _weighing(args)
    check_lengths(operands, Options(1.0))
    if softmax.key_indices.shape[3] == 0 or _has_no_scores(operands):
        return filled(operands.q, softmax.key_indices.shape, 0, score_dtype(operands.q.dtype))
    return _run("weigh", IndexerProblem(operands, softmax), _empty_weights)


def _empty_weights(operands: Operands, softmax: Softmax) -> Tensor:
    return operands.q.new_empty(softmax.key_indices.shape, dtype=score_dtype(operands.q.dtype))


_select = Operator(
    "select_keys",
    f"({_OPERANDS}, {_RULE}, SymInt count, bool with_scores) -> (Tensor, Tensor, Tensor)",
    _run_select,
    lambda *args: _empty_choice(*_selection(args)),
    save=_save,
    backward=_differentiate,
    vmap=one_by_one,
)
_backward = Operator(
    "select_keys_backward",
    f"({_OPERANDS}, Tensor? weights, Tensor keys, Tensor dscores, bool relu) -> (Tensor, Tensor, Tensor)",
    _run_backward,
    _empty_gradients,
    vmap=one_by_one,
)
_weigh = Operator(
    "key_weights",
    f"({_OPERANDS}, Tensor lse, Tensor key_indices, float scale, float softcap, SymInt key_block, bool causal)"
    " -> Tensor",
    _run_weigh,
    lambda *args: _empty_weights(*_weighing(args)),
    vmap=one_by_one,
)
