"""The launches of the `ampere` backend."""

from dataclasses import replace
from typing import Any

import torch

from ...._runtime import Device, Plan, next_power_of_2
from ...auxiliary.bias_grad import plan_bias_grad, with_dbias
from ...auxiliary.block_lists import plan_block_lists
from ...auxiliary.block_table import plan_block_table
from ...auxiliary.bwd_preprocess import plan_bwd_preprocess
from ...auxiliary.dq_postprocess import allocate_dq_accum, make_postprocess, may_accumulate_dq, plan_dq_postprocess
from ...auxiliary.draft_tree import plan_depths
from ...auxiliary.fill_padding import plan_fill_padding
from ...common.params import (
    allocate_dk_dv,
    allocate_dq,
    allocate_result,
    make_config,
    make_params,
    view,
    with_two_levels,
)
from ...common.records import Params, common_config
from ...common.tile_scheduler import dkv_heads_per_block, inner_splits, swizzled_schedule, with_splits
from ...heuristics import with_bias_as_mask
from ...problem import BackwardInputs, Gradients, Operands, Options, Result, has_very_long_rows, has_very_long_sums
from . import tuning
from .backward import ampere_backward
from .forward import ampere_forward
from .split import plan_split
from .tuning import AmpereConfig

CHUNK = 64  # columns, which fill a row of shared memory's banks


def forward(plan: Plan, operands: Operands, options: Options, keep_stats: bool, tf32: bool) -> Result:
    operands = with_bias_as_mask(operands, options)
    params = plan_block_table(plan, operands, options, make_params(operands, options))
    params = plan_depths(plan, operands, options, params)
    cfg = _base_config(operands, options, plan.device, tf32, min_chunk=16)
    if has_very_long_rows(operands, options):
        cfg = with_two_levels(cfg, operands)
    # ALiBi's scores rise towards the diagonal, so every tile would be redone.
    speculative = cfg.fused_exp and not cfg.block_scaled and operands.alibi_slopes is None and not options.max_scores
    cfg = tuning.with_forward_tiling(replace(cfg, speculative=speculative), operands, options, plan.device)
    result, row_outputs = allocate_result(plan, operands, options, keep_stats)
    plan_fill_padding(plan, params, result.out, row_outputs=row_outputs)
    inputs = [plan_split(plan, tensor, cfg.parts) for tensor in operands[:3]]
    _launch(plan, ampere_forward, (*inputs, view(result.out), row_outputs), operands, options, params, cfg)
    return result


def backward(
    plan: Plan, operands: Operands, options: Options, inputs: BackwardInputs, bias_grad: bool, tf32: bool
) -> Gradients:
    operands = operands if bias_grad else with_bias_as_mask(operands, options)
    params = plan_block_table(plan, operands, options, make_params(operands, options, backward=True))
    base = _base_config(operands, options, plan.device, tf32, min_chunk=32)
    common, accumulates_dq = common_config(base), may_accumulate_dq(operands, options)

    def pass_of(kv_outer: bool, heads: int = 1) -> AmpereConfig:
        two_level = base.two_level or has_very_long_sums(operands, options, kv_outer, heads)
        cfg = replace(base, kv_outer=kv_outer, two_level=two_level, accumulates_dq=kv_outer and accumulates_dq)
        return tuning.with_backward_tiling(cfg, operands, options, plan.device)

    heads_per_block = dkv_heads_per_block(operands, options, plan.device, pass_of(kv_outer=True))
    dkv_pass = pass_of(kv_outer=True, heads=heads_per_block)
    dq_accum = allocate_dq_accum(plan, operands, base) if accumulates_dq else None
    row_stats, dsink = plan_bwd_preprocess(plan, operands, inputs, params, common, dq_accum)
    dq_splits = 1 if accumulates_dq else inner_splits(operands, options, plan.device, base)
    dkv_splits = inner_splits(operands, options, plan.device, dkv_pass)
    dq, (dk, dv) = allocate_dq(plan, operands, dq_splits), allocate_dk_dv(plan, operands, heads_per_block, dkv_splits)
    plan_fill_padding(plan, params, dq)
    plan_fill_padding(plan, params, dk, dv, keys=True)
    q, k, v, dout = (plan_split(plan, tensor, base.parts) for tensor in (*operands[:3], inputs.dout))
    tensors: Any = (k, v), (q, dout), row_stats, view(dk), view(dv)
    writer = with_dbias(plan, operands, options, params) if bias_grad else params
    _launch(plan, ampere_backward, tensors, operands, options, writer, dkv_pass, heads_per_block, dkv_splits)
    if accumulates_dq:
        plan_dq_postprocess(plan, make_postprocess(plan, operands, dq, base), row_stats, params, base, vectors=False)
    else:
        tensors = (q, dout), (k, v), row_stats, view(dq), None
        _launch(plan, ampere_backward, tensors, operands, options, params, pass_of(kv_outer=False), splits=dq_splits)
    dbias = plan_bias_grad(plan, operands, inputs, row_stats, writer, common) if bias_grad else None
    return Gradients(dq, dk, dv, dbias, dsink)


def _base_config(operands: Operands, options: Options, device: Device, tf32: bool, min_chunk: int) -> AmpereConfig:
    """Return a config with everything but the tiles. Where TF32 is allowed, two parts are more than as accurate."""
    parts = 1 if operands.q.dtype != torch.float32 else 2 if tf32 else 3
    cfg = make_config(operands, options, device, min_chunk, tf32)
    qk, v = _chunks(cfg.dim, min_chunk), _chunks(cfg.v_dim, min_chunk)
    return replace(AmpereConfig(**vars(cfg)), head_dim_chunks=qk, v_dim_chunks=v, parts=parts, two_level=parts > 1)


def _chunks(dim: int, min_chunk: int) -> tuple[int, ...]:
    """Return whole chunks, and one power of two that covers the rest."""
    whole, rest = divmod(dim, CHUNK)
    return (CHUNK,) * whole + (max(next_power_of_2(rest), min_chunk),) * (rest > 0)


def _launch(
    plan: Plan,
    kernel: Any,
    tensors: tuple[Any, ...],
    operands: Operands,
    options: Options,
    params: Params,
    cfg: AmpereConfig,
    heads_per_block: int = 1,
    splits: int = 1,
) -> None:
    schedule = swizzled_schedule(operands, options, plan.device, cfg, heads_per_block)
    block_lists = plan_block_lists(plan, operands, options, params, schedule, cfg)
    schedule = with_splits(schedule, splits)
    plan.launch(kernel, (schedule.total,), *tensors, params, schedule, block_lists, cfg, num_warps=cfg.warps)
