"""The operators in Triton. Each chooses a strategy and a plan on its first call, and leaves them with the pattern."""

import functools

from torch import Tensor

from ...._runtime import describe, device_of, tf32_allowed
from ..._calls import Choice, remembered
from ..._structure import Structure, transposed
from . import plans, schedules, tuning


@remembered(2)
def sddmm(a: Tensor, b: Tensor, structure: Structure, strategy: str) -> Choice:
    dim = a.shape[2]
    if strategy != "gather":
        tile = tuning.sddmm_tile(dim, a.dtype, tf32_allowed())
        survey = structure.kept(schedules.survey, tile.height, tile.width)
        if strategy == "tiles" or tuning.sddmm_prefers_tiles(structure.nnz, survey, tile):
            tiles, picks = structure.kept(schedules.tiles_and_picks, tile.height, tile.width)
            return plans.tiled_sddmm, (tiles, picks, structure.nnz, survey, tile)
    aligned = all(n * a.itemsize % 16 == 0 for t in (a, b) for n in (dim, *t.stride()[:2]))
    aligned = aligned and describe(a)[3] and describe(b)[3]
    step, panels = tuning.sddmm_step(structure, dim, a.dtype, aligned, device_of(structure.device))
    table = structure.kept(schedules.segments, step.slots, step.abreast, panels)
    return plans.gathered_sddmm, (table, structure.nnz, step)


@remembered(2)
def spmm(values: Tensor, dense: Tensor, structure: Structure) -> Choice:
    return plans.spmm, (*_runs(structure), structure.height)


@remembered(1)
def softmax(values: Tensor, structure: Structure) -> Choice:
    return plans.softmax, (structure.kept(schedules.runs), structure.height)


@remembered(2)
def softmax_backward(out: Tensor, grad: Tensor, structure: Structure) -> Choice:
    return plans.softmax_backward, (structure.kept(schedules.runs), structure.height)


@remembered(3)
def attention(q: Tensor, k: Tensor, v: Tensor, structure: Structure, scale: float, strategy: str) -> Choice:
    if tile := _attention_tile(q, v, structure, strategy, False):
        return plans.tiled_forward, (*structure.kept(schedules.tiles_and_masks, tile.height, tile.width), scale, tile)
    return plans.gathered_forward, (*_runs(structure), scale)


@remembered(6)
def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, dout: Tensor,
    structure: Structure, scale: float, strategy: str,
) -> Choice:  # fmt: skip
    transpose = structure.kept(transposed)[0]
    if tile := _attention_tile(q, v, structure, strategy, True):
        across, down = (
            side.kept(schedules.tiles_and_masks, tile.height, tile.width) for side in (structure, transpose)
        )
        return plans.tiled_backward, (across, down, scale, tile)
    return plans.gathered_backward, (*_runs(structure), *_runs(transpose), scale)


def _runs(structure: Structure) -> tuple[Tensor, schedules.Runs]:
    return structure.columns, structure.kept(schedules.runs)


def _attention_tile(q: Tensor, v: Tensor, structure: Structure, strategy: str, backward: bool) -> tuning.Tile | None:
    """None for the gather."""
    fits = tuning.attention_fits_tiles(q.shape[3], v.shape[3], q.dtype)
    if strategy == "tiles" and not fits:
        raise ValueError(
            f"strategy 'tiles' needs a key and its value to fit in {tuning.WIDEST_TILED_ROWS} bytes, with their dims "
            f"rounded up to powers of two, got dims {q.shape[3]} and {v.shape[3]} in {q.dtype}"
        )
    if strategy == "gather" or not fits:
        return None
    tile_for = functools.partial(tuning.attention_tile, q.dtype, tf32_allowed(), device_of(structure.device))
    if not strategy:  # both passes go by the forward tile, so that they compute the same scores
        tile = tile_for(False)
        survey = structure.kept(schedules.survey, tile.height, tile.width)
        if not tuning.attention_prefers_tiles(structure.nnz, survey, tile):
            return None
    return tile_for(backward)
