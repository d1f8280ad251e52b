"""The kernel that turns what the main ones cannot read into what they can: aligned rows of 16-bit values.

An fp32 value is the sum of three in bf16, and six of the nine products of two such sums reach fp32's accuracy.
Splitting each tensor once, here, leaves the main loops the same loads and MMAs as in 16 bits. A row's parts lie end to
end, each padded with zeros to a multiple of 16 bytes.
"""

import math

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer, Int64, Plan, cdiv, next_power_of_2
from ...common import tiles
from ...common.params import view
from ...common.records import View

VECTOR = tl.constexpr(8)  # values in 16 bytes
TILE_VALUES = tl.constexpr(2048)
LARGEST_STRIDE = 1 << 22  # of rows whose offsets within a tile fit in 32 bits


@triton.jit
def split(values: tl.tensor, dtype: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    """Return so many tensors of `dtype`. Each rounds what those before it leave of the values."""
    parts: tl.tuple = (values.to(dtype),)
    for i in tl.static_range(1, PARTS):
        values -= parts[i - 1].to(tl.float32)
        parts += (values.to(dtype),)
    return parts


@triton.jit
def split_rows(
    source: View, target: tl.tensor, shape: tl.tuple, PARTS: tl.constexpr, DIM: tl.constexpr, CHUNKS: tl.constexpr
) -> None:
    """Split some rows of a (batch, length, heads, DIM) tensor, in the order of the contiguous target."""
    CHANNELS: tl.constexpr = (DIM + VECTOR - 1) // VECTOR * VECTOR
    ROWS: tl.constexpr = TILE_VALUES // CHUNKS[0]
    count, length, heads = shape
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = tiles.row_pointers(source, row // heads // length, row % heads, 0, row // heads % length)
    parts = split(tiles.load(rows, row < count, source.dim, CHUNKS, DIM)[0], target.dtype.element_ty, PARTS)
    for i in tl.static_range(PARTS):
        tiles.store(target + (row * PARTS + i) * CHANNELS, row < count, (parts[i],), CHUNKS, CHANNELS)


def plan_split(plan: Plan, tensor: Buffer, parts: int) -> View:
    """Return the tensor as the main kernels read it, which for aligned 16-bit rows takes no copy."""
    if tensor.dtype.itemsize == 2 and tensor.has_aligned_rows and tensor.strides[1] < LARGEST_STRIDE:
        return view(tensor)
    *rows, dim = tensor.shape
    channels = cdiv(int(dim), VECTOR.value) * VECTOR.value
    target = plan.empty((*rows, parts * channels), tensor.dtype if parts == 1 else torch.bfloat16)
    count, width = math.prod(rows), next_power_of_2(channels)
    grid, shape = (cdiv(count, TILE_VALUES.value // width),), (Int64(count), *rows[1:])
    plan.launch(split_rows, grid, view(tensor), target, shape, parts, dim, (width,))
    return view(target)
