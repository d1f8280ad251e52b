"""The gradient of a bias: from the dS at hand, or on enough thread blocks, with the same sum however it is split."""

import pytest
import torch

pytest.importorskip("triton")

import foveal
from foveal._attention.auxiliary import bias_grad
from tests.compile.attention import plans_of
from tests.compile.cards import CARDS, meta

from .targets import AMPERE_INTERPRETER, INTERPRETER, KERNELS, on, same_bits, with_gradients


def warps_and_bytes(q, bias):
    """Return the warps of the kernel on an A100, and the bytes that they write."""
    launch = dict(plans_of("ampere", CARDS[80], q, q, q, bias=bias))["backward"].launches[-1]
    written = launch.arguments["dbias"]
    return launch.grid[0] * launch.options["num_warps"], torch.Size(written.shape).numel() * written.dtype.itemsize


@pytest.mark.parametrize(
    ("q", "bias"),
    [
        (meta(4096, 49, 3, 32), meta(3, 49, 49)),
        (meta(384, 384, 4, 32), meta(4, 384, 384)),
        (meta(32, 128, 128, 64), meta(128, 128)),
        (meta(512, 256, 8, 64), meta(256)),
    ],
    ids=["swin", "triangle", "shared by heads", "one for each key"],
)
def test_a_shared_bias_fills_the_gpu_with_little_scratch(q, bias):
    warps, written = warps_and_bytes(q, bias)
    assert warps >= 16 * CARDS[80].multiprocessors and written <= 16 << 20


def test_a_bias_that_fills_the_gpu_by_itself_is_written_directly():
    bias = meta(16, 1024, 1024)
    assert warps_and_bytes(meta(32, 1024, 16, 64), bias)[1] == bias.nbytes


@on(INTERPRETER, *KERNELS)
@pytest.mark.parametrize(("batch", "heads", "shape"), [(3, 1, (9, 12)), (1, 3, (12,))], ids=["sequences", "heads"])
def test_sums_that_are_split_unevenly(target, batch, heads, shape, monkeypatch):
    monkeypatch.setattr(bias_grad, "split_count", lambda terms, *_: min(terms, 2))
    q, k, v = target.qkv(batch, 9, 12, heads, 16)
    target.check(q, k, v + 1, bias=torch.randn(shape, device=target.device).to(q.dtype))


@on(*KERNELS)
def test_a_split_sum_is_accurate_and_repeats(target):
    q, k, v = target.qkv(1001, 49, 49, 3, 32)
    bias = torch.randn(3, 49, 49, device=target.device)
    target.check(q, k, v + 1, bias=bias)
    first, second = (
        with_gradients(lambda q, k, v, bias: target.attention(q, k, v, bias=bias), q, k, v, bias)[-1] for _ in range(2)
    )
    assert same_bits(first, second)


@pytest.mark.parametrize(("backend", "card"), [("hopper", 90), ("ampere", 80)])
def test_a_bias_that_is_not_shared_needs_no_more_scores(backend, card):
    q = meta(8, 200, 4, 64)
    for bias, recomputes in (meta(8, 4, 200, 200), False), (meta(4, 200, 200), True):
        launches = dict(plans_of(backend, CARDS[card], q, q, q, bias=bias))["backward"].launches
        assert any(launch.kernel is bias_grad.bias_grad_kernel for launch in launches) == recomputes


@on(INTERPRETER, AMPERE_INTERPRETER, *KERNELS)
@pytest.mark.parametrize("case", ["aligned", "odd", "causal", "padded", "atomic"])
def test_the_gradient_from_the_ds_at_hand(target, case):
    """Blocks that a kernel skips, and the rows and keys of padding, must get zeros."""
    queries, keys = (20, 72) if target.interpreted else (300, 264)
    keys -= case in ("odd", "atomic")
    q, k, v = target.qkv(2, queries, keys, 2, 16, dtype=torch.float32 if case == "atomic" else None)
    bias = torch.randn(1 if case == "atomic" else 2, 2, queries, keys, device=target.device).to(q.dtype)
    padded = foveal.Padded(q_lengths=target.integers(queries, 11), k_lengths=target.integers(5, keys - 3))
    target.check(q, k, v + 1, bias=bias, causal=case == "causal", sequences=padded if case == "padded" else None)
