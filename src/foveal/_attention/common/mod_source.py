"""Write Triton functions from the graphs of score and mask functions.

Those that run on scores use only their arguments and make no tensor of their own, so Gluon kernels can call them too.
"""

import functools
import hashlib
import inspect
import linecache
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl

from ..mods.derivatives import differentiated
from ..mods.graph import BOOL, FLOAT, INPUTS, INT, Graph, Node
from . import intervals, mod_math

_INDICES = "b, h, q_idx, kv_idx"
_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truncdiv": "//", "truncmod": "%", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
_EXPRESSIONS = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _SYMBOLS.items()},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "exp", "exp2", "log", "log2", "sin", "cos", "erf", "floor")},
    **{op: f"tl.{op}({{0}}, {{1}}, tl.PropagateNan.ALL)" for op in ("minimum", "maximum")},
    **{op: f"{{0}}.to(tl.{op}).to(tl.float32)" for op in ("float16", "bfloat16")},
    "div": "tl.div_rn({0}, {1})",
    "floordiv": "mod_math.floor_div({0}, {1})",
    "floormod": "mod_math.floor_mod({0}, {1})",
    "lshift": "mod_math.shift_left({0}, {1})",
    "rshift": "mod_math.shift_right({0}, {1})",
    "pow": "mod_math.power({0}, {1})",
    "neg": "-{0}",
    "sqrt": "tl.sqrt_rn({0})",
    "tanh": "mod_math.tanh({0}, False)",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "where": "tl.where({0}, {1}, {2})",
    "detach": "{0}",
}
# These serve 16-bit inputs, wherever no comparison or integer depends on the last bits.
_APPROXIMATIONS = {
    "div": "{0} * (1 / {1})",
    "sqrt": "tl.sqrt({0})",
    "log": "mod_math.fast_log2({0}) * (1 / mod_math.LOG2E)",
    "log2": "mod_math.fast_log2({0})",
    "tanh": "mod_math.tanh({0}, True)",
}
_LINEAR = {*INPUTS, "constant", "integer", "cast", "add", "sub", "neg", "abs"}
_INTERVAL_RULES = {op: op for op in ("add", "sub", "mul", "neg", "minimum", "maximum", "lt", "le", "eq", "ne", "where")}
_BOOLEAN_RULES = {"and": "minimum", "or": "maximum", "xor": "ne"}
_DIVISION_RULES = {"floordiv": "quotient", "floormod": "remainder"}


@functools.cache
def score_function(text: str, fast: bool) -> Any:
    """`f(score, b, h, q_idx, kv_idx, captured)` gives the new score, and its first two derivatives by the old one.

    Each broadcasts to the scores' shape. The compiler drops those that a kernel does not use.
    """
    graph, slope, curvature, *_ = differentiated(text)
    results = (graph.result, slope, curvature)
    lines = [*_Writer(graph, fast).lines(results), f"return {', '.join(f'v{index}' for index in results)}"]
    return _jit("score_mod", f"score, {_INDICES}, captured", lines)


@functools.cache
def gradient_function(text: str, slots: tuple[int, ...], fast: bool, of_slope: bool = False) -> Any:
    """`f(score, b, h, q_idx, kv_idx, captured, ds, visible, sums)` adds to the gradients of the tensors in `slots`.

    `ds` is the gradient of the new score or, with `of_slope`, of the function's slope.
    """
    found = differentiated(text)
    writer, loads = _Writer(found.graph, fast), found.by_loads_from(slots, of_slope)
    lines = list(writer.lines([*loads, *loads.values()]))
    lines += [f"g{load} = tl.where(visible, ds * v{slope}, 0.0)" for load, slope in loads.items()]
    relative = [load for load in loads if found.graph.reads_by_distance(load)]
    lines += [_scatter(found.graph, load, slots, f"g{load}") for load in loads if load not in relative]
    if relative:  # A whole diagonal has one address, so it is summed first, and its indices are worked out once.
        lines.append("q_idx, kv_idx = mod_math.on_each_diagonal(q_idx, kv_idx)")
        lines += writer.lines([arg for load in relative for arg in found.graph.nodes[load].args])
        lines += [_scatter(found.graph, load, slots, f"mod_math.diagonal_sums(g{load})") for load in relative]
    return _jit("captured_gradients", f"score, {_INDICES}, captured, ds, visible, sums", lines or ["pass"])


