"""Tensor maps that end where a sequence ends.

The TMA unit moves whole tiles, but reads zeros and writes nothing beyond a map's bounds. So a map has FAR rows, and a
sequence is placed at their end: its row r has the coordinate FAR - length + r. Two more axes bring the address back.
One takes away FAR rows, by wrapping round 64 bits, and the other adds the offset of the sequence's end.

A map cannot simply start before its tensor. For what is out of bounds, the unit still touches the map's first address.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...._runtime import Buffer, TensorMap
from ...kernels.sequence import Sequence, extent_of
from . import rings
from .rings import Ring

FAR = gl.constexpr(2**30)


class Source(NamedTuple):
    """A tensor that is moved in tiles."""

    maps: gl.tuple  # one for each piece of a tile
    batch: int = 0  # strides, in steps of the axis that adds an offset
    row: int = 0


def whole(tensor: Buffer, *tiles: tuple[int, ...], swizzled: bool = True) -> Source:
    """With the tensor's own axes."""
    strides = (*tensor.strides[:-1], 1)
    padded = [(1,) * (tensor.ndim - len(tile)) + tile for tile in tiles]
    return Source(
        tuple(TensorMap(tensor, tensor.shape, strides, t, swizzled * _swizzle(tensor, t[-1])) for t in padded)
    )


def by_sequence(tensor: Buffer, rows: int, widths: tuple[int, ...]) -> Source:
    """Of a (batch, length, heads, dim) tensor."""
    batch_stride, row_stride, head_stride, _ = tensor.strides
    step = math.gcd(batch_stride, row_stride)
    shape = (FAR.value + 1, 2**31 - 1, tensor.shape[2], FAR.value, tensor.shape[3])
    strides = (2**64 // FAR.value - row_stride, step, head_stride, row_stride, 1)
    maps = (TensorMap(tensor, shape, strides, (1, 1, 1, rows, width), _swizzle(tensor, width)) for width in widths)
    return Source(tuple(maps), batch_stride // max(step, 1), row_stride // max(step, 1))


def _swizzle(tensor: Buffer, width: int) -> int:
    return min(width * tensor.dtype.itemsize, 128)


@gluon.jit
def corner(
    source: Source, sequence: Sequence, head: gl.tensor, row: gl.tensor, column: gl.constexpr, KEYS: gl.constexpr
) -> gl.tuple:
    batch, start, length = extent_of(sequence, KEYS)
    return FAR, batch * source.batch + (start + length) * source.row, head, FAR - length + row, column


@gluon.jit
def fetch_rows(
    ring: Ring,
    count: gl.tensor,
    source: Source,
    sequence: Sequence,
    head: gl.tensor,
    row: gl.tensor,
    KEYS: gl.constexpr,
) -> None:
    corners: gl.tuple = ()
    for i in gl.static_range(len(source.maps)):
        corners += (corner(source, sequence, head, row, i * source.maps[0].block_shape[4], KEYS),)
    rings.fetch(ring, count, source.maps, corners)
