"""What the launches of all the `triton` backend's kernels share."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ...._runtime import Buffer, Device, KernelTooLargeError, Plan, cdiv, maximum, minimum
from ...common.params import make_config
from ...common.records import Config, Tiling
from ...problem import FP8, Operands, Options
from ...serving.split_kv import SHORTEST_SPLIT

BLOCKS_PER_SM = 2  # in serving
MAX_UNIFORM_SPLITS = 128


def base_config(operands: Operands, options: Options, device: Device, tf32: bool) -> Config:
    return make_config(operands, options, device, min_chunk=32, tf32=tf32)


def readable(tensor: Buffer, device: Device) -> Buffer:
    """Return a tensor in a dtype that the card's kernels can load.

    Without fp8 instructions Triton has no such type, so the kernel decodes the bytes itself.
    """
    return replace(tensor, dtype=torch.uint8) if tensor.dtype == FP8 and not device.has_fp8 else tensor


def launch_options(tiling: Tiling, *tensors: Buffer) -> dict[str, int]:
    """Return the warps and the stages of a launch.

    Only 16-bit tiles that can be copied asynchronously go straight to the tensor cores.
    """
    direct = tiling.stages > 1 and all(t.dtype.itemsize == 2 and t.has_aligned_rows for t in tensors)
    return {"num_warps": tiling.warps, "num_stages": tiling.stages, "unpipelined": not direct}


def launch_fitting(
    plan: Plan, launch: Callable[[Tiling], None], tiling: Tiling, smaller: Callable[[Tiling], Tiling | None]
) -> None:
    """Only the compiler knows how much shared memory a kernel takes, so shrink the tiles until it accepts."""
    while True:
        try:
            with plan.attempt():
                return launch(tiling)
        except KernelTooLargeError:
            if (next_tiling := smaller(tiling)) is None:
                raise
            tiling = next_tiling


def uniform_splits(workers_per_tile: int, keys: int, cfg: Config) -> int:
    """Return as many splits as fill the GPU in one wave, less those that would not shorten the longest."""
    splits = maximum(minimum(workers_per_tile, minimum(cdiv(keys, SHORTEST_SPLIT), MAX_UNIFORM_SPLITS)), 1)
    blocks = cdiv(keys, cfg.tile_inner)
    return cdiv(blocks, cdiv(blocks, splits))
