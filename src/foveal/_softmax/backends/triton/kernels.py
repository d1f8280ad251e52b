"""Softmax and its gradient. A program holds a tile of rows in registers, so each byte is moved once.

A row too long for that is cut into pieces. A first kernel then leaves a summary of each piece, and the main kernel
combines its row's summaries in place of reducing its own tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

SUMMARIES_AT_ONCE = tl.constexpr(256)


class Rows(NamedTuple):
    """The rows of a problem, numbered along its batch axes in the order in which they are visited."""

    count: Any
    sizes: Any  # of the batch axes, fastest first
    length: Any
    pieces: Any  # in each row, or None if rows are whole
    query_strides: Any  # turn a row's number into its query's, as strides turn it into an address; None unless causal
    first_reach: Any  # how many columns query 0 sees; may be negative


class Matrix(NamedTuple):
    start: Any
    row_strides: Any  # along Rows.sizes
    column_stride: Any


class Place(NamedTuple):
    """Where a program's tile lies. The fields broadcast to (tile rows, tile columns)."""

    row: Any
    column: Any
    exists: Any
    reach: Any  # how many columns the causal rule leaves to each row, or just the length


@triton.jit
def _offset(row: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = 0
    for axis in tl.static_range(len(sizes) - 1):
        offset += row % sizes[axis] * tl.cast(strides[axis], tl.int64)
        row //= sizes[axis]
    return offset + row * tl.cast(strides[len(sizes) - 1], tl.int64)


@triton.jit
def _locate(rows: Rows, TILE: tl.constexpr) -> Place:
    program = tl.program_id(0)
    # Left alone, the mask's bytes would be dealt out 16 to a thread, and the scores shuffled to match.
    column = tl.max_contiguous(tl.arange(0, TILE.columns), TILE.vector)[None, :]
    if rows.pieces is not None:
        column += (program % rows.pieces).to(rows.length.dtype) * TILE.columns
        program //= rows.pieces
    row = program.to(rows.count.dtype) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    reach = rows.length
    if rows.query_strides is not None:
        reach = rows.first_reach + _offset(row, rows.sizes, rows.query_strides).to(rows.first_reach.dtype)
    return Place(row, column, (row < rows.count) & (column < rows.length), reach)


@triton.jit
def _addresses(matrix: Matrix, rows: Rows, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return matrix.start + _offset(row, rows.sizes, matrix.row_strides) + column * matrix.column_stride


@triton.jit
def _read(matrix: Matrix, rows: Rows, place: Place, other: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Columns out of reach come back as `other`, unless that is None or they share a vector with one in reach."""
    if TILE.aligned:
        wanted = place.exists
        if rows.query_strides is not None:
            wanted &= place.column // TILE.vector * TILE.vector < place.reach
        return tl.load(_addresses(matrix, rows, place.row, place.column), wanted, other)
    else:
        # If each of so many narrow loads has a condition, ptxas waits for one before it starts the next. So they fetch
        # the nearest element in reach instead. The hint keeps neighbouring threads on neighbouring columns.
        row = tl.minimum(place.row, rows.count - 1)
        last = tl.maximum(tl.minimum(place.reach, rows.length) - 1, 0)
        column = tl.max_contiguous(tl.minimum(place.column, last), [1, 2])
        values = tl.load(_addresses(matrix, rows, row, column))
        return values if other is None else tl.where(place.column < place.reach, values, other)


@triton.jit
def _write(matrix: Matrix, rows: Rows, place: Place, values: tl.tensor) -> None:
    tl.store(_addresses(matrix, rows, place.row, place.column), values, place.exists)


@triton.jit
def _scores(
    x: Matrix, mask: Matrix, HIDING: tl.constexpr, shrink: float, rows: Rows, place: Place, TILE: tl.constexpr
) -> tl.tensor:
    """The tile's scores, with -inf for whatever is hidden."""
    scores = _read(x, rows, place, None, TILE).to(tl.float32) * shrink
    visible = place.column < place.reach
    if mask is not None:
        as_bytes = Matrix(mask.start.to(tl.pointer_type(tl.uint8)), mask.row_strides, mask.column_stride)
        shown = _read(as_bytes, rows, place, HIDING, TILE) != HIDING
        visible = shown if rows.query_strides is None else shown & visible
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def _weights(scores: tl.tensor, peak: tl.tensor, stretch: float) -> tl.tensor:
    return tl.exp2((scores - tl.where(peak == -float("inf"), 0.0, peak)) * stretch)


@triton.jit
def _row_max(values: tl.tensor) -> tl.tensor:
    return tl.max(values, 1, keep_dims=True)


@triton.jit
def _row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _read_summaries(summaries: tl.tensor, first: int, rows: Rows, other: float) -> tl.tensor:
    """Those of the pieces of this program's row, from the `first`."""
    piece = first + tl.arange(0, SUMMARIES_AT_ONCE)
    return tl.load(summaries + tl.program_id(0) // rows.pieces * rows.pieces + piece, piece < rows.pieces, other)


@triton.jit
def _combined(peaks: tl.tensor, totals: tl.tensor, stretch: float, rows: Rows) -> tl.tuple:
    """A row's peak and total weight, from those of its pieces."""
    peak, total = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, rows.pieces, SUMMARIES_AT_ONCE):
        their_peaks = _read_summaries(peaks, first, rows, -float("inf"))
        their_totals = _read_summaries(totals, first, rows, 0.0)
        higher = tl.maximum(peak, tl.max(their_peaks))
        total = total * _weights(peak, higher, stretch) + tl.sum(their_totals * _weights(their_peaks, higher, stretch))
        peak = higher
    return peak, total


@triton.jit
def softmax_of_pieces(
    x: Matrix, mask: Matrix, peaks: tl.tensor, totals: tl.tensor,
    rows: Rows, HIDING: tl.constexpr, shrink: float, stretch: float, TILE: tl.constexpr,
) -> None:  # fmt: skip
    scores = _scores(x, mask, HIDING, shrink, rows, _locate(rows, TILE), TILE)
    peak = tl.max(tl.max(scores, 1))
    tl.store(peaks + tl.program_id(0), peak)
    tl.store(totals + tl.program_id(0), tl.sum(tl.sum(_weights(scores, peak, stretch), 1)))


@triton.jit
def softmax(
    y: Matrix, x: Matrix, mask: Matrix, peaks: tl.tensor, totals: tl.tensor,
    rows: Rows, HIDING: tl.constexpr, shrink: float, stretch: float, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """y = 2 ** ((x * shrink - peak) * stretch), normalised."""
    place = _locate(rows, TILE)
    scores = _scores(x, mask, HIDING, shrink, rows, place, TILE)
    if rows.pieces is None:
        weights = _weights(scores, _row_max(scores), stretch)
        total = _row_sum(weights)
    else:
        peak, total = _combined(peaks, totals, stretch, rows)
        weights = _weights(scores, peak, stretch)
    _write(y, rows, place, weights * tl.where(total == 0.0, 0.0, 1.0 / total))


@triton.jit
def _gradient_and_output(grad: Matrix, y: Matrix, rows: Rows, place: Place, TILE: tl.constexpr) -> tl.tuple:
    """An output of 0 was hidden, or as good as hidden: not even a NaN in its gradient may have an effect."""
    incoming = _read(grad, rows, place, None, TILE).to(tl.float32)
    output = _read(y, rows, place, 0.0, TILE).to(tl.float32)
    return tl.where(output == 0.0, 0.0, incoming), output


@triton.jit
def softmax_backward_of_pieces(grad: Matrix, y: Matrix, means: tl.tensor, rows: Rows, TILE: tl.constexpr) -> None:
    incoming, output = _gradient_and_output(grad, y, rows, _locate(rows, TILE), TILE)
    tl.store(means + tl.program_id(0), tl.sum(tl.sum(incoming * output, 1)))


@triton.jit
def softmax_backward(
    dx: Matrix, grad: Matrix, y: Matrix, means: tl.tensor, rows: Rows, scale: float, TILE: tl.constexpr
) -> None:
    """dx = scale * y * (grad - mean), where the mean of grad is weighted by y."""
    place = _locate(rows, TILE)
    incoming, output = _gradient_and_output(grad, y, rows, place, TILE)
    if rows.pieces is None:
        mean = _row_sum(incoming * output)
    else:
        mean = tl.zeros((), tl.float32)
        for first in range(0, rows.pieces, SUMMARIES_AT_ONCE):
            mean += tl.sum(_read_summaries(means, first, rows, 0.0))
    _write(dx, rows, place, (incoming - mean) * output * scale)
