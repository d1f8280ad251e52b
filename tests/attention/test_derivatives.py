"""The kernels of forward mode and of second derivatives, against fp64."""

from dataclasses import replace

import pytest
import torch

import foveal
from foveal.testing import reference_attention

from . import mods
from .cases import COVERING, PLAIN, WIDE, Size, Variant, build, sizes_of
from .derivatives import assert_derivatives_accurate
from .targets import CPU, FULL, HOPPER, INTERPRETER, KERNELS, TRITON, on

VARIANTS = {variant.name: variant for variant in (*PLAIN, *COVERING, *WIDE)}
ON_A_GPU = VARIANTS if FULL else ("causal128", "cover6", "cover0", "fp32")
FOR_HOPPER = (
    VARIANTS["plain64"],
    VARIANTS["causal128"],
    Variant("local96x32", torch.float16, 96, "padded", "window sink_tokens chunk alibi sink_logits", v_dim=32),
)
SMALL = Size(21, 67, 30, 9, 3, 60, batch=1, heads=2)


@on(CPU)
@pytest.mark.parametrize("name", [variant.name for variant in (*COVERING, *WIDE)])
def test_every_feature(target, name):
    for size in sizes_of(VARIANTS[name])[:6] if FULL else [SMALL._replace(batch=2, heads=4)]:
        q, k, v, options = build(VARIANTS[name], size, target.device)
        assert_derivatives_accurate(target.attention, q, k, v, **options)


@pytest.mark.skipif(not FULL, reason="it is slow")
@on(INTERPRETER)
@pytest.mark.parametrize("name", VARIANTS)
def test_the_kernels_in_the_interpreter(target, name):
    variant = VARIANTS[name]
    variant = variant if variant.dtype == torch.float32 else replace(variant, dtype=target.half)
    size = SMALL._replace(batch=1 if variant.layout == "dense" else 2, queries=141)
    q, k, v, options = build(variant, size, target.device)
    assert_derivatives_accurate(target.attention, q, k, v, **options)


@on(TRITON)
@pytest.mark.parametrize("name", ON_A_GPU)
def test_the_kernels(target, name):
    for size in sizes_of(VARIANTS[name])[:6]:
        q, k, v, options = build(VARIANTS[name], size, target.device)
        assert_derivatives_accurate(target.attention, q, k, v, **options)


@on(HOPPER)
@pytest.mark.parametrize("variant", FOR_HOPPER, ids=lambda variant: variant.name)
def test_the_hopper_kernel_of_forward_mode(target, variant):
    for size in sizes_of(variant)[:7]:
        q, k, v, options = build(variant, size, target.device)
        assert_derivatives_accurate(target.attention, q, k, v, **options)


@on(CPU, *KERNELS)
@pytest.mark.parametrize("moving", range(3))
def test_a_missing_tangent_is_zero(target, moving):
    inputs = target.qkv(2, 200, 300, 4, 64)
    tangents = tuple(torch.randn_like(x) if i == moving else torch.zeros_like(x) for i, x in enumerate(inputs))

    def attend(x):
        return target.attention(*inputs[:moving], x, *inputs[moving + 1 :])

    found = torch.func.jvp(attend, (inputs[moving],), (tangents[moving],))
    assert all(map(torch.equal, found, torch.func.jvp(target.attention, tuple(inputs), tangents)))


@on(CPU, INTERPRETER, *KERNELS)
def test_functions_with_every_other_feature(target):
    """The score function is NaN wherever the mask function hides a score."""
    variant = Variant("all", target.half, 32, "padded", "causal window bias softcap alibi sink_logits dropout")
    size = SMALL._replace(queries=14, keys=35, batch=2) if target.interpreted else Size(141, 267, 90, 9, 3, 60)
    q, k, v, options = build(variant, size, target.device)
    gains = torch.linspace(0.5, 1.5, size.heads, device=target.device)
    functions = {
        "score_mod": lambda s, b, h, i, j: torch.where((i + j) % 5 == b, torch.nan, s.sin() * gains[h] + s),
        "mask_mod": lambda b, h, i, j: (i + j) % 5 != b,
    }
    assert_derivatives_accurate(target.attention, q, k, v, **options, **functions)


