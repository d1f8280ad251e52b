"""Recognise a call by its structure: all that its arguments hold but sizes, strides, integers and addresses."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .checks import is_autocasting
from .codegen import Namespace, tuple_of
from .placeholder import Placeholder
from .plan import Plan
from .sizes import Size, SizeTrace
from .torch_internals import is_deterministic, matmul_precision, static_guard, tensor_guard
from .trees import rebuilt

MISS = object()
_CONSTANTS = frozenset({type(None), bool, float, str, torch.dtype})

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class ComparedByIdentity:
    """An immutable argument whose plans hold for that object alone, and are dropped with it."""


class UncacheableError(Exception):
    """An argument is of a type that cannot be recognised again, or is itself part of a trace."""


def structure_key(value: Any) -> Hashable:
    """Return a key that all calls of one structure share."""
    kind = type(value)
    if kind in _CONSTANTS:
        return value
    if kind is int:
        return int
    if isinstance(value, Tensor) and kind is not Placeholder:
        return value.dtype, value.ndim
    if isinstance(value, ComparedByIdentity):
        return id(value)
    return (kind, *map(structure_key, _children(value)))


def inputs_of(value: Any) -> list[Any]:
    """Return the tensors in a value, and the objects that are compared by identity."""
    if isinstance(value, (Tensor, ComparedByIdentity)):
        return [value]
    return (
        [] if type(value) is int or type(value) in _CONSTANTS else [x for c in _children(value) for x in inputs_of(c)]
    )


def _children(value: Any) -> Any:
    """Return the items of a value that is plain data. Any other object may act on state that no guard sees."""
    kind = type(value)
    if kind is tuple or kind is list:
        return value
    if not callable(value):
        if kind.__base__ is tuple and hasattr(kind, "_make"):
            return value
        if dataclasses.is_dataclass(kind) and kind.__module__.startswith("foveal."):
            return [getattr(value, field.name) for field in dataclasses.fields(value)]
    raise UncacheableError


@dataclasses.dataclass(slots=True)
class Bound:
    """A plan's binding to some sizes, and what recognises them without reading them into Python."""

    binding: Any
    guard: Callable[..., bool] | None = None  # of the tensors; it is made when the sizes recur
    scalars: tuple[Any, ...] = ()  # the integers, the alignments and the aliases


class Bindings:
    """The sizes that the calls of one structure have had."""

    __slots__ = ("by_sizes", "last")

    def __init__(self) -> None:
        self.by_sizes: dict[Hashable, Bound] = {}
        self.last: Bound | None = None  # if its sizes had been seen before

    def clear(self) -> None:
        self.by_sizes.clear()
        self.last = None


def matcher_of(args: Args, kwargs: Kwargs, bindings: Bindings, unbound: Callable[..., Any]) -> Callable[..., Any]:
    """Return `replay(args, kwargs)`, which gives MISS for a call of another structure.

    Otherwise it looks up the call's sizes in `bindings` and runs what it finds, or else returns
    `unbound(sizes, inputs, args, kwargs)`. Sizes and inputs are in the order in which `traced_arguments` reads these
    very arguments, in whatever order a later call gives its keywords.

    Most calls have the sizes of the last, and one guard in C++ tests those in a fifth of the time of a look-up.
    """
    names = Namespace()
    name, miss = names.name, names.name(MISS, "miss")
    lines = [f"if len(args) != {len(args)} or len(kwargs) != {len(kwargs)}: return {miss}"]
    modes, guards, sizes, scalars, inputs = _mode_guards(names, inputs_of((args, *kwargs.values()))), [], [], [], []
    tensors: list[str] = []

    def add_scalar(source: str) -> None:
        sizes.append(source)
        scalars.append(source)

    def visit_all(variable: str, values: Any, source: str) -> None:
        variables = [f"{variable}_{i}" for i in range(len(values))]
        lines.append(f"{tuple_of(variables)} = {source}")
        for child, value in zip(variables, values, strict=True):
            visit(child, value)

    def visit(variable: str, value: Any) -> None:
        kind = name(type(value), type(value).__name__)
        if isinstance(value, Tensor):
            guards.append(f"{name(tensor_guard(value), 'guard')}({variable})")
            sizes.extend([f"{variable}.shape", f"{variable}.stride()"])
            add_scalar(f"({variable}_at := {variable}.data_ptr()) & 15")
            if value.ndim >= 3:
                add_scalar(f"{variable}_at == {tensors[-1]}_at" if tensors else "False")
            tensors.append(variable)
            inputs.append(variable)
        elif isinstance(value, ComparedByIdentity):
            lines.append(f"if {variable} is not {name(weakref.ref(value))}() or {variable} is None: return {miss}")
            inputs.append(variable)
        elif type(value) is int:
            lines.append(f"if type({variable}) is not int: return {miss}")
            add_scalar(variable)
        elif type(value) in (float, str):
            lines.append(f"if type({variable}) is not {kind} or {variable} != {name(value)}: return {miss}")
            if value == 0:  # The two zeros are equal. Most are the very object that was seen, which costs no call.
                sign = f"{name(math.copysign, 'copysign')}(1, {variable}) != {math.copysign(1, value)}"
                lines.append(f"if {variable} is not {name(value)} and {sign}: return {miss}")
        elif type(value) in _CONSTANTS:
            lines.append(f"if {variable} is not {name(value)}: return {miss}")
        elif isinstance(value, (tuple, list)):
            lines.append(f"if type({variable}) is not {kind} or len({variable}) != {len(value)}: return {miss}")
            visit_all(variable, value, variable)
        else:
            lines.append(f"if type({variable}) is not {kind}: return {miss}")
            visit_all(variable, _children(value), tuple_of(f"{variable}.{f.name}" for f in dataclasses.fields(value)))

    visit_all("a", args, "args")
    visit_all("k", kwargs.values(), tuple_of(f"kwargs.get({keyword!r}, {miss})" for keyword in kwargs))
    seen, each_tensor = name(bindings, "bindings"), ", ".join(tensors)
    run = f"binding = bound.binding; return binding[0](binding, {', '.join(inputs)})"
    lines += [
        f"if not ({' and '.join(modes)}): return {miss}",
        f"if (bound := {seen}.last) and bound.guard({each_tensor}) and bound.scalars == {tuple_of(scalars)}: {run}",
        f"if not ({' and '.join(guards)}): return {miss}",
        f"sizes = {tuple_of(sizes)}",
        f"if (bound := {name(bindings.by_sizes.get, 'find')}(sizes)) is None:",
        f"    {seen}.last = None",
        f"    return {name(unbound, 'unbound')}(sizes, {tuple_of(inputs)}, args, kwargs)",
        "if bound.guard is None:",
        f"    bound.scalars, bound.guard = {tuple_of(scalars)}, {name(static_guard)}({each_tensor})",
        f"{seen}.last = bound",
        run,
    ]
    return names.function("replay", ["args", "kwargs"], lines)


