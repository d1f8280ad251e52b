"""The operators in plain PyTorch, a bounded run of entries at a time, in fp32 or better. Every strategy is a gather."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .._structure import Structure

GATHERED_ELEMENTS = 1 << 20  # in each temporary


def sddmm(a: Tensor, b: Tensor, structure: Structure, strategy: str) -> Tensor:
    out = a.new_empty(len(a), structure.nnz)
    for run, rows, columns in _runs(structure, a):
        out[:, run] = _dots(_take(a, rows), _take(b, columns))
    return out


def spmm(values: Tensor, dense: Tensor, structure: Structure) -> Tensor:
    out = _zeros(dense, len(dense), structure.height, dense.shape[2])
    for run, rows, columns in _runs(structure, dense):
        out.index_add_(1, rows, _take(dense, columns).mul_(values[:, run, None]))
    return out.to(dense.dtype)


def softmax(values: Tensor, structure: Structure) -> Tensor:
    rows, wide = structure.kept(_rows), _widened(values)
    largest = _raise_to(_lowest(values, len(values), structure.height), rows, wide)
    weights = (wide - _take(_finite(largest), rows)).exp_()
    totals = torch.zeros_like(largest).index_add_(1, rows, weights)
    return weights.mul_(_take(_reciprocal(totals), rows)).to(values.dtype).contiguous()


def softmax_backward(out: Tensor, grad: Tensor, structure: Structure) -> Tensor:
    rows, wide = structure.kept(_rows), _widened(out)
    means = _zeros(out, len(out), structure.height).index_add_(1, rows, wide * grad)
    return (wide * (grad - _take(means, rows))).to(out.dtype).contiguous()


def attention(
    q: Tensor, k: Tensor, v: Tensor, structure: Structure, scale: float, strategy: str
) -> tuple[Tensor, Tensor]:
    q, k, v = _grouped(k.shape[2], q, k, v)
    largest = _lowest(q, *q.shape[:4])
    for _, rows, columns in _runs(structure, q, v):
        _raise_to(largest, rows, _dots(_take(q, rows), _take(k, columns)) * scale)
    largest = _finite(largest)
    out, totals = _zeros(q, *q.shape[:4], v.shape[4]), torch.zeros_like(largest)
    for _, rows, columns in _runs(structure, q, v):
        weights = (_dots(_take(q, rows), _take(k, columns)) * scale - _take(largest, rows)).exp_()
        totals.index_add_(1, rows, weights)
        out.index_add_(1, rows, weights[..., None] * _take(v, columns))
    stats = torch.stack([largest, _reciprocal(totals)], -1)
    return out.mul_(stats[..., 1:]).flatten(2, 3).to(q.dtype), stats.flatten(2, 3).transpose(1, 2).contiguous()


def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, dout: Tensor,
    structure: Structure, scale: float, strategy: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    q, k, v, out, dout, stats = _grouped(k.shape[2], q, k, v, out, dout, stats.transpose(1, 2))
    dq, dk, dv = (_zeros(t, *t.shape) for t in (q, k, v))
    means = _dots(_widened(out), _widened(dout))
    for _, rows, columns in _runs(structure, q, v):
        queries, keys, douts = _take(q, rows), _take(k, columns), _take(dout, rows)
        largest, reciprocal = _take(stats, rows).unbind(-1)
        weights = (_dots(queries, keys) * scale - largest).exp_() * reciprocal
        dscores = weights * (_dots(douts, _take(v, columns)) - _take(means, rows)) * scale
        dq.index_add_(1, rows, dscores[..., None] * keys)
        dk.index_add_(1, columns, (dscores[..., None] * queries).sum(3, keepdim=True))
        dv.index_add_(1, columns, (weights[..., None] * douts).sum(3, keepdim=True))
    return tuple(grad.flatten(2, 3).to(q.dtype) for grad in (dq, dk, dv))


def _rows(structure: Structure) -> Tensor:
    return structure.rows().long()


def _runs(structure: Structure, *operands: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Runs of entries, with their rows and columns, short enough to gather from `operands` along axis 1."""
    per_entry = max(len(t) * math.prod(t.shape[2:]) for t in operands)
    step = max(GATHERED_ELEMENTS // max(per_entry, 1), 1)
    rows = structure.kept(_rows)
    for start in range(0, structure.nnz, step):
        run = slice(start, start + step)
        yield run, rows[run], structure.columns[run].long()


def _grouped(kv_heads: int, *tensors: Tensor) -> list[Tensor]:
    """As `(batch, length, kv heads, heads for each, dim)`, so that K and V broadcast against Q."""
    return [t.unflatten(2, (kv_heads, t.shape[2] // max(kv_heads, 1))) for t in tensors]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _take(tensor: Tensor, indices: Tensor) -> Tensor:
    return _widened(tensor.index_select(1, indices))


def _dots(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1)


def _zeros(like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _lowest(like: Tensor, *shape: int) -> Tensor:
    return _zeros(like, *shape).fill_(-math.inf)


def _raise_to(largest: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    index = rows.view(1, -1, *[1] * (values.ndim - 2)).expand_as(values)
    return largest.scatter_reduce_(1, index, values, "amax")


def _finite(largest: Tensor) -> Tensor:
    return largest.masked_fill(largest == -math.inf, 0)


def _reciprocal(totals: Tensor) -> Tensor:
    return totals.reciprocal().masked_fill(totals == 0, 0)
