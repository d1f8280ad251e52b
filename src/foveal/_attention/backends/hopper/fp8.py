"""fp8 in the forward pass: a main loop and a transposed V for fp8 queries, and one more role for an fp8 cache."""

from dataclasses import replace

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...._runtime import Buffer, Plan
from ...._runtime.gluon import warpgroup_barrier
from ...._runtime.pdl import pdl_wait_and_launch
from ...common import tiles
from ...common.params import view
from ...common.records import BlockLists, Config, Params, Schedule, SeqlenParams, View, WorkTable
from ...common.scores import apply_dropout
from ...common.seqlen import get_seqlen_info
from ...common.softmax import SoftmaxState, init_softmax, online_softmax
from ...common.tile_scheduler import get_work_tile, make_schedule
from ...problem import Operands
from ..gluon.kv_loader import TRANSPOSED_V_PADDING, transposed_v_origin
from ..gluon.pipeline import Pipeline, consumer_release, consumer_wait, producer_acquire, producer_commit
from ..gluon.scheduler import next_work
from . import mma
from .forward_mainloop import ForwardPipelines, issue_qk, masked_scores
from .mma import ROWS
from .work_tile import ForwardTile, get_forward_tile

# The main loop with two-level accumulation, for fp8.
#
# An fp8 `wgmma` keeps only about 14 bits of its sum, and truncates the rest. Summed there, O would come out too small
# by a share that grows with the number of keys. Here each block's P V starts from zero, and is then added to O in fp32,
# by the instruction that would rescale O anyway.


@gluon.jit
def _issue_pv(p: gl.tensor, v: gl.shared_memory_descriptor) -> gl.tensor:
    """Issue the product of a (64, N) P with one chunk of V, into an accumulator of its own."""
    v = v.permute((1, 0))  # The stage holds V^T.
    WIDTH: gl.constexpr = v.shape[1]
    operand = gl.convert_layout(p, mma.operand_layout(WIDTH, p.dtype), assert_trivial=True)
    unused = mma.zeros((WIDTH,), p.dtype)[0]
    return warpgroup_mma(operand, v, unused, use_acc=False, is_async=True)


@gluon.jit
def _promote(acc_o: gl.tensor, rescale: gl.tensor, pending_pv: gl.tensor, PENDING: gl.constexpr = 0) -> gl.tensor:
    """Wait for one chunk of P V, with PENDING commit groups behind it, and return O * rescale + P V."""
    pv = warpgroup_mma_wait(PENDING, deps=[pending_pv])
    return mma.pinned(gl.fma(acc_o, mma.per_row(rescale, pv), pv))


@gluon.jit
def _add_pv(acc_o: gl.tuple, rescale: gl.tensor, p: gl.tensor, count: gl.tensor, pipes: ForwardPipelines) -> gl.tuple:
    """Return O * rescale + P V, and release V. The chunks take turns, so that they share their registers."""
    v = consumer_wait(pipes.v, count)
    result: gl.tuple = ()
    for i in gl.static_range(len(v)):
        result += (_promote(acc_o[i], rescale, _issue_pv(p, v[i])),)
    consumer_release(pipes.v, count)
    return result


