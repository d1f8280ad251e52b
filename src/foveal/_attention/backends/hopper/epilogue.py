"""The epilogues of the Hopper kernels."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ...._runtime import Buffer
from ...._runtime.gluon import tma_store, warpgroup_barrier
from ...common import tiles
from ...common.epilogue import store_row_outputs
from ...common.params import view
from ...common.records import Params, RowOutputs, View
from ...common.seqlen import SeqlenInfo, get_extent
from ...common.softmax import SoftmaxState, finalize
from ...serving.split_kv import Partials, partial_rows, partial_scale, store_partial_stats
from ..gluon.pipeline import allocate_tiles
from ..gluon.sync import no_hoist
from ..gluon.tma import TmaTensor, sequence_coords, sequence_tma_tensor
from . import mma
from .mma import ROWS
from .tuning import HopperConfig
from .work_tile import ForwardTile, first_row, queries_and_heads

# How a warpgroup's tile of results reaches global memory.
#
# If shared memory has room for `smem_out`, a tile is written there and stored by TMA, and the warpgroup goes on at
# once. Otherwise its threads store it, after shuffles that give each of them 16 adjacent bytes.

MAX_STORE_WIDTH = 128  # A wider chunk is stored in halves.


class OutputRows(NamedTuple):
    """The sequence, head and first row of a warpgroup's 64 rows."""

    seqlen: SeqlenInfo
    head: gl.tensor
    first: gl.tensor


def output_tensor(tensor: Buffer, chunks: tuple[int, ...], cfg: HopperConfig) -> TmaTensor | View:
    """Describe a contiguous result as `store_tile` needs it."""
    if not cfg.use_tma_store:
        return view(tensor)
    return sequence_tma_tensor(tensor, ROWS.value, _store_chunks(chunks), cfg.pack_gqa)


def smem_out_bytes(chunks: tuple[int, ...]) -> int:
    """Return the shared memory that one warpgroup needs for a TMA store of 16-bit values."""
    return ROWS.value * sum(_store_chunks(chunks)) * 2


