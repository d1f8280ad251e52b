"""The accuracy rule catches a scale that is off by 0.5%, and does not take rounding for one."""

import functools
import random

import pytest
import torch

from foveal.testing import assert_attention_accurate, inaccuracy, random_qkv

from ..attention.targets import FULL
from .emulation import FP8, emulated_attention

BF16 = torch.bfloat16


def with_a_scaled_output(factor, *inputs, **options):
    out, lse = emulated_attention(*inputs, **options)
    return out * factor, lse


@pytest.mark.parametrize("factor", [1.005, 0.995])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mean", [0, 1])
def test_an_output_that_is_off_by_half_a_percent_is_caught(factor, causal, mean):
    q, k, v = random_qkv(1, 64, 64, 2, 32, dtype=BF16)
    with pytest.raises(AssertionError, match=rf"^out: scale error {'[+]' if factor > 1 else '-'}0\.[45]\d%"):
        assert_attention_accurate(functools.partial(with_a_scaled_output, factor), q, k, v + mean, causal=causal)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_gradient_that_is_off_by_one_percent_is_caught(name):
    def faulty(q, k, v, **options):
        {"q": q, "k": k, "v": v}[name].register_hook(lambda gradient: gradient * 1.01)
        return emulated_attention(q, k, v, **options)

    with pytest.raises(AssertionError, match=f"^d{name}: scale error"):
        assert_attention_accurate(faulty, *random_qkv(1, 128, 128, 2, 64, dtype=BF16))


def test_an_fp8_output_that_is_two_percent_short_is_caught():
    inputs = random_qkv(1, 128, 256, 2, 64, dtype=FP8)
    with pytest.raises(AssertionError, match=r"^out: scale error -"):
        assert_attention_accurate(functools.partial(with_a_scaled_output, 0.98), *inputs, backward=False)


@pytest.mark.parametrize("shape", [(20_000,), (2, 10_000), (200, 100)])
def test_any_large_tensor_is_tested(shape):
    exact = torch.randn(shape, dtype=torch.float64)
    assert inaccuracy(exact.to(BF16), exact, exact.to(BF16)) is None
    assert inaccuracy((1.005 * exact).to(BF16), exact, exact.to(BF16)).startswith("scale error +0.50%")


def test_a_few_rows_are_no_evidence():
    """Their errors may happen to agree, whether they stand alone, dominate the other rows, or are repeated."""
    few = torch.randn(8, 64, dtype=torch.float64)
    for exact in few, torch.cat([few, 1e-4 * torch.randn(500, 64)]), few.repeat(100, 1):
        assert inaccuracy((1.006 * exact).to(BF16), exact, exact.to(BF16)) is None


def test_a_rounding_that_every_entry_shares_is_allowed():
    exact = torch.randn(500, 64, dtype=torch.float64)
    assert inaccuracy((exact * (1 + 0.99 * 2**-8)).to(BF16), exact, exact.to(BF16)) is None


def test_underflow_is_no_scale_error():
    exact = 2e-8 * torch.rand(500, 64, dtype=torch.float64)
    assert inaccuracy(exact.half(), exact, exact) is None


def draw_problem(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, dim = rng.choice([BF16, BF16, torch.float16, FP8]), rng.choice([8, 64, 128])
    queries, keys = (rng.choice([1, 3, rng.randint(1, 70), rng.randint(1, 400)]) for _ in range(2))
    q, k, v = random_qkv(rng.randint(1, 2), queries, keys, rng.choice([1, 4]), dim)
    v += rng.choice([0, 0, 1, -1])
    if rng.random() < 0.2:  # a few large values dominate
        v *= 1 + 30 * (torch.rand_like(v[..., :1]) < 0.02)
    # From uniform probabilities to rows that are nearly one-hot.
    scale = rng.choice([0, 0.2, 1, 1, 1, 2, 8]) * dim**-0.5
    attention = functools.partial(emulated_attention, stale_max=rng.random() < 0.5)
    options = {"causal": rng.random() < 0.5, "through_lse": rng.random() < 0.5, "backward": dtype != FP8}
    return attention, [t.to(dtype) for t in (q, k, v)], options | {"scale": scale}


def test_correct_kernels_raise_no_false_alarm(monkeypatch):
    monkeypatch.setattr("foveal.testing._accuracy._ERROR_RATIO", 1e9)  # so that every result reaches the test of scale
    for seed in range(3000 if FULL else 60):
        attention, inputs, options = draw_problem(seed)
        try:
            assert_attention_accurate(attention, *inputs, **options)
        except AssertionError as error:
            assert "scale error" not in str(error), f"seed {seed}"
