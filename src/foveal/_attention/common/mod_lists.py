"""Block lists for a mask function or a block mask. They are built in each call, so they are never stale.

Interval arithmetic first shows long ranges of tiles to be empty, and then most other tiles to be empty or full. The
function is evaluated on the scores of only the rest, and not even there if a block mask has done so.

A list has a capacity, which keeps memory linear in the length. If it overflows, its last entry stands for a run of
masked blocks that ends at the last visible one.
"""

import triton
import triton.language as tl

from .block_table import EMPTY, FULL, PARTIAL
from .mask import (
    NEVER,
    BlockRange,
    Positions,
    apply_mask,
    block_at,
    block_list_offset,
    load_block_state,
    local_block_range,
)
from .records import BlockLists, Params, Schedule
from .seqlen import SeqlenInfo, get_seqlen_info
from .tile_scheduler import WorkTile, get_work_tile

AT_ONCE = tl.constexpr(32)  # inner tiles
RANGES = tl.constexpr(256)


@triton.jit
def _outer_rows(
    work: WorkTile, seqlen: SeqlenInfo, schedule: Schedule, ROWS: tl.constexpr, cfg: tl.constexpr
) -> tl.tuple:
    """Return the (ROWS,) positions of the outer rows, and their heads. Rows that do not exist repeat the last."""
    length = seqlen.k_length if cfg.kv_outer else seqlen.q_length * cfg.pack_gqa
    rows = tl.minimum(work.block * cfg.tile_outer + tl.minimum(tl.arange(0, ROWS), cfg.tile_outer - 1), length - 1)
    return rows // cfg.pack_gqa, work.head * schedule.heads_per_block + rows % cfg.pack_gqa


