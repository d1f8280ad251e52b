"""The graph of a score or mask function: scalar operations, in the order in which they run.

An operator takes a graph as text, so an exported program needs nothing of the process that traced it.
"""

import functools
import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..._runtime.torch_internals import constant_to_dynamo

BOOL, INT, LONG, FLOAT = "bool", "int32", "int64", "float32"
KINDS = (BOOL, "uint8", "int8", "int16", INT, LONG, FLOAT)  # in the order of promotion

# What the input `block` holds: what a block mask says of the block in which a score lies.
EMPTY, PARTIAL, FULL = range(3)
INPUTS = ("score", "b", "h", "q_idx", "kv_idx", "block")


class Node(NamedTuple):
    op: str
    kind: str  # one of KINDS; the arguments have already been cast
    args: tuple[int, ...] = ()  # earlier nodes
    detail: Any = None  # a constant's repr, or the slot of an `integer` or of a `load`'s tensor

    @property
    def constant(self) -> Any:
        number = float(self.detail) if self.kind == FLOAT else int(self.detail)
        return bool(number) if self.kind == BOOL else number


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    result: int
    tensors: int  # how many it captures
    integers: int

    def needed_for(self, results: Iterable[int]) -> list[int]:
        """These nodes and all that they are computed from, in order."""
        needed = set(results)
        for index in reversed(range(len(self.nodes))):
            if index in needed:
                needed.update(self.nodes[index].args)
        return sorted(needed)

    def inputs(self) -> list[frozenset[str]]:
        """For each node, the inputs on which it depends."""
        found: list[frozenset[str]] = []
        for node in self.nodes:
            found.append(frozenset({node.op} & set(INPUTS)).union(*(found[arg] for arg in node.args)))
        return found

    def operations_per_score(self) -> int:
        """The others depend on only the query or only the key, so a tile's rows or columns share them."""
        inputs = self.inputs()
        return sum(
            "score" in inputs[index] or {"q_idx", "kv_idx"} <= inputs[index] for index in self.needed_for([self.result])
        )

    def reads_by_distance(self, load: int) -> bool:
        """Whether a load's indices depend on the query and the key, but only through `q_idx - kv_idx`."""
        growth: list[float] = []  # of each node, when both grow by one; NaN if that is no constant
        for node in self.nodes:
            growth.append(_growth(node, [growth[arg] for arg in node.args]))
        return growth[load] == 0 and self.inputs()[load] >= {"q_idx", "kv_idx"}

    def reads(self, name: str) -> bool:
        return name in self.inputs()[self.result]


def _growth(node: Node, args: list[float]) -> float:
    if node.op in INPUTS:
        return {"q_idx": 1, "kv_idx": 1, "score": math.nan}.get(node.op, 0)
    if all(arg == 0 for arg in args) or (node.op in ("lt", "le", "eq", "ne") and args[0] == args[1]):
        return 0
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}.get(node.op)
    if signs is None or node.kind not in (INT, LONG):
        return math.nan
    return sum(sign * arg for sign, arg in zip(signs, args, strict=True))


class Builder:
    """Collects nodes. One that is added twice is kept once."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._numbers: dict[tuple[Any, ...], int] = {node: index for index, node in enumerate(nodes)}

    def add(self, op: str, kind: str, args: tuple[int, ...] = (), detail: Any = None) -> int:
        return self._numbers.setdefault((op, kind, args, detail), len(self._numbers))

    def graph(self, result: int, tensors: int, integers: int) -> Graph:
        return Graph(tuple(map(Node._make, self._numbers)), result, tensors, integers)

    def text(self, result: int, tensors: int, integers: int) -> str:
        return _text((tuple(self._numbers), result, tensors, integers))


@constant_to_dynamo
@functools.lru_cache(1024)
def _text(graph: tuple[Any, ...]) -> str:
    return json.dumps(graph, separators=(",", ":"))


@functools.lru_cache(1024)
def parse(text: str) -> Graph:
    nodes, *numbers = json.loads(text)
    parsed = (Node(op, KINDS[KINDS.index(kind)], tuple(map(int, args)), detail) for op, kind, args, detail in nodes)
    return Graph(tuple(parsed), *map(int, numbers))


@functools.lru_cache(1024)
def joint_mask(mask_mod: str, block_mod: str, has_blocks: bool) -> Graph:
    """One graph for `mask_mod` and for a block mask, whose own function applies in its partial blocks alone.

    With no blocks, that function applies everywhere.
    """
    builder, tensors, integers = Builder(), 0, 0

    def include(text: str) -> int:
        nonlocal tensors, integers
        graph = parse(text)
        numbers: list[int] = []
        for op, kind, args, detail in graph.nodes:
            slot = detail + tensors if op == "load" else detail + integers if op == "integer" else detail
            numbers.append(builder.add(op, kind, tuple(numbers[arg] for arg in args), slot))
        tensors, integers = tensors + graph.tensors, integers + graph.integers
        return numbers[graph.result]

    def block_exceeds(state: int) -> int:
        return builder.add("lt", BOOL, (builder.add("constant", INT, (), repr(state)), builder.add("block", INT)))

    rules = [include(mask_mod)] if mask_mod else []
    if has_blocks:
        rules.append(block_exceeds(EMPTY))
    if block_mod:
        rule = include(block_mod)
        rules.append(builder.add("or", BOOL, (block_exceeds(PARTIAL), rule)) if has_blocks else rule)
    return builder.graph(functools.reduce(lambda a, b: builder.add("and", BOOL, (a, b)), rules), tensors, integers)


@constant_to_dynamo
def conjunction(one: str, other: str) -> str:
    """The graph of two mask functions that must both hold."""
    return _text(joint_mask(one, other, False))
