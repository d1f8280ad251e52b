"""The kernel that runs before an fp8 forward pass. An fp8 `wgmma` takes V only with the keys on its last axis.

It also wants four adjacent keys of P in each thread, where Q K^T leaves two pairs that lie eight apart. Permuting every
16 keys of V here saves the main kernel from shuffling P. Each sequence is padded to whole tiles with zeros.
"""

from dataclasses import replace

import triton
import triton.language as tl

from ...._runtime import Buffer, Plan
from ...._runtime.pdl import pdl_wait_and_launch
from ...common import tiles
from ...common.params import view
from ...common.records import Config, Schedule, SeqlenParams, View
from ...common.seqlen import get_seqlen_info
from ...common.tile_scheduler import get_work_tile, make_schedule
from ...problem import Operands
from ..gluon.kv_loader import TRANSPOSED_V_PADDING, transposed_v_origin

KEYS = TRANSPOSED_V_PADDING  # in each tile


@triton.jit
def transpose_v(v: View, transposed: View, seqlens: SeqlenParams, schedule: Schedule, cfg: tl.constexpr) -> None:
    pdl_wait_and_launch()
    # The tiles go in reverse, so that those which the main kernel needs first are still in the L2 cache.
    work = get_work_tile(schedule.total - 1 - tl.program_id(0), schedule, seqlens, cfg)
    if work.block < 0:
        return
    seqlen = get_seqlen_info(seqlens, work.sequence)
    position = tl.arange(0, KEYS)
    key = work.block * KEYS + (position & ~14) + (position & 2) * 4 + (position & 12) // 2
    rows = tiles.row_pointers(v, seqlen.k_batch, work.head, seqlen.k_start, key)
    tile = tiles.load(rows, key < seqlen.k_length, 1, cfg.v_dim_chunks, cfg.v_dim)
    batch, column = transposed_v_origin(seqlen, seqlens)
    targets = tiles.row_pointers(transposed, batch, work.head, column + work.block * KEYS, position)[:, None]
    for i in tl.static_range(len(tile)):
        dims = i * cfg.v_dim_chunks[0] + tl.arange(0, cfg.v_dim_chunks[i])[None, :]
        tl.store(targets + dims * transposed.dim, tile[i], dims < cfg.v_dim)


def plan_transpose_v(plan: Plan, operands: Operands, seqlens: SeqlenParams, cfg: Config) -> Buffer:
    """Return V as (sequences or 1, heads, v_dim, keys)."""
    cfg = replace(cfg, tile_outer=KEYS.value, tile_inner=0, kv_outer=True)
    _, _, heads, dim = operands.v.shape
    schedule = make_schedule(operands, cfg, operands.q.shape[2] // heads)
    batches = operands.sequences if operands.cu_seqlens_k is None else 1
    transposed = plan.empty((batches, heads, dim, schedule.tiles * KEYS.value), operands.v.dtype)
    target = view(transposed.permuted(0, 3, 1, 2))
    plan.launch(transpose_v, (schedule.total,), view(operands.v), target, seqlens, schedule, cfg, launch_pdl=True)
    return transposed
