"""Block lists: for each outer tile, the inner blocks in which anything is visible.

A list holds its length, then an entry for each block: twice the block's number, plus one if it needs masking. Lists are
built in each call, so they are never stale. They come from a mask tensor, which is read once, or from a mask function
and a block mask. A block of an additive mask is empty if it is all -inf, and needs no masking if it is all zero.

For a function, interval arithmetic first shows long ranges of tiles to be empty, and then most other tiles to be empty
or full. The function is evaluated on the scores of only the rest, and not even there if a block mask has done so. Such
a list has a capacity, which keeps memory linear in the length. If it overflows, its last entry stands for a run of
masked blocks that ends at the last visible one.

Where a block mask's table (block_table.py) alone decides, many tiles are listed at once.

Under a mask of the keys alone, a tile of keys gets one state instead of a list. After the list of a tile of queries
comes the key at which the mask ends, if it only pads.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._runtime import Int64, Plan, cdiv, maximum, minimum, next_power_of_2
from ..._runtime.pdl import pdl_wait_and_launch, supports_pdl
from ..common.mask import (
    EMPTY,
    FULL,
    NEVER,
    PARTIAL,
    BlockRange,
    Positions,
    apply_mask,
    block_at,
    block_list_offset,
    load_block_state,
    load_score_tensor,
    local_block_range,
)
from ..common.mod_source import bounds_function
from ..common.records import BlockLists, Config, Params, Schedule, common_config
from ..common.seqlen import SeqlenInfo, get_seqlen_info
from ..common.tile_scheduler import WorkTile, get_work_tile, query_and_head
from ..heuristics import is_key_mask
from ..mods.functions import Function, mask_function
from ..problem import Operands, Options

TABLE_STEPS = tl.constexpr(256)  # the inner tiles that are listed at once from a table
RANGE_TILES = tl.constexpr(32)  # the inner tiles in a range
RANGES = tl.constexpr(256)  # that are tested at once
FEW_TILES = 8  # of a mask of the keys alone, which one warp tests with no barrier
SMALL = 1 << 22  # entries of lists, which are affordable whatever the inputs' sizes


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
def _range_states(
    low: tl.tensor,
    high: tl.tensor,
    block: tl.tuple,
    rows: tl.tuple,
    first_head: tl.tensor,
    seqlen: SeqlenInfo,
    params: Params,
    cfg: tl.constexpr,
) -> tl.tensor:
    """As `_bounded_states`, but looser, for the inner rows from `low` to `high`. `block` is the states' interval."""
    outer, head = rows[0][None, :], first_head if cfg.pack_gqa == 1 else rows[1][None, :]
    low, high = low.to(tl.int64), high.to(tl.int64)
    if cfg.kv_outer:
        query, key = (low + seqlen.trimmed, high + seqlen.trimmed), outer
    else:
        query, key = outer + seqlen.trimmed, (low, high)
    certainly, possibly = cfg.range_bounds(block, seqlen.seq_idx, head, query, key, params.mask_mod)
    return (low * 0 + certainly + possibly).to(tl.int32)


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
    """Return `firsts`, the first steps of ranges of RANGE_TILES tiles, with NEVER where a range is sure to be empty."""
    lasts = tl.minimum(firsts + RANGE_TILES, blocks.count) - 1
    low = block_at(blocks, firsts, None, cfg)[0].to(tl.int64)
    high = block_at(blocks, lasts, None, cfg)[0].to(tl.int64) + cfg.tile_inner - 1
    states = _range_states(low, high, (low * 0 + EMPTY, low * 0 + FULL), rows, first_head, seqlen, params, cfg)
    return tl.where((firsts < blocks.count) & (states != EMPTY), firsts, NEVER)


@triton.jit
def _states_by_blocks(
    starts: tl.tensor, rows: tl.tuple, first_head: tl.tensor, seqlen: SeqlenInfo, params: Params, cfg: tl.constexpr
) -> tl.tensor:
    """As `_bounded_states`, from the two ends of each inner tile alone."""
    last = (seqlen.q_length if cfg.kv_outer else seqlen.k_length) - 1
    low, high = tl.minimum(starts, last), tl.minimum(starts + cfg.tile_inner - 1, last)
    block = _block_interval(rows[0], tl.join(low, high), first_head, seqlen, params, cfg)
    return _range_states(low, high, block, rows, first_head, seqlen, params, cfg)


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