def _scatter(graph: Graph, load: int, slots: tuple[int, ...], values: str) -> str:
    node, offset = graph.nodes[load], "tl.cast(0, tl.int64)"
    for axis, index in enumerate(_clamped(node, [f"v{arg}" for arg in node.args])):
        offset = f"({offset}) * {_tensor(node)}.sizes[{axis}] + {index}"
    has_buckets = any(graph.nodes[index].op not in _LINEAR for index in graph.needed_for(node.args))
    return f"mod_math.scatter_add(sums[{slots.index(node.detail)}], {offset}, {values}, {has_buckets})"


@functools.cache
def mask_function(graph: Graph) -> Any:
    """`f(block, b, h, q_idx, kv_idx, captured)` is True where a score is visible."""
    lines = [*_Writer(graph).lines([graph.result]), f"return v{graph.result}"]
    return _jit("mask_mod", f"block, {_INDICES}, captured", lines)


@functools.cache
def bounds_function(graph: Graph, heads_share_tiles: bool, as_interval: str = "block") -> Any:
    """`f(block, b, h, q_idx, kv_idx, captured)` gives the interval of the mask in each of some tiles.

    `block` is an interval, and each index a scalar or (tiles, positions). What depends on only the queries or only
    the keys is computed for each position, which is cheap. Intervals take over where the two sides meet.

    The index that `as_interval` names is an interval too. The result is then looser, but costs the same for any range.
    """
    query_side = {"q_idx", "h"} if heads_share_tiles else {"q_idx"}
    inputs, needed, writer = graph.inputs(), graph.needed_for([graph.result]), _Writer(graph)
    given = {"block", as_interval}
    mixed = [i for i in needed if inputs[i] & given or ("kv_idx" in inputs[i] and inputs[i] & query_side)]
    used = {graph.result}.union(*(graph.nodes[index].args for index in mixed)) - set(mixed)
    lines = list(writer.lines(used))
    for index in sorted({*used, *mixed}):
        if (kind := graph.nodes[index].kind) != FLOAT:
            interval = f"intervals.span(v{index})" if index in used else writer.interval(index)
            lines.append(f"r{index} = {_in_range(interval, kind)}")
    return _jit("mask_bounds", f"block, {_INDICES}, captured", [*lines, f"return r{graph.result}"])


