"""The derivatives of a score function, as more nodes of its graph.

They are taken in reverse mode, with PyTorch's formulas, so they are finite wherever eager mode's are. Beyond that, the
branch that a `where` leaves out cannot make them NaN: its gradient is a zero that stays zero, whatever it multiplies.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .graph import FLOATS, HALVES, Graph
from .operations import ROUNDINGS, where
from .values import Recorder, Value


class _Only(NamedTuple):
    """A partial derivative that is zero unless a condition holds."""

    condition: Any
    partial: Any = 1.0


# The partial derivative by each argument, from the result and the arguments. None stands for zero.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda y, a, b: (1.0, 1.0),
    "sub": lambda y, a, b: (1.0, -1.0),
    "mul": lambda y, a, b: (b, a),
    "chain": lambda y, gradient, partial: (partial, _Only(gradient != 0, gradient)),
    "div": lambda y, a, b: (1 / b, -y * (1 / b)),  # The second derivative then forms no cube, which could overflow.
    "truncmod": lambda y, a, b: (1.0, ((y - a) / b).round()),
    "pow": lambda y, a, b: (_Only(b != 0, b * a ** (b - 1)), _Only((a != 0) | (b < 0), y * a.log())),
    "minimum": lambda y, a, b: (_share(b, a), _share(a, b)),
    "maximum": lambda y, a, b: (_share(a, b), _share(b, a)),
    "where": lambda y, condition, a, b: (None, _Only(condition), _Only(~condition)),
    "neg": lambda y, x: (-1.0,),
    "abs": lambda y, x: (x.sign(),),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * math.log(2),),
    "expm1": lambda y, x: (x.exp(),),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (math.log2(math.e) / x,),
    "log10": lambda y, x: (math.log10(math.e) / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "sqrt": lambda y, x: (0.5 / y,),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "erf": lambda y, x: ((-x * x).exp() * (2 / math.sqrt(math.pi)),),
    "erfc": lambda y, x: ((-x * x).exp() * (-2 / math.sqrt(math.pi)),),
    "erfinv": lambda y, x: ((y * y).exp() * (math.sqrt(math.pi) / 2),),
    "sin": lambda y, x: (x.cos(),),
    "cos": lambda y, x: (-x.sin(),),
    "tan": lambda y, x: (1 + y * y,),
    "asin": lambda y, x: ((1 - x * x).rsqrt(),),
    "acos": lambda y, x: (-(1 - x * x).rsqrt(),),
    "atan": lambda y, x: (1 / (1 + x * x),),
    "sinh": lambda y, x: (x.cosh(),),
    "cosh": lambda y, x: (x.sinh(),),
    "tanh": lambda y, x: (1 - y * y,),
    "asinh": lambda y, x: ((x * x + 1).rsqrt(),),
    "acosh": lambda y, x: ((x * x - 1).rsqrt(),),
    "atanh": lambda y, x: (1 / (1 - x * x),),
    "atan2": lambda y, a, b: tuple(_Only(a * a + b * b != 0, side / (a * a + b * b)) for side in (b, -a)),
    "hypot": lambda y, a, b: (a / y, b / y),
    "copysign": lambda y, a, b: (a.sign() * y.sign(), None),
    "detach": lambda y, x, *stand_in: (None, *(1.0 for _ in stand_in)),  # A second argument takes the gradient.
    **dict.fromkeys(("cast", *HALVES), lambda y, x: (1.0,)),
    **dict.fromkeys(ROUNDINGS, lambda y, x: (None,)),
}


def _share(a: Any, b: Any) -> _Only:
    """How much of the larger one's gradient goes to `a`."""
    return _Only(~(a < b), where(a == b, a.new_tensor(0.5), 1.0))


class Differentiated(NamedTuple):
    """A score function's graph, whose result is the new score. The numbers are nodes of it, of the score's kind."""

    graph: Graph
    slope: int  # the first derivative by the score
    curvature: int  # the second
    by_load: dict[int, int]  # for each load that the result varies with, the derivative by the loaded value
    slope_by_load: dict[int, int]  # likewise for the slope

    @property
    def has_unit_slope(self) -> bool:
        slope = self.graph.nodes[self.slope]
        return slope.op == "constant" and slope.constant == 1

    def by_loads_from(self, slots: tuple[int, ...], of_slope: bool = False) -> dict[int, int]:
        """Return the derivatives of the result, or of the slope, by the loads from these tensors."""
        derivatives = self.slope_by_load if of_slope else self.by_load
        return {load: node for load, node in derivatives.items() if self.graph.nodes[load].detail in slots}


@functools.lru_cache(1024)
def differentiated(graph: Graph) -> Differentiated:
    recorder, kind = Recorder(graph.nodes), graph.nodes[graph.result].kind
    recorder.in_operation = True
    score = recorder.add("score", kind)

    def derivatives(of: int) -> tuple[int, dict[int, int]]:
        gradients = _gradients(recorder, recorder.graph(of, 0, 0))
        by_leaf = {leaf: recorder.cast(gradient, kind).number for leaf, gradient in gradients.items()}
        return by_leaf.pop(score, recorder.constant(0, kind).number), by_leaf

    slope, by_load = derivatives(graph.result)
    curvature, slope_by_load = derivatives(slope)
    return Differentiated(recorder.graph(*graph[1:]), slope, curvature, by_load, slope_by_load)


def _gradients(recorder: Recorder, graph: Graph) -> dict[int, Any]:
    """Return the derivatives of the graph's result by the score and by its loads: each a Value or a float."""
    values = [Value(recorder, index, node.kind) for index, node in enumerate(graph.nodes)]
    varies: list[bool] = []
    for node in graph.nodes:
        varies.append(node.kind in FLOATS and (node.op in ("score", "load") or any(varies[arg] for arg in node.args)))
    gradients: dict[int, Any] = {graph.result: 1.0} if varies[graph.result] else {}
    selected: set[int] = set()  # the nodes whose gradient some condition may have made zero
    for index in reversed(range(graph.result + 1)):
        node = graph.nodes[index]
        if index not in gradients or node.op in ("score", "load"):
            continue
        gradient = gradients.pop(index)
        partials = _PARTIALS[node.op](values[index], *(values[arg] for arg in node.args))
        for arg, partial in zip(node.args, partials, strict=True):
            if partial is None or not varies[arg]:
                continue
            condition, factor = partial if type(partial) is _Only else (None, partial)
            term = _product(gradient, factor, index in selected and type(factor) is Value)
            if type(term) is Value or condition is not None:
                term = recorder.cast(term, graph.nodes[arg].kind)
            if condition is not None:
                term = where(condition, term, 0.0)
            if condition is not None or index in selected:
                selected.add(arg)
            gradients[arg] = gradients[arg] + term if arg in gradients else term
    return gradients


def _product(gradient: Any, partial: Any, keeps_zero: bool) -> Any:
    if type(partial) is float and partial == 1:
        return gradient
    if type(gradient) is float:
        return partial if gradient == 1 else gradient * partial
    return gradient.recorder.node("chain", gradient.kind, gradient, partial) if keeps_zero else gradient * partial
