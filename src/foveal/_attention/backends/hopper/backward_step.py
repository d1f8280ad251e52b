"""One step of the backward main loop: a warpgroup's 64 outer rows meet one inner tile."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from ...._runtime.gluon import warpgroup_barrier
from ...auxiliary.bwd_preprocess import zero_past_end
from ...common.mask import Positions, apply_mask, load_score_tensor
from ...common.records import DqAccum, Params
from ...common.scores import (
    Scales,
    apply_dropout,
    compute_scores,
    recompute_p,
    score_mod_backward,
    softcap_backward,
    softmax_backward,
    store_bias_grad,
)
from ...common.seqlen import SeqlenInfo
from ...common.tile_scheduler import WorkTile
from ..gluon import sync
from ..gluon.pipeline import (
    Pipeline,
    consumer_release,
    consumer_release_after_loads,
    consumer_wait,
    producer_commit,
    stage_buffers,
)
from . import mma
from .dq_accum import accumulate_dq_half, dq_half_addresses, issue_dq_half, store_ds
from .epilogue import vectorised
from .mma import ROWS

ROW_MAX, LSE_LOG2, DELTA, DROPOUT_WORDS = map(gl.constexpr, range(4))


class BackwardLoads(NamedTuple):
    """The TmaTensors that the producer loads, or the pipelines that it fills. Those that a launch omits are empty."""

    outer_qk: gl.tuple
    outer_dov: gl.tuple
    inner_qk: gl.tuple
    inner_dov: gl.tuple
    row_stats: gl.tuple
    bias: gl.tuple


class BackwardTile(NamedTuple):
    """What a consumer knows of its work tile."""

    work: WorkTile
    seqlen: SeqlenInfo
    scales: Scales
    work_count: gl.tensor  # work tiles done so far, which is the count of the outer pipelines
    row_stats: gl.tuple  # those of the outer rows if they are queries, and otherwise empty
    needs_max: gl.tensor  # whether any row_max is not zero: see bwd_preprocess.py


class Step(NamedTuple):
    """One inner block. All fields are scalars."""

    head: gl.tensor
    start: gl.tensor
    needs_mask: gl.tensor
    ends_head: gl.tensor
    ends_tile: gl.tensor
    dq_tile: gl.tensor  # see dq_accum.py


class LoopState(NamedTuple):
    """What a consumer carries from step to step."""

    count: gl.tensor  # steps taken in all work tiles, which is the count of the inner pipelines
    acc: gl.tuple  # dQ or dK
    acc_dv: gl.tuple
    last_dq_tile: gl.tensor  # the previous step's, or negative before a tile's first step
    prefetched_stats: gl.tuple  # the next step's lse_log2 and delta, as far as they are prefetched


@gluon.jit
def outer_positions(work: WorkTile, dtype: gl.constexpr, WG: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    """Return the (64, 1) positions in the sequence of this warpgroup's outer rows."""
    return mma.row_indices(work.block * cfg.tile_outer + WG * ROWS, mma.acc_layout(cfg.tile_inner, dtype))[:, None]


@gluon.jit
def _outer_rows(pipe: Pipeline, tile: BackwardTile, WG: gl.constexpr) -> gl.tuple:
    return [chunk.slice(WG * ROWS, ROWS) for chunk in stage_buffers(pipe, tile.work_count)]


