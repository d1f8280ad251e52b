"""Appending, writing by slots and unpacking rows, each as one Triton kernel.

A program that writes takes all the heads of a token of K, V or Q.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._runtime import Buffer, Int64, Plan, cdiv, maximum, next_power_of_2
from ..common import tiles
from ..common.params import small_tensor, view
from ..common.records import Table, Vector, View
from ..common.seqlen import find_sequence, load_clamped
from ..problem import FP8, MAX_LENGTH, Operands
from . import problem
from .problem import NewTokens, Unpack, Write

TILE_ELEMENTS = 2048
MOST_CHANNELS = 256
UNPACKED_ROWS = tl.constexpr(8)  # of a program
FP8_MAX = tl.constexpr(problem.FP8_MAX)
LONGEST = tl.constexpr(MAX_LENGTH)


@dataclass(frozen=True)
class CopyConfig:
    heads: int
    channels: int
    dim: int
    half: int  # of the rotated channels


class Source(NamedTuple):
    view: View
    tokens: int  # in all
    length: int
    heads: int
    offsets: Any
    descale: Any  # what to divide by
    rotated: bool


class Cache(NamedTuple):
    k: View
    v: View
    rows: int  # or pages
    row_size: int
    slots: int  # of each sequence
    cache_rows: Any
    page_table: Any


class Rotary(NamedTuple):
    cos: Table
    sin: Table
    positions: int
    start: Vector
    by_token: Any  # a table of positions that takes the place of `start`
    query_step: int
    interleaved: bool


class Token(NamedTuple):
    batch: tl.tensor
    row: tl.tensor
    sequence: tl.tensor
    position: tl.tensor  # among the new tokens of its sequence
    real: tl.tensor


@triton.jit
def _length_of(lengths: Vector, sequence: tl.tensor) -> tl.tensor:
    """Load a sequence's length, bounded so that sums cannot wrap around into the cache."""
    return tl.minimum(tl.maximum(tl.load(lengths.base + sequence * lengths.stride), -LONGEST), LONGEST).to(tl.int32)


@triton.jit
def _new_tokens_of(source: Source, sequence: tl.tensor) -> tl.tuple:
    """Return where a sequence's new tokens start, and how many they are."""
    if source.offsets is None:
        return 0, source.length
    else:
        start = load_clamped(source.offsets, sequence, source.length)
        return start, tl.maximum(load_clamped(source.offsets, sequence + 1, source.length) - start, 0)


@triton.jit
def _token_at(source: Source, index: tl.tensor, sequences: int) -> Token:
    batch, row = index // source.length, index % source.length
    sequence = batch
    if source.offsets is not None:
        sequence = find_sequence(source.offsets, row, sequences, source.length, 0, 1)
    start, count = _new_tokens_of(source, sequence)
    return Token(batch, row, sequence, row - start, (start <= row) & (row < start + count))


@triton.jit
def _place_of(token: Token, lengths: Vector, cache: Cache) -> tl.tuple:
    """Return a token's row or page, its slot there, and whether it has them. Clamping would overwrite another's."""
    slot = _length_of(lengths, token.sequence) + token.position
    fits = token.real & (slot >= 0) & (slot < cache.slots)
    row = token.sequence
    if cache.page_table is not None:
        table = cache.page_table
        row = tl.load(
            table.base + token.sequence * table.stride + slot // cache.row_size * table.column_stride, fits, 0
        )
        slot %= cache.row_size
    elif cache.cache_rows is not None:
        row = tl.load(cache.cache_rows.base + token.sequence * cache.cache_rows.stride)
    return row, slot, fits & (row >= 0) & (row < cache.rows)


@triton.jit
def _position_of(token: Token, rotary: Rotary, step: int) -> tl.tensor:
    if rotary.by_token is None:
        return _length_of(rotary.start, token.sequence) + token.position * step
    else:
        table = rotary.by_token
        return tl.load(table.base + token.batch * table.stride + token.row * table.column_stride)


@triton.jit
def _rotated(
    x: tl.tensor,
    heads: tl.tensor,
    stride: int,
    real: tl.tensor,
    channel: tl.tensor,
    position: tl.tensor,
    rotary: Rotary,
    tile: tl.constexpr,
) -> tl.tensor:
    """Apply the rotary embedding.

    A pair (x, y) becomes (x cos - y sin, y cos + x sin). Each channel fetches its partner from `heads`.
    """
    turned = channel < 2 * tile.half
    if rotary.interleaved:
        first, pair, partner = channel % 2 == 0, channel // 2, channel ^ 1
    else:
        first = channel < tile.half
        pair = tl.where(first, channel, channel - tile.half)
        partner = tl.where(first, channel + tile.half, pair)
    position = tl.minimum(tl.maximum(position, 0), rotary.positions - 1)
    cos = tl.load(rotary.cos.base + position * rotary.cos.stride + pair * rotary.cos.column_stride, turned, 1.0)
    sin = tl.load(rotary.sin.base + position * rotary.sin.stride + pair * rotary.sin.column_stride, turned, 0.0)
    other = tl.load(heads + partner * stride, real & turned, 0.0).to(tl.float32)
    return x.to(tl.float32) * cos.to(tl.float32) + tl.where(first, -other, other) * sin.to(tl.float32)


