"""When a call looks for shared pages, and the launches with which it does. serving/shared_pages.py has the kernels."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from ...._runtime import Device, Plan, cdiv, maximum, minimum
from ...._runtime.pdl import supports_pdl
from ...auxiliary.tangents import ALL_REGISTERS
from ...common.params import make_params, view, with_two_levels
from ...common.records import RowOutputs, Tiling
from ...heuristics import decoding_rows
from ...problem import FP8, AttentionProblem, Operands, Options, Result, has_very_long_rows, most_keys_seen
from ...serving.shared_pages import (
    MERGE_ROWS,
    MOST_SEGMENTS,
    Groups,
    Remainder,
    SegmentResults,
    SharingPolicy,
    attend_to_segments,
    find_groups,
    merge_segments,
)
from . import tuning
from .launching import base_config, launch_fitting, launch_options, readable

Forward = Callable[[Plan, Operands, Options, bool, bool], Result]

# These leave a key's score the same wherever in the sequence's past the key lies.
FEATURES = frozenset({
    "page_table", "k_lengths", "cu_seqlens_q", "q_lengths", "lengths_exceed_cache", "left", "right", "softcap",
    "sink_logits", "q_descale", "k_descale", "v_descale", "mask", "mask_of_new_keys", "deterministic",
})  # fmt: skip

# These limits come from the bytes that each part moves.
FEWEST_SEQUENCES, MOST_SEQUENCES = 32, 1024
MOST_ROWS = 32  # of one sequence, so that a tile holds several
SMALLEST_PAGE = 16  # Smaller pages take too long to compare.
SMALLEST_CALL = 1 << 29  # elements of the cache, whose reading makes three more launches a small matter
LEAST_SAVED = 200e6  # bytes
SHORTEST_SEGMENT = 512
RESULT_ELEMENTS = 1 << 25  # of all the segments together
COPYING_BLOCKS = 96
TILING = Tiling(128, 64, 8, 5)  # Loads of page ids take pipeline stages of their own.
WIDE_TILING = Tiling(64, 32, 8, 5)  # Without wgmma, Q stays in the registers too.


def reading_shared_pages_once(forward: Forward) -> Forward:
    """Wrap the plan of a forward pass, which is then given only the keys that no group of sequences shares."""

    @functools.wraps(forward)
    def plan_forward(plan: Plan, operands: Operands, options: Options, keep_stats: bool, tf32: bool) -> Result:
        if operands.page_table is None or keep_stats or not _may_pay(operands, options, plan.device):
            return forward(plan, operands, options, keep_stats, tf32)
        return _plan_sharing(plan, operands, options, lambda rest: forward(plan, rest, options, True, tf32))

    return plan_forward


def _may_pay(operands: Operands, options: Options, device: Device) -> bool:
    """Return whether this may be a large step of memory-bound decoding, as far as its shapes show."""
    q, k, v = operands[:3]
    if not AttentionProblem(operands, options).features <= FEATURES or options.sm_margin > 0:
        return False
    if operands.mask is not None and not options.mask_of_new_keys:
        return False
    if not FEWEST_SEQUENCES <= operands.sequences <= MOST_SEQUENCES or q.dtype.itemsize > 2:
        return False
    if k.dtype == FP8 and 0 < device.capability < 89:  # Every warp of a tall tile would decode every byte itself.
        return False
    descales = operands.q_descale, operands.k_descale, operands.v_descale
    if any(factors is not None and factors.strides[0] != 0 for factors in descales):
        return False
    if max(q.shape[3], v.shape[3]) > 256 or k.shape[1] < SMALLEST_PAGE:
        return False
    is_large = operands.sequences * most_keys_seen(operands, options) * _elements_per_key(operands) >= SMALLEST_CALL
    return is_large and 0 < decoding_rows(operands, options) <= MOST_ROWS


def _elements_per_key(operands: Operands) -> int:
    return operands.k.shape[2] * (operands.k.shape[3] + operands.v.shape[3])


def _plan_sharing(plan: Plan, operands: Operands, options: Options, forward: Callable[[Operands], Result]) -> Result:
    device, sequences, pdl = plan.device, operands.sequences, supports_pdl(plan.device)
    # The sink and a draft tree's mask belong to the remainder, and so count once.
    params = make_params(operands._replace(sink_logits=None, mask=None), options)
    base = base_config(operands, options, device, False)
    base = replace(base, pack_gqa=params.group, fused_exp=False)
    if has_very_long_rows(operands, options):
        base = with_two_levels(base, operands)

    queries = decoding_rows(operands, options) // params.group
    rows = sequences * queries * params.heads
    segments = maximum(minimum(RESULT_ELEMENTS // (rows * base.v_dim), MOST_SEGMENTS.value), 4)
    least_saved = LEAST_SAVED / int(_elements_per_key(operands) * operands.k.dtype.itemsize)
    unit = math.lcm(int(base.page_size), TILING.tile_inner)
    policy = SharingPolicy(segments, unit, SHORTEST_SEGMENT, queries, least_saved)

    shapes = (3, MOST_SEGMENTS.value), (4, segments, sequences), operands.page_table.shape, (sequences,)
    (counts, tables, page_table, k_lengths), are_written = plan.tables(*shapes)
    groups = Groups(*(counts[n] for n in range(3)), *(tables[n].unaligned() for n in range(4)))
    remainder = Remainder(page_table, page_table.shape[1], k_lengths)
    outputs = plan.empty((segments, rows, base.v_dim), operands.out_dtype)
    stats = plan.empty((2, segments, rows), torch.float32)
    results = SegmentResults(outputs, stats[0].unaligned(), stats[1].unaligned())
    inputs = [view(readable(tensor, device)) for tensor in operands[:3]]

    def launch(tiling: Tiling) -> None:
        cfg = replace(base, tile_outer=tiling.tile_outer, tile_inner=tiling.tile_inner)
        lanes = next(most for most in (64, 128, 256, MOST_SEQUENCES) if sequences <= most)
        if not are_written:
            plan.launch(
                find_groups, (segments + minimum(sequences, COPYING_BLOCKS),), groups, remainder, policy, params, lanes,
                cfg, pdl, num_warps=8 if lanes == 64 else 16, launch_pdl=pdl,
            )  # fmt: skip
        plan.launch(
            attend_to_segments, (device.multiprocessors,), *inputs,
            results, remainder, groups, policy, int(are_written), params, cfg, pdl, launch_pdl=pdl, **ALL_REGISTERS,
            **launch_options(tiling, *operands[:3]),
        )  # fmt: skip

    tiling = WIDE_TILING if base.max_padded_dim > 128 and device.capability != 90 else TILING
    launch_fitting(plan, launch, tiling, functools.partial(tuning.smaller, min_inner=32))
    out, lse, row_stats = forward(operands._replace(page_table=page_table, k_lengths=k_lengths))
    row_outputs = RowOutputs(lse, row_stats[0].unaligned(), row_stats[1].unaligned())
    plan.launch(
        merge_segments, (sequences, cdiv(queries * params.heads, MERGE_ROWS.value)), view(out), row_outputs, results,
        groups, policy, params, base, pdl, launch_pdl=pdl,
    )  # fmt: skip
    return Result(out, lse, None)
