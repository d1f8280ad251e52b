"""The launches of each operator. They see shapes and schedules, but no pattern."""

import math
from dataclasses import replace
from typing import Any

import torch

from ...._runtime import Buffer, Divisible, Int64, Plan, cdiv, next_power_of_2, planned
from ...._runtime.pdl import supports_pdl
from . import tuning
from .kernels import gathered_attention, sddmm, tiled_attention
from .kernels import runs as joining
from .kernels import softmax as softmaxes
from .kernels import spmm as spmms
from .kernels.matrices import Matrices
from .kernels.operands import Inputs, Saved
from .kernels.runs import Target
from .kernels.weights import Scale
from .schedules import Picks, Runs, Survey, Tiles
from .tuning import Step, Tile, Walk

WIDEST_SLICE = 128
LOG2E = math.log2(math.e)


def _matrices(buffer: Buffer) -> Matrices:
    """Of `(batch, rows, heads, dim)` or `(batch, rows, dim)`."""
    batch, row, head = (*buffer.strides[:-1], 0)[:3]
    # Unlike a Stride, a Divisible is 32 bits wide if it can be, and then a row's address takes one instruction.
    return Matrices(buffer, Divisible(batch), Divisible(row), Divisible(head))


def _slices(buffer: Buffer, start: int, count: int, width: int) -> Matrices:
    """Some columns of `(batch, rows, dim)`, as `count` heads."""
    shape, strides = (*buffer.shape[:2], count, width), (*buffer.raw_strides[:2], width, 1)
    return _matrices(replace(buffer, shape=shape, raw_strides=strides, offset=start))


def _values(buffer: Buffer) -> Matrices:
    """Of `(batch, nnz)`, whose rows start anywhere."""
    return Matrices(buffer.unaligned(), Int64(buffer.strides[0]), 0, 0)


def _by_head(buffer: Buffer) -> Matrices:
    """Of `(batch, heads, rows, fields)`."""
    batch, head, row, _ = buffer.strides
    return Matrices(buffer, Int64(batch), int(row), Int64(head))


def _target(plan: Plan, rows: Matrices, runs: Runs, batch: int, heads: int, dim: int) -> Target:
    pieces = _matrices(plan.empty((batch, runs.pieces, heads, dim), torch.float32)) if runs.pieces else None
    return Target(rows, pieces)


def _walk(plan: Plan, kernel: Any, matrices: int, runs: Runs, walk: Walk, *args: Any, **named: Any) -> None:
    blocks = cdiv(runs.total, walk.abreast)
    plan.launch(kernel, (matrices * blocks,), *args, runs, blocks, **named, WALK=walk, num_warps=walk.warps)


def _add_pieces(plan: Plan, target: Target, runs: Runs, batch: int, heads: int, dim: int) -> None:
    splits = runs.splits.shape[0]
    plan.launch(joining.add_pieces, (batch * heads * splits,), target, runs, splits, heads, dim)


def _merge_pieces(
    plan: Plan, stats: Target, out: Target | None, runs: Runs, rate: float, batch: int, heads: int, dim: int
) -> None:
    splits = runs.splits.shape[0]
    plan.launch(joining.merge_pieces, (batch * heads * splits,), stats, out, runs, rate, splits, heads, dim)


def _tile(plan: Plan, kernel: Any, matrices: int, tiles: Tiles, tile: Tile, *args: Any, **named: Any) -> None:
    blocks = tiles.rows.shape[0]
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "unpipelined": True}  # at worst
    plan.launch(kernel, (matrices * blocks,), *args, tiles=tiles, blocks=blocks, **named, TILE=tile, **options)


def _early(plan: Plan) -> dict[str, bool]:
    return {"PDL": supports_pdl(plan.device), "launch_pdl": supports_pdl(plan.device)}


@planned
def gathered_sddmm(plan: Plan, a: Buffer, b: Buffer, table: Buffer, entries: int, step: Step) -> Buffer:
    batch, _, dim = a.shape
    out, steps = plan.empty((batch, entries), a.dtype), table.shape[0]
    share = cdiv(batch * steps, plan.device.multiprocessors)
    arguments = _values(out), _matrices(a), _matrices(b), table, steps, Int64(batch * steps), share, dim, step
    plan.launch(sddmm.gathered, (cdiv(batch * steps, share),), *arguments, num_warps=step.warps, **_early(plan))
    return out