@triton.jit
def _with_sticky_bit(x: tl.tensor) -> tl.tensor:
    """Prepare fp32 for rounding to fp8. For sm_89, Triton truncates to fp16 first, which makes false ties."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits & 0x1FFF == 0, bits, bits | 0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _copy(
    source: Source,
    token: Token,
    target: View,
    row: tl.tensor,
    slot: tl.tensor,
    rotary: Rotary,
    step: int,
    tile: tl.constexpr,
) -> None:
    """Rotate, quantise and store one token."""
    origin = source.view.base + token.batch * source.view.batch + token.row * source.view.row
    destination = target.base + row * target.batch + slot * target.row
    for first_head in range(0, source.heads, tile.heads):
        head = first_head + tl.arange(0, tile.heads)[:, None]
        heads, real = origin + head * source.view.head, head < source.heads
        for first_channel in range(0, tile.dim, tile.channels):
            channel = first_channel + tl.arange(0, tile.channels)[None, :]
            x = tl.load(heads + channel * source.view.dim, real & (channel < tile.dim), 0.0)
            if source.rotated:
                position = _position_of(token, rotary, step)
                x = _rotated(x, heads, source.view.dim, real, channel, position, rotary, tile)
            if source.descale is not None:
                factors = source.descale.base + token.sequence * source.descale.stride
                x = tl.div_rn(x.to(tl.float32), tl.load(factors + head * source.descale.column_stride, real, 1.0))
            if destination.dtype.element_ty.is_fp8() and not x.dtype.is_fp8():
                x = _with_sticky_bit(tl.clamp(x.to(tl.float32), -FP8_MAX, FP8_MAX, tl.PropagateNan.ALL))
            tl.store(destination + head * target.head + channel * target.dim, x, real & (channel < tile.dim))


@triton.jit
def append_to_cache(
    q: Source,
    k: Source,
    v: Source,
    rotated_q: View,
    cache: Cache,
    lengths: Vector,
    ends: tl.tensor,
    sequences: int,
    rotary: Rotary,
    k_tile: tl.constexpr,
    v_tile: tl.constexpr,
) -> None:
    index, role = tl.program_id(0), tl.program_id(1)
    if role < 2:
        if index < k.tokens:
            token = _token_at(k, index, sequences)
            row, slot, fits = _place_of(token, lengths, cache)
            if fits & (role == 0):
                _copy(k, token, cache.k, row, slot, rotary, 1, k_tile)
            if v_tile is not None:
                if fits & (role == 1):
                    _copy(v, token, cache.v, row, slot, rotary, 1, v_tile)
    elif rotated_q is not None:
        if index < q.tokens:
            query = _token_at(q, index, sequences)
            _copy(q, query, rotated_q, query.batch, query.row, rotary, rotary.query_step, k_tile)
    if (role == 1) & (index < sequences):
        tl.store(ends + index, _length_of(lengths, index) + _new_tokens_of(k, index)[1])


@triton.jit
def write_to_slots(
    k: Source,
    v: Source,
    k_cache: View,
    v_cache: View,
    slots: Vector,
    page_size: int,
    capacity: int,
    k_tile: tl.constexpr,
    v_tile: tl.constexpr,
) -> None:
    index, role = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots.base + index * slots.stride)
    zero = index * 0
    token = Token(zero, index, zero, index, (slot >= 0) & (slot < capacity))
    if token.real & (role == 0):
        _copy(k, token, k_cache, slot // page_size, slot % page_size, None, 0, k_tile)
    if v_tile is not None:
        if token.real & (role == 1):
            _copy(v, token, v_cache, slot // page_size, slot % page_size, None, 0, v_tile)


@triton.jit
def _gather_rows(tensor: View, slot: tl.tensor, exists: tl.tensor, page_size: int, COLUMNS: tl.constexpr) -> tl.tensor:
    """Load each slot's row, padded to a power of two."""
    rows = tiles.row_pointers(tensor, slot // page_size, 0, 0, slot % page_size)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(COLUMNS))[None, :]
    return tl.load(rows + columns * tensor.dim, exists[:, None] & (columns < COLUMNS), 0)


@triton.jit
def _store_rows(rows: tl.tensor, real: tl.tensor, values: tl.tensor, COLUMNS: tl.constexpr) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + columns, values, real[:, None] & (columns < COLUMNS))


