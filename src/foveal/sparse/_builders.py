"""The entries of common patterns, as sorted rows and columns, in memory proportional to their number."""

import torch
from torch import Tensor

from ._indices import enumerate_segments

Entries = tuple[Tensor, Tensor]
Spans = tuple[Tensor, Tensor]  # for each position, the first one that it sees and how many it sees


def random_cells(cells: int, count: int, generator: torch.Generator | None, device: torch.device) -> Tensor:
    """A uniform choice of `count` distinct numbers below `cells`, sorted."""
    if 4 * count > cells:
        return torch.randperm(cells, generator=generator, device=device)[:count].sort().values
    chosen = torch.empty(0, dtype=torch.int64, device=device)
    while len(chosen) < count:
        more = torch.randint(cells, (count - len(chosen),), generator=generator, device=device)
        chosen = torch.cat([chosen, more]).unique()
    return chosen


def sliding_spans(positions: Tensor, limit: int, left: int, right: int) -> Spans:
    return _clipped(positions - left, positions + right + 1, limit)


def window_spans(positions: Tensor, size: int, shift: int) -> Spans:
    first = positions - (positions - shift) % size
    return _clipped(first, first + size, len(positions))


def _clipped(first: Tensor, end: Tensor, limit: int) -> Spans:
    first = first.clamp(0, limit)
    return first, end.clamp(0, limit) - first


def along_a_line(spans: Spans) -> Entries:
    first, counts = spans
    rows, positions = enumerate_segments(counts)
    return rows, first[rows] + positions


def over_a_grid(down: Spans, across: Spans) -> Entries:
    """Each cell of a grid, numbered line by line, sees the rectangle that its two spans make."""
    (top, heights), (left, widths) = down, across
    rows, positions = enumerate_segments(torch.outer(heights, widths).flatten())
    y, x = rows // len(left), rows % len(left)
    return rows, (top[y] + positions // widths[x]) * len(left) + left[x] + positions % widths[x]


def blocks(layout: Tensor, height: int, width: int) -> Entries:
    block_rows, block_columns = layout.nonzero().unbind(1)
    counts = torch.bincount(block_rows, minlength=len(layout))
    rows, positions = enumerate_segments((counts * width).repeat_interleave(height))
    first_block = (counts.cumsum(0) - counts)[rows // height]
    return rows, block_columns[first_block + positions // width] * width + positions % width
