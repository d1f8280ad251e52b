"""Tile sizes and splits for decoding, where there are so few queries that reading K and V sets the speed.

The query heads of a group share one tile, so each key is read once. If there are too few tiles to fill the GPU, each
one's keys are split over several thread blocks: see split_kv.py.
"""

from ...._runtime import Plan, cdiv, maximum, minimum, next_power_of_2
from ...common.records import Config
from ...common.split_kv import Partials, allocate_partials
from ...problem import Operands, Options
from .tuning import Tiling

TILING = Tiling(16, 64, 4, 3)
BLOCKS_PER_SM = 2
MIN_SPLIT = 128  # keys
MAX_SPLITS = 128


def tiling_of(operands: Operands, cfg: Config, rows: int) -> Tiling:
    tiling = TILING._replace(tile_outer=next_power_of_2(maximum(rows, 16)))
    if cfg.max_padded_dim * operands.q.dtype.itemsize > 512:
        return Tiling(min(tiling.tile_outer, 32), 32, 8, 2)
    # Loads of page ids take pipeline stages of their own, ahead of the keys that they locate.
    return tiling if operands.page_table is None else tiling._replace(stages=2 * tiling.stages - 1)


def plan_splits(plan: Plan, operands: Operands, options: Options, work_tiles: int, cfg: Config) -> Partials | None:
    """Choose as many splits as fill the GPU in one wave, and allocate their partials. Return None for one split."""
    keys = operands.key_positions
    if options.left >= 0 and options.right >= 0:
        keys = minimum(keys, options.left + options.right + options.sink_tokens + 1)
    most = minimum(cdiv(keys, MIN_SPLIT), MAX_SPLITS)
    splits = maximum(minimum(BLOCKS_PER_SM * plan.device.multiprocessors // work_tiles, most), 1)
    blocks = cdiv(keys, cfg.tile_inner)
    splits = cdiv(blocks, cdiv(blocks, splits))  # Drop the splits that rounding would leave empty.
    if splits == 1:
        return None
    return allocate_partials(plan, operands, cfg, splits=splits, min_blocks=cdiv(MIN_SPLIT, cfg.tile_inner))
