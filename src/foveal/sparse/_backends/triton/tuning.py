"""Which strategy suits a pattern, and the sizes of each kernel's work. The constants were measured on an H100."""

from dataclasses import dataclass

import torch

from ...._runtime import Device, cdiv, next_power_of_2
from ..._structure import Structure
from .schedules import Survey

WIDEST_TILED_ROWS = 512  # bytes of a key and its value together, padded
WAVES = 8
PANEL_SHARES = 0.56, 0.9  # of the L1 cache, for rows with many entries and with few


@dataclass(frozen=True)
class Walk:
    abreast: int  # runs
    stride: int  # entries of each in one turn of the loop
    warps: int


@dataclass(frozen=True)
class Step:
    abreast: int  # segments
    slots: int
    vector: int  # elements that a lane loads at once
    unrolled: int  # turns of the loop along a row
    warps: int
    policy: str  # of the cache, for what is read only once


@dataclass(frozen=True)
class Tile:
    height: int
    width: int
    precision: str
    warps: int
    stages: int


def row_walk(dim: int, dtype: torch.dtype) -> Walk:
    """Each lane holds 16 bytes of a row, where rows are that long."""
    row_bytes = next_power_of_2(dim) * dtype.itemsize
    lanes = min(max(row_bytes // 16, 1), 32)
    return Walk(128 // lanes, 4 if row_bytes <= 512 else 1, 4)


def softmax_walk(entries: int, rows: int) -> Walk:
    lanes = 8 if entries < 24 * rows else 32
    return Walk(512 // lanes, lanes, 4)


def sddmm_step(structure: Structure, dim: int, dtype: torch.dtype, aligned: bool, device: Device) -> tuple[Step, int]:
    """And the number of panels. A panel of `b` stays in the L1 cache while the rows of `a` stream past it."""
    vector = min(16 // dtype.itemsize, max(next_power_of_2(dim) // 8, 1)) if aligned else 1
    row_bytes, per_row = dim * dtype.itemsize, structure.nnz / structure.height
    panels, fewest = (cdiv(structure.width * row_bytes, int(share * device.shared_memory)) for share in PANEL_SHARES)
    if per_row < 16 * panels:  # reading `a` for each panel costs more than a few misses do
        panels = fewest
    if per_row < panels:
        panels = 1
    slots, unrolled = 8 if per_row > 12 * panels else 4, min(cdiv(dim, 8 * vector), 4)
    return Step(128, slots, vector, unrolled, 32, "evict_first" if row_bytes >= 512 else ""), panels


def _precision(dtype: torch.dtype, tf32: bool) -> str:
    return "tf32x3" if dtype == torch.float32 and not tf32 else "tf32"


def sddmm_tile(dim: int, dtype: torch.dtype, tf32: bool) -> Tile:
    return Tile(64, 64, _precision(dtype, tf32), 4, 3 if dim * dtype.itemsize <= 128 else 1)


def is_sliced(dim: int, dtype: torch.dtype, device: Device) -> bool:
    """Whether a block's rows are too long to stay on chip during an SDDMM."""
    return dim * dtype.itemsize > (512 if device.shared_memory > 128 << 10 else 256)


def shares_of_a_block(blocks: int, survey: Survey, device: Device) -> int:
    """Into how many programs to cut each block's tiles, to fill the device."""
    return max(min(WAVES * device.multiprocessors // blocks, survey.longest_block // 4), 1)


def attention_tile(dtype: torch.dtype, tf32: bool, device: Device, backward: bool) -> Tile:
    return Tile(64, 32 if backward else 64, _precision(dtype, tf32), 4, 2 if device.shared_memory > 128 << 10 else 1)


def attention_fits_tiles(dim: int, v_dim: int, dtype: torch.dtype) -> bool:
    return (next_power_of_2(dim) + next_power_of_2(v_dim)) * dtype.itemsize <= WIDEST_TILED_ROWS


def sddmm_prefers_tiles(entries: int, survey: Survey, tile: Tile) -> bool:
    return entries > (0.12 if tile.precision == "tf32x3" else 0.025) * survey.tiles * tile.height * tile.width


def attention_prefers_tiles(entries: int, survey: Survey, tile: Tile) -> bool:
    return entries > (0.1 if tile.precision == "tf32x3" else 0.025) * survey.tiles * tile.height * tile.width
