"""The graph of a score or mask function: scalar operations, in the order in which they run.

An operator takes a graph as text, so an exported program needs nothing of the process that traced it. Users store that
text: a change to what it means needs a new VERSION, and a migration in `parse`.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..._runtime.torch_internals import constant_to_dynamo

VERSION = 1

BOOL, INT, LONG, FLOAT, DOUBLE = "bool", "int32", "int64", "float32", "float64"
KINDS = (BOOL, "uint8", "int8", "int16", INT, LONG, FLOAT, DOUBLE)  # in the order of promotion
FLOATS = (FLOAT, DOUBLE)
HALVES = ("float16", "bfloat16")  # These are no kinds, but operations that round an fp32 value.
COMPARISONS = ("lt", "le", "eq", "ne")
DIVISIONS = ("floordiv", "floormod", "truncdiv", "truncmod")

# What the input `block` holds: what a block mask says of the block in which a score lies.
EMPTY, PARTIAL, FULL = range(3)
INDICES = ("b", "h", "q_idx", "kv_idx")
INPUTS = ("score", *INDICES, "block")
# The numbers that a call passes. A `real` is the two words of an fp64, in consecutive slots, the low one first.
PASSED = ("integer", "real")


class Node(NamedTuple):
    op: str
    kind: str  # one of KINDS; the arguments have already been cast
    args: tuple[int, ...] = ()  # earlier nodes
    detail: Any = None  # a constant's repr, or the slot of a passed number or of a `load`'s tensor

    @property
    def constant(self) -> Any:
        number = float(self.detail) if self.kind in FLOATS else int(self.detail)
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

    def loads(self) -> list[int]:
        """The loads that the result is computed from."""
        return [index for index in self.needed_for([self.result]) if self.nodes[index].op == "load"]

    def inputs(self) -> list[frozenset[str]]:
        """For each node, the inputs on which it depends."""
        found: list[frozenset[str]] = []
        for node in self.nodes:
            found.append(frozenset({node.op} & set(INPUTS)).union(*(found[arg] for arg in node.args)))
        return found

    def operations_per_score(self) -> int:
        """Count the operations that run for each score.

        The others depend on only the query or only the key, so a tile's rows or columns share them.
        """
        inputs = self.inputs()
        return sum(
            "score" in inputs[index] or {"q_idx", "kv_idx"} <= inputs[index] for index in self.needed_for([self.result])
        )

    def reads_by_distance(self, load: int) -> bool:
        """Return whether a load's indices depend on the query and the key, but only through `q_idx - kv_idx`."""
        growth: list[float] = []  # of each node, when both grow by one; NaN if that is no constant
        for node in self.nodes:
            growth.append(_growth(node, [growth[arg] for arg in node.args]))
        return growth[load] == 0 and self.inputs()[load] >= {"q_idx", "kv_idx"}

    def reads(self, name: str) -> bool:
        return name in self.inputs()[self.result]

    def computes_with(self, name: str) -> bool:
        """Return whether an input reaches the result other than through a comparison."""
        found: list[bool] = []
        for node in self.nodes:
            found.append(node.op == name or (node.kind != BOOL and any(found[arg] for arg in node.args)))
        return found[self.result]


def _growth(node: Node, args: list[float]) -> float:
    if node.op in INPUTS:
        return {"q_idx": 1, "kv_idx": 1, "score": math.nan}.get(node.op, 0)
    if all(arg == 0 for arg in args) or (node.op in COMPARISONS and args[0] == args[1]):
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

    def copy(self, graph: Graph, replacement: Callable[[Node], int | None]) -> int:
        """Add a graph's nodes, and return the number of its result. `replacement` may give another node for each."""
        numbers: list[int] = []
        for node in graph.nodes:
            node = node._replace(args=tuple(numbers[arg] for arg in node.args))
            numbers.append(self.add(*node) if (number := replacement(node)) is None else number)
        return numbers[graph.result]

    def graph(self, result: int, tensors: int, integers: int) -> Graph:
        return Graph(tuple(map(Node._make, self._numbers)), result, tensors, integers)

    def text(self, result: int, tensors: int, integers: int) -> str:
        return _text((tuple(self._numbers), result, tensors, integers))


@constant_to_dynamo
@functools.lru_cache(1024)
def _text(graph: tuple[Any, ...]) -> str:
    return json.dumps((VERSION, *graph), separators=(",", ":"))


