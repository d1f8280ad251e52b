"""The kernels for chosen keys. A thread block takes one query, and gathers the keys of its list tile by tile.

The rows of its tile are query heads that share a KV head. Their number, `tile_outer`, divides the group, so the
scheduler and the combine see ordinary tiles of packed heads. In registers the tile is padded to `padded_rows`.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...._runtime import Buffer, Device, Plan, next_power_of_2
from ...auxiliary.block_table import plan_block_table
from ...auxiliary.bwd_preprocess import load_row_stats, plan_bwd_preprocess, row_stats_offset
from ...auxiliary.copy import plan_copy
from ...auxiliary.draft_tree import plan_depths
from ...auxiliary.fill_padding import plan_fill_padding
from ...common import tiles
from ...common.key_lists import KeyLists, ListConfig, ListedKeys, key_lists, listed_rows, look_up, used_slots
from ...common.mask import Positions
from ...common.params import allocate_result, make_params, view, with_two_levels
from ...common.records import Config, Params, RowOutputs, RowStats, Schedule, Tiling, View
from ...common.scores import (
    apply_dropout,
    compute_scores,
    get_scales,
    recompute_p,
    score_mod_backward,
    softcap_backward,
    softmax_backward,
)
from ...common.seqlen import SeqlenInfo, get_seqlen_info
from ...common.softmax import init_softmax, online_softmax
from ...common.tile_scheduler import WorkTile, get_work_tile, make_schedule, query_and_head
from ...problem import (
    FP8,
    UNBOUNDED,
    BackwardInputs,
    Gradients,
    Operands,
    Options,
    Result,
    has_mask,
    has_very_long_rows,
    listed_keys,
    scatter_dtype,
)
from ...serving.split_kv import Combine, Partials, allocate_partials, may_split, plan_combine, split_range
from . import tuning
from .forward import find_work, store_results
from .launching import (
    BLOCKS_PER_SM,
    base_config,
    launch_fitting,
    launch_options,
    readable,
    uniform_splits,
)


@dataclass(frozen=True, kw_only=True)
class ChosenConfig(ListConfig):
    padded_rows: int
    v_in_k: bool  # V's chunks are K's first, and are not loaded again
    needs_mask: bool  # for more than `look_up` applies


class Heads(NamedTuple):
    """The rows of a tile."""

    query: tl.tensor  # a scalar, as `kv_head` is
    kv_head: tl.tensor
    head: tl.tensor  # (M,); the padding repeats the last
    real: tl.tensor  # (M,)


@triton.jit
def _get_heads(work: WorkTile, schedule: Schedule, cfg: tl.constexpr) -> Heads:
    query, first = query_and_head(work, schedule, 0, cfg)
    tile_rows = tl.arange(0, cfg.padded_rows)
    return Heads(query, work.head, first + tl.minimum(tile_rows, cfg.tile_outer - 1), tile_rows < cfg.tile_outer)


@triton.jit
def _head_rows(tensor: View, heads: Heads, seqlen: SeqlenInfo) -> tl.tensor:
    return tiles.row_pointers(tensor, seqlen.q_batch, heads.head, seqlen.q_start, heads.query)


@triton.jit
def _load_values(v: View, keys: tl.tuple, listed: ListedKeys, heads: Heads, cfg: tl.constexpr) -> tl.tuple:
    if cfg.v_in_k:
        values: tl.tuple = ()
        for i in tl.static_range(len(cfg.v_dim_chunks)):
            values += (keys[i],)
        return values
    else:
        return tiles.load(listed_rows(v, listed, heads.kv_head), listed.valid, v.dim, cfg.v_dim_chunks, cfg.v_dim)


@triton.jit
def _positions(heads: Heads, listed: ListedKeys) -> Positions:
    return Positions(heads.query + tl.zeros([1, 1], tl.int32), listed.key[None, :], heads.head[:, None])


@triton.jit
def chosen_forward(
    q: View,
    k: View,
    v: View,
    lists: KeyLists,
    out: View,
    row_outputs: RowOutputs,
    partials: Partials,
    params: Params,
    schedule: Schedule,
    cfg: tl.constexpr,
) -> None:
    work = find_work(schedule, partials, params.seqlens, False, cfg)
    if work.block < 0:
        return
    seqlen, heads = get_seqlen_info(params.seqlens, work.sequence), _get_heads(work, schedule, cfg)
    scales = get_scales(params, seqlen, heads.kv_head)
    queries = tiles.load(_head_rows(q, heads, seqlen), heads.real, q.dim, cfg.head_dim_chunks, cfg.dim)

    slots_used = used_slots(lists, heads.query, heads.kv_head, seqlen, params, cfg)
    first_step, last_step = 0, tl.cdiv(slots_used, cfg.tile_inner)
    if partials is not None:
        first_step, last_step = split_range(last_step, work.split, cfg)
    softmax = init_softmax(tl.zeros([cfg.padded_rows], tl.float32))
    acc_o = tiles.zeros(cfg.padded_rows, cfg.v_dim_chunks)
    for step in range(first_step, last_step):
        slots = step * cfg.tile_inner + tl.arange(0, cfg.tile_inner)
        listed = look_up(lists, slots, heads.query, heads.kv_head, seqlen, params, cfg)
        keys = tiles.load(listed_rows(k, listed, heads.kv_head), listed.valid, k.dim, cfg.head_dim_chunks, cfg.dim)
        pos = _positions(heads, listed)
        scores = compute_scores(
            tiles.matmul_nt(queries, keys, cfg), cfg.needs_mask, pos, seqlen, scales, params, cfg
        ).final
        scores = tl.where(listed.valid[None, :], scores, float("-inf"))
        p, rescale, softmax = online_softmax(scores, softmax, scales, cfg)
        p = apply_dropout(p, (), pos, seqlen, params, cfg)
        values = _load_values(v, keys, listed, heads, cfg)
        acc_o = tiles.rescale_and_add(acc_o, rescale, p.to(queries[0].dtype), values, cfg)
    query = tl.where(heads.real, heads.query, seqlen.q_length)
    store_results(
        out, row_outputs, partials, acc_o, softmax, work, query, heads.head, seqlen, scales, params, False, cfg
    )


@triton.jit
def _scatter(
    sums: View, listed: ListedKeys, kv_head: tl.tensor, chunk: tl.tensor, INDEX: tl.constexpr, CHUNKS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Add one chunk of the head dim to the listed keys' rows of `sums`."""
    pointers, inside = tiles.chunk_pointers(listed_rows(sums, listed, kv_head), listed.valid, 1, INDEX, CHUNKS, DIM)
    tl.atomic_add(pointers, chunk.to(pointers.dtype.element_ty), inside, "relaxed")