class Tally(NamedTuple):
    """How far a function's list has come."""

    count: tl.tensor
    run_start: tl.tensor  # the block at which it overflowed
    run_end: tl.tensor  # the last visible block


@triton.jit
def _list_steps(
    entries: tl.tensor,
    tally: Tally,
    capacity: int,
    steps: tl.tensor,
    blocks: BlockRange,
    tile: tl.tuple,
    params: Params,
    BY_BLOCKS: tl.constexpr,
    cfg: tl.constexpr,
) -> Tally:
    """Append the visible inner tiles among these steps of the local mask's range."""
    starts, needs_mask = block_at(blocks, steps, None, cfg)
    if BY_BLOCKS:
        states = _states_by_blocks(starts, *tile, params, cfg)
    else:
        states = _bounded_states(starts, *tile, params, cfg)
    states = tl.where(steps < blocks.count, states, EMPTY)
    if params.mask is not None or params.block_table is None:
        undecided = tl.where(states == PARTIAL if params.mask is None else states != EMPTY, starts, -1)
        start = tl.max(undecided)
        while start >= 0:
            states = tl.where(undecided == start, _exact_state(start, *tile, params, cfg), states)
            start = tl.max(tl.where(undecided < start, undecided, -1))
    numbers, visible = starts // cfg.tile_inner, states != EMPTY
    places = tally.count + tl.cumsum(visible.to(tl.int32), 0)
    begins_run = visible & (places == capacity)
    needs_mask |= (states == PARTIAL) | begins_run
    tl.store(entries + places, numbers * 2 + needs_mask.to(tl.int32), visible & (places <= capacity))
    run_start = tally.run_start + tl.max(tl.where(begins_run, numbers, 0))
    return Tally(tl.max(places), run_start, tl.maximum(tally.run_end, tl.max(tl.where(visible, numbers, 0))))