@triton.jit
def unpack_slots(
    narrow: View,
    factors: View,
    wide: View,
    slots: Vector,
    result: tl.tensor,
    rows: int,
    page_size: int,
    cache_slots: int,
    NARROW: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * UNPACKED_ROWS + tl.arange(0, UNPACKED_ROWS)
    slot = tl.load(slots.base + row * slots.stride, row < rows, -1)
    exists = (slot >= 0) & (slot < cache_slots)
    values = tiles.widened(_gather_rows(narrow, slot, exists, page_size, NARROW), tl.float32)
    factor = _gather_rows(factors, slot, exists, page_size, GROUPS)
    if factor.dtype == tl.uint8:  # The byte is an exponent of fp32, but for 0, which is 2^-127, and 255, which is NaN.
        bits = tl.where((factor == 0) | (factor == 255), 1 << 22, 0) | (factor.to(tl.int32) << 23)
        factor = bits.to(tl.float32, bitcast=True)
    by_group = values.reshape(UNPACKED_ROWS, factor.shape[1], NARROW // GROUPS) * factor[:, :, None]
    targets = result + row * (NARROW + WIDE)
    _store_rows(targets, row < rows, by_group.reshape(values.shape), NARROW)
    _store_rows(targets + NARROW, row < rows, _gather_rows(wide, slot, exists, page_size, WIDE).to(tl.float32), WIDE)


def unpack(plan: Plan, problem: Unpack) -> Buffer:
    """The channels of a group must be a power of two."""
    result, (pages, page_size, _) = plan.empty(problem.result_shape, problem.dtype), problem.narrow.shape
    parts = [View(part, part.strides[0], part.strides[1], 0, part.strides[2]) for part in problem[:3]]
    rows, columns = result.shape[0], [part.shape[2] for part in problem[:3]]
    plan.launch(
        unpack_slots, (cdiv(rows, UNPACKED_ROWS.value),), *parts, small_tensor(problem.slots), result, rows,
        maximum(page_size, 1), Int64(pages * page_size), *columns,
    )  # fmt: skip
    return result


def append(plan: Plan, operands: Operands, new: NewTokens, advance: bool) -> tuple[Buffer | None, Buffer]:
    """Write to the caches, and return the rotated queries, if any, and where each sequence now ends."""
    sequences = operands.sequences
    ends = plan.empty((sequences,), torch.int32)
    k = _source(new.new_k, new.cu_seqlens_new, operands.k_descale, new.cos is not None)
    v = new.new_v and _source(new.new_v, new.cu_seqlens_new, operands.v_descale, False)
    (rows, row_size), tables = (
        operands.k.shape[:2],
        (small_tensor(operands.cache_rows), small_tensor(operands.page_table)),
    )
    cache = Cache(view(operands.k), view(operands.v), rows, row_size, operands.key_positions, *tables)
    q, rotated, rotary, half = None, None, None, 0
    if new.cos is not None:
        q = _source(operands.q, operands.cu_seqlens_q, None, True)
        rotated, (positions, half) = plan.empty(operands.q.shape, operands.q.dtype), new.cos.shape
        cos, sin = (Table(table, *table.strides) for table in (new.cos, new.sin))
        start, by_token = small_tensor(new.rotary_start or new.lengths), small_tensor(new.rotary_positions)
        rotary = Rotary(cos, sin, positions, start, by_token, int(advance), new.interleaved)
    grid = (maximum(maximum(k.tokens, q.tokens if q else 0), sequences) if sequences else 0, 3 if rotary else 2)
    tiles = _tile(operands.k.shape[3], half), v and _tile(operands.v.shape[3], 0)
    targets = (rotated and view(rotated), cache)
    plan.launch(append_to_cache, grid, q, k, v, *targets, small_tensor(new.lengths), ends, sequences, rotary, *tiles)
    return rotated, ends


def write(plan: Plan, problem: Write) -> None:
    k_cache, v_cache = problem.k_cache, problem.v and problem.v_cache
    k = _source(problem.k, None, problem.k_descale, False)
    v = problem.v and _source(problem.v, None, problem.v_descale, False)
    pages, page_size, _, dim = k_cache.shape
    plan.launch(
        write_to_slots, (k.tokens, 2 if v else 1), k, v, view(k_cache), v_cache and view(v_cache),
        small_tensor(problem.slots), page_size, Int64(pages * page_size),
        _tile(dim, 0), v_cache and _tile(v_cache.shape[3], 0),
    )  # fmt: skip


def _source(buffer: Buffer, offsets: Buffer | None, descale: Buffer | None, rotated: bool) -> Source:
    batch, length, heads, _ = buffer.shape
    divisor = None if buffer.dtype == FP8 else small_tensor(descale)
    return Source(view(buffer), batch * length, length, heads, small_tensor(offsets), divisor, rotated)


def _tile(dim: int, half: int) -> CopyConfig:
    channels = min(next_power_of_2(dim), MOST_CHANNELS)
    return CopyConfig(TILE_ELEMENTS // channels, channels, dim, half)
