"""The `short` backend: the shared cases at its own sizes, its runs of sequences, and which calls it gets."""

import functools
import math
from dataclasses import replace

import pytest
import torch

import foveal
from foveal._attention import internal
from foveal._attention.backends import BACKENDS
from foveal._attention.options import normalise
from foveal._attention.problem import AttentionProblem
from foveal._runtime import Plan, buffers_of, select
from foveal.testing import assert_attention_accurate, offsets_of

pytest.importorskip("triton")

from foveal._attention.backends.short import plans
from tests.compile.attention import integers, plans_of
from tests.compile.cards import CARDS, meta

from .cases import COVERING, FP16, FP32, WIDE, Size, Variant, build
from .derivatives import assert_derivatives_accurate
from .targets import FULL, SHORT, SHORT_INTERPRETER, on, poisoned_allocations, same_bits, with_gradients
from .views import VIEWS

both = on(SHORT_INTERPRETER, SHORT)

# One for each tile, and one of two tiles each way.
SIZES = (
    Size(13, 9, 5, 1, 2, 6, heads=2),
    Size(19, 31, 9, 4, 3, 16, "top_left", heads=2),
    Size(49, 63, 30, 20, 5, 40, heads=2),
    Size(67, 101, 70, 9, 3, 80, heads=2),
)
VARIANTS = (
    Variant("plain", FP16, 40, group=1),
    Variant("window_bias", FP16, 32, "dense", "bias softcap", group=1),
    Variant("padded_bias", FP16, 16, "padded", "causal bias", bias_axes="bhqk"),
    Variant("wide_bias", FP16, 160, "dense", "causal bias", group=1),
    Variant("wide_packed", FP16, 128, "packed", "causal"),
    Variant("wide_fp32", FP32, 72, "padded", "", v_dim=128),
    Variant("widest_fp32", FP32, 256, "dense", "causal bias", v_dim=160, group=1),
    Variant("tall_fp32", FP32, 64, "packed", "causal"),
    *(
        replace(variant, dim=min(variant.dim, widest), v_dim=variant.v_dim and min(variant.v_dim, widest - 8))
        for variant in (*COVERING, *WIDE)
        for widest in [128 // variant.dtype.itemsize]
    ),
)


# By default, these few. Between them they have every feature, layout and tile.
SAMPLE = {"plain": 0, "window_bias": 2, "cover0": 1, "cover3": 3, "cover4": 1, "cover6": 0, "fp32": 1}
SAMPLE |= {"wide_bias": 1, "wide_packed": 2, "wide_fp32": 0, "widest_fp32": 1, "tall_fp32": 2}


def _cases():
    for target in SHORT_INTERPRETER, SHORT:
        for variant in VARIANTS:
            for size in SIZES if FULL else [SIZES[SAMPLE[variant.name]]] if variant.name in SAMPLE else []:
                name = f"{target.name}-{variant.name}-{size.name}"
                yield pytest.param(target, variant, size, id=name, marks=target.marks)


@pytest.mark.parametrize(("target", "variant", "size"), list(_cases()))
def test_accurate(target, variant, size):
    variant = variant if variant.dtype == FP32 else replace(variant, dtype=target.half)
    if variant.layout != "dense" and (FULL or not target.interpreted):
        size = size._replace(batch=5, heads=4)  # with empty sequences of each kind
    elif target.interpreted and not FULL:
        size = size._replace(batch=1 if variant.layout == "dense" else 2, heads=variant.group)
    q, k, v, options = build(variant, size, target.device)
    with poisoned_allocations():
        assert_attention_accurate(target.attention, q, k, v + 1, **options)


@both
@pytest.mark.parametrize("axes", ["hqk", "k", "bq"] if FULL else ["hq"])
def test_runs_of_sequences_that_share_a_bias(target, axes, monkeypatch):
    """The sequences make runs of unequal lengths. The bias holds NaN where no sequence has a query."""
    monkeypatch.setattr(plans, "_runs", lambda *_: 2)
    monkeypatch.setattr(plans, "split_count", lambda *_: 2)
    q, k, v = target.qkv(5 if target.interpreted else 301, 11, 14, 2, 16, kv_heads=1)
    sizes = {"b": len(q), "h": 2, "q": 11, "k": 14}
    bias = torch.randn([size if axis in axes else 1 for axis, size in sizes.items()], device=target.device)
    if "q" in axes:
        bias[:, :, 10] = math.nan
    lengths = torch.randint(0, 11, (2, len(q)), device=target.device)
    target.check(q, k, v + 1, bias=bias, sequences=foveal.Padded(q_lengths=lengths[0], k_lengths=lengths[1] + 4))


@both
def test_grouped_heads_beside_a_bias_that_is_not_learned(target):
    q, k, v = target.qkv(2, 11, 14, 2, 16, kv_heads=1)
    bias = torch.randn(2, 11, 14, device=target.device)
    found, expected = (
        with_gradients(foveal.attention, q, k, v + 1, bias=bias, backend=name) for name in ("short", "torch")
    )
    torch.testing.assert_close(found, expected, atol=4 * torch.finfo(q.dtype).eps, rtol=4 * torch.finfo(q.dtype).eps)


@both
@pytest.mark.parametrize("hint", [None, 1, 1 << 20] if FULL else [1])
def test_a_wrong_hint_changes_no_result(target, hint):
    lengths = [3, 0, 33, 1] if target.interpreted else [3, 0, 700, 17, 65] + [2] * 100
    q, k, v = (t[0] for t in target.qkv(1, sum(lengths), sum(lengths), 1, 16))
    layout = foveal.Packed(offsets_of(lengths, device=target.device), max_seqlen_q=hint, max_seqlen_k=hint)
    target.check(q, k + 0.5, v + 1, sequences=layout, sink_logits=torch.ones(1, device=target.device))


@both
def test_very_long_sums_are_judged_without_the_hint(target, monkeypatch):
    monkeypatch.setattr("foveal._attention.problem.ACCURATE_TERMS_PER_EPS", 1 << 10)
    tokens, layout = meta(20, 1, 16, dtype=FP16), foveal.Packed(integers(21), max_seqlen_q=1)
    for _, plan in plans_of("short", CARDS[90], tokens, tokens, tokens, sequences=layout):
        assert plan.launches[-1].arguments["cfg"].two_level
    q, k, v = (t[0] for t in target.qkv(1, 20, 20, 1, 16, dtype=FP16))
    target.check(q, k, v + 1, sequences=foveal.Packed(target.integers(0, 1, 20), max_seqlen_q=1))


@both
def test_nan_in_one_sequence_stays_there(target):
    q, k, v = target.qkv(3, 5, 5, 1, 16)
    clean = with_gradients(target.attention, q, k, v)
    q[1] = k[1] = v[1] = math.nan
    assert all(same_bits(a[::2], b[::2]) for a, b in zip(with_gradients(target.attention, q, k, v), clean, strict=True))


@both
def test_any_strides(target):
    q, k, v = target.qkv(1, 9, 9, 2, 16)
    target.check(VIEWS["dim_first"](q), VIEWS["off_by_one"](k), v.transpose(1, 2).contiguous().transpose(1, 2))


@both
def test_the_backward_pass_takes_the_results_of_attention_over_more_keys(target):
    """Ring attention gives it those, and no statistics but the LSE."""
    q, k, v = target.qkv(1, 9, 30, 2, 16, dtype=FP32)
    dout = torch.randn_like(q)
    _, _, dk, dv = with_gradients(foveal.attention, q, k, v + 1, dout=dout, backend="torch")
    results = foveal.attention(q, k, v + 1, return_lse=True, backend="torch")
    found = internal.gradients(*normalise(q, k[:, :12], v[:, :12] + 1, backend="short"), dout, *results)
    torch.testing.assert_close((found.k, found.v), (dk[:, :12], dv[:, :12]))


@on(*[SHORT_INTERPRETER] * FULL, SHORT)
def test_the_portable_kernels_take_its_higher_derivatives(target):
    q, k, v = target.qkv(1, 9, 9, 1, 16)
    assert_derivatives_accurate(target.attention, q, k, v + 1)


@on(SHORT)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1024, 49, 49, 3, 32), None), ((2048, 16, 16, 8, 40), None), ((2048, 24, 24, 8, 16), FP32)]
)
def test_calls_of_models_get_it_and_repeat_bit_for_bit(target, shape, dtype):
    q, k, v = target.qkv(*shape, dtype=dtype)
    bias = torch.randn(shape[3], *shape[1:3], device=target.device).to(q.dtype)
    assert foveal.explain(q, k, v, bias=bias).backend == "short"
    target.check(q, k, v + 1)
    target.check(q, k, v + 1, bias=bias)
    run = functools.partial(with_gradients, lambda q, k, v, bias: foveal.attention(q, k, v, bias=bias), q, k, v, bias)
    assert all(map(same_bits, run(), run()))


