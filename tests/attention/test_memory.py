"""Any strides, any alignment, empty and huge tensors. Nothing that the caller owns is written to."""

import pytest
import torch

import foveal
from foveal.testing import assert_accurate

from .targets import CPU, EVERY, INTERPRETER, KERNELS, TORCH, TRITON, alone, on, same_bits, with_gradients
from .views import VIEWS, off_by_one, within_nan


@on(CPU, TORCH, *KERNELS)
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(target, view):
    target.check(*map(VIEWS[view], target.qkv(2, 70, 70, 2)), causal=True)


@on(INTERPRETER)
def test_mixed_strides(target):
    q, k, v = target.qkv(2, 20, 30, 2)
    target.check(VIEWS["dim_first"](q), within_nan(k), off_by_one(v), causal=True)


@on(*EVERY)
def test_any_strides_of_the_incoming_gradient_which_is_left_alone(target):
    inputs = target.qkv(1, 20, 30, 2)
    for view in ["dim_first"] if target.interpreted else VIEWS:
        dout = VIEWS[view](torch.randn_like(inputs[0]))
        dense = dout.clone(memory_format=torch.contiguous_format)
        found = with_gradients(target.attention, *inputs, causal=True, dout=dout)
        assert same_bits(dout, dense), view
        torch.testing.assert_close(found, with_gradients(target.attention, *inputs, causal=True, dout=dense))


@on(*EVERY)
def test_a_graph_can_be_differentiated_twice(target):
    inputs = [t.requires_grad_() for t in target.qkv(1, 20, 30, 1)]
    results = target.attention(*inputs, causal=True, return_lse=True)
    kept = [*results, *map(torch.randn_like, results)]
    before = [t.clone() for t in kept]
    first, second = (torch.autograd.grad(results, inputs, kept[2:], retain_graph=True) for _ in range(2))
    assert all(map(same_bits, [*first, *kept], [*second, *before]))


@on(*EVERY)
def test_a_bias_need_not_be_aligned(target):
    q, k, v = target.qkv(1, 33, 77, 2)
    target.check(q, k, v, bias=off_by_one(torch.randn(2, 33, 77, device=target.device).to(q.dtype)))


@on(CPU, TORCH, *KERNELS)
def test_a_mask_and_a_bias_may_be_transposed_or_expanded(target):
    q, k, v = target.qkv(2, 33, 77, 2)
    bias = torch.randn(77, 33, device=target.device).T.expand(2, 2, 33, 77)
    target.check(q, k, v, bias=bias, mask=(torch.rand(77, 33, device=target.device) < 0.8).T)


@on(CPU, TORCH, TRITON)
@pytest.mark.parametrize("shape", [(0, 5, 7, 2), (2, 0, 7, 2), (2, 5, 0, 2), (2, 5, 7, 0), (0, 0, 0, 0)], ids=str)
def test_empty_tensors(target, shape):
    q, k, v = target.qkv(*shape)
    target.check(q, k, v, causal=True)
    bias, logits = (torch.randn(size, device=target.device) for size in (shape[1:3], shape[3]))
    target.check(q, k, v, bias=bias, sink_logits=logits, dropout_p=0.5)


@on(CPU, TORCH, TRITON)
def test_no_sequences_and_no_value_dims(target):
    target.check(*(t[0] for t in target.qkv(1, 3, 3, 2)), sequences=foveal.Packed(target.integers(0)))
    target.check(*target.qkv(1, 3, 4, 2, v_dim=0))


@alone
@on(CPU, *KERNELS)
@pytest.mark.parametrize(("batch", "heads"), [(65_536, 1), (1, 65_536)], ids=["batches", "heads"])
def test_more_batches_or_heads_than_a_grid_axis_holds(target, batch, heads):
    target.check(*target.qkv(batch, 2, 3, heads, 64 if target.device == "cuda" else 2), causal=True)


@alone
@on(*KERNELS)
def test_many_short_sequences_whose_padded_scratch_would_be_huge(target):
    q, k, v = target.qkv(8300, 1, 1, 16, 128)
    dout = torch.randn_like(q)
    out, dq, dk, dv = with_gradients(target.attention, q, k, v, dout=dout)
    assert torch.equal(out, v) and torch.equal(dv, dout)
    assert dq.abs().max() < 1e-4 and dk.abs().max() < 1e-4


@alone
@on(*KERNELS)
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "token", "head"])
def test_offsets_past_32_bits(target, axis):
    inputs = target.qkv(3, 130, 130, 3)
    inputs = (*inputs, torch.randn_like(inputs[0]))
    storage = torch.empty(2**31 + 2**26, dtype=target.half, device=target.device)
    strides = list(inputs[0].stride())
    strides[axis] += (2**31 // (inputs[0].shape[axis] - 1) + 2**19 - 1) // 2**19 * 2**19
    far = [storage.as_strided(t.shape, strides, n * 2**17).copy_(t) for n, t in enumerate(inputs)]
    options = {"causal": True, "deterministic": True}
    found = with_gradients(target.attention, *far[:3], dout=far[3], **options)
    assert all(map(torch.equal, found, with_gradients(target.attention, *inputs[:3], dout=inputs[3], **options)))


@alone
@on(*KERNELS)
def test_an_output_past_32_bits(target):
    q, k, v = (t.expand(2**14 + 1, -1, -1, -1) for t in target.qkv(1, 128, 16, 8, 128))
    out = target.attention(q, k, v)
    assert out.numel() > 2**31
    assert torch.equal(out[-1], out[0]) and torch.equal(out[:1], target.attention(q[:1], k[:1], v[:1]))


@alone
@on(*KERNELS)
def test_a_mask_past_32_bits(target):
    q, k, v = target.qkv(8, 4096, 4096, 28)
    mask = torch.empty(8, 28, 4096, 4096, dtype=torch.bool, device=target.device).bernoulli_(0.5)
    whole = with_gradients(target.attention, q, k, v, mask=mask, dout=v)
    last = with_gradients(target.attention, q[-1:], k[-1:], v[-1:], mask=mask[-1:], dout=v[-1:])
    for found, expected in zip(whole, last, strict=True):
        assert_accurate(found[-1:], expected, expected)


@alone
@on(TORCH, *KERNELS)
def test_memory_is_linear_in_the_length(target):
    q, k, v = target.qkv(1, 32_768, 32_768, 4)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with_gradients(target.attention, q, k, v, causal=True, dout=v)
    assert torch.cuda.max_memory_allocated() - before < (40 if target == TORCH else 8) * q.nbytes


@on(TORCH, *KERNELS)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu(target):
    target.check(*target._replace(device="cuda:1").qkv(2, 70, 70, 2), causal=True)
    assert torch.cuda.current_device() == 0


@on(INTERPRETER, *KERNELS)
@pytest.mark.parametrize("shape", [(1, 2, 1, 300), (1, 1, 150, 1)], ids=["keys", "queries"])
def test_a_broadcast_mask_without_block_lists(target, shape, monkeypatch):
    monkeypatch.setattr("foveal._attention.auxiliary.block_lists._most_entries", lambda _: 0)
    mask = torch.rand(shape, device=target.device) < 0.5
    target.check(*target.qkv(1, 150, 300, 2, 32), mask=mask, window=(200, 0))
