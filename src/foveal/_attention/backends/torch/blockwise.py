"""Both passes over one span, a tile of scores at a time."""

import math

import torch
from torch import Tensor

from ...problem import BackwardInputs, Gradients, Operands, Options, Result
from .spans import Span
from .tiles import Block, blocks_of, broadcast_part


def forward(operands: Operands, options: Options, span: Span, result: Result) -> None:
    """Fill in the span's rows of `result`."""
    for block in blocks_of(operands, options, span):
        q = block.load_rows(operands.q, operands.q_descale)
        top, total = _before_any_key(block, q)
        weighted = q.new_zeros((*q.shape[:3], operands.v.shape[3]))
        for keys, hidden in block.tiles():
            k = block.load_keys(operands.k, operands.k_descale, keys)
            scores = block.finish_scores(block.capped_scores(q, k), keys, hidden)
            previous, top = top, top.maximum(scores.amax(-1, keepdim=True))
            decay = (previous - top).exp_()
            weights = scores.sub_(top).exp_()
            total.mul_(decay).add_(weights.sum(-1, keepdim=True))
            if (factors := block.dropout_factors(keys)) is not None:
                weights.mul_(factors)
            weighted.mul_(decay).add_(block.product(weights, block.load_keys(operands.v, operands.v_descale, keys)))

        out = weighted.div_(total).masked_fill_(total == 0, 0)
        result.out[block.span.batch, block.queries] = out.transpose(1, 2)
        top, log_total = top.squeeze(-1), total.log_().squeeze(-1)
        result.lse[block.rows] = top + log_total
        if result.stats is not None:
            result.stats[0][block.rows], result.stats[1][block.rows] = top, log_total


def _before_any_key(block: Block, q: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest logit and the sum of its weights. The first is finite, so that it can be subtracted."""
    logits = q.new_full((*q.shape[:3], 1), -math.inf)
    if block.operands.sink_logits is not None:
        logits.copy_(block.operands.sink_logits[:, None, None])
        if (outside := block.outside()) is not None:
            logits.masked_fill_(outside, -math.inf)
    top = logits.clamp_min(torch.finfo(q.dtype).min)
    return top, logits.sub_(top).exp_()


def backward(operands: Operands, options: Options, span: Span, inputs: BackwardInputs, sums: Gradients) -> None:
    """Add the span's share to `sums`."""
    for block in blocks_of(operands, options, span):
        # Rows that saw nothing may hold anything, and zero times NaN is NaN.
        idle = inputs.lse[block.rows][..., None] == -math.inf
        if (outside := block.outside()) is not None:
            idle |= outside
        q, dout, out = (block.load_rows(t).masked_fill(idle, 0) for t in (operands.q, inputs.dout, inputs.out))
        top, log_total = _normalisers(block, inputs, idle)
        delta = (dout * out).sum(-1, keepdim=True)
        if inputs.dlse is not None:
            delta -= inputs.dlse[block.rows][..., None].masked_fill(idle, 0)
        if operands.sink_logits is not None:
            sink_probs = (operands.sink_logits.to(q.dtype)[:, None, None] - top - log_total).exp_()
            sums.sink_logits.sub_((sink_probs * delta).sum((0, 2, 3)))

        dq = torch.zeros_like(q)
        for keys, hidden in block.tiles():
            k, v = block.load_keys(operands.k, None, keys), block.load_keys(operands.v, None, keys)
            scores = block.capped_scores(q, k)
            cap_slope = 1 - (scores / options.softcap).square_() if options.softcap else None
            probs = block.finish_scores(scores, keys, hidden).sub_(top).sub_(log_total).exp_()
            kept, dprobs = probs, block.product(dout, v.mT)
            if (factors := block.dropout_factors(keys)) is not None:
                kept, dprobs = probs * factors, dprobs.mul_(factors)
            sums.v[block.span.batch, keys].add_(block.key_gradient(kept, dout))

            dscores = dprobs.sub_(delta).mul_(probs)
            if sums.bias is not None:
                dbias = broadcast_part(sums.bias, *block.rows, keys)
                dbias.add_(dscores.sum_to_size(dbias.shape))
            if cap_slope is not None:
                dscores.mul_(cap_slope)
            if operands.mask is not None and hidden is not None:  # a masked key may hold anything
                dscores, k = dscores.masked_fill_(hidden, 0), k.nan_to_num(0, 0, 0)
            sums.k[block.span.batch, keys].add_(block.key_gradient(dscores, q), alpha=options.scale)
            dq.add_(block.product(dscores, k), alpha=options.scale)
        sums.q[block.span.batch, block.queries] = dq.masked_fill_(idle, 0).transpose(1, 2)


def _normalisers(block: Block, inputs: BackwardInputs, idle: Tensor) -> tuple[Tensor, Tensor]:
    """What to subtract from a score, one after the other, to have the logarithm of its probability."""
    if inputs.stats is None:
        top = inputs.lse[block.rows][..., None]
        log_total = torch.zeros_like(top)
    else:
        top, log_total = (stat[block.rows][..., None] for stat in inputs.stats)
    return top.masked_fill(idle, 0), log_total.masked_fill(idle, math.inf)
