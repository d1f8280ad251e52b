"""Random score and mask functions against eager PyTorch: on the `torch` backend, as Triton code and in attention."""

import functools
import math
import random
import re

import pytest
import torch

from foveal._attention.backends.torch import functions as in_torch
from foveal._attention.mods.derivatives import differentiated
from foveal._attention.mods.functions import function_of
from foveal._attention.mods.graph import parse
from foveal._attention.mods.ranges import ranges_of, size_class
from foveal._attention.mods.trace import trace

from . import mods
from .expressions import LOGIC, OPERATIONS, ROWS, Expressions, evaluate, expected, random_points
from .targets import CPU, FULL, GLUON, INTERPRETER, TRITON, on

GROUP = 16  # expressions that share a function, and so a kernel
GROUPS = -(-len(OPERATIONS) // GROUP)
REPEATS = 100 if FULL else 1
LENGTHS = 2**15, 2**22, 2**29  # the longest of each size class


def traced(name, function, device):
    graph, tensors, integers = trace(name, function, torch.device(device))
    return function_of(parse(graph), tensors, integers)


def launch(kernel, generated, function, sizes, *tensors):
    """Launch one block from a plan, since Triton's own binder would specialise on each integer."""
    from foveal._attention.common.mod_source import passed_integers
    from foveal._attention.common.params import captured_array
    from foveal._attention.common.records import Captured
    from foveal._runtime import planned
    from foveal._runtime.placeholder import launch_kernels

    def fill(plan, tables, integers, *tensors):
        captured = Captured(tuple(map(captured_array, tables)), passed_integers(integers, sizes))
        plan.launch(kernel, (1,), generated, captured, *tensors)

    planned(lambda *args: launch_kernels(fill, *args))(function.tensors, function.integers, *tensors)


@functools.cache
def kernels():
    import triton
    import triton.language as tl

    @triton.jit
    def at_points(function: tl.constexpr, captured, arguments, results):
        rows = tl.arange(0, 512)
        s, b, h = tl.load(arguments[0] + rows), tl.load(arguments[1] + rows), tl.load(arguments[2] + rows)
        found = function(s, b, h, tl.load(arguments[3] + rows), tl.load(arguments[4] + rows), captured)
        for n in tl.static_range(3):
            tl.store(results + n * 512 + rows, found[n])

    @triton.jit
    def on_tiles(function: tl.constexpr, captured, queries, keys, results):
        tiles = tl.arange(0, 64)
        places = tiles[:, None] * 4 + tl.arange(0, 4)[None, :]
        i, j, one = tl.load(queries + places), tl.load(keys + places), tl.program_id(0) + 1
        low, high = function[0]((), one, one, i, j, captured)
        tl.store(results + tiles, low + high)
        low, high = function[1]((), one, one, i, (tl.min(j, 1).to(tl.int64), tl.max(j, 1).to(tl.int64)), captured)
        tl.store(results + 64 + tiles, low + high)

    return at_points, on_tiles


def in_generated_code(function, points, fast=False):
    from foveal._attention.common.mod_source import score_function

    sizes = size_class(function.graph, (5, GROUP * ROWS, points.length, points.length), function.integers)
    arguments = tuple(t if t.is_floating_point() else t.int() for t in points.arguments.values())
    results = torch.empty(3, GROUP * ROWS, device=arguments[0].device)
    launch(kernels()[0], score_function(function.graph, sizes, fast), function, sizes, arguments, results)
    return list(results.cpu())


def on_torch_backend(function, points):
    found, (s, b, h, i, j) = differentiated(function.graph), points.arguments.values()
    by_learned = [
        node
        for load, node in found.by_load.items()
        if function.tensors[found.graph.nodes[load].detail] is points.tables["learned"]
    ]
    nodes = [found.graph.result, found.slope, found.curvature, *by_learned]
    inputs = {"score": s, "b": b, "h": h, "q_idx": i, "kv_idx": j}
    needed = function.graph.needed_for([function.graph.result])
    values = in_torch.evaluate(function._replace(graph=found.graph), [*nodes, *needed], inputs)
    ranges = ranges_of(
        function.graph, size_class(function.graph, (5, len(h), points.length, points.length), function.integers)
    )
    for index in needed:
        assert (
            ranges[index] is None
            or ranges[index][0] <= int(values[index].min()) <= int(values[index].max()) <= ranges[index][1]
        )
    return [values[node].flatten().expand(len(h)) for node in nodes]


@functools.lru_cache(GROUPS)
def group(seed):
    torch.manual_seed(seed)
    points = random_points(GROUP * ROWS, LENGTHS[(seed + seed // GROUPS) % 3])
    expressions, templates = Expressions(seed, points), list(OPERATIONS)
    sources = [expressions.draw(templates[(seed * GROUP + n) % len(templates)], n % 3) for n in range(GROUP)]
    return points, sources, [expected(source, points) for source in sources]


@on(CPU, INTERPRETER, TRITON)
@pytest.mark.parametrize("seed", range(GROUPS * REPEATS))
def test_values_and_derivatives(target, seed):
    """The function returns its difference from eager mode's value, which shows all 64 bits in an fp32 score."""
    points, sources, results = group(seed)
    on_device = points.to(target.device)
    values = [result[0].value.nan_to_num(0, 0, 0).to(target.device) for result in results]

    def score_mod(s, b, h, i, j):
        result = s
        for n, (source, value) in enumerate(zip(sources, values, strict=True)):
            found = evaluate(source, {**on_device.tables, "s": s, "b": b, "h": h, "i": i, "j": j})
            assert found.dtype == value.dtype, source
            difference = found.double() - value[h] if value.is_floating_point() else found != value[h]
            if value.is_floating_point():  # With a comparison after it, a GPU fuses no multiplication with an addition.
                difference = difference.masked_fill(found.isnan(), math.nan)
            result = torch.where(h // ROWS == n, difference, result)
        return result

    function = traced("score_mod", score_mod, target.device)
    found = (
        on_torch_backend(function, on_device) if target.backend == "torch" else in_generated_code(function, on_device)
    )
    for n, (source, wanted) in enumerate(zip(sources, results, strict=True)):
        rows, has_halves = slice(n * ROWS, (n + 1) * ROWS), bool(re.search("float16|half", source))
        dtype, is_finite = wanted[0].value.dtype, wanted[0].value[rows].isfinite()
        scale = sum(result.value[rows].abs().nan_to_num(0, 0, 0) for result in wanted[1:]) + 0.1
        for order, (actual, (value, error, in_fp64)) in enumerate(zip(found, wanted, strict=False)):
            actual, value, error = actual[rows].double(), value[rows].double(), error[rows]
            if order > 0:  # Eager mode rounds inside its formulas too.
                error, compared = error + scale * (0.05 if has_halves else 1e-4), is_finite & value.isfinite()
            else:  # PyTorch's 16-bit kernels differ in where they overflow.
                value, compared = value.where(~is_finite, 0), is_finite | (not has_halves)
                error = error + (torch.finfo(dtype).tiny if "rounded" in source and dtype.is_floating_point else 0)
            right = ((actual - value).abs() <= error) | (actual == value) | (actual.isnan() & value.isnan())
            if order > 0:  # It is right, too, if it is no further from the exact value than eager mode is.
                right |= (actual - in_fp64[rows]).abs() <= error + (value - in_fp64[rows]).abs()
            for row in (compared & ~error.isnan() & ~right).nonzero().flatten().tolist():
                at = {name: t[rows][row].item() for name, t in points.arguments.items()}
                pytest.fail(f"result {order} of {source} at {at}: {actual[row]} for {value[row]} +- {error[row]}")


@on(CPU, INTERPRETER, TRITON)
def test_edges_of_powers_and_quotients(target):
    points = random_points(GROUP * ROWS, 64).to(target.device)
    points.arguments["s"][:2] = torch.tensor([-0.0, -32.0])
    function = traced("score_mod", lambda s, b, h, i, j: torch.where(h == 0, s**-5.0, 1e3 / s.exp()), target.device)
    value, _, curvature = (on_torch_backend if target.backend == "torch" else in_generated_code)(function, points)
    assert value[0] == -math.inf
    assert curvature[1].item() == pytest.approx(1e3 * math.exp(32), rel=1e-5)


@on(INTERPRETER, TRITON)
def test_the_approximations_for_16_bit_inputs(target):
    """Each keeps its relative accuracy, on tiny arguments too."""
    points = random_points(GROUP * ROWS, 64).to(target.device)
    s = points.arguments["s"].copy_(torch.logspace(-12, 1.2, ROWS).repeat(GROUP))
    sources = [
        "s.log1p()", "(-s / 20).log1p()", "s.expm1()", "(-s).expm1()", "F.softplus(s - 17).log()", "F.logsigmoid(s)",
        "(s / 99).log()", "(s / 99).log2()", "(s / 99).log10()", "s.exp()", "(-s).sigmoid()", "s.sqrt()", "s / 7.0",
        "s ** 1.7", "(-s - 1) ** -3.0", "1.5 ** s",
    ]  # fmt: skip

    def score_mod(s, b, h, i, j):
        return torch.stack([evaluate(source, {"s": s}) for source in sources])[h // ROWS]

    found = in_generated_code(traced("score_mod", score_mod, target.device), points, fast=True)[0]
    wanted = torch.cat([evaluate(source, {"s": s[:ROWS].double().cpu()}) for source in sources])
    torch.testing.assert_close(found.double(), wanted, rtol=5e-5, atol=0)


def random_mask(expressions, depth):
    def rule():
        while "rounded" in (
            source := expressions.draw(expressions.random.choice(["x < n", "x >= n", "x == n"]), depth)
        ):
            pass
        return source

    return f"{rule()} {expressions.random.choice('&|^')} {rule()}"


def as_function(source, points):
    return lambda b, h, i, j: evaluate(source, {**points.tables, "b": b, "h": h, "i": i, "j": j})


@on(INTERPRETER)
@pytest.mark.parametrize("seed", range(4 * REPEATS))
def test_intervals_call_no_tile_empty_or_full_wrongly(target, seed):
    from foveal._attention.common.mod_source import bounds_function

    torch.manual_seed(seed)
    points, decided = random_points(64, LENGTHS[seed % 3]), 0
    i, j = (points.arguments[name].clamp_max(points.length - 4)[:, None] + torch.arange(4) for name in "ij")
    grid = torch.broadcast_tensors(torch.ones((), dtype=torch.int64), i[:, :, None], j[:, None])
    points.arguments.update(b=grid[0], h=grid[0], i=grid[1], j=grid[2])
    with_rules = ["x + n", "n - x", "x * n", "-x", "abs(x)", "x // 24", "x % 7", "x // n", "x % n", "x.max(y)", "x < n"]
    expressions = Expressions(seed, points, LOGIC + with_rules * 8, leaves=("(i - j)", "(i + j)", "i", "j"))
    for _ in range(12):
        source = random_mask(expressions, 2)
        function, states = traced("mask_mod", as_function(source, points), "cpu"), torch.empty(2, 64, dtype=torch.int64)
        sizes = size_class(function.graph, (2, 2, points.length, points.length), function.integers)
        bounds = tuple(bounds_function(function.graph, sizes, False, given) for given in ("block", "kv_idx"))
        launch(kernels()[1], bounds, function, sizes, i.int(), j.int(), states)
        visible = evaluate(source, points.arguments | points.tables).flatten(1)
        assert ((states == 1) | (states == visible.any(1).int() + visible.all(1))).all(), source
        decided += int((states != 1).sum())
    assert decided > 0


@on(CPU, INTERPRETER, GLUON)
@pytest.mark.parametrize("seed", range(2 * REPEATS))
def test_in_attention(target, seed):
    """The indices are spread out, so that what is computed from them needs 64 bits."""
    if seed % 2 and target.backend != "torch" and not FULL:
        pytest.skip("it is slow")
    torch.manual_seed(seed)
    length, stride = 40 if target.interpreted else 200, random.Random(seed).choice([1, 2**12 + 1, 3**13])
    points = random_points(ROWS, 64)
    b, h, i, j = torch.meshgrid(*map(torch.arange, (1, 2, length, length)), indexing="ij")
    points.arguments.update(b=b, h=h, i=i * stride, j=j * stride)
    operations = [name for name in LOGIC if "double() **" not in name]  # The Hopper kernels refuse an fp64 power.
    expressions = Expressions(seed, points, operations, leaves=("(i - j)", "(i * j)"))
    rules = [random_mask(expressions, 2) for _ in range(2)]
    mask, choice = (as_function(source, points.to(target.device)) for source in rules)
    visible, chosen = (as_function(source, points)(b, h, i * stride, j * stride) for source in rules)
    chosen = chosen.to(target.device)
    functions = {
        "score_mod": lambda s, b, h, i, j: torch.where(choice(b, h, i * stride, j * stride), s.relu() + 1, s.tanh()),
        "mask_mod": lambda b, h, i, j: mask(b, h, i * stride, j * stride) ^ (i < 2 * j),
    }
    mods.check_against(
        target, functions, *target.qkv(1, length, length, 2, 64 if target is GLUON else 16),
        score_mod=lambda s, b, h, i, j: torch.where(chosen[b, h, i, j], s.relu() + 1, s.tanh()),
        mask=(visible ^ (i < 2 * j)).to(target.device),
    )  # fmt: skip
