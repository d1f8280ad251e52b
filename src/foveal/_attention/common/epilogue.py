"""Store the forward pass's results from registers: the output, the LSE and what the backward pass needs."""

import triton
import triton.language as tl

from . import tiles
from .records import Params, RowOutputs, View
from .seqlen import SeqlenInfo


@triton.jit
def row_index(query: tl.tensor, head: tl.tensor, seqlen: SeqlenInfo, params: Params) -> tl.tensor:
    """Return each query's offset in a contiguous (B, H, Lq) tensor."""
    return (seqlen.q_batch.to(tl.int64) * params.heads + head) * params.seqlens.queries + seqlen.q_start + query


@triton.jit
def scale_or_zero(values: tl.tensor, row_scale: tl.tensor) -> tl.tensor:
    """Multiply, but give zero where the factor is zero: a row that saw no key may have accumulated 0 * NaN."""
    return tl.where(row_scale == 0, 0.0, values * row_scale)


@triton.jit
def keeps_stats(row_outputs: RowOutputs) -> tl.tensor:
    return row_outputs.row_max.to(tl.int64) != row_outputs.lse.to(tl.int64)


@triton.jit
def store_row_outputs(
    row_outputs: RowOutputs,
    row_values: RowOutputs,
    query: tl.tensor,
    head: tl.tensor,
    seqlen: SeqlenInfo,
    params: Params,
) -> None:
    """Store (M,) values for the rows that lie inside the sequence."""
    index, valid = row_index(query, head, seqlen, params), query < seqlen.q_length
    tl.store(row_outputs.lse + index, row_values.lse, valid)
    if row_outputs.max_score is not None:
        tl.store(row_outputs.max_score + index, row_values.max_score, valid)
    if keeps_stats(row_outputs):
        tl.store(row_outputs.row_max + index, row_values.row_max, valid)
        tl.store(row_outputs.log_sum + index, row_values.log_sum, valid)


@triton.jit
def store_output(
    out: View,
    acc_o: tl.tuple,
    row_scale: tl.tensor,
    query: tl.tensor,
    head: tl.tensor,
    seqlen: SeqlenInfo,
    cfg: tl.constexpr,
) -> None:
    """Scale an (M, v_dim) tile by the (M,) `row_scale`, and store the rows that lie inside the sequence."""
    rows = tiles.row_pointers(out, seqlen.q_batch, head, seqlen.q_start, query)
    tile: tl.tuple = ()
    for i in tl.static_range(len(acc_o)):
        tile += (scale_or_zero(acc_o[i], row_scale[:, None]),)
    tiles.store(rows, query < seqlen.q_length, tile, cfg.v_dim_chunks, cfg.v_dim)
