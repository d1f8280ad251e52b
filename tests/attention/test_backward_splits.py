"""A backward launch with too few tiles to fill the GPU splits their inner rows, or their group of heads."""

import pytest
import torch

import foveal
from foveal._runtime.call_cache import clear_caches
from foveal.testing import offsets_of

pytest.importorskip("triton")

from foveal._attention.common import tile_scheduler
from tests.compile.attention import plans_of
from tests.compile.cards import CARDS, meta

from .targets import AMPERE_INTERPRETER, FULL, INTERPRETER, KERNELS, on, same_bits, with_gradients

kernels = on(INTERPRETER, *[AMPERE_INTERPRETER] * FULL, *KERNELS)
few = pytest.mark.parametrize("few", ["queries", "keys"])


@pytest.fixture
def lengths(target, few, monkeypatch):
    """Return the queries and the keys of a call that is split, into parts of unequal lengths."""
    counts, count = [], three_if_long if target.interpreted else tile_scheduler.inner_splits
    name = f"foveal._attention.backends.{target.backend}.plans.inner_splits"
    monkeypatch.setattr(name, lambda *args: counts.append(count(*args)) or counts[-1])
    clear_caches()
    short, long = (9, 135) if target.interpreted else (77, 4100)
    yield (short, long) if few == "queries" else (long, short)
    clear_caches()
    assert any(int(splits) > 1 for splits in counts)


def three_if_long(operands, options, device, cfg):
    return 3 if (operands.q if cfg.kv_outer else operands.k).shape[1] > 100 else 1


@kernels
@few
def test_grouped_heads_with_a_mask(target, lengths):
    q, k, v = target.qkv(1 if target.interpreted else 2, *lengths, 2, 16 if target.interpreted else 96, kv_heads=1)
    mask = torch.rand(lengths, device=target.device) < 0.9
    mask[32:64], mask[:, 64:128] = False, False
    target.check(q, k + 0.5, v + 1, mask=mask, deterministic=True)


@on(*[INTERPRETER, AMPERE_INTERPRETER] * FULL, *KERNELS)
@few
def test_packed_and_causal(target, lengths, few):
    q, k, v = (t[0] for t in target.qkv(1, *lengths, 2, 16 if target.interpreted else 64))
    layout = foveal.Packed(*(offsets_of([n - 5, 3], device=target.device) for n in lengths))
    options = {"causal": True, "align": "top_left" if few == "keys" else "bottom_right", "sequences": layout}
    target.check(q, k, v + 1, **options, deterministic=few == "queries")
    if not target.interpreted:
        first, second = (with_gradients(target.attention, q, k, v, **options, deterministic=True) for _ in range(2))
        assert all(map(same_bits, first, second))


@pytest.mark.parametrize(("backend", "card"), [("hopper", 90), ("ampere", 80)])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"), [(2, 64, 32768, 16), (4, 4096, 77, 10), (1, 32760, 1024, 4)], ids=str
)
def test_every_launch_has_a_tile_for_each_sm(backend, card, deterministic, batch, queries, keys, heads):
    q, k = meta(batch, queries, heads, 64), meta(batch, keys, heads, 64)
    plan = dict(plans_of(backend, CARDS[card], q, k, k, deterministic=deterministic))["backward"]
    totals = [one.arguments["schedule"].total for one in plan.launches if one.kernel.__name__.endswith("backward")]
    assert min(totals) >= CARDS[card].multiprocessors


@on(INTERPRETER, AMPERE_INTERPRETER, *KERNELS)
@pytest.mark.parametrize("kind", ["causal", "masked by head", "packed"])
def test_a_thread_block_sums_over_part_of_a_group(target, kind, monkeypatch):
    name, asked = f"foveal._attention.backends.{target.backend}.plans.dkv_heads_per_block", []
    monkeypatch.setattr(name, lambda *args: asked.append(args) or 2)
    length, dim = (20, 16) if target.interpreted else (2200, 128)
    q, k, v = target.qkv(1, length, length, 8, dim, kv_heads=2)
    options = {"causal": True}
    if kind == "masked by head":
        options = {"mask": torch.rand(8, length, length, device=target.device) < 0.9}
        options["mask"][1::3, :, : length // 2] = False
    elif kind == "packed":
        q, k, v, options["sequences"] = q[0], k[0], v[0], foveal.Packed(target.integers(0, 7, length))
    target.check(q, k + 0.5, v + 1, **options)
    assert asked


@pytest.mark.parametrize(
    ("batch", "length", "heads", "kv_heads", "expected"),
    [(5, 1024, 32, 8, 4), (1, 6848, 20, 5, 1), (1, 8192, 32, 8, 2), (2, 8192, 32, 8, 4), (4, 32768, 8, 1, 8)],
)
def test_long_rows_get_more_waves_of_key_tiles(batch, length, heads, kv_heads, expected):
    q, k = meta(batch, length, heads, 128), meta(batch, length, kv_heads, 128)
    plan = dict(plans_of("hopper", CARDS[90], q, k, k, causal=True))["backward"]
    *_, last = (one for one in plan.launches if one.kernel.__name__ == "hopper_backward")
    assert last.arguments["schedule"].heads_per_block == expected


def test_a_group_is_divided_rather_than_summed_in_segments():
    q, k = meta(1, 1 << 17, 32, 128), meta(1, 1 << 17, 8, 128)
    plan = dict(plans_of("hopper", CARDS[90], q, k, k, causal=True))["backward"]
    (launch,) = (one for one in plan.launches if one.kernel.__name__ == "hopper_backward")
    assert (launch.arguments["schedule"].heads_per_block, launch.arguments["cfg"].segment_steps) == (2, 0)
