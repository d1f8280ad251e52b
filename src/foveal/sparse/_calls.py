"""A pattern remembers the plan of each call, so that repeating one costs less than a small kernel takes."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import describe, device_of, is_transformed, planned, recogniser, tf32_allowed
from ._csr import CsrIndices
from ._pattern import Pattern

CALLS_KEPT = 256  # for each pattern

Choice = tuple[planned, tuple[Any, ...]]  # a family of plans, and its arguments after the operands


def remembered(operands: int) -> Callable[[Callable[..., Choice]], Callable[..., Any]]:
    """Turn `choose(*operands, csr, *options)` into a function of the same arguments that runs what it chose."""

    def decorate(choose: Callable[..., Choice]) -> Callable[..., Any]:
        @functools.wraps(choose)
        def call(*args: Any) -> Any:
            tensors = [t if t.stride(-1) == 1 else t.contiguous() for t in args[:operands]]
            csr, options = args[operands], args[operands + 1 :]
            key = _key(choose.__name__, tensors, options)
            found = csr.calls.get(key) or _remember(csr, key, tensors, choose(*tensors, *args[operands:]))
            return found[0].run([*tensors, *found[1]])

        return call

    return decorate


def repeat(name: str, pattern: Any, tensors: tuple[Any, ...], *options: Hashable) -> Tensor | None:
    """The result, if a call just like this one was noted, and so may skip the checks."""
    if is_transformed():
        return None
    try:
        matches, run, schedule = pattern._csr.calls[_quick_key(name, tensors, options)]
    except (KeyError, AttributeError, RuntimeError):  # new, or bad in a way that the checks will name
        return None
    if matches(*tensors) and not (tensors[0].data_ptr() | tensors[-1].data_ptr()) & 15:
        return run(tensors + schedule)
    return None


def noted(out: Tensor, name: str, pattern: Pattern, tensors: tuple[Tensor, ...], *options: Hashable) -> Tensor:
    """Note a call of one or two tensors that has run a plan without gradients, and pass on its result."""
    if not out.requires_grad and (matches := recogniser(*tensors)):
        calls = pattern._csr.calls
        if found := calls.get(_key(name, tensors, options)):
            calls[_quick_key(name, tensors, options)] = matches, found[0].run, tuple(found[1])
    return out


def _quick_key(name: str, tensors: Sequence[Tensor], options: tuple[Hashable, ...]) -> Hashable:
    return name, options, tf32_allowed(), tensors[-1].shape, torch.is_grad_enabled()


def _key(name: str, tensors: Sequence[Tensor], options: tuple[Hashable, ...]) -> Hashable:
    return name, options, tf32_allowed(), *map(describe, tensors)


def _remember(csr: CsrIndices, key: Hashable, tensors: list[Tensor], choice: Choice) -> Any:
    family, rest = choice
    if len(csr.calls) >= CALLS_KEPT:
        csr.calls.clear()
    found = csr.calls[key] = family.plan(device_of(csr.device), *tensors, *rest), [*_tensors_in(rest)]
    return found


def _tensors_in(items: tuple[Any, ...]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, tuple):
            yield from _tensors_in(item)
