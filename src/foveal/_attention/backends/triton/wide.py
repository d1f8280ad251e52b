"""The kernels for head dims above 256, whose tiles of Q, K, V and their accumulators do not fit on an SM together.

Here a score costs so many FLOPs that it can pass through global memory, a slab at a time: see slabs.py. One kernel
writes a slab, in steps along the head dim. Another multiplies from there, with a thread block for each tile of a
result. Both are then ordinary matrix products. Nothing is added atomically, so the results are deterministic.

| Pass | The slab holds | The second kernel computes |
|---|---|---|
| Forward | The scores, in fp32 | The softmax, and P V |
| Backward | P and dS | dQ = dS K, dK = dS^T Q and dV = P^T dO |
"""

import triton
import triton.language as tl

from ...auxiliary.bwd_preprocess import load_row_stats, row_stats_offset
from ...common import tiles
from ...common.epilogue import scale_or_zero, store_row_outputs
from ...common.mask import BlockRange, Positions, block_at, local_block_range
from ...common.records import Params, RowOutputs, RowStats, View
from ...common.scores import (
    Scores,
    apply_dropout,
    compute_scores,
    get_scales,
    recompute_p,
    score_mod_backward,
    softcap_backward,
    softmax_backward,
)
from ...common.seqlen import SeqlenInfo
from ...common.softmax import finalize, init_softmax, online_softmax
from .backward import sequence_rows
from .slabs import Place, Slab, find_key_tile, find_query_tile, sequences_in, tile_offset, up_to_longest