@triton.jit
def _block_interval(
    outer: tl.tensor, inner: tl.tensor, first_head: tl.tensor, seqlen: SeqlenInfo, params: Params, cfg: tl.constexpr
) -> tl.tuple:
    """Return the least and the greatest state of the blocks that each tile meets.

    `outer` holds the (ROWS,) positions of the outer tile, and `inner` the (tiles, N) positions of the inner ones.
    """
    OUTER: tl.constexpr = cfg.block_size[1 if cfg.kv_outer else 0]
    INNER: tl.constexpr = cfg.block_size[0 if cfg.kv_outer else 1]
    outer += 0 if cfg.kv_outer else seqlen.trimmed
    inner += seqlen.trimmed if cfg.kv_outer else 0
    first, last = tl.min(inner, 1) // INNER, tl.max(inner, 1) // INNER
    low, high, most = first * 0 + FULL, first * 0 + EMPTY, tl.max(last - first) + 1
    for row in range(tl.min(outer) // OUTER, tl.max(outer) // OUTER + 1):
        for index in range(most * cfg.pack_gqa):
            column, head = tl.minimum(first + index % most, last), first_head + index // most
            place = Positions(column if cfg.kv_outer else row, row if cfg.kv_outer else column, head)
            state = load_block_state(params.block_table, seqlen, place)
            low, high = tl.minimum(low, state), tl.maximum(high, state)
    return low.to(tl.int64), high.to(tl.int64)


@triton.jit
def _bounded_states(
    starts: tl.tensor, rows: tl.tuple, first_head: tl.tensor, seqlen: SeqlenInfo, params: Params, cfg: tl.constexpr
) -> tl.tensor:
    """Return EMPTY or FULL for each inner tile where that is certain of the function, and otherwise PARTIAL."""
    outer, heads = rows
    length = seqlen.q_length if cfg.kv_outer else seqlen.k_length
    inner = tl.minimum(starts[:, None] + tl.arange(0, cfg.tile_inner)[None, :], length - 1)
    block = () if params.block_table is None else _block_interval(outer, inner, first_head, seqlen, params, cfg)
    query, key = inner if cfg.kv_outer else outer[None, :], outer[None, :] if cfg.kv_outer else inner
    head = first_head if cfg.pack_gqa == 1 else heads[None, :]
    low, high = cfg.mask_bounds(block, seqlen.seq_idx, head, query + seqlen.trimmed, key, params.mask_mod)
    return starts * 0 + (low + high).to(tl.int32)


@triton.jit
def _visible_ranges(
    firsts: tl.tensor,
    blocks: BlockRange,
    rows: tl.tuple,
    first_head: tl.tensor,
    seqlen: SeqlenInfo,
    params: Params,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Return `firsts`, the first steps of ranges of AT_ONCE tiles, with NEVER where a range is sure to be empty."""
    lasts = tl.minimum(firsts + AT_ONCE, blocks.count) - 1
    low = block_at(blocks, firsts, None, cfg)[0].to(tl.int64)
    high = block_at(blocks, lasts, None, cfg)[0].to(tl.int64) + cfg.tile_inner - 1
    outer, head = rows[0][None, :], first_head if cfg.pack_gqa == 1 else rows[1][None, :]
    if cfg.kv_outer:
        query, key = (low + seqlen.trimmed, high + seqlen.trimmed), outer
    else:
        query, key = outer + seqlen.trimmed, (low, high)
    any_state = (low * 0 + EMPTY, low * 0 + FULL)
    possibly = cfg.range_bounds(any_state, seqlen.seq_idx, head, query, key, params.mask_mod)[1]
    return tl.where((firsts < blocks.count) & (possibly > 0), firsts, NEVER)


@triton.jit
def _exact_state(
    start: tl.tensor, rows: tl.tuple, first_head: tl.tensor, seqlen: SeqlenInfo, params: Params, cfg: tl.constexpr
) -> tl.tensor:
    """Evaluate every kind of mask on one tile."""
    outer, inner = rows[0][:, None], start + tl.arange(0, cfg.tile_inner)[None, :]
    head = first_head if cfg.pack_gqa == 1 else rows[1][:, None]
    pos = Positions(inner if cfg.kv_outer else outer, outer if cfg.kv_outer else inner, head)
    scores = apply_mask(tl.zeros([outer.shape[0], cfg.tile_inner], tl.float32), pos, seqlen, params, cfg)
    visible = tl.sum((scores == 0).to(tl.int32))
    return (visible > 0).to(tl.int32) + (visible == scores.numel).to(tl.int32)


@triton.jit
def _states(
    steps: tl.tensor,
    blocks: BlockRange,
    rows: tl.tuple,
    first_head: tl.tensor,
    seqlen: SeqlenInfo,
    params: Params,
    cfg: tl.constexpr,
) -> tl.tuple:
    """Return the number and the state of the inner tile at each of these steps of the local mask's range."""
    starts, needs_mask = block_at(blocks, steps, None, cfg)
    states = tl.where(steps < blocks.count, _bounded_states(starts, rows, first_head, seqlen, params, cfg), EMPTY)
    if params.mask is not None or params.block_table is None:
        undecided = tl.where(states == PARTIAL if params.mask is None else states != EMPTY, starts, -1)
        start = tl.max(undecided)
        while start >= 0:
            states = tl.where(undecided == start, _exact_state(start, rows, first_head, seqlen, params, cfg), states)
            start = tl.max(tl.where(undecided < start, undecided, -1))
    return starts // cfg.tile_inner, tl.where(needs_mask, tl.minimum(states, PARTIAL), states)


@triton.jit
def build_mod_lists(
    block_lists: BlockLists, params: Params, schedule: Schedule, ROWS: tl.constexpr, cfg: tl.constexpr
) -> None:
    """Write the list of one outer tile, whose rows are padded to the power of two ROWS."""
    work = get_work_tile(tl.program_id(0), schedule, params.seqlens, cfg)
    if work.block < 0:
        return
    seqlen, first_head = get_seqlen_info(params.seqlens, work.sequence), work.head * schedule.heads_per_block
    rows = _outer_rows(work, seqlen, schedule, ROWS, cfg)
    blocks = local_block_range(work.block * cfg.tile_outer, cfg.tile_outer, seqlen, params.local, cfg)
    entries = block_lists.lists + block_list_offset(block_lists, work, first_head, params.seqlens, cfg)
    count, run_start, run_end = 0, 0, 0
    for base in range(0, blocks.count, RANGES * AT_ONCE):
        ranges = _visible_ranges(base + AT_ONCE * tl.arange(0, RANGES), blocks, rows, first_head, seqlen, params, cfg)
        first = tl.min(ranges)
        while first < NEVER:
            numbers, states = _states(first + tl.arange(0, AT_ONCE), blocks, rows, first_head, seqlen, params, cfg)
            visible = states != EMPTY
            places = count + tl.cumsum(visible.to(tl.int32), 0)
            begins_run = visible & (places == block_lists.capacity)
            needs_mask = (states == PARTIAL) | begins_run
            tl.store(
                entries + places, numbers * 2 + needs_mask.to(tl.int32), visible & (places <= block_lists.capacity)
            )
            count = tl.max(places)
            run_start += tl.max(tl.where(begins_run, numbers, 0))
            run_end = tl.maximum(run_end, tl.max(tl.where(visible, numbers, 0)))
            first = tl.min(tl.where(ranges > first, ranges, NEVER))
    if count == 0:  # List one fully masked block, for kernels whose main loop runs at least once.
        tl.store(entries + 1, 1)
    tl.store(entries, tl.where(count > block_lists.capacity, block_lists.capacity + run_end - run_start, count))
