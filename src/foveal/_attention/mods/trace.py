"""Record a function by running it on symbolic values.

That takes microseconds, so a plain function is recorded anew in every call, and nothing that it reads can be stale.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._runtime.trees import leaves
from .graph import BOOL, FLOAT, INT, conjunction
from .operations import OPERATIONS
from .values import Recorder, Value, call, name_of, recorder_of, refuse


class Traced(NamedTuple):
    """A function as data, which the call cache and Dynamo can both see into."""

    graph: str
    tensors: tuple[Tensor, ...] = ()
    integers: tuple[int, ...] = ()


def trace(name: str, function: Callable[..., Any], device: torch.device) -> Traced:
    """Record `score_mod` or a mask function, for one call on this device.

    Dynamo can follow this for most functions, but not all: it lacks `~`, and misreads a comparison with a symbolic
    integer. So only functions that are known to do neither are recorded in a compiled graph.
    """
    if not torch.compiler.is_dynamo_compiling():
        return _record(name, function, Recorder(device=device))
    with _PassValuesOn():
        return _record(name, function, Recorder(device=device))


def trace_once(name: str, function: Callable[..., Any]) -> Traced:
    """Record a function for many calls, between which its tensors may change."""
    recorder = _LastingRecorder()
    with _WatchTensors(recorder):
        return _record(name, function, recorder)


def both_masks(one: Traced, other: Traced) -> Traced:
    return Traced(conjunction(one.graph, other.graph), one.tensors + other.tensors, one.integers + other.integers)


def _record(name: str, function: Callable[..., Any], recorder: Recorder) -> Traced:
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    indices = [recorder.node(index, INT) for index in ("b", "h", "q_idx", "kv_idx")]
    is_score = name == "score_mod"
    result = function(recorder.node("score", FLOAT), *indices) if is_score else function(*indices)
    if not isinstance(result, (Value, Tensor, int, float)):
        raise TypeError(f"{name} must return a tensor with no axes, got {type(result).__name__}")
    (result,) = recorder.promoted(result, least=FLOAT if is_score else BOOL)
    if not is_score and result.kind != BOOL:
        raise TypeError(f"{name} must return a boolean, got {result.dtype}")
    tensors, integers = tuple(recorder.tensors), tuple(recorder.integers)
    return Traced(recorder.text(result.number, len(tensors), len(integers)), tensors, integers)


class _PassValuesOn(TorchFunctionMode):
    """Dynamo would not notice a traced value in a tuple of indices."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if recorder_of(*leaves((args, list(kwargs.values())))) is None:
            return function(*args, **kwargs)
        return call(name_of(function), *args, **kwargs)


class _LastingRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[Tensor] = []  # by the function itself, from no captured tensor

    def is_number(self, tensor: Tensor) -> bool:
        return any(tensor is made for made in self.made)


class _WatchTensors(TorchFunctionMode):
    """What a function computes from captured tensors alone would be computed once, and go stale."""

    def __init__(self, recorder: _LastingRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recorder, name = kwargs or {}, self._recorder, name_of(function)
        given = list(leaves((args, list(kwargs.values()))))
        if recorder_of(*given) is not None:
            return call(name, *args, **kwargs)
        captured = [leaf for leaf in given if isinstance(leaf, Tensor) and not recorder.is_number(leaf)]
        if captured and name in OPERATIONS and name != "__getitem__" and all(t.numel() == 1 for t in captured):
            return call(name, *(recorder.operand(arg) if isinstance(arg, Tensor) else arg for arg in args), **kwargs)
        result = function(*args, **kwargs)
        results = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        if not captured:
            recorder.made += results
        elif name in _READS or any(t.untyped_storage() is not captured[0].untyped_storage() for t in results):
            refuse(f"`{name}` on a whole captured tensor, if it is traced only once", "index the tensor first")
        return result


_READS = ("item", "tolist", "numpy", "equal", "__bool__", "__int__", "__float__", "__index__")
