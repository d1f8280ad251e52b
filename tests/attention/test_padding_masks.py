"""Masks that only pad: they get the tiles of `Padded` and lists of blocks, and any other values stay exact."""

import math

import pytest
import torch

import foveal
from foveal._attention.backends import BACKENDS
from foveal._attention.options import normalise
from foveal._attention.problem import BackwardInputs
from foveal._runtime import plan_for
from foveal.testing import assert_attention_accurate

pytest.importorskip("triton")

from tests.compile.attention import integers
from tests.compile.cards import CARDS, meta

from .targets import AMPERE_INTERPRETER, FULL, INTERPRETER, KERNELS, on, poisoned_allocations, same_bits

kernels = on(INTERPRETER, *[AMPERE_INTERPRETER] * FULL, *KERNELS)
LOWEST = torch.finfo(torch.float32).min


def check_unlearned(target, q, k, v, bias, **options):
    """As `target.check`, which would ask for a bias's gradient. So the reference gets the bias as a function."""
    grid = bias.expand(len(q), 1, q.shape[1], k.shape[1])

    def attention(q, k, v, score_mod, **options):
        return target.attention(q, k, v, bias=bias, deterministic=False, **options)

    with poisoned_allocations():
        assert_attention_accurate(attention, q, k, v, score_mod=lambda s, b, h, i, j: s + grid[b, 0, i, j], **options)


def sizes(target):
    """Queries, keys and a unit that is a whole block of keys. On a GPU the calls get the largest tiles."""
    return (20, 135, 64) if target.interpreted else (1500, 1100, 256)


@kernels
@pytest.mark.parametrize("additive", [True, False] if FULL else [True])
def test_a_key_mask(target, additive):
    """Its sequences have padding on the right, padding on the left with a hole after it, and no key at all."""
    queries, keys, block = sizes(target)
    q, k, v = target.qkv(3, queries, keys, 1 if target.interpreted else 8, 16 if target.interpreted else 64)
    visible = torch.ones(3, 1, 1, keys, dtype=torch.bool, device=target.device)
    visible[0, ..., block + 5 :] = visible[1, ..., :block] = visible[1, ..., 2 * block + 1] = visible[2] = False
    if additive:
        check_unlearned(target, q, k, v + 1, torch.where(visible, 0, -math.inf).expand(-1, -1, queries, -1))
    else:
        target.check(q, k, v + 1, mask=visible)


@on(*KERNELS)
def test_a_key_mask_that_only_pads_ends_at_any_key(target):
    q, k, v = target.qkv(40, 150, 300, 4, kv_heads=2)
    ends = torch.cat([target.integers(0, 1, 63, 64, 65, 128, 299, 300), torch.randint(300, (32,), device=q.device)])
    target.check(q, k, v + 1, mask=torch.arange(300, device=q.device) < ends.view(-1, 1, 1, 1), causal=True)


@kernels
@pytest.mark.parametrize("rows", [True, False] if FULL else [True])
def test_finite_values_in_an_additive_mask_are_scores(target, rows):
    queries, keys, block = sizes(target)
    q, k, v = target.qkv(1, queries, keys, 4, 16 if target.interpreted else 64, kv_heads=1)
    bias = torch.zeros(queries if rows else 1, keys, device=target.device)
    bias[:, :block], bias[-1, block + 3], bias[:, 2 * block :] = -math.inf, 4.0, LOWEST
    if rows:
        bias[0], bias[1, block:] = -math.inf, LOWEST
    check_unlearned(target, q, k, v + 1, bias, causal=True, alibi_slopes=torch.full((4,), 0.01, device=target.device))


@kernels
@pytest.mark.parametrize("rows", [False, True], ids=["keys", "square"])
def test_blocks_that_are_all_minus_infinity_are_not_read(target, rows):
    queries, keys, block = sizes(target)
    q, k, v = target.qkv(1, queries, keys, 4, 16 if target.interpreted else 64, kv_heads=1)
    bias = torch.zeros(queries if rows else 1, keys, device=target.device)
    bias[:, block:] = -math.inf
    options = {"bias": bias, "causal": True, "alibi_slopes": torch.full((4,), 0.01, device=target.device)}
    clean = target.attention(q, k, v, **options)
    k[:, block:] = v[:, block:] = math.nan
    assert same_bits(target.attention(q, k, v, **options), clean)


def main_kernels(backend, card, q, **keywords):
    """Return the tiles of each launch of an attention kernel in both passes, and whether it has block lists."""
    (operands, options), function = (
        normalise(q, q, q, **keywords),
        next(b for b in BACKENDS if b.name == backend).function,
    )
    lse = meta(*operands.lse_shape, dtype=torch.float32)
    plans = (
        plan_for(card, function("forward"), operands, options, True, False),
        plan_for(card, function("backward"), operands, options, BackwardInputs(q, None, q, lse, None), False, False),
    )
    found = [one.arguments for plan in plans for one in plan.launches if one.kernel.__name__.startswith(backend)]
    return [(one["cfg"].tile_outer, one["cfg"].tile_inner) for one in found], [one["block_lists"] for one in found]


@pytest.mark.parametrize(
    ("backend", "card", "name"), [("hopper", 90, "mask"), ("hopper", 90, "bias"), ("ampere", 80, "mask")]
)
@pytest.mark.parametrize("dim", [64, 128])
def test_a_key_mask_gets_the_tiles_of_padded(backend, card, name, dim):
    q = meta(4, 4096, 8, dim)
    expected, _ = main_kernels(backend, CARDS[card], q, sequences=foveal.Padded(k_lengths=integers(4)))
    mask = meta(4, 1, 1, 4096, dtype=torch.bool if name == "mask" else q.dtype)
    for grid in mask, mask.expand(4, 8, 4096, 4096):
        tiles, lists = main_kernels(backend, CARDS[card], q, **{name: grid})
        assert tiles == expected and all(one.head_stride == 0 for one in lists)


def test_a_bias_with_heads_of_its_own_gets_no_lists():
    assert not any(main_kernels("hopper", CARDS[90], meta(4, 4096, 8, 64), bias=meta(8, 4096, 4096))[1])
    assert all(main_kernels("hopper", CARDS[90], meta(4, 4096, 8, 64), bias=meta(4096, 4096))[1])
