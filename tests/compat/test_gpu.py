"""The translations whose layouts the kernels meet nowhere else. Each combination compiles, so there are few."""

import functools

import pytest
import torch

from foveal import Packed, Padded
from foveal.compat import flash_attn as fa2
from foveal.compat import flash_attn_interface as fa3
from foveal.compat import flash_mla
from foveal.compat.flash_attn import flash_attn_interface as low
from foveal.compat.flash_attn.cute import interface as fa4
from foveal.compat.flash_attn.cute.block_sparsity import BlockSparseTensorsTorch
from foveal.compat.xformers.components.attention import core
from foveal.compat.xformers.ops import fmha
from foveal.testing import (
    assert_accurate,
    assert_attention_accurate,
    offsets_of,
    paged_cache,
    random_qkv,
    reference_attention,
)

from .biases import cases

pytestmark = pytest.mark.gpu
DEVICE, DTYPE = "cuda", torch.bfloat16
inputs = functools.partial(random_qkv, dtype=DTYPE, device=DEVICE)


def check(found, qkv, **options):
    assert_accurate(found, reference_attention(*qkv, **options), reference_attention(*qkv, **options, precision=DTYPE))


@pytest.mark.parametrize(
    ("name", "backward"),
    [
        ("BlockDiagonalCausalMask", True),
        ("BlockDiagonalCausalWithOffsetGappyKeysMask", False),
        ("PagedBlockDiagonalCausalWithOffsetGappyKeysMask", False),
        ("PagedBlockDiagonalCausalWithOffsetGappyKeysMask", True),
    ],
)
def test_block_biases(name, backward):
    bias, visible = cases(DEVICE)[name]

    def attend(q, k, v, **_):
        return fmha.memory_efficient_attention_partial(q, k, v, bias)

    qkv = inputs(1, *visible.shape, 4, 64, kv_heads=2)
    assert_attention_accurate(attend, *qkv, mask=visible.to(DEVICE), backward=backward)


def test_long_gappy_blocks_with_expanded_heads():
    q, k, v = inputs(1, 500, 700, 4, 64, kv_heads=2)
    kind = fmha.attn_bias.BlockDiagonalCausalWithOffsetGappyKeysMask
    bias = kind.from_seqlens([200, 300], [333, 5, 700], [367, 450], device=DEVICE)
    grouped = q.unflatten(2, (2, 2)), *(t.unsqueeze(3).expand(-1, -1, -1, 2, -1) for t in (k, v))
    found = fmha.memory_efficient_attention(*grouped, bias).flatten(2, 3)
    check(found, (q, k, v), mask=bias.materialize((500, 700), device=DEVICE) == 0)


def test_s_dmask_and_the_separate_passes_agree_with_the_kernels():
    qkv, settings = inputs(2, 150, 200, 2, 64), (0.25, 0.125, False, -1, -1, 0.0, None)
    out, lse, signed, rng_state = low._flash_attn_forward(*qkv, *settings, True)
    options = {"dropout_p": 0.25, "dropout_mask": signed[..., :150, :200] >= 0}
    check(out, qkv, **options)

    dout, found = torch.randn_like(out), [torch.empty_like(t) for t in qkv]
    low._flash_attn_backward(dout, *qkv, out, lse, *found, *settings, False, rng_state)
    expected = []
    for precision in (torch.float64, DTYPE):
        leaves = [t.to(precision).detach().requires_grad_() for t in qkv]
        result = reference_attention(*leaves, **options, precision=precision)
        expected.append(torch.autograd.grad(result, leaves, dout.to(precision)))
    for gradients in zip(found, *expected, strict=True):
        assert_accurate(*gradients)


def test_varlen_over_pages():
    q, k, v = inputs(2, 150, 256, 4, 64, kv_heads=2)
    cu_q, cu_k = offsets_of([100, 200], device=DEVICE), offsets_of([256, 222], device=DEVICE)
    table = torch.tensor([[1], [0]], dtype=torch.int32, device=DEVICE)
    q = q.flatten(0, 1)
    found = fa2.flash_attn_varlen_func(q, k.flip(0), v.flip(0), cu_q, cu_k, 200, 256, causal=True, block_table=table)
    check(found, (q, k.flatten(0, 1), v.flatten(0, 1)), causal=True, sequences=Packed(cu_q, cu_k))


