"""Chosen entries of a product: one dot product each, or picked out of tiles from the tensor cores."""

import triton
import triton.language as tl

from ....._runtime.pdl import pdl_wait_and_launch
from ..schedules import Picks, Tiles
from .matrices import Matrices, Matrix, locate, matrix_at, starts
from .tiles import block_at, columns_of, own, visit

LANES = tl.constexpr(8)  # that share a dot product: with 16 bytes each they read one line of the cache
SLICE = tl.constexpr(32)


@triton.jit
def _segments(table: tl.tensor, step: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    fields: tl.tuple = ()
    at = table + step.to(tl.int64) * ((3 + STEP.slots) * STEP.abreast) + tl.arange(0, STEP.abreast)[:, None]
    for i in tl.static_range(3 + STEP.slots):
        fields += (tl.load(at + i * STEP.abreast, eviction_policy=STEP.policy),)
    return fields


@triton.jit
def _span(
    rows: tl.tensor, real: tl.tensor, start: int, DIM: tl.constexpr, STEP: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    """A vector for each lane."""
    k = start + tl.arange(0, LANES * STEP.vector)[None, :]
    if tl.constexpr(DIM) % (LANES * STEP.vector):
        real &= k < DIM
    return tl.load(rows + k, real, 0.0, eviction_policy=POLICY).to(tl.float32)


@triton.jit
def _partial_dots(a: Matrix, b: Matrix, segments: tl.tuple, DIM: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """For each slot, every lane's share of the dot product. The row of `a` is read once for them all."""
    row, length = segments[0], segments[2]
    shares: tl.tuple = ()
    for _ in tl.static_range(STEP.slots):
        shares += (tl.zeros((STEP.abreast, LANES), tl.float32),)
    for start in tl.range(0, DIM, LANES * STEP.vector, loop_unroll_factor=STEP.unrolled):
        x = _span(starts(a, row), length > 0, start, DIM, STEP, STEP.policy)
        grown: tl.tuple = ()
        for slot in tl.static_range(STEP.slots):
            y = _span(starts(b, segments[3 + slot]), length > slot, start, DIM, STEP, "")
            grown += (shares[slot] + tl.sum(tl.reshape(x * y, STEP.abreast, LANES, STEP.vector), 2),)
        shares = grown
    return shares


@triton.jit
def _trade(shares: tl.tuple, DISTANCE: tl.constexpr) -> tl.tuple:
    """Halve the slots that a lane holds: of each pair it keeps one, and gives the other to a lane DISTANCE away."""
    upper = (tl.arange(0, 2) == 1)[None, None, :, None]
    halved: tl.tuple = ()
    for pair in tl.static_range(len(shares) // 2):
        even = tl.reshape(shares[2 * pair], shares[0].shape[0], LANES // 2 // DISTANCE, 2, DISTANCE)
        odd = tl.reshape(shares[2 * pair + 1], even.shape)
        traded = tl.where(upper, odd, even) + tl.flip(tl.where(upper, even, odd), 2)
        halved += (tl.reshape(traded, shares[0].shape),)
    return halved


@triton.jit
def _totals(shares: tl.tuple, STEP: tl.constexpr) -> tl.tensor:
    """Slot i's dot product in lane i. Eight slots take 7 shuffles, where eight separate sums would take 24."""
    for level in tl.static_range(3):
        if len(shares) > 1:
            shares = _trade(shares, 1 << level)
    groups = tl.reshape(shares[0], STEP.abreast, LANES // STEP.slots, STEP.slots)
    return tl.reshape(tl.broadcast_to(tl.sum(groups, 1, keep_dims=True), groups.shape), shares[0].shape)


@triton.jit
def gathered(
    out: Matrices, a: Matrices, b: Matrices, table: tl.tensor, steps: int, all_steps: int, share: int,
    DIM: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a long stretch of steps, so that the panel of `b` which they share stays in its L1 cache."""
    first = tl.program_id(0).to(tl.int64) * share
    batch, step = (first // steps).to(tl.int32), (first % steps).to(tl.int32)
    lane = tl.arange(0, LANES)[None, :]
    upcoming = _segments(table, step, STEP)
    if PDL:  # the table was finished long ago
        pdl_wait_and_launch()
    for _ in range(tl.minimum(all_steps - first, share).to(tl.int32)):
        segments, wraps = upcoming, step + 1 == steps
        step = tl.where(wraps, 0, step + 1)
        upcoming = _segments(table, step, STEP)
        shares = _partial_dots(matrix_at(a, batch, 0), matrix_at(b, batch, 0), segments, DIM, STEP)
        tl.store(matrix_at(out, batch, 0).base + segments[1] + lane, _totals(shares, STEP), lane < segments[2])
        batch += wraps.to(tl.int32)


@triton.jit
def flattened(tile: tl.tensor) -> tl.tensor:
    """In the order in which the tensor cores deal a tile out, so that it reaches shared memory with no conflicts."""
    split = tl.reshape(tile, tile.shape[0] // 8, 8, tile.shape[1] // 8, 4, 2)
    return tl.reshape(tl.permute(split, 0, 2, 4, 1, 3), tile.shape[0] * tile.shape[1])


@triton.jit
def _tf32(x: tl.tensor, ROUNDED: tl.constexpr) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    if ROUNDED:
        bits = tl.where(tl.abs(x) < 3e38, bits + 0x1000, bits)
    return (bits & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _products(y: tl.tensor, x: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """y @ x.T. For fp32 accuracy each factor is split into a TF32 part and a rest, and rest times rest is dropped.

    That leaves no bias so long as one side is rounded: x, which is split once, outside the loop.
    """
    if TILE.precision == "tf32x3":
        x_high, y_high = _tf32(x, True), _tf32(y, False)
        small = tl.dot(y_high, tl.trans(x - x_high), input_precision="tf32")
        small = tl.dot(y - y_high, tl.trans(x_high), small, "tf32")
        small = tl.where(small == small, small, 0.0)  # the rest of an infinity is NaN
        return tl.dot(y_high, tl.trans(x_high), small, "tf32")
    else:
        return tl.dot(y, tl.trans(x), input_precision=TILE.precision)


@triton.jit
def _products_by_slices(
    b: Matrix, columns: tl.tensor, a: Matrix, rows: tl.tensor, DIM: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    products = tl.zeros((TILE.width, TILE.height), tl.float32)
    for start in range(0, DIM, SLICE):
        k = start + tl.arange(0, SLICE)[None, :]
        x = tl.load(starts(a, rows) + k, (rows >= 0) & (k < DIM), 0.0)
        y = tl.load(starts(b, columns[:, None]) + k, k < DIM, 0.0)
        products += _products(y, x, TILE)
    return products


@triton.jit
def tiled(
    out: Matrices, a: Matrices, b: Matrices, tiles: Tiles, picks: Picks, blocks: int,
    DIM: tl.constexpr, SLICED: tl.constexpr, PICKS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps a block's rows of `a` on chip, unless they are too long, and takes a share of its tiles."""
    place = locate(blocks, 1)
    rows, first, end = block_at(tiles, place, TILE)
    share = tl.cdiv(end - first, tl.num_programs(1))
    first = tl.minimum(first + share * tl.program_id(1), end)
    results, left, right = matrix_at(out, place.batch, 0), matrix_at(a, place.batch, 0), matrix_at(b, place.batch, 0)
    columns, next_pick = columns_of(tiles, first, TILE), tl.load(picks.starts + first)
    if PDL:
        pdl_wait_and_launch()
    if not SLICED:
        x = own(left, rows, DIM)
    for tile in range(first, tl.minimum(first + share, end)):
        pick = next_pick + tl.arange(0, PICKS)
        next_pick = tl.load(picks.starts + tile + 1)
        sources, targets = tl.load(picks.sources + pick), tl.load(picks.targets + pick)
        if SLICED:
            products = _products_by_slices(right, columns, left, rows, DIM, TILE)
        else:
            products = _products(visit(right, columns, DIM), x, TILE)
        columns = columns_of(tiles, tile + 1, TILE)
        tl.store(results.base + targets, tl.gather(flattened(products), sources.to(tl.int32), 0), pick < next_pick)
