"""The Triton kernels of merging.

A row is one head of one token, and rows are numbered as a contiguous output holds them. A program takes the same few
rows of every chunk. It keeps them in a tuple with a slot for each chunk, so all of its loads are in flight at once,
and a thread sums over the chunks without the help of any other.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

EMPTY = tl.constexpr(float("-inf"))
TABLE_COLUMNS = tl.constexpr(6)


@dataclass(frozen=True)
class Tile:
    slots: int
    rows: int
    channels: int
    vector: int  # so many neighbouring channels are loaded at once; it is the unit of the outputs' strides
    loops: bool  # there are more chunks or channels than one tile holds


class Sizes(NamedTuple):
    chunks: Any
    rows: Any
    length: Any
    groups: Any
    heads: Any
    dim: Any


class Chunks(NamedTuple):
    """Where the outputs, or the LSEs, lie. They take one of three forms:

    - stacked: one pointer, and strides;
    - a short list of tensors that are laid out alike: a pointer for each slot, and their common strides;
    - any other list: the first chunk's pointer, and a table with each chunk's distance from it and its strides.
    """

    pointers: Any = None
    strides: Any = None  # chunk, batch, token, group, head, channel
    table: Any = None


class Rows(NamedTuple):
    """All that is known of each row is a column, of shape (rows, 1)."""

    number: tl.tensor
    real: tl.tensor
    indices: tl.tuple  # batch, token, group, head
    in_lse: tl.tensor  # where they lie in a contiguous LSE


@triton.jit
def _own_rows(sizes: Sizes, tile: tl.constexpr) -> Rows:
    row = tl.cast(tl.program_id(0), sizes.rows.dtype) * tile.rows + tl.arange(0, tile.rows)[:, None]
    groups = row // sizes.heads
    tokens = groups // sizes.groups
    batch = tokens // sizes.length
    token, group, head = tokens - batch * sizes.length, groups - tokens * sizes.groups, row - groups * sizes.heads
    in_lse = ((batch * sizes.groups + group) * sizes.heads + head) * sizes.length + token
    return Rows(row, row < sizes.rows, (batch, token, group, head), in_lse)


@triton.jit
def _offset(rows: Rows, strides: tl.tuple) -> tl.tensor:
    batch, token, group, head = rows.indices
    return batch * strides[0] + token * strides[1] + group * strides[2] + head * strides[3]


@triton.jit
def _locate(chunks: Chunks, first: tl.tensor, SLOT: tl.constexpr, rows: Rows, UNIT: tl.constexpr) -> tl.tuple:
    """Pointers to the rows of chunk `first + SLOT`, and the stride of their channels."""
    if chunks.table is None:
        distance = (first + SLOT) * chunks.strides[0]
        strides = chunks.strides[1:]
    else:
        entry = chunks.table + (first + SLOT) * TABLE_COLUMNS
        distance = tl.load(entry)
        strides = (tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5))
    start = chunks.pointers[SLOT % len(chunks.pointers)] + distance * UNIT
    return start + _offset(rows, strides) * UNIT, strides[4]


@triton.jit
def _load_lses(lses: Chunks, first: tl.tensor, rows: Rows, sizes: Sizes, tile: tl.constexpr) -> tl.tuple:
    loaded: tl.tuple = ()
    for slot in tl.static_range(tile.slots):
        pointers, _ = _locate(lses, first, slot, rows, 1)
        lse = tl.load(pointers, rows.real & (first + slot < sizes.chunks), EMPTY).to(tl.float32)
        loaded += (tl.where(lse == float("inf"), EMPTY, lse),)
    return loaded


@triton.jit
def _load_outs(
    outs: Chunks, first: tl.tensor, rows: Rows, channel: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> tl.tuple:
    inside = rows.real & (channel < sizes.dim)
    loaded: tl.tuple = ()
    for slot in tl.static_range(tile.slots):
        pointers, stride = _locate(outs, first, slot, rows, tile.vector)
        pointers = pointers + (channel if tile.vector > 1 else channel * stride)
        loaded += (tl.load(pointers, inside & (first + slot < sizes.chunks), 0.0),)
    return loaded


@triton.jit
def _weight(lse: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.where(lse == EMPTY, 0.0, tl.exp(lse - top))


@triton.jit
def _absorb(lses: tl.tuple, top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """A step of the online softmax over chunks: what earlier weights shrink by, and the new state."""
    new_top = top
    for slot in tl.static_range(len(lses)):
        new_top = tl.maximum(new_top, lses[slot])
    shrink = _weight(top, new_top)
    total *= shrink
    for slot in tl.static_range(len(lses)):
        total += _weight(lses[slot], new_top)
    return shrink, new_top, total


@triton.jit
def _reciprocal(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
def _weighted(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """A product would not do: an empty chunk may hold NaN."""
    return tl.where(weight == 0, 0.0, weight * value)


@triton.jit
def merge_forward(outs: Chunks, lses: Chunks, out: tl.tensor, lse: tl.tensor, sizes: Sizes, tile: tl.constexpr) -> None:
    rows = _own_rows(sizes, tile)
    for first_channel in range(0, tl.maximum(sizes.dim, 1) if tile.loops else 1, tile.channels):
        channel = first_channel + tl.arange(0, tile.channels)[None, :]
        top = tl.full([tile.rows, 1], EMPTY, tl.float32)
        total = tl.zeros([tile.rows, 1], tl.float32)
        mixed = tl.zeros([tile.rows, tile.channels], tl.float32)
        for first in range(0, sizes.chunks if tile.loops else 1, tile.slots):
            values = _load_outs(outs, first, rows, channel, sizes, tile)
            logits = _load_lses(lses, first, rows, sizes, tile)
            shrink, top, total = _absorb(logits, top, total)
            mixed = _weighted(shrink, mixed)
            for slot in tl.static_range(tile.slots):
                mixed += _weighted(_weight(logits[slot], top), values[slot])
        mixed *= _reciprocal(total)
        pointers = out + rows.number.to(tl.int64) * sizes.dim + channel
        tl.store(pointers, mixed, rows.real & (channel < sizes.dim))
        tl.store(lse + rows.in_lse, top + tl.log(total), rows.real & (first_channel == 0))


@triton.jit
def _through_outs(
    outs: Chunks,
    dout: Chunks,
    douts: tl.tensor,
    weights: tl.tuple,
    first: tl.tensor,
    rows: Rows,
    sizes: Sizes,
    tile: tl.constexpr,
) -> tl.tuple:
    """Store the gradients of a tile's outputs, and return those of their weights."""
    dweights = [tl.zeros_like(weight) for weight in weights]
    for first_channel in range(0, sizes.dim if tile.loops else 1, tile.channels):
        channel = first_channel + tl.arange(0, tile.channels)[None, :]
        inside = rows.real & (channel < sizes.dim)
        pointers, stride = _locate(dout, 0, 0, rows, 1)
        incoming = tl.load(pointers + channel * stride, inside, 0.0).to(tl.float32)
        values = _load_outs(outs, first, rows, channel, sizes, tile)
        summed: tl.tuple = ()
        for slot in tl.static_range(tile.slots):
            summed += (dweights[slot] + tl.sum(values[slot] * incoming, 1, keep_dims=True),)
            row = tl.cast(first + slot, tl.int64) * sizes.rows + rows.number
            share = _weighted(weights[slot], incoming)
            tl.store(douts + row * sizes.dim + channel, share, inside & (first + slot < sizes.chunks))
        dweights = summed
    return dweights