@functools.lru_cache(1024)
def parse(text: str) -> Graph:
    """Read a graph of this release or of an earlier one."""
    version, nodes, *numbers = json.loads(text if is_versioned(text) else f"[0,{text[1:]}")
    if version > VERSION:
        raise ValueError(f"this score or mask function was saved by a later release of foveal, in format {version}")
    parsed = (Node(op, KINDS[KINDS.index(kind)], tuple(map(int, args)), detail) for op, kind, args, detail in nodes)
    graph = Graph(tuple(parsed), *map(int, numbers))
    return graph if version else _migrated(graph)


def is_versioned(text: str) -> bool:
    """Return whether the text begins with its version. That of release 0.2.0 begins with its nodes."""
    return not text.startswith("[[")


def _migrated(graph: Graph) -> Graph:
    """Bring a graph of release 0.2.0 up to date. Its indices had 32 bits, and it wrote `softplus` without `log1p`."""
    builder = _Widener(lambda node: LONG if node.op in INDICES else node.kind)

    def replacement(node: Node) -> int:
        if node.op == "log" and (total := builder.nodes[node.args[0]]).op == "add":
            term, one = (builder.nodes[arg] for arg in total.args)
            if term.op == "exp" and (one.op, one.detail) == ("constant", "1.0"):
                node = Node("log1p", node.kind, total.args[:1])
        return builder.widen(node)

    return builder.graph(builder.copy(graph, replacement), graph.tensors, graph.integers)


@functools.lru_cache(1024)
def with_doubles(graph: Graph, score: bool, tensors: tuple[bool, ...]) -> Graph:
    """Return the graph for a call whose score and tensors are fp64 or not. A trace takes the score for fp32."""

    def kind_of(node: Node) -> str:
        if node.op == "load":
            return DOUBLE if tensors[node.detail] else node.kind
        # A cast to the score's dtype was traced as one to fp32.
        is_score = node.op == "score" or (node.op == "cast" and builder.nodes[node.args[0]].kind == DOUBLE)
        from_number = node.op == "cast" and builder.nodes[node.args[0]].op == "real"
        return DOUBLE if score and is_score and node.kind == FLOAT and not from_number else node.kind

    builder = _Widener(kind_of)
    result = builder.copy(graph, builder.widen)
    if graph.nodes[graph.result].kind != BOOL:
        result = builder.as_kind(result, DOUBLE if score else FLOAT)
    return builder.graph(result, graph.tensors, graph.integers)


class _Widener(Builder):
    """Copies a graph with wider inputs, loads or casts, and promotes whatever is computed from them."""

    def __init__(self, kind_of: Callable[[Node], str]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._kind_of = kind_of

    def add(self, op: str, kind: str, args: tuple[int, ...] = (), detail: Any = None) -> int:
        number = super().add(op, kind, args, detail)
        self.nodes[number : number + 1] = [Node(op, kind, args, detail)]
        return number

    def widen(self, node: Node) -> int:
        if node.op == "cast":
            kind = self._kind_of(node)
            return node.args[0] if self.nodes[node.args[0]].kind == kind else self.add("cast", kind, node.args)
        if node.op in ("load", *HALVES) or not node.args:
            return self.add(*node._replace(kind=self._kind_of(node)))
        first = node.op == "where"
        kind = max((self.nodes[arg].kind for arg in node.args[first:]), key=KINDS.index)
        args = (*node.args[:first], *(self.as_kind(arg, kind) for arg in node.args[first:]))
        return self.add(node.op, BOOL if node.op in COMPARISONS else kind, args)

    def as_kind(self, number: int, kind: str) -> int:
        node = self.nodes[number]
        if node.kind == kind:
            return number
        if node.op == "constant" and (node.kind, kind) in ((INT, LONG), (FLOAT, DOUBLE)):
            return self.add("constant", kind, (), node.detail)
        if (node.op, node.kind, kind) == ("cast", FLOAT, DOUBLE):  # It was promoted, and need not pass through fp32.
            return self.as_kind(node.args[0], kind)
        return self.add("cast", kind, (number,))


@functools.lru_cache(1024)
def joint_mask(mask_mod: str, block_mod: str, has_blocks: bool) -> Graph:
    """One graph for `mask_mod` and for a block mask, whose own function applies in its partial blocks alone.

    With no blocks, that function applies everywhere.
    """
    builder, tensors, integers = Builder(), 0, 0

    def include(text: str) -> int:
        nonlocal tensors, integers
        graph, firsts = parse(text), {"load": tensors, **dict.fromkeys(PASSED, integers)}
        tensors, integers = tensors + graph.tensors, integers + graph.integers
        return builder.copy(
            graph, lambda node: builder.add(*node[:3], node.detail + firsts[node.op]) if node.op in firsts else None
        )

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
