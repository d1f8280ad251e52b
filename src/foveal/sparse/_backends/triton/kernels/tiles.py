"""Helpers for kernels that loop over the tiles of a row block."""

import triton
import triton.language as tl

from ..schedules import Tiles
from .matrices import Matrix, WorkTile, read

MIN_DOT_DIM = tl.constexpr(16)  # The tensor cores multiply nothing narrower.


@triton.jit
def load_block(tiles: Tiles, work: WorkTile, TILE: tl.constexpr) -> tl.tuple:
    """Return the block's rows, of shape (height, 1), and the range of its tiles."""
    rows = tl.load(tiles.rows + work.block * TILE.height + tl.arange(0, TILE.height))[:, None]
    return rows, tl.load(tiles.starts + work.block), tl.load(tiles.starts + work.block + 1)


@triton.jit
def load_columns(tiles: Tiles, tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Return a tile's columns. Loops prefetch them, so that the loads which depend on them need not wait."""
    return tl.load(tiles.columns + tile * TILE.width + tl.arange(0, TILE.width))


@triton.jit
def load_rows(matrix: Matrix, rows: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return read(matrix, rows, rows >= 0, DIM, MIN_DOT_DIM)


@triton.jit
def gather_rows(matrix: Matrix, columns: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return read(matrix, columns[:, None], tl.full((1, 1), True, tl.int1), DIM, MIN_DOT_DIM)
