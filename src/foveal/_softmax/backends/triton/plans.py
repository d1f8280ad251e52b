"""Lay a softmax out for the kernels: the order of its rows, the size of its tiles and the launches."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ...._runtime import Buffer, Device, Divisible, Int64, Plan, Stride, cdiv, next_power_of_2
from . import kernels
from .kernels import Matrix, Rows

NARROWEST_TILE = 16
LONGEST_WHOLE_ROW = 16384
SPLIT_LENGTH = 4096
CACHED_MASK = 1 << 20  # bytes of mask that stay in the L2 cache while a head's scores stream through it


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warps: int
    vector: int  # elements in 16 bytes
    aligned: bool  # rows can be read several elements at a time
    loops: bool = False  # one program takes all the tiles of a row


def tile_for(length: int, dtype: torch.dtype, is_backward: bool) -> Tile:
    """As few warps as hold a row, since a reduction across warps makes them wait for each other."""
    columns = max(next_power_of_2(length), NARROWEST_TILE) if length <= LONGEST_WHOLE_ROW else SPLIT_LENGTH
    aligned = length % 4 == 0
    per_warp = 1024 if aligned and not (is_backward and columns <= 2048) else 512
    return Tile(max(per_warp // columns, 1), columns, max(columns // per_warp, 1), 16 // dtype.itemsize, aligned)


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each tensor


def merged(axes: list[Axis]) -> list[Axis]:
    """As few axes as describe the same rows, since each costs the kernels a division. The fastest comes first."""
    kept: list[Axis] = []
    for axis in axes:
        if kept and axis.strides == tuple(stride * kept[-1].size for stride in kept[-1].strides):
            kept[-1] = Axis(kept[-1].size * axis.size, kept[-1].strides)
        elif axis.size != 1:
            kept.append(axis)
    return kept


def _row_stride(n: int, tile: Tile) -> int:
    """Unaligned rows gain nothing from divisors. A Stride of 1 is a constant, which Triton 3.6 loses in a loop."""
    if tile.loops and n == 1:
        return Int64(1)
    return Stride(n) if tile.aligned or n < 2 else Int64(n)


def laid_out(tensors: list[Buffer], mask: Buffer | None, causal: bool, tile: Tile) -> tuple[Any, ...]:
    """The rows, and then a matrix for each tensor and for the mask."""
    *batch, length = shape = tensors[0].shape
    buffers = tensors if mask is None else [*tensors, mask]
    strides = [(Stride(0),) * (len(shape) - buffer.ndim) + buffer.strides for buffer in buffers]
    axes = [
        Axis(size, (*(of_one[axis] for of_one in strides), int(causal and axis == len(batch) - 1)))
        for axis, size in reversed(list(enumerate(batch)))
    ]
    if mask is not None and math.prod(mask.shape[-2:]) > CACHED_MASK:
        # Rows that share a row of the mask run together, so that it is fetched from memory once.
        axes.sort(key=lambda axis: axis.strides[-2] != 0)
    axes = merged(axes) or [Axis(1, (0,) * (len(buffers) + 1))]
    *row_strides, query_strides = (
        tuple(_row_stride(n, tile) for n in s) for s in zip(*(axis.strides for axis in axes), strict=True)
    )
    rows = Rows(
        count=math.prod(batch),
        sizes=tuple(axis.size for axis in axes),
        length=Divisible(length),
        splits=cdiv(length, tile.columns) if length > tile.columns and not tile.loops else None,
        query_strides=query_strides if causal else None,
        first_limit=length - batch[-1] + 1 if causal else None,
    )
    matrices = [Matrix(*fields) for fields in zip(buffers, row_strides, (s[-1] for s in strides), strict=True)]
    return (rows, *matrices, None) if mask is None else (rows, *matrices)


def _launch(plan: Plan, kernel: Any, rows: Rows, tile: Tile, *args: Any, **options: Any) -> None:
    programs = cdiv(rows.count, tile.rows) * (rows.splits or 1) if rows.length else 0
    plan.launch(kernel, (programs,), *args, TILE=tile, num_warps=tile.warps, **options)


def _partials(plan: Plan, rows: Rows) -> Buffer | None:
    return plan.empty((rows.count, rows.splits), torch.float32) if rows.splits else None


def _loops_over_rows(x: Buffer, device: Device) -> bool:
    """Whether the rows are too long for registers, many enough to fill the GPU, and short enough for its L2 cache."""
    length, resident = x.shape[-1], 2 * device.multiprocessors
    fits = resident * length * x.dtype.itemsize <= device.l2_cache
    return length > LONGEST_WHOLE_ROW and math.prod(x.shape[:-1]) >= resident and fits


def forward(
    plan: Plan, x: Buffer, mask: Buffer | None, masked_value: int, pre_scale: float, post_scale: float, causal: bool
) -> Buffer:
    y = plan.empty(x.shape, x.dtype)
    tile = tile_for(x.shape[-1], x.dtype, is_backward=False)
    scalars = masked_value, pre_scale, post_scale * math.log2(math.e)
    # Fused into the subtraction of row_max, the scaling of a huge score would leave a huge rounding error behind.
    launch = partial(_launch, plan, enable_fp_fusion=False)
    if _loops_over_rows(x, plan.device):
        peels = not tile.aligned and mask is None and not causal and x.aligned and x.strides == y.strides
        aligned = tile.aligned or peels
        tile = replace(tile, columns=8192 if aligned else 4096, warps=16, aligned=aligned, loops=True)
        rows, *matrices = laid_out([y, x], mask, causal, tile)
        if peels:
            launch(kernels.peeled_softmax, rows, tile, y, x, x.shape[-1], *scalars[1:])
        else:
            launch(kernels.online_softmax, rows, tile, *matrices, rows, *scalars)
        return y
    rows, output, *inputs = laid_out([y, x], mask, causal, tile)
    shared = (*inputs, _partials(plan, rows), _partials(plan, rows), rows, *scalars)
    if rows.splits:
        launch(kernels.softmax_partials, rows, tile, *shared)
    launch(kernels.softmax, rows, tile, output, *shared)
    return y


def backward(plan: Plan, grad: Buffer, y: Buffer, scale: float, causal: bool) -> Buffer:
    dx = plan.empty(y.shape, y.dtype)
    tile = tile_for(y.shape[-1], y.dtype, is_backward=True)
    rows, output, *inputs, _ = laid_out([dx, grad, y], None, causal, tile)
    shared = (*inputs, _partials(plan, rows), rows)
    if rows.splits:
        _launch(plan, kernels.softmax_backward_partials, rows, tile, *shared)
    _launch(plan, kernels.softmax_backward, rows, tile, output, *shared, scale)
    return dx
