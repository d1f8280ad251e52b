"""Tile sizes and splits for serving, where reading K and V mostly sets the speed.

The query heads of a group share one tile, so each key is read once, and long rows are split: see split_kv.py.
"""

from typing import Any, NamedTuple

from ...._runtime import Buffer, Device, Plan, cdiv, maximum, minimum, next_power_of_2
from ...common.fill_padding import plan_fill_padding
from ...common.records import Config, Params, RowOutputs, Schedule
from ...common.serving_prologue import plan_serving_prologue
from ...common.split_kv import SHORTEST_SPLIT, Partials, allocate_partials, may_split, split_policy
from ...problem import (
    DECODING_ROWS,
    Operands,
    Options,
    decodes_in_full_waves,
    decoding_rows,
    is_small_decoding,
    most_keys_seen,
)
from .tuning import Tiling

TILING = Tiling(16, 64, 4, 3)
BLOCKS_PER_SM = 2
UNSPLIT_TILING = Tiling(16, 128, 4, 3)  # One such thread block has as many bytes in flight as two of the others.
MAX_UNIFORM_SPLITS = 128
SPLIT_OVERHEAD = 128.0  # keys


class Division(NamedTuple):
    """How a launch's thread blocks find their work."""

    schedule: Any  # a Schedule or a WorkTable
    grid: tuple[int, int]
    partials: Partials | None = None


def tiling_of(operands: Operands, options: Options, device: Device, cfg: Config) -> Tiling:
    if _fills_gpu_unsplit(operands, options, device):
        return UNSPLIT_TILING
    tiling = TILING._replace(tile_outer=next_power_of_2(maximum(decoding_rows(operands, options) or DECODING_ROWS, 16)))
    if cfg.max_padded_dim * operands.q.dtype.itemsize > 512:
        return Tiling(min(tiling.tile_outer, 32), 32, 8, 2)
    # Loads of page ids take pipeline stages of their own, ahead of the keys that they locate.
    return tiling if operands.page_table is None else tiling._replace(stages=2 * tiling.stages - 1)


def _fills_gpu_unsplit(operands: Operands, options: Options, device: Device) -> bool:
    """A combine would then cost more than splitting saves. The tiling needs an H100's shared memory."""
    return device.capability == 90 and decodes_in_full_waves(operands, options, device.multiprocessors)


def divide(
    plan: Plan,
    operands: Operands,
    options: Options,
    params: Params,
    schedule: Schedule,
    results: tuple[Buffer, RowOutputs],
    cfg: Config,
) -> Division:
    """Plan what runs before the main kernel, which includes filling the rows outside every sequence."""
    keys, workers = most_keys_seen(operands, options), BLOCKS_PER_SM * plan.device.multiprocessors
    if may_split(operands, options) and operands.ragged and not is_small_decoding(operands, options):
        policy = split_policy(workers, True, SPLIT_OVERHEAD, cfg)
        table = plan_serving_prologue(plan, policy, *results, params, cfg)
        return Division(table, (schedule.total + policy.slots, 1), allocate_partials(plan, params, policy.slots, cfg))
    plan_fill_padding(plan, params, results[0], row_outputs=results[1])
    splits = 1
    if may_split(operands, options) and not _fills_gpu_unsplit(operands, options, plan.device):
        splits = _uniform_splits(workers // schedule.total, keys, cfg)
    if splits == 1:
        return Division(schedule, (schedule.total, 1))
    return Division(schedule, (schedule.total, splits), allocate_partials(plan, params, schedule.total * splits, cfg))


def _uniform_splits(workers_per_tile: int, keys: int, cfg: Config) -> int:
    """Return as many splits as fill the GPU in one wave, less those that would not shorten the longest."""
    splits = maximum(minimum(workers_per_tile, minimum(cdiv(keys, SHORTEST_SPLIT), MAX_UNIFORM_SPLITS)), 1)
    blocks = cdiv(keys, cfg.tile_inner)
    return cdiv(blocks, cdiv(blocks, splits))
