"""The indexer in PyTorch, for any device and for fp64. It takes one sequence, and a slab of its queries, at a time."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._attention.backends.torch.spans import pieces, real_tokens, shifted, size
from .._attention.problem import Operands
from .problem import Choice, Rule, Softmax, choice_like, score_dtype

SLAB = 1 << 21  # elements in the largest temporary tensor, unless one query needs more


class Sequence(NamedTuple):
    batch: int  # of q
    queries: slice  # positions in the tensors
    keys: tuple[int, slice]  # likewise, with their batch
    k: Tensor  # (keys, heads, dim)
    present: Tensor  # False for the keys whose page does not exist

    def slabs(self, per_query: int) -> Iterator[tuple[int, slice]]:
        return ((self.batch, queries) for queries in pieces(self.queries, max(SLAB // per_query, 1)))

    def diagonal(self, queries: slice) -> slice:
        """Return the last key that each of these queries sees under the causal rule."""
        return shifted(queries, len(self.k) - self.queries.stop)

    def positions(self, positions: slice) -> Tensor:
        return torch.arange(positions.start, positions.stop, device=self.k.device)

    def gathered(self, keys: Tensor, seen: Tensor) -> Tensor:
        """Return the rows of K at `keys`, which is `(queries, heads or 1, n)`, with zeros for those not `seen`."""
        heads = self.positions(slice(0, self.k.shape[1]))[:, None]
        rows = self.k[keys.where(seen, 0), heads].masked_fill_(~seen[..., None], 0)
        return rows.to(score_dtype(rows.dtype))


def _sequences(operands: Operands) -> Iterator[Sequence]:
    """Yield the sequences that have both queries and keys. Their lengths are read on the host."""
    count, k, table = operands.sequences, operands.k, operands.page_table
    of_queries = real_tokens(count, operands.q.shape[1], operands.cu_seqlens_q, None, operands.q_lengths)
    of_keys = real_tokens(count, operands.key_positions, operands.cu_seqlens_k, operands.k_start, operands.k_lengths)
    for index, bounds in enumerate(torch.stack([*of_queries, *of_keys], 1).tolist()):
        queries, keys = slice(*bounds[:2]), slice(*bounds[2:])
        if size(queries) == 0 or size(keys) == 0:
            continue
        place = (index if operands.cu_seqlens_k is None else 0, keys)
        if table is None:
            rows, present = k[place], k.new_ones(size(keys), dtype=torch.bool)
        else:
            positions = torch.arange(keys.start, keys.stop, device=k.device)
            pages = table[index, positions // k.shape[1]]
            present = (pages >= 0) & (pages < len(k))
            rows = k[pages.where(present, 0), positions % k.shape[1]]
        yield Sequence(index if operands.cu_seqlens_q is None else 0, queries, place, rows, present)


def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(operands: Operands, *args: Any) -> Any:
        with torch.autocast(operands.q.device.type, enabled=False):
            return function(operands, *args)

    return run


def _by_list(tensor: Tensor, operands: Operands) -> Tensor:
    """Split the heads, on the second axis, by the head of K that they meet.

    The result is contiguous, since BLAS rounds other layouts differently.
    """
    return tensor.to(score_dtype(operands.q.dtype)).contiguous().unflatten(1, (operands.k.shape[2], -1))


@_without_autocast
def select(operands: Operands, rule: Rule, count: int, with_scores: bool) -> Choice:
    q, block = operands.q, rule.key_block
    blanks = zip(choice_like(operands, rule, count, with_scores), (-1, -math.inf, -1), strict=True)
    choice = Choice(*(q.new_full(shape, blank, dtype=dtype) for (shape, dtype), blank in blanks))
    for sequence in _sequences(operands):
        k = sequence.k.to(score_dtype(q.dtype)).contiguous()
        present = sequence.present if rule.key_mask is None else sequence.present & rule.key_mask[sequence.keys]
        for rows in sequence.slabs(q.shape[2] * len(k)):
            length = sequence.diagonal(rows[1]).stop if rule.causal else len(k)
            if length <= 0:
                continue
            first, stop = _key_range(sequence, rows, rule)
            key = sequence.positions(slice(0, length))
            visible = (key >= first) & (key < stop) & present[:length]
            scores = _scores(operands, rule, rows, k[:length]).masked_fill_(~visible, -math.inf)
            best = None
            if block > 1:
                width = min(block, length)
                scores, best = pad(scores, (0, -length % width), value=-math.inf).unflatten(2, (-1, width)).max(3)
            is_local = key[: scores.shape[2]] > (stop - 1) // block - rule.local_blocks
            indices = _largest(_ranks(scores, is_local), count)
            missing, places = indices < 0, indices.clamp_min(0)
            choice.indices[rows] = indices
            if with_scores:
                choice.scores[rows] = scores.gather(2, places).masked_fill_(missing, -math.inf)
            if with_scores and best is not None:
                choice.best_keys[rows] = (places * block + best.gather(2, places)).masked_fill_(missing, -1)
    return choice


def _key_range(sequence: Sequence, rows: tuple[int, slice], rule: Rule) -> tuple[Any, Tensor]:
    """Return each query's first visible key and the one after its last, to broadcast against the scores."""
    stop = sequence.positions(sequence.diagonal(rows[1])) + 1
    if not rule.causal:
        stop.fill_(len(sequence.k))
    if rule.stop is not None:
        stop = stop.minimum(rule.stop[rows])
    return 0 if rule.first is None else rule.first[rows].view(-1, 1, 1), stop.view(-1, 1, 1)


