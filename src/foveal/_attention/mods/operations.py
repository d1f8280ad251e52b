"""PyTorch's operations, each written in the few that a graph has."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .graph import BOOL, FLOAT, INT, LONG
from .values import OPERATIONS, Row, Value, call, kind_of, recorder_of, refuse

LARGEST_POWER = 16  # that is multiplied out


def _binary(op: str, a: Any, b: Any, *, least: str = BOOL, passed: bool = False) -> Any:
    recorder = recorder_of(a, b)
    a, b = recorder.promoted(a, b, least=least, passed=passed)
    if a.kind == BOOL:
        op = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}.get(op, op)
    if (a.kind, op) == (BOOL, "sub") or (a.kind == FLOAT and op in ("and", "or", "xor", "lshift", "rshift")):
        refuse(f"`{op}` on {a.kind}")
    return recorder.node(op, a.kind, a, b)


def _compare(op: str, a: Any, b: Any) -> Any:
    recorder = recorder_of(a, b)
    return recorder.node(op, BOOL, *recorder.promoted(a, b, least=INT, passed=True))


def _of_float(op: str, x: Any) -> Any:
    return x.recorder.node(op, FLOAT, x.recorder.cast(x, FLOAT))


def _logical(op: str, a: Any, b: Any) -> Any:
    recorder = recorder_of(a, b)
    return _binary(op, recorder.cast(a, BOOL), recorder.cast(b, BOOL))


def _add(a: Any, b: Any, *, alpha: Any = 1, op: str = "add") -> Any:
    return _binary(op, a, b if alpha == 1 else b * alpha, passed=True)


def where(condition: Any, a: Any, b: Any) -> Any:
    recorder = recorder_of(condition, a, b)
    a, b = recorder.promoted(a, b, passed=True)
    return recorder.node("where", a.kind, recorder.cast(condition, BOOL), a, b)


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _binary("div", a, b, least=FLOAT)
    if rounding_mode not in ("floor", "trunc"):
        refuse(f"rounding_mode={rounding_mode!r}")
    x, y = recorder_of(a, b).promoted(a, b, least=INT)
    if x.kind == FLOAT:  # The quotient may round up to an integer, which the exact remainder does not.
        return _round((x - _remainder(x, y, rounding_mode)) / y)
    return _binary(rounding_mode + "div", x, _nonzero(b, y))


def _remainder(a: Any, b: Any, rounding_mode: str = "floor") -> Any:
    x, y = recorder_of(a, b).promoted(a, b, least=INT)
    if x.kind != FLOAT:
        return _binary(rounding_mode + "mod", x, _nonzero(b, y))
    rest = _binary("truncmod", x, y)
    return where((rest != 0.0) & ((rest < 0.0) != (y < 0.0)), rest + y, rest) if rounding_mode == "floor" else rest


def _nonzero(given: Any, divisor: Any) -> Any:
    """A function also runs on masked scores, where it may divide by zero to no effect."""
    if type(given) is not int:
        return where(divisor.bool(), divisor, divisor.recorder.constant(1, divisor.kind))
    return divisor if given else refuse("a division by zero")


def _power(base: Any, exponent: Any) -> Any:
    recorder = recorder_of(base, exponent)
    x, y = recorder.promoted(base, exponent, least=INT)
    if type(exponent) in (int, float):
        if exponent in range(LARGEST_POWER + 1):
            return math.prod([x] * int(exponent), start=recorder.constant(1, x.kind))
        if abs(exponent) == 0.5:
            return x.sqrt() if exponent > 0 else x.rsqrt()
    if x.kind == FLOAT:
        return (y * math.log2(base)).exp2() if type(base) in (int, float) and base > 0 else _binary("pow", x, y)
    return 1 << y if type(base) is int and base == 2 else refuse("this power of an integer", "make its base a float")


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """At a bound, a float keeps its gradient, which `maximum` would halve."""
    for bound, op, beyond in ((min, "maximum", "lt"), (max, "minimum", "gt")):
        if bound is not None:
            x, bound = recorder_of(x, min, max).promoted(x, bound, passed=True)
            x = where(call(beyond, x, bound), bound, x) if x.kind == FLOAT else _binary(op, x, bound)
    return x


def _extreme(op: str, a: Any, other: Any) -> Any:
    if not isinstance(other, (Value, Tensor)):
        refuse(f"`{op[:3]}` along an axis")
    return _binary(op, a, other)


def _rounding(rule: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: rule(x) if x.kind == FLOAT else x


def _round(x: Any) -> Any:
    """Halves go to the even neighbour."""
    low = x.floor()
    is_odd = (low * 0.5).floor() * 2.0 != low
    return where((x - low > 0.5) | ((x - low == 0.5) & is_odd), low + 1.0, low)


def _to(x: Any, *args: Any, dtype: Any = None, device: Any = None, non_blocking: Any = False, copy: Any = False) -> Any:
    for arg in args:
        dtype = arg if isinstance(arg, torch.dtype) else getattr(arg, "dtype", dtype)
    if dtype is None:
        return x
    x = recorder_of(x, *args).cast(x, kind_of(dtype))
    return _of_float(str(dtype).removeprefix("torch."), x) if dtype in (torch.float16, torch.bfloat16) else x


def _full_like(x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return recorder_of(x, fill_value).cast(fill_value, kind_of(dtype or x.dtype))


def _new_full(x: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    if math.prod(size if isinstance(size, (tuple, list)) else [size]) != 1:
        refuse(f"a new tensor of shape {size}")
    return _full_like(x, fill_value, **options)


def _index(tensor: Any, index: Any) -> Any:
    if not isinstance(tensor, Tensor):
        refuse("an index on a traced value", "it has no axes")
    return Row(recorder_of(*index) if isinstance(index, (tuple, list)) else index.recorder, tensor)[index]


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1.0 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1.0 + (x * math.sqrt(0.5)).erf())


def _swapped(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: operation(b, a)


_BY_NAMES: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub subtract": partial(_add, op="sub"),
    "rsub": lambda a, b: b - a,
    "mul multiply": partial(_binary, "mul"),
    "div divide true_divide": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "fmod": partial(_remainder, rounding_mode="trunc"),
    "pow": _power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "neg negative": lambda x: refuse("`-` on bool") if x.kind == BOOL else x.recorder.node("neg", x.kind, x),
    "abs absolute": lambda x: x if x.kind in (BOOL, "uint8") else x.recorder.node("abs", x.kind, x),
    "sign sgn": lambda x: ((x > 0).int() - (x < 0).int()).to(x.dtype),
    "minimum min": partial(_extreme, "minimum"),
    "maximum max": partial(_extreme, "maximum"),
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "lt less": partial(_compare, "lt"),
    "le less_equal": partial(_compare, "le"),
    "gt greater": _swapped(partial(_compare, "lt")),
    "ge greater_equal": _swapped(partial(_compare, "le")),
    "eq": partial(_compare, "eq"),
    "ne not_equal": partial(_compare, "ne"),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    **{f"bitwise_{op}": partial(_binary, op) for op in ("and", "or", "xor")},
    **{f"logical_{op}": partial(_logical, op) for op in ("and", "or", "xor")},
    "bitwise_not": lambda x: x ^ (True if x.kind == BOOL else 255 if x.kind == "uint8" else -1),
    "logical_not": lambda x: ~x.bool(),
    "bitwise_left_shift": partial(_binary, "lshift"),
    "bitwise_right_shift": partial(_binary, "rshift"),
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda x, mask, value: where(mask, _full_like(recorder_of(x, mask).operand(x), value), x),
    **{op: partial(_of_float, op) for op in ("exp", "exp2", "log", "log2", "sqrt", "tanh", "sin", "cos", "erf")},
    "sigmoid special_expit": partial(_of_float, "sigmoid"),
    "rsqrt": lambda x: 1.0 / x.sqrt(),
    "log10": lambda x: x.log() / math.log(10),
    "log1p": lambda x: (x + 1.0).log(),
    "expm1": lambda x: x.exp() - 1.0,
    "floor": _rounding(partial(_of_float, "floor")),
    "ceil": _rounding(lambda x: -(-x).floor()),
    "trunc": _rounding(lambda x: where(x < 0.0, x.ceil(), x.floor())),
    "round": _rounding(_round),
    "relu": lambda x, inplace=False: where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(x > 0.0, x, x * negative_slope),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "gelu": _gelu,
    "to type type_as": _to,
    **{name: partial(_to, dtype=getattr(torch, name)) for name in ("bool", "short", "half", "bfloat16", "double")},
    "int": lambda x: x.recorder.cast(x, INT),
    "long": lambda x: x.recorder.cast(x, LONG),
    "float": lambda x: x.recorder.cast(x, FLOAT),
    "clone contiguous positive": lambda x: x,
    "detach": lambda x: _of_float("detach", x) if x.kind == FLOAT else x,
    "full_like": _full_like,
    "zeros_like": partial(_full_like, fill_value=0),
    "ones_like": partial(_full_like, fill_value=1),
    "new_full": _new_full,
    "new_zeros": partial(_new_full, fill_value=0),
    "new_ones": partial(_new_full, fill_value=1),
    "new_tensor": lambda x, data, **options: _full_like(x, data, **options),
    "__getitem__": _index,
}
OPERATIONS.update({name: operation for names, operation in _BY_NAMES.items() for name in names.split()})

_UNARY = {"neg": "neg", "pos": "positive", "abs": "abs", "invert": "bitwise_not"}
_COMPARISONS = {name: name for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_BINARY = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "div": "div", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "pow", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
}  # fmt: skip


def _define(method: str, operation: Callable[..., Any]) -> None:
    """The method looks its operation up, since Dynamo cannot follow one that it holds in a closure."""
    OPERATIONS[method] = operation
    setattr(Value, method, lambda *args: OPERATIONS[method](*args))


for _python, _name in (_UNARY | _COMPARISONS | _BINARY).items():
    _define(f"__{_python}__", OPERATIONS[_name])
for _python, _name in _BINARY.items():
    _define(f"__r{_python}__", _swapped(OPERATIONS[_name]))
# The method takes the condition second, and the function first.
OPERATIONS["Tensor.where"] = lambda x, condition, other: where(condition, x, other)
