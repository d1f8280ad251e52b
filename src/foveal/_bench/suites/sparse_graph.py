"""The sparse operators on graphs of up to a million nodes with very uneven degrees, beside PyTorch's indexing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import sparse
from ...sparse import Pattern
from .. import REFERENCE, Case, Implementation, backward

EDGES_PER_NODE = 10
HEADS, DIM = 4, 32


def cases(device: torch.device) -> Iterator[Case]:
    for nodes in (100_000, 1_000_000):
        group = f"{nodes:,} nodes"
        yield Case(
            "build, and first forward and backward", partial(first_use, nodes, device), group=group, timing="wall"
        )
        for name in ("attention", "attention backward", "sddmm", "softmax", "spmm"):
            yield Case(name, partial(implementations, name, nodes, device), group=group, timing="events")


def edges(nodes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Distinct, in no order. The node of rank r has degree near r ** -0.75, both in and out."""
    count = EDGES_PER_NODE * nodes
    ranks = (torch.rand(2, count * 5 // 4, dtype=torch.float64, device=device) ** 4 * nodes).long()
    rows, columns = (torch.randperm(nodes, device=device)[rank] for rank in ranks)
    cells = (rows * nodes + columns).unique()
    cells = cells[torch.randperm(len(cells), device=device)[:count]]
    return cells // nodes, cells % nodes


def first_use(nodes: int, device: torch.device) -> dict[str, Any]:
    rows, columns = edges(nodes, device)
    *qkv, incoming = _normal(4, (1, nodes, HEADS, DIM), device)

    def run() -> Any:
        pattern = Pattern.from_coo(rows, columns, nodes)
        return backward(partial(sparse.attention, pattern=pattern), qkv, incoming).prepare()()

    return {"foveal": run, REFERENCE: backward(partial(_attention, rows, columns), qkv, incoming)}


def implementations(name: str, nodes: int, device: torch.device) -> dict[str, Any]:
    pattern = Pattern.from_coo(*edges(nodes, device), nodes)
    rows, columns = (indices.long() for indices in pattern.to_coo())
    *qkv, incoming = _normal(4, (1, nodes, HEADS, DIM), device)
    a, b = (t[0].transpose(0, 1) for t in qkv[:2])
    (values,) = _normal(1, (HEADS, pattern.nnz), device)
    attentions = partial(sparse.attention, pattern=pattern), partial(_attention, rows, columns)
    calls: dict[str, list[Callable[[], Tensor] | Implementation]] = {
        "attention": [partial(attend, *qkv) for attend in attentions],
        "attention backward": [backward(attend, qkv, incoming) for attend in attentions],
        "sddmm": [partial(sparse.sddmm, a, b, pattern), lambda: (a[:, rows] * b[:, columns]).sum(2)],
        "softmax": [partial(sparse.softmax, values, pattern), lambda: _softmax(values.T.float(), rows, nodes).T],
        "spmm": [
            partial(sparse.spmm, values, pattern, b),
            lambda: _spmm(values.T, rows, columns, qkv[1][0]).transpose(0, 1),
        ],
    }
    return dict(zip(("foveal", "PyTorch"), calls[name], strict=True))


def _normal(count: int, shape: tuple[int, ...], device: torch.device) -> list[Tensor]:
    return [torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in range(count)]


# As graph libraries do it, with a tensor for each edge. Sums over a hub's edges need fp32.
def _attention(rows: Tensor, columns: Tensor, *qkv: Tensor) -> Tensor:
    q, k, v = (t[0].float() for t in qkv)
    scores = (q.index_select(0, rows) * k.index_select(0, columns)).sum(2) * DIM**-0.5
    return _spmm(_softmax(scores, rows, len(q)), rows, columns, v)[None].to(qkv[0].dtype)


def _softmax(scores: Tensor, rows: Tensor, nodes: int) -> Tensor:
    zeros = scores.new_zeros(nodes, HEADS)
    peaks = zeros.scatter_reduce(0, rows[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
    weights = (scores - peaks.index_select(0, rows)).exp()
    return weights / zeros.index_add(0, rows, weights).index_select(0, rows)


def _spmm(values: Tensor, rows: Tensor, columns: Tensor, dense: Tensor) -> Tensor:
    terms = values[..., None].float() * dense.index_select(0, columns)
    return terms.new_zeros(dense.shape).index_add_(0, rows, terms)