def _mode_guards(names: Namespace, inputs: list[Any]) -> list[str]:
    """Return tests of the global settings that host code may read, but for those that a tensor's guard covers."""
    tensors = [tensor for tensor in inputs if isinstance(tensor, Tensor)]
    settings: list[tuple[Any, ...]] = [(torch.is_grad_enabled,), (is_deterministic,)]
    if any(tensor.dtype == torch.float32 and tensor.ndim > 1 for tensor in tensors):
        settings.append((matmul_precision,))
    if is_autocasting(tensors[0]):
        settings.append((torch.get_autocast_dtype, tensors[0].device.type))
    return [
        f"{names.name(read)}({', '.join(map(repr, args))}) == {names.name(read(*args))}" for read, *args in settings
    ]


def traced_arguments(plan: Plan, trace: SizeTrace | None, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, list[Any]]:
    """Put placeholders for the arguments' tensors, and list the inputs. With a trace, sizes are symbolic."""
    targets: list[str] = []
    inputs: list[Any] = []
    addresses: list[int] = []

    def symbolic(trace: SizeTrace, value: Any, variable: str) -> Any:
        if isinstance(value, int):
            return Size(trace, variable, value)
        return tuple(symbolic(trace, size, f"{variable}_{axis}") for axis, size in enumerate(value))

    def read(value: Any) -> Any:
        if trace is None:
            return value if isinstance(value, int) else tuple(value)
        size = symbolic(trace, value, f"x{len(targets)}")
        targets.append(size.name if type(size) is Size else tuple_of(part.name for part in size))
        return size

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            shape, strides, misalignment = read(value.shape), read(value.stride()), read(value.data_ptr() & 15)
            aliases = value.ndim >= 3 and read(bool(addresses) and addresses[-1] == value.data_ptr())
            addresses.append(value.data_ptr())
            buffer = plan.input(shape, strides, value.dtype, misalignment=misalignment, aliases_previous=aliases)
            inputs.append(Placeholder(plan, buffer, value.device, value.requires_grad))
            return inputs[-1]
        if isinstance(value, ComparedByIdentity):
            inputs.append(value)
        elif type(value) is int:
            return read(value)
        elif isinstance(value, (tuple, list)):
            return rebuilt(value, map(visit, value))
        elif type(value) not in _CONSTANTS:
            return dataclasses.replace(
                value, **{f.name: visit(getattr(value, f.name)) for f in dataclasses.fields(value)}
            )
        return value

    args = visit(args)
    kwargs = {keyword: visit(value) for keyword, value in kwargs.items()}
    if trace is not None:
        trace.lines.append(f"{tuple_of(targets)} = sizes")
    return args, kwargs, inputs
