"""The operators in Triton. Each chooses a strategy and a plan on its first call, and caches them on the pattern."""

import functools

from torch import Tensor

from ...._runtime import describe, device_of, tf32_allowed
from ..._calls import Choice, remembered
from ..._csr import CsrIndices, transposed
from . import plans, schedules, tuning


@remembered(2)
def sddmm(a: Tensor, b: Tensor, csr: CsrIndices, strategy: str) -> Choice:
    dim = a.shape[2]
    if strategy != "gather":
        tile = tuning.sddmm_tile(dim, a.dtype, tf32_allowed())
        tile_stats = csr.cached(schedules.tile_stats, tile.height, tile.width)
        if strategy == "tiles" or tuning.sddmm_prefers_tiles(csr.nnz, tile_stats, tile):
            tiles, entries = csr.cached(schedules.tiles_and_entries, tile.height, tile.width)
            return plans.tiled_sddmm, (tiles, entries, csr.nnz, tile_stats, tile)
    aligned = all(n * a.itemsize % 16 == 0 for t in (a, b) for n in (dim, *t.stride()[:2]))
    aligned = aligned and describe(a)[3] and describe(b)[3]
    cfg, panels = tuning.sddmm_config(csr, dim, a.dtype, aligned, device_of(csr.device))
    table = csr.cached(schedules.sddmm_segments, cfg.slots, cfg.rows_per_block, panels)
    return plans.gathered_sddmm, (table, csr.nnz, cfg)


@remembered(2)
def spmm(values: Tensor, dense: Tensor, csr: CsrIndices) -> Choice:
    return plans.spmm, (*_row_segments(csr), csr.height)


@remembered(1)
def softmax(values: Tensor, csr: CsrIndices) -> Choice:
    return plans.softmax, (csr.cached(schedules.row_segments), csr.height)


@remembered(2)
def softmax_backward(out: Tensor, grad: Tensor, csr: CsrIndices) -> Choice:
    return plans.softmax_backward, (csr.cached(schedules.row_segments), csr.height)


@remembered(3)
def attention(q: Tensor, k: Tensor, v: Tensor, csr: CsrIndices, scale: float, strategy: str) -> Choice:
    if tile := _attention_tile(q, v, csr, strategy, False):
        return plans.tiled_forward, (*csr.cached(schedules.tiles_and_masks, tile.height, tile.width), scale, tile)
    return plans.gathered_forward, (*_row_segments(csr), scale)


@remembered(6)
def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, dout: Tensor,
    csr: CsrIndices, scale: float, strategy: str,
) -> Choice:  # fmt: skip
    transpose = csr.cached(transposed)[0]
    if tile := _attention_tile(q, v, csr, strategy, True):
        by_row, by_column = (
            side.cached(schedules.tiles_and_masks, tile.height, tile.width) for side in (csr, transpose)
        )
        return plans.tiled_backward, (by_row, by_column, scale, tile)
    return plans.gathered_backward, (*_row_segments(csr), *_row_segments(transpose), scale)


def _row_segments(csr: CsrIndices) -> tuple[Tensor, schedules.RowSegments]:
    return csr.columns, csr.cached(schedules.row_segments)


def _attention_tile(q: Tensor, v: Tensor, csr: CsrIndices, strategy: str, backward: bool) -> tuning.Tile | None:
    """Return the tile of the tiled kernels, or None to use the gather kernels."""
    fits = tuning.attention_fits_tiles(q.shape[3], v.shape[3], q.dtype)
    if strategy == "tiles" and not fits:
        raise ValueError(
            f"strategy 'tiles' needs a key and its value to fit in {tuning.MAX_TILED_ROW_BYTES} bytes, with their dims "
            f"rounded up to powers of two, got dims {q.shape[3]} and {v.shape[3]} in {q.dtype}"
        )
    if strategy == "gather" or not fits:
        return None
    tile_for = functools.partial(tuning.attention_tile, q.dtype, tf32_allowed(), device_of(csr.device))
    if not strategy:  # both passes go by the forward tile, so that they compute the same scores
        tile = tile_for(False)
        tile_stats = csr.cached(schedules.tile_stats, tile.height, tile.width)
        if not tuning.attention_prefers_tiles(csr.nnz, tile_stats, tile):
            return None
    return tile_for(backward)
