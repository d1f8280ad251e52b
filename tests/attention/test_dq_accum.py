"""Spare warps zero and postprocess the dQ accumulator beside the main loop of the backward kernel.

It begins only after the first wave of tiles. A margin that leaves a few thread blocks gives small problems many waves.
A deterministic call's tiles add to the accumulator in a fixed order, whatever thread blocks run them.
"""

import contextlib
import itertools
import random
from unittest import mock

import pytest
import torch

import foveal

pytest.importorskip("triton")

from foveal._attention.backends.hopper import tuning
from foveal._runtime.call_cache import clear_caches
from tests.compile.attention import plans_of
from tests.compile.cards import CARDS, meta

from .targets import HOPPER, on, poisoned_allocations, same_bits, with_gradients

FEW_BLOCKS = {"sm_margin": 126}
QUERIES, KEYS = [2600, 0, 129, 900, 1, 700], [2300, 300, 0, 2500, 77, 0]


def problem(layout, device, dim):
    """Return Q, K and V with 4 / 2 heads, and their layout. Some sequences have no queries, and some no keys."""

    def integers(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    if layout == "packed":
        rows = (sum(QUERIES) + 200,), (sum(KEYS) + 200,)
        sequences = foveal.Packed(
            *(integers(itertools.accumulate(n, initial=0)) for n in (QUERIES, KEYS)), max_seqlen_q=2600
        )
    elif layout == "padded":
        rows = (4, 2600), (4, 2500)
        sequences = foveal.Padded(
            q_lengths=integers(QUERIES[:4]), k_lengths=integers(KEYS[:4]), k_start=integers([0, 0, 0, 131])
        )
    else:
        rows, sequences = ((2, 2100), (2, 2500)), None
    shapes = (*rows[0], 4, dim), (*rows[1], 2, dim), (*rows[1], 2, min(dim, 128))
    return [(torch.randn(shape, device=device) + 0.25).bfloat16() for shape in shapes], sequences


def accumulator_of(q, k, v, **options):
    _, (_, plan) = plans_of("hopper", CARDS[90], q, k, v, **options)
    return plan.launches[-1].arguments["row_stats"].dq_accum


@pytest.mark.parametrize("layout", ["dense", "padded", "packed"])
def test_these_problems_leave_work_to_the_spare_warps(layout):
    inputs, sequences = problem(layout, "meta", 128)
    accum = accumulator_of(*inputs, sequences=sequences, causal=layout == "padded", **FEW_BLOCKS)
    assert 0 < accum.prezeroed < accum.blocks / 4


def test_a_single_wave_is_zeroed_beforehand():
    accum = accumulator_of(*[meta(1, 2048, 4, 128)] * 3)
    assert accum.prezeroed == accum.blocks == 64


@on(HOPPER)
@pytest.mark.parametrize(
    ("layout", "dim", "causal"),
    [("dense", 64, False), ("dense", 72, True), ("dense", 192, False), ("padded", 128, True), ("packed", 128, False)],
)
def test_gradients(target, layout, dim, causal):
    inputs, sequences = problem(layout, target.device, dim)
    target.check(*inputs, sequences=sequences, causal=causal, **FEW_BLOCKS)


@on(HOPPER)
def test_gradients_where_a_tile_spans_a_group(target):
    target.check(*target.qkv(4, 300, 2200, 32, 128, kv_heads=8))


@contextlib.contextmanager
def ordering_any_size():
    clear_caches()
    try:
        with mock.patch.multiple(tuning, ORDERED_WAVES=0, _staggered_heads=lambda *_: 2):
            yield
    finally:
        clear_caches()


@pytest.fixture
def any_size_is_ordered():
    with ordering_any_size():
        yield


def is_ordered(q, k, v, **options):
    _, (_, plan) = plans_of("hopper", CARDS[90], q, k, v, deterministic=True, **options)
    return any(launch.arguments.get("turns") is not None for launch in plan.launches)


def test_long_deterministic_calls_add_dq_in_order():
    q = meta(4, 4096, 16, 128)
    assert is_ordered(q, q, q) and is_ordered(q, q, q, causal=True)
    assert not is_ordered(q, q, q, window=(3000, 0))
    assert not is_ordered(q, q, q, mask=meta(4, 1, 1, 4096, dtype=torch.bool))
    assert not is_ordered(*[meta(1, 4096, 2, 128)] * 3)
    assert is_ordered(meta(6, 1100, 32, 128), *[meta(6, 2200, 8, 128)] * 2)


ORDERED = [("dense", 64, False), ("dense", 192, False), ("padded", 128, True), ("packed", 128, True)]


@pytest.mark.parametrize(("layout", "dim", "causal"), ORDERED)
def test_these_problems_add_dq_in_order(layout, dim, causal, any_size_is_ordered):
    inputs, sequences = problem(layout, "meta", dim)
    assert is_ordered(*inputs, sequences=sequences, causal=causal)


@on(HOPPER)
@pytest.mark.parametrize(("layout", "dim", "causal"), ORDERED)
def test_ordered_gradients(target, layout, dim, causal, any_size_is_ordered):
    inputs, sequences = problem(layout, target.device, dim)
    options = {"sequences": sequences, "causal": causal, "deterministic": True}
    for align in "bottom_right", "top_left":
        target.check(*inputs, align=align, **options)
    on_few, on_many = (with_gradients(target.attention, *inputs, sm_margin=n, **options) for n in (126, 0))
    assert all(map(same_bits, on_few, on_many))


@on(HOPPER)
@pytest.mark.parametrize("offsets", [[0, 2600, 3500, 0, 0], [0, 0, 2600, 2600, 3500]], ids=["unused", "empty"])
def test_ordered_gradients_with_offsets_of_zero(target, offsets, any_size_is_ordered):
    inputs, _ = problem("packed", target.device, 128)
    options = {"causal": True, "deterministic": True}
    found, expected = (
        with_gradients(target.attention, *inputs, sequences=foveal.Packed(cu, cu, max_seqlen_q=2600), **options)
        for cu in (target.integers(*offsets), target.integers(0, 2600, 3500))
    )
    assert all(same_bits(a[:3500], b[:3500]) for a, b in zip(found, expected, strict=True))


@on(HOPPER)
def test_ordered_gradients_where_a_tile_spans_a_group(target):
    target.check(*target.qkv(6, 1100, 2200, 32, 128, kv_heads=8), deterministic=True)


@on(HOPPER)
@pytest.mark.parametrize("deterministic", [False, True])
def test_wrong_offsets_neither_hang_nor_reach_the_next_call(target, deterministic, any_size_is_ordered):
    inputs, right = problem("packed", target.device, 128)
    rng, options = random.Random(0), FEW_BLOCKS | {"deterministic": deterministic}
    for _ in range(8):
        values = [-(2**31), -1, 0, 2**31 - 1, *(rng.randrange(6000) for _ in range(8))]
        wrong = foveal.Packed(*(target.integers(*rng.choices(values, k=7)) for _ in range(2)), max_seqlen_q=2600)
        with poisoned_allocations():
            with_gradients(target.attention, *inputs, sequences=wrong, **options)
    target.check(*inputs, sequences=right, **options)


@on(HOPPER)
def test_thread_blocks_that_start_late(target):
    from foveal._bench.contention import holding

    inputs = target.qkv(4, 300, 2200, 32, 128, kv_heads=8)
    expected = with_gradients(target.attention, *inputs)
    with holding(100, inputs[0].device):
        found = with_gradients(target.attention, *inputs)
    for late, usual in zip(found, expected, strict=True):  # Sums that arrive in another order may round the other way.
        assert (late - usual).abs().max() <= torch.finfo(usual.dtype).eps * usual.abs().max()
