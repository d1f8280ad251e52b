"""Each pass chooses a strategy, and plans its launches over the schedules that the pattern caches."""

import functools
from typing import Any

from ...._runtime import Buffer, Plan, buffers_of, device_of, tf32_allowed
from ..._csr import CsrIndices, transposed
from . import plans, schedules, tuning


def sddmm(plan: Plan, a: Buffer, b: Buffer, csr: CsrIndices, strategy: str) -> Buffer:
    dim = int(a.shape[2])
    if strategy != "gather":
        tile = tuning.sddmm_tile(dim, a.dtype, tf32_allowed())
        tile_stats = csr.cached(schedules.tile_stats, tile.height, tile.width)
        if strategy == "tiles" or tuning.sddmm_prefers_tiles(csr.nnz, tile_stats, tile, dim, a.dtype):
            tiles, entries = buffers_of(plan, csr.cached(schedules.tiles_and_entries, tile.height, tile.width))
            return plans.tiled_sddmm(plan, a, b, tiles, entries, csr.nnz, tile_stats, tile)
    cfg, panels = tuning.sddmm_config(csr, dim, a.dtype, a.has_aligned_rows and b.has_aligned_rows, plan.device)
    table = plan.constant(csr.cached(schedules.sddmm_segments, cfg.slots, cfg.rows_per_block, panels, cfg.compact))
    return plans.gathered_sddmm(plan, a, b, table, csr.nnz, cfg)


def spmm(plan: Plan, values: Buffer, dense: Buffer, csr: CsrIndices) -> Buffer:
    return plans.spmm(plan, values, dense, *_row_segments(plan, csr), csr.height)


def softmax(plan: Plan, values: Buffer, csr: CsrIndices) -> Buffer:
    return plans.softmax(plan, values, buffers_of(plan, csr.cached(schedules.row_segments)), csr.height)


def softmax_backward(plan: Plan, out: Buffer, grad: Buffer, csr: CsrIndices) -> Buffer:
    return plans.softmax_backward(plan, out, grad, buffers_of(plan, csr.cached(schedules.row_segments)), csr.height)


def to_coo(plan: Plan, offsets: Buffer, columns: Buffer) -> tuple[Buffer, Buffer]:
    return plans.to_coo(plan, offsets, columns)


def attention(plan: Plan, q: Buffer, k: Buffer, v: Buffer, csr: CsrIndices, scale: float, strategy: str) -> Any:
    if tile := _attention_tile(q, v, csr, strategy, False):
        return plans.tiled_forward(plan, q, k, v, *_tiles_and_masks(plan, csr, tile), scale, tile)
    return plans.gathered_forward(plan, q, k, v, *_row_segments(plan, csr), scale)


def attention_backward(
    plan: Plan, q: Buffer, k: Buffer, v: Buffer, out: Buffer, stats: Buffer, dout: Buffer,
    csr: CsrIndices, scale: float, strategy: str,
) -> Any:  # fmt: skip
    saved, transpose = (q, k, v, out, stats, dout), csr.cached(transposed)[0]
    if tile := _attention_tile(q, v, csr, strategy, True):
        sides = _tiles_and_masks(plan, csr, tile), _tiles_and_masks(plan, transpose, tile)
        return tuple(plans.tiled_backward(plan, *saved, *sides, scale, tile))
    segments = (*_row_segments(plan, csr), *_row_segments(plan, transpose))
    return tuple(plans.gathered_backward(plan, *saved, *segments, scale))


def _row_segments(plan: Plan, csr: CsrIndices) -> tuple[Buffer, schedules.RowSegments]:
    return buffers_of(plan, (csr.columns, csr.cached(schedules.row_segments)))


def _tiles_and_masks(plan: Plan, csr: CsrIndices, tile: tuning.Tile) -> tuple[schedules.Tiles, Buffer]:
    return buffers_of(plan, csr.cached(schedules.tiles_and_masks, tile.height, tile.width))


def _attention_tile(q: Buffer, v: Buffer, csr: CsrIndices, strategy: str, backward: bool) -> tuning.Tile | None:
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
