"""A sparse call, normalised."""

from typing import Any, NamedTuple

from .._runtime import features_of


class SparseCall(NamedTuple):
    """What a backend is asked whether it can run."""

    operands: tuple[Any, ...]
    nnz: int
    head_dims: tuple[int, ...]  # of attention; empty for the other operators
    tiles: bool = False  # the caller asks for that strategy

    @property
    def features(self) -> frozenset[str]:
        return features_of(self)

    @property
    def is_empty(self) -> bool:
        return self.nnz == 0 or any(0 in operand.shape for operand in self.operands)