@gluon.jit
def _softmax_step(
    acc_s: gl.tensor,
    softmax: SoftmaxState,
    count: gl.tensor,
    step: gl.tensor,
    tile: ForwardTile,
    pipes: ForwardPipelines,
    params: Params,
    block_lists: BlockLists,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> gl.tuple:
    """Release K. Return the (64, N) P as an MMA operand, the (64,) factor that rescales O, and the new state."""
    consumer_release(pipes.k, count)
    scores, pos = masked_scores(acc_s, count, step, tile, pipes, params, block_lists, WG, cfg)
    p, rescale, softmax = online_softmax(scores, softmax, tile.scales, cfg)
    p = apply_dropout(p, (), pos, tile.seqlen, params, cfg)
    return mma.acc_to_operand(p, cfg.v_dim_chunks[0], pipes.q.buffers[0].dtype), rescale, softmax


@gluon.jit
def two_level_mainloop(
    count: gl.tensor,
    tile: ForwardTile,
    pipes: ForwardPipelines,
    params: Params,
    block_lists: BlockLists,
    WG: gl.constexpr,
    cfg: gl.constexpr,
) -> gl.tuple:
    """Run over a tile's key blocks, and release every stage. Return O and the softmax's state.

    No MMA of this warpgroup runs during its softmax: the other warpgroups keep the tensor cores busy.
    """
    dtype: gl.constexpr = pipes.q.buffers[0].dtype
    acc_o = mma.zeros(cfg.v_dim_chunks, dtype)
    softmax = init_softmax(gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, mma.acc_layout(cfg.tile_inner, dtype))))
    consumer_wait(pipes.q, tile.q_count)
    if len(cfg.v_dim_chunks) == 1 and cfg.v_dim_chunks[0] <= 64:  # The next Q K^T fits in the registers beside P V.
        acc_s = warpgroup_mma_wait(0, deps=[issue_qk(count, tile, pipes)])
        p, rescale, softmax = _softmax_step(acc_s, softmax, count, 0, tile, pipes, params, block_lists, WG, cfg)
        packed_p = mma.packed(p)
        for step in range(1, tile.steps):
            pending_pv = _issue_pv(mma.unpacked(packed_p, dtype), consumer_wait(pipes.v, count)[0])
            pending_s = issue_qk(count + 1, tile, pipes)
            acc_o = (_promote(acc_o[0], rescale, pending_pv, len(cfg.head_dim_chunks)),)
            consumer_release(pipes.v, count)
            count += 1
            acc_s = warpgroup_mma_wait(0, deps=[pending_s])
            p, rescale, softmax = _softmax_step(acc_s, softmax, count, step, tile, pipes, params, block_lists, WG, cfg)
            packed_p = mma.packed(p)
        consumer_release(pipes.q, tile.q_count)
        acc_o = _add_pv(acc_o, rescale, mma.unpacked(packed_p, dtype), count, pipes)
    else:
        for step in range(tile.steps):
            acc_s = warpgroup_mma_wait(0, deps=[issue_qk(count, tile, pipes)])
            p, rescale, softmax = _softmax_step(acc_s, softmax, count, step, tile, pipes, params, block_lists, WG, cfg)
            acc_o = _add_pv(acc_o, rescale, p, count, pipes)
            count += 1
        consumer_release(pipes.q, tile.q_count)
    return acc_o, softmax


# The kernel that runs before an fp8 forward pass. An fp8 `wgmma` takes V only with the keys on its last axis.
#
# It also wants four adjacent keys of P in each thread, where Q K^T leaves two pairs that lie eight apart. Permuting
# every 16 keys of V here saves the main kernel from shuffling P. Each sequence is padded to whole tiles with zeros.

KEYS = TRANSPOSED_V_PADDING  # in each tile


@triton.jit
def transpose_v(v: View, transposed: View, seqlens: SeqlenParams, schedule: Schedule, cfg: tl.constexpr) -> None:
    pdl_wait_and_launch()
    # The tiles go in reverse, so that those which the main kernel needs first are still in the L2 cache.
    work = get_work_tile(schedule.total - 1 - tl.program_id(0), schedule, seqlens, cfg)
    if work.block < 0:
        return
    seqlen = get_seqlen_info(seqlens, work.sequence)
    position = tl.arange(0, KEYS)
    key = work.block * KEYS + (position & ~14) + (position & 2) * 4 + (position & 12) // 2
    rows = tiles.row_pointers(v, seqlen.k_batch, work.head, seqlen.k_start, key)
    tile = tiles.load(rows, key < seqlen.k_length, 1, cfg.v_dim_chunks, cfg.v_dim)
    batch, column = transposed_v_origin(seqlen, seqlens)
    targets = tiles.row_pointers(transposed, batch, work.head, column + work.block * KEYS, position)[:, None]
    for i in tl.static_range(len(tile)):
        dims = i * cfg.v_dim_chunks[0] + tl.arange(0, cfg.v_dim_chunks[i])[None, :]
        tl.store(targets + dims * transposed.dim, tile[i], dims < cfg.v_dim)


