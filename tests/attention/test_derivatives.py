"""The kernels of forward mode and of second derivatives, against fp64."""

from dataclasses import replace

import pytest
import torch

import foveal

from .cases import COVERING, PLAIN, WIDE, Size, build, sizes_of
from .derivatives import assert_derivatives_accurate
from .targets import CPU, FULL, HOPPER, INTERPRETER, TRITON, on

VARIANTS = {variant.name: variant for variant in (*PLAIN, *COVERING, *WIDE)}
ON_A_GPU = VARIANTS if FULL else ("causal128", "cover6", "cover0", "fp32")
SMALL = Size(21, 67, 30, 9, 3, 60, batch=1, heads=2)


@on(CPU)
@pytest.mark.parametrize("name", [variant.name for variant in (*COVERING, *WIDE)])
def test_every_feature(target, name):
    for size in sizes_of(VARIANTS[name])[:6] if FULL else [SMALL._replace(batch=2, heads=4)]:
        q, k, v, options = build(VARIANTS[name], size, target.device)
        assert_derivatives_accurate(target.attention, q, k, v, **options)


@on(INTERPRETER)
@pytest.mark.parametrize("name", VARIANTS if FULL else ("cover6", "fp32"))
def test_the_kernels_in_the_interpreter(target, name):
    variant = VARIANTS[name]
    variant = variant if variant.dtype == torch.float32 else replace(variant, dtype=target.half)
    size = SMALL._replace(batch=1 if variant.layout == "dense" else 2, queries=141 if FULL else SMALL.queries)
    q, k, v, options = build(variant, size, target.device)
    assert_derivatives_accurate(target.attention, q, k, v, **options)


@on(TRITON)
@pytest.mark.parametrize("name", ON_A_GPU)
def test_the_kernels(target, name):
    for size in sizes_of(VARIANTS[name])[:6]:
        q, k, v, options = build(VARIANTS[name], size, target.device)
        assert_derivatives_accurate(target.attention, q, k, v, **options)


@on(HOPPER)
@pytest.mark.parametrize("dim", [64, 128])
def test_long_rows_with_a_mean(target, dim):
    """The gradients come from the Hopper kernels, which read the statistics of the forward-mode kernel."""
    q, k, v = target.qkv(1, 512, 8192, 4, dim)
    assert_derivatives_accurate(target.attention, q, k + 0.5, v + 1)


@on(HOPPER)
def test_memory_is_linear(target):
    def peak(length):
        q, k, v = (tensor.requires_grad_() for tensor in target.qkv(1, length, length, 4, 64))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.func.jvp(foveal.attention, (q, k, v), (v, q, k))[1].square().sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(64 << 10) <= 8.1 * peak(8 << 10)
