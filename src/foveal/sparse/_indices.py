"""Check indices, sort them, and convert between their forms. Nothing here is of size M x N."""

import operator
from typing import Any

import torch
from torch import Tensor

MAX_SIDE = 2**31 - 1
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def index_dtype(largest: int) -> torch.dtype:
    # Leave room for a kernel to step past the last entry.
    return torch.int32 if largest < 2**31 - 2**16 else torch.int64


def offsets_of(counts: Tensor) -> Tensor:
    """Return the exclusive prefix sum of segment lengths: where each segment starts, then where the last one ends."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def segment_ids(offsets: Tensor, total: int) -> Tensor:
    """Return the segment of each of `total` items, as in CSR to COO. Uneven segments cost no more than even ones."""
    items = torch.arange(total, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets[1:], items, right=True, out_int32=offsets.dtype == torch.int32)


def enumerate_segments(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Given the lengths of consecutive segments, return each item's segment and its index within that segment."""
    offsets = offsets_of(counts)
    segments = segment_ids(offsets, int(offsets[-1]))
    return segments, torch.arange(len(segments), device=segments.device) - offsets[segments]


def checked_count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= operator.index(value) <= MAX_SIDE:
        raise ValueError(f"{name} must lie between {least} and {MAX_SIDE}, got {value}")
    return operator.index(value)


def checked_pair(name: str, value: Any, least: int = 0) -> tuple[int, int]:
    """Return two integers. A single one stands for both."""
    pair = value if isinstance(value, (tuple, list)) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{name} must be one integer or two, got {value!r}")
    return checked_count(name, pair[0], least), checked_count(name, pair[1], least)


def check_mask(name: str, mask: Any) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.layout != torch.strided:
        got = f"a {mask.layout} tensor of {mask.dtype}" if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} must be a dense boolean tensor, got {got}")
    if mask.ndim != 2:
        raise ValueError(f"{name} must have two axes, since the batch shares one pattern, got {tuple(mask.shape)}")


def checked_vectors(**vectors: Any) -> list[Tensor]:
    """Check that the arguments are vectors of integers on one device, and return them as int64."""
    for name, vector in vectors.items():
        if not isinstance(vector, Tensor) or vector.dtype not in INTEGERS:
            got = vector.dtype if isinstance(vector, Tensor) else type(vector).__name__
            raise TypeError(f"{name} must be a tensor of integers, got {got}")
        if vector.ndim != 1:
            raise ValueError(f"{name} must have one axis, got shape {tuple(vector.shape)}")
    if len({vector.device for vector in vectors.values()}) > 1:
        places = " and ".join(str(vector.device) for vector in vectors.values())
        raise ValueError(f"{' and '.join(vectors)} must be on one device, but are on {places}")
    return [vector.long().contiguous() for vector in vectors.values()]


def check_offsets(offsets: Tensor, height: int, entries: int) -> None:
    if len(offsets) != height + 1:
        raise ValueError(f"offsets must hold {height + 1} numbers for {height} rows, got {len(offsets)}")
    if offsets[0] != 0:
        raise ValueError(f"offsets[0] must be 0, got {int(offsets[0])}")
    if (row := _first(offsets[1:] < offsets[:-1])) is not None:
        raise ValueError(
            f"offsets must not fall, but offsets[{row}] = {int(offsets[row])} "
            f"and offsets[{row + 1}] = {int(offsets[row + 1])}"
        )
    if offsets[-1] != entries:
        raise ValueError(f"offsets[{height}] must be the number of columns given, {entries}, got {int(offsets[-1])}")


def check_range(name: str, indices: Tensor, bound: int) -> None:
    if (at := _first((indices < 0) | (indices >= bound))) is not None:
        raise ValueError(f"{name}[{at}] = {int(indices[at])} is out of range for a pattern of {bound} {name}")


def row_major(rows: Tensor, columns: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Sort the entries. Also return the permutation, or None if they were in order. Duplicates raise."""
    keys = rows.long() * width + columns
    if bool((keys[1:] > keys[:-1]).all()):
        return rows, columns, None
    keys, order = keys.sort(stable=True)
    if (at := _first(keys[1:] == keys[:-1])) is not None:
        first, second = order[at : at + 2].tolist()
        raise ValueError(
            f"entries {first} and {second} are duplicates: "
            f"both are at row {int(rows[first])}, column {int(columns[first])}"
        )
    return rows[order], columns[order], order


def _first(flags: Tensor) -> int | None:
    return int(flags.byte().argmax()) if flags.any() else None
