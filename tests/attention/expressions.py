"""Seeded random expressions over the operations and dtypes that score and mask functions support.

An expression is Python source, so a failure prints it. Its operands are `s`, `b`, `h`, `i` and `j`, entries of a table
of each dtype, and Python numbers. It is built with eager PyTorch at hand, which rejects what it does not define.
"""

import math
import random
import re
from typing import NamedTuple

import torch

ROWS = 32  # the points at which an expression is evaluated
DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
INTEGERS = 0, 1, 2, 3, 7, -1, -5, 24, 64, 255, 1000, -40000, 2**16 + 1, 2**25, 2**31 - 1, -(2**31), 10**10, 3**37
FLOATS = 0.0, 0.5, 1.0, 2.0, 3.0, -1.0, 0.1, -2.5, 17.0, 1e-3, 1e4, 1.7e9 + 0.5, -1e30, math.inf

# `x`, `y` and `z` are tensors, `n` is a tensor or a number, `c` is a boolean, `k` a small integer and `p` a number.
# These give the same bits everywhere.
EXACT = """
x + n; n + x; x - n; n - x; x * n; n * x; -x; +x; abs(x); x.square(); x.sign(); torch.rsub(x, p); x / y; x.clone()
torch.minimum(x, y); x.max(y); torch.fmin(x, y); torch.fmax(x, y); x.relu(); F.relu6(x); F.hardtanh(x)
x.clamp(min=n); x.clamp_max(n); x.clamp(-3, 1000); torch.clip(x, -abs(y.double()), abs(z.double()) + 1)
F.threshold(x, 0.5, -2.0)
torch.where(c, n, x); x.where(c, y); torch.where(c, p, 3); x.masked_fill(c, p); torch.full_like(x, p) + y
torch.zeros_like(x) + torch.ones_like(y); x + x.new_tensor(p); x * x.new_ones(()); x + y.detach(); x.nan_to_num()
"""
# So do these, and their operands must too, since they jump.
JUMPING = """
x // n; n // x; x % n; n % x; x.fmod(n); torch.div(x, y, rounding_mode='trunc'); x // 24; x % 7; (x - y) // 10**10
x.floor(); x.ceil(); x.trunc(); x.round(); x.frac(); torch.heaviside(x, y); x.copysign(y.nan_to_num())
x.nan_to_num().signbit(); x.double().isclose(y.double(), atol=1.5); x.double().round(decimals=-1)
x < n; x <= n; n < x; x >= n; x == n; x != n; x.isnan(); x.isinf(); x.isfinite(); x.isposinf(); x.isneginf()
x & n; n | x; x ^ n; ~x; x << k; x >> k; x << y; x >> y; 2 ** (x.long() % 40); x.long() ** (y.long() % 9 - 2)
x.long() ** k; torch.logical_and(x, y); x.logical_or(y); x.logical_xor(y); x.logical_not(); c & (x > 0); c | ~c.clone()
x.bool(); x.to(bool); x.float(); x.double(); x.to(float); x.half(); x.bfloat16(); x.type_as(y.float()); x.to(y.device)
whole(x).to(int); whole(x).int(); whole(x).short(); whole(x).char(); x.long().byte(); F.hardshrink(x)
3.0 ** (x.long() % 15); (x.long() % 12).double() ** (y.long() % 13); table[x.long() % 32 - 32]
"""
ROUNDED = """
x / n; n / x; x.reciprocal(); torch.add(x, rounded(y), alpha=3); x.addcmul(y.float(), z.float(), value=2)
torch.addcdiv(x, y.float(), z.float())
x ** k; abs(x) ** 0.5; abs(x) ** -0.5; x ** -2.0; x ** 0.3; 1.5 ** x; x.float() ** y; x.float_power(1.5)
x.float().ldexp(y.long() % 9)
x.exp(); x.exp2(); x.expm1(); x.log(); x.log2(); x.log10(); x.log1p(); x.sqrt(); x.rsqrt(); x.sigmoid(); x.logit()
x.sin(); x.cos(); x.tan(); x.asin(); x.arccos(); x.atan(); x.sinh(); x.cosh(); x.tanh(); x.asinh(); x.acosh(); x.atanh()
x.erf(); x.erfc(); x.erfinv(); torch.atan2(x / 1, y / 1); torch.hypot(x, y)
x.lerp(y, 0.3).square() + 1; torch.lerp(x, y, z.sigmoid()).square() + 1
x.logaddexp(y).square() + 1; x.logaddexp2(y).square() + 1; x.xlogy(y); torch.special.xlog1py(x, y)
x.deg2rad(); x.rad2deg()
F.softplus(x); F.softplus(x, 2.0, 5.0); F.softplus(x - 17).log(); F.logsigmoid(x); x.relu().sqrt(); F.leaky_relu(x, 0.2)
F.elu(x + 0.01); F.celu(x + 0.01, 2.0); F.selu(x + 0.01)
F.softsign(x); F.softshrink(x); F.hardsigmoid(x); F.hardswish(x); x.logit(0.01)
F.silu(tame(x)); F.mish(tame(x)); F.gelu(tame(x)); F.gelu(tame(x), approximate='tanh'); F.tanhshrink(tame(x) + 4)
torch.special.ndtr(tame(x)); (tame(x) / 8 + 0.5).sinc(); torch.where(x > 0, rounded(x.sqrt()), y)
x.clamp_min(0).log1p().sqrt()
"""
OPERATIONS = {
    template.strip(): kind
    for kind, text in (("exact", EXACT), ("jumping", JUMPING), ("rounded", ROUNDED))
    for template in re.split("[;\n]", text.strip())
}
LOGIC = [name for name, kind in OPERATIONS.items() if kind != "rounded"]