@triton.jit
def chosen_backward(
    q: View,
    k: View,
    v: View,
    dout: View,
    lists: KeyLists,
    row_stats: RowStats,
    dq: View,
    dk_sums: View,
    dv_sums: View,
    params: Params,
    schedule: Schedule,
    cfg: tl.constexpr,
) -> None:
    """Store dQ, and add to the sums of dK and dV atomically. Without `dv_sums`, dV is added to dK."""
    work = get_work_tile(tl.program_id(0), schedule, params.seqlens, cfg)
    if work.block < 0:
        return
    seqlen, heads = get_seqlen_info(params.seqlens, work.sequence), _get_heads(work, schedule, cfg)
    scales = get_scales(params, seqlen, heads.kv_head)
    queries = tiles.load(_head_rows(q, heads, seqlen), heads.real, q.dim, cfg.head_dim_chunks, cfg.dim)
    douts = tiles.load(_head_rows(dout, heads, seqlen), heads.real, dout.dim, cfg.v_dim_chunks, cfg.v_dim)
    stats_offset = row_stats_offset(row_stats, heads.head[:, None], seqlen, params) + heads.query
    row_max, lse_log2, delta = load_row_stats(row_stats, stats_offset)

    acc_dq = tiles.zeros(cfg.padded_rows, cfg.head_dim_chunks)
    for first in range(0, used_slots(lists, heads.query, heads.kv_head, seqlen, params, cfg), cfg.tile_inner):
        listed = look_up(lists, first + tl.arange(0, cfg.tile_inner), heads.query, heads.kv_head, seqlen, params, cfg)
        keys = tiles.load(listed_rows(k, listed, heads.kv_head), listed.valid, k.dim, cfg.head_dim_chunks, cfg.dim)
        values = _load_values(v, keys, listed, heads, cfg)
        pos, counted = _positions(heads, listed), heads.real[:, None] & listed.valid[None, :]
        scores = compute_scores(tiles.matmul_nt(queries, keys, cfg), cfg.needs_mask, pos, seqlen, scales, params, cfg)
        p = tl.where(counted, recompute_p(scores.final - row_max, lse_log2, scales, cfg), 0.0)
        p_dropped = apply_dropout(p, (), pos, seqlen, params, cfg)
        ds = softmax_backward(p, p_dropped, tiles.matmul_nt(douts, values, cfg), delta, params)
        ds = softcap_backward(score_mod_backward(ds, p, scores.slope, params, cfg), scores.capped, params)
        ds, p_dropped = ds.to(keys[0].dtype), p_dropped.to(keys[0].dtype)
        acc_dq = tiles.matmul_acc(acc_dq, ds, keys, cfg)
        for i in tl.static_range(len(queries)):
            dk = tiles.dot(tl.trans(ds), queries[i], None, cfg) * params.score.scale
            if dv_sums is None and i < len(douts):
                dk += tiles.dot(tl.trans(p_dropped), douts[i], None, cfg) * scales.out
            _scatter(dk_sums, listed, heads.kv_head, dk, i, cfg.head_dim_chunks, cfg.dim)
        if dv_sums is not None:
            for i in tl.static_range(len(douts)):
                dv = tiles.dot(tl.trans(p_dropped), douts[i], None, cfg) * scales.out
                _scatter(dv_sums, listed, heads.kv_head, dv, i, cfg.v_dim_chunks, cfg.v_dim)
    scaled = tiles.scaled(acc_dq, params.score.scale)
    tiles.store(_head_rows(dq, heads, seqlen), heads.real, scaled, cfg.head_dim_chunks, cfg.dim)


