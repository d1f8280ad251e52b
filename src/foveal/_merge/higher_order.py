"""Merging's tangents and gradients in PyTorch's operators, which can be differentiated in their turn.

With w for each chunk's share of a row, and a prime for a tangent:

    lse' = sum(w l')        out' = sum(w o' + w (l' - lse') o)
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .problem import by_token, length_axis


def tangents(
    outs: Sequence[Tensor],
    lses: Sequence[Tensor],
    out_tangents: Sequence[Tensor | None],
    lse_tangents: Sequence[Tensor | None],
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    weights = _weights(lses, outs[0].dtype, out_dtype)
    moves = [
        torch.zeros_like(w) if t is None else _unless_empty(t, w) for w, t in zip(weights, lse_tangents, strict=True)
    ]
    lse_tangent = _total([weight * move for weight, move in zip(weights, moves, strict=True)])
    total = weights[0].new_zeros(())
    for out, out_tangent, weight, move in zip(outs, out_tangents, weights, moves, strict=True):
        share = by_token(weight)
        total = total + share * by_token(move - lse_tangent) * _unless_empty(out, share)
        if out_tangent is not None:
            total = total + share * _unless_empty(out_tangent, share)
    return total.to(out_dtype), lse_tangent.to(lses[0].dtype)


def gradients(
    outs: Sequence[Tensor], lses: Sequence[Tensor], dout: Tensor, dlse: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    weights = _weights(lses, outs[0].dtype, dout.dtype)
    douts, dweights = [], []
    for out, weight in zip(outs, weights, strict=True):
        share = by_token(weight)
        incoming = _unless_empty(dout, share)
        douts.append((share * incoming).to(out.dtype))
        dweights.append((incoming * _unless_empty(out, share)).sum(-1).movedim(length_axis(out.ndim), -1))
    pairs = list(zip(weights, dweights, strict=True))
    delta = _total([weight * dweight for weight, dweight in pairs])
    delta = delta if dlse is None else delta - dlse
    return douts, [(weight * _unless_empty(dweight - delta, weight)).to(lses[0].dtype) for weight, dweight in pairs]


def _weights(lses: Sequence[Tensor], *dtypes: torch.dtype) -> tuple[Tensor, ...]:
    """A row that is empty in every chunk gets finite logits, or its derivatives would be NaN."""
    stacked = torch.stack(tuple(lses)).to(
        functools.reduce(torch.promote_types, (lses[0].dtype, torch.float32, *dtypes))
    )
    empty = stacked.isinf()
    logits = stacked.masked_fill(empty, -math.inf).masked_fill(empty.all(0), 0)
    return logits.softmax(0).masked_fill(empty, 0).unbind()


def _unless_empty(tensor: Tensor, weight: Tensor) -> Tensor:
    return torch.where(weight == 0, 0, tensor).to(weight.dtype)


def _total(terms: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)
