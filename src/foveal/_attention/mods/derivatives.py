"""The derivatives of a score function, as more nodes of its graph.

They are taken in forward mode, so the branch that a `where` leaves out cannot make them NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .graph import FLOAT, Graph, parse
from .operations import where
from .values import Recorder, Value

# The partial derivative by each argument, from the result and the arguments.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1.0 / b, -y / b),
    "truncmod": lambda y, a, b: (1.0, (y - a) / b),
    "pow": lambda y, a, b: (where(b == 0.0, 0.0, b * a ** (b - 1.0)), where(a == 0.0, 0.0, y * a.log())),
    "minimum": lambda y, a, b: (_share(b, a), _share(a, b)),
    "maximum": lambda y, a, b: (_share(a, b), _share(b, a)),
    "neg": lambda y, x: (-1.0,),
    "abs": lambda y, x: (x.sign(),),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * math.log(2),),
    "log": lambda y, x: (1.0 / x,),
    "log2": lambda y, x: (math.log2(math.e) / x,),
    "sqrt": lambda y, x: (0.5 / y,),
    "tanh": lambda y, x: (1.0 - y * y,),
    "sigmoid": lambda y, x: (y - y * y,),
    "sin": lambda y, x: (x.cos(),),
    "cos": lambda y, x: (-x.sin(),),
    "erf": lambda y, x: ((-x * x).exp() * (2 / math.sqrt(math.pi)),),
    "float16": lambda y, x: (1.0,),
    "bfloat16": lambda y, x: (1.0,),
    "floor": lambda y, x: (None,),
    "detach": lambda y, x: (None,),
}


class Differentiated(NamedTuple):
    """A score function's graph, whose result is the new score. The numbers are nodes of it."""

    graph: Graph
    slope: int  # the first derivative by the score
    curvature: int  # the second
    by_load: dict[int, int]  # for each load that the result varies with, the derivative by the loaded value
    slope_by_load: dict[int, int]  # likewise for the slope

    @property
    def has_unit_slope(self) -> bool:
        return self.graph.nodes[self.slope] == ("constant", FLOAT, (), "1.0")

    def by_loads_from(self, slots: tuple[int, ...], of_slope: bool = False) -> dict[int, int]:
        """The derivatives of the result, or of the slope, by the loads from these tensors."""
        derivatives = self.slope_by_load if of_slope else self.by_load
        return {load: node for load, node in derivatives.items() if self.graph.nodes[load].detail in slots}


@functools.lru_cache(1024)
def differentiated(text: str) -> Differentiated:
    graph = parse(text)
    recorder = Recorder(graph.nodes)

    def derivative(of: int, by: int) -> int | None:
        found = _tangent(recorder, recorder.graph(of, 0, 0), by)
        return None if found is None else recorder.cast(found, FLOAT).number

    score, zero = recorder.add("score", FLOAT), recorder.constant(0, FLOAT).number
    slope = derivative(graph.result, score)
    curvature = None if slope is None else derivative(slope, score)
    loads = [index for index, node in enumerate(graph.nodes) if (node.op, node.kind) == ("load", FLOAT)]
    by_load = {load: found for load in loads if (found := derivative(graph.result, load)) is not None}
    first, second = (zero if number is None else number for number in (slope, curvature))
    slope_by_load = {load: found for load in loads if (found := derivative(first, load)) is not None}
    return Differentiated(recorder.graph(*graph[1:]), first, second, by_load, slope_by_load)


def _tangent(recorder: Recorder, graph: Graph, by: int) -> Any:
    """The derivative of the graph's result by one of its nodes: a Value, a float, or None for zero."""
    values = [Value(recorder, index, node.kind) for index, node in enumerate(graph.nodes)]
    tangents: dict[int, Any] = {by: 1.0}
    for index in graph.needed_for([graph.result]):
        node = graph.nodes[index]
        if node.kind != FLOAT or not any(arg in tangents for arg in node.args):
            continue
        if node.op == "where":
            tangents[index] = where(values[node.args[0]], *(tangents.get(arg, 0.0) for arg in node.args[1:]))
            continue
        partials = _PARTIALS[node.op](values[index], *(values[arg] for arg in node.args))
        pairs = zip(partials, map(tangents.get, node.args), strict=True)
        if terms := [_product(a, b) for a, b in pairs if a is not None and b is not None]:
            tangents[index] = sum(terms[1:], terms[0])
    return tangents.get(graph.result)


def _product(a: Any, b: Any) -> Any:
    return b if type(a) is float and a == 1 else a if type(b) is float and b == 1 else a * b


def _share(a: Any, b: Any) -> Any:
    """How much of the larger one's gradient goes to `a`."""
    return where(a == b, 0.5, (a > b).float())