def test_decoding_with_qv_over_a_latent_cache():
    wide_q, latent, _ = inputs(2, 1, 300, 16, 576, kv_heads=1)
    (qv, q), (v, k) = wide_q.split([512, 64], -1), latent.split([512, 64], -1)
    lengths = torch.tensor([300, 77], dtype=torch.int32, device=DEVICE)
    found = fa3.flash_attn_with_kvcache(q, k, v, qv=qv, cache_seqlens=lengths)
    check(found, (wide_q, latent, v), sequences=Padded(k_lengths=lengths))


def test_appending_with_qv_to_latent_pages():
    wide_q, latent, _ = inputs(2, 1, 320, 16, 576, kv_heads=1)
    lengths = torch.tensor([300, 77], dtype=torch.int32, device=DEVICE)
    new, stale = latent[[0, 1], lengths][:, None], latent.clone()
    stale[[0, 1], lengths] = torch.nan
    pages, _, table = paged_cache(stale, stale, 64)
    (qv, q), (v, k), (v_cache, k_cache) = (t.split([512, 64], -1) for t in (wide_q, new, pages))
    found = fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, qv, cache_seqlens=lengths, page_table=table)
    check(found, (wide_q, latent, latent[..., :512]), sequences=Padded(k_lengths=lengths + 1))


def test_flash_mla():
    q, latent, _ = inputs(2, 2, 320, 16, 576, kv_heads=1)
    pages, _, table = paged_cache(latent, latent, 64)
    lengths = torch.tensor([300, 77], dtype=torch.int32, device=DEVICE)
    out, _ = flash_mla.flash_mla_with_kvcache(q, pages, table, lengths, 512, *flash_mla.get_mla_metadata(), causal=True)
    check(out, (q, latent, latent[..., :512]), causal=True, sequences=Padded(k_lengths=lengths))


def test_the_separate_passes_of_version_4_with_a_sink():
    *qkv, sink = tensors = [*inputs(2, 150, 200, 2, 64), torch.randn(2, device=DEVICE)]
    out, lse = fa4._flash_attn_fwd(*qkv, causal=True, learnable_sink=sink)
    dout, dlse = torch.randn_like(out), torch.randn_like(lse)
    found = fa4._flash_attn_bwd(*qkv, out, dout, lse, causal=True, dlse=dlse, learnable_sink=sink)
    expected = []
    for precision in (torch.float64, DTYPE):
        leaves = [t.to(precision).detach().requires_grad_() for t in tensors]
        results = reference_attention(
            *leaves[:3], causal=True, sink_logits=leaves[3], return_lse=True, precision=precision
        )
        expected.append(torch.autograd.grad(results, leaves, (dout.to(results[0]), dlse.to(results[1]))))
    for gradients in zip(found, *expected, strict=True):
        assert_accurate(*gradients)


def test_sparse_attention():
    q, k, v = (torch.randn(3, 200, 32, device=DEVICE) for _ in range(3))
    mask = torch.rand(200, 200, device=DEVICE) > 0.9
    qkv = [t.unsqueeze(2) for t in (q, k, v)]
    expected = [reference_attention(*qkv, mask=mask, precision=p).squeeze(2) for p in (torch.float64, torch.float32)]
    for dropout in (None, torch.nn.Identity()):  # fused, and step by step
        assert_accurate(core.scaled_dot_product_attention(q, k, v, core.SparseCS(mask, DEVICE), dropout), *expected)


def test_flash_attention_4s_block_sparsity():
    qkv, chosen = inputs(2, 300, 400, 4, 64), torch.rand(2, 4, 3, 4, device=DEVICE) < 0.5
    indices = (~chosen).int().argsort(stable=True).int()
    blocks = BlockSparseTensorsTorch(chosen.sum(-1).int(), indices, None, None, block_size=(128, 128))
    mask = chosen.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :300, :400]
    check(fa4.flash_attn_func(*qkv, causal=True, block_sparse_tensors=blocks)[0], qkv, causal=True, mask=mask)
