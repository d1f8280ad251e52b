"""Where each sequence lies, and which tile of which sequence each block works on."""

from typing import NamedTuple

import triton
import triton.language as tl

from .records import Layout, Schedule, Vector


class Sequence(NamedTuple):
    number: tl.tensor
    q_batch: tl.tensor
    q_start: tl.tensor
    q_length: tl.tensor
    k_batch: tl.tensor
    k_start: tl.tensor
    k_length: tl.tensor
    diagonal: tl.tensor  # query i sits on key i + diagonal


class Work(NamedTuple):
    sequence: tl.tensor
    head: tl.tensor
    tile: tl.tensor  # negative if the sequence is too short to have it


@triton.jit
def clamped(vector: Vector, index: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Nothing read from the device is trusted."""
    return tl.minimum(tl.maximum(tl.load(vector.base + index * vector.stride), 0), most).to(tl.int32)


@triton.jit
def at_most(index: tl.tensor, most: tl.tensor) -> tl.tensor:
    """In one instruction, and unsigned: a negative index counts as huge."""
    return tl.minimum(index.to(tl.uint32), tl.cast(most, tl.uint32))


@triton.jit
def _extent(offsets: Vector, lengths: Vector, number: tl.tensor, rows: int) -> tl.tuple:
    start = number * 0
    length = start + rows
    if offsets is not None:
        start = clamped(offsets, number, rows)
        length = tl.maximum(clamped(offsets, number + 1, rows) - start, 0)
    if lengths is not None:
        length = clamped(lengths, number, length)
    return start, length


@triton.jit
def sequence_at(layout: Layout, number: tl.tensor) -> Sequence:
    q_start, q_length = _extent(layout.cu_seqlens_q, layout.q_lengths, number, layout.queries)
    k_start, k_length = _extent(layout.cu_seqlens_k, layout.k_lengths, number, layout.keys)
    if layout.k_start is not None:
        padding = clamped(layout.k_start, number, k_length)
        k_start += padding
        k_length -= padding
    diagonal = tl.where(layout.top_left != 0, 0, k_length - q_length)
    if layout.blind_margin is not None:
        blind = tl.minimum(tl.maximum(-diagonal - layout.blind_margin, 0), q_length)
        q_start += blind
        q_length -= blind
        diagonal += blind
    q_batch = number if layout.cu_seqlens_q is None else number * 0
    k_batch = number if layout.cu_seqlens_k is None else number * 0
    if layout.cache_rows is not None:
        k_batch = clamped(layout.cache_rows, number, layout.k_batches - 1)
    return Sequence(number, q_batch, q_start, q_length, k_batch, k_start, k_length, diagonal)


@triton.jit
def extent_of(sequence: Sequence, KEYS: tl.constexpr) -> tl.tuple:
    """The batch, the start and the length of its keys or its queries."""
    if KEYS:
        return sequence.k_batch, sequence.k_start, sequence.k_length
    else:
        return sequence.q_batch, sequence.q_start, sequence.q_length


@triton.jit
def first_slot(offsets: Vector, number: tl.tensor, rows: int, TILE: tl.constexpr, PACK: tl.constexpr) -> tl.tensor:
    """Packed sequences get consecutive slots for their tiles, with at most one to spare, and no prefix sum."""
    slot = number * 0
    if offsets is not None:
        slot = (clamped(offsets, number, rows).to(tl.int64) * PACK // TILE).to(tl.int32) + number
    return slot


@triton.jit
def last_at_or_before(
    offsets: Vector, target: tl.tensor, sequences: int, rows: int, TILE: tl.constexpr, PACK: tl.constexpr
) -> tl.tensor:
    """Bisect for the sequence that holds a slot or, if TILE is 0, a row."""
    found = target * 0
    remaining = sequences
    while remaining > 1:
        half = remaining // 2
        if TILE == 0:
            start = clamped(offsets, found + half, rows)
        else:
            start = first_slot(offsets, found + half, rows, TILE, PACK)
        found = tl.where(start <= target, found + half, found)
        remaining -= half
    return found


@triton.jit
def owned_first_slot(layout: Layout, number: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    if cfg.by_keys:
        return first_slot(layout.cu_seqlens_k, number, layout.keys, cfg.own, 1)
    else:
        return first_slot(layout.cu_seqlens_q, number, layout.queries, cfg.own, cfg.pack)


@triton.jit
def locate(index: tl.tensor, schedule: Schedule, layout: Layout, cfg: tl.constexpr) -> Work:
    """Under a causal rule the longest tiles come first: the last queries, or the first keys."""
    if (layout.cu_seqlens_k if cfg.by_keys else layout.cu_seqlens_q) is None:
        number, head, rank = _locate_in_batch(index, schedule, layout)
    else:
        number, head, rank = _locate_in_packed(index, schedule, layout, cfg)
    tiles = _owned_tiles(sequence_at(layout, number), cfg)
    tile = rank if cfg.by_keys else tiles - 1 - rank
    return Work(number, head, tl.where(tile < tiles, tile, -1))


@triton.jit
def _head_and_rank(index: tl.tensor, heads: tl.tensor, tiles: tl.tensor, schedule: Schedule) -> tl.tuple:
    first = tl.minimum(index // (schedule.section * tiles) * schedule.section, schedule.lead)
    size = tl.where(first < schedule.lead, schedule.section, heads - first)
    within = index - first * tiles
    return first + within % size, within // size


@triton.jit
def _locate_in_batch(index: tl.tensor, schedule: Schedule, layout: Layout) -> tl.tuple:
    pair, rank = _head_and_rank(index, layout.sequences * schedule.heads, schedule.tiles, schedule)
    batch_minor = schedule.batch_minor != 0
    minors = tl.where(batch_minor, layout.sequences, schedule.heads)
    major, minor = pair // minors, pair % minors
    return tl.where(batch_minor, minor, major), tl.where(batch_minor, major, minor), rank


@triton.jit
def _locate_in_packed(index: tl.tensor, schedule: Schedule, layout: Layout, cfg: tl.constexpr) -> tl.tuple:
    slot = index // schedule.heads
    if cfg.by_keys:
        number = last_at_or_before(layout.cu_seqlens_k, slot, layout.sequences, layout.keys, cfg.own, 1)
    else:
        number = last_at_or_before(layout.cu_seqlens_q, slot, layout.sequences, layout.queries, cfg.own, cfg.pack)
    first = owned_first_slot(layout, number, cfg)
    slots = tl.maximum(owned_first_slot(layout, number + 1, cfg) - first, 1)
    head, rank = _head_and_rank(tl.maximum(index - first * schedule.heads, 0), schedule.heads, slots, schedule)
    return number, head, tl.where(slot < first, -1, rank)


@triton.jit
def _owned_tiles(sequence: Sequence, cfg: tl.constexpr) -> tl.tensor:
    return tl.cdiv(sequence.k_length if cfg.by_keys else sequence.q_length * cfg.pack, cfg.own)


@triton.jit
def owned_rows(work: Work, schedule: Schedule, lanes: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The position in the sequence, and the (first) query head, of each of a tile's rows."""
    rows = work.tile * cfg.own + lanes
    return rows // cfg.pack, work.head * schedule.fold + rows % cfg.pack
