"""Sequences that share pages, against the reference on each one alone, and what the kernels find of the sharing."""

import random

import pytest
import torch

import foveal
from foveal._attention.internal import Step
from foveal.testing import offsets_of

from .targets import FP8, FULL, INTERPRETER, SERVING, on, poisoned_allocations, same_bits
from .test_serving import check

pytest.importorskip("triton")

from foveal._attention.backends.triton import shared_pages

PAGE = 16
ANYWHERE = on(INTERPRETER, *SERVING)


@pytest.fixture(autouse=True)
def _small_calls_share(monkeypatch):
    let_small_calls_share(monkeypatch)


def let_small_calls_share(monkeypatch):
    limits = {"FEWEST_SEQUENCES": 2, "SMALLEST_CALL": 0, "LEAST_SAVED": 1.0, "SHORTEST_SEGMENT": 64}
    for name, limit in limits.items():
        monkeypatch.setattr(shared_pages, name, limit)
    monkeypatch.setattr(shared_pages, "RESULT_ELEMENTS", 0 if not torch.cuda.is_available() else 1 << 24)


def step(target, rows, heads=4, kv_heads=2, dim=32, cache_dtype=None):
    """Each row is its new tokens, its own keys, and the names and keys of the prefixes with which it begins."""
    pages, tables = {}, []
    for row, (_, own, prefixes) in enumerate(rows):
        parts = [*prefixes, (row, own)]
        tables.append(
            [pages.setdefault((name, n), len(pages)) for name, keys in parts for n in range(-(-keys // PAGE))]
        )
    shuffled = torch.randperm(len(pages) + 1, dtype=torch.int32)
    table = torch.full((len(rows), max(map(len, tables)) + 2), -1, dtype=torch.int32)
    for row, entries in zip(table, tables, strict=True):
        row[: len(entries)] = shuffled[entries]
    new, lengths = [row[0] for row in rows], [own + sum(keys for _, keys in prefixes) for _, own, prefixes in rows]
    used = torch.zeros(len(shuffled), PAGE, dtype=torch.bool)
    for row, length in zip(table, lengths, strict=True):
        used[row[torch.arange(length) // PAGE], torch.arange(length) % PAGE] = True

    q = target.qkv(1, sum(new) + 2, 0, heads, dim)[0][0]
    _, k, v = target.qkv(len(shuffled), 0, PAGE, kv_heads, dim)
    unused = ~used[..., None, None].to(target.device)
    k, v = (tensor.add(0.5).masked_fill(unused, torch.nan).to(cache_dtype or q.dtype) for tensor in (k, v))
    offsets = offsets_of(new).to(target.device)
    layout = foveal.Paged(table.to(target.device), target.integers(*lengths), cu_seqlens_q=offsets, max_seqlen_q=2)
    return q, k, v, layout


def levels(draws):
    """A system prompt, two tasks and their samples in any order, with rows that share nothing or have no query."""
    system, tasks = ("system", 144), [("task", 128), ("other task", 80)]
    rows = [(draws.randint(1, 2), draws.randint(2, 40), [system, tasks[n % 2]]) for n in range(9)]
    rows += [(1, 300, []), (0, 5, [system]), (5, 20, [system]), (1, 1, [])]
    return draws.sample(rows, len(rows))


@pytest.fixture
def remainders(monkeypatch):
    """The keys that each call left to the usual kernels, by sequence. Only the interpreter can be watched so."""
    from foveal._attention.serving import shared_pages as kernels

    def watched(*args, **keywords):
        run(*args, **keywords)
        found.append(keywords.get("remainder", args[4:5] and args[4]).k_lengths.tolist())

    found, run = [], kernels.attend_to_segments.run
    monkeypatch.setattr(kernels.attend_to_segments, "run", watched)
    return found


def options_of(name, target):
    return {
        "causal": {"causal": True},
        "a sink, a softcap": {"softcap": 3.0, "sink_logits": torch.tensor([0.0, 3, 9, -4], device=target.device)},
        "a window that some rows outgrow": {"window": (270, 0)},
        "an fp8 cache": {"causal": True, "descale": (None, 0.7, 1.5)},
    }[name]


@ANYWHERE
@pytest.mark.parametrize("name", ["causal", "a sink, a softcap", "a window that some rows outgrow", "an fp8 cache"])
def test_several_levels_in_any_order(target, name):
    if target.interpreted and not FULL and name in ("causal", "an fp8 cache"):
        pytest.skip("slow in the interpreter: FOVEAL_TEST_FULL=1 runs it")
    options = options_of(name, target)
    if "descale" in options:
        options["descale"] = [f and torch.full((), f, device=target.device).expand(13, 2) for f in options["descale"]]
    rows = levels(random.Random(len(name)))
    check(target, *step(target, rows, cache_dtype=FP8 if "descale" in options else None), **options)


@on(INTERPRETER)
def test_each_group_of_four_leaves_its_whole_segments_out(target, remainders, monkeypatch):
    system, task, other = ("system", 128), ("task", 112), ("other task", 128)
    rows = [(1, 9, [system, task]), (1, 1, [system, other])] * 3 + [(1, 9, [system, task]), (1, 250, [])]
    q, k, v, layout = step(target, rows, kv_heads=1)
    check(target, q, k, v, layout, causal=True)
    assert remainders.pop() == [57, 129] * 3 + [57, 250]  # Segments have 64 keys.

    # The last page of a segment is not enough to tell, and a page that does not exist is not shared.
    layout.page_table[0, 1] = layout.page_table[-1, 0]
    layout.page_table[:7, 5] = -1
    expected = foveal.attention(q, k, v, causal=True, sequences=layout, backend="torch")
    torch.testing.assert_close(target.attention(q, k, v, causal=True, sequences=layout), expected, atol=2e-3, rtol=0)
    assert remainders.pop() == [185, 193] + [121, 193] * 2 + [121, 250]

    monkeypatch.setattr(shared_pages, "LEAST_SAVED", 1e6)
    foveal._runtime.call_cache.clear_caches()
    target.attention(q, k, v, causal=True, sequences=layout)
    assert remainders.pop() == layout.k_lengths.tolist()


@ANYWHERE
def test_a_group_may_fill_several_tiles(target):
    rows = [(1 + n % 2, 2 + n, [("prompt", 128)]) for n in range(11 if target.interpreted else 300)]
    check(target, *step(target, rows, heads=12, kv_heads=1), causal=True)


@ANYWHERE
def test_equal_huge_scores_weigh_each_key_alike(target):
    q, k, v, layout = step(target, [(1, 8, [("prompt", 192)])] * 4, kv_heads=1)
    check(target, torch.full_like(q, 4e4), k.where(k.isnan(), 4e4), v, layout, causal=True)


@ANYWHERE
def test_a_row_may_see_nothing_but_shared_keys_and_its_sink(target):
    q, k, v, layout = step(target, [(1, 1, [("prompt", 128)])] * 4, kv_heads=1)
    layout.page_table[:2, 8] = -1
    for sinks in None, torch.full((4,), 5.0, device=target.device):
        options = {"causal": True, "sequences": layout, "sink_logits": sinks, "return_lse": True}
        expected = foveal.attention(q, k, v, backend="torch", **options)
        torch.testing.assert_close(target.attention(q, k, v, **options), expected, atol=2e-2, rtol=0)


@ANYWHERE
def test_a_cache_call_with_a_draft_tree(target):
    _, k, v, layout = step(target, [(3, 3 + n, [("prompt", 128)]) for n in range(5)], kv_heads=1)
    q, new_k, new_v = target.qkv(5, 3, 3, 4, 32, kv_heads=1)
    tree = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], device=target.device).bool()
    options = {"page_table": layout.page_table.long(), "lengths": layout.k_lengths - 3, "mask": tree, "causal": True}
    actual, expected = (
        foveal.attention_with_cache(q, k.clone(), v.clone(), k=new_k, v=new_v, backend=backend, **options)
        for backend in (target.backend, "torch")
    )
    torch.testing.assert_close(actual, expected, atol=2e-3 if target.interpreted else 2e-2, rtol=0)


@on(*SERVING, *[INTERPRETER] * FULL)
@pytest.mark.parametrize("seed", range(5))
def test_wrong_tables_and_lengths_give_what_they_give_unshared(target, seed):
    draws = random.Random(seed)
    q, k, v, layout = step(target, levels(draws))
    k, v = k.nan_to_num(), v.nan_to_num()
    layout.page_table[:, draws.randrange(12)] = draws.choice([-7, len(k), 2**31 - 1])
    for _ in range(3):
        layout.k_lengths[draws.randrange(13)] = draws.choice([-5, 0, 64, 10**9])
    expected = foveal.attention(q, k, v, causal=True, sequences=layout, backend="torch")
    torch.testing.assert_close(target.attention(q, k, v, causal=True, sequences=layout), expected, atol=2e-2, rtol=0)


@on(*SERVING)
def test_one_cuda_graph_serves_every_sharing_and_batch_invariance_keeps_its_bits(target):
    rows = [(1, 700, [(f"prompt {n % 3}", 3072)]) for n in range(40)]
    q, k, v, layout = step(target, rows, heads=8, dim=128)
    k, v = k.nan_to_num(), v.nan_to_num()
    call = {"causal": True, "sequences": layout}
    alone = foveal.Paged(layout.page_table[:1], layout.k_lengths[:1], cu_seqlens_q=layout.cu_seqlens_q[:2])
    together = target.attention(q, k, v, batch_invariant=True, **call)
    assert same_bits(together[:1], target.attention(q[:1], k, v, causal=True, sequences=alone, batch_invariant=True))

    target.attention(q, k, v, **call)  # It compiles before the capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = target.attention(q, k, v, **call)
    shared = layout.page_table.clone()
    for table in shared, torch.randint_like(shared, len(k)), shared[torch.arange(40) // 8 * 8]:
        layout.page_table.copy_(table)
        graph.replay()
        torch.testing.assert_close(out, foveal.attention(q, k, v, backend="torch", **call), atol=1e-2, rtol=0)


@ANYWHERE
def test_a_thread_block_runs_through_segments_with_the_same_groups(target):
    """There are more tiles than SMs, and the groups change along the keys."""
    keys = 192 if target.interpreted else 1024
    rows = [(1, 3 + n, [("system", keys), (f"task {n % 2}", keys)]) for n in range(9)]
    check(target, *step(target, rows, *[4, 2] if target.interpreted else [16, 16]), causal=True)


@ANYWHERE
@pytest.mark.parametrize("shares", [False, True])
def test_the_layers_of_a_step_share_their_tables(target, shares, monkeypatch):
    from foveal._attention.serving.prologue import serving_prologue

    prefixes = [("prompt", 128)] * shares
    rows = [(1, 600 if n == 2 else 9 + n, prefixes) for n in range(5)] + [(40, 50, [])] * (not target.interpreted)
    q, k, v, layout = step(target, rows, kv_heads=1)
    q, prologues, run = q[:-2], [], serving_prologue.run
    monkeypatch.setattr(serving_prologue, "run", lambda *args, **more: prologues.append(run(*args, **more)))
    layers = Step(layout)
    for layer in range(3):
        inputs, options = (q + layer, k, v * (1 - layer)), {"causal": True, "backend": target.backend}
        with poisoned_allocations():
            out = layers.attend(*inputs, **options)
        assert same_bits(out, foveal.attention(*inputs, sequences=layout, **options))
    assert len(prologues) == (3 + 1) * target.interpreted
