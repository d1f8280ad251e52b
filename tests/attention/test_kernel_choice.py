"""Which kernels and tiles each pass of a call gets."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

import foveal
from foveal._attention import dispatch
from foveal._attention.backends import BACKENDS
from foveal._attention.backends.hopper import costs, tuning
from foveal._attention.internal import Blocks
from foveal._attention.options import normalise
from foveal._attention.problem import AttentionProblem, BackwardInputs
from foveal._bench.attention import Shape, grid
from foveal._runtime import Plan, buffers_of, select

pytest.importorskip("triton")

from tests.compile.attention import integers, plans_of
from tests.compile.cards import CARDS, meta

from .targets import FULL, HOPPER, INTERPRETER, KERNELS, on

H100 = CARDS[90]


def backends_of(q, k, **keywords):
    """Return the backend of an inference call, and those of a training call's two passes."""
    operands, options, inputs = buffers_of(
        Plan(H100), (*normalise(q, k, k, **keywords), BackwardInputs(q, *[None] * 4))
    )
    inference, training = (
        select(BACKENDS, AttentionProblem(operands, options, trains), H100, options.backend).backend
        for trains in (False, True)
    )
    forward = next(dispatch._candidates(training, "forward", H100, operands, options, True))
    backward = next(dispatch._candidates(training, "backward", H100, operands, options, inputs, False))
    return " ".join(backend.name for backend in (inference, forward, backward))


def tensors(shape):
    q = meta(shape.batch, shape.length, shape.heads, shape.dim)
    return q, meta(shape.batch, shape.keys, shape.kv_heads or shape.heads, shape.dim)


GPT_OSS, WINDOW = tensors(Shape(1, 8192, 64, 64, kv_heads=8)), {"window": (127, 0)}
FP32 = [meta(64, 197, 12, 64, dtype=torch.float32)] * 2


@pytest.mark.parametrize(
    ("inputs", "options", "expected"),
    [
        pytest.param(GPT_OSS, WINDOW, "hopper hopper hopper", id="gpt-oss"),
        pytest.param(tensors(Shape(2, 64, 16, 96, kv_length=32768)), {}, "triton triton hopper", id="Perceiver"),
        pytest.param(tensors(Shape(8192, 16, 8, 40)), {}, "short short short", id="temporal"),
        pytest.param(tensors(Shape(14, 14, 21, 40, kv_length=1543)), {}, "triton triton ampere", id="few queries"),
        pytest.param(tensors(Shape(14, 50, 21, 80, kv_length=1543)), {}, "triton triton hopper", id="narrow heads"),
        pytest.param(tensors(Shape(7, 50, 21, 40, kv_length=4000)), {}, "hopper hopper hopper", id="few tiles"),
        pytest.param(FP32, {}, "triton triton ampere", id="fp32"),
        pytest.param([meta(8, 300, 8, 128, dtype=torch.float32)] * 2, {}, "triton triton triton", id="fp32 slabs"),
        pytest.param(FP32, {"backend": "ampere"}, "ampere ampere ampere", id="named"),
    ],
)
def test_each_pass_goes_to_the_faster_kernels(inputs, options, expected):
    assert backends_of(*inputs, **options) == expected


def test_the_grid_runs_on_the_hopper_kernels():
    for _, shape in grid():
        assert backends_of(*tensors(shape), causal=shape.causal) == "hopper hopper hopper"


def forward_tiles(shape, **options):
    """Return the rows, the keys and the heads of a Hopper tile, and how many thread blocks share an SM."""
    q, k = tensors(shape)
    ((_, plan),) = plans_of("hopper", H100, q, k, k, backward=False, causal=shape.causal, **options)
    cfg = plan.launches[-1].arguments["cfg"]
    return cfg.tile_outer, cfg.tile_inner, cfg.pack_gqa, cfg.blocks_per_sm


def test_short_rows_get_small_tiles_and_long_ones_large():
    assert forward_tiles(Shape(1, 8192, 64, 64, kv_heads=8), **WINDOW) == (64, 64, 8, 3)
    assert forward_tiles(Shape(5, 4096, 16, 128), window=(127, 0)) == (64, 64, 1, 2)
    assert forward_tiles(Shape(1, 8192, 48, 128, kv_heads=8), window=(40, 0)) == (128, 64, 2, 1)
    assert forward_tiles(Shape(1, 8192, 64, 64, kv_heads=8)) == (192, 128, 1, 1)
    assert forward_tiles(Shape(16, 1900, 16, 128)) == (128, 128, 1, 1)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (Shape(64, 256, 16, 64), [(128, 128), (128, 128)]),
        (Shape(64, 170, 16, 64), [(128, 128), (128, 64)]),
        (Shape(64, 50, 16, 64, kv_length=512), [(128, 128), (128, 64)]),
        (Shape(64, 512, 16, 256), [(128, 64), (64, 64)]),
        (Shape(4, 4096, 16, 256), [(128, 64), (128, 64), (128, 64)]),
        (Shape(4, 4096, 16, 192), [(128, 64), (128, 64)]),
    ],
)
def test_the_outer_and_inner_rows_of_the_backward_launches(shape, expected):
    q, k = tensors(shape)
    launches = dict(plans_of("hopper", H100, q, k, k))["backward"].launches
    configs = [launch.arguments["cfg"] for launch in launches if launch.kernel.__name__ == "hopper_backward"]
    assert [(cfg.tile_outer, cfg.tile_inner) for cfg in configs] == expected


