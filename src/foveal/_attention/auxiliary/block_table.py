"""A block mask's indices, turned into a table with a byte for each block, which any tiling can look up."""

import torch
import triton
import triton.language as tl

from ..._runtime import Int64, Plan, cdiv
from ..common.mask import EMPTY, PARTIAL
from ..common.params import captured_array
from ..common.records import BlockTable, Params
from ..problem import Operands, Options

TABLE_LANES = tl.constexpr(256)  # the entries of the table that are written at once


@triton.jit
def fill_block_table(table: BlockTable, lists: tl.tuple) -> None:
    """Write one row. `lists` holds the counts and the indices of the partial blocks, and perhaps of the full ones."""
    heads, number = lists[0].sizes[1], tl.program_id(0)
    place = (number // table.rows // heads, number // table.rows % heads, number % table.rows)
    row, lanes = table.base + number.to(tl.int64) * table.columns, tl.arange(0, TABLE_LANES)
    for first in range(0, table.columns, TABLE_LANES):
        tl.store(row + first + lanes, EMPTY, first + lanes < table.columns)
    for i in tl.static_range(len(lists) // 2):
        tl.debug_barrier()
        indices = lists[2 * i + 1]
        count = tl.minimum(tl.load(_at(lists[2 * i], place)), indices.sizes[3]).to(tl.int32)
        for first in range(0, count, TABLE_LANES):
            columns = tl.load(_at(indices, place) + (first + lanes) * indices.strides[3], first + lanes < count, -1)
            tl.store(row + columns, PARTIAL + i, (columns >= 0) & (columns < table.columns))


@triton.jit
def _at(array: tl.tuple, place: tl.tuple) -> tl.tensor:
    return array.base + place[0] * array.strides[0] + place[1] * array.strides[1] + place[2] * array.strides[2]


def plan_block_table(plan: Plan, operands: Operands, options: Options, params: Params) -> Params:
    """Return `params` with the table, if there is a block mask. It is made in each call, so it is never stale."""
    if operands.block_mask is None:
        return params
    (batch, heads, rows), (_, block_keys, keys) = operands.block_mask[0].shape, options.block_shape
    columns = cdiv(keys, block_keys)
    states = plan.empty((batch, heads, rows, columns), torch.int8)
    table = BlockTable(states, Int64(states.strides[0]), Int64(states.strides[1]), rows, columns)
    plan.launch(fill_block_table, (batch * heads * rows,), table, tuple(map(captured_array, operands.block_mask)))
    return params._replace(block_table=table)
