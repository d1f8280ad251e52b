"""The way of a call's functions and block mask into its records, where they are checked, and out again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.checks import INTEGERS, check_tensor
from ..problem import Operands, Options
from .api import Blocks, blocks_of, traced
from .graph import Graph, joint_mask, parse

BLOCK_MULTIPLE = 16


def with_functions(
    operands: Operands, options: Options, score_mod: Any, mask_mod: Any, block_mask: Any, over_cache: bool
) -> tuple[Operands, Options]:
    device = operands.q.device
    blocks = blocks_of(block_mask, device)
    functions = {
        "score_mod": traced("score_mod", score_mod, device),
        "mask_mod": traced("mask_mod", mask_mod, device),
        "block_mod": None if blocks is None else blocks.mask_mod,
    }
    for name, function in functions.items():
        if function is not None:
            for tensor in function.tensors:
                label = "block_mask's mask_mod" if name == "block_mod" else name
                _check_listed(f"each tensor that {label} captures", tensor, (tensor.dtype,), device)
            operands = operands._replace(captured=[*(operands.captured or ()), *function.tensors] or None)
            fields: Any = {name: function.graph, "integers": [*(options.integers or ()), *function.integers] or None}
            options = options._replace(**fields)
    if blocks is not None:
        operands = operands._replace(block_mask=_checked_lists(blocks, operands))
        options = options._replace(block_shape=_checked_shape(blocks, operands, over_cache))
    return operands, options


def _check_listed(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    """The dispatcher does not look into optional lists, so a wrapper in one would reach the kernels with no memory."""
    check_tensor(name, tensor, dtypes, device)
    if hasattr(tensor, "__tensor_flatten__"):
        raise TypeError(f"{name} must be a plain tensor, got a {type(tensor).__name__}")


def _checked_lists(blocks: Blocks, operands: Operands) -> list[Tensor]:
    """With a batch axis and a head axis each."""
    lists = []
    for index, tensor in enumerate(blocks.lists):
        _check_listed("each tensor of block_mask", tensor, INTEGERS, operands.q.device)
        for _ in range(3 + index % 2 - tensor.ndim):
            tensor = tensor.unsqueeze(0)
        lists.append(tensor)
    shape = tuple(lists[0].shape)
    for index, tensor in enumerate(lists):
        if tensor.ndim != 3 + index % 2 or tuple(tensor.shape[:3]) != shape:
            shapes = [tuple(tensor.shape) for tensor in blocks.lists]
            raise ValueError(f"block_mask's tensors must all start with (batch, heads, rows of blocks), got {shapes}")
    full = (operands.sequences, operands.q.shape[2])
    if (shape[0] != 1 and shape[0] != full[0]) or (shape[1] != 1 and shape[1] != full[1]):
        raise ValueError(f"block_mask must broadcast to (sequences, heads) = {full}, got {shape[:2]}")
    return lists


def _checked_shape(blocks: Blocks, operands: Operands, over_cache: bool) -> list[int]:
    (rows, columns), (queries, keys) = blocks.block_size, blocks.lengths
    if rows <= 0 or columns <= 0 or rows % BLOCK_MULTIPLE != 0 or columns % BLOCK_MULTIPLE != 0:
        raise ValueError(f"block_mask's BLOCK_SIZE must divide by {BLOCK_MULTIPLE}, got {blocks.block_size}")
    wrong_queries = operands.cu_seqlens_q is None and queries != operands.q.shape[1]
    keys_are_known = not over_cache and operands.cu_seqlens_k is None and operands.page_table is None
    if wrong_queries or (keys_are_known and keys != operands.key_positions):
        lengths = (operands.q.shape[1], operands.key_positions)
        raise ValueError(f"block_mask was made for lengths {blocks.lengths}, but q and k have {lengths}")
    if operands.block_mask[0].shape[2] * rows < queries:
        raise ValueError(f"block_mask has too few rows of blocks for {queries} queries")
    return [rows, columns, keys]


def check_captured(operands: Operands) -> None:
    """Every index is clamped to its axis, in 32 bits. This is left until a call is planned, as lengths are."""
    for tensor in operands.captured or ():
        if not all(0 < size < 2**31 for size in tensor.shape):
            raise ValueError(f"a function cannot index a tensor of shape {tuple(tensor.shape)}")


class Function(NamedTuple):
    """A graph, with its share of what a call has captured."""

    graph: Graph
    tensors: list[Any]
    integers: list[int]


def score_function(operands: Operands, options: Options) -> Function | None:
    if not options.score_mod:
        return None
    graph = parse(options.score_mod)
    return Function(graph, (operands.captured or [])[: graph.tensors], (options.integers or [])[: graph.integers])


def mask_function(operands: Operands, options: Options) -> Function | None:
    """`mask_mod` and the block mask together."""
    if not options.has_mask_function:
        return None
    graph = joint_mask(options.mask_mod, options.block_mod, bool(options.block_shape))
    tensors, integers = operands.captured or [], options.integers or []
    return Function(graph, tensors[len(tensors) - graph.tensors :], integers[len(integers) - graph.integers :])
