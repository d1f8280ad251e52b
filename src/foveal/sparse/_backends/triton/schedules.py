"""The orders in which kernels visit a pattern's entries. Each is worked out once, and kept with the pattern.

A field that is a tensor here is a pointer inside a kernel.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._runtime import cdiv
from ..._indices import enumerate_runs, index_dtype, offsets_of
from ..._structure import Structure

LONGEST_RUN = 256


def _cut(lengths: Tensor, longest: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cut stretches of these lengths into parts. For each part: its stretch, its start within that, and its length."""
    stretch, place = enumerate_runs((lengths + longest - 1) // longest)
    return stretch, place * longest, (lengths[stretch] - place * longest).clamp(max=longest)


def _padded(items: Tensor, multiple: int, value: int) -> Tensor:
    return torch.cat([items, items.new_full((-len(items) % multiple, *items.shape[1:]), value)])


class Runs(NamedTuple):
    """Every row, empty ones too, as a run of entries. A long row is split into pieces, which are runs themselves.

    The pieces come first. Whole rows follow from the longest down, so that runs side by side end together.
    """

    table: Any  # (runs, 3): the row, the first entry, the number of entries
    splits: Any  # (split rows, 3): the row, the first piece, the number of pieces
    total: int
    pieces: int


def runs(structure: Structure) -> Runs:
    offsets = structure.offsets.long()
    lengths = offsets.diff()
    long_rows = (lengths > LONGEST_RUN).nonzero()[:, 0]
    split, start, length = _cut(lengths[long_rows], LONGEST_RUN)
    pieces = torch.stack([long_rows[split], offsets[long_rows[split]] + start, length], 1)
    rows = lengths.argsort(descending=True, stable=True)[len(long_rows) :]
    table = torch.cat([pieces, torch.stack([rows, offsets[rows], lengths[rows]], 1)])
    counts = torch.bincount(split)
    splits = torch.stack([long_rows, offsets_of(counts)[:-1], counts], 1)
    dtype = index_dtype(max(structure.nnz, 3 * len(table)))
    return Runs(table.to(dtype), splits.to(dtype), len(table), len(pieces))


def segments(structure: Structure, slots: int, abreast: int, panels: int) -> Tensor:
    """The entries in segments of one row and at most `slots` columns, panel of columns by panel of columns.

    The table is `(steps, 3 + slots, abreast)`: a segment's row, first entry and length, then its columns.
    """
    rows, columns = structure.rows().long(), structure.columns
    stretches, order = ((columns // cdiv(structure.width, panels)).long() * structure.height + rows).sort(stable=True)
    lengths = stretches.unique_consecutive(return_counts=True)[1]
    stretch, start, length = _cut(lengths, slots)
    first = order[offsets_of(lengths)[stretch] + start]
    dtype = structure.offsets.dtype
    fields = [field.to(dtype) for field in (rows[first], first, length)]
    fields += [columns[(first + slot).clamp(max=structure.nnz - 1)].to(dtype) for slot in range(slots)]
    return _padded(torch.stack(fields, 1), abreast, 0).unflatten(0, (-1, abreast)).mT.contiguous()


class Tiles(NamedTuple):
    """Rows in blocks. The columns that a block uses, and no others, are packed into tiles."""

    rows: Any  # (blocks, height), padded with -1
    starts: Any  # (blocks + 1,): the first tile of each
    columns: Any  # (tiles + 1, width). A tile is padded with its first column. The last is only read ahead.


class Survey(NamedTuple):
    """What tiles would be like."""

    tiles: int
    longest_block: int  # in tiles
    fullest_tile: int  # in entries
    regrouped: bool


class _Placement(NamedTuple):
    """Tiles, and where each entry lies in them."""

    tiles: Tiles
    tile: Tensor
    row: Tensor
    column: Tensor


def survey(structure: Structure, height: int, width: int) -> Survey:
    def of(regrouped: bool) -> Survey:
        placed = _place(structure, height, width, regrouped)
        starts = placed.tiles.starts
        return Survey(int(starts[-1]), int(starts.diff().max()), int(placed.tile.bincount().max()), regrouped)

    natural, regrouped = of(False), of(True)
    return regrouped if regrouped.tiles < 0.9 * natural.tiles else natural


def _row_order(structure: Structure, regrouped: bool) -> Tensor:
    if not regrouped:
        return torch.arange(structure.height, device=structure.device)
    # Rows of one window or community have like columns, however far apart they are numbered.
    offsets = structure.offsets.long()
    middles = structure.columns[((offsets[:-1] + offsets[1:]) // 2).clamp(max=structure.nnz - 1)]
    return middles.masked_fill(offsets.diff() == 0, structure.width).argsort(stable=True)


def _place(structure: Structure, height: int, width: int, regrouped: bool) -> _Placement:
    order = _row_order(structure, regrouped)
    position = order.argsort()[structure.rows()]
    used, of_entry = (position // height * structure.width + structure.columns).unique(return_inverse=True)
    block, column = used // structure.width, (used % structure.width).int()
    counts = torch.bincount(block, minlength=cdiv(structure.height, height))
    starts = offsets_of((counts + width - 1) // width)
    slot = torch.arange(len(used), device=used.device) + (starts * width - offsets_of(counts))[block]
    columns = torch.cat([column[slot % width == 0], column[:1]]).repeat_interleave(width)
    columns[slot] = column
    rows = _padded(order.int(), height, -1).view(-1, height)
    slot = slot[of_entry]
    tiles = Tiles(rows, starts.to(index_dtype(len(columns) * height)), columns.view(-1, width))
    return _Placement(tiles, slot // width, position % height, slot % width)


def tiles_and_masks(structure: Structure, height: int, width: int) -> tuple[Tiles, Tensor]:
    """Masks are `(tiles, width / 32, height)` words, whose bits say which of a row's columns are entries."""
    tiles, tile, row, column = _place(structure, height, width, structure.kept(survey, height, width).regrouped)
    masks = torch.zeros(len(tiles.columns), width // 32, height, dtype=torch.int32, device=structure.device)
    masks.view(-1).index_add_(0, (tile * width + column) // 32 * height + row, (1 << column % 32).int())
    return tiles, masks


class Picks(NamedTuple):
    """The entries, tile by tile, and then a tile's worth of padding, so that reading them needs no mask."""

    starts: Any  # (tiles + 1,)
    sources: Any  # an entry's place in its tile, numbered as by `kernels.sddmm.flattened`
    targets: Any  # its place in the pattern


def tiles_and_picks(structure: Structure, height: int, width: int) -> tuple[Tiles, Picks]:
    tiles, tile, row, column = _place(structure, height, width, structure.kept(survey, height, width).regrouped)
    sources = (column // 8 * (height // 8) + row // 8) * 64 + row % 2 * 32 + column % 8 * 4 + row % 8 // 2
    targets = tile.argsort(stable=True)
    starts = offsets_of(tile.bincount(minlength=len(tiles.columns)))
    dtype = structure.offsets.dtype
    padding = (0, height * width)
    return tiles, Picks(starts.to(dtype), pad(sources[targets].short(), padding), pad(targets.to(dtype), padding))
