"""Forward mode and second derivatives, a tile of scores at a time. The formulas are in common/tangents.py."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...problem import BackwardInputs, DualResult, Gradients, Operands, Options, Tangents
from . import passes
from .spans import spans_of
from .tiles import Block, blocks_of, broadcast_part


class Tile(NamedTuple):
    keys: slice
    k: Tensor
    v: Tensor
    k_tangent: Tensor
    v_tangent: Tensor
    probs: Tensor
    kept: Tensor  # the probabilities after dropout
    score_tangent: Tensor
    slope: Any  # of the softcap, or None
    log_slope_tangent: Any


class DualBlock:
    """A block of queries, with their tangents and their statistics."""

    def __init__(self, block: Block, tangents: Tangents, lse: Tensor, stats: Tensor) -> None:
        self.block, self.tangents = block, tangents
        self.idle = lse[block.rows][..., None] == -math.inf  # These rows may hold anything.
        self.q, self.q_tangent = self.rows(block.operands.q), self.rows(tangents.q)
        self.top, self.log_total = self.column(stats[0]), self.column(stats[1]).masked_fill_(self.idle, math.inf)

    def rows(self, tensor: Tensor) -> Tensor:
        return self.block.load_rows(tensor).masked_fill(self.idle, 0)

    def column(self, like_lse: Tensor) -> Tensor:
        return like_lse[self.block.rows][..., None].masked_fill(self.idle, 0)

    def probability(self, logits: Tensor) -> Tensor:
        return (logits - self.top).sub_(self.log_total).exp_()

    def tiles(self) -> Iterator[Tile]:
        block, tangents = self.block, self.tangents
        operands, options = block.operands, block.options
        for keys, hidden in block.tiles():
            k, v, k_tangent, v_tangent = (block.load_keys(t, None, keys) for t in (*operands[1:3], *tangents[1:3]))
            scores = block.capped_scores(self.q, k)
            tangent = block.product(self.q_tangent, k.mT).add_(block.product(self.q, k_tangent.mT)).mul_(options.scale)
            slope: Any = None
            log_slope_tangent: Any = None
            if options.softcap:
                tanh = scores / options.softcap
                slope, log_slope_tangent = 1 - tanh.square(), tanh * tangent * (-2 / options.softcap)
                tangent.mul_(slope)
            if tangents.bias is not None:
                tangent.add_(broadcast_part(tangents.bias, *block.rows, keys))
            probs = self.probability(block.finish_scores(block.biased_scores(scores, keys), keys, hidden)[0])
            unseen = probs == 0  # A masked key, and the bias there, may hold anything.
            if slope is not None:
                slope, log_slope_tangent = (
                    slope.masked_fill_(unseen, 0),
                    log_slope_tangent.masked_fill_(unseen | (slope == 0), 0),
                )
            if operands.mask is not None:
                k, k_tangent = k.nan_to_num(0, 0, 0), k_tangent.nan_to_num(0, 0, 0)
            kept = probs if (factors := block.dropout_factors(keys)) is None else probs * factors
            yield Tile(
                keys, k, v, k_tangent, v_tangent, probs, kept, tangent.masked_fill_(unseen, 0), slope, log_slope_tangent
            )


def _dual_blocks(
    operands: Operands, options: Options, tangents: Tangents, lse: Tensor, stats: Tensor
) -> Iterator[DualBlock]:
    for span in spans_of(operands):
        for block in blocks_of(operands, options, span):
            yield DualBlock(block, tangents, lse, stats)


def jvp(operands: Operands, options: Options, tangents: Tangents) -> DualResult:
    out, lse, stats = passes.forward(operands, options, keep_stats=True)
    out_tangent, lse_tangent = torch.zeros_like(out), torch.zeros_like(lse)
    with torch.autocast(out.device.type, enabled=False):
        for dual in _dual_blocks(operands, options, tangents, lse, stats):
            block, row_tangent = dual.block, torch.zeros_like(dual.top)
            if tangents.sink_logits is not None:
                sinks, moves = (t.to(lse.dtype)[:, None, None] for t in (operands.sink_logits, tangents.sink_logits))
                row_tangent += dual.probability(sinks) * moves
            # The output is summed again, since its rounding would not cancel.
            exact_out, total = dual.q.new_zeros((2, *dual.q.shape[:3], out.shape[3]))
            for tile in dual.tiles():
                row_tangent += (tile.probs * tile.score_tangent).sum(-1, keepdim=True)
                exact_out += block.product(tile.kept, tile.v)
                total += block.product(tile.kept * tile.score_tangent, tile.v) + block.product(
                    tile.kept, tile.v_tangent
                )
            total = total.sub_(row_tangent * exact_out).masked_fill_(dual.idle, 0)
            out_tangent[block.span.batch, block.queries] = total.transpose(1, 2)
            lse_tangent[block.rows] = row_tangent.masked_fill_(dual.idle, 0).squeeze(-1)
    return DualResult(out, lse, stats, out_tangent, lse_tangent)


def hvp(
    operands: Operands,
    options: Options,
    tangents: Tangents,
    inputs: BackwardInputs,
    result: DualResult,
    bias_grad: bool,
) -> tuple[Any, ...]:
    """Return the tangents of dQ, dK, dV and the bias's gradient."""
    wanted = (*operands[:3], operands.bias if bias_grad else None, None)
    sums = Gradients._make(None if t is None else t.new_zeros(t.shape, dtype=operands.lse_dtype) for t in wanted)
    with torch.autocast(operands.q.device.type, enabled=False):
        for dual in _dual_blocks(operands, options, tangents, result.lse, result.stats):
            _add_hvp(dual, inputs, result, sums)
    return tuple(None if t is None else total.to(t.dtype) for total, t in zip(sums[:4], wanted, strict=False))


