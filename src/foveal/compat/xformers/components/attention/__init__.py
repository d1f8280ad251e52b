"""Attention masks, dense and sparse."""

from torch import Tensor

from ...._registry import refuse_others
from ._sputnik_sparse import SparseCS
from .attention_mask import AttentionMask

__all__ = ["AttentionMask", "SparseCS", "maybe_sparsify", "sparsify"]
__getattr__ = refuse_others(__name__)

_DENSEST = 0.30


def sparsify(matrix: Tensor) -> SparseCS:
    return SparseCS(matrix)


def maybe_sparsify(matrix: Tensor) -> SparseCS | AttentionMask:
    if matrix.count_nonzero().item() / max(matrix.numel(), 1) > _DENSEST:
        return AttentionMask.from_bool(matrix.bool())
    return sparsify(matrix)
