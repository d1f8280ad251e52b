"""A model of the forward kernel's time on an H100, which chooses the tiles for short rows and for few waves.

A call runs in waves of tiles. Each tile takes a fixed time, and a time for each block of keys that it visits. Large
tiles visit a key faster, but they leave more rows empty and mask more scores. Small thread blocks that share an SM hide
each other's fixed time. But each of them loads the keys anew, and TMA is slow on a head that it has to pad.

The times are a least-squares fit to calls of 64 to 2,048 tokens: full, causal, windowed, packed and cross-attention.
Those of `Tiling(2, 128)` up to dim 64, and of the loads, are estimates from fewer calls.
"""

import functools
from typing import NamedTuple

from ...._runtime import Device, cdiv, minimum
from ...heuristics import longest_rows
from ...problem import UNBOUNDED, Operands, Options


class Tiling(NamedTuple):
    warpgroups: int  # consumers, of 64 rows each
    keys: int  # of a block
    blocks_per_sm: int = 1


class Cost(NamedTuple):
    """What one wave takes, in nanoseconds."""

    fixed: int
    step: int


# By the largest padded head dim that an entry serves.
COSTS = {
    32: {Tiling(1, 64, 3): Cost(1590, 625), Tiling(2, 128): Cost(1900, 890), Tiling(3, 128): Cost(3020, 1150)},
    64: {Tiling(1, 64, 3): Cost(2300, 680), Tiling(2, 128): Cost(2100, 1000), Tiling(3, 128): Cost(2970, 1270)},
    96: {Tiling(1, 64, 2): Cost(2520, 620), Tiling(2, 64): Cost(1990, 665), Tiling(3, 64): Cost(3010, 805),
         Tiling(2, 128): Cost(2560, 1145)},
    128: {Tiling(1, 64, 2): Cost(3230, 680), Tiling(2, 64): Cost(2950, 620), Tiling(2, 128): Cost(3160, 1195)},
    192: {Tiling(1, 64): Cost(2180, 510), Tiling(2, 64): Cost(3680, 880)},
    256: {Tiling(1, 64): Cost(3330, 715), Tiling(2, 64): Cost(6610, 1060)},
}  # fmt: skip
# The picoseconds in which TMA loads a channel of K and of V, if a padded head is a multiple of 32 bytes, or is not.
ALIGNED_LOAD, UNALIGNED_LOAD = 63, 108
LOAD_OVERHEAD = 16  # channels


def fastest_tiling(padded_dim: int, pack_gqa: int, operands: Operands, options: Options, device: Device) -> Tiling:
    load = _picoseconds_to_load_a_key(int(operands.k.shape[3]), padded_dim)
    costs = next(entry for widest, entry in COSTS.items() if padded_dim <= widest)

    def time(tiling: Tiling) -> int:
        tokens, (fixed, step) = 64 * tiling.warpgroups // pack_gqa, costs[tiling]
        step = max(step, tiling.blocks_per_sm * tiling.keys * load // 1000)
        tiles = _tiles_of_a_head(tokens, operands) * (operands.q.shape[2] // pack_gqa)
        waves = cdiv(tiles, tiling.blocks_per_sm * device.multiprocessors)
        return waves * (fixed + step * _keys_visited(tokens, tiling.keys, operands, options) // tiling.keys)

    # A plan holds for the sizes that answer each comparison alike, so the losers are not compared with each other.
    times = {tiling: time(tiling) for tiling in costs}
    least = functools.reduce(minimum, times.values())
    return next(tiling for tiling in costs if times[tiling] == least)


def _picoseconds_to_load_a_key(dim: int, padded_dim: int) -> int:
    """Return 0 for a head that needs no padding, whose loads the steps' own times include."""
    if dim % 32 == 0:
        return 0
    return (padded_dim + LOAD_OVERHEAD) * (UNALIGNED_LOAD if dim % 16 else ALIGNED_LOAD)


def _tiles_of_a_head(tokens: int, operands: Operands) -> int:
    """The last tile of a packed sequence is half full on average."""
    if operands.cu_seqlens_q is None:
        return operands.sequences * cdiv(operands.q.shape[1], tokens)
    return operands.q.shape[1] // tokens + operands.sequences // 2


def _keys_visited(tokens: int, block: int, operands: Operands, options: Options) -> int:
    """Estimate the keys in the blocks that an average tile visits."""
    queries, keys = (longest_rows(operands, options, kv_outer) for kv_outer in (False, True))
    if operands.cu_seqlens_k is not None:
        keys = (keys + operands.key_positions // operands.sequences) // 2
    visited = cdiv(keys, block) * block
    if options.right == UNBOUNDED:
        return visited
    diagonal = cdiv(tokens + options.right, block) * block
    visited = minimum(visited, visited + (diagonal - minimum(queries, visited)) // 2)
    return visited if options.left == UNBOUNDED else minimum(visited, cdiv(options.left, block) * block + diagonal)
