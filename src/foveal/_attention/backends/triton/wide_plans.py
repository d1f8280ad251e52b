"""The launches for head dims above 256, or above 128 in fp32: two for each slab. See wide.py."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ...._runtime import Buffer, Device, Plan, cdiv, maximum, minimum
from ...auxiliary.bias_grad import plan_bias_grad
from ...auxiliary.bwd_preprocess import plan_bwd_preprocess
from ...auxiliary.fill_padding import plan_fill_padding
from ...common.params import allocate_result, make_params, view, with_two_levels
from ...common.records import Config, Params, Tiling, without_functions
from ...heuristics import is_serving, longest_sequence, suits_fp32_slabs
from ...problem import (
    UNBOUNDED,
    BackwardInputs,
    Gradients,
    Operands,
    Options,
    Result,
    goes_by_depth,
    has_very_long_rows,
    longest_accurate_sum,
)
from .launching import base_config, launch_fitting, launch_options
from .slabs import Slab, Slabs, divide, plan_longest, rows_that_fit
from .tuning import fewer_stages
from .wide import wide_gradients, wide_output, wide_scores

WIDEST_FUSED = 512  # bytes of a head. Above that, the fused kernels' tiles do not fit in the registers.
# Neither of these two has been timed.
SHORTEST = 32  # queries and keys in an average sequence. With fewer, over 15/16 of a square tile would be padding.
DEPTH = 4096  # rows that a slab adds to dK and dV. Their fp32 sums then add a fifth to the slab's own traffic.


@dataclass(frozen=True, kw_only=True)
class WideConfig(Config):
    step: int  # the terms that a main loop adds at a time
    width: int = 0  # channels in a tile of a result
    rows: int = 0  # queries in a tile of the output
    in_one_loop: int = 0  # channels for which Q K^T and dO V^T are computed together

    @property
    def with_keys_outside(self) -> Config:
        return replace(self, kv_outer=True)


class Shape(NamedTuple):
    """A kernel's tile, as in WideConfig, and its launch."""

    step: int
    width: int
    warps: int
    stages: int


class Shapes(NamedTuple):
    tile: int  # queries and keys in a tile of a slab
    scores: Shape
    output: Shape
    p_and_ds: Shape
    gradients: Shape


# These are the usual tiles of a matrix product. They were chosen by registers and shared memory, and not tuned.
WGMMA = Shapes(128, Shape(64, 0, 8, 3), Shape(32, 256, 4, 3), Shape(64, 0, 8, 3), Shape(64, 256, 8, 4))
MMA_SYNC = Shapes(128, Shape(32, 0, 4, 4), Shape(32, 256, 4, 3), Shape(32, 0, 8, 4), Shape(32, 128, 4, 4))
LESS_MEMORY = MMA_SYNC._replace(output=Shape(16, 256, 4, 4))  # Two thread blocks still share an SM.
FP32 = Shapes(64, Shape(64, 0, 4, 2), Shape(32, 128, 4, 3), Shape(32, 0, 4, 2), Shape(32, 128, 4, 2))
SMALL_FP32 = Shapes(64, Shape(32, 0, 4, 2), Shape(32, 64, 4, 2), Shape(16, 0, 4, 2), Shape(32, 64, 4, 2))
OUTPUT_ROWS = 64
MOST_STAGES = Tiling(0, 0, 0, 4)  # For some calls Triton keeps two loops' stages at once, and fewer fit.


def _shapes(operands: Operands, device: Device) -> Shapes:
    if operands.q.dtype.itemsize == 4:
        return FP32 if device.capability == 90 else SMALL_FP32
    if device.capability == 90 or device.interpreted:
        return WGMMA
    return MMA_SYNC if device.shared_memory > 128 << 10 else LESS_MEMORY


def _rows(operands: Operands, device: Device, backward: bool) -> int:
    score_bytes = 2 * operands.q.dtype.itemsize if backward else 4
    return rows_that_fit(operands, device, _shapes(operands, device).tile, score_bytes)


