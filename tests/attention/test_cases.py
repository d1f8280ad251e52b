"""Every case on every backend, against fp64: the output, the LSE and all gradients.

An id reads `target-variant-size`, so `-k "hopper and cover3"` or `-k decode` selects.
"""

import functools
from dataclasses import replace
from itertools import permutations

import pytest
import torch

import foveal
from foveal._attention.backends.torch import spans, tiles
from foveal.testing import assert_attention_accurate

from .cases import COVERING, FEATURES, PLAIN, VARIANTS, Size, build, long_size_of, sizes_of
from .targets import (
    AMPERE_INTERPRETER,
    CAPABILITY,
    CPU,
    EVERY,
    FP8,
    FULL,
    GLUON,
    HOPPER,
    INTERPRETER,
    TORCH,
    TRITON,
    poisoned_allocations,
    same_bits,
)
from .views import VIEWS

# The interpreter takes about a second for every twenty tiles.
BRIEF, BRIEF_DECODING = Size(131, 69, 40, 30, 3, 50, heads=2), Size(2, 261, 250, 1, 4, 300, heads=2)
INTERPRETED = {variant.name for variant in COVERING} | {"plain64", "causal192x128", "fp32ragged", "odd111", "pages5"}
INTERPRETED_DECODING = {"cover6", "fp8cache", "pages1"}


def _sizes(target, variant):
    sizes = sizes_of(variant)
    if target == GLUON:
        sizes = (*sizes, long_size_of(variant))
        return [size for size in sizes if variant.suits(target) and not size.decoding]
    if target == AMPERE_INTERPRETER:
        brief = BRIEF._replace(batch=1) if variant.layout == "dense" else BRIEF
        return [brief] * (variant.suits(target) and (FULL or variant.name in INTERPRETED))
    if target == TORCH:
        return sizes[1], sizes[-1]
    if variant.dtype == FP8 and (target == INTERPRETER or (target == TRITON and CAPABILITY < 89)):
        return []
    if target == INTERPRETER and not FULL:
        brief = BRIEF._replace(batch=1) if variant.layout == "dense" else BRIEF
        return [brief] * (variant.name in INTERPRETED) + [BRIEF_DECODING] * (variant.name in INTERPRETED_DECODING)
    if target == CPU and not FULL:
        return sizes[:1] if variant in PLAIN else (*sizes[1:3], sizes[-1])
    return [size for size in sizes if target.device == "cuda" or size.batch == 2]


def _cases():
    for target in *reversed(EVERY), AMPERE_INTERPRETER:
        for variant in VARIANTS:
            for size in _sizes(target, variant):
                name = f"{target.name}-{variant.name}"
                shares_kernels = pytest.mark.xdist_group(target.name if target == TORCH else name)
                yield pytest.param(
                    target, variant, size, id=f"{name}-{size.name}", marks=[*target.marks, shares_kernels]
                )


@pytest.mark.parametrize(("target", "variant", "size"), list(_cases()))
def test_accurate(target, variant, size, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE", tiles.TileShape(128, 96, 1 << 16))  # so that small cases cross its edges
    if variant.dtype == torch.bfloat16:
        variant = replace(variant, dtype=target.half)
    q, k, v, options = build(variant, size, target.device)
    inputs = [t for t in (q, k, v, *options.values()) if isinstance(t, torch.Tensor)]
    before = [t.clone() for t in inputs]

    attention = functools.partial(foveal.attention, backend=target.backend)
    with poisoned_allocations():
        assert_attention_accurate(attention, q, k, v, backward=variant.trains, through_lse=size.keys != 129, **options)
    assert all(map(same_bits, inputs, before)), "an input was written to"


@pytest.mark.parametrize(
    "variant", [v for v in VARIANTS if v.layout in ("padded", "paged")], ids=lambda variant: variant.name
)
def test_the_torch_backend_without_reading_lengths(variant, monkeypatch):
    """The way that it takes on a GPU, where reading a value would stall the host."""

    def blindly(*inputs, **options):
        with monkeypatch.context() as patch:
            for reader in "__bool__", "__int__", "item", "tolist":
                patch.setattr(torch.Tensor, reader, lambda _: pytest.fail("a value was read on the host"))
            return attention(*inputs, **options)

    attention = foveal.attention
    monkeypatch.setattr(foveal, "attention", blindly)
    for module in spans, tiles:
        monkeypatch.setattr(module, "may_read", lambda tensor: False)
    test_accurate(CPU, variant, sizes_of(variant)[1], monkeypatch)


def test_a_wrong_objection_from_the_hopper_backend_is_no_skip():
    """On the CPU it objects to everything."""
    target = HOPPER._replace(device="cpu")
    q, k, v = target.qkv(2, 70, 70, 2)
    for view in VIEWS:
        with pytest.raises((ValueError, pytest.skip.Exception), match="needs a Hopper GPU") as raised:
            target.attention(q, VIEWS[view](k), v)
        assert (raised.type is ValueError) == (view not in ("dim_first", "off_by_one")), view


def test_every_two_features_meet_and_part():
    assert all(variant.suits(HOPPER) and variant.trains for variant in COVERING)
    for one, other in permutations(FEATURES, 2):
        beside = {variant.has(other) for variant in COVERING if variant.has(one)}
        assert beside == ({True} if (one, other) == ("sink_tokens", "window") else {True, False}), (one, other)


@pytest.mark.parametrize("feature", FEATURES)
def test_every_feature_meets_every_layout_and_precision(feature):
    having = [variant for variant in VARIANTS if variant.has(feature)]
    assert {variant.layout for variant in having if variant in COVERING} == {"dense", "packed", "padded"}
    assert {variant.dtype.itemsize for variant in having} >= ({2, 4} if feature == "deterministic" else {1, 2, 4})
    assert feature == "deterministic" or any(variant.layout.startswith("paged") for variant in having)