def _scores(operands: Operands, rule: Rule, rows: tuple[int, slice], k: Tensor) -> Tensor:
    """Return `(queries, lists, keys)`."""
    products = torch.einsum("qlhd,kld->qlhk", _by_list(operands.q[rows], operands), k)
    if rule.relu:
        products.relu_()
    if rule.weights is not None:
        products *= _by_list(rule.weights[rows], operands)[..., None]
    return products.sum(2)


def _ranks(scores: Tensor, is_local: Tensor) -> Tensor:
    """Return integers in the order of the scores. Local blocks come before NaN, and that before any number."""
    limits = torch.iinfo(dtype := torch.int64 if scores.dtype == torch.float64 else torch.int32)
    magnitudes = scores.abs().view(dtype)
    ranks = magnitudes.where(scores >= 0, -magnitudes).masked_fill_(scores.isnan(), limits.max - 1)
    return ranks.masked_fill_(is_local, limits.max).masked_fill_(scores == -math.inf, limits.min)


def _largest(ranks: Tensor, count: int) -> Tensor:
    """Return the places of each row's largest ranks, in rising order. `topk` alone would break ties in any way."""
    threshold = ranks.topk(min(count, ranks.shape[2]), sorted=False).values.amin(2, keepdim=True)
    above, ties = ranks > threshold, (ranks == threshold) & (ranks != torch.iinfo(ranks.dtype).min)
    taken = above | (ties & (ties.cumsum(2) <= count - above.sum(2, keepdim=True)))
    slots = torch.where(taken, taken.cumsum(2) - 1, count)
    columns = torch.arange(ranks.shape[2], device=ranks.device).expand_as(slots)
    return slots.new_full((*slots.shape[:2], count + 1), -1).scatter_(2, slots, columns)[..., :count]


@_without_autocast
def backward(operands: Operands, rule: Rule, keys: Tensor, dscores: Tensor, dk: Tensor) -> tuple[Tensor, Tensor]:
    """Add to `dk`, and return the gradients of Q and the weights."""
    q, (lists, dim) = operands.q, operands.k.shape[2:]
    dq, dweights = q.new_zeros(q.shape), (q if rule.weights is None else rule.weights).new_zeros(q.shape[:3])
    for sequence in _sequences(operands):
        heads = sequence.positions(slice(0, lists))[:, None]
        for rows in sequence.slabs(keys.shape[3] * max(lists * dim, q.shape[2])):
            seen = (keys[rows] >= 0) & (keys[rows] < len(sequence.k))
            idle = ~seen.any(2)[..., None, None]
            k, queries = sequence.gathered(keys[rows], seen), _by_list(q[rows], operands).masked_fill(idle, 0)
            products = queries @ k.mT
            dproducts = dscores[rows].where(seen, 0)[:, :, None].expand_as(products)
            if rule.relu:
                dproducts = dproducts.where(products > 0, 0)
            dweights[rows] = (dproducts * products).sum(3).flatten(1)
            if rule.weights is not None:
                dproducts = dproducts * _by_list(rule.weights[rows], operands)[..., None].masked_fill(idle, 0)
            dq[rows] = (dproducts @ k).flatten(1, 2)
            places = (keys[rows].where(seen, 0) * lists + heads).flatten()
            terms = (dproducts.mT @ queries).masked_fill_(~seen[..., None], 0)
            dk[sequence.keys].view(-1, dim).index_add_(0, places, terms.reshape(-1, dim).to(dk.dtype))
    return dq, dweights


@_without_autocast
def weigh(operands: Operands, softmax: Softmax) -> Tensor:
    q, (lists, entries) = operands.q, softmax.key_indices.shape[2:]
    result = q.new_zeros(softmax.key_indices.shape, dtype=score_dtype(q.dtype))
    for sequence in _sequences(operands):
        length = len(sequence.k)
        offsets = sequence.positions(slice(0, min(softmax.key_block, length)))
        for rows in sequence.slabs(entries * len(offsets) * max(sequence.k[0].numel(), q.shape[2])):
            indices = softmax.key_indices[rows].long().clamp(-1, length)
            keys = (indices[..., None] * softmax.key_block + offsets).flatten(2)
            seen = (keys >= 0) & (keys < length) & sequence.present[keys.clamp(0, length - 1)]
            if softmax.causal:
                seen &= keys <= sequence.positions(sequence.diagonal(rows[1])).view(-1, 1, 1)
            scores = (_by_list(q[rows], operands) @ sequence.gathered(keys, seen).mT).mul_(softmax.scale)
            if softmax.softcap:
                scores.div_(softmax.softcap).tanh_().mul_(softmax.softcap)
            lse = _by_list(softmax.lse[rows[0], :, rows[1]].T, operands)[..., None]
            probs = scores.sub_(lse).exp_().masked_fill_(~seen[:, :, None] | lse.isinf(), 0)
            result[rows] = probs.reshape(len(probs), lists, -1, entries, len(offsets)).sum(4).mean(2)
    return result
