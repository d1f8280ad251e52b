"""The symbolic scalars on which a function is run to record it, and PyTorch's rules for their types."""

import numbers
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from .graph import BOOL, FLOAT, INT, KINDS, LONG, Builder

OPERATIONS: dict[str, Callable[..., Any]] = {}  # by PyTorch's name: see operations.py

_KINDS = {getattr(torch, kind): kind for kind in KINDS} | dict.fromkeys(
    (torch.float16, torch.bfloat16, torch.float64), FLOAT
)
_RANKS = {kind: rank for rank, kind in enumerate(KINDS)}
_LIBRARIES = (str(Path(__file__).parent), str(Path(torch.__file__).parent))


class UncompilableError(TypeError):
    """A score or mask function did something that a kernel cannot."""


def refuse(what: str, advice: str = "") -> NoReturn:
    """Raise an error that names the user's line."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    place = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
    raise UncompilableError(f"a score or mask function cannot use {what} ({place}){advice and ': ' + advice}")


def kind_of(dtype: Any) -> str:
    return _KINDS.get(dtype) or refuse(f"the dtype {dtype}")


class Recorder(Builder):
    """The graph of one call of a function, and what that call has captured."""

    def __init__(self, nodes: Any = (), device: torch.device | None = None) -> None:
        super().__init__(nodes)
        self.device = device or torch.device("cpu")
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []

    def node(self, op: str, kind: str, *args: "Value", detail: Any = None) -> "Value":
        return Value(self, self.add(op, kind, tuple([arg.number for arg in args]), detail), kind)

    def constant(self, number: Any, kind: str) -> "Value":
        if torch.compiler.is_dynamo_compiling():  # It may have made the number symbolic.
            number = torch.fx.experimental.symbolic_shapes.guard_scalar(number)
        if kind not in (BOOL, FLOAT) and not _fits(int(number), kind):
            refuse(f"{number} as {kind}")
        value = float(number) if kind == FLOAT else int(bool(number) if kind == BOOL else number)
        return self.node("constant", kind, detail=repr(value))

    def integer(self, number: int) -> "Value":
        """An int32 that the kernel is passed, so that a new length or offset compiles nothing."""
        self.integers.append(number)
        return self.node("integer", INT, detail=len(self.integers) - 1)

    def load(self, tensor: Tensor, *indices: "Value") -> "Value":
        slot = next((slot for slot, known in enumerate(self.tensors) if known is tensor), len(self.tensors))
        self.tensors[slot : slot + 1] = [tensor]
        return self.node("load", kind_of(tensor.dtype), *indices, detail=slot)

    def is_number(self, tensor: Tensor) -> bool:
        """Whether a tensor with no axes is read now. Kernels cannot read the host's memory."""
        return tensor.is_cpu and self.device.type != "cpu" and not tensor.requires_grad

    def operand(self, value: Any) -> Any:
        """A Value or a Python number."""
        if type(value) in (Value, int, float, bool):
            return value
        if isinstance(value, Tensor) and value.numel() == 1:
            if self.is_number(value):
                return self.constant(value.item(), kind_of(value.dtype))
            return self.load(value, *[self.constant(0, INT)] * value.ndim)
        if isinstance(value, (Tensor, Row)):
            refuse("a tensor that still has axes", "give it an index for each axis")
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        refuse(f"a {type(value).__name__} as a number")

    def cast(self, value: Any, kind: str, passed: bool = False) -> "Value":
        """With `passed`, a Python integer is an argument of the kernel and not a constant in it."""
        value = self.operand(value)
        if type(value) is not Value:
            if not (passed and kind in (INT, LONG) and _fits(value, INT)):
                return self.constant(value, kind)
            value = self.integer(int(value))
        if value.kind == kind:
            return value
        if kind == BOOL:
            return self.node("ne", BOOL, value, self.constant(0, value.kind))
        return self.node("cast", kind, value)

    def promoted(self, *values: Any, least: str = BOOL, passed: bool = False) -> list["Value"]:
        """The values in their common type, which is at least `least`."""
        operands = [self.operand(value) for value in values]
        kinds = {least, *[value.kind for value in operands if type(value) is Value]}
        kind = "int16" if {"uint8", "int8"} <= kinds else BOOL
        kind = max(kind, *kinds, key=_RANKS.__getitem__)
        for value in operands:
            if type(value) is float:
                kind = FLOAT
            elif type(value) is int and kind != FLOAT and (kind == BOOL or not _fits(value, kind)):
                kind = INT if kind != BOOL and _fits(value, INT) else LONG
        return [self.cast(value, kind, passed) for value in operands]


def _fits(number: int, kind: str) -> bool:
    low, high = _RANGES[kind]
    return low <= number <= high


_RANGES = {kind: (torch.iinfo(getattr(torch, kind)).min, torch.iinfo(getattr(torch, kind)).max) for kind in KINDS[1:-1]}


def recorder_of(*values: Any) -> Any:
    """The recorder of the first traced value, or None."""
    for value in values:
        if type(value) is Value or type(value) is Row:
            return value.recorder
    return None


def name_of(function: Any) -> str:
    return "Tensor.where" if function is Tensor.where else function.__name__


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    operation = OPERATIONS.get(name) or refuse(f"`{name}`", "foveal cannot compile that operation")
    try:
        return operation(*args, **kwargs)
    except UncompilableError:
        raise
    except TypeError:
        refuse(f"`{name}` with these arguments")


class Value:
    """Stands for a tensor with no axes. operations.py gives it PyTorch's operators and methods."""

    __slots__ = ("kind", "number", "recorder")
    __hash__ = object.__hash__
    __array_ufunc__ = None  # NumPy's scalars then leave the operation to this class.
    shape, ndim = torch.Size(), 0

    def __init__(self, recorder: Recorder, number: int, kind: str) -> None:
        self.recorder, self.number, self.kind = recorder, number, kind

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.kind)

    @property
    def device(self) -> torch.device:
        return self.recorder.device

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(name_of(function), *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return lambda *args, **kwargs: call("Tensor.where" if name == "where" else name, self, *args, **kwargs)

    def __bool__(self) -> NoReturn:
        refuse("`if`, `and`, `or`, `not`, `min` or `max` on a traced value", "use torch.where, &, |, ~ or clamp")

    def __index__(self) -> NoReturn:
        refuse("a traced value as a Python number", "use PyTorch's functions, and index tensors and not lists")

    __int__ = __float__ = __index__


class Row:
    """A captured tensor that has indices for only its first axes, as in `table[h][q_idx]`."""

    def __init__(self, recorder: Recorder, tensor: Tensor, indices: tuple[Value, ...] = ()) -> None:
        self.recorder, self.tensor, self.indices = recorder, tensor, indices

    def __getitem__(self, index: Any) -> Any:
        indices = (*self.indices, *map(self._index, index if isinstance(index, tuple) else (index,)))
        if len(indices) > self.tensor.ndim:
            refuse(f"{len(indices)} indices for a tensor of shape {tuple(self.tensor.shape)}")
        if len(indices) < self.tensor.ndim:
            return Row(self.recorder, self.tensor, indices)
        return self.recorder.load(self.tensor, *indices)

    def __iter__(self) -> Any:
        return (self[index] for index in range(self.tensor.shape[len(self.indices)]))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(f"`{name}` on a tensor that still has axes", "give it an index for each axis")

    def _index(self, index: Any) -> Value:
        (value,) = self.recorder.promoted(index, least=INT, passed=True)
        if value.kind == FLOAT or getattr(index, "dtype", None) in (torch.bool, torch.uint8):
            refuse("an index that is not a signed integer")
        return value
