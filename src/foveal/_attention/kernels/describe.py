"""Turn a normalised call into the records that kernels are given."""

import math
from typing import Any

import torch

from ..._runtime import Buffer, Device, Divisible, Int64, Plan, cdiv, next_power_of_2
from ..dropout import keep_gain, keep_threshold
from ..problem import FP8, UNBOUNDED, Operands, Options, Result
from .records import Config, Dropout, Grid, Layout, Problem, RowOutputs, Rule, Schedule, Scoring, Table, Vector, View

PACKED_SECTION = 4  # heads


def view(buffer: Buffer) -> View:
    return View(buffer, *buffer.strides)


def widths_of(dim: int, least: int) -> tuple[int, ...]:
    """One or two powers of two that cover a head dim with little to spare."""
    whole = max(next_power_of_2(dim), least)
    rest = max(next_power_of_2(dim - whole // 2), least // 2, 16)
    return (whole // 2, rest) if whole // 2 >= least and rest < whole // 2 else (whole,)


def config_of(
    operands: Operands, options: Options, device: Device, least_width: int, precision: str = "ieee"
) -> Config:
    """Everything but the tile sizes."""
    dim, v_dim, narrow = operands.q.shape[3], operands.v.shape[3], operands.q.dtype.itemsize < 4
    # With a rate above one, the shift of a finite score could overflow.
    bounded = options.softcap > 0 or abs(options.scale) <= math.log(2)
    fp8 = operands.q.dtype == FP8
    widths, v_widths = (tuple(max(w, 32 if fp8 else 16) for w in widths_of(d, least_width)) for d in (dim, v_dim))
    return Config(
        own=0,
        step=0,
        dim=dim,
        v_dim=v_dim,
        widths=widths,
        v_widths=v_widths,
        page_size=0 if operands.page_table is None else operands.k.shape[1],
        fused_exp=narrow and bounded and options.scale != 0 and not _adds_to_scores(operands),
        lift=8.0 if fp8 else 0.0,
        fast_tanh=narrow and not device.interpreted,
        interpreted=device.interpreted,
        precision=precision,
    )


def problem_of(operands: Operands, options: Options, backward: bool = False) -> Problem:
    heads = operands.q.shape[2]
    rule = Rule(
        None if options.left == UNBOUNDED else options.left,
        None if options.right == UNBOUNDED else options.right,
        options.sink_tokens or None,
        options.chunk or None,
    )
    # The queries of left padding see no key, but a NaN in them would still reach dK through a zero weight.
    trim = backward and operands.k_start is not None and operands.sink_logits is None
    tables = ("cu_seqlens_q", "cu_seqlens_k", "q_lengths", "k_lengths", "k_start", "cache_rows", "page_table")
    layout = Layout(
        operands.sequences,
        operands.q.shape[1],
        operands.key_positions,
        operands.k.shape[0],
        int(options.top_left),
        **{name: _table(getattr(operands, name)) for name in tables},
        blind_margin=rule.right if trim else None,
    )
    scoring, mask = _scoring(operands, options), _grid(operands.mask, operands)
    return Problem(heads, heads // operands.k.shape[2], layout, rule, scoring, mask, _dropout(operands, options))


def schedule_of(operands: Operands, cfg: Config, fold: int = 1) -> Schedule:
    """Head by head, so that blocks which run together read the same tiles from the L2 cache."""
    rows = operands.key_positions if cfg.by_keys else operands.q.shape[1] * cfg.pack
    heads = operands.q.shape[2] // fold
    if _is_packed(operands, cfg):
        tiles = rows // cfg.own + operands.sequences
        return Schedule(tiles * heads, tiles, heads, fold, lead=heads - 1)
    tiles, pairs = cdiv(rows, cfg.own), heads * operands.sequences
    return Schedule(tiles * pairs, tiles, heads, fold, lead=pairs - 1)


def tuned_schedule(operands: Operands, options: Options, device: Device, cfg: Config, fold: int = 1) -> Schedule:
    """Where tiles differ in length, the last heads are interleaved, so that the card ends with the shortest."""
    schedule, bias = schedule_of(operands, cfg, fold), operands.bias
    if _is_packed(operands, cfg):
        return schedule._replace(section=PACKED_SECTION, lead=(schedule.heads - 1) // PACKED_SECTION * PACKED_SECTION)
    pairs = schedule.heads * operands.sequences
    if bias is not None and bias.shape[0] == 1 and bias.shape[2] > 1:  # the batch shares each tile of the bias
        return schedule._replace(section=operands.sequences, lead=pairs - operands.sequences, batch_minor=1)
    if options.right == UNBOUNDED:
        return schedule
    return schedule._replace(lead=max(pairs - cdiv(device.multiprocessors, schedule.tiles), 0))


def key_fold(operands: Operands, device: Device, cfg: Config) -> int:
    """How many query heads a block sums dK and dV over: its whole group, unless too few blocks would be left."""
    group = operands.q.shape[2] // operands.k.shape[2]
    return group if schedule_of(operands, cfg, group).total >= 2 * device.multiprocessors else 1


def allocate_result(plan: Plan, operands: Operands, keep_stats: bool) -> tuple[Result, RowOutputs]:
    out, lse = plan.empty(operands.out_shape, operands.out_dtype), plan.empty(operands.lse_shape, torch.float32)
    if not keep_stats:
        return Result(out, lse, None), RowOutputs(lse, None, None)
    stats = plan.empty((2, *lse.shape), torch.float32)
    return Result(out, lse, stats), RowOutputs(lse, stats[0].unaligned(), stats[1].unaligned())


def allocate_key_gradients(plan: Plan, operands: Operands, fold: int) -> tuple[Buffer, Buffer]:
    rows = (*operands.k.shape[:2], operands.q.shape[2] // fold)
    dk, dv = (plan.empty((*rows, tensor.shape[3]), tensor.dtype) for tensor in (operands.k, operands.v))
    return dk, dv


def _is_packed(operands: Operands, cfg: Config) -> bool:
    return (operands.cu_seqlens_k if cfg.by_keys else operands.cu_seqlens_q) is not None


def _adds_to_scores(operands: Operands) -> bool:
    return operands.bias is not None or operands.alibi_slopes is not None


def _scoring(operands: Operands, options: Options) -> Scoring:
    scale, cap, gain = options.scale, options.softcap, None
    if cap:
        gain, unit = scale / cap, 1.0 if _adds_to_scores(operands) else cap
    elif _adds_to_scores(operands) or scale == 0:
        gain, unit = scale, 1.0
    else:
        gain, unit = -1.0 if scale < 0 else None, abs(scale)
    tables = (operands.alibi_slopes, operands.sink_logits, operands.q_descale, operands.k_descale, operands.v_descale)
    return Scoring(scale, gain, unit, cap or None, _grid(operands.bias, operands), *map(_table, tables))


def _dropout(operands: Operands, options: Options) -> Dropout | None:
    keys = operands.dropout_keys
    if keys is None:
        return None
    rows, p = math.prod(operands.lse_shape), options.dropout_p
    return Dropout(keys, keys[0][rows].unaligned(), Int64(keys.strides[0]), keep_threshold(p), keep_gain(p))


def _table(buffer: Buffer | None) -> Any:
    return buffer and (Vector if buffer.ndim == 1 else Table)(buffer.unaligned(), *map(Int64, buffer.strides))


def _grid(buffer: Buffer | None, operands: Operands) -> Grid | None:
    if buffer is None:
        return None
    batch, head, row, column = buffer.strides
    return Grid(buffer, batch, head, row, column, Divisible(operands.key_positions), row != 0)
