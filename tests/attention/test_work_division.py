"""The work table's two ways of dividing a call, walked in the interpreter as the Hopper kernels walk them."""

import collections
import random

import pytest
import torch

from .targets import INTERPRETER

pytestmark = INTERPRETER.marks
triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from foveal._attention.common import records  # noqa: E402
from foveal._attention.common.tile_scheduler import Split  # noqa: E402
from foveal._attention.serving import stream_k, work_queue, work_table  # noqa: E402
from foveal._attention.serving.prologue import _build_work_table  # noqa: E402
from foveal._attention.serving.split_kv import split_range  # noqa: E402
from foveal.testing import offsets_of  # noqa: E402

WORKERS, SLOTS, HEADS, GROUP, TILE = 12, 72, 2, 4, 16
CFG = records.Config(
    tile_outer=TILE, tile_inner=TILE, dim=16, v_dim=16, head_dim_chunks=(16,), v_dim_chunks=(16,), pack_gqa=GROUP
)


def numbers(work):
    return tuple(int(number.handle.data.item()) for number in (*work[:3], *work.split))


@triton.jit
def walk(table, params, found: tl.constexpr, cfg: tl.constexpr):
    lanes, seqlens, worker = tl.arange(0, work_table.LANES), params.seqlens, tl.program_id(0)
    if stream_k.is_stream_k(table):
        work, cursor = stream_k.stream_k_work_tile(worker * 0 - 1, table, lanes, seqlens, cfg)
        while work.block >= 0:
            found["tiles"].append((int(worker.handle.data.item()), *numbers(work)))
            work, cursor = stream_k.stream_k_work_tile(cursor, table, lanes, seqlens, cfg)
        row_group = stream_k.stream_k_row_group
    else:
        for index in range(worker, work_queue.total_work_tiles(table), WORKERS):
            found["tiles"].append(
                (0, *numbers(work_queue.work_tile_from_queue(worker * 0 + index, table, lanes, seqlens, cfg)))
            )
        row_group = work_queue.row_group_from_queue
    for index in range(worker, tl.load(table.base + work_table.ROW_GROUPS), WORKERS):
        work, group = row_group(worker * 0 + index, table, seqlens, cfg)
        if work.block >= 0:
            found["groups"].append((*numbers(work), int(group.handle.data.item())))


def divided(new, keys):
    """Return whether the shares are equal, the work tiles, and the combine's groups of rows."""
    offsets, lengths = (records.Vector(t.int(), 1) for t in (offsets_of(new), torch.tensor(keys)))
    seqlens = records.SeqlenParams(
        len(new), sum(new), 1 << 20, len(new), 0, offsets, None, None, lengths, None, None, None, 0, None
    )
    params = records.Params(HEADS * GROUP, GROUP, seqlens, records.LocalMask(*[None] * 4), None, None, None, None, 0)
    words = torch.full((work_table.HEADER.value + work_table.COLUMNS * len(new),), 1 << 30, dtype=torch.int32)
    table, found = records.WorkTable(words, HEADS, GROUP), {"tiles": [], "groups": []}
    _build_work_table[(1,)](table, work_table.SplitPolicy(WORKERS, 1.5, 2, SLOTS, HEADS), params, CFG)
    walk[(WORKERS,)](table, params, found, CFG)
    return bool(words[work_table.CTA_GROUP_SIZE.value]), found["tiles"], found["groups"]


def mixes():
    rng = random.Random(0)
    spread = [rng.randrange(2000) for _ in range(7)]
    yield "decoding", [1] * 7, spread, True
    yield "one long", [3, 0, 4, 1, 2], [40, 90, 20_000, 0, 300], True
    yield "four tiles each", [13, 16, 0, 14], [900, 70, 5, 3000], True
    yield "alike", [1] * 6, [320] * 6, True
    yield "two alike", [2, 0, 2], [3000, 9, 2990], True
    yield "with a prompt", [1, 2, 13, 1], [9000, 100, 500, 700], False


@pytest.mark.parametrize(("new", "keys", "equal"), [pytest.param(*mix, id=name) for name, *mix in mixes()])
def test_every_step_runs_once_and_every_split_row_is_combined_once(new, keys, equal):
    has_shares, tiles, groups = divided(new, keys)
    assert has_shares == equal
    splits, loads = collections.defaultdict(list), collections.Counter()
    for worker, sequence, head, block, first, stop, count, slot in tiles:
        splits[sequence, head, block].append((first, stop, count, slot))
        loads[worker] += (stop - first) / count * max(-(-keys[sequence] // TILE), 1) + 1
    blocks = [-(-n * GROUP // TILE) for n in new]
    assert set(splits) == {(n, h, b) for n in range(len(new)) for h in range(HEADS) for b in range(blocks[n])}
    if equal:
        assert max(loads.values()) <= sum(loads.values()) / len(loads) + 3

    slots, expected = [], collections.Counter()
    for tile, parts in splits.items():
        firsts, stops, counts, own = zip(*sorted(parts), strict=True)
        assert (0, *stops) == (*firsts, counts[0]) and len(set(counts)) == 1 and (counts[0] > 1) == (len(parts) > 1)
        if len(parts) > 1:
            assert own == tuple(range(own[0], own[0] + len(parts)))
            slots += own
            rows = min(new[tile[0]] * GROUP - tile[2] * TILE, TILE)
            expected.update((*tile, len(parts), own[0], row) for row in range(rows))
    assert len(set(slots)) == len(slots) and all(0 <= slot < SLOTS for slot in slots)

    combined = collections.Counter()
    for sequence, head, block, _, _, count, slot, group in groups:
        size = work_table.GROUP_ROWS.value if count <= work_table.FEW_SPLITS.value else 1
        rows = [row for row in range(group * size, (group + 1) * size) if block * TILE + row < new[sequence] * GROUP]
        combined.update((sequence, head, block, count, slot, row) for row in rows)
    assert combined == expected


@triton.jit
def ranges(steps, count, firsts, stops, cfg: tl.constexpr):
    number = tl.arange(0, 128)
    first, stop = split_range(tl.load(steps), Split(number, number + 1, tl.load(count), 0), cfg)
    tl.store(firsts + number, first)
    tl.store(stops + number, stop)


@pytest.mark.parametrize(("steps", "count"), [(0, 3), (2, 7), (100, 100), (1000, 7), (2**25 - 1, 127)])
def test_splits_meet(steps, count):
    firsts, stops = torch.zeros(2, 128, dtype=torch.int32)
    ranges[(1,)](*torch.tensor([[steps], [count]], dtype=torch.int32), firsts, stops, CFG)
    assert [0, *stops[:count].tolist()] == [*firsts[:count].tolist(), steps]
    assert ((stops - firsts)[:count] - steps / count).abs().max() <= 4