@triton.jit
def build_mod_lists(
    block_lists: BlockLists,
    params: Params,
    schedule: Schedule,
    ROWS: tl.constexpr,
    BY_BLOCKS: tl.constexpr,
    cfg: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write the list of one outer tile, whose rows are padded to the power of two ROWS."""
    if PDL:
        pdl_wait_and_launch()
    work = get_work_tile(tl.program_id(0), schedule, params.seqlens, cfg)
    if work.block < 0:
        return
    seqlen, first_head = get_seqlen_info(params.seqlens, work.sequence), work.head * schedule.heads_per_block
    tile, capacity = (_outer_rows(work, seqlen, schedule, ROWS, cfg), first_head, seqlen), block_lists.capacity
    blocks = local_block_range(work.block * cfg.tile_outer, cfg.tile_outer, seqlen, params.local, cfg)
    entries = block_lists.lists + block_list_offset(block_lists, work, first_head, params.seqlens, cfg)
    tally = Tally(work.block * 0, work.block * 0, work.block * 0)
    if BY_BLOCKS:
        for first in range(0, blocks.count, TABLE_STEPS):
            steps = first + tl.arange(0, TABLE_STEPS)
            tally = _list_steps(entries, tally, capacity, steps, blocks, tile, params, True, cfg)
    else:
        for base in range(0, blocks.count, RANGES * RANGE_TILES):
            ranges = _visible_ranges(base + RANGE_TILES * tl.arange(0, RANGES), blocks, *tile, params, cfg)
            first = tl.min(ranges)
            while first < NEVER:
                steps = first + tl.arange(0, RANGE_TILES)
                tally = _list_steps(entries, tally, capacity, steps, blocks, tile, params, False, cfg)
                first = tl.min(tl.where(ranges > first, ranges, NEVER))
    if tally.count == 0:  # List one fully masked block, for kernels whose main loop runs at least once.
        tl.store(entries + 1, 1)
    tl.store(entries, tl.where(tally.count > capacity, capacity + tally.run_end - tally.run_start, tally.count))


@triton.jit
def _mask_states(pos: Positions, seqlen: SeqlenInfo, params: Params) -> tl.tensor:
    """Return the state of each entry of the mask tensor."""
    mask = load_score_tensor(params.mask, pos, seqlen, params.seqlens)
    if params.mask.is_additive:
        mask = mask.to(tl.float32)
        states = tl.where(mask == 0, FULL, PARTIAL) if params.score.bias is None else FULL
        return tl.where((mask == float("-inf")) | (pos.key >= seqlen.k_length), EMPTY, states)
    else:
        return tl.where(mask, FULL, EMPTY)


@triton.jit
def _list_block_by_block(
    entries: tl.tensor,
    blocks: BlockRange,
    outer: tl.tensor,
    head: tl.tensor,
    seqlen: SeqlenInfo,
    params: Params,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Write the entries of a tile with (M, 1) outer rows, and return their number."""
    count = 0
    for step in tl.range(blocks.count, num_stages=4):
        start, needs_mask = block_at(blocks, step, None, cfg)
        inner = start + tl.arange(0, cfg.tile_inner)[None, :]
        pos = Positions(inner if cfg.kv_outer else outer, outer if cfg.kv_outer else inner, head)
        states = _mask_states(pos, seqlen, params)
        total = tl.sum(states)
        needs_mask |= total < FULL * states.numel
        tl.store(entries + 1 + count, start // cfg.tile_inner * 2 + needs_mask.to(tl.int32), total > 0)
        count += (total > 0).to(tl.int32)
    return count


@triton.jit
def _states_of_rows(states: tl.tensor) -> tl.tensor:
    """Return the state of each block of keys, from the (blocks, keys) states of its entries."""
    totals = tl.sum(states, 1)
    return (totals > 0).to(tl.int32) + (totals == FULL * states.shape[1]).to(tl.int32)


@triton.jit
def _list_by_keys(
    entries: tl.tensor,
    capacity: int,
    blocks: BlockRange,
    head: tl.tensor,
    seqlen: SeqlenInfo,
    params: Params,
    TILES: tl.constexpr,
    cfg: tl.constexpr,
) -> tl.tensor:
    """As `_list_block_by_block`, for a mask of the keys alone. One row decides a block, so many are tested at once."""
    count, first_masked, last_visible = 0, NEVER, -1
    for first in range(0, blocks.count, TILES):
        steps = first + tl.arange(0, TILES)
        starts, needs_mask = block_at(blocks, steps, None, cfg)
        keys, exists = starts[:, None] + tl.arange(0, cfg.tile_inner)[None, :], steps < blocks.count
        of_keys = _mask_states(Positions(0, keys, head), seqlen, params)
        first_masked = tl.minimum(first_masked, tl.min(tl.where(exists[:, None] & (of_keys != FULL), keys, NEVER)))
        last_visible = tl.maximum(last_visible, tl.max(tl.where(exists[:, None] & (of_keys != EMPTY), keys, -1)))
        states = _states_of_rows(of_keys)
        visible, needs_mask = exists & (states != EMPTY), needs_mask | (states != FULL)
        places = count + tl.cumsum(visible.to(tl.int32), 0)
        tl.store(entries + places, starts // cfg.tile_inner * 2 + needs_mask.to(tl.int32), visible)
        count = tl.max(places)
    tl.store(entries + 1 + capacity, tl.where(last_visible < first_masked, last_visible + 1, -1))
    return count


@triton.jit
def build_block_lists(
    block_lists: BlockLists,
    params: Params,
    schedule: Schedule,
    TILES: tl.constexpr,
    cfg: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write the list of one outer tile, or its state."""
    if PDL:
        pdl_wait_and_launch()
    work = get_work_tile(tl.program_id(0), schedule, params.seqlens, cfg)
    if work.block < 0:
        return
    seqlen, first_row = get_seqlen_info(params.seqlens, work.sequence), work.block * cfg.tile_outer
    blocks = local_block_range(first_row, cfg.tile_outer, seqlen, params.local, cfg)
    first_head = work.head * schedule.heads_per_block
    entries = block_lists.lists + block_list_offset(block_lists, work, first_head, params.seqlens, cfg)
    if block_lists.by_keys and cfg.kv_outer:
        pos = Positions(0, first_row + tl.arange(0, cfg.tile_outer)[None, :], first_head)
        tl.store(entries, tl.max(_states_of_rows(_mask_states(pos, seqlen, params))))
    else:
        if block_lists.by_keys:
            count = _list_by_keys(entries, block_lists.capacity, blocks, first_head, seqlen, params, TILES, cfg)
        else:
            outer, head = query_and_head(work, schedule, tl.arange(0, cfg.tile_outer)[:, None], cfg)
            count = _list_block_by_block(entries, blocks, outer, head, seqlen, params, cfg)
        if count == 0:  # List one fully masked block, for kernels whose main loop runs at least once.
            tl.store(entries + 1, 1)
        tl.store(entries, count)


def plan_block_lists(
    plan: Plan, operands: Operands, options: Options, params: Params, schedule: Schedule, cfg: Config
) -> BlockLists | None:
    """Launch the kernel that builds the lists for this tiling, or return None if there are to be none.

    Lists are quadratic in the length. A broadcast mask is not, so it gets none that would outgrow it and the queries.
    Those of a mask function have a capacity instead.
    """
    function = mask_function(operands, options)
    if function is None and (params.mask is None or params.mask.of_new_keys):
        return None
    by_sequence, by_head = _varies_along(0, "b", operands, function), _varies_along(1, "h", operands, function)
    heads_per_block = 1 if cfg.kv_outer else schedule.heads_per_block
    packed = (operands.cu_seqlens_k if cfg.kv_outer else operands.cu_seqlens_q) is not None
    sequences = operands.sequences if not packed and (by_sequence or operands.ragged) else 1
    by_keys = bool(function is None and is_key_mask(operands.mask) and (cfg.pack_gqa == 1 or not by_head))
    tiles_are_alike = by_keys and not (cfg.kv_outer or packed) and all(rule is None for rule in params.local)
    tiles = 1 if tiles_are_alike else schedule.tiles
    # Lists are indexed by query head, so of the heads that share a tile only the first uses its list.
    lists = (sequences, params.heads if by_head else 1, tiles)
    length = cdiv(operands.q.shape[1] if cfg.kv_outer else operands.key_positions, cfg.tile_inner)
    if function is not None:
        affordable = maximum(math.prod(operands.q.shape) // 8, SMALL)
        length = minimum(length + 1, maximum(affordable // math.prod(lists), 1))
    shape = (*lists, 1 if by_keys and cfg.kv_outer else 1 + length + by_keys)
    if function is None and math.prod(shape) > _most_entries(operands):
        return None
    sequence, head, tile = (Int64(math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0) for axis in range(3))
    block_lists = BlockLists(plan.empty(shape, torch.int32), sequence, head, tile, by_keys, length)
    heads = cdiv(lists[1], heads_per_block)
    total = sequences * heads * tiles
    schedule = Schedule(total, tiles, heads, heads_per_block, swizzled_heads=heads - 1 if packed else sequences * heads)
    by_blocks = function is not None and _table_decides(operands, options, function, cfg)
    # Launched early, long thread blocks would crowd onto the first few SMs that the kernel before them leaves.
    pdl = supports_pdl(plan.device) and (by_keys or by_blocks)
    launch = partial(plan.launch, PDL=pdl, launch_pdl=pdl)
    if function is None:
        at_once, warps = (FEW_TILES, 1) if by_keys and length <= FEW_TILES else (RANGE_TILES.value, 8)
        launch(build_block_lists, (total,), block_lists, params, schedule, at_once, cfg, num_warps=warps)
        return block_lists
    rows = next_power_of_2(cfg.tile_outer)
    bounds = partial(bounds_function, function.graph, function.size_class(operands), cfg.pack_gqa > 1)
    range_bounds = bounds("q_idx" if cfg.kv_outer else "kv_idx")
    cfg = replace(common_config(cfg), score_mod=None, score_mod_branches=False)
    cfg = replace(cfg, mask_bounds=bounds(), range_bounds=range_bounds)
    params = params._replace(score_mod=None)
    warps = 1 if by_blocks else 8
    launch(build_mod_lists, (total,), block_lists, params, schedule, rows, by_blocks, cfg, num_warps=warps)
    return block_lists


def _table_decides(operands: Operands, options: Options, function: Function, cfg: Config) -> bool:
    """Return whether a block mask is the only mask, and its function could add little to its table."""
    if options.block_shape is None or options.mask_mod or operands.mask is not None:
        return False
    tile = (cfg.tile_inner, cfg.tile_outer) if cfg.kv_outer else (cfg.tile_outer, cfg.tile_inner)
    holds_blocks = cfg.pack_gqa == 1 and all(rows >= size for rows, size in zip(tile, cfg.block_size, strict=True))
    return holds_blocks or not (function.graph.reads("q_idx") or function.graph.reads("kv_idx"))


def _varies_along(axis: int, index: str, operands: Operands, function: Function | None) -> bool:
    tensors = (operands.mask, operands.block_mask and operands.block_mask[0])
    in_tensors = any(tensor is not None and tensor.strides[axis] != 0 for tensor in tensors)
    return in_tensors or (function is not None and function.graph.reads(index))


def _most_entries(operands: Operands) -> int:
    return maximum(maximum(math.prod(operands.mask.shape), math.prod(operands.q.shape)) // 16, SMALL)
