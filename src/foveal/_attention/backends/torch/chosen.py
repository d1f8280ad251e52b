"""A block of queries that each have keys of their own, gathered by `key_indices`.

Here `keys` is a slice of the lists, with each index spread over its `key_block` keys. A tile of K or V is
`(batch, kv heads, rows, columns, dim)`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import Operands, Options, listed_keys
from . import tiles
from .spans import Span, may_read, pieces, size
from .tiles import Block, broadcast_part


def blocks_of(operands: Operands, options: Options, span: Span) -> Iterator[Block]:
    tile = tiles.CPU_TILE if operands.q.is_cpu else tiles.GPU_TILE
    heads, kv_heads, dim = operands.q.shape[2], operands.k.shape[2], max(operands.k.shape[3], operands.v.shape[3])
    width = max(min(listed_keys(operands, options), tile.keys), 1)
    rows = max(tile.scores // max(heads * width, heads * dim, kv_heads * width * dim), 1)
    for part in span.split(max(rows // size(span.queries), 1)):
        for queries in pieces(span.queries, rows):
            yield ChosenBlock(operands, options, part, queries, width)


class _Listed(NamedTuple):
    """A tile's keys. Each field is `(batch, 1 or kv heads, rows, columns)`, or broadcasts to that."""

    positions: Tensor  # as a mask's columns count them
    batch: Tensor  # or page
    row: Tensor
    hidden: Tensor  # by its index, its page or its position; the other fields then hold some key that exists


class ChosenBlock(Block):
    _tile: _Listed  # that of the `keys` which `tiles` yielded last

    def load_keys(self, tensor: Tensor, descale: Tensor | None, keys: slice) -> Tensor:
        tile = tensor[self._tile.batch, self._tile.row, self._kv_heads].to(self.dtype)
        if descale is not None:
            tile.mul_(descale[self.span.sequences, :, None, None, None])
        return tile.masked_fill_(self._tile.hidden[..., None], 0)

    def product(self, rows: Tensor, shared: Tensor) -> Tensor:
        return (self._by_list(rows) @ shared).transpose(2, 3).flatten(1, 2).contiguous()

    def add_key_gradient(self, total: Tensor, keys: slice, weights: Tensor, rows: Tensor, factor: float = 1) -> None:
        terms = self._by_list(weights * factor).mT @ self._by_list(rows)
        terms.masked_fill_(self._tile.hidden[..., None], 0)
        index = (self._tile.batch * total.shape[1] + self._tile.row) * total.shape[2] + self._kv_heads
        _add_rows(total.flatten(0, 2), index.flatten(), terms.flatten(0, 3))

    def add_bias_gradient(self, total: Tensor, keys: slice, dscores: Tensor) -> None:
        batch, heads = self._positions(self.span.batch), self._positions(slice(0, dscores.shape[1]))
        places = batch[:, None, None, None], heads[:, None, None], self._positions(self.queries)[:, None]
        index = torch.zeros_like(dscores, dtype=torch.int64)
        for place, extent, stride in zip((*places, self._columns(keys)), total.shape, total.stride(), strict=True):
            index += place * (stride if extent > 1 else 0)
        _add_rows(total.flatten(), index.flatten(), dscores.masked_fill(self._by_head(self._tile.hidden), 0).flatten())

    def _stretches(self) -> list[slice]:
        entries = self._lists.shape[3] if size(self.span.keys) else 0
        if entries and may_read(self._lists):  # Lists are filled up with -1 at their ends.
            entries = len((self._lists >= 0).any(dim=(0, 1, 2)).flip(0).cumsum(0).nonzero())
        return [slice(0, entries * self.options.key_block)]

    def _hidden_by_position(self, keys: slice) -> Tensor:
        """Look up a tile's keys, and return which of them its heads do not see."""
        operands, block, slots = self.operands, self.options.key_block, self._positions(keys)
        index = self._lists[..., slots // block].long().clamp(-1, operands.key_positions)
        positions = self.k_start + index * block + slots % block
        hidden = (index < 0) | (positions >= self.k_end)
        positions = positions.where(~hidden, self.span.keys.start)
        batch, row = self._positions(self.span.key_batch(operands))[:, None, None, None], positions
        if operands.page_table is not None:
            batch, row = operands.page_table[batch, row // operands.k.shape[1]], row % operands.k.shape[1]
        elif operands.cache_rows is not None:
            batch = operands.cache_rows[batch]
        hidden = hidden | (batch < 0) | (batch >= operands.k.shape[0])
        self._tile = _Listed(positions, batch.long().clamp(0, operands.k.shape[0] - 1), row, hidden)
        self._tile = self._tile._replace(hidden=hidden | self._out_of_range(keys)[:, :: self._group])
        return self._by_head(self._tile.hidden)

    def _entries(self, grid: Tensor, keys: slice) -> Tensor:
        grid = broadcast_part(grid, *self.rows)
        return grid if grid.shape[3] == 1 else grid.take_along_dim(self._columns(keys), 3)

    def _key_positions(self, keys: slice) -> Tensor:
        return self._by_head(self._tile.positions)

    _columns = _key_positions

    @property
    def _lists(self) -> Tensor:
        return self.operands.key_indices[self.span.batch, self.queries].transpose(1, 2)

    @property
    def _group(self) -> int:
        return self.operands.q.shape[2] // self.operands.k.shape[2]

    @property
    def _kv_heads(self) -> Tensor:
        return self._positions(slice(0, self.operands.k.shape[2]))[:, None, None]

    def _by_head(self, by_list: Tensor) -> Tensor:
        return by_list if by_list.shape[1] == 1 else by_list.repeat_interleave(self._group, 1)

    def _by_list(self, rows: Tensor) -> Tensor:
        """Return `(batch, kv heads, rows, group, columns)`: the heads that share a query's keys form one matrix."""
        return rows.unflatten(1, (self.operands.k.shape[2], self._group)).transpose(2, 3)


def _add_rows(total: Tensor, index: Tensor, terms: Tensor) -> None:
    """Add `terms` to `total[index]`, by whichever operator sums repeated rows in a fixed order on this device."""
    terms = terms.to(total.dtype)
    if total.is_cpu:
        total.index_add_(0, index, terms)
    else:
        total.index_put_((index,), terms, accumulate=True)
