"""Find the classes of sizes that a call can fall into, and compile the kernels of each, without running any.

The guards of a trace tell in microseconds whether other sizes share its plan. So the search can try far more sizes than
it traces, and knows none of the backends' thresholds. It tries a coarse grid. Wherever it meets a new class, it
also follows each axis in fine steps, which finds the narrow classes between the grid's points.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .codegen import Namespace, tuple_of
from .device import device_of
from .matcher import Kwargs, traced_arguments
from .plan import Plan
from .replay import Bind, bind_of
from .sizes import Size, SizeTrace

COARSE, FINE = 1.6, 1.05  # the ratio of one size to the one before it

Point = tuple[int, ...]


def compile_call(call: Callable[[Kwargs], Any], arguments: Kwargs) -> frozenset[Any]:
    """Plan `call` on placeholders for these arguments, and return its compiled kernels."""
    tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
    if not tensors:
        call(arguments)  # Its own checks say what is wrong.
    plan = Plan(device_of(tensors[0].device))
    with torch.no_grad():
        call(traced_arguments(plan, None, (), arguments)[1])
    return frozenset(plan.compile() if plan.launches and not plan.device.interpreted else ())


def compile_size_classes(
    call: Callable[[Point, Kwargs], Any], arguments: Kwargs, axes: Sequence[range]
) -> frozenset[Any]:
    """Return the compiled kernels of `call(sizes, arguments)` for all sizes on these axes.

    `call` gets symbolic sizes, and placeholders to resize. It raises ValueError for sizes that do not go together.
    """
    classes: list[Bind] = []  # the most recently met first
    kernels: frozenset[Any] = frozenset()

    def compile_class(point: Point) -> frozenset[Any]:
        trace = SizeTrace()
        sizes: Any = tuple(Size(trace, f"x{axis}", size) for axis, size in enumerate(point))
        trace.lines.append(f"{tuple_of(size.name for size in sizes)} = sizes")
        try:
            return compile_call(functools.partial(call, sizes), arguments)
        except ValueError:
            return frozenset()
        finally:
            classes.insert(0, bind_of(trace, Namespace(), ()))

    def is_known(point: Point) -> bool:
        for index, guards in enumerate(classes):
            if guards(point) is not None:
                classes.insert(0, classes.pop(index))
                return True
        return False

    searches: list[Iterable[Point]] = [itertools.product(*(_steps(axis, COARSE) for axis in axes))]
    while searches:
        for point in itertools.filterfalse(is_known, searches.pop()):
            kernels |= compile_class(point)
            searches.append(_lines_through(point, axes))
    return kernels


def resize(tensor: Any, *sizes: int) -> None:
    """Give a placeholder's first axes these sizes. Axes that lay end to end still do."""
    old_shape, old_strides = tensor.shape, tensor.stride()
    shape, strides = (*sizes, *old_shape[len(sizes) :]), list(old_strides)
    for axis in reversed(range(len(sizes) - 1)):
        if old_strides[axis] == old_shape[axis + 1] * old_strides[axis + 1]:
            strides[axis] = shape[axis + 1] * strides[axis + 1]
    tensor.buffer = replace(tensor.buffer, shape=shape, raw_strides=tuple(strides))


def _lines_through(point: Point, axes: Sequence[range]) -> Iterator[Point]:
    for index, axis in enumerate(axes):
        yield from ((*point[:index], size, *point[index + 1 :]) for size in _steps(axis, FINE))


def _steps(axis: range, ratio: float) -> Iterator[int]:
    size = axis[0]
    while size < axis[-1]:
        yield size
        size = max(size + 1, int(size * ratio))
    yield axis[-1]
