"""Accuracy does not fall with the length: many small terms beside a large one, and sums of terms of one sign."""

import math

import pytest
import torch

import foveal
from foveal._attention import problem
from foveal._attention.common import tile_scheduler
from foveal._attention.serving import fixed_splits
from foveal.testing import reference_attention

from .targets import (
    CAPABILITY,
    FP8,
    GLUON,
    INTERPRETER,
    KERNELS,
    SERVING,
    alone,
    on,
    poisoned_allocations,
    with_gradients,
)

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
MILLION = 1 << 20


def half_an_ulp(dtype):
    """Relative to the largest value of a binade, where it is least."""
    return torch.finfo(dtype).eps / 4


def assert_same_scale(actual, exact, tolerance):
    """Rounding errors average out over the entries, and truncated sums do not."""
    assert abs((actual.double() * exact).sum() / exact.square().sum() - 1) < tolerance
    assert (actual - exact).abs().max() < 4 * max(tolerance, torch.finfo(actual.dtype).eps) * exact.abs().max()


def with_a_sink(target, queries, keys, dim, dtype, share=0.9):
    """Key 0 takes `share` of each row and has the value 0, so the output is all the others'."""
    q, k, v = target.qkv(1, queries, keys, 1, dim, dtype=torch.float32)
    q, k, v = q / 2, k / 2, v / 2 + 1
    q[..., 0], k[..., 0] = 8, 0
    k[:, 0], v[:, 0] = 0, 0
    k[:, 0, :, 0] = math.log(keys * share / (1 - share)) * dim**0.5 / 8
    return q.to(dtype), k.to(dtype), v.to(dtype)


def as_pages(k, v, queries, page_size=64):
    """Return the pages and the layout in which sequences of so many queries each see all of K and V."""
    table = torch.arange(k.shape[1] // page_size, device=k.device).expand(len(queries), -1)
    layout = foveal.Paged(table, torch.full_like(table[:, 0], k.shape[1]))
    return k[0].unflatten(0, (-1, page_size)), v[0].unflatten(0, (-1, page_size)), layout


@on(*KERNELS)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("keys", [32_768, 131_072])
def test_fp8_keys_count_beside_a_sink(target, keys, dim):
    if CAPABILITY < 89:
        pytest.skip("needs fp8")
    q, k, v = with_a_sink(target, 256, keys, dim, FP8)
    out = target.attention(q.expand(40, -1, -1, -1), k.expand(40, -1, -1, -1), v.expand(40, -1, -1, -1))
    assert (out / reference_attention(q, k, v) - 1).abs().max() < 0.01


@on(*KERNELS)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_fp16_keys_count_beside_a_sink(target, batch_invariant):
    q, k, v = with_a_sink(target, 64, MILLION, 64, torch.float16, share=0.98)
    many = [t.expand(140, -1, -1, -1) for t in (q.repeat(1, 2, 1, 1), k, v)]  # so that no row is split
    out = target.attention(*many, batch_invariant=batch_invariant)
    assert_same_scale(out[-1:, :64], reference_attention(q, k, v), 2 * half_an_ulp(torch.float16))


@on(*KERNELS)
@pytest.mark.parametrize("dim", [64, 256])
def test_the_lse_does_not_drift_over_a_million_keys_in_fp16(target, dim):
    q, k, v = target.qkv(1, 128, MILLION, 1, dim, dtype=torch.float16)
    many = [t.expand(140, -1, -1, -1) for t in (q, k, v)]  # so that no row is split
    exact = (q[0, :, 0].double() @ k[0, :, 0].double().T * dim**-0.5).logsumexp(-1)
    assert (target.attention(*many, return_lse=True)[1][0, 0] - exact).abs().max() < 3e-5


@on(INTERPRETER)
@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}, {"window": (400, 0), "sink_tokens": 1}], ids=str)
@pytest.mark.parametrize("queries", [2, 130], ids=["split", "whole"])
def test_fp16_blocks_are_scaled_by_their_own_maximum(target, queries, options, monkeypatch):
    """Every other key has a P below fp16's least, and a large value."""
    monkeypatch.setattr(problem, "ACCURATE_TERMS_PER_EPS", 64 << 10)
    monkeypatch.setattr(fixed_splits, "FIXED_SPLIT", 64)
    q, k, v = with_a_sink(target, queries, 640, 16, torch.float16, share=1 - 1e-5)
    v[:, :64] = 0
    out, lse = target.attention(q, k, 4096 * v, return_lse=True, **options)
    exact, exact_lse = reference_attention(q, k, 4096 * v, return_lse=True, **options)
    assert_same_scale(out, exact, 2 * half_an_ulp(torch.float16))
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=2e-5)


