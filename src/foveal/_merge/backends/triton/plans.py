"""Launch plans for the Triton kernels of merging."""

from collections.abc import Callable
from typing import Any

import torch

from ...._runtime import Buffer, Divisible, Int64, Plan, Stride, cdiv, gcd, next_power_of_2
from ...problem import length_axis, lse_shape_of
from . import kernels
from .kernels import Chunks, Sizes, Tile

Given = Buffer | tuple[Buffer, ...]  # stacked, or listed

MOST_SLOTS = 16
LOOPING_SLOTS = 4  # a kernel that loops holds more in its registers for each
MOST_CHANNELS = 512
WARPS = 4
TILE_BYTES = 8 << 10


def forward(plan: Plan, outs: Given, lses: Given, out_dtype: torch.dtype) -> tuple[Buffer, Buffer]:
    out, lse = plan.empty(outs[0].shape, out_dtype), plan.empty(lses[0].shape, lses[0].dtype)
    sizes, tile = _tiling(outs)
    chunks = _located(plan, outs, lses, tile)
    plan.launch(kernels.merge_forward, [cdiv(sizes.rows, tile.rows)], *chunks, out, lse, sizes, tile, num_warps=WARPS)
    return out, lse


def backward(plan: Plan, outs: Given, lses: Given, dout: Buffer, dlse: Buffer | None) -> tuple[Buffer, Buffer]:
    sizes, tile = _tiling(outs)
    douts = plan.empty((sizes.chunks, *dout.shape), outs[0].dtype)
    dlses = plan.empty((sizes.chunks, *lse_shape_of(dout.shape)), torch.float32)
    plan.launch(
        kernels.merge_backward,
        [cdiv(sizes.rows, tile.rows)],
        *_located(plan, outs, lses, tile),
        Chunks((dout,), tuple(map(Stride, (0, *_out_strides(dout))))),
        Chunks((dlse.unaligned(),), tuple(map(Int64, (0, *_lse_strides(dlse))))) if dlse else Chunks(),
        douts,
        dlses,
        sizes,
        tile,
        num_warps=WARPS,
    )
    return douts, dlses


def _tiling(outs: Given) -> tuple[Sizes, Tile]:
    count = outs.shape[0] if isinstance(outs, Buffer) else len(outs)
    batch, length, groups, heads, dim = _five_axes(outs[0].shape, 1)
    loops = count > MOST_SLOTS or dim > MOST_CHANNELS
    slots = LOOPING_SLOTS if loops else next_power_of_2(max(count, 2))
    channels = min(next_power_of_2(max(dim, 16)), MOST_CHANNELS)
    slot_bytes = max(TILE_BYTES // slots, 32 * WARPS * 16)  # at least one whole vector for each thread
    tile = Tile(slots, max(slot_bytes // (channels * outs[0].dtype.itemsize), 1), channels, _vector(outs), loops)
    return Sizes(count, batch * length * groups * heads, length, groups, heads, Divisible(dim)), tile


def _vector(outs: Given) -> int:
    """The widest load, in channels, that is aligned in every row of every chunk."""
    buffers = (outs,) if isinstance(outs, Buffer) else outs
    if not all(buffer.aligned and buffer.strides[-1] == 1 for buffer in buffers):
        return 1
    strides = [stride for buffer in buffers for stride in buffer.strides[:-1]]
    return int(gcd(16 // outs[0].dtype.itemsize, outs[0].shape[-1], *strides))


def _five_axes(values: tuple[int, ...], missing: int) -> tuple[int, ...]:
    """An output's shape or strides, as (batch, token, group, head, channel)."""
    if len(values) == 3:
        values = (missing, *values)
    return values if len(values) == 5 else (*values[:2], missing, *values[2:])


def _out_strides(out: Buffer) -> tuple[int, ...]:
    return _five_axes(out.strides, 0)


def _lse_strides(lse: Buffer) -> tuple[int, ...]:
    *others, token = lse.strides
    axis = length_axis(lse.ndim + 1)
    return _five_axes((*others[:axis], token, *others[axis:], 0), 0)


def _located(plan: Plan, outs: Given, lses: Given, tile: Tile) -> tuple[Chunks, Chunks]:
    return _chunks(plan, outs, _out_strides, tile.vector, tile), _chunks(plan, lses, _lse_strides, 1, tile)


def _chunks(plan: Plan, given: Given, strides_of: Callable[[Buffer], tuple[int, ...]], unit: int, tile: Tile) -> Chunks:
    def in_units(strides: tuple[int, ...]) -> tuple[Int64, ...]:
        return tuple(Int64(stride // unit) for stride in strides)

    buffers = (given,) if isinstance(given, Buffer) else given
    pointers = buffers if unit > 1 else tuple(map(Buffer.unaligned, buffers))
    if isinstance(given, Buffer):
        return Chunks(pointers, in_units((given.strides[0], *strides_of(given[0]))))
    strides = [strides_of(buffer) for buffer in buffers]
    if len(buffers) <= tile.slots and all(others == strides[0] for others in strides):
        return Chunks(_padded(pointers, tile.slots), in_units((0, *strides[0])))
    table = plan.empty((cdiv(len(buffers), MOST_SLOTS), MOST_SLOTS, kernels.TABLE_COLUMNS.value), torch.int64)
    for page, first in enumerate(range(0, len(buffers), MOST_SLOTS)):
        some = slice(first, first + MOST_SLOTS)
        plan.launch(
            kernels.tabulate,
            [1],
            table[page],
            buffers[0].unaligned(),
            _padded(tuple(map(Buffer.unaligned, buffers[some])), MOST_SLOTS),
            _padded(tuple(map(in_units, strides[some])), MOST_SLOTS),
            unit * buffers[0].dtype.itemsize,
            num_warps=1,
        )
    return Chunks(pointers[:1], None, table)


def _padded(items: tuple[Any, ...], size: int) -> tuple[Any, ...]:
    """Lists come in a few sizes, so that most new numbers of chunks compile nothing."""
    return items + items[-1:] * (size - len(items))