@triton.jit
def _side_by_side(vectors: tl.tuple) -> tl.tensor:
    """As one tile of shape (rows, slots), which takes one store."""
    joined = vectors[0]
    for slot in tl.static_range(1, len(vectors)):
        joined = tl.where(tl.arange(0, len(vectors))[None, :] == slot, vectors[slot], joined)
    return joined


@triton.jit
def _in_dlses(dlses: tl.tensor, first: tl.tensor, rows: Rows, sizes: Sizes, tile: tl.constexpr) -> tl.tuple:
    chunk = first + tl.arange(0, tile.slots)[None, :]
    return dlses + chunk.to(tl.int64) * sizes.rows + rows.in_lse, rows.real & (chunk < sizes.chunks)


@triton.jit
def merge_backward(
    outs: Chunks,
    lses: Chunks,
    dout: Chunks,
    dlse: Chunks,
    douts: tl.tensor,
    dlses: tl.tensor,
    sizes: Sizes,
    tile: tl.constexpr,
) -> None:
    """With w = softmax(lses) and dw = outs . dout: douts = w dout, and dlses = w (dw + dlse - sum(w dw)).

    The merged output is never read: its product with dout is that sum, which is both cheaper and unrounded.
    """
    rows = _own_rows(sizes, tile)
    top = tl.full([tile.rows, 1], EMPTY, tl.float32)
    total = tl.zeros([tile.rows, 1], tl.float32)
    for first in range(0, sizes.chunks if tile.loops else 1, tile.slots):
        _, top, total = _absorb(_load_lses(lses, first, rows, sizes, tile), top, total)
    normaliser = _reciprocal(total)

    common = tl.zeros([tile.rows, 1], tl.float32)  # dlse - sum(w dw)
    if dlse.pointers is not None:
        common += tl.load(_locate(dlse, 0, 0, rows, 1)[0], rows.real, 0.0)
    for first in range(0, sizes.chunks if tile.loops else 1, tile.slots):
        weights = [_weight(lse, top) * normaliser for lse in _load_lses(lses, first, rows, sizes, tile)]
        dweights = _side_by_side(_through_outs(outs, dout, douts, weights, first, rows, sizes, tile))
        shares = _side_by_side(weights)
        common -= tl.sum(_weighted(shares, dweights), 1, keep_dims=True)
        pointers, real = _in_dlses(dlses, first, rows, sizes, tile)
        tl.store(pointers, dweights if tile.loops else _weighted(shares, dweights + common), real)

    if tile.loops:  # the sum is only now complete, and dw has been waiting in dlses
        tl.debug_barrier()
        for first in range(0, sizes.chunks, tile.slots):
            pointers, real = _in_dlses(dlses, first, rows, sizes, tile)
            shares = _weight(_side_by_side(_load_lses(lses, first, rows, sizes, tile)), top) * normaliser
            gradients = _weighted(shares, tl.load(pointers, real) + common)
            tl.debug_barrier()  # several warps may load an entry that one of them stores
            tl.store(pointers, gradients, real)


@triton.jit
def tabulate(table: tl.tensor, origin: tl.tensor, pointers: tl.tuple, strides: tl.tuple, unit_bytes: int) -> None:
    """Write some entries of a table. They come as arguments, because a CUDA graph cannot own a copy from the host."""
    for slot in tl.static_range(len(pointers)):
        entry = table + slot * TABLE_COLUMNS
        tl.store(entry, (pointers[slot].to(tl.int64) - origin.to(tl.int64)) // unit_bytes)
        for axis in tl.static_range(TABLE_COLUMNS - 1):
            tl.store(entry + 1 + axis, strides[slot][axis])