SHORTEST_CHUNK = 64  # channels


def forward(plan: Plan, operands: Operands, options: Options, keep_stats: bool, tf32: bool) -> Result:
    device, params = plan.device, plan_block_table(plan, operands, options, make_params(operands, options))
    params, base = plan_depths(plan, operands, options, params), base_config(operands, options, device, tf32)
    base = replace(base, fused_exp=False)  # as in serving
    if options.batch_invariant or has_very_long_rows(operands, options):
        base = with_two_levels(base, operands)
    result, row_outputs = allocate_result(plan, operands, options, keep_stats)
    plan_fill_padding(plan, params, result.out, row_outputs=row_outputs)
    inputs, results = [view(readable(tensor, device)) for tensor in operands[:3]], (view(result.out), row_outputs)

    def launch(tiling: Tiling) -> None:
        cfg, schedule = _divide(operands, options, base, tiling)
        splits, workers = 1, BLOCKS_PER_SM * device.multiprocessors
        if may_split(operands, options, cfg):
            splits = uniform_splits(workers // schedule.total, listed_keys(operands, options), cfg)
        partials = allocate_partials(plan, params, schedule.total * splits, cfg) if splits > 1 else None
        plan.launch(
            chosen_forward, (schedule.total, splits), *inputs, key_lists(operands), *results, partials, params,
            schedule, cfg, **_launch_options(tiling, operands),
        )  # fmt: skip
        if partials is not None:
            whole = replace(cfg, v_dim_chunks=base.v_dim_chunks)
            plan_combine(plan, Combine(partials, *results), params, schedule, whole, splits)

    best = _tiling(tuning.CHOSEN_FORWARD, operands, device, base)
    if options.batch_invariant:  # The keys of a step must not depend on what fits, which pages change.
        launch_fitting(plan, launch, best._replace(tile_outer=16, tile_inner=32, warps=4), tuning.fewer_stages)
    else:
        launch_fitting(plan, launch, best, partial(tuning.smaller, min_inner=32 if operands.q.dtype == FP8 else 16))
    return result


def backward(plan: Plan, operands: Operands, options: Options, inputs: BackwardInputs, tf32: bool) -> Gradients:
    params = plan_block_table(plan, operands, options, make_params(operands, options, True))
    base = replace(base_config(operands, options, plan.device, tf32), fused_exp=False)
    row_stats, dsink = plan_bwd_preprocess(plan, operands, inputs, params, base)
    if has_very_long_rows(operands, options):
        base = with_two_levels(base, operands)
    dq = plan.empty(operands.q.shape, operands.q.dtype)
    plan_fill_padding(plan, params, dq)
    tensors = (*operands[:3], inputs.dout)
    best = _tiling(tuning.CHOSEN_BACKWARD, operands, plan.device, base)
    sums: list[Any] = []

    def launch(tiling: Tiling) -> None:
        cfg, schedule = _divide(operands, options, base, tiling)
        sums[:] = allocate_sums(plan, operands, options.dv_joins_dk and cfg.v_in_k)
        # Without Hopper's vector atomics, neighbouring threads should add to neighbouring elements.
        targets = [total and view(total if plan.device.capability >= 90 else total.unaligned()) for total in sums]
        plan.launch(
            chosen_backward, (schedule.total,), *map(view, tensors), key_lists(operands), row_stats, view(dq),
            *targets, params, schedule, cfg, **_launch_options(tiling, operands),
        )  # fmt: skip

    launch_fitting(plan, launch, best, partial(tuning.smaller, min_inner=16))
    return Gradients(dq, *rounded_sums(plan, operands, sums), None, dsink)


def allocate_sums(plan: Plan, operands: Operands, dv_joins_dk: bool) -> list[Any]:
    """Return the zeroed sums of dK and of dV. The second is None if dV is added to the first."""
    dk = plan_copy(plan, None, operands.k.shape, scatter_dtype(operands.k.dtype, plan.device.torch_device))
    return [dk, None if dv_joins_dk else plan_copy(plan, None, operands.v.shape, dk.dtype)]


def rounded_sums(plan: Plan, operands: Operands, sums: list[Any]) -> tuple[Buffer, Buffer]:
    """Return dK and dV in their own dtype."""
    dk, dv = (
        total if total and total.dtype == like.dtype else plan_copy(plan, total, like.shape, like.dtype)
        for total, like in zip(sums, operands[1:3], strict=True)
    )
    return dk, dv


def _tiling(table: dict[int, dict[int, Tiling]], operands: Operands, device: Device, cfg: Config) -> Tiling:
    best = tuning.from_table(table, operands, cfg)
    return tuning.CHOSEN_IN_LESS_MEMORY.get(best, best) if device.shared_memory < tuning.HOPPER_MEMORY else best


def _launch_options(tiling: Tiling, operands: Operands) -> dict[str, int]:
    """The loads of the indices, and of their pages, each take as many stages as those of the keys."""
    loads = 2 if operands.page_table is None else 3
    return launch_options(tiling._replace(stages=1 + loads * (tiling.stages - 1)), *operands[:3])


def _in_short_chunks(chunks: tuple[int, ...], dim: int, tiling: Tiling) -> tuple[int, ...]:
    """Cut a head dim into the shortest chunks that give each thread 16 bytes of a tile of keys to copy.

    A thread then meets few rows, and computes few addresses.
    """
    chunk = max(SHORTEST_CHUNK, tiling.warps * 32 * 8 // tiling.tile_inner)
    if chunks[0] <= chunk:
        return chunks
    whole, rest = divmod(dim, chunk)
    return (chunk,) * whole + ((max(next_power_of_2(rest), 32),) if rest else ())


def _divide(operands: Operands, options: Options, base: Config, tiling: Tiling) -> tuple[ChosenConfig, Schedule]:
    """Return the config for a tiling, and the order of its tiles. Neighbours in that share most of their keys."""
    group = int(operands.q.shape[2] // operands.k.shape[2])
    rows = max(rows for rows in range(1, tiling.tile_outer + 1) if group % rows == 0)
    chunks = _in_short_chunks(base.head_dim_chunks, base.dim, tiling)
    v_chunks = _in_short_chunks(base.v_dim_chunks, base.v_dim, tiling)
    base = replace(base, head_dim_chunks=chunks, v_dim_chunks=v_chunks)
    cfg = ChosenConfig(
        **vars(replace(base, tile_outer=rows, tile_inner=tiling.tile_inner, pack_gqa=group)),
        key_block=int(options.key_block),
        padded_rows=next_power_of_2(max(rows, 16)),
        v_in_k=chunks[: len(v_chunks)] == v_chunks and operands.k.starts_with(operands.v),
        needs_mask=has_mask(operands, options) or options.left != UNBOUNDED or options.chunk > 0,
    )
    return cfg, make_schedule(operands, cfg, group)
