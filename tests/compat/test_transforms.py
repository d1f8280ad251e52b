"""The stand-ins for other libraries under forward mode, double backward and `torch.func`."""

import pytest
import torch

from foveal.compat import flash_attn, flash_attn_interface
from foveal.compat.flash_attn import cute
from foveal.compat.xformers import ops
from foveal.testing import offsets_of, reference_attention
from tests.support.transforms import TRANSFORMS


def packed(q, k, v):
    offsets = offsets_of([3, 3])
    return flash_attn.flash_attn_varlen_func(*(t.flatten(0, 1) for t in (q, k, v)), offsets, offsets, 3, 3, causal=True)


def with_blocks(q, k, v):
    bias = ops.fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens([3, 3])
    return ops.memory_efficient_attention(*(t.flatten(0, 1)[None] for t in (q, k, v)), bias)


CAUSAL = {
    "flash_attn_func": lambda *qkv: flash_attn.flash_attn_func(*qkv, causal=True),
    "qkvpacked": lambda *qkv: flash_attn.flash_attn_qkvpacked_func(torch.stack(qkv, 2), causal=True),
    "varlen": packed,
    "FlashAttention-3": lambda *qkv: flash_attn_interface.flash_attn_func(*qkv, causal=True),
    "FlashAttention-4": lambda *qkv: cute.flash_attn_func(*qkv, causal=True)[0],
    "xFormers": lambda *qkv: ops.memory_efficient_attention(*qkv, ops.LowerTriangularMask()),
    "xFormers' blocks": with_blocks,
}


@pytest.mark.parametrize("name", CAUSAL)
def test_a_stand_in_has_the_derivatives_of_attention(name):
    x, t = (tuple(torch.randn(3, 2, 3, 1, 8)) for _ in range(2))
    for transform in map(TRANSFORMS.get, ("dual numbers", "mean flow", "checkpointed penalty", "per-sample gradients")):
        found = transform(lambda *qkv: (CAUSAL[name](*qkv).view_as(x[0]),), x, t)
        expected = transform(lambda *qkv: (reference_attention(*qkv, causal=True).float(),), x, t)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