@gluon.jit
def _load_stat(pipes: BackwardLoads, count: gl.tensor, PLANE: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    """Load one plane of a step's row statistics from shared memory, as (1, N)."""
    layout: gl.constexpr = gl.SliceLayout(0, mma.acc_layout(cfg.tile_inner, pipes.inner_qk.buffers[0].dtype))
    return stage_buffers(pipes.row_stats, count)[PLANE].load(layout)[None, :]


@gluon.jit
def prefetch_row_stats(pipes: BackwardLoads, count: gl.tensor, when: gl.tensor, cfg: gl.constexpr) -> gl.tuple:
    """Load the first `cfg.prefetched_stats` of a step's lse_log2 and delta, each (1, N), ahead of that step.

    The MMAs for S and dP take all of shared memory's bandwidth, so these loads overlap those for dK and dV instead.
    """
    row_stats: gl.tuple = ()
    if cfg.prefetched_stats > 0:
        consumer_wait(pipes.row_stats, count, when)
        for i in gl.static_range(cfg.prefetched_stats):
            row_stats += (_load_stat(pipes, count, LSE_LOG2 + i, cfg),)
    return row_stats


@gluon.jit
def _row_stat(
    state: LoopState, tile: BackwardTile, pipes: BackwardLoads, PLANE: gl.constexpr, cfg: gl.constexpr
) -> gl.tensor:
    """Return one statistic of the step's queries, as (1, N) if they are the inner rows, or else (64, 1)."""
    if not cfg.kv_outer:
        return tile.row_stats[PLANE]
    elif PLANE != ROW_MAX and cfg.prefetched_stats > PLANE - LSE_LOG2:
        return state.prefetched_stats[PLANE - LSE_LOG2]
    else:
        return _load_stat(pipes, state.count, PLANE, cfg)


@gluon.jit
def _staged_bias(pipes: BackwardLoads, count: gl.tensor, WG: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    """Load this warpgroup's (64, N) bias, and release its stage. There the queries are always the rows."""
    stage = consumer_wait(pipes.bias, count)[WG]
    layout: gl.constexpr = mma.acc_layout(cfg.tile_inner, pipes.inner_qk.buffers[0].dtype)
    bias = (stage.permute((1, 0)) if cfg.kv_outer else stage).load(layout)
    consumer_release_after_loads(pipes.bias, count)
    return bias


@gluon.jit
def _load_bias(
    step: Step, tile: BackwardTile, dtype: gl.constexpr, params: Params, WG: gl.constexpr, cfg: gl.constexpr
) -> gl.tensor:
    """Load the bias of this warpgroup's 64 queries from global memory, early enough that the MMAs hide the latency."""
    keys = mma.column_indices(step.start, mma.zeros((cfg.tile_inner,), dtype)[0])[None, :]
    pos = Positions(outer_positions(tile.work, dtype, WG, cfg), keys, step.head)
    return load_score_tensor(params.score.bias, pos, tile.seqlen, params.seqlens)


@gluon.jit
def _probabilities(
    scores: gl.tensor,
    pos: Positions,
    corner: gl.tuple,
    needs_mask: gl.tensor,
    state: LoopState,
    tile: BackwardTile,
    pipes: BackwardLoads,
    params: Params,
    cfg: gl.constexpr,
) -> gl.tensor:
    """Recompute the (64, N) P from the scores, which have not been masked yet."""
    if needs_mask | tile.needs_max:  # Both rare cases share one branch.
        scores = apply_mask(scores, pos, tile.seqlen, params, cfg, corner)
        if cfg.fused_exp and tile.needs_max:
            scores -= _row_stat(state, tile, pipes, ROW_MAX, cfg)
    if not cfg.fused_exp:
        scores -= _row_stat(state, tile, pipes, ROW_MAX, cfg)
    p = recompute_p(scores, _row_stat(state, tile, pipes, LSE_LOG2, cfg), tile.scales, cfg)
    return zero_past_end(p, pos.query, tile.seqlen, params)


@gluon.jit
def _apply_dropout(
    p: gl.tensor,
    pos: Positions,
    count: gl.tensor,
    tile: BackwardTile,
    pipes: BackwardLoads,
    params: Params,
    cfg: gl.constexpr,
) -> gl.tensor:
    words: gl.tuple = ()
    if cfg.kv_outer and params.dropout is not None:
        for i in gl.static_range(2):
            words += (_load_stat(pipes, count, DROPOUT_WORDS + i, cfg).to(gl.int32, bitcast=True),)
    return apply_dropout(p, words, pos, tile.seqlen, params, cfg)


@gluon.jit
def _store_bias_vectors(ds: gl.tensor, corner: gl.tuple, head: gl.tensor, seqlen: SeqlenInfo, params: Params) -> None:
    """As `store_bias_grad` with queries outside, but after shuffles that give each thread 16 adjacent bytes."""
    ds = vectorised(ds.to(params.dbias.base.dtype.element_ty))
    queries = mma.row_indices(corner[0], mma.layout_of(ds.type))[:, None]
    keys = corner[1] + gl.arange(0, ds.shape[1], gl.SliceLayout(0, ds.type.layout))[None, :]
    store_bias_grad(ds, Positions(queries, keys, head), seqlen, params)


@gluon.jit
def _issue_dq(
    state: LoopState,
    tile: BackwardTile,
    pipes: BackwardLoads,
    ds_pipeline: Pipeline,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> gl.tensor:
    """Issue dQ for the previous step. Before a tile's first step the MMA reads stale data, and its result is unused."""
    keys = stage_buffers(pipes.outer_qk, tile.work_count)
    return issue_dq_half(ds_pipeline, state.count - 1, state.last_dq_tile >= 0, keys, WG, cfg)


@gluon.jit
def release_outer(
    pipes: BackwardLoads, tile: BackwardTile, when: gl.tensor, cfg: gl.constexpr, SYNCED: gl.constexpr = False
) -> None:
    """Release the outer tiles' stages, except K's where `finish_dq` still needs it."""
    if not cfg.accumulates_dq:
        consumer_release(pipes.outer_qk, tile.work_count, when, SYNCED)
    if cfg.computes_dq_or_dk:
        consumer_release(pipes.outer_dov, tile.work_count, when, SYNCED)


@gluon.jit
def _p_and_ds(
    state: LoopState,
    step: Step,
    inner_qk: gl.tuple,
    tile: BackwardTile,
    pipes: BackwardLoads,
    params: Params,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> gl.tuple:
    """Return P after dropout, dS as an MMA operand, both (64, N), and the inner tile of dO or V."""
    dtype: gl.constexpr = inner_qk[0].dtype
    pending_s = mma.issue_ss(_outer_rows(pipes.outer_qk, tile, WG), inner_qk)
    inner_dov = consumer_wait(pipes.inner_dov, state.count)
    if cfg.computes_dq_or_dk:
        pending_dp = mma.issue_ss(_outer_rows(pipes.outer_dov, tile, WG), inner_dov)
    if cfg.kv_outer and cfg.prefetched_stats == 0:
        consumer_wait(pipes.row_stats, state.count)
    if cfg.staged_bias:
        bias = _staged_bias(pipes, state.count, WG, cfg)
    else:  # With keys outside, each entry would hold a whole register until the scores arrive.
        bias = None if params.score.bias is None or cfg.kv_outer else _load_bias(step, tile, dtype, params, WG, cfg)
    acc_s = warpgroup_mma_wait(1 if cfg.computes_dq_or_dk else 0, deps=[pending_s])

    outer = outer_positions(tile.work, dtype, WG, cfg)
    inner = mma.column_indices(step.start, acc_s, cfg.has_mask_mod)[None, :]
    pos = Positions(inner if cfg.kv_outer else outer, outer if cfg.kv_outer else inner, step.head)
    corner = (tile.work.block * cfg.tile_outer + WG * ROWS, step.start)
    diagonal = -tile.seqlen.diagonal if cfg.kv_outer else tile.seqlen.diagonal
    distance = mma.distances(corner[0] + diagonal, step.start, acc_s)
    scores, tanh, _, slope, _ = compute_scores(
        acc_s, False, pos, tile.seqlen, tile.scales, params, cfg, None, bias, distance
    )
    p = _probabilities(scores, pos, corner, step.needs_mask, state, tile, pipes, params, cfg)
    if cfg.exp_overlaps_dp:  # ptxas would wait for dP first, but does not move that wait above another.
        p = mma.pinned(p)
        consumer_wait(pipes.inner_dov, state.count)
    if cfg.computes_dq_or_dk:
        dp = warpgroup_mma_wait(0, deps=[pending_dp])
    # Dropout comes after the wait for dP, or its keys would spill.
    p_dropped, ds = _apply_dropout(p, pos, state.count, tile, pipes, params, cfg), ()
    if cfg.computes_dq_or_dk:
        ds = softmax_backward(p, p_dropped, dp, _row_stat(state, tile, pipes, DELTA, cfg), params)
        ds = zero_past_end(score_mod_backward(ds, p, slope, params, cfg), pos.query, tile.seqlen, params)
        if cfg.vector_dbias:
            _store_bias_vectors(ds, corner, step.head, tile.seqlen, params)
        else:
            store_bias_grad(ds, pos, tile.seqlen, params)
        ds = mma.acc_to_operand(softcap_backward(ds, tanh, params), cfg.head_dim_chunks[0], dtype)
    return p_dropped, ds, inner_dov


@gluon.jit
def backward_step(
    state: LoopState,
    step: Step,
    tile: BackwardTile,
    pipes: BackwardLoads,
    dq_pipelines: gl.tuple,
    accum: DqAccum,
    params: Params,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> LoopState:
    """Accumulate one inner block into dQ or dK and into dV, and add the previous block's dQ if that is fused."""
    count, acc, acc_dv = state.count, state.acc, state.acc_dv
    ds_pipeline, accum_pipeline = dq_pipelines
    inner_qk = consumer_wait(pipes.inner_qk, count)
    if cfg.accumulates_dq:
        sync.pingpong_sync(WG)
    p_dropped, ds, inner_dov = _p_and_ds(state, step, inner_qk, tile, pipes, params, WG, cfg)
    if cfg.accumulates_dq:
        sync.pingpong_arrive(WG)
    if not cfg.branches_to_release:
        release_outer(pipes, tile, step.ends_tile, cfg, SYNCED=True)
    elif step.ends_tile:
        release_outer(pipes, tile, True, cfg, SYNCED=True)
    if cfg.computes_dv:
        p_dropped = mma.acc_to_operand(p_dropped, cfg.v_dim_chunks[0], inner_qk[0].dtype)
    else:
        consumer_release(pipes.inner_dov, count, SYNCED=True)

    if cfg.accumulates_dq:
        pending_dq = _issue_dq(state, tile, pipes, ds_pipeline, WG, cfg)
    if cfg.computes_dv:
        pending_dv = mma.issue_rs(acc_dv, p_dropped, inner_dov)
    if cfg.computes_dq_or_dk:
        pending_acc = mma.issue_rs(acc, ds, inner_qk)
    if cfg.kv_outer and not cfg.saves_registers:  # The producer's wait for this stage holds up its other loads.
        warpgroup_barrier()
        consumer_release(pipes.row_stats, count, SYNCED=True)
    if cfg.accumulates_dq:
        store_ds(ds_pipeline, count, ds, WG)
        early = None if cfg.saves_registers else dq_half_addresses(accum, state.last_dq_tile, WG, cfg)
        dq_half = warpgroup_mma_wait(len(acc) + len(acc_dv), deps=[pending_dq])
        fence_async_shared()  # After the atomics, the fence would wait for them.
        if state.last_dq_tile >= 0:
            addresses = dq_half_addresses(accum, state.last_dq_tile, WG, cfg) if cfg.saves_registers else early
            accumulate_dq_half(dq_half, addresses)
        warpgroup_barrier()
        producer_commit(ds_pipeline, count, SYNCED=True)
        if cfg.orders_dq:
            producer_commit(accum_pipeline, count - 1, state.last_dq_tile >= 0, SYNCED=True)
        if cfg.saves_registers:
            consumer_release(pipes.row_stats, count, SYNCED=True)
    next_stats = prefetch_row_stats(pipes, count + 1, not step.ends_head, cfg)

    if cfg.computes_dv:
        acc_dv = mma.wait(pending_dv, len(acc))
        consumer_release(pipes.inner_dov, count, SYNCED=True)
    if cfg.computes_dq_or_dk:
        acc = mma.wait(pending_acc)
    consumer_release(pipes.inner_qk, count, SYNCED=True)
    count += 1
    if params.local.right is not None:  # Triton 3.9 would derive it from the step, outside the uniform registers.
        count = sync.no_hoist(count)
    return LoopState(count, acc, acc_dv, step.dq_tile, next_stats)


@gluon.jit
def finish_dq(
    state: LoopState,
    tile: BackwardTile,
    pipes: BackwardLoads,
    dq_pipelines: gl.tuple,
    accum: DqAccum,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    """Accumulate dQ for the tile's last step, then release the K stage and the accumulator's blocks."""
    ds_pipeline, accum_pipeline = dq_pipelines
    dq_half = warpgroup_mma_wait(0, deps=[_issue_dq(state, tile, pipes, ds_pipeline, WG, cfg)])
    consumer_release(pipes.outer_qk, tile.work_count)
    if state.last_dq_tile >= 0:
        accumulate_dq_half(dq_half, dq_half_addresses(accum, state.last_dq_tile, WG, cfg))
    warpgroup_barrier()
    if cfg.orders_dq:
        producer_commit(accum_pipeline, state.count - 1, state.last_dq_tile >= 0)
    else:
        consumer_release(accum_pipeline, tile.work_count)
