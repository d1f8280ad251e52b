"""Both passes, span by span: in a fused kernel of PyTorch's where one computes the same thing, or else in tiles."""

import math
from typing import Any

import torch
from torch import Tensor

from ...mods.functions import check_bounds
from ...problem import BackwardInputs, Gradients, Operands, Options, Result, scatter_dtype, stats_planes
from . import blockwise, fused, regroup
from .spans import size, spans_of


def forward(operands: Operands, options: Options, keep_stats: bool) -> Result:
    if regroup.pays(operands, options):
        return regroup.forward(forward, operands, options, keep_stats)
    spans = spans_of(operands)
    whole = len(spans) == 1 and spans[0].covers(operands)
    if whole and (result := fused.forward(operands, options, spans[0], keep_stats)):
        return result

    lse = operands.q.new_full(operands.lse_shape, -math.inf, dtype=operands.lse_dtype)
    out = operands.q.new_zeros(operands.out_shape, dtype=operands.out_dtype)
    stats: Any = lse.new_zeros((planes, *lse.shape)) if (planes := stats_planes(options, keep_stats)) else None
    if options.max_scores:
        stats[-1] = -math.inf
    with torch.autocast(out.device.type, enabled=False):
        for span in spans:
            if operands.ragged and span.bounds is None:  # The host has read the real lengths.
                sequences = span.sequences.start, span.sequences.stop - 1
                check_bounds(operands, options, sequences, size(span.queries), size(span.keys))
            if not whole and (part := fused.forward(operands, options, span, keep_stats)):
                out[span.batch, span.queries], lse[span.batch, :, span.queries] = part.out, part.lse
                if stats is not None:
                    stats[:, span.batch, :, span.queries] = part.stats
            else:
                blockwise.forward(operands, options, span, Result(out, lse, stats))
    return Result(out, lse, stats)


def backward(operands: Operands, options: Options, inputs: BackwardInputs, bias_grad: bool) -> Gradients:
    if regroup.pays(operands, options):
        return regroup.backward(backward, operands, options, inputs)
    spans = spans_of(operands)
    whole = len(spans) == 1 and spans[0].covers(operands)
    if whole and (gradients := fused.backward(operands, options, spans[0], inputs)):
        return gradients

    wanted = (operands.q, operands.k, operands.v, operands.bias if bias_grad else None, operands.sink_logits)
    dtype = operands.lse_dtype if operands.key_indices is None else scatter_dtype(operands.k.dtype, operands.k.device)
    sums = Gradients._make(None if t is None else t.new_zeros(t.shape, dtype=dtype) for t in wanted)
    with torch.autocast(operands.q.device.type, enabled=False):
        for span in spans:
            if not whole and (part := fused.backward(operands, options, span, inputs)):
                sums.q[span.batch, span.queries] = part.q
                sums.k[span.batch, span.keys], sums.v[span.batch, span.keys] = part.k, part.v
            else:
                blockwise.backward(operands, options, span, inputs, sums)
    return Gradients._make(None if t is None else total.to(t.dtype) for total, t in zip(sums, wanted, strict=True))


def captured_backward(
    operands: Operands, options: Options, inputs: BackwardInputs, slots: tuple[int, ...], sums: list[Tensor]
) -> None:
    with torch.autocast(operands.q.device.type, enabled=False):
        for span in spans_of(operands):
            blockwise.captured_backward(operands, options, span, inputs, dict(zip(slots, sums, strict=True)))
