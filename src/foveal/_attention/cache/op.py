"""Appending and attending as one PyTorch operator, so that a call which cannot run writes nothing."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from ..._runtime import Operator, device_of, triton_unsupported_reasons
from .. import dispatch
from ..choice import required_backend
from ..op import PROBLEM_SCHEMA, unpacked
from ..problem import FP8, Operands, Options
from .backends import torch as portable
from .checks import with_room
from .records import NewTokens, queries_advance

_SCHEMA = (
    f"({PROBLEM_SCHEMA.replace('Tensor k, Tensor v,', 'Tensor(a!) k, Tensor(b!) v,')}, "
    "Tensor new_k, Tensor new_v, Tensor lengths, Tensor? cu_seqlens_new, "
    "Tensor? cos, Tensor? sin, Tensor? rotary_start, bool interleaved) -> (Tensor, Tensor)"
)


def append_and_attend(operands: Operands, options: Options, new: NewTokens, interleaved: bool) -> tuple[Tensor, Tensor]:
    return _operator(*operands, *options, *new, interleaved)


def _run(*args: Any) -> tuple[Tensor, Tensor]:
    operands, options = unpacked(args)
    new = with_room(operands, NewTokens._make(args[-1 - len(NewTokens._fields) : -1]))
    q, k_cache, v_cache = operands[:3]
    if options.backend:
        required_backend(dispatch.explanation(operands._replace(k_lengths=new.lengths), options), options)
    appender = portable if options.backend == "torch" else _appender(q.device, k_cache.dtype, bool(options.backend))
    rotated, ends = appender.append(operands, new, args[-1], queries_advance(options))
    torch.autograd.graph.increment_version((k_cache, v_cache))
    out, lse, _ = dispatch.forward(
        operands._replace(q=q if rotated is None else rotated, k_lengths=ends), options, False
    )
    return out, lse


@functools.cache
def _appender(place: torch.device, dtype: torch.dtype, kernels_named: bool) -> Any:
    device = device_of(place)
    lacks_dtype = dtype == torch.float64 or (dtype == FP8 and 0 < device.capability < 89)
    if lacks_dtype or triton_unsupported_reasons(device) or (device.interpreted and not kernels_named):
        return portable
    return importlib.import_module(".backends.triton", __package__)


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    operands, _ = unpacked(args)
    out = operands.q.new_empty(operands.out_shape, dtype=operands.out_dtype)
    return out, operands.q.new_empty(operands.lse_shape, dtype=operands.lse_dtype)


_operator = Operator("attention_with_cache", _run, _fake, schema=_SCHEMA, mutates=("k", "v"))
