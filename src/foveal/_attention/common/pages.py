"""Look up keys in a page table. A key whose page does not exist is not seen."""

import triton
import triton.language as tl

from .mask import within_reach
from .records import Params, SeqlenParams
from .seqlen import SeqlenInfo

ENTRIES_PER_STEP = tl.constexpr(4096)


@triton.jit
def load_page(
    key: tl.tensor, wanted: tl.tensor, seqlen: SeqlenInfo, seqlens: SeqlenParams, cfg: tl.constexpr
) -> tl.tensor:
    """Return the table's entry for each key, shaped as `key`. It is -1 past the sequence's end, or if not `wanted`."""
    table, number = seqlens.page_table, (seqlen.k_start + key).to(tl.uint32) // cfg.page_size
    entries = table.base + seqlen.seq_idx * table.stride + number * table.column_stride
    return tl.load(entries, wanted & (key < seqlen.k_length), -1)


@triton.jit
def row_in_page(key: tl.tensor, seqlen: SeqlenInfo, cfg: tl.constexpr) -> tl.tensor:
    return ((seqlen.k_start + key).to(tl.uint32) % cfg.page_size).to(tl.int32)


@triton.jit
def page_exists(page: tl.tensor, seqlens: SeqlenParams) -> tl.tensor:
    return (page >= 0) & (page < seqlens.k_batches)


@triton.jit
def lacks_pages(seqlen: SeqlenInfo, params: Params, cfg: tl.constexpr) -> tl.tensor:
    """Return whether any page that the sequence's queries reach does not exist."""
    lacking = tl.zeros([ENTRIES_PER_STEP], tl.int1)
    offset = row_in_page(seqlen.k_start * 0, seqlen, cfg)
    for first in tl.range(0, tl.cdiv(offset + seqlen.k_length, cfg.page_size), ENTRIES_PER_STEP, loop_unroll_factor=2):
        number = first + tl.arange(0, ENTRIES_PER_STEP)
        start = tl.minimum(number, tl.cdiv(params.seqlens.keys, cfg.page_size)) * cfg.page_size - offset
        first_key, last_key = tl.maximum(start, 0), start + cfg.page_size - 1
        reached = within_reach(first_key, seqlen, params.local) | within_reach(last_key, seqlen, params.local)
        reached &= first_key < seqlen.k_length
        lacking |= reached & ~page_exists(load_page(first_key, reached, seqlen, params.seqlens, cfg), params.seqlens)
    return tl.max(lacking.to(tl.int32), 0)
