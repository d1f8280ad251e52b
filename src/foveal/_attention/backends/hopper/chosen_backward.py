"""The backward kernel for chosen keys over a latent. A thread block takes 64 heads of one query, and gathers its keys.

The atomics on dK and dV bound it: the L2 cache adds about 2.5 TB/s. So the 64 heads are summed before each atomic,
though Q, dO and one block of keys then fill the shared memory. No role overlaps another, since other SMs keep the L2
cache busy while this one multiplies. The next keys arrive during the atomics, which do not need them.

Sums that outgrow the L2 cache would halve that rate. Each list is then roughly sorted, and the thread blocks sweep
through the keys together: each starts where the others are, and wraps round, like a database's synchronised scans.
"""

from dataclasses import replace
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...._runtime import Device, Plan, cdiv
from ...._runtime.gluon import async_copy_to_shared, warpgroup_barrier
from ...auxiliary.bwd_preprocess import load_row_stats, plan_bwd_preprocess, row_stats_offset
from ...auxiliary.fill_padding import plan_fill_padding
from ...common import tiles
from ...common.params import make_config, make_params, view
from ...common.records import Params, RowStats, View
from ...common.scores import compute_scores, get_scales, recompute_p, softcap_backward, softmax_backward
from ...heuristics import longest_sequence
from ...problem import BackwardInputs, Gradients, Operands, Options
from ..gluon.pipeline import swizzled_tiles
from ..gluon.scheduler import plan_counters
from ..gluon.sync import no_hoist, reduce_add
from ..triton.chosen import allocate_sums, rounded_sums
from . import mma
from .mma import ROWS
from .one_token_pages import RowLists, find_query, plan_row_lists

CHUNK = 128  # channels, of which each warpgroup has half
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SWEEP = gl.constexpr(4096)  # the ticks that a thread block adds to the clock over its list
BUCKETS = 16  # into which a list is sorted


class Clock(NamedTuple):
    """How far, on average, the thread blocks have come in their sweep through the keys."""

    ticks: gl.tensor
    thread_blocks: int  # that run at once


@gluon.constexpr_function
def _acc_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, width // 2, 16])


@gluon.constexpr_function
def _scatter_layout(width: int) -> gl.DistributedLinearLayout:
    """Return an accumulator's layout after the shuffles that give each thread runs of 16 bytes."""
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    every = [[0, 1 << bit] for bit in range(width.bit_length() - 2)] + [[1, 0], [8, 0]]
    registers = [basis for basis in every if basis not in lanes]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0], [0, width // 2]], [], [64, width])


@gluon.jit
def _zeros(WIDTH: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, WIDTH], gl.float32, _acc_layout(WIDTH))


@gluon.jit
def _tile(buffers: gl.tuple) -> gl.tuple:
    """Return the one stage of each buffer. Were its number a constant, every MMA's descriptor would keep a register."""
    stage = no_hoist(gl.to_tensor(0))
    return [buffer.index(stage) for buffer in buffers]


