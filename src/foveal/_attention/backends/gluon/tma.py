"""TMA tensor maps, among them maps that end where a sequence ends.

TMA moves whole boxes, but reads zeros and writes nothing beyond a map's bounds. So a sequence's map has VIRTUAL_ROWS
rows, and the sequence is placed at their end: its row r has the coordinate VIRTUAL_ROWS - length + r. Two more axes
correct the address. One subtracts VIRTUAL_ROWS rows, by wrapping round 64 bits, and the other adds the offset of the
sequence's end.

A map cannot simply start before its tensor, because an access that is out of bounds still touches the base address.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...._runtime import Buffer, TensorMap, gcd, maximum
from ...common.seqlen import SeqlenInfo, get_extent
from .pipeline import Pipeline, load_stage

VIRTUAL_ROWS = gl.constexpr(2**30)


class TmaTensor(NamedTuple):
    """A tensor that TMA loads or stores, tile by tile."""

    maps: gl.tuple  # one for each chunk of a tile
    batch: int = 0  # strides, in units of the stride of the axis that adds the offset
    row: int = 0


def dense_tma_tensor(tensor: Buffer, *boxes: tuple[int, ...], swizzled: bool = True) -> TmaTensor:
    """Map a tensor with its own axes, once for each box. A box's shape gives the last axes, and the rest are one."""
    strides = (*tensor.strides[:-1], 1)
    padded = [(1,) * (tensor.ndim - len(tile)) + tile for tile in boxes]
    return TmaTensor(
        tuple(TensorMap(tensor, tensor.shape, strides, t, swizzled * _swizzle(tensor, t[-1])) for t in padded)
    )


def sequence_tma_tensor(tensor: Buffer, rows: int, chunks: tuple[int, ...], pack_gqa: int = 1) -> TmaTensor:
    """Map a (batch, length, heads, dim) tensor so that boxes of (rows, chunk) stop at the end of any sequence.

    With `pack_gqa`, a box's rows are so many heads of each of its tokens.
    """
    batch_stride, row_stride, head_stride, _ = tensor.strides
    step = gcd(batch_stride, row_stride)
    heads, tokens = (tensor.shape[2], head_stride, pack_gqa), (VIRTUAL_ROWS.value, row_stride, rows // pack_gqa)
    sizes, steps, box = zip(*((heads, tokens) if pack_gqa == 1 else (tokens, heads)), strict=True)
    shape = (VIRTUAL_ROWS.value + 1, 2**31 - 1, *sizes, tensor.shape[3])
    strides = (2**64 // VIRTUAL_ROWS.value - row_stride, step, *steps, 1)
    maps = (TensorMap(tensor, shape, strides, (1, 1, *box, width), _swizzle(tensor, width)) for width in chunks)
    return TmaTensor(tuple(maps), batch_stride // maximum(step, 1), row_stride // maximum(step, 1))


def stage_bytes(tensor: TmaTensor) -> int:
    """Return the shared memory that one tile takes. An empty tuple stands for a tensor that is not loaded."""
    return sum(math.prod(chunk.tile) * chunk.buffer.dtype.itemsize for chunk in tensor.maps) if tensor else 0


def _swizzle(tensor: Buffer, width: int) -> int:
    return min(width * tensor.dtype.itemsize, 128)


@gluon.jit
def sequence_coords(
    tensor: TmaTensor, seqlen: SeqlenInfo, head: gl.tensor, row: gl.tensor, column: gl.constexpr, KEYS: gl.constexpr
) -> gl.tuple:
    """Return the five coordinates, in a `sequence_tma_tensor`, of the box at (row, column) of a sequence."""
    batch, start, length = get_extent(seqlen, KEYS)
    offset = batch * tensor.batch + (start + length) * tensor.row
    if tensor.maps[0].block_shape[2] == 1:
        return VIRTUAL_ROWS, offset, head, VIRTUAL_ROWS - length + row, column
    else:
        PACK: gl.constexpr = tensor.maps[0].block_shape[3]
        return VIRTUAL_ROWS, offset, VIRTUAL_ROWS - length + row // PACK, head * PACK, column


@gluon.jit
def tile_coords(tensor: TmaTensor, seqlen: SeqlenInfo, head: gl.tensor, row: gl.tensor, KEYS: gl.constexpr) -> gl.tuple:
    """Return the coordinates of each chunk of the tile that starts at `row`."""
    coords: gl.tuple = ()
    for i in gl.static_range(len(tensor.maps)):
        coords += (sequence_coords(tensor, seqlen, head, row, i * tensor.maps[0].block_shape[4], KEYS),)
    return coords


@gluon.jit
def load_rows(
    pipe: Pipeline,
    count: gl.tensor,
    tensor: TmaTensor,
    seqlen: SeqlenInfo,
    head: gl.tensor,
    row: gl.tensor,
    KEYS: gl.constexpr,
) -> None:
    """Fill a stage with the tile of a `sequence_tma_tensor` that starts at `row`. Rows past the sequence are zeros."""
    load_stage(pipe, count, tensor.maps, tile_coords(tensor, seqlen, head, row, KEYS))


@gluon.jit
def load_bias(
    pipe: Pipeline,
    count: gl.tensor,
    bias: TmaTensor,
    seqlen: SeqlenInfo,
    head: gl.tensor,
    outer: gl.tensor,
    inner: gl.tensor,
    KV_OUTER: gl.constexpr,
) -> None:
    """Fill a stage with a box of a bias for each warpgroup, from these outer and inner rows. Axes of one broadcast."""
    batch = gl.minimum(seqlen.q_batch, bias.maps[0].shape[0] - 1)
    head = gl.minimum(head, bias.maps[0].shape[1] - 1)
    coords: gl.tuple = ()
    for i in gl.static_range(len(bias.maps)):
        own = outer + i * bias.maps[0].block_shape[3 if KV_OUTER else 2]
        coords += ((batch, head, seqlen.q_start + (inner if KV_OUTER else own), own if KV_OUTER else inner),)
    load_stage(pipe, count, bias.maps, coords)
