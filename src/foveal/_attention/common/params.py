"""Turn a normalised call into the records that kernels are given."""

import math
from dataclasses import replace
from typing import Any

import torch

from ..._runtime import Buffer, Device, Divisible, Int64, Plan, Stride, next_power_of_2
from ..dropout import keep_gain, keep_threshold
from ..mods.derivatives import differentiated
from ..mods.functions import Function, mask_function, score_function
from ..problem import (
    FP8,
    TINY,
    UNBOUNDED,
    Operands,
    Options,
    Result,
    needs_true_scores,
    out_strides,
    split_scale,
    stats_planes,
)
from . import mod_source
from .records import (
    AnyConfig,
    Array,
    Captured,
    Config,
    Dropout,
    LocalMask,
    Params,
    RowOutputs,
    ScoreParams,
    ScoreTensor,
    SeqlenParams,
    Table,
    Vector,
    View,
)
from .tiles import SPLIT

FP16_SLACK = 6.0  # A block's largest P is then at least 2^-6, which leaves the others eight exponents.
VERY_SHORT = 16  # queries, on average


def view(buffer: Buffer) -> View:
    return View(buffer, *buffer.strides)


def split_head_dim(dim: int, min_chunk: int) -> tuple[int, ...]:
    """Return one or two powers of two that cover a head dim with little padding."""
    whole = max(next_power_of_2(dim), min_chunk)
    rest = max(next_power_of_2(dim - whole // 2), min_chunk // 2, 16)
    return (whole // 2, rest) if whole // 2 >= min_chunk and rest < whole // 2 else (whole,)


def with_chunks_up_to(widest: int, cfg: Config) -> Config:
    """Cut the chunks of both head dims that are wider."""
    chunks, v_chunks = (
        tuple(min(chunk, widest) for chunk in whole for _ in range(0, chunk, widest))
        for whole in (cfg.head_dim_chunks, cfg.v_dim_chunks)
    )
    return replace(cfg, head_dim_chunks=chunks, v_dim_chunks=v_chunks)


def make_config(operands: Operands, options: Options, device: Device, min_chunk: int, tf32: bool = False) -> Config:
    """Return a Config with everything but the tile sizes, which are the backend's choice."""
    dim, v_dim, narrow = int(operands.q.shape[3]), int(operands.v.shape[3]), operands.q.dtype.itemsize < 4
    # If scale * log2(e) exceeded one, a finite row_max could overflow when it is scaled.
    bounded = options.softcap > 0 or abs(options.scale) <= math.log(2)
    fp8 = operands.q.dtype == FP8
    mma_k = 32 if fp8 else 16
    chunks, v_chunks = (tuple(max(chunk, mma_k) for chunk in split_head_dim(d, min_chunk)) for d in (dim, v_dim))
    cfg = Config(
        tile_outer=0,
        tile_inner=0,
        dim=dim,
        v_dim=v_dim,
        head_dim_chunks=chunks,
        v_dim_chunks=v_chunks,
        page_size=0 if operands.page_table is None else operands.k.shape[1],
        fused_exp=narrow and bounded and abs(options.scale) >= TINY and not needs_true_scores(operands, options),
        max_offset=8.0 if fp8 else 0.0,
        block_scaled=fp8,
        two_level=fp8,
        fast_tanh=narrow and not device.interpreted,
        interpreted=device.interpreted,
        precision="ieee" if narrow or device.interpreted else "tf32" if tf32 else SPLIT.value,
    )
    if (function := score_function(operands, options)) is not None:
        source = mod_source.score_function(function.graph, function.size_class(operands), cfg.fast_tanh)
        cfg = replace(cfg, score_mod=source, unit_slope=differentiated(function.graph).has_unit_slope)
    if (function := mask_function(operands, options)) is not None:
        block_size = tuple(map(int, (options.block_shape or ())[:2]))
        source = mod_source.mask_function(function.graph, function.size_class(operands))
        cfg = replace(cfg, mask_mod=source, has_mask_mod=True, block_size=block_size)
    return cfg


def with_two_levels(cfg: AnyConfig, operands: Operands) -> AnyConfig:
    """Return the config for more terms than the tensor cores can add up."""
    if operands.q.dtype == torch.float16:
        return replace(cfg, two_level=True, block_scaled=True, shift_slack=FP16_SLACK)
    is_split = operands.q.dtype == torch.float32 and cfg.precision != "tf32"  # Such products are summed apart anyway.
    return cfg if is_split else replace(cfg, two_level=True)


def with_branching_score_mod(cfg: Config, operands: Operands, options: Options) -> Config:
    """Return the config of a forward kernel that tells `compute_scores` the corner of each tile."""
    if (function := score_function(operands, options)) is None:
        return cfg
    source = mod_source.branching_score_function(function.graph, function.size_class(operands), cfg.fast_tanh)
    return cfg if source is None else replace(cfg, score_mod=source, score_mod_branches=True)


def make_params(operands: Operands, options: Options, backward: bool = False) -> Params:
    heads = operands.q.shape[2]
    local = LocalMask(
        left=None if options.left == UNBOUNDED else options.left,
        right=None if options.right == UNBOUNDED else options.right,
        sink_tokens=options.sink_tokens or None,
        chunk=options.chunk or None,
    )
    # The queries of left padding see no key, but a NaN in them would still reach dK as 0 * NaN.
    trim = backward and operands.k_start is not None and operands.sink_logits is None
    tables = ("cu_seqlens_q", "cu_seqlens_k", "q_lengths", "k_lengths", "k_start", "cache_rows", "page_table")
    seqlens = SeqlenParams(
        sequences=operands.sequences,
        queries=operands.q.shape[1],
        keys=operands.key_positions,
        k_batches=operands.k.shape[0],
        top_left=int(options.top_left),
        **{name: small_tensor(getattr(operands, name)) for name in tables},
        lengths_exceed_cache=options.lengths_exceed_cache,
        trim_margin=local.right if trim else None,
    )
    return Params(
        heads=heads,
        group=heads // operands.k.shape[2],
        seqlens=seqlens,
        local=local,
        score=_score_params(operands, options),
        mask=_score_tensor(operands.mask, operands, options.mask_of_new_keys),
        dropout=_dropout(operands, options),
        dbias=None,
        compact_stats=backward and _has_very_short_sequences(operands),
        score_mod=_captured(score_function(operands, options), operands),
        mask_mod=_captured(mask_function(operands, options), operands),
    )


def allocate_result(plan: Plan, operands: Operands, options: Options, keep_stats: bool) -> tuple[Result, RowOutputs]:
    out = plan.empty(operands.out_shape, operands.out_dtype, out_strides(operands, options))
    lse, stats, row_outputs = allocate_rows(plan, operands, options, keep_stats)
    return Result(out, lse, stats), row_outputs


def allocate_rows(plan: Plan, operands: Operands, options: Options, keep_stats: bool) -> tuple[Buffer, Any, RowOutputs]:
    """Allocate the LSE and any statistics, and return them with the record that kernels are given."""
    lse = plan.empty(operands.lse_shape, torch.float32)
    planes = stats_planes(options, keep_stats)
    stats: Any = plan.empty((planes, *lse.shape), torch.float32) if planes else None
    row_max, log_sum = (stats[0], stats[1]) if keep_stats else (lse, lse)
    max_score = stats[planes - 1].unaligned() if options.max_scores else None
    return lse, stats, RowOutputs(lse, row_max.unaligned(), log_sum.unaligned(), max_score)


def allocate_dq(plan: Plan, operands: Operands, splits: int = 1) -> Buffer:
    """Allocate dQ with a head for each part of a split. The caller sums the parts."""
    batch, queries, heads, dim = operands.q.shape
    return plan.empty((batch, queries, heads * splits, dim), operands.q.dtype)


def allocate_dk_dv(plan: Plan, operands: Operands, heads_per_block: int, splits: int = 1) -> tuple[Buffer, Buffer]:
    """Allocate dK and dV likewise, for each `heads_per_block` query heads. The caller sums each group's heads."""
    rows = (*operands.k.shape[:2], operands.q.shape[2] // heads_per_block * splits)
    dk, dv = (plan.empty((*rows, tensor.shape[3]), tensor.dtype) for tensor in (operands.k, operands.v))
    return dk, dv


def _has_very_short_sequences(operands: Operands) -> bool:
    return operands.cu_seqlens_q is not None and operands.q.shape[1] < VERY_SHORT * operands.sequences


def _score_params(operands: Operands, options: Options) -> ScoreParams:
    pre_scale, softmax_scale = split_scale(operands, options)
    tables = ("alibi_slopes", "sink_logits", "q_descale", "k_descale", "v_descale")
    return ScoreParams(
        scale=options.scale,
        pre_scale=pre_scale,
        softmax_scale=softmax_scale,
        softcap=options.softcap or None,
        bias=_score_tensor(operands.bias, operands),
        **{name: small_tensor(getattr(operands, name)) for name in tables},
    )


def _dropout(operands: Operands, options: Options) -> Dropout | None:
    keys = operands.dropout_keys
    if keys is None:
        return None
    rows, p = math.prod(operands.lse_shape), options.dropout_p
    return Dropout(
        row_keys=keys,
        column_keys=keys[0][rows].unaligned(),
        second_word=Int64(keys.strides[0]),
        threshold=keep_threshold(p),
        keep_scale=keep_gain(p),
    )


def small_tensor(buffer: Buffer | None) -> Any:
    """Return a Vector or a Table whose alignment and strides the kernel is not specialised on."""
    return buffer and (Vector if buffer.ndim == 1 else Table)(buffer.unaligned(), *map(Int64, buffer.strides))


def captured_array(buffer: Buffer) -> Array:
    """Describe a captured tensor to a kernel.

    Nothing is gathered as a vector, so of the strides the kernel is told only whether the last is one.
    """
    strides = [*map(Int64, buffer.strides[:-1]), *(Stride(1) if n == 1 else Int64(n) for n in buffer.strides[-1:])]
    return Array(buffer.unaligned(), buffer.shape, tuple(strides))


def _captured(function: Function | None, operands: Operands) -> Captured | None:
    if function is None:
        return None
    integers = mod_source.passed_integers(function.integers, function.size_class(operands))
    return Captured(tuple(map(captured_array, function.tensors)), integers)


def captured_gradients(
    operands: Operands, options: Options, slots: tuple[int, ...], cfg: Config, of_slope: bool = False
) -> Any:
    """Return the generated function that adds to the gradients of the score function's tensors in `slots`."""
    function: Any = score_function(operands, options)
    return mod_source.gradient_function(function.graph, function.size_class(operands), slots, cfg.fast_tanh, of_slope)


def _score_tensor(buffer: Buffer | None, operands: Operands, of_new_keys: bool = False) -> ScoreTensor | None:
    if buffer is None:
        return None
    batch, head, row, column = buffer.strides
    columns = operands.q.shape[1] if of_new_keys else Divisible(operands.key_positions)
    return ScoreTensor(buffer, batch, head, row, column, columns, row != 0, of_new_keys, buffer.dtype != torch.bool)