def plan_transpose_v(plan: Plan, operands: Operands, seqlens: SeqlenParams, cfg: Config) -> Buffer:
    """Return V as (sequences or 1, heads, v_dim, keys)."""
    cfg = replace(cfg, tile_outer=KEYS.value, tile_inner=0, kv_outer=True)
    _, _, heads, dim = operands.v.shape
    schedule = make_schedule(operands, cfg, operands.q.shape[2] // heads)
    batches = operands.sequences if operands.cu_seqlens_k is None else 1
    transposed = plan.empty((batches, heads, dim, schedule.tiles * KEYS.value), operands.v.dtype)
    target = view(transposed.permuted(0, 3, 1, 2))
    plan.launch(transpose_v, (schedule.total,), view(operands.v), target, seqlens, schedule, cfg, launch_pdl=True)
    return transposed


# A warpgroup that widens an fp8 cache to the queries' dtype, between the producer's stages and the consumers'.

WIDE_STAGES = gl.constexpr(2)  # of K and of V, after they have been dequantised

# Triton would convert to bf16 one value at a time, at a quarter of the rate.
_TO_BF16 = gl.constexpr("""{
    .reg .b16 pair<2>, half<4>;
    .reg .b32 halves<2>;
    .reg .f32 wide<4>;
    mov.b32 {pair0, pair1}, $2;
    cvt.rn.f16x2.e4m3x2 halves0, pair0;
    cvt.rn.f16x2.e4m3x2 halves1, pair1;
    mov.b32 {half0, half1}, halves0;
    mov.b32 {half2, half3}, halves1;
    cvt.f32.f16 wide0, half0;
    cvt.f32.f16 wide1, half1;
    cvt.f32.f16 wide2, half2;
    cvt.f32.f16 wide3, half3;
    cvt.rn.bf16x2.f32 $0, wide1, wide0;
    cvt.rn.bf16x2.f32 $1, wide3, wide2;
}""")


# Neighbouring threads take 16 bytes from different rows, so the swizzle keeps their banks apart.
_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 16], [16, 2], [4, 1], [0, 1]))


@gluon.jit
def _widen_stage(narrow: Pipeline, wide: Pipeline, count: gl.tensor) -> None:
    sources, targets = consumer_wait(narrow, count), producer_acquire(wide, count)
    for i in gl.static_range(len(sources)):
        values = sources[i].load(_LAYOUT)
        if targets[i].dtype == gl.bfloat16:
            targets[i].store(gl.inline_asm_elementwise(_TO_BF16, "=r,=r,r", [values], gl.bfloat16, True, 4))
        else:
            targets[i].store(values.to(gl.float16))
    fence_async_shared()
    warpgroup_barrier()
    producer_commit(wide, count)
    consumer_release(narrow, count)


@gluon.jit
def dequantise(
    narrow: ForwardPipelines,
    wide: ForwardPipelines,
    work_pipeline: Pipeline,
    params: Params,
    table: WorkTable,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> None:
    count, work_count = 0, 0
    work = next_work(work_pipeline, work_count)
    while work.block >= 0:
        for _ in range(get_forward_tile(work, 0, params, table, block_lists, cfg).steps):
            if cfg.v_first:
                _widen_stage(narrow.v, wide.v, count)
            _widen_stage(narrow.k, wide.k, count)
            if not cfg.v_first:
                _widen_stage(narrow.v, wide.v, count)
            count += 1
        work_count += 1
        work = next_work(work_pipeline, work_count)
