"""A call that is just like an earlier one replays its plan, which must change nothing but the time."""

import threading
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal._attention import checks, dispatch
from foveal._attention.backends.torch import passes

from .targets import CPU, INTERPRETER, KERNELS, on, poisoned_allocations, with_gradients
from .views import VIEWS


@pytest.fixture
def attention(target, monkeypatch):
    return lambda *inputs, **options: foveal.attention(*inputs, causal=True, backend=target.backend, **options)


def all_equal(found, expected):
    return all(torch.equal(a, b) for a, b in zip(found, expected, strict=True))


@on(CPU, *KERNELS)
def test_a_repeated_call_skips_the_checks_and_nothing_else(target, attention, monkeypatch):
    attention(*target.qkv(2, 70, 70, 2), return_lse=True)
    q, k, v = target.qkv(2, 70, 70, 2)
    with monkeypatch.context() as patch:
        patch.delattr(checks, "check_layout")
        out, lse = attention(q, k, v, return_lse=True)
    trained = attention(q.detach().requires_grad_(), k, v, return_lse=True)
    assert trained[0].requires_grad and all(map(torch.equal, (out, lse), trained))

    assert torch.equal(attention(VIEWS["heads_first"](q), k, v), out)
    assert not torch.equal(attention(q, k, v, scale=0.5), out)
    with torch.autocast(target.device, torch.float16):
        assert attention(q, k, v).dtype == torch.float16
    with forward_ad.dual_level():  # It is linear in V.
        tangent = forward_ad.unpack_dual(attention(q, k, forward_ad.make_dual(v, v))).tangent
    torch.testing.assert_close(tangent, out, atol=0.02, rtol=0.02)


@on(CPU, *KERNELS)
def test_autocast_is_followed_when_its_dtype_changes(target, attention, monkeypatch):
    inputs = target.qkv(2, 70, 70, 2)
    with torch.autocast(target.device, torch.bfloat16):
        out = attention(*inputs)
        with monkeypatch.context() as patch:
            patch.delattr(checks, "check_layout")
            assert torch.equal(attention(*inputs), out)
    with torch.autocast(target.device, torch.float16):
        assert attention(*inputs).dtype == torch.float16


@on(CPU, INTERPRETER, *KERNELS)
def test_repeated_training_skips_the_checks_of_both_passes(target, attention, monkeypatch):
    inputs, others = (target.qkv(1, 40, 40, 2, kv_heads=1) for _ in range(2))
    expected = with_gradients(attention, *inputs)
    with_gradients(attention, *others)
    monkeypatch.delattr(checks, "check_layout")
    monkeypatch.delattr(dispatch, "backward")
    assert all_equal(with_gradients(attention, *inputs), expected)


def _through_the_lse(attention, *inputs):
    out, lse = attention(*inputs, return_lse=True)
    return out * lse.transpose(1, 2)[..., None].to(out.dtype)


def _with_saved_tensors_moved(attention, *inputs):
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 8)[8:].view(tensor.shape).copy_(tensor)

    with torch.autograd.graph.saved_tensors_hooks(
        shifted, lambda t: VIEWS["heads_first"](t) if t.shape[-1] == 64 else t
    ):
        return attention(*inputs)


USES = {
    "through the LSE too": _through_the_lse,
    "through the LSE alone": lambda attention, *inputs: attention(*inputs, return_lse=True)[1],
    "a broadcast gradient": lambda attention, *inputs: attention(*inputs).sum(),
    "a strided gradient": lambda attention, *inputs: attention(*inputs).transpose(1, 2).contiguous(),
    "saved tensors moved": _with_saved_tensors_moved,
    "checkpointed": lambda attention, *inputs: checkpoint(attention, *inputs, use_reentrant=False),
}


@on(CPU, INTERPRETER, *KERNELS)
@pytest.mark.parametrize("use", USES)
def test_a_repeated_call_may_be_differentiated_in_a_new_way(target, attention, use):
    inputs, used = target.qkv(1, 40, 40, 2), partial(USES[use], attention)
    expected = with_gradients(used, *inputs)
    for _ in range(2):
        with_gradients(attention, *inputs)
    for _ in range(2):
        assert all_equal(with_gradients(used, *inputs), expected)


@on(CPU, INTERPRETER, *KERNELS)
def test_a_repeated_backward_pass_is_still_seen_and_still_has_a_history(target, attention):
    q, k, v = (tensor.requires_grad_() for tensor in target.qkv(1, 40, 40, 2))
    for _ in range(2):
        with_gradients(attention, q, k, v)
    out, dout = attention(q, k, v), torch.ones_like(q)
    with FlopCounterMode(
        display=False, custom_mapping={torch.ops.foveal.attention_backward: lambda *_, **__: 7}
    ) as seen:
        torch.autograd.grad(out, q, dout, retain_graph=True)
    assert seen.get_total_flops() == 7
    assert torch.autograd.grad(out, q, dout, create_graph=True)[0].requires_grad


@on(CPU)
def test_pytorchs_deterministic_switch_is_followed(target, attention, monkeypatch):
    inputs, asked, backward = target.qkv(1, 40, 40, 2), [], passes.backward
    monkeypatch.setattr(passes, "backward", lambda *args: asked.append(args[1].deterministic) or backward(*args))
    for _ in range(2):
        with_gradients(attention, *inputs)
        with_gradients(attention, *inputs, deterministic=True)
        with poisoned_allocations():
            with_gradients(attention, *inputs)
    assert asked == [False, True, True] * 2


@on(*KERNELS)
def test_new_threads_share_a_plan_but_not_their_tensors(target, attention):
    problems = [target.qkv(2, 70, 70, 2) for _ in range(4)]
    expected, found = [attention(*inputs) for inputs in problems], {}

    def work(number):
        found[number] = [attention(*problems[number]) for _ in range(300)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(all_equal(found[number], [out] * 300) for number, out in enumerate(expected))