def takes(operands: Operands, options: Options, device: Device, backward: bool) -> bool:
    """Return whether a pass goes by slabs. Only the fused kernels skip the blocks that a mask function hides."""
    q, k, v = operands[:3]
    is_narrow = max(q.shape[3], v.shape[3]) * q.dtype.itemsize <= WIDEST_FUSED
    is_narrow = is_narrow and not (backward and suits_fp32_slabs(operands, options, device))
    if is_narrow or k.dtype.itemsize == 1 or options.has_mask_function:
        return False
    is_cache = operands.page_table is not None or operands.cache_rows is not None
    if is_cache or (operands.cu_seqlens_q is None) != (operands.cu_seqlens_k is None):
        return False
    if not backward and (options.batch_invariant or is_serving(operands, options) or goes_by_depth(operands, options)):
        return False
    # The fused backward kernel is so slow in fp32 that slabs win with one side of half of SHORTEST.
    is_slow = backward and q.dtype.itemsize == 4
    tokens = q.shape[0] * (2 * maximum(q.shape[1], k.shape[1]) if is_slow else minimum(q.shape[1], k.shape[1]))
    return tokens >= SHORTEST * operands.sequences and _rows(operands, device, backward) > 0


def forward(plan: Plan, operands: Operands, options: Options, keep_stats: bool, tf32: bool) -> Result:
    (q, k, v), params, shapes = operands[:3], make_params(operands, options), _shapes(operands, plan.device)
    base = _square(base_config(operands, options, plan.device, tf32), shapes.tile)
    result, row_outputs = allocate_result(plan, operands, options, keep_stats)
    plan_fill_padding(plan, params, result.out, row_outputs=row_outputs)
    rows = _rows(operands, plan.device, False)
    slabs, longest = divide(operands, shapes.tile, rows, rows), plan_longest(plan, params, shapes.tile)
    scores = _plane(plan, slabs, params, shapes.tile, torch.float32)
    write_cfg = WideConfig(**vars(base), step=shapes.scores.step)
    read_params, cfg = _reading(params, base, shapes.output, operands, has_very_long_rows(operands, options))
    cfg, parts = replace(cfg, rows=OUTPUT_ROWS), cdiv(cfg.v_dim, cfg.width) * (shapes.tile // OUTPUT_ROWS)

    def launch(most: Tiling) -> None:
        for slab in slabs.each():
            plan.launch(
                wide_scores, _persistent(slab, params, plan.device), (view(q), view(k)), None, (cfg.dim, cfg.v_dim),
                None, (scores,), slab, longest, params, write_cfg, **_options(most, shapes.scores, q, k),
            )  # fmt: skip
            tiles = _query_tiles(slab, operands, options, shapes.tile) * parts
            plan.launch(
                wide_output, (maximum(tiles, plan.device.multiprocessors),), scores, view(v), view(result.out),
                row_outputs, slab, longest, read_params, cfg, **_options(most, shapes.output, scores, v),
            )  # fmt: skip

    launch_fitting(plan, launch, MOST_STAGES, fewer_stages)
    return result


def backward(
    plan: Plan, operands: Operands, options: Options, inputs: BackwardInputs, bias_grad: bool, tf32: bool
) -> Gradients:
    (q, k, v), dout, shapes = operands[:3], inputs.dout, _shapes(operands, plan.device)
    params, common = make_params(operands, options, backward=True), base_config(operands, options, plan.device, tf32)
    row_stats, dsink = plan_bwd_preprocess(plan, operands, inputs, params, common)
    dq, dk, dv = (plan.empty(tensor.shape, tensor.dtype) for tensor in (q, k, v))
    plan_fill_padding(plan, params, dq)
    plan_fill_padding(plan, params, dk, dv, keys=True)
    # The forward pass may have summed a score's channels in another order, so P must be clamped.
    base, tile = _square(replace(common, fused_exp=False), shapes.tile), shapes.tile
    rows, most_tiles = _rows(operands, plan.device, True), cdiv(DEPTH // tile, params.group)
    slabs = divide(operands, tile, rows, rows if _window_within(options, most_tiles * tile) else most_tiles)
    longest, planes = plan_longest(plan, params, tile), tuple(_plane(plan, slabs, params, tile, q.dtype) for _ in "ps")
    write_cfg = WideConfig(**vars(base), step=shapes.p_and_ds.step)
    if shapes is WGMMA:  # With two products in a loop, Triton gives each warp of `mma.sync` whole rows, and spills.
        write_cfg = replace(write_cfg, in_one_loop=cdiv(min(base.dim, base.v_dim), write_cfg.step) * write_cfg.step)
    is_long = has_very_long_rows(operands, options) or params.group * tile > longest_accurate_sum(q.dtype)
    read_params, cfg = _reading(params, base, shapes.gradients, operands, is_long)
    parts = cdiv(cfg.dim, cfg.width), cdiv(cfg.v_dim, cfg.width)
    summed = slabs.largest.heads * slabs.largest.key_tiles if slabs.query_parts > 1 else 1
    sums = tuple(plan.empty((summed, count, tile, cfg.width), torch.float32) for count in parts)

    def launch(most: Tiling) -> None:
        for slab in slabs.each():
            plan.launch(
                wide_scores, _persistent(slab, params, plan.device), (view(q), view(k)), (view(dout), view(v)),
                (cfg.dim, cfg.v_dim), row_stats, planes, slab, longest, params, write_cfg,
                **_options(most, shapes.p_and_ds, q, k, v, dout),
            )  # fmt: skip
            query_tiles = _query_tiles(slab, operands, options, tile)
            tiles = query_tiles * parts[0] + minimum(query_tiles, 1) * slab.heads * slab.key_tiles * sum(parts)
            plan.launch(
                wide_gradients, (maximum(tiles, plan.device.multiprocessors),), planes, view(q), view(k), view(dout),
                (view(dq), view(dk), view(dv)), sums, slab, longest, read_params, cfg,
                **_options(most, shapes.gradients, q, k, dout),
            )  # fmt: skip

    launch_fitting(plan, launch, MOST_STAGES, fewer_stages)
    dbias = plan_bias_grad(plan, operands, inputs, row_stats, params, common) if bias_grad else None
    return Gradients(dq, dk, dv, dbias, dsink)


def _window_within(options: Options, queries: int) -> bool:
    """Return whether no key is seen by more queries than these, however many a slab has."""
    is_window = UNBOUNDED not in (options.left, options.right) and not options.sink_tokens
    return is_window and options.left + options.right < queries


def _square(cfg: Config, tile: int) -> Config:
    return replace(cfg, tile_outer=tile, tile_inner=tile)


def _reading(
    params: Params, base: Config, shape: Shape, operands: Operands, is_long: bool
) -> tuple[Params, WideConfig]:
    """Return the records of a kernel that reads a slab. Its tile is narrower if there are two accumulators."""
    params, base = without_functions(params, with_two_levels(base, operands) if is_long else base)
    width = shape.width // 2 if base.two_level else shape.width
    if base.dim % width or base.v_dim % width:
        width = min(width, 128)
    return params, WideConfig(**vars(base), step=shape.step, width=width)


def _plane(plan: Plan, slabs: Slabs, params: Params, tile: int, dtype: torch.dtype) -> Buffer:
    slab = slabs.largest
    return plan.empty((slab.heads, slab.key_tiles, params.group, slab.query_tiles, tile, tile), dtype)


def _persistent(slab: Slab, params: Params, device: Device) -> tuple[int]:
    """Return the grid that writes a slab, in which a hidden tile costs no thread block.

    It is odd, so that no thread block meets the same query tile each time.
    """
    tiles = slab.heads * slab.key_tiles * params.group * slab.query_tiles
    return (minimum(maximum(tiles, 1), 2 * device.multiprocessors - 1),)


def _query_tiles(slab: Slab, operands: Operands, options: Options, tile: int) -> int:
    """Estimate a slab's query tiles, in all its heads and sequences. If there are more, thread blocks take several."""
    heads = slab.heads * (operands.q.shape[2] // operands.k.shape[2])
    if operands.cu_seqlens_q is None:
        return heads * slab.query_tiles
    reached = maximum(cdiv(longest_sequence(operands, options), tile) - slab.first_tile, 0)
    return heads * operands.sequences * minimum(slab.query_tiles, reached)


def _options(most: Tiling, shape: Shape, *tensors: Buffer) -> dict[str, Any]:
    return launch_options(Tiling(0, 0, shape.warps, min(shape.stages, most.stages)), *tensors)