@triton.jit
def _channels(tensor: View, rows: tl.tuple, first: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    """Return the (M, WIDTH) pointers and mask of the channels from `first`. `rows` is from `sequence_rows`."""
    channels, inside = first + tl.arange(0, WIDTH)[None, :], rows[1][:, None]
    if DIM % WIDTH != 0:
        inside &= channels < DIM
    return rows[0][:, None] + channels * tensor.dim, inside


@triton.jit
def _load(tensor: View, rows: tl.tuple, first: tl.tensor, WIDTH: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    pointers, inside = _channels(tensor, rows, first, WIDTH, DIM)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _store(tensor: View, rows: tl.tuple, first: tl.tensor, values: tl.tensor, DIM: tl.constexpr) -> None:
    pointers, inside = _channels(tensor, rows, first, values.shape[1], DIM)
    tl.store(pointers, values, inside)


@triton.jit
def _offsets(ROWS: tl.constexpr, COLUMNS: tl.constexpr, ROW: tl.constexpr, COLUMN: tl.constexpr = 1) -> tl.tensor:
    """Return the (ROWS, COLUMNS) offsets of a tile with these two strides."""
    return tl.arange(0, ROWS)[:, None] * ROW + tl.arange(0, COLUMNS)[None, :] * COLUMN


@triton.jit
def _key_blocks(query_tile: tl.tensor, seqlen: SeqlenInfo, params: Params, cfg: tl.constexpr) -> BlockRange:
    return local_block_range(query_tile * cfg.tile_outer, cfg.tile_outer, seqlen, params.local, cfg)


@triton.jit
def _query_blocks(key_tile: tl.tensor, seqlen: SeqlenInfo, params: Params, cfg: tl.constexpr) -> BlockRange:
    BY_KEYS: tl.constexpr = cfg.with_keys_outside
    return local_block_range(key_tile * cfg.tile_outer, cfg.tile_outer, seqlen, params.local, BY_KEYS)


@triton.jit
def _visits(blocks: BlockRange, block: tl.tensor) -> tl.tensor:
    in_run = (block >= blocks.first) & (block < blocks.first + blocks.count - blocks.sink_blocks)
    return in_run | (block < blocks.sink_blocks)


# The kernel that writes a slab.


@triton.jit
def _add_channels(
    acc: tl.tensor,
    pair: tl.tuple,
    first: tl.tensor,
    corner: Positions,
    place: Place,
    DIM: tl.constexpr,
    cfg: tl.constexpr,
) -> tl.tensor:
    """Add one step of channels to Q K^T or to dO V^T, whose two tensors are `pair`."""
    query_rows = sequence_rows(pair[0], corner.head, corner.query, place.seqlen, cfg.tile_outer, False)
    key_rows = sequence_rows(pair[1], place.kv_head, corner.key, place.seqlen, cfg.tile_inner, True)
    a, b = _load(pair[0], query_rows, first, cfg.step, DIM), _load(pair[1], key_rows, first, cfg.step, DIM)
    return tiles.dot(a, b, acc, cfg, TRANSPOSE_B=True)


@triton.jit
def _products(
    qk: tl.tuple, dov: tl.tuple, dims: tl.tuple, corner: Positions, place: Place, cfg: tl.constexpr
) -> tl.tuple:
    """Return a tile's Q K^T and dO V^T. Their first `cfg.in_one_loop` channels share a loop, and so a pipeline.

    The two `dims` are given at run time, or LLVM would unroll the other loops whole.
    """
    acc_s = tl.zeros([cfg.tile_outer, cfg.tile_inner], tl.float32)
    acc_dp = tl.zeros([cfg.tile_outer, cfg.tile_inner], tl.float32)
    if cfg.in_one_loop > 0:
        for first in range(0, cfg.in_one_loop, cfg.step):
            acc_s = _add_channels(acc_s, qk, first, corner, place, cfg.dim, cfg)
            acc_dp = _add_channels(acc_dp, dov, first, corner, place, cfg.v_dim, cfg)
    if cfg.in_one_loop < cfg.dim:
        for first in range(cfg.in_one_loop, dims[0], cfg.step):
            acc_s = _add_channels(acc_s, qk, first, corner, place, cfg.dim, cfg)
    if dov is not None and cfg.in_one_loop < cfg.v_dim:
        for first in range(cfg.in_one_loop, dims[1], cfg.step):
            acc_dp = _add_channels(acc_dp, dov, first, corner, place, cfg.v_dim, cfg)
    return acc_s, acc_dp


@triton.jit
def _p_and_ds(
    scores: Scores,
    dp: tl.tensor,
    pos: Positions,
    place: Place,
    row_stats: RowStats,
    params: Params,
    cfg: tl.constexpr,
) -> tl.tuple:
    """Return P after dropout, and dS. Both are zero past the sequence's end, so they are read back without a mask."""
    seqlen = place.seqlen
    row_max, lse_log2, delta = load_row_stats(
        row_stats, row_stats_offset(row_stats, pos.head, seqlen, params) + pos.query
    )
    p = recompute_p(scores.final - row_max, lse_log2, get_scales(params, seqlen, place.kv_head), cfg)
    p_dropped = apply_dropout(p, (), pos, seqlen, params, cfg)
    ds = score_mod_backward(softmax_backward(p, p_dropped, dp, delta, params), p, scores.slope, params, cfg)
    real = pos.query < seqlen.q_length
    return tl.where(real, p_dropped, 0.0), tl.where(real, softcap_backward(ds, scores.capped, params), 0.0)


@triton.jit
def wide_scores(
    qk: tl.tuple,
    dov: tl.tuple,
    dims: tl.tuple,
    row_stats: RowStats,
    planes: tl.tuple,
    given: Slab,
    longest: tl.tensor,
    params: Params,
    cfg: tl.constexpr,
) -> None:
    """Write each tile of a slab that the next kernel reads. `dov` is (dO, V), or None in the forward pass."""
    TILE: tl.constexpr = cfg.tile_outer
    slab = up_to_longest(given, longest)
    of_key_tile = params.group * slab.query_tiles
    total = slab.heads * slab.key_tiles * of_key_tile
    for number in tl.range(tl.program_id(0), total, tl.num_programs(0), disable_licm=True):
        index = tl.cast(number, tl.int32)
        place, key_tile, has_keys = find_key_tile(slab, index // of_key_tile, params, TILE)
        seqlen, query_tile = place.seqlen, slab.first_tile + index % slab.query_tiles
        blocks = _key_blocks(query_tile, seqlen, params, cfg)
        is_read = _visits(blocks, key_tile)
        if dov is not None:  # Either range may include a tile in which nothing is visible.
            is_read |= _visits(_query_blocks(key_tile, seqlen, params, cfg), query_tile)
        if is_read & has_keys & (query_tile * TILE < seqlen.q_length):
            head = place.kv_head * params.group + index % of_key_tile // slab.query_tiles
            corner = Positions(query_tile * TILE, key_tile * TILE, head)
            acc_s, acc_dp = _products(qk, dov, dims, corner, place, cfg)
            pos = Positions(corner.query + tl.arange(0, TILE)[:, None], corner.key + tl.arange(0, TILE)[None, :], head)
            needs_mask = (corner.key < blocks.unmasked_start) | (corner.key + TILE > blocks.unmasked_stop)
            if params.mask is not None:
                needs_mask = True
            scales = get_scales(params, seqlen, place.kv_head)
            scores = compute_scores(acc_s, needs_mask, pos, seqlen, scales, params, cfg)
            values = (scores.final,) if dov is None else _p_and_ds(scores, acc_dp, pos, place, row_stats, params, cfg)
            for i in tl.static_range(len(planes)):
                tl.store(planes[i] + index.to(tl.int64) * (TILE * TILE) + _offsets(TILE, TILE, TILE), values[i])


# The kernels that read a slab. A tile of a result has `cfg.width` channels.


@triton.jit
def _key_step(
    step: tl.tensor, blocks: BlockRange, slab: Slab, work: tl.tuple, params: Params, cfg: tl.constexpr
) -> tl.tuple:
    """Return the first key of a step through a query tile's blocks, and where its scores begin in the slab."""
    TILE: tl.constexpr = cfg.tile_outer
    place, member, query_tile = work
    step = tl.cast(step, tl.int32)
    start, within = block_at(blocks, step // (TILE // cfg.step), None, cfg)[0], step % (TILE // cfg.step) * cfg.step
    return start + within, tile_offset(slab, place.origin + start // TILE, member, query_tile, params, TILE) + within


@triton.jit
def _output_tile(
    index: tl.tensor,
    scores: tl.tensor,
    v: View,
    out: View,
    row_outputs: RowOutputs,
    slab: Slab,
    params: Params,
    cfg: tl.constexpr,
) -> None:
    """Compute `cfg.rows` rows of a query tile. The thread blocks of all its channels take the same softmax."""
    TILE: tl.constexpr = cfg.tile_outer
    PARTS: tl.constexpr = (cfg.v_dim + cfg.width - 1) // cfg.width
    channel, row = index % PARTS * cfg.width, index // PARTS % (TILE // cfg.rows) * cfg.rows
    work = find_query_tile(slab, index // (PARTS * TILE // cfg.rows), params, TILE)
    place, member, query_tile = work
    seqlen, head, first = place.seqlen, place.kv_head * params.group + member, query_tile * TILE + row
    if first < seqlen.q_length:
        query, scales = first + tl.arange(0, cfg.rows), get_scales(params, seqlen, place.kv_head)
        blocks = _key_blocks(query_tile, seqlen, params, cfg)
        softmax, acc = init_softmax(tl.zeros([cfg.rows], tl.float32)), tiles.zeros(cfg.rows, (cfg.width,))
        for step in range(blocks.count * (TILE // cfg.step)):
            start, offset = _key_step(step, blocks, slab, work, params, cfg)
            block = tl.load(scores + offset + row * TILE + _offsets(cfg.rows, cfg.step, TILE))
            p, rescale, softmax = online_softmax(block, softmax, scales, cfg)
            pos = Positions(query[:, None], start + tl.arange(0, cfg.step)[None, :], head)
            p = apply_dropout(p, (), pos, seqlen, params, cfg)
            rows = sequence_rows(v, place.kv_head, start, seqlen, cfg.step, True)
            values = _load(v, rows, channel, cfg.width, cfg.v_dim)
            acc = tiles.rescale_and_add(acc, rescale, p.to(values.dtype), (values,), cfg)
        row_scale, row_values = finalize(softmax, head, scales, params, cfg)
        if channel == 0:
            store_row_outputs(row_outputs, row_values, query, head, seqlen, params)
        result = scale_or_zero(acc[0], row_scale[:, None])
        _store(out, sequence_rows(out, head, first, seqlen, cfg.rows, False), channel, result, cfg.v_dim)


@triton.jit
def wide_output(
    scores: tl.tensor,
    v: View,
    out: View,
    row_outputs: RowOutputs,
    given: Slab,
    longest: tl.tensor,
    params: Params,
    cfg: tl.constexpr,
) -> None:
    slab = up_to_longest(given, longest)
    PARTS: tl.constexpr = (cfg.v_dim + cfg.width - 1) // cfg.width * (cfg.tile_outer // cfg.rows)
    total = slab.heads * sequences_in(params) * params.group * slab.query_tiles * PARTS
    for index in tl.range(tl.program_id(0), total, tl.num_programs(0), disable_licm=True):
        _output_tile(tl.cast(index, tl.int32), scores, v, out, row_outputs, slab, params, cfg)


@triton.jit
def _dq_tile(index: tl.tensor, ds: tl.tensor, k: View, dq: View, slab: Slab, params: Params, cfg: tl.constexpr) -> None:
    TILE: tl.constexpr = cfg.tile_outer
    PARTS: tl.constexpr = (cfg.dim + cfg.width - 1) // cfg.width
    work, channel = find_query_tile(slab, index // PARTS, params, TILE), index % PARTS * cfg.width
    place, member, query_tile = work
    seqlen = place.seqlen
    if query_tile * TILE < seqlen.q_length:
        blocks, acc = _key_blocks(query_tile, seqlen, params, cfg), tiles.zeros(TILE, (cfg.width,))
        for step in range(blocks.count * (TILE // cfg.step)):
            start, offset = _key_step(step, blocks, slab, work, params, cfg)
            rows = sequence_rows(k, place.kv_head, start, seqlen, cfg.step, True)
            keys = _load(k, rows, channel, cfg.width, cfg.dim)
            acc = tiles.matmul_acc(acc, tl.load(ds + offset + _offsets(TILE, cfg.step, TILE)), (keys,), cfg)
        targets = sequence_rows(dq, place.kv_head * params.group + member, query_tile * TILE, seqlen, TILE, False)
        _store(dq, targets, channel, acc[0] * params.score.scale, cfg.dim)


@triton.jit
def _dk_or_dv_tile(
    index: tl.tensor,
    plane: tl.tensor,
    q_or_dout: View,
    gradient: View,
    sums: tl.tensor,
    slab: Slab,
    params: Params,
    IS_DV: tl.constexpr,
    cfg: tl.constexpr,
) -> None:
    """Add a slab's part of a tile. Until the last slab that has any, the total is kept in the fp32 `sums`."""
    TILE: tl.constexpr = cfg.tile_outer
    DIM: tl.constexpr = cfg.v_dim if IS_DV else cfg.dim
    PARTS: tl.constexpr = (DIM + cfg.width - 1) // cfg.width
    number, channel = index // PARTS, index % PARTS * cfg.width
    place, key_tile, has_keys = find_key_tile(slab, number, params, TILE)
    seqlen, end = place.seqlen, slab.first_tile + slab.query_tiles
    blocks = _query_blocks(key_tile, seqlen, params, cfg)
    begins = tl.where(blocks.count > 0, blocks.first, 0)  # The first slab zeroes the keys that no query sees.
    first, stop = tl.maximum(begins, slab.first_tile), tl.minimum(begins + blocks.count, end)
    if has_keys & ((first < stop) | (slab.first_tile + blocks.count == 0)):
        acc, steps = tiles.zeros(TILE, (cfg.width,)), (stop - first) * (TILE // cfg.step)
        period = tl.maximum(steps, 1)  # The pipeline works out its first addresses even if there is no step.
        for step in range(params.group * steps):
            member, row = tl.cast(step, tl.int32) // period, tl.cast(step, tl.int32) % period * cfg.step
            offset = tile_offset(slab, number, member, first, params, TILE) + row * TILE
            head = place.kv_head * params.group + member
            rows = sequence_rows(q_or_dout, head, first * TILE + row, seqlen, cfg.step, False)
            # Triton would not pipeline a load that `tl.trans` follows, for the first operand of `mma.sync`.
            weights = tl.load(plane + offset + _offsets(TILE, cfg.step, 1, TILE))
            acc = tiles.matmul_acc(acc, weights, (_load(q_or_dout, rows, channel, cfg.width, DIM),), cfg)
        kept = sums + index.to(tl.int64) * (TILE * cfg.width) + _offsets(TILE, cfg.width, cfg.width)
        total = acc[0]
        if begins < slab.first_tile:
            total += tl.load(kept)
        if begins + blocks.count > end:
            tl.store(kept, total)
        else:
            scale = get_scales(params, seqlen, place.kv_head).out if IS_DV else params.score.scale
            targets = sequence_rows(gradient, place.kv_head, key_tile * TILE, seqlen, TILE, True)
            _store(gradient, targets, channel, total * scale, DIM)


@triton.jit
def wide_gradients(
    planes: tl.tuple,
    q: View,
    k: View,
    dout: View,
    gradients: tl.tuple,
    sums: tl.tuple,
    given: Slab,
    longest: tl.tensor,
    params: Params,
    cfg: tl.constexpr,
) -> None:
    """Take the tiles of dQ, which sum the most terms, then those of dK and of dV. Together they fill the last wave."""
    slab = up_to_longest(given, longest)
    PARTS: tl.constexpr = (cfg.dim + cfg.width - 1) // cfg.width
    V_PARTS: tl.constexpr = (cfg.v_dim + cfg.width - 1) // cfg.width
    key_tiles = tl.where(slab.query_tiles > 0, slab.heads * slab.key_tiles, 0)
    first_dk = slab.heads * sequences_in(params) * params.group * slab.query_tiles * PARTS
    first_dv = first_dk + key_tiles * PARTS
    for number in tl.range(tl.program_id(0), first_dv + key_tiles * V_PARTS, tl.num_programs(0), disable_licm=True):
        index = tl.cast(number, tl.int32)
        if index < first_dk:
            _dq_tile(index, planes[1], k, gradients[0], slab, params, cfg)
        elif index < first_dv:
            _dk_or_dv_tile(index - first_dk, planes[1], q, gradients[1], sums[0], slab, params, False, cfg)
        else:
            _dk_or_dv_tile(index - first_dv, planes[0], dout, gradients[2], sums[1], slab, params, True, cfg)