@on(CPU, *[INTERPRETER] * FULL, *KERNELS)
def test_a_block_mask(target):
    queries, keys = (70, 100) if target.interpreted else (300, 400)
    blocks = mods.top_k_blocks(target.device, 1, 2, queries, keys, (32, 32), 2, lambda b, h, i, j: (i + j) % 3 > 0)
    assert_derivatives_accurate(target.attention, *target.qkv(1, queries, keys, 2, 32), block_mask=blocks)


@on(CPU, INTERPRETER, TRITON)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_penalty_trains_the_tensors_of_a_score_function(target, deterministic):
    length = 12 if target.interpreted and not FULL else 40
    q, k, v = target.qkv(1, length, length, 2, 16, dtype=torch.float32)
    tensors = q, k, v, *mods.learned_tensors(target.device, 1, 2, length)

    def gradients(attention, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in tensors]
        out = attention(*leaves[:3], score_mod=mods.learned(*leaves[3:]), causal=True, deterministic=deterministic)
        (dq,) = torch.autograd.grad(out.sin().sum(), leaves[0], create_graph=True)
        return torch.autograd.grad(dq.square().sum(), leaves)

    exact = gradients(reference_attention, torch.float64)
    for found, expected in zip(gradients(target.attention, torch.float32), exact, strict=True):
        assert (found - expected).norm() < 32 * torch.finfo(torch.float32).eps * expected.norm()


def assert_second_order_as_in_torch(target, function, inputs, tangents, tokens=slice(None)):
    """Compare the results' tangents and their gradients, on these tokens, with the `torch` backend's."""

    def derivatives(attention):
        leaves = tuple(tensor.clone().requires_grad_() for tensor in inputs)
        moving, fixed = leaves[: len(tangents)], leaves[len(tangents) :]
        out, lse = torch.func.jvp(lambda *x: function(attention, *x, *fixed), moving, tangents)[1]
        gradients = torch.autograd.grad(out.sin().sum() + lse.sin().sum(), leaves)
        return out[tokens], lse.mT[tokens], [gradient[tokens] for gradient in gradients[:3]], gradients[len(moving) :]

    torch.testing.assert_close(derivatives(target.attention), derivatives(CPU.attention), rtol=1e-4, atol=1e-4)


@on(INTERPRETER)
def test_what_is_hidden_or_in_another_sequence_does_not_reach_a_second_derivative(target):
    q, k, v = (tensor[0] for tensor in target.qkv(1, 7, 7, 1, 16, dtype=torch.float32))
    visible = torch.ones(7, 7, dtype=torch.bool).tril(-1)  # The first query sees neither a key nor a sink.
    inputs = q, k, v, torch.randn(7, 7), torch.tensor([-torch.inf])
    tangents = tuple(torch.randn_like(tensor) for tensor in inputs)
    tangents[3][~visible] = v[4:] = torch.nan
    options = {"mask": visible, "sequences": foveal.Packed(target.integers(0, 4, 7)), "return_lse": True}

    def function(attention, q, k, v, bias, sinks):
        return attention(q, k, v, bias=bias, sink_logits=sinks, **options)

    assert_second_order_as_in_torch(target, function, inputs, tangents, slice(4))


@on(INTERPRETER)
def test_a_table_trains_through_a_tangent_behind_left_padding(target):
    qkv = target.qkv(1, 9, 9, 1, 16, dtype=torch.float32)
    options = {"causal": True, "sequences": foveal.Padded(k_start=target.integers(3)), "return_lse": True}

    def function(attention, q, k, v, table):
        return attention(q, k, v, score_mod=lambda score, b, h, i, j: score * table[i], **options)

    assert_second_order_as_in_torch(target, function, (*qkv, torch.rand(9)), tuple(map(torch.randn_like, qkv)))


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


@on(HOPPER)
def test_a_second_derivative_allocates_only_its_results_and_the_output(target):
    inputs = [tensor.requires_grad_() for tensor in target.qkv(1, 8192, 8192, 4, 128)]
    gradients = torch.autograd.grad(foveal.attention(*inputs), inputs, inputs[0], create_graph=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(gradients, inputs, inputs)
    assert torch.cuda.max_memory_allocated() - before < 5.5 * inputs[0].nbytes
