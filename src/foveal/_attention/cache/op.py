"""Appending and attending as one PyTorch operator, so that a call which cannot run writes nothing."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime import Operator, backend_for, call_eagerly, planned
from ..._runtime.torch_internals import increment_version
from .. import dispatch
from ..checks import check_lengths
from ..problem import Operands, Options
from ..schema import arguments, flattened, unflattened
from .backends import BACKENDS
from .checks import with_room
from .problem import Append, NewTokens, queries_advance

_ARGUMENTS = arguments(
    "Tensor new_k, Tensor new_v, Tensor lengths, Tensor? cu_seqlens_new, "
    "Tensor? cos, Tensor? sin, Tensor? rotary_start, bool interleaved"
).replace("Tensor k, Tensor v,", "Tensor(a!) k, Tensor(b!) v,")


def append_and_attend(operands: Operands, options: Options, new: NewTokens) -> tuple[Tensor, Tensor]:
    return _operator(*flattened(operands, options, *new))


@planned
def _run(*args: Any) -> tuple[Tensor, Tensor]:
    operands, options, own = unflattened(args)
    check_lengths(operands)
    new = with_room(operands, NewTokens(*own))
    backend = backend_for(BACKENDS, Append(operands, options, new))
    rotated, ends = backend.run("append", _empty_appended, operands, new, queries_advance(options))
    filled = operands._replace(q=operands.q if rotated is None else rotated, k_lengths=ends)
    out, lse, _ = dispatch.forward(filled, options._replace(overfull=not operands.k.is_cpu), False)
    call_eagerly(increment_version, (operands.k, operands.v))
    return out, lse


def _empty_appended(operands: Operands, new: NewTokens, advance: bool) -> tuple[Tensor | None, Tensor]:
    q = operands.q
    return None if new.cos is None else q.new_empty(q.shape), q.new_empty((operands.sequences,), dtype=torch.int32)


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    operands, options, _ = unflattened(args)
    return dispatch.empty_result(operands, options, False)[:2]


_operator = Operator("attention_with_cache", f"{_ARGUMENTS} -> (Tensor, Tensor)", _run, _fake)