@planned
def tiled_sddmm(
    plan: Plan, a: Buffer, b: Buffer, tiles: Tiles, picks: Picks, entries: int, survey: Survey, tile: Tile
) -> Buffer:
    (batch, _, dim), blocks = a.shape, tiles.rows.shape[0]
    out = plan.empty((batch, entries), a.dtype)
    grid = batch * blocks, tuning.shares_of_a_block(batch * blocks, survey, plan.device)
    sizes = dim, tuning.is_sliced(dim, a.dtype, plan.device), max(next_power_of_2(survey.fullest_tile), 256)
    arguments = _values(out), _matrices(a), _matrices(b), tiles, picks, blocks, *sizes, tile
    plan.launch(sddmm.tiled, grid, *arguments, num_warps=tile.warps, num_stages=tile.stages, **_early(plan))
    return out


@planned
def spmm(plan: Plan, values: Buffer, dense: Buffer, columns: Buffer, runs: Runs, height: int) -> Buffer:
    batch, _, width = dense.shape
    out = plan.empty((batch, height, width), dense.dtype)
    whole, rest = divmod(width, WIDEST_SLICE)
    for start, slices, dim in ((0, whole, WIDEST_SLICE), (width - rest, 1, rest)):
        if slices and dim:
            rows, terms = (_slices(t, start, slices, dim) for t in (out, dense))
            target, walk = _target(plan, rows, runs, batch, slices, dim), tuning.row_walk(dim, dense.dtype)
            arguments = target, _values(values), terms, columns
            _walk(plan, spmms.spmm, batch * slices, runs, walk, *arguments, slices=slices, DIM=dim)
            _add_pieces(plan, target, runs, batch, slices, dim)
    return out


def _summaries(plan: Plan, runs: Runs, batch: int, height: int, fields: int) -> Target:
    return _target(plan, _by_head(plan.empty((batch, 1, height, fields), torch.float32)), runs, batch, 1, fields)


@planned
def softmax(plan: Plan, x: Buffer, runs: Runs, height: int) -> Buffer:
    batch, entries = x.shape
    out, walk, stats = plan.empty(x.shape, x.dtype), tuning.softmax_walk(entries, height), None
    if runs.pieces:
        stats = _summaries(plan, runs, batch, height, 2)
        _walk(plan, softmaxes.softmax, batch, runs._replace(total=runs.pieces), walk, None, _values(x), stats)
        _merge_pieces(plan, stats, None, runs, LOG2E, batch, 1, 1)
    _walk(plan, softmaxes.softmax, batch, runs, walk, _values(out), _values(x), stats)
    return out


@planned
def softmax_backward(plan: Plan, y: Buffer, grad: Buffer, runs: Runs, height: int) -> Buffer:
    batch, entries = y.shape
    out, walk, means = plan.empty(y.shape, y.dtype), tuning.softmax_walk(entries, height), None
    kernel, inputs = softmaxes.softmax_backward, (_values(y), _values(grad))
    if runs.pieces:
        means = _summaries(plan, runs, batch, height, 1)
        _walk(plan, kernel, batch, runs._replace(total=runs.pieces), walk, None, *inputs, means)
        _add_pieces(plan, means, runs, batch, 1, 1)
    _walk(plan, kernel, batch, runs, walk, _values(out), *inputs, means)
    return out