@pytest.mark.parametrize("block", [64, 128])
def test_hopper_tiles_are_no_larger_than_a_block(block):
    q, rows = meta(1, 8192, 12, 128), 8192 // block
    blocks = Blocks((integers(1, 12, rows), integers(1, 12, rows, rows)), (block, block), (8192, 8192), None)
    ((_, plan),) = plans_of("hopper", H100, q, q, q, backward=False, block_mask=blocks)
    launch = plan.launches[-1]
    assert (launch.arguments["cfg"].tile_outer, launch.arguments["cfg"].tile_inner) == (block, block)
    assert launch.grid[0] * block == 128 * H100.multiprocessors


@on(*[INTERPRETER] * FULL, *KERNELS)
def test_blocks_of_64(target):
    length, heads = (128, 1) if target.interpreted else (2048, 12)
    q, k, v = target.qkv(1, length, length, heads, 128)
    order = torch.rand(1, heads, length // 64, length // 64, device=target.device).argsort(-1).int()
    counts = torch.randint_like(order[..., 0], 0, min(5, length // 64)) + target.interpreted
    target.check(q, k, v + 1, block_mask=BlockMask.from_kv_blocks(counts * 0, order, counts, order, BLOCK_SIZE=64))


@on(HOPPER)
@pytest.mark.parametrize(
    ("dim", "tiling"),
    [(dim, tiling) for dim, tilings in costs.COSTS.items() for tiling in tilings],
    ids=lambda value: "x".join(map(str, value)) if isinstance(value, tuple) else None,
)
def test_every_modelled_tiling_with_heads_that_share_tiles(target, dim, tiling, monkeypatch):
    """A group of 12 fills three tiles of four heads each. Sinks and the LSE go by the head of each row."""
    monkeypatch.setattr(tuning, "fastest_tiling", lambda *_: tiling)
    q, k, v = target.qkv(1, 700, 700, 24, dim, kv_heads=2)
    packed = foveal.Packed(target.integers(0, 1, 1, 18, 277, 690))
    options = {"sequences": packed, "window": (150, 3), "sink_logits": torch.randn(24, device=target.device)}
    target.check(q[0], k[0], v[0] + 1, backward=False, **options)


@on(HOPPER)
@pytest.mark.parametrize(
    ("shape", "kv_heads", "options"),
    [
        ((1000, 50, 50, 1, 128), 1, {}),
        ((2, 3000, 3000, 16, 64), 16, {"window": (100, 0)}),
        ((9, 333, 401, 32, 24), 1, {"causal": True}),
        ((9, 333, 401, 16, 128), 2, {"window": (40, 0), "sink_tokens": 3}),
    ],
)
def test_short_rows(target, shape, kv_heads, options):
    q, k, v = target.qkv(*shape, kv_heads=kv_heads)
    target.check(q, k, v + 1, **options)


@on(HOPPER)
def test_passes_on_two_backends(target):
    q, k, v = target.qkv(5, 197, 197, 4, dtype=torch.float32)
    target._replace(backend=None).check(q, k, v + 1, causal=True)


@on(HOPPER)
@pytest.mark.parametrize(("queries", "dim", "kv_heads"), [(14, 40, 20), (30, 64, 5), (50, 80, 20)])
def test_few_queries_of_narrow_heads(target, queries, dim, kv_heads):
    q, k, v = target.qkv(12, queries, 700, 20, dim, kv_heads=kv_heads)
    target._replace(backend=None).check(q, k, v + 1, causal=True)


@on(HOPPER)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((9, 387, 28, 8, 80), {}),
        ((9, 333, 401, 8, 128), {"causal": True, "dropout_p": 0.2}),
        ((9, 200, 200, 8, 104), {"window": (30, 5), "softcap": 3.0}),
        ((3, 10, 197, 8, 192), {}),
        ((3, 70, 1, 8, 192), {}),
    ],
)
def test_fp32_by_slabs(target, shape, options):
    q, k, v = target.qkv(*shape, kv_heads=4, dtype=torch.float32)
    target._replace(backend=None).check(q, k, v + 1, **options)
