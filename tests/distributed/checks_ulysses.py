"""Checks of Ulysses attention, which every rank of four runs."""

import pytest
import torch

import foveal
from foveal.distributed import Ring, ulysses_attention
from foveal.testing import random_qkv

from .checks_ring import draw_case
from .ranks import check, groups_of


def with_any_heads_and_lengths():
    for group in None, *groups_of([0, 1, 3], [2]), *groups_of([0, 3], [1, 2]):
        for length, kv_heads in (48, 12), (37, 6), (37, 4), (2, 1), (0, 3):
            check(ulysses_attention, length, group, heads=(12, kv_heads), causal=True)
    check(ulysses_attention, 60, dtype=torch.bfloat16, through_lse=False)


def with_every_option():
    for seed in range(8):
        length, options = draw_case(seed)
        check(ulysses_attention, length, **options)
    lengths = torch.tensor([21, 9])
    padded = foveal.Padded(q_lengths=lengths - 2, k_lengths=lengths)
    for shape in (4, 21, 21), (2, 1, 1, 21):
        check(ulysses_attention, 21, causal=True, align="top_left", sequences=padded, bias=torch.randn(shape))


def in_fp8_and_under_autocast():
    torch.manual_seed(0)
    ring, inputs = Ring(21), random_qkv(2, 21, 21, 8, 16, kv_heads=2)
    narrow, descale = [tensor.to(torch.float8_e4m3fn) for tensor in inputs], tuple(torch.rand(3, 2, 2))
    found = ulysses_attention(*map(ring.shard, narrow), ring, descale=descale)
    torch.testing.assert_close(found, ring.shard(foveal.attention(*narrow, descale=descale)))
    with torch.autocast("cpu"):
        found = ulysses_attention(*map(ring.shard, inputs), ring)
        torch.testing.assert_close(found, ring.shard(foveal.attention(*inputs)))
    assert found.dtype == torch.bfloat16 and found.is_contiguous()


def bad_arguments():
    ring = Ring(16)
    x = torch.zeros(1, 4, 6, 8)
    with pytest.raises(ValueError, match="4 ranks do not divide 6 heads"):
        ulysses_attention(x, x, x, ring)
    with pytest.raises(TypeError, match="documents go in cu_seqlens"):
        ulysses_attention(x, x, x, ring, sequences=foveal.Packed(torch.tensor([0, 16])))


CHECKS = with_any_heads_and_lengths, with_every_option, in_fp8_and_under_autocast, bad_arguments