@gluon.jit
def _copy(buffers: gl.tuple, rows: gl.tensor, real: gl.tensor) -> None:
    """Start copying the `real` ones of (64,) rows. The others become zeros."""
    for i in gl.static_range(len(buffers)):
        columns = gl.arange(0, buffers[i].shape[1], gl.SliceLayout(0, COPY))[None, :]
        pointers = rows[:, None] + columns % 64 + (i * buffers[0].shape[1] + columns // 64 * 64)
        async_copy_to_shared(buffers[i], pointers, real[:, None])
    async_copy.commit_group()


@gluon.jit
def _copy_keys(buffers: gl.tuple, k: View, numbers: gl.tensor, params: Params) -> None:
    keys = params.seqlens.keys
    _copy(buffers, tiles.row_pointers(k, numbers // keys, 0, 0, numbers % keys), numbers >= 0)


@gluon.jit
def _numbers(lists: RowLists, first: gl.tensor, length: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """Load the row numbers in 64 slots of this query's list."""
    slots = first + gl.arange(0, ROWS, layout)
    return gl.load(lists.numbers + slots, slots < length, -1)


@gluon.jit
def _issue_tn(a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(a.permute((1, 0)), b, _zeros(b.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def _scatter(sums: gl.tensor, DIM: gl.constexpr, FIRST: gl.constexpr, numbers: gl.tensor, chunk: gl.tensor) -> None:
    """Add a (64, width) chunk to the columns from FIRST of the rows with these (64,) numbers."""
    LAYOUT: gl.constexpr = _scatter_layout(chunk.shape[1])
    numbers = gl.convert_layout(numbers, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, chunk.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    OWN: gl.constexpr = 12 + chunk.shape[1] // 2  # The bits that go by thread are added apart from the constant ones.
    pointers = sums + numbers.to(gl.int64) * DIM + (columns & OWN) + (FIRST + (columns & ~OWN))
    reduce_add(pointers.to(gl.int64), gl.convert_layout(chunk, LAYOUT), numbers >= 0)


@gluon.jit
def hopper_chosen_backward(
    q: View,
    k: View,
    dout: View,
    lists: RowLists,
    row_stats: RowStats,
    dq: View,
    dk_sums: gl.tensor,
    dv_sums: gl.tensor,
    clock: Clock,
    params: Params,
    cfg: gl.constexpr,
) -> None:
    """Store dQ, and add to the fp32 sums of dK and dV. Without `dv_sums`, dV is added to dK."""
    dtype: gl.constexpr = q.base.dtype.element_ty
    SCORES: gl.constexpr = _acc_layout(ROWS)
    head_tiles = gl.cdiv(params.heads, ROWS)
    token, first_head = gl.program_id(0) // head_tiles, gl.program_id(0) % head_tiles * ROWS
    seqlen, query = find_query(token, params)
    if (query < 0) | (query >= seqlen.q_length):
        return
    length, scales = gl.load(lists.lengths + token), get_scales(params, seqlen, 0)
    lists = RowLists(lists.numbers + token.to(gl.int64) * lists.width, lists.width, lists.lengths)

    steps, start = gl.cdiv(length, ROWS), 0
    if clock is not None:
        ticks = gl.atomic_add(clock.ticks, 0, sem="relaxed") & 0x7FFFFFFF
        start = ticks // clock.thread_blocks % SWEEP * steps // SWEEP

    smem_q = swizzled_tiles(dtype, ROWS, cfg.head_dim_chunks, 1)
    smem_k = swizzled_tiles(dtype, ROWS, cfg.head_dim_chunks, 1)
    smem_dout = swizzled_tiles(dtype, ROWS, cfg.v_dim_chunks, 1)
    smem_scores = swizzled_tiles(dtype, ROWS, (ROWS, ROWS), 1)
    heads = first_head + gl.arange(0, ROWS, gl.SliceLayout(1, COPY))
    is_head = heads < params.heads
    _copy(_tile(smem_q), tiles.row_pointers(q, seqlen.q_batch, heads, seqlen.q_start, query), is_head)
    _copy(_tile(smem_dout), tiles.row_pointers(dout, seqlen.q_batch, heads, seqlen.q_start, query), is_head)
    _copy_keys(_tile(smem_k), k, _numbers(lists, start * ROWS, length, gl.SliceLayout(1, COPY)), params)
    head = first_head + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))[:, None]
    stats_offset = row_stats_offset(row_stats, gl.minimum(head, params.heads - 1), seqlen, params) + query
    row_max, lse_log2, delta = load_row_stats(row_stats, stats_offset)

    acc_dq = [_zeros(chunk.shape[2]) for chunk in smem_k]
    for step in range(steps):
        first = (start + step) % steps * ROWS
        if clock is not None:
            gl.atomic_add(clock.ticks, SWEEP // steps, sem="relaxed")
        counted = (_numbers(lists, first, length, gl.SliceLayout(0, SCORES))[None, :] >= 0) & (head < params.heads)
        targets = _numbers(lists, first, length, gl.SliceLayout(1, SCORES))
        ahead = gl.where(step + 1 < steps, (first + ROWS) % (steps * ROWS), length)
        following = _numbers(lists, ahead, length, gl.SliceLayout(1, COPY))
        async_copy.wait_group(0)
        warpgroup_barrier()
        queries, douts, keys = _tile(smem_q), _tile(smem_dout), _tile(smem_k)
        smem_p, smem_ds = _tile(smem_scores)
        pending_s, pending_dp = mma.issue_ss(queries, keys, None, SCORES), mma.issue_ss(douts, keys, None, SCORES)
        acc_s = warpgroup_mma_wait(len(douts), deps=[pending_s])
        scores = compute_scores(acc_s, False, None, seqlen, scales, params, cfg)
        p = gl.where(counted, recompute_p(scores.final - row_max, lse_log2, scales, cfg), 0.0)
        ds = softmax_backward(p, p, warpgroup_mma_wait(0, deps=[pending_dp]), delta, params)
        smem_p.store(p.to(dtype))
        smem_ds.store(softcap_backward(ds, scores.capped, params).to(dtype))
        fence_async_shared()
        warpgroup_barrier()

        keys = _tile(smem_k)
        pending_dq: gl.tuple = ()
        for i in gl.static_range(len(keys)):
            pending_dq += (warpgroup_mma(smem_ds, keys[i], acc_dq[i], is_async=True),)
        acc_dq = mma.wait(pending_dq)
        warpgroup_barrier()
        _copy_keys(keys, k, following, params)

        for i in gl.static_range(len(smem_q)):
            queries, douts = _tile(smem_q), _tile(smem_dout)
            pending: gl.tuple = (_issue_tn(smem_ds, queries[i]),)
            if i < len(douts):
                pending += (_issue_tn(smem_p, douts[i]),)
            products = mma.wait(pending)
            dk = products[0] * params.score.scale
            if i < len(douts) and dv_sums is None:
                dk += products[1]
            elif i < len(douts):
                _scatter(dv_sums, cfg.v_dim, i * cfg.v_dim_chunks[0], targets, products[1])
            _scatter(dk_sums, cfg.dim, i * cfg.head_dim_chunks[0], targets, dk)
    async_copy.wait_group(0)

    for i in gl.static_range(len(acc_dq)):
        chunk = (acc_dq[i] * params.score.scale).to(dtype)
        own = first_head + gl.arange(0, ROWS, gl.SliceLayout(1, chunk.type.layout))[:, None]
        columns = i * cfg.head_dim_chunks[0] + gl.arange(0, chunk.shape[1], gl.SliceLayout(0, chunk.type.layout))
        rows = tiles.row_pointers(dq, seqlen.q_batch, own, seqlen.q_start, query)
        gl.store(rows + columns[None, :], chunk, own < params.heads)


def backward_over_lists(plan: Plan, operands: Operands, options: Options, inputs: BackwardInputs) -> Gradients:
    params = make_params(operands, options, backward=True)
    base = replace(make_config(operands, options, plan.device, min_chunk=64), fused_exp=False)
    row_stats, dsink = plan_bwd_preprocess(plan, operands, inputs, params, base)
    chunks, v_chunks = (tuple(min(dim - at, CHUNK) for at in range(0, dim, CHUNK)) for dim in (base.dim, base.v_dim))
    cfg = replace(base, head_dim_chunks=chunks, v_dim_chunks=v_chunks)
    dq, sums = plan.empty(operands.q.shape, operands.q.dtype), allocate_sums(plan, operands, options.dv_joins_dk)
    plan_fill_padding(plan, params, dq)
    sweeps = _outgrows_l2(operands, options, plan.device)
    lists = plan_row_lists(plan, operands, options, params, (operands.k.shape[1], 1), BUCKETS if sweeps else 1)
    clock = Clock(plan_counters(plan)[0], plan.device.multiprocessors) if sweeps else None
    blocks = lists.lengths.shape[0] * cdiv(params.heads, ROWS.value)
    plan.launch(
        hopper_chosen_backward, (blocks,), view(operands.q), view(operands.k), view(inputs.dout), lists, row_stats,
        view(dq), *sums, clock, params, cfg, num_warps=8,
    )  # fmt: skip
    return Gradients(dq, *rounded_sums(plan, operands, sums), None, dsink)


def _outgrows_l2(operands: Operands, options: Options, device: Device) -> bool:
    """Return whether a sequence's sums take more than half of the L2 cache, which holds many lines twice."""
    channels = operands.k.shape[3] + (0 if options.dv_joins_dk else operands.v.shape[3])
    return bool(2 * 4 * channels * longest_sequence(operands, options) > device.l2_cache)