@on(*KERNELS)
@HALVES
@pytest.mark.parametrize("kind", ["dense", "pages", "invariant pages", "latent"])
def test_outputs_over_a_million_keys(target, kind, dtype):
    dim, v_dim, heads = (576, 512, 16) if kind == "latent" else (128, 128, 2)
    q, k, v = target.qkv(1, 128 // heads, MILLION, heads, dim, kv_heads=1, v_dim=v_dim, dtype=dtype)
    # The scores rise along the row, so that O is rescaled between its flushes.
    q[..., 0], k[..., 0] = 2, torch.linspace(0, 1.5 * dim**0.5, MILLION, device=q.device)[:, None]
    k[..., 1:] += 1
    v = k[..., :v_dim] if kind == "latent" else v + 1
    exact = (q[0].double() @ k[0, :, 0].double().T * dim**-0.5).softmax(-1) @ v[0, :, 0].double()
    many = q.expand(264, -1, -1, -1)  # so that no row is split
    with poisoned_allocations():
        if kind == "dense":
            out = target.attention(many.repeat(1, 2, 1, 1), k.expand(264, -1, -1, -1), v.expand(264, -1, -1, -1))
        else:
            *pages, layout = as_pages(k, v, many)
            out = target.attention(many, *pages, sequences=layout, batch_invariant=kind == "invariant pages")
    assert_same_scale(out[0, : q.shape[1]], exact, half_an_ulp(dtype))


@on(*SERVING)
@pytest.mark.parametrize("masked", [False, True])
def test_a_row_keeps_its_bits_beside_very_long_ones(target, masked):
    """A call with short rows compiles no flush, and the rows of a tile cross a segment's end together."""
    edge = problem.longest_accurate_sum(torch.float16)
    q, k, v = target.qkv(1, edge + 512, edge + 512, 2, 64, kv_heads=1, dtype=torch.float16)
    options = {"causal": True, "batch_invariant": True}
    if masked:
        shift = torch.zeros((), dtype=torch.int32, device=q.device)
        options["mask_mod"] = lambda b, h, i, j: ((i + shift) // 50 + j // 256) % 3 == 0
    whole = target.attention(q, k, v + 1, **options)
    for start, stop in (300, 500), (edge - 40, edge), (edge - 3, edge + 200), (edge + 511, edge + 512):
        if masked:
            shift.fill_(start)
        part = target.attention(q[:, start:stop], k[:, :stop], v[:, :stop] + 1, **options)
        assert torch.equal(part, whole[:, start:stop])


@on(*KERNELS)
@HALVES
@pytest.mark.parametrize(
    ("dim", "deterministic", "whole_group"), [(128, False, True), (64, True, False), (256, False, True)]
)
@alone
def test_dk_and_dv_over_two_million_queries(target, dim, deterministic, whole_group, dtype, monkeypatch):
    """The sums run over a group of 16 heads. The queries and dO repeat, so one period is the reference."""
    monkeypatch.setattr(tile_scheduler, "MOST_WAVES", 1)
    if whole_group:  # Otherwise the group is divided, where that makes the sums short enough.
        monkeypatch.setattr(tile_scheduler, "has_very_long_sums", lambda *_: False)
    period, repeats, keys = 128, 1024, 34_816
    q, k, v = target.qkv(1, period, keys, 16, dim, kv_heads=1, dtype=dtype)
    q, dout = q / 2 + 0.5, torch.randn_like(q) / 2 + 1
    exact = with_gradients(reference_attention, q.double(), k.double(), v.double(), dout=dout.double())
    with poisoned_allocations():
        found = with_gradients(
            target.attention, q.repeat(1, repeats, 1, 1), k, v, dout=dout.repeat(1, repeats, 1, 1),
            deterministic=deterministic,
        )  # fmt: skip
    for actual, expected in zip(found[2:], exact[2:], strict=True):
        assert_same_scale(actual, expected * repeats, half_an_ulp(dtype))


@on(*KERNELS)
@HALVES
@alone
def test_dq_over_a_million_keys(target, dtype):
    """V follows K, so that the terms of dQ have one sign."""
    q, k, _ = target.qkv(1, 128, MILLION, 1, 64, dtype=dtype)
    dout = 256 * (torch.randn_like(q) + 1)  # as with a loss scale, so that dS is within fp16's range
    exact = with_gradients(reference_attention, q.double() / 4, k.double(), k.double(), dout=dout.double())
    found = with_gradients(target.attention, q / 4, k, k.clone(), dout=dout, deterministic=True)
    assert_same_scale(found[1], exact[1], half_an_ulp(dtype))


@on(INTERPRETER, GLUON)
@pytest.mark.parametrize("deterministic", [False, True])
@alone
def test_short_segments_change_results_only_by_rounding(target, deterministic, monkeypatch):
    monkeypatch.setattr(problem, "ACCURATE_TERMS_PER_EPS", int(128 / torch.finfo(target.half).eps))
    tokens, cuts = (200, (0, 30, 200)) if target.interpreted else (5000, (0, 128, 385, 2000, 5000))
    q, k, v = (t[0] for t in target.qkv(1, tokens, tokens, 2 if target.interpreted else 16, 64, kv_heads=2))
    layout = foveal.Packed(target.integers(*cuts), max_seqlen_q=tokens)
    target.check(q * 3, k, v + 1, causal=True, sequences=layout, deterministic=deterministic)
