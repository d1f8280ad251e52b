"""The gradients of a score function's tensors, on their way between autograd and the operators.

An operator is given the `slots` in `Operands.captured` whose gradients are wanted, and returns a list of just those.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .mods.functions import score_function
from .problem import Operands, Options
from .schema import position_of, unflattened


def wanted_slots(operands: Operands, options: Options) -> list[int]:
    """Only a score function's tensors have gradients."""
    function = score_function(operands, options)
    return [] if function is None else [slot for slot, tensor in enumerate(function.tensors) if tensor.requires_grad]


def with_captured(
    gradients: Sequence[Any], own: int, operands: Operands, slots: list[int], found: Sequence[Any]
) -> tuple[Any, ...]:
    """Add `found` to the gradients of an operator that has so many arguments of its own."""
    by_slot = dict(zip(slots, found, strict=True))
    others = [None] * (position_of("captured", own) - len(gradients))
    return *gradients, *others, [by_slot.get(slot) for slot in range(len(operands.captured or ()))]


def fake_gradients(*args: Any) -> list[Tensor]:
    operands, _, (*_, slots) = unflattened(args)
    return [operands.captured[slot].new_empty(operands.captured[slot].shape) for slot in slots]