class _Writer:
    """Node `i` has its value in `vi`, and its interval in `ri`."""

    def __init__(self, graph: Graph, fast: bool = False) -> None:
        self.graph, self.nodes, self.inputs = graph, graph.nodes, graph.inputs()
        discrete = (index for index, node in enumerate(graph.nodes) if node.kind != FLOAT or node.op == "floor")
        self.exact = set(graph.needed_for(discrete) if fast else range(len(graph.nodes)))

    def lines(self, results: Iterable[int]) -> Iterator[str]:
        for index in self.graph.needed_for(results):
            yield f"v{index} = {self.expression(index, [f'v{arg}' for arg in self.nodes[index].args])}"

    def expression(self, index: int, args: list[str]) -> str:
        node = self.nodes[index]
        if node.op in INPUTS:
            return f"tl.cast({node.op}, {_type(node.kind)})"
        if node.op == "constant":
            number = f"float({str(node.constant)!r})" if node.kind == FLOAT else int(node.constant)
            return f"tl.cast({number}, {_type(node.kind)})"
        if node.op == "integer":
            return f"captured.integers[{int(node.detail)}]"
        if node.op == "cast":
            return f"{args[0]}.to({_type(node.kind)})"
        if node.op == "load":
            return self._load(node, args)
        if node.op in _DIVISION_RULES and (divisor := self._positive_divisor(node)):
            return self._by_constant(node, args, divisor)
        approximate = index not in self.exact and node.op in _APPROXIMATIONS
        return (_APPROXIMATIONS if approximate else _EXPRESSIONS)[node.op].format(*args)

    def interval(self, index: int) -> str:
        node = self.nodes[index]
        args, kinds = [f"r{arg}" for arg in node.args], [self.nodes[arg].kind for arg in node.args]
        if FLOAT in kinds:
            return "intervals.unknown()"
        if node.op == "cast" or node.op in INPUTS:
            return args[0] if args else node.op
        rules = {**_INTERVAL_RULES, "abs": "absolute", **(_BOOLEAN_RULES if node.kind == BOOL else {})}
        if node.op in _DIVISION_RULES and self._positive_divisor(node) in range(1, 2**31):
            rules = _DIVISION_RULES
        if node.op in rules:
            return f"intervals.{rules[node.op]}({', '.join(args)})"
        value = self.expression(index, [f"{arg}[0].to({_type(kind)})" for arg, kind in zip(args, kinds, strict=True)])
        return f"intervals.point({value}, {' & '.join(f'({arg}[0] == {arg}[1])' for arg in args)})"

    def _load(self, node: Node, args: list[str]) -> str:
        """The indices that vary least are added first, so that fewer additions are made for each score."""
        indices, tensor = _clamped(node, args), _tensor(node)
        axes = sorted(range(len(args)), key=lambda axis: len(self.inputs[node.args[axis]] & {"q_idx", "kv_idx"}))
        address = "".join(f" + {indices[axis]} * {tensor}.strides[{axis}]" for axis in axes)
        return f"tl.load({tensor}.base{address}).to({_type(node.kind)})"

    def _positive_divisor(self, node: Node) -> int:
        divisor = self.nodes[node.args[1]]
        return max(divisor.constant, 0) if divisor.op == "constant" else 0

    def _by_constant(self, node: Node, args: list[str], divisor: int) -> str:
        divides = node.op == "floordiv"
        if divisor & (divisor - 1) == 0:
            return f"{args[0]} >> {divisor.bit_length() - 1}" if divides else f"{args[0]} & {divisor - 1}"
        if node.kind == INT and self._is_natural(self.nodes[node.args[0]]):
            return f"({args[0]}.to(tl.uint32) {'//' if divides else '%'} {divisor}).to(tl.int32)"
        return _EXPRESSIONS[node.op].format(*args)

    def _is_natural(self, node: Node) -> bool:
        if node.op in _DIVISION_RULES and self._positive_divisor(node):
            return node.op == "floormod" or self._is_natural(self.nodes[node.args[0]])
        return node.op in INPUTS


def _type(kind: str) -> str:
    return "tl.int1" if kind == BOOL else f"tl.{kind}"


def _tensor(load: Node) -> str:
    return f"captured.tensors[{int(load.detail)}]"


def _clamped(load: Node, indices: list[str]) -> list[str]:
    return [f"mod_math.clamp_index({index}, {_tensor(load)}.sizes[{axis}])" for axis, index in enumerate(indices)]


def _in_range(interval: str, kind: str) -> str:
    if kind == BOOL:
        return f"intervals.as_boolean({interval})"
    limits = torch.iinfo(getattr(torch, kind))
    return f"intervals.within({interval}, {max(limits.min, 1 - 2**31)}, {min(limits.max, 2**31 - 1)})"


def _jit(stem: str, parameters: str, lines: list[str]) -> Any:
    """Triton's cache on disk sees only the name of a function in a kernel's config, so the name holds a hash."""
    text = f"({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    name = f"{stem}_{hashlib.sha256((text + _helpers()).encode()).hexdigest()[:24]}"
    source, path = f"def {name}{text}", f"<foveal {name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    scope = {"__name__": __name__, "tl": tl, "mod_math": mod_math, "intervals": intervals}
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name])


@functools.cache
def _helpers() -> str:
    return "".join(map(inspect.getsource, (mod_math, intervals, mod_math.tanh.fn)))