class _Attention:
    """The arguments and results that the plans of both strategies share."""

    def __init__(self, plan: Plan, q: Buffer, k: Buffer, v: Buffer, scale: float) -> None:
        self.plan, self.operands = plan, (q, k, v)
        self.batch, self.queries, self.heads, self.dim = q.shape
        self.kv_heads, self.v_dim = v.shape[2:]
        self.dims = {"DIM": self.dim, "V_DIM": self.v_dim}
        # A rate of zero or infinity would turn a hidden score, or the peak, into NaN.
        rate = min(max(abs(scale) * LOG2E, 1e-37), 1e38)
        scaling = Scale(scale, float((scale > 0) - (scale < 0)), rate)
        self.inputs = Inputs(_matrices(q), _matrices(k), _matrices(v), scaling, self.heads, self.heads // self.kv_heads)

    def outputs(self) -> tuple[Buffer, Buffer]:
        out = self.plan.empty((self.batch, self.queries, self.heads, self.v_dim), self.operands[0].dtype)
        return out, self.plan.empty((self.batch, self.heads, self.queries, 2), torch.float32)

    def gradients(self) -> list[Buffer]:
        return [self.plan.empty(operand.shape, operand.dtype) for operand in self.operands]

    def saved(self, out: Buffer, stats: Buffer, dout: Buffer) -> Saved:
        terms = _matrices(self.plan.empty((self.batch, self.queries, self.heads, 4), torch.float32))
        return Saved(_matrices(out), _by_head(stats), _matrices(dout), terms)

    def walk(self) -> Walk:
        return tuning.row_walk(max(self.dim, self.v_dim), self.operands[0].dtype)


@planned
def gathered_forward(plan: Plan, q: Buffer, k: Buffer, v: Buffer, columns: Buffer, runs: Runs, scale: float) -> Any:
    call = _Attention(plan, q, k, v, scale)
    batch, heads = call.batch, call.heads
    out, stats = call.outputs()
    sums = _target(plan, _matrices(out), runs, batch, heads, call.v_dim)
    peaks = _target(plan, _by_head(stats), runs, batch, heads, 2)
    kernel = gathered_attention.forward
    _walk(plan, kernel, batch * heads, runs, call.walk(), sums, peaks, call.inputs, columns, **call.dims)
    _merge_pieces(plan, peaks, sums, runs, call.inputs.scale.rate, batch, heads, call.v_dim)
    return out, stats


@planned
def gathered_backward(
    plan: Plan, q: Buffer, k: Buffer, v: Buffer, out: Buffer, stats: Buffer, dout: Buffer,
    columns: Buffer, across: Runs, rows: Buffer, down: Runs, scale: float,
) -> Any:  # fmt: skip
    call = _Attention(plan, q, k, v, scale)
    saved, gradients = call.saved(out, stats, dout), call.gradients()
    for kernel, results, indices, runs in (
        (gathered_attention.query_gradient, gradients[:1], columns, across),
        (gathered_attention.key_gradients, gradients[1:], rows, down),
    ):
        batch, _, heads, _ = results[0].shape
        targets = [_target(plan, _matrices(result), runs, batch, heads, result.shape[3]) for result in results]
        _walk(plan, kernel, batch * heads, runs, call.walk(), *targets, call.inputs, saved, indices, **call.dims)
        for target, result in zip(targets, results, strict=True):
            _add_pieces(plan, target, runs, batch, heads, result.shape[3])
    return gradients


@planned
def tiled_forward(
    plan: Plan, q: Buffer, k: Buffer, v: Buffer, tiles: Tiles, masks: Buffer, scale: float, tile: Tile
) -> Any:
    call = _Attention(plan, q, k, v, scale)
    out, stats = call.outputs()
    arguments = _matrices(out), _by_head(stats), call.inputs
    _tile(plan, tiled_attention.forward, call.batch * call.heads, tiles, tile, *arguments, masks=masks, **call.dims)
    return out, stats


@planned
def tiled_backward(
    plan: Plan, q: Buffer, k: Buffer, v: Buffer, out: Buffer, stats: Buffer, dout: Buffer,
    across: tuple[Tiles, Buffer], down: tuple[Tiles, Buffer], scale: float, tile: Tile,
) -> Any:  # fmt: skip
    call = _Attention(plan, q, k, v, scale)
    saved, gradients = call.saved(out, stats, dout), call.gradients()
    for kernel, results, (tiles, masks) in (
        (tiled_attention.query_gradient, gradients[:1], across),
        (tiled_attention.key_gradients, gradients[1:], down),
    ):
        arguments = *map(_matrices, results), call.inputs, saved
        _tile(plan, kernel, call.batch * results[0].shape[2], tiles, tile, *arguments, masks=masks, **call.dims)
    return gradients