def _store_chunks(chunks: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(min(width, MAX_STORE_WIDTH) for width in chunks)


@gluon.jit
def allocate_smem_out(out: gl.tuple, cfg: gl.constexpr) -> gl.tuple:
    """Allocate a (warpgroups, 64, chunk) buffer for each chunk, or nothing without `use_tma_store`."""
    return allocate_tiles(out.maps, cfg.warpgroups) if cfg.use_tma_store else ()


@gluon.jit
def store_tile(
    tile: gl.tuple,
    out: gl.tuple,
    smem_out: gl.tuple,
    rows: OutputRows,
    DIM: gl.constexpr,
    WG: gl.constexpr,
    cfg: gl.constexpr,
    zero_rows: gl.tensor = None,
) -> None:
    """Convert and store a (64, DIM) accumulator, up to the sequence's end. The (64,) `zero_rows` become zeros."""
    dtype: gl.constexpr = smem_out[0].dtype if cfg.use_tma_store else out.base.dtype.element_ty
    tile = [chunk.to(dtype) for chunk in tile]
    if zero_rows is not None:
        tile = [zeroed(chunk, mma.per_row(zero_rows, chunk)) for chunk in tile]
    smem = [buffers.index(WG) for buffers in smem_out]
    if not cfg.use_tma_store:
        _store_from_registers(tile, out, rows, DIM, cfg)
    elif tile[0].shape[1] == smem[0].shape[1]:
        _store_by_tma(tile, smem, out, rows, 0, cfg.kv_outer)
    else:
        left, right = gl.split(tile[0].reshape(ROWS, 2, smem[0].shape[1]).permute(0, 2, 1))
        _store_by_tma((left,), smem, out, rows, 0, cfg.kv_outer)
        _store_by_tma((right,), smem, out, rows, smem[0].shape[1], cfg.kv_outer)


@gluon.jit
def zeroed(chunk: gl.tensor, zero_rows: gl.tensor) -> gl.tensor:
    """Zero rows with an AND on pairs of 16-bit values. A select would make the compiler unpack them."""
    keep = gl.where(zero_rows, 0, -1).broadcast_to(chunk.shape)
    return gl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r,r", [chunk, keep], chunk.dtype, True, 2)


@gluon.jit
def _store_by_tma(
    tile: gl.tuple, smem: gl.tuple, out: TmaTensor, rows: OutputRows, COLUMN: gl.constexpr, KEYS: gl.constexpr
) -> None:
    tma.store_wait(0)  # The previous store must have finished reading the buffer.
    warpgroup_barrier()
    for i in gl.static_range(len(tile)):
        smem[i].store(tile[i])
    fence_async_shared()
    warpgroup_barrier()
    for i in gl.static_range(len(tile)):
        coords = sequence_coords(out, rows.seqlen, rows.head, rows.first, COLUMN + i * tile[0].shape[1], KEYS)
        tma_store(out.maps[i], coords, smem[i])


@gluon.constexpr_function
def _gathered_layout(width: int, swaps: int) -> gl.DistributedLinearLayout:
    """Return an accumulator's layout after `swaps` shuffles in each quad. Each doubles a thread's run of columns."""
    quad = [[2, 4], [8, 4], [8, 16]][swaps]
    columns = [1 << bit for bit in range(width.bit_length() - 1) if 1 << bit not in quad]
    registers = [[0, column] for column in columns] + [[8, 0]]
    lanes = [[0, column] for column in quad] + [[1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def vectorised(chunk: gl.tensor) -> gl.tensor:
    """Shuffle a (64, width) accumulator of 16-bit values so that each thread has runs of 16 bytes."""
    for swaps in gl.static_range(1, 3):
        chunk = gl.convert_layout(chunk, _gathered_layout(chunk.shape[1], swaps))
    return chunk


@gluon.jit
def store_chunk(rows: gl.tensor, real: gl.tensor, chunk: gl.tensor, FIRST: gl.constexpr, DIM: gl.constexpr) -> None:
    """Store a (64, width) chunk as the columns from FIRST of the `real` ones among (64,) rows, up to column DIM."""
    columns = FIRST + gl.arange(0, chunk.shape[1], gl.SliceLayout(0, chunk.type.layout))[None, :]
    gl.store(rows[:, None] + columns % 32 + columns // 32 * 32, chunk, real[:, None] & (columns < DIM))


@gluon.jit
def _store_from_registers(tile: gl.tuple, tensor: View, rows: OutputRows, DIM: gl.constexpr, cfg: gl.constexpr) -> None:
    PACK: gl.constexpr = cfg.pack_gqa
    batch, start, length = get_extent(rows.seqlen, cfg.kv_outer)
    origin = no_hoist(tiles.row_pointers(tensor, batch, rows.head * PACK, start + rows.first // PACK, 0))
    for i in gl.static_range(len(tile)):
        chunk = vectorised(tile[i])
        tile_rows = mma.row_indices(0, mma.layout_of(chunk.type))
        pointers = origin + tile_rows // PACK * tensor.row + tile_rows % PACK * tensor.head
        store_chunk(pointers, tile_rows < length * PACK - rows.first, chunk, i * tile[0].shape[1], DIM)


# The forward kernels' epilogue stores the output and the LSE, or one split's partial result.


class ForwardEpilogue(NamedTuple):
    """Where a forward kernel's results go."""

    out: TmaTensor | View
    smem_out: gl.tuple
    row_outputs: RowOutputs
    partials: Partials  # None outside serving


class FinishedRows(NamedTuple):
    """Each field is (64,)."""

    scale: gl.tensor  # multiplies O, and is zero in the rows that saw no key
    outputs: RowOutputs
    partial: gl.tuple  # row_max and row_sum, for a split


@gluon.jit
def finish_rows(
    softmax: SoftmaxState, tile: ForwardTile, params: Params, WG: gl.constexpr, cfg: gl.constexpr
) -> FinishedRows:
    heads = queries_and_heads(tile.work, mma.layout_of(softmax.row_max.type), WG, cfg)[1]
    scale, outputs = finalize(softmax, heads, tile.scales, params, cfg)
    if cfg.serving:
        factor = partial_scale(softmax, tile.scales, cfg)
        partial = (
            gl.where(tile.empty, float("-inf"), softmax.row_max),
            gl.where(tile.empty, 0.0, softmax.row_sum * factor),
        )
        return FinishedRows(gl.where(tile.work.split.count > 1, factor, scale), outputs, partial)
    else:
        return FinishedRows(scale, outputs, ())


@gluon.jit
def store_packed(
    epilogue: ForwardEpilogue,
    out: gl.tuple,
    row_scale: gl.tensor,
    tile: ForwardTile,
    FIRST: gl.constexpr,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    """Store the output's columns from FIRST on, where a tile's rows come from several heads and it may be a split."""
    seqlen, split = tile.seqlen, tile.work.split
    if split.count > 1:
        for i in gl.static_range(len(out)):
            real = queries_and_heads(tile.work, mma.layout_of(out[i].type), WG, cfg)[0] < seqlen.q_length
            slots = partial_rows(
                epilogue.partials, split.slot, mma.row_indices(WG * ROWS, mma.layout_of(out[i].type)), cfg
            )
            store_chunk(slots, real, out[i], FIRST + i * out[0].shape[1], cfg.v_dim)
    else:
        for i in gl.static_range(len(out)):
            chunk = out[i].to(epilogue.out.base.dtype.element_ty)  # type: ignore[union-attr]
            chunk = vectorised(zeroed(chunk, mma.per_row(row_scale == 0, chunk)))
            queries, heads = queries_and_heads(tile.work, mma.layout_of(chunk.type), WG, cfg)
            rows = tiles.row_pointers(epilogue.out, seqlen.q_batch, heads, seqlen.q_start, queries)
            store_chunk(rows, queries < seqlen.q_length, chunk, FIRST + i * out[0].shape[1], cfg.v_dim)


@gluon.jit
def store_packed_stats(
    epilogue: ForwardEpilogue,
    rows: FinishedRows,
    tile: ForwardTile,
    params: Params,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    layout: gl.constexpr = rows.scale.type.layout.parent
    queries, heads = queries_and_heads(tile.work, layout, WG, cfg)
    if tile.work.split.count > 1:
        tile_rows, real = mma.row_indices(WG * ROWS, layout), queries < tile.seqlen.q_length
        store_partial_stats(epilogue.partials, tile.work.split.slot, tile_rows, real, rows.partial[0], rows.partial[1])
    else:
        store_row_outputs(epilogue.row_outputs, rows.outputs, queries, heads, tile.seqlen, params)


@gluon.jit
def store_forward(
    epilogue: ForwardEpilogue,
    out: gl.tuple,
    rows: FinishedRows,
    tile: ForwardTile,
    params: Params,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    """Store a warpgroup's (64, v_dim) output, which has been scaled, and its rows' statistics."""
    if cfg.serving:
        store_packed(epilogue, out, rows.scale, tile, 0, WG, cfg)
        store_packed_stats(epilogue, rows, tile, params, WG, cfg)
    else:
        target = OutputRows(tile.seqlen, tile.work.head, first_row(tile.work, WG, cfg))
        store_tile(out, epilogue.out, epilogue.smem_out, target, cfg.v_dim, WG, cfg, rows.scale == 0)
        # The LSE goes last, or the fence before the TMA store would wait for it.
        queries, head = queries_and_heads(tile.work, mma.layout_of(rows.scale.type), WG, cfg)
        store_row_outputs(epilogue.row_outputs, rows.outputs, queries, head, tile.seqlen, params)
