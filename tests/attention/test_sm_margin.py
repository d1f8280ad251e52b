"""Attention beside the kernels of other streams."""

from unittest import mock

import pytest

import foveal
from foveal._attention import dispatch
from foveal.compat import flash_attn_interface as fa3
from foveal.testing import offsets_of

pytest.importorskip("triton")

from tests.compile.attention import integers, plans_of
from tests.compile.cards import CARDS, meta

from . import test_serving as serving
from .targets import CPU, HOPPER, INTERPRETER, on, same_bits, with_gradients
from .test_support_table import cell

STEP = meta(1, 16384, 32, 128), meta(1, 8192, 8, 128), meta(1, 8192, 8, 128)


def persistent_launches(*inputs, **options):
    launches = [launch for _, plan in plans_of("hopper", CARDS[90], *inputs, **options) for launch in plan.launches]
    return [launch for launch in launches if launch.kernel.__name__.startswith("hopper")]


@pytest.mark.parametrize(("sm_margin", "blocks"), [(None, 132), (0, 132), (16, 116), (1000, 1)])
def test_persistent_kernels_leave_the_margin(sm_margin, blocks):
    pages, paged = meta(512, 128, 8, 128), foveal.Paged(integers(32, 16), integers(32))
    training = persistent_launches(*STEP, sm_margin=sm_margin, window=(500, 0))  # dQ has its own launch
    (decoding,) = persistent_launches(
        meta(32, 1, 32, 128), pages, pages, sequences=paged, sm_margin=sm_margin, backward=False
    )
    assert [launch.grid[0] for launch in (*training, decoding)] == [blocks] * 4
    assert {launch.arguments["cfg"].shares_gpu for launch in (*training, decoding)} == {sm_margin is not None}


def test_long_tiles_and_all_on_a_shared_gpu_come_from_the_counter():
    small = [meta(1, 128, 2, 128)] * 3
    assert persistent_launches(*small)[0].arguments["counter"] is None
    for launch in *persistent_launches(*STEP), *persistent_launches(*small, sm_margin=0):
        assert launch.arguments["counter"] is not None


def test_on_a_shared_gpu_one_more_wave_costs_little():
    assert all(launch.arguments["schedule"].total > 15 * 132 for launch in persistent_launches(*STEP, sm_margin=8))


def test_a_margin_sends_small_decoding_to_the_persistent_kernel():
    inputs = meta(2, 1, 32, 128), meta(2, 4096, 8, 128), meta(2, 4096, 8, 128)
    assert [cell(CARDS[90], inputs, {"sm_margin": margin}) for margin in (None, 8)] == ["`triton`", "`hopper`"]


@on(CPU, INTERPRETER)
def test_the_other_backends_take_it(target):
    inputs = target.qkv(1, 3, 5, 1, 16)
    found, expected = (with_gradients(target.attention, *inputs, sm_margin=margin) for margin in (16, None))
    assert all(map(same_bits, found, expected))
    CPU.check(*inputs, sm_margin=16)


@pytest.mark.parametrize(("sm_margin", "error"), [(-1, ValueError), (1.5, TypeError)])
def test_a_bad_margin(sm_margin, error):
    for function in foveal.attention, fa3.flash_attn_func:
        with pytest.raises(error, match="sm_margin"):
            function(*CPU.qkv(1, 2, 2, 1), sm_margin=sm_margin)


@pytest.mark.parametrize(("given", "expected"), [(0, -1), (8, 8)])
def test_flash_attention_3_hands_it_to_every_pass(monkeypatch, given, expected):
    monkeypatch.setattr(dispatch, "_backend_of", selections := mock.Mock(wraps=dispatch._backend_of))
    q, k, v = CPU.qkv(1, 4, 4, 1)
    out, lse, *_ = fa3._flash_attn_forward(q, k, v, sm_margin=given)
    fa3._flash_attn_backward(out, q, k, v, out, lse, sm_margin=given)
    with_gradients(fa3.flash_attn_func, q, k, v, causal=True, sm_margin=given)
    fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=3, sm_margin=given)
    margins = [int(call.args[1].sm_margin) for call in selections.call_args_list]
    assert len(margins) >= 5 and set(margins) == {expected}


@on(HOPPER)
@pytest.mark.parametrize("causal", [False, True])
def test_training_with_any_margin(target, causal):
    for sm_margin in 0, 16, 1000:
        target.check(*target.qkv(2, 2100, 2500, 8, 128, kv_heads=2), causal=causal, sm_margin=sm_margin)


@on(HOPPER)
def test_packed_sequences_with_a_margin(target):
    layout = foveal.Packed(offsets_of([700, 0, 1, 1500]).to(target.device))
    inputs = [tensor[0] for tensor in target.qkv(1, 2300, 2300, 8, 128, kv_heads=2)]
    target.check(*inputs, causal=True, sequences=layout, sm_margin=8)


@on(HOPPER)
@pytest.mark.parametrize("cache", ["gathered", "latent"])
def test_serving_with_any_margin(target, cache):
    for mix, sm_margin in ("decoding", 8), ("mixed", 16), ("many", 0), ("one long", 1000):
        inputs = serving.step(target, serving.MIXES[mix], **serving.CACHES[cache] | {"heads": 8})
        serving.check(target, *inputs, causal=True, sm_margin=sm_margin)


@on(HOPPER)
def test_thread_blocks_that_start_late_change_no_result(target):
    from foveal._bench.contention import holding

    inputs, options = target.qkv(2, 2100, 2500, 8, 128, kv_heads=2), {"sm_margin": 0, "deterministic": True}
    expected = with_gradients(target.attention, *inputs, **options)
    with holding(16, inputs[0].device):
        found = with_gradients(target.attention, *inputs, **options)
    assert all(map(same_bits, found, expected))