def _add_hvp(dual: DualBlock, inputs: BackwardInputs, result: DualResult, sums: Gradients) -> None:
    block, dout, scale = dual.block, dual.rows(inputs.dout), dual.block.options.scale
    delta, delta_tangent = ((dout * dual.rows(t)).sum(-1, keepdim=True) for t in (result.out, result.out_tangent))
    if inputs.dlse is not None:
        delta -= dual.column(inputs.dlse)
    dq, lse_tangent = torch.zeros_like(dual.q), dual.column(result.lse_tangent)
    for tile in dual.tiles():
        log_p_tangent, keys = tile.score_tangent - lse_tangent, (block.span.batch, tile.keys)
        sums.v[keys].add_(block.key_gradient(tile.kept * log_p_tangent, dout))
        ds = tile.kept * block.product(dout, tile.v.mT) - tile.probs * delta
        ds_tangent = (
            ds * log_p_tangent + tile.kept * block.product(dout, tile.v_tangent.mT) - tile.probs * delta_tangent
        )
        if sums.bias is not None:
            dbias = broadcast_part(sums.bias, *block.rows, tile.keys)
            dbias.add_(ds_tangent.sum_to_size(dbias.shape))
        if tile.slope is not None:
            ds, ds_tangent = ds * tile.slope, (ds_tangent + ds * tile.log_slope_tangent) * tile.slope
        sums.k[keys].add_(block.key_gradient(ds_tangent, dual.q) + block.key_gradient(ds, dual.q_tangent), alpha=scale)
        dq.add_(block.product(ds_tangent, tile.k) + block.product(ds, tile.k_tangent), alpha=scale)
    sums.q[block.span.batch, block.queries] = dq.masked_fill_(dual.idle, 0).transpose(1, 2)


def sink_hvp(sinks: Tensor, sink_tangent: Tensor | None, inputs: BackwardInputs, result: DualResult) -> Tensor:
    """The tangent of the sink logits' gradient, `-sum(p * delta)`. It needs no scores, so it serves every backend."""
    dtype = result.lse.dtype
    delta, delta_tangent = ((inputs.dout.to(dtype) * t).sum(-1).mT for t in (result.out, result.out_tangent))
    if inputs.dlse is not None:
        delta = delta - inputs.dlse
    log_p_tangent = -result.lse_tangent if sink_tangent is None else sink_tangent[:, None] - result.lse_tangent
    terms = (sinks[:, None] - result.lse).exp() * (log_p_tangent * delta + delta_tangent)
    return terms.masked_fill_(result.lse == -math.inf, 0).sum((0, 2)).neg_().to(sinks.dtype)
