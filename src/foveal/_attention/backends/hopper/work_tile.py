"""What the forward kernel makes of a work tile: which queries its rows are, and which key blocks it visits.

The producer and the consumers each derive this from the same WorkTile, so they agree on every pipeline count.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.mask import BlockRange, get_block_range, warpgroup_range
from ...common.records import BlockLists, Params
from ...common.scores import Scales, get_scales
from ...common.seqlen import SeqlenInfo, get_seqlen_info
from ...common.tile_scheduler import WorkTile
from . import mma
from .mma import ROWS


class ForwardTile(NamedTuple):
    work: WorkTile  # (sequence, head, m_block)
    seqlen: SeqlenInfo
    blocks: BlockRange
    scales: Scales
    q_count: gl.tensor  # the count of the Q pipeline, which has a stage for each warpgroup


@gluon.jit
def _at_least_one(blocks: BlockRange) -> BlockRange:
    """The main loop's first step is unconditional, so a tile that sees no key visits one fully masked block."""
    count = gl.maximum(blocks.count, 1)
    return BlockRange(
        count, blocks.sink_blocks, blocks.first, blocks.unmasked_start, blocks.unmasked_stop, blocks.block_list
    )


@gluon.jit
def get_forward_tile(
    work: WorkTile, q_count: gl.tensor, params: Params, block_lists: BlockLists, cfg: gl.constexpr
) -> ForwardTile:
    seqlen = get_seqlen_info(params.seqlens, work.sequence)
    blocks = _at_least_one(get_block_range(work, work.head, seqlen, params, block_lists, cfg))
    return ForwardTile(work, seqlen, blocks, get_scales(params, seqlen, kv_head_of(work, params)), q_count)


@gluon.jit
def warpgroup_tile(tile: ForwardTile, params: Params, WG: gl.constexpr, cfg: gl.constexpr) -> ForwardTile:
    """With `skips_masked`, drop the last blocks if all of this warpgroup's queries mask them."""
    if cfg.skips_masked:
        blocks = warpgroup_range(tile.blocks, first_query(tile.work, WG, cfg), ROWS, tile.seqlen, params.local, cfg)
        tile = ForwardTile(tile.work, tile.seqlen, _at_least_one(blocks), tile.scales, tile.q_count)
    return tile


@gluon.jit
def kv_head_of(work: WorkTile, params: Params) -> gl.tensor:
    return work.head // params.group


@gluon.jit
def first_query(work: WorkTile, WG: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    """Return the position in the sequence of a warpgroup's first row."""
    return work.block * cfg.tile_outer + WG * ROWS


@gluon.jit
def query_positions(work: WorkTile, dtype: gl.constexpr, WG: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    """Return the (64,) positions of a warpgroup's rows, laid out as the rows of Q K^T for operands of `dtype`."""
    return mma.row_indices(first_query(work, WG, cfg), mma.acc_layout(cfg.tile_inner, dtype))
