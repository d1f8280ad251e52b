"""Recognise the mask functions that transformers composes, and translate them to foveal's options."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils


class Rule(NamedTuple):
    left: int | None = None
    right: int | None = None
    chunk: int | None = None
    sequence_ids: Tensor | None = None  # (batch, length): which packed sequence each token belongs to


def rule_of(function: Callable[..., Any], hints: dict[str, Any]) -> Rule | None:
    """Return None for a function that is not recognised. `hints` are the mask function's other arguments."""
    if torch.compiler.is_compiling() and function not in _PLAIN:
        return _from_hints(hints)  # the compiler cannot look inside a closure
    fields = _rule_fields(function)
    return None if fields is None else Rule(**fields)


_PLAIN = (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function)


def _rule_fields(function: Callable[..., Any]) -> dict[str, Any] | None:
    if function is masking_utils.causal_mask_function:
        return {"right": 0}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return None
    factory = function.__qualname__.partition(".")[0]
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    match factory, dict(zip(function.__code__.co_freevars, cells, strict=True)):
        case "and_masks", {"mask_functions": parts}:
            return _intersection([_rule_fields(part) for part in parts])
        case "sliding_window_overlay", {"sliding_window": size}:
            return {"left": size - 1}
        case "sliding_window_bidirectional_overlay", {"sliding_window": size}:
            return {"left": size, "right": size}
        case "chunked_overlay", {"chunk_size": size}:  # chunks start after the left padding, as in foveal
            return {"chunk": size}
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids}:
            return {"sequence_ids": ids}
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:  # this changes no distance
            return _rule_fields(inner)
    return None


def _intersection(parts: list[dict[str, Any] | None]) -> dict[str, Any] | None:
    fields: dict[str, Any] = {}
    for part in parts:
        if part is None or fields.keys() & part.keys():
            return None
        fields |= part
    return fields


def _from_hints(hints: dict[str, Any]) -> Rule | None:
    """Infer the rule from `allow_is_*_skip`, which transformers sets only for a plain window or plain chunks."""
    size, config = hints.get("local_size"), hints.get("config")
    is_window = size == getattr(config, "sliding_window", None)
    if size is None or is_window == (size == getattr(config, "attention_chunk_size", None)):
        return None
    if hints.get("allow_is_causal_skip"):
        return Rule(size - 1, 0) if is_window else Rule(right=0, chunk=size)
    return Rule(size, size) if is_window and hints.get("allow_is_bidirectional_skip") else None
