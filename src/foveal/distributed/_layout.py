"""Which tokens each rank holds.

A sequence is cut into twice as many pieces as there are ranks, and rank r holds the r-th from each end. Under the
causal rule an early piece has little work and a late one much, so at every step every rank has the same amount.
"""

from typing import NamedTuple


class Layout(NamedTuple):
    length: int
    ranks: int

    def pieces(self, rank: int) -> tuple[slice, slice]:
        return self._piece(rank), self._piece(2 * self.ranks - 1 - rank)

    def early_tokens(self, rank: int) -> int:
        early, _ = self.pieces(rank)
        return early.stop - early.start

    def tokens(self, rank: int) -> int:
        early, late = self.pieces(rank)
        return early.stop - early.start + late.stop - late.start

    def _piece(self, index: int) -> slice:
        return slice(index * self.length // (2 * self.ranks), (index + 1) * self.length // (2 * self.ranks))