class Points(NamedTuple):
    """A function's arguments, and the tables that it captures. `h` numbers the points."""

    arguments: dict
    tables: dict
    length: int

    def to(self, device):
        return Points(*({name: t.to(device) for name, t in part.items()} for part in self[:2]), self.length)


def random_points(count, length):
    def indices():
        spread = torch.randint(length, (count,)) >> torch.randint(length.bit_length(), (count,))
        return torch.where(torch.rand(count) < 0.3, length - 1 - spread % 3, spread)

    def table(dtype):
        if dtype == torch.bool:
            return torch.rand(ROWS) < 0.5
        if dtype.is_floating_point:
            values = torch.randn(ROWS, dtype=torch.float64) * 10.0 ** torch.randint(-2, 3, (ROWS,))
            values[:9] = torch.tensor([0, 1, -1, 2.5, 1.7e9 + 7, -3e4, 1e-4, math.inf, math.nan], dtype=torch.float64)
        else:
            values = torch.randint(-(2**62), 2**62, (ROWS,)) >> torch.randint(40, 63, (ROWS,))
            values[:4] = torch.tensor([0, 1, torch.iinfo(dtype).max, torch.iinfo(dtype).min + 1])
        return values.to(dtype)

    scores = torch.randn(count) * 3
    scores[::8] = scores[::8].round()
    arguments = {"s": scores, "b": torch.randint(5, (count,)), "h": torch.arange(count), "i": indices(), "j": indices()}
    tables = {f"t_{name}": table(getattr(torch, name)) for name in DTYPES}
    return Points(arguments, tables | {"table": torch.randn(ROWS), "learned": torch.randn(count)}, length)


def _whole(x):
    """A float outside an integer type's range has no defined cast."""
    return x.nan_to_num().clamp(-100, 100) if x.is_floating_point() else x


def evaluate(source, names, rounded=lambda x: x, operand=lambda x: x):
    """`rounded` is applied to each result whose last bits may differ, and `operand` to each operand."""
    helpers = {"whole": _whole, "tame": lambda x: x.clamp(-2, 3), "rounded": rounded, "operand": operand}
    return eval(source, {"torch": torch, "F": torch.nn.functional, "inf": math.inf, **helpers, **names})


class Expressions:
    def __init__(self, seed, points, operations=tuple(OPERATIONS), leaves=("s", "s", "s", "learned[h]")):
        self.random, self.names, self.operations = random.Random(seed), points.arguments | points.tables, operations
        self.leaves = [*leaves, "b", "h", "i", "j", "(i - j)", "(i - j)"]

    def draw(self, template, depth):
        """Return the source of an expression that ends in this operation."""
        for _ in range(300):
            if source := self._attempt(template, depth):
                return source
        raise AssertionError(f"PyTorch defines {template} for no operands")

    def _attempt(self, template, depth):
        kind = OPERATIONS[template]
        operands = {
            letter: self._operand(letter, depth, kind) for letter in sorted({*re.findall(r"\b[xyznckp]\b", template)})
        }
        source = "(" + re.sub(r"\b[xyznckp]\b", lambda match: operands[match[0]], template) + ")"
        try:
            value = evaluate(source, self.names)
        except (RuntimeError, TypeError, ZeroDivisionError, NotImplementedError):
            return None
        # PyTorch's kernels differ in whether they round a Python number to 16 bits.
        has_halves = value.itemsize == 2 and value.is_floating_point()
        if has_halves and kind == "jumping" and re.search("//|%|fmod|div", template):
            return None
        is_rounded = (kind == "rounded" and value.is_floating_point()) or (has_halves and kind == "exact")
        return f"rounded{source}" if is_rounded else source

    def _operand(self, letter, depth, kind):
        choice = self.random.choice
        if letter == "k":
            return str(choice((0, 1, 2, 3, 5, 17, 33)))
        if letter == "p" or (letter == "n" and self.random.random() < 0.5):
            return f"({choice(choice((INTEGERS, FLOATS)))})"
        if letter == "c":
            return self.draw(choice(("x < n", "x >= n", "x == n")), max(depth - 1, 0))
        while True:
            if depth > 0 and self.random.random() < 0.7:
                source = self._attempt(choice(self.operations), depth - 1)
            elif self.random.random() < 0.6:
                source = choice(self.leaves)
            else:
                source = f"t_{choice(DTYPES)}[{choice('hij')} % {ROWS}]"
            if source and not (kind == "jumping" and "rounded" in source):
                return f"operand({source})"