def test_the_backward_pass_of_a_dense_batch_is_one_launch():
    q = meta(4096, 49, 3, 32)
    for _, plan in plans_of("short", CARDS[90], q, q, q, bias=meta(3, 49, 49)):
        (launch,) = plan.launches
        assert launch.grid[0] >= 4 * CARDS[90].multiprocessors


def selection(card, q, k=None, **options):
    k = q if k is None else k
    return select(BACKENDS, buffers_of(Plan(card), AttentionProblem(*normalise(q, k, k, **options))), card)


def packed(tokens, sequences, hint):
    return meta(tokens, 12, 32), None, {"sequences": foveal.Packed(integers(sequences + 1), max_seqlen_q=hint)}


@pytest.mark.parametrize(
    ("q", "k", "options", "is_short"),
    [
        pytest.param(meta(4096, 49, 3, 32), None, {"bias": meta(3, 49, 49)}, True, id="swin"),
        pytest.param(meta(8192, 16, 8, 40), None, {}, True, id="temporal"),
        pytest.param(meta(8192, 24, 8, 16, dtype=FP32), None, {}, True, id="tabular"),
        pytest.param(*packed(67_000, 2048, 60), True, id="packed"),
        pytest.param(*packed(67_000, 2048, None), False, id="no hint"),
        pytest.param(*packed(670_000, 2048, 60), False, id="a hint that must be wrong"),
        pytest.param(meta(4096, 65, 3, 32), None, {}, False, id="two tiles"),
        pytest.param(meta(4096, 49, 3, 64, dtype=FP32), None, {}, True, id="fp32"),
        pytest.param(meta(4096, 49, 3, 72, dtype=FP32), None, {}, False, id="too many registers"),
        pytest.param(meta(4096, 64, 3, 128), None, {}, True, id="dim 128"),
        pytest.param(meta(4096, 32, 3, 256), None, {}, True, id="dim 256"),
        pytest.param(meta(4096, 33, 3, 256), None, {}, False, id="too long for dim 256"),
        pytest.param(meta(8, 49, 3, 32), None, {}, False, id="few"),
        pytest.param(meta(4096, 1, 8, 64), meta(4096, 60, 2, 64), {}, False, id="decoding"),
        pytest.param(meta(8192, 16, 8, 40), None, {"sm_margin": 8}, False, id="a margin"),
    ],
)
def test_which_calls_get_it(q, k, options, is_short):
    for capability in 80, 89, 90:
        assert (selection(CARDS[capability], q, k, **options).backend.name == "short") == is_short


@pytest.mark.parametrize(
    ("q", "options", "reason"),
    [
        (meta(4096, 129, 3, 32), {}, "up to 128 queries and keys"),
        (meta(4096, 16, 3, 320), {}, "head dims up to 256"),
        (meta(4096, 16, 3, 32), {"batch_invariant": True}, "does not implement batch_invariant"),
        (meta(4096, 16, 3, 32), {"score_mod": lambda s, b, h, i, j: s * 2}, "does not implement score_mod"),
    ],
)
def test_what_it_refuses_goes_elsewhere(q, options, reason):
    chosen = selection(CARDS[90], q, **options)
    assert chosen.backend.name in ("hopper", "triton") and reason in " ".join(chosen.reasons["short"])
