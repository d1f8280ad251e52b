"""CSR to COO. Each entry searches for its row, so uneven rows cost no more than even ones."""

import triton
import triton.language as tl

FAN_OUT = tl.constexpr(4)  # A level's loads are in flight together, so this halves the latency of a binary search.


@triton.jit
def _row_of(entry: tl.tensor, offsets: tl.tensor, height: int) -> tl.tensor:
    """Return the last row that starts at or before each entry."""
    row, span = tl.zeros(entry.shape, tl.int32), height + tl.zeros((), tl.int32)
    while span > 1:
        span = (span - 1) // FAN_OUT + 1
        passed = tl.zeros(entry.shape, tl.int32)
        for i in tl.static_range(1, FAN_OUT):
            exists = i * span < height - row
            passed += (exists & (tl.load(offsets + row + i * span, exists) <= entry)).to(tl.int32)
        row += passed * span
    return row


@triton.jit
def csr_to_coo(
    coo_rows: tl.tensor, coo_columns: tl.tensor, offsets: tl.tensor, columns: tl.tensor,
    height: int, nnz: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0).to(offsets.dtype.element_ty) * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(columns + entry, entry < nnz)
    tl.store(coo_rows + entry, _row_of(entry, offsets, height), entry < nnz)
    tl.store(coo_columns + entry, column, entry < nnz)
