"""Head dims above 256, which go by slabs on the `triton` backend and have the latent kernel on `hopper`."""

import functools
import itertools
from dataclasses import replace

import pytest
import torch

import foveal
from foveal.testing import assert_attention_accurate

pytest.importorskip("triton")

from foveal._attention.backends.triton import slabs, wide_plans

from . import test_serving
from .cases import COVERING, WIDE, WIDE_HEADS, Size, build, long_size_of, sizes_of
from .targets import FP8, FULL, HOPPER, INTERPRETER, TRITON, alone, on, poisoned_allocations, same_bits, with_gradients

BRIEF = Size(261, 135, 140, 30, 3, 200, batch=1, heads=2)
# For tiles of 16, in which the interpreter meets every edge in a few steps.
TINY = Size(35, 43, 12, 3, 2, 30, batch=1, heads=2), Size(53, 19, 5, 18, 17, 16, "top_left", batch=1, heads=4)


@pytest.fixture
def many_slabs(monkeypatch):
    """Every slab has one tile of queries and at most two KV heads. The list collects the calls' divisions."""
    divisions = []

    def divide(operands, tile, rows, most_tiles):
        divisions.append(slabs.divide(operands, tile, 2, 1))
        return divisions[-1]

    monkeypatch.setattr(wide_plans, "divide", divide)
    return divisions


def use_tiny_tiles(monkeypatch):
    """Have heads of any dim go by slabs, in tiles of 16."""
    shape = wide_plans.Shape(step=16, width=32, warps=4, stages=2)
    for name in "WGMMA", "FP32":
        monkeypatch.setattr(wide_plans, name, wide_plans.Shapes(16, *[shape] * 4))
    for name, value in {"WIDEST_FUSED": 0, "SHORTEST": 0, "OUTPUT_ROWS": 16}.items():
        monkeypatch.setattr(wide_plans, name, value)


def check(target, variant, size):
    if variant.dtype == torch.bfloat16:
        variant = replace(variant, dtype=target.half)
    q, k, v, options = build(variant, size, target.device)
    attention = functools.partial(foveal.attention, backend=target.backend)
    with poisoned_allocations():
        assert_attention_accurate(attention, q, k, v, backward=variant.trains, **options)


def _param(target, variant, size):
    name = f"{target.name}-{variant.name}"
    marks = [*target.marks, pytest.mark.xdist_group(name)]
    return pytest.param(target, variant, size, id=f"{name}-{size.name}", marks=marks)


def _on_gpu():
    for variant in WIDE_HEADS:
        targets = (TRITON, HOPPER) if variant.dtype.itemsize == 2 else (TRITON,)
        for target, size in itertools.product(targets, (*sizes_of(variant), long_size_of(variant))):
            yield _param(target, variant, size)


@pytest.mark.parametrize(("target", "variant", "size"), list(_on_gpu()))
def test_accurate(target, variant, size):
    check(target, variant, size)


def _in_many_slabs():
    for variant in WIDE_HEADS:
        if variant.trains:
            yield _param(TRITON, variant, sizes_of(variant)[5])
            yield from [_param(INTERPRETER, variant, BRIEF)] * FULL


@pytest.mark.parametrize(("target", "variant", "size"), list(_in_many_slabs()))
def test_accurate_in_many_slabs(target, variant, size, many_slabs):
    check(target, variant, size)
    assert len(many_slabs) >= 2 and all(division.query_parts > 1 for division in many_slabs)


def _in_tiny_tiles():
    for variant, size in itertools.product((*COVERING, *WIDE), TINY):
        if FULL or (variant.name, size) == ("cover7", TINY[0]):
            narrow = replace(variant, dim=min(variant.dim, 40), v_dim=24 if variant.v_dim else None)
            yield _param(INTERPRETER, narrow, size)


@pytest.mark.parametrize(("target", "variant", "size"), list(_in_tiny_tiles()))
def test_every_feature_by_slabs(target, variant, size, many_slabs, monkeypatch):
    use_tiny_tiles(monkeypatch)
    check(target, variant, size)
    assert len(many_slabs) >= 2


@on(INTERPRETER)
@pytest.mark.parametrize("hint", [None, 1] if FULL else [1])
def test_slabs_need_no_true_hint_of_the_longest_sequence(target, hint, monkeypatch):
    """A slab has two tiles of queries here, and the last lie past the longest sequence."""
    use_tiny_tiles(monkeypatch)
    monkeypatch.setattr(wide_plans, "DEPTH", 32)
    q, k, v = (tensor[0] for tensor in target.qkv(1, 70, 70, 1, 16))
    layout = foveal.Packed(target.integers(0, 3, 3, 43, 60, 0), max_seqlen_q=hint)
    target.check(q + 1, k, v + 1, causal=True, sequences=layout)


@on(INTERPRETER)
@pytest.mark.skipif(not FULL, reason="runs with FOVEAL_TEST_FULL=1")
def test_slabs_with_a_score_function_and_two_levels(target, monkeypatch):
    use_tiny_tiles(monkeypatch)
    monkeypatch.setattr(wide_plans, "has_very_long_rows", lambda *_: True)
    q, k, v = target.qkv(1, 35, 43, 2, 24)
    target.check(q, k, v + 1, causal=True, score_mod=lambda s, b, h, i, j: s * (1 + (i - j) / 100))


@on(HOPPER)
def test_a_latent_gets_the_bits_of_a_separate_v(target):
    q, k, _ = target.qkv(3, 300, 1500, 16, 576, kv_heads=1)
    k, options = k + 0.5, {"causal": True, "batch_invariant": True}
    found = target.attention(q, k, k[..., :512].clone(), **options)
    assert torch.equal(found, target.attention(q, k, k[..., :512], **options))


@on(HOPPER)
@pytest.mark.parametrize(("heads", "dim", "page_size"), [(128, 576, 64), (16, 512, 16)])
def test_an_fp8_latent_cache(target, heads, dim, page_size):
    shape = {"kv_heads": 1, "dim": dim, "v_dim": 512, "page_size": page_size, "latent": True, "cache_dtype": FP8}
    sinks = torch.randn(heads, device=target.device)
    for lengths in [(1, 4099), (1, 1), (1, 64), (1, 0)], [(4, 2000), (3, 2), (2, 700), (20, 90), (0, 9)] * 8:
        q, k, v, layout = test_serving.step(target, lengths, heads, **shape)
        factor = 0.5 + torch.rand(len(lengths), 1, device=target.device)
        assert foveal.explain(q, k, v, sequences=layout).backend == "hopper"
        test_serving.check(target, q, k, v, layout, causal=True, descale=(None, factor, factor), sink_logits=sinks)


@on(TRITON, HOPPER)
@alone
def test_very_long_sums_keep_their_accuracy(target):
    """In fp16 the tensor cores add up 32,768 terms. The values have a mean, so that a loss would show."""
    for queries, keys in (8200, 33_000), (70_000, 130):
        q, k, v = target.qkv(1, queries, keys, 1, 320, dtype=torch.float16)
        target.check(q + 0.25, k, v + 1, sink_logits=torch.zeros(1, device=q.device))


@on(TRITON, HOPPER)
@alone
def test_a_long_call_takes_linear_memory_and_repeats_its_bits(target):
    q, k, v = target.qkv(1, 32_768, 32_768, 16, 512, kv_heads=8)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    first = with_gradients(target.attention, q, k, v, causal=True, dout=q)
    assert torch.cuda.max_memory_allocated() - before < 7 * q.nbytes
    assert all(map(same_bits, first, with_gradients(target.attention, q, k, v, causal=True, dout=q)))
