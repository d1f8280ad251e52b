"""How a warpgroup's result leaves the block.

Where shared memory has room for a box, the result is left there for the TMA unit, and the warpgroup goes on at once.
Otherwise its threads write it themselves, after some exchanges that give each of them 16 adjacent bytes.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ...._runtime import Buffer
from ...._runtime.gluon import tma_store, warpgroup_barrier
from ...kernels.describe import view
from ...kernels.records import View
from ...kernels.sequence import Sequence, extent_of
from ...kernels.tiles import row_pointers
from . import rings
from .maps import Source, by_sequence, corner
from .products import ROWS, per_row, pinned, rows_from

WIDEST_BOX = 128  # a wider piece leaves in halves


class Place(NamedTuple):
    """Where a warpgroup's rows belong."""

    sequence: Sequence
    head: gl.tensor
    first: gl.tensor


def outlet_of(tensor: Buffer, widths: tuple[int, ...], boxed: bool) -> Source | View:
    return by_sequence(tensor, ROWS.value, _box_widths(widths)) if boxed else view(tensor)


def box_bytes(widths: tuple[int, ...]) -> int:
    return ROWS.value * sum(_box_widths(widths)) * 2


def _box_widths(widths: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(min(width, WIDEST_BOX) for width in widths)


@gluon.jit
def boxes_for(outlet: gl.tuple, cfg: gl.constexpr) -> gl.tuple:
    return rings.buffers_for(outlet.maps, cfg.groups) if cfg.boxed else ()


@gluon.jit
def deliver(
    tile: gl.tuple,
    outlet: gl.tuple,
    boxes: gl.tuple,
    place: Place,
    DIM: gl.constexpr,
    GROUP: gl.constexpr,
    cfg: gl.constexpr,
    blank: gl.tensor = None,
) -> None:
    """Rows that are `blank` become zeros, whatever they hold."""
    dtype: gl.constexpr = boxes[0].dtype if cfg.boxed else outlet.base.dtype.element_ty
    tile = [piece.to(dtype) for piece in tile]
    if blank is not None:
        tile = [_blanked(piece, per_row(blank, piece)) for piece in tile]
    box = [pieces.index(GROUP) for pieces in boxes]
    if not cfg.boxed:
        _write(tile, outlet, place, DIM, cfg.by_keys)
    elif tile[0].shape[1] == box[0].shape[1]:
        _send(tile, box, outlet, place, 0, cfg.by_keys)
    else:
        left, right = gl.split(tile[0].reshape(ROWS, 2, box[0].shape[1]).permute(0, 2, 1))
        _send((left,), box, outlet, place, 0, cfg.by_keys)
        _send((right,), box, outlet, place, box[0].shape[1], cfg.by_keys)


@gluon.jit
def _blanked(piece: gl.tensor, blank: gl.tensor) -> gl.tensor:
    """Two entries at a time: the compiler would unpack them to select."""
    keep = gl.where(blank, 0, -1).broadcast_to(piece.shape)
    return gl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r,r", [piece, keep], piece.dtype, True, 2)


@gluon.jit
def _send(
    tile: gl.tuple, box: gl.tuple, outlet: Source, place: Place, COLUMN: gl.constexpr, KEYS: gl.constexpr
) -> None:
    tma.store_wait(0)  # until the unit has read what the box last held
    warpgroup_barrier()
    for i in gl.static_range(len(tile)):
        box[i].store(tile[i])
    fence_async_shared()
    warpgroup_barrier()
    for i in gl.static_range(len(tile)):
        at = corner(outlet, place.sequence, place.head, place.first, COLUMN + i * tile[0].shape[1], KEYS)
        tma_store(outlet.maps[i], at, box[i])


@gluon.constexpr_function
def _gathered_layout(width: int, swaps: int) -> gl.DistributedLinearLayout:
    """An accumulator's layout, after `swaps` exchanges within each quad have doubled a thread's run of columns."""
    quad = [[2, 4], [8, 4], [8, 16]][swaps]
    columns = [1 << bit for bit in range(width.bit_length() - 1) if 1 << bit not in quad]
    registers = [[0, column] for column in columns] + [[8, 0]]
    lanes = [[0, column] for column in quad] + [[1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def _write(tile: gl.tuple, tensor: View, place: Place, DIM: gl.constexpr, KEYS: gl.constexpr) -> None:
    batch, start, length = extent_of(place.sequence, KEYS)
    origin = pinned(row_pointers(tensor, batch, place.head, start + place.first, 0))
    for i in gl.static_range(len(tile)):
        piece = tile[i]
        for swaps in gl.static_range(1, 3):
            piece = gl.convert_layout(piece, _gathered_layout(piece.shape[1], swaps))
        lanes = rows_from(0, _gathered_layout(piece.shape[1], 2))[:, None]
        columns = i * tile[0].shape[1] + gl.arange(0, piece.shape[1], gl.SliceLayout(0, piece.type.layout))[None, :]
        pointers = origin + lanes * tensor.row + columns % 32 + columns // 32 * 32
        gl.store(pointers, piece, (lanes < length - place.first) & (columns < DIM))
