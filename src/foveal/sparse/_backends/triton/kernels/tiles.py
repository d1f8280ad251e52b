"""Walking along a block's tiles."""

import triton
import triton.language as tl

from ..schedules import Tiles
from .matrices import Matrix, Place, read

NARROWEST = tl.constexpr(16)  # that the tensor cores multiply


@triton.jit
def block_at(tiles: Tiles, place: Place, TILE: tl.constexpr) -> tl.tuple:
    """Its rows, and the range of its tiles."""
    rows = tl.load(tiles.rows + place.block * TILE.height + tl.arange(0, TILE.height))[:, None]
    return rows, tl.load(tiles.starts + place.block), tl.load(tiles.starts + place.block + 1)


@triton.jit
def columns_of(tiles: Tiles, tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Loops ask for these a tile ahead, so that the loads which depend on them need not wait."""
    return tl.load(tiles.columns + tile * TILE.width + tl.arange(0, TILE.width))


@triton.jit
def own(matrix: Matrix, rows: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return read(matrix, rows, rows >= 0, DIM, NARROWEST)


@triton.jit
def visit(matrix: Matrix, columns: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return read(matrix, columns[:, None], tl.full((1, 1), True, tl.int1), DIM, NARROWEST)
