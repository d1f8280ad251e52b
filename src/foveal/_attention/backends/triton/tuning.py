"""Tile sizes for the `triton` backend: a table of what is fastest on an H100, shrunk to fit the device."""

from ...common.records import Config, Tiling
from ...heuristics import wastes_large_tiles
from ...problem import Operands, Options

# These tables go by the bytes of an element, then by the largest head dim that each entry serves.
FORWARD = {
    2: {64: Tiling(64, 64, 4, 3), 128: Tiling(128, 64, 8, 3), 256: Tiling(128, 64, 8, 2), 576: Tiling(32, 32, 8, 2)},
    4: {64: Tiling(128, 64, 8, 2), 128: Tiling(128, 64, 8, 1), 256: Tiling(32, 32, 4, 1), 576: Tiling(16, 16, 4, 1)},
}
BACKWARD_DQ = {
    2: {64: Tiling(64, 64, 4, 3), 128: Tiling(128, 64, 8, 3), 256: Tiling(128, 32, 8, 3), 576: Tiling(32, 16, 8, 1)},
    4: {64: Tiling(128, 64, 8, 1), 128: Tiling(128, 32, 8, 1), 256: Tiling(16, 16, 4, 1), 576: Tiling(16, 16, 4, 1)},
}
BACKWARD_DKV = {
    2: {64: Tiling(64, 32, 4, 3), 128: Tiling(64, 32, 4, 3), 256: Tiling(128, 32, 8, 3), 576: Tiling(32, 16, 8, 1)},
    4: {64: Tiling(128, 64, 8, 1), 128: Tiling(128, 32, 8, 1), 256: Tiling(16, 16, 4, 1), 576: Tiling(16, 16, 4, 1)},
}
# These three were chosen by their registers, and have not been timed.
# Forward mode keeps two accumulators and two tiles of scores, and second derivatives four tiles of scores.
# Triton loads a step ahead only with three stages or more, so at dim 128 shared memory holds only 32 keys a step.
JVP = {
    2: {64: Tiling(64, 64, 4, 3), 128: Tiling(128, 32, 8, 4), 256: Tiling(64, 16, 8, 3), 576: Tiling(16, 16, 8, 1)},
    4: {64: Tiling(64, 32, 4, 1), 128: Tiling(32, 32, 4, 1), 576: Tiling(16, 16, 4, 1)},
}
HVP_DQ = {
    2: {64: Tiling(128, 64, 8, 3), 128: Tiling(128, 32, 8, 3), 256: Tiling(64, 16, 4, 2), 576: Tiling(16, 16, 8, 1)},
    4: {64: Tiling(64, 32, 4, 1), 576: Tiling(16, 16, 4, 1)},
}
HVP_DKV = {
    2: {64: Tiling(64, 32, 4, 3), 128: Tiling(128, 32, 8, 3), 256: Tiling(64, 16, 4, 2), 576: Tiling(16, 16, 8, 1)},
    4: {64: Tiling(64, 32, 4, 1), 576: Tiling(16, 16, 4, 1)},
}
# Other cards hold the outer tiles in registers, beside the accumulators. These tiles leave room for all three kernels.
HIGHER_ORDER_WITHOUT_WGMMA = {
    2: {64: Tiling(128, 16, 8, 3), 128: Tiling(64, 16, 8, 3), 256: Tiling(32, 16, 8, 2), 576: Tiling(16, 16, 8, 1)},
    4: {64: Tiling(32, 16, 4, 1), 576: Tiling(16, 16, 8, 1)},
}
# One shape serves every call, since the shape decides the instructions and the order of the sums.
BATCH_INVARIANT = {
    2: {128: Tiling(64, 64, 4, 3), 256: Tiling(64, 32, 4, 3), 576: Tiling(16, 32, 4, 2)},
    4: {128: Tiling(32, 32, 4, 2), 576: Tiling(16, 16, 4, 1)},
}
# For chosen keys, where the outer tile holds at most so many heads. They were chosen by their registers, and have not
# been tuned. None is tall enough for `wgmma`, for which Triton gives two warpgroups the same 64 rows of scores.
CHOSEN_FORWARD = {
    2: {128: Tiling(32, 64, 4, 3), 256: Tiling(16, 32, 4, 3), 576: Tiling(32, 64, 8, 3)},
    4: {128: Tiling(16, 32, 4, 2), 576: Tiling(16, 16, 4, 1)},
}
CHOSEN_BACKWARD = {
    2: {128: Tiling(32, 32, 4, 3), 256: Tiling(16, 32, 4, 3), 576: Tiling(32, 32, 8, 3)},
    4: {128: Tiling(16, 16, 4, 2), 576: Tiling(16, 16, 8, 1)},
}
# Where two stages of the widest forward tile do not fit, two small thread blocks on an SM hide each other's loads.
HOPPER_MEMORY = 227 << 10
CHOSEN_IN_LESS_MEMORY = {CHOSEN_FORWARD[2][576]: Tiling(16, 32, 4, 2)}


def from_table(table: dict[int, dict[int, Tiling]], operands: Operands, cfg: Config) -> Tiling:
    by_width = table[max(operands.q.dtype.itemsize, 2)]
    return next(tiling for width, tiling in by_width.items() if cfg.max_padded_dim <= width)


def for_call(tiling: Tiling, operands: Operands, options: Options, kv_outer: bool, backward: bool = False) -> Tiling:
    """Halve an outer tile of 128 rows, and its warps, if the call would waste it. Two such then share an SM."""
    if tiling.tile_outer == 128 and wastes_large_tiles(operands, options, kv_outer):
        return Tiling(64, min(tiling.tile_inner, 32 if backward else 64), tiling.warps // 2, tiling.stages)
    return tiling


def fewer_stages(tiling: Tiling) -> Tiling | None:
    return tiling._replace(stages=tiling.stages - 1) if tiling.stages > 1 else None


def smaller(tiling: Tiling, min_inner: int) -> Tiling | None:
    """Return the next tiling to try if this one needs too much shared memory."""
    outer, inner, warps, stages = tiling
    if stages > 2:
        return tiling._replace(stages=stages - 1)
    if outer > max(inner, 16):
        return Tiling(outer // 2, inner, max(warps // 2, 4), stages)
    if inner > min_inner:
        return tiling._replace(tile_inner=inner // 2)
    if stages > 1:
        return tiling._replace(stages=1)
    return tiling._replace(tile_outer=outer // 2) if outer > 16 else None
