"""FlashAttention 4's record of a block mask."""

from typing import NamedTuple

from torch import Tensor

from ..._registry import refuse_others

__all__ = ["BlockSparseTensorsTorch"]
__getattr__ = refuse_others(__name__)


class BlockSparseTensorsTorch(NamedTuple):
    """The blocks of keys that each block of queries sees: counts `(B, H, rows)` and indices `(B, H, rows, columns)`.

    With `cu_total_m_blocks` the sequences' rows lie end to end: counts are `(H, rows)`, and indices `(H, entries)`.
    The last three fields only order the original's sums.
    """

    mask_block_cnt: Tensor
    mask_block_idx: Tensor
    full_block_cnt: Tensor | None = None
    full_block_idx: Tensor | None = None
    cu_total_m_blocks: Tensor | None = None
    cu_block_idx_offsets: Tensor | None = None
    block_size: tuple[int, int] | None = None
    dq_write_order: Tensor | None = None
    dq_write_order_full: Tensor | None = None
    spt: bool | None = None
