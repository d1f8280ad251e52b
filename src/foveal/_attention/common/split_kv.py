"""Split-KV: several thread blocks share the keys of one query tile, and a second kernel combines their results."""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._runtime import Plan, maximum, minimum, next_power_of_2
from ..._runtime.pdl import pdl_wait_and_launch, supports_pdl
from ..problem import Operands
from . import tiles
from .epilogue import row_index, scale_or_zero, store_output, store_row_outputs
from .mask import BlockRange
from .records import Config, Params, RowOutputs, Schedule, View
from .scores import LOG2E, get_scales
from .seqlen import SeqlenInfo, get_seqlen_info
from .softmax import SoftmaxState, finalize
from .tile_scheduler import get_work_tile, query_and_head


class Partials(NamedTuple):
    """The unnormalised state that each split leaves of each row."""

    acc_o: tl.tensor  # (B, H, Lq, splits, v_dim)
    row_max: tl.tensor  # (B, H, Lq, splits)
    row_sum: tl.tensor
    splits: int
    min_blocks: int  # for each split, so a short sequence leaves its last splits empty


@triton.jit
def split_range(blocks: BlockRange, split: tl.tensor, partials: Partials) -> tl.tuple:
    """Return the first step of the main loop that belongs to a split, and the step at which it stops."""
    blocks_per_split = tl.maximum(tl.cdiv(blocks.count, partials.splits), partials.min_blocks)
    first_step = split * blocks_per_split
    return first_step, tl.minimum(first_step + blocks_per_split, blocks.count)


@triton.jit
def store_partials(
    partials: Partials,
    acc_o: tl.tuple,
    softmax: SoftmaxState,
    split: tl.tensor,
    query: tl.tensor,
    head: tl.tensor,
    seqlen: SeqlenInfo,
    params: Params,
    cfg: tl.constexpr,
) -> None:
    """Store one split's (M, v_dim) accumulator and (M,) statistics. The softmax must run without `fused_exp`."""
    index = row_index(query, head, seqlen, params) * partials.splits + split
    tiles.store(partials.acc_o + index * cfg.v_dim, query < seqlen.q_length, acc_o, cfg.v_dim_chunks, cfg.v_dim)
    tl.store(partials.row_max + index, softmax.row_max, query < seqlen.q_length)
    tl.store(partials.row_sum + index, softmax.row_sum, query < seqlen.q_length)


@triton.jit
def combine_splits(
    partials: Partials,
    out: View,
    row_outputs: RowOutputs,
    params: Params,
    schedule: Schedule,
    cfg: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Combine the splits of one row, and store its output and LSE. SPLITS is a power of two that covers them."""
    work = get_work_tile(tl.program_id(0), schedule, params.seqlens, cfg)
    seqlen = get_seqlen_info(params.seqlens, work.sequence)
    query, head = query_and_head(work, schedule, tl.program_id(1) + tl.arange(0, 1), cfg)
    scales = get_scales(params, seqlen, work.head * cfg.pack_gqa // params.group)
    if PDL:
        pdl_wait_and_launch()
    if (work.block < 0) | (tl.max(query) >= seqlen.q_length):
        return
    split = tl.arange(0, SPLITS)
    index = row_index(query, head, seqlen, params) * partials.splits + split
    used = split < partials.splits
    parts = tiles.load(partials.acc_o + index * cfg.v_dim, used, 1, cfg.v_dim_chunks, cfg.v_dim)
    maxes, sums = tl.load(partials.row_max + index, used, float("-inf")), tl.load(partials.row_sum + index, used, 0.0)
    row_max = tl.max(maxes, 0, keep_dims=True)
    weights = tl.where(maxes == float("-inf"), 0.0, tl.exp2((maxes - row_max) * (scales.softmax_scale * LOG2E)))
    acc_o: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        acc_o += (tl.sum(scale_or_zero(parts[i], weights[:, None]), 0, keep_dims=True),)
    softmax = SoftmaxState(row_max, row_max, tl.sum(sums * weights, 0, keep_dims=True))
    row_scale, row_values = finalize(softmax, head, scales, params, cfg)
    store_row_outputs(row_outputs, row_values, query, head, seqlen, params)
    store_output(out, acc_o, row_scale, query, head, seqlen, cfg)


def allocate_partials(plan: Plan, operands: Operands, cfg: Config, *, splits: int, min_blocks: int) -> Partials:
    shape = (*operands.lse_shape, splits)
    state, acc_o = plan.empty((2, *shape), torch.float32), plan.empty((*shape, cfg.v_dim), torch.float32)
    return Partials(
        acc_o=acc_o, row_max=state[0].unaligned(), row_sum=state[1].unaligned(), splits=splits, min_blocks=min_blocks
    )


def plan_combine(
    plan: Plan, partials: Partials, out: View, row_outputs: RowOutputs, params: Params, schedule: Schedule, cfg: Config
) -> None:
    grid = (schedule.total, minimum(cfg.tile_outer, params.seqlens.queries * cfg.pack_gqa))
    max_splits = next_power_of_2(maximum(partials.splits, 32)) if partials.splits > 8 else 8
    pdl, cfg = supports_pdl(plan.device), replace(cfg, tile_inner=0, page_size=0)
    plan.launch(
        combine_splits, grid, partials, out, row_outputs, params, schedule, cfg, max_splits, pdl, launch_pdl=pdl
    )
