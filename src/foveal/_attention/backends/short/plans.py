"""The launches of the `short` backend."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...._runtime import Device, Plan, Stride, cdiv, maximum, minimum, next_power_of_2
from ...auxiliary.bias_grad import MOST_FP32_TERMS, WARPS_PER_SM, allocate_dbias, split_count
from ...auxiliary.bwd_preprocess import saved_vectors
from ...auxiliary.fill_padding import plan_fill_padding
from ...common.params import (
    allocate_dk_dv,
    allocate_result,
    make_config,
    make_params,
    view,
    with_chunks_up_to,
    with_two_levels,
)
from ...common.records import Config
from ...common.tiles import SPLIT, SPLIT_AS_LOADED
from ...heuristics import largest_short_tile, most_tokens
from ...problem import BackwardInputs, Gradients, Operands, Options, Result, has_very_long_sums
from .kernels import BackwardViews, short_backward, short_forward
from .support import fits_one_tile

SMALLEST_TILE = 16  # An MMA takes no fewer rows or channels.
LONGEST_RUN = 4  # sequences. Longer runs would hide little more latency, and leave a longer last wave.
WIDEST_SPLIT_CHUNK = 64  # channels, whose three parts fit in the registers
STAGES = 3  # With fewer, Triton does not load a step ahead.


@dataclass(frozen=True, kw_only=True)
class ShortConfig(Config):
    """What the kernels for short sequences are compiled for. Their tiles are square."""

    warps: int
    stages: int
    one_tile: bool  # the shapes prove that every sequence fits
    ragged: bool  # sequences may differ in their lengths
    shares_bias: bool  # one tile of the bias serves all of a thread block's work


def forward(plan: Plan, operands: Operands, options: Options, keep_stats: bool, tf32: bool) -> Result:
    params, cfg = make_params(operands, options), _config(operands, options, plan.device, tf32)
    if _may_sum_very_many(operands, options, kv_outer=False):
        cfg = with_two_levels(cfg, operands)
    result, row_outputs = allocate_result(plan, operands, options, keep_stats)
    plan_fill_padding(plan, params, result.out, row_outputs=row_outputs)
    blocks = _runs(operands, params.heads, plan.device, cfg) * params.heads
    _launch(plan, short_forward, blocks, *map(view, (*operands[:3], result.out)), row_outputs, params, cfg=cfg)
    return result


def backward(
    plan: Plan, operands: Operands, options: Options, inputs: BackwardInputs, bias_grad: bool, tf32: bool
) -> Gradients:
    params = make_params(operands, options, backward=True)
    sums_group = bool(params.group > 1) and not bias_grad  # A thread block has the registers for one head's dS.
    cfg, heads_per_block = _config(operands, options, plan.device, tf32, True), params.group if sums_group else 1
    if sums_group:
        cfg = replace(cfg, shares_bias=False)
    if _may_sum_very_many(operands, options, kv_outer=False) or _may_sum_very_many(operands, options, kv_outer=True):
        cfg = replace(cfg, two_level=True)
    dq, (dk, dv) = plan.empty(operands.q.shape, operands.q.dtype), allocate_dk_dv(plan, operands, heads_per_block)
    plan_fill_padding(plan, params, dq)
    plan_fill_padding(plan, params, dk, dv, keys=True)
    heads, dbias = params.heads // heads_per_block, None
    if bias_grad:
        runs = _runs_of_bias(operands, plan.device, cfg)
        dbias = allocate_dbias(plan, operands.bias, (runs, heads, operands.q.shape[1], operands.key_positions))
    else:
        runs = _runs(operands, heads, plan.device, cfg)
    dsink = None if operands.sink_logits is None else plan.empty((operands.sequences, params.heads), torch.float32)
    q, k, v, out, dout = map(view, (*operands[:3], inputs.out, inputs.dout))
    views = BackwardViews(q, k, v, out, dout, dq, dk, dv, sums_group)
    _launch(plan, short_backward, runs * heads, views, *saved_vectors(inputs, Stride), dbias, dsink, params, cfg=cfg)
    return Gradients(dq, dk, dv, dbias, dsink)


def _config(operands: Operands, options: Options, device: Device, tf32: bool, backward: bool = False) -> ShortConfig:
    tile = next_power_of_2(
        maximum(minimum(most_tokens(operands, options), largest_short_tile(operands)), SMALLEST_TILE)
    )
    base = replace(make_config(operands, options, device, SMALLEST_TILE, tf32), tile_outer=tile, tile_inner=tile)
    if base.precision == SPLIT.value:
        base = replace(with_chunks_up_to(WIDEST_SPLIT_CHUNK, base), precision=SPLIT_AS_LOADED.value)
    # A stage holds Q, K and V, and in the backward pass O and dO too. Two thread blocks should share an SM.
    channels = 2 * base.padded_dim + (3 if backward else 1) * sum(base.v_dim_chunks)
    stage_bytes = tile * channels * operands.q.dtype.itemsize
    one_tile, bias = fits_one_tile(operands), operands.bias
    is_shared = bias is not None and bias.strides[0] == 0 and operands.k_start is None
    return ShortConfig(
        **vars(base),
        warps=_warps(base, operands.q.dtype.itemsize, backward),
        stages=STAGES if one_tile and 2 * STAGES * stage_bytes <= device.shared_memory else 1,
        one_tile=one_tile,
        ragged=operands.ragged,
        shares_bias=one_tile and is_shared,
    )


def _warps(cfg: Config, itemsize: int, backward: bool) -> int:
    """A warp holds 16 rows, but of wide heads only some channels. In fp32, more than four mostly repeat each other."""
    row_bytes, row_groups = cfg.max_padded_dim * itemsize, cfg.tile_outer // SMALLEST_TILE
    if row_bytes <= 128:
        return row_groups
    if itemsize == 2:
        return max(2 * row_groups, 4)
    return 8 if backward and row_groups > 1 and row_bytes > 512 else 4


def _runs(operands: Operands, heads: int, device: Device, cfg: ShortConfig) -> int:
    """Return into how many runs the sequences are cut. A run has several only if the GPU stays full."""
    if not cfg.one_tile:
        return operands.sequences
    waves = operands.sequences * heads * cfg.warps // (WARPS_PER_SM * device.multiprocessors)
    return cdiv(operands.sequences, maximum(minimum(waves, LONGEST_RUN), 1))


def _runs_of_bias(operands: Operands, device: Device, cfg: ShortConfig) -> int:
    """As `_runs`, where each run writes a partial sum of the bias's gradient. So a shared bias gets few, long ones."""
    if operands.bias.shape[0] > 1:
        return operands.sequences
    splits = split_count(operands.sequences, cfg.warps * operands.q.shape[2], device)
    return maximum(splits, cdiv(operands.sequences, MOST_FP32_TERMS))


def _may_sum_very_many(operands: Operands, options: Options, kv_outer: bool) -> bool:
    """As `has_very_long_sums`, whatever the hint says."""
    group = operands.q.shape[2] // operands.k.shape[2]
    return has_very_long_sums(operands, options._replace(max_queries=0), kv_outer, group)


def _launch(plan: Plan, kernel: Any, blocks: int, *args: Any, cfg: ShortConfig) -> None:
    plan.launch(kernel, (blocks,), *args, cfg, num_warps=cfg.warps, num_stages=1, unpipelined=True)