class Expected(NamedTuple):
    """Eager mode's values, each with the error that rounding may cause. Where that is NaN, nothing is expected."""

    value: torch.Tensor
    error: torch.Tensor
    in_fp64: torch.Tensor  # from scores in fp64, since some of PyTorch's derivatives cancel or underflow in fp32


class _ClampKeepsItsGradient(torch.overrides.TorchFunctionMode):
    """At a bound, give a clamped value the whole gradient, as foveal does. PyTorch 2.16 picks another subgradient."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name not in ("clamp", "clip", "clamp_min", "clamp_max") or not result.requires_grad:
            return result
        bounds = dict(zip(("max",) if name == "clamp_max" else ("min", "max"), args[1:], strict=False)) | (kwargs or {})
        x = args[0].to(result.dtype)
        for side, is_beyond in (("min", torch.lt), ("max", torch.gt)):
            if bounds.get(side) is not None:
                bound = (
                    bounds[side] if torch.is_tensor(bounds[side]) else torch.tensor(bounds[side], dtype=torch.double)
                )
                x = torch.where(is_beyond(x, bound := bound.to(result.dtype)), bound, x)
        return torch.where(x == result, x, result)


class _WideExponents(torch.overrides.TorchFunctionMode):
    """Make an integer exponent a float. PyTorch's derivative subtracts one from it, which wraps round in int8."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("pow", "__pow__") and all(map(torch.is_tensor, args)):
            base, exponent = args
            if base.is_floating_point() and not exponent.is_floating_point():
                args = base, exponent.to(base.dtype)
        return function(*args, **kwargs or {})


def expected(source, points):
    """Return the value, the slope, the curvature and the derivative by `learned[h]`.

    To estimate errors they are computed again, with noise of a few roundings in each step of both passes.
    """

    def noisy(x):
        if not x.is_floating_point():
            return x
        if x.dtype == torch.float32:  # A GPU's functions flush subnormal numbers to zero.
            x = x * ((x == 0) | ~(x.abs() < torch.finfo(x.dtype).tiny))
        signs = torch.randint(2, x.shape) * 2 - 1
        return (
            x * (1 + signs * torch.randint(1, 4, x.shape) * torch.finfo(x.dtype).eps).to(x.dtype)
            if x.itemsize < 8
            else x + x * signs * 2.0**-50
        )

    def with_noisy_gradient(x):
        if x.requires_grad:
            x = x.clone()
            x.register_hook(lambda gradient: None if gradient is None else noisy(gradient))
        return x

    def derivatives(value, *leaves):
        try:
            found = torch.autograd.grad(value.sum(), leaves, create_graph=True, materialize_grads=True)
        except RuntimeError:  # It has no gradient, or PyTorch lacks the formula.
            found = [torch.full_like(leaf, math.nan if value.requires_grad else 0) for leaf in leaves]
        return found

    def run(dtype=torch.float32, **wrappers):
        s, learned = (
            t.to(dtype, copy=True).requires_grad_() for t in (points.arguments["s"], points.tables["learned"])
        )
        with _ClampKeepsItsGradient(), _WideExponents():
            value = evaluate(source, points.arguments | points.tables | {"s": s, "learned": learned}, **wrappers)
        slope, by_learned = derivatives(value, s, learned)
        return [t.detach() for t in (value, slope, derivatives(slope, s)[0] + slope * 0, by_learned)]

    plain, trials = run(), [run(rounded=noisy, operand=with_noisy_gradient) for _ in range(8)]
    try:
        precise = run(torch.float64)
    except RuntimeError:  # A few operations take only operands of one dtype.
        precise = plain
    results = []
    for value, in_fp64, *others in zip(plain, precise, *trials, strict=True):
        others, wide = torch.stack(others).double(), value.double()
        agree = (others == wide) | (others.isnan() & wide.isnan())
        error = torch.where(agree, 0, (others - wide).abs()).amax(0) * 8
        results.append(Expected(value, error.where(error.isfinite(), math.nan), in_fp64))
    return results
