"""A backward launch with too few tiles to fill the GPU splits their inner rows among thread blocks."""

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
