"""The Triton kernels of the indexer. A row is one query, and rows are numbered through the whole batch.

`score_keys` writes the ranks of a slab of rows, and `choose_keys` takes each list's top-k from there. A rank is an
unsigned integer that orders as its score does. The other two kernels gather the keys that a list names.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .._attention.common import tiles
from .._attention.common.pages import load_page, page_exists, row_in_page
from .._attention.common.records import SeqlenParams, Table, View
from .._attention.common.seqlen import LONGEST, SeqlenInfo, find_sequence, get_seqlen_info

NEG_INF = tl.constexpr(float("-inf"))
SIGN = tl.constexpr(0x80000000)
HIDDEN_RANK = tl.constexpr(0)
NAN_RANK = tl.constexpr(0xFFFFFFFE)
LOCAL_RANK = tl.constexpr(0xFFFFFFFF)
DIGIT_BITS = tl.constexpr(6)
DIGITS = tl.constexpr(64)
SAMPLED_BITS = tl.constexpr(18)  # of a rank, which leave 9 of its score's mantissa
SMALLEST_SCALE = tl.constexpr(1e-30)


class Visible(NamedTuple):
    """The tables of a `Rule` that hide keys. Each may be None."""

    first: Any
    stop: Any
    key_mask: Any


class Slab(NamedTuple):
    """The rows that a pair of launches takes, and their scratch: `(rows, lists, width)` of int32."""

    first_row: int
    rows: int
    lists: int
    width: int
    ranks: Any
    best_keys: Any  # or None
    candidates: Any  # `(rows, lists, capacity)`: see `_filter`
    capacity: int


class Query(NamedTuple):
    """Where one row, or a vector of them, lies in Q, and the sequence that may hold it."""

    batch: tl.tensor
    token: tl.tensor
    seq_idx: tl.tensor


@triton.jit
def _query_of(row: tl.tensor, seqlens: SeqlenParams) -> Query:
    batch, token = (row // seqlens.queries).to(tl.int32), (row % seqlens.queries).to(tl.int32)
    if seqlens.cu_seqlens_q is None:
        return Query(batch, token, batch)
    else:
        return Query(batch, token, find_sequence(seqlens.cu_seqlens_q, token, seqlens.sequences, seqlens.queries, 0, 1))


@triton.jit
def _entry(table: Table, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return table.base + row * table.stride + column * table.column_stride


@triton.jit
def _row_of(view: View, query: Query, head: tl.tensor) -> tl.tensor:
    return view.base + query.batch * view.batch + query.token * view.row + head * view.head


@triton.jit
def _keys_in_reach(query: Query, seqlen: SeqlenInfo, cfg: tl.constexpr) -> tl.tensor:
    """Return how many of its sequence's first keys the lengths and the causal rule leave to a query."""
    position = query.token - seqlen.q_start
    is_real = (query.seq_idx == seqlen.seq_idx) & (position >= 0) & (position < seqlen.q_length)
    if cfg.causal:
        return tl.where(is_real, tl.maximum(position + seqlen.diagonal + 1, 0), 0)
    else:
        return tl.where(is_real, seqlen.k_length, 0)


@triton.jit
def _key_range(query: Query, seqlen: SeqlenInfo, visible: Visible, cfg: tl.constexpr) -> tl.tuple:
    """Return a query's first visible key and the one after its last. Both are 0 if it sees none."""
    stop = _keys_in_reach(query, seqlen, cfg)
    first = stop * 0
    if visible.stop is not None:
        stop = tl.minimum(tl.maximum(tl.load(_entry(visible.stop, query.batch, query.token)), 0), stop).to(tl.int32)
    if visible.first is not None:
        first = tl.minimum(tl.maximum(tl.load(_entry(visible.first, query.batch, query.token)), 0), stop).to(tl.int32)
    return tl.where(first < stop, first, 0), tl.where(first < stop, stop, 0)


@triton.jit
def _key_rows(
    k: View, key: tl.tensor, wanted: tl.tensor, seqlen: SeqlenInfo, seqlens: SeqlenParams, cfg: tl.constexpr
) -> tl.tuple:
    """Return pointers to the first head of these keys of the sequence, and which of them exist and are wanted."""
    if cfg.page_size > 0:
        page = load_page(key, wanted, seqlen, seqlens, cfg)
        return k.base + page * k.batch + row_in_page(key, seqlen, cfg) * k.row, page_exists(page, seqlens)
    else:
        return tiles.row_pointers(k, seqlen.k_batch, 0, seqlen.k_start, key), wanted


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(score).to(tl.uint32, bitcast=True)
    rank = tl.where(score >= 0, SIGN + magnitude, SIGN - magnitude)
    return tl.where(score != score, NAN_RANK, tl.where(score == NEG_INF, HIDDEN_RANK, rank))


@triton.jit
def _score_of(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank >= SIGN, rank - SIGN, (SIGN - rank) | SIGN).to(tl.float32, bitcast=True)


@triton.jit
def score_keys(
    q: View, k: View, weights: View, slab: Slab, seqlens: SeqlenParams, visible: Visible, cfg: tl.constexpr
) -> None:
    """Rank the blocks that a tile of rows may see, for one list. The grid's second axis divides the keys.

    Keys lie down the product and heads along it, so that a thread holds most of the terms of each sum over the heads.
    """
    ROWS: tl.constexpr = cfg.tile_outer
    KEYS: tl.constexpr = cfg.tile_inner
    HEADS: tl.constexpr = cfg.padded_heads
    BLOCK: tl.constexpr = cfg.padded_block
    BLOCKS: tl.constexpr = KEYS // BLOCK
    first_slot, group = tl.program_id(0) // slab.lists * ROWS, tl.program_id(0) % slab.lists
    slot = tl.minimum(first_slot + tl.arange(0, ROWS), slab.rows - 1)  # A short tile repeats its last row.
    query = _query_of(slab.first_row + slot, seqlens)

    column = tl.arange(0, ROWS * HEADS)
    row = slab.first_row + tl.minimum(first_slot + column // HEADS, slab.rows - 1)
    owner = Query(row // seqlens.queries, row % seqlens.queries, row)
    head, is_head = group * cfg.heads + column % HEADS, column % HEADS < cfg.heads
    q_tile = tiles.load(_row_of(q, owner, head), is_head, q.dim, cfg.head_dim_chunks, cfg.dim)
    if weights is not None:
        weight = tl.load(_row_of(weights, owner, head), is_head, 0.0).to(tl.float32)
    lists = (slot.to(tl.int64) * slab.lists + group) * slab.width
    lane = tl.arange(0, KEYS)

    for seq_idx in range(tl.min(query.seq_idx, 0), tl.max(query.seq_idx, 0) + 1):
        seqlen = get_seqlen_info(seqlens, tl.cast(seq_idx, tl.int32))
        first, stop = _key_range(query, seqlen, visible, cfg)
        tile_first, tile_stop = tl.min(tl.where(stop > 0, first, LONGEST), 0), tl.max(stop, 0)
        first_step, last_step = tile_first // (BLOCKS * cfg.key_block), tl.cdiv(tile_stop, BLOCKS * cfg.key_block)
        steps = tl.cdiv(tl.maximum(last_step - first_step, 0), tl.num_programs(1))
        first_step += tl.program_id(1) * steps
        for step in range(first_step, tl.minimum(first_step + steps, last_step)):
            key = (step * BLOCKS + lane // BLOCK) * cfg.key_block + lane % BLOCK
            wanted = (lane % BLOCK < cfg.key_block) & (key < tile_stop)
            k_rows, seen = _key_rows(k, key, wanted, seqlen, seqlens, cfg)
            k_tile = tiles.load(k_rows + group * k.head, seen, k.dim, cfg.head_dim_chunks, cfg.dim)
            products = tiles.matmul_nt(k_tile, q_tile, cfg)
            if cfg.relu:
                products = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL)
            if weights is not None:
                products *= weight[None, :]
            if cfg.heads < HEADS:
                products = tl.where(is_head[None, :], products, 0.0)
            scores = tl.sum(tl.reshape(products, [KEYS, ROWS, HEADS]), 2)

            if visible.key_mask is not None:
                seen &= tl.load(_entry(visible.key_mask, seqlen.k_batch, seqlen.k_start + key), seen, 0) != 0
            in_range = (key[:, None] >= first[None, :]) & (key[:, None] < stop[None, :])
            ranks = tl.where(seen[:, None] & in_range, _rank(scores), HIDDEN_RANK)
            block = step * BLOCKS + tl.arange(0, BLOCKS)[:, None]
            places, inside = lists[None, :] + block, block * cfg.key_block < stop[None, :]
            if BLOCK > 1:
                by_block = tl.reshape(ranks, [BLOCKS, BLOCK, ROWS])
                ranks = tl.max(by_block, 1)
                if slab.best_keys is not None:
                    best = tl.min(tl.where(by_block == ranks[:, None, :], tl.arange(0, BLOCK)[None, :, None], BLOCK), 1)
                    tl.store(slab.best_keys + places, block * cfg.key_block + best, inside)
            tl.store(slab.ranks + places, ranks.to(tl.int32, bitcast=True), inside)


@triton.jit
def _load_ranks(ranks: tl.tensor, block: tl.tensor, bounds: tl.tuple) -> tl.tuple:
    """Return the ranks of these blocks as they are stored, and again with the local blocks' raised."""
    first, first_local, stop = bounds
    stored = tl.load(ranks + block, block < tl.cdiv(stop, 16) * 16)  # Rows are so padded, so the loads can be vectors.
    stored = tl.where((block >= first) & (block < stop), stored.to(tl.uint32, bitcast=True), HIDDEN_RANK)
    return stored, tl.where((block >= first_local) & (stored != HIDDEN_RANK), LOCAL_RANK, stored)


@triton.jit
def _filter(
    ranks: tl.tensor, bounds: tl.tuple, count: int, candidates: tl.tensor, capacity: int, STEP: tl.constexpr
) -> tl.tensor:
    """List the blocks that reach a rank which, by a sample, somewhat more than `count` do. Return their number."""
    first, _, stop = bounds
    lane, stride = tl.arange(0, STEP), tl.cdiv(stop - first, STEP)
    _, sample = _load_ranks(ranks, first + lane * stride, bounds)
    expected = count / stride.to(tl.float32)
    wanted, least = (expected + 4 * tl.sqrt(expected) + 2).to(tl.int32), tl.zeros([], tl.uint32)
    for bit in range(SAMPLED_BITS):
        higher = least | (tl.full([], SIGN, tl.uint32) >> tl.cast(bit, tl.uint32))
        least = tl.where(tl.sum((sample >= higher).to(tl.int32), 0) >= wanted, higher, least)
    found = first * 0
    for offset in range(first // STEP * STEP, stop, STEP):
        _, rank = _load_ranks(ranks, offset + lane, bounds)
        passes = (rank >= least) & (rank != HIDDEN_RANK)
        ends = found + tl.cumsum(passes.to(tl.int32), 0)
        tl.store(candidates + ends - 1, offset + lane, passes & (ends <= capacity))
        found = tl.max(ends, 0)
    tl.debug_barrier()
    return found


@triton.jit
def _blocks_at(places: tl.tensor, candidates: tl.tensor, found: tl.tensor, bounds: tl.tuple) -> tl.tensor:
    """Return the blocks at these places among the `found` candidates or, if there are none, in the whole row."""
    return tl.load(candidates + places, places < found, tl.where(found > 0, bounds[2], bounds[0] + places))


@triton.jit
def choose_keys(
    indices: tl.tensor,
    scores: tl.tensor,
    best_keys: tl.tensor,
    count: int,
    local_blocks: int,
    slab: Slab,
    seqlens: SeqlenParams,
    visible: Visible,
    cfg: tl.constexpr,
) -> None:
    """Write one list, by a radix select: find the rank of its last entry digit by digit, then take what reaches it.

    Each digit is a pass over the row, so a long row is filtered first. A filter that misses is ignored.
    """
    STEP: tl.constexpr = cfg.tile_inner
    program = tl.program_id(0).to(tl.int64)
    query = _query_of(slab.first_row + program // slab.lists, seqlens)
    first_key, stop_key = _key_range(query, get_seqlen_info(seqlens, query.seq_idx), visible, cfg)
    first, stop = first_key // cfg.key_block, tl.cdiv(stop_key, cfg.key_block)
    bounds = (first, stop - local_blocks, stop)
    ranks, candidates = slab.ranks + program * slab.width, slab.candidates + program * slab.capacity
    lane, found = tl.arange(0, STEP), first * 0
    if stop - first > slab.capacity:
        found = _filter(ranks, bounds, count, candidates, slab.capacity, STEP)
        found = tl.where((found >= count) & (found <= slab.capacity), found, 0)
    places = tl.where(found > 0, found, stop - first)

    # Of the ranks that agree with `threshold` in the bits of `known`, the first `needed` are taken.
    threshold, known = tl.zeros([], tl.uint32), tl.zeros([], tl.uint32)
    needed, tied, shift = first * 0 + count, places, first * 0 + 32
    digits = tl.arange(0, DIGITS)
    while (tied > needed) & (shift > 0):
        shift = tl.maximum(shift - DIGIT_BITS, 0)
        counts = tl.zeros([DIGITS], tl.int32)
        for offset in range(0, places, STEP):
            _, rank = _load_ranks(ranks, _blocks_at(offset + lane, candidates, found, bounds), bounds)
            digit_of = ((rank >> shift.to(tl.uint32)) & (DIGITS - 1)).to(tl.int32)
            counts += tl.histogram(digit_of, DIGITS, (rank != HIDDEN_RANK) & ((rank & known) == threshold))
        digit = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= needed, digits, 0), 0)
        needed -= tl.sum(tl.where(digits > digit, counts, 0), 0)
        tied = tl.sum(tl.where(digits == digit, counts, 0), 0)
        threshold |= digit.to(tl.uint32) << shift.to(tl.uint32)
        known |= tl.full([], DIGITS - 1, tl.uint32) << shift.to(tl.uint32)

    out = (slab.first_row * slab.lists + program) * count
    above, ties = first * 0, stop * 0
    for offset in range(0, places, STEP):
        block = _blocks_at(offset + lane, candidates, found, bounds)
        stored, rank = _load_ranks(ranks, block, bounds)
        is_above, is_tie = (rank & known) > threshold, (rank != HIDDEN_RANK) & ((rank & known) == threshold)
        flags = is_above.to(tl.int32) + (is_tie.to(tl.int32) << 16)  # One scan counts both.
        running, total = tl.cumsum(flags, 0), tl.sum(flags, 0)
        ties_so_far = ties + (running >> 16)
        entry = above + (running & 0xFFFF) + tl.minimum(ties_so_far, needed) - 1
        taken = (is_above | (is_tie & (ties_so_far <= needed))) & (entry < count)
        tl.store(indices + out + entry, block, taken)
        if scores is not None:
            tl.store(scores + out + entry, _score_of(stored), taken)
        if best_keys is not None:
            tl.store(best_keys + out + entry, tl.load(slab.best_keys + program * slab.width + block, taken), taken)
        above, ties = above + (total & 0xFFFF), ties + (total >> 16)

    for offset in range(above + tl.minimum(ties, needed), count, STEP):
        entry = offset + lane
        tl.store(indices + out + entry, -1, entry < count)
        if scores is not None:
            tl.store(scores + out + entry, NEG_INF, entry < count)
        if best_keys is not None:
            tl.store(best_keys + out + entry, -1, entry < count)


@triton.jit
def _largest_magnitude(x: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.max(tl.abs(x), 0), SMALLEST_SCALE)


@triton.jit
def scores_backward(
    q: View,
    k: View,
    weights: View,
    keys: View,
    dscores: View,
    dq: View,
    dk: View,
    dweights: View,
    lists: int,
    count: int,
    seqlens: SeqlenParams,
    cfg: tl.constexpr,
) -> None:
    """Differentiate the scores of one list. dK is added atomically, in fp32.

    The factors of each product are scaled to at most 1 before they are rounded, or fp16 would lose small gradients.
    """
    CHUNKS: tl.constexpr = cfg.head_dim_chunks
    query = _query_of(tl.program_id(0) // lists, seqlens)
    group, seqlen = tl.program_id(0) % lists, get_seqlen_info(seqlens, query.seq_idx)
    stop = _keys_in_reach(query, seqlen, cfg)
    head, is_head = group * cfg.heads + tl.arange(0, cfg.padded_heads), tl.arange(0, cfg.padded_heads) < cfg.heads
    chooses = is_head & (tl.load(_row_of(keys, query, group)) >= 0)  # A query that chose nothing may hold anything.
    q_tile = tiles.load(_row_of(q, query, head), chooses, q.dim, CHUNKS, cfg.dim)
    weight = chooses.to(tl.float32)
    if weights is not None:
        weight = tl.load(_row_of(weights, query, head), chooses, 0.0).to(tl.float32)
    weight_scale = _largest_magnitude(weight)

    dq_tile, dweight = tiles.zeros(cfg.padded_heads, CHUNKS), tl.zeros([cfg.padded_heads], tl.float32)
    for offset in range(0, count, cfg.tile_inner):
        entry = offset + tl.arange(0, cfg.tile_inner)
        key = tl.load(_row_of(keys, query, group) + entry * keys.dim, entry < count, -1)
        seen = (key >= 0) & (key < stop)
        grad = tl.load(_row_of(dscores, query, group) + entry * dscores.dim, seen, 0.0)
        k_rows = tiles.row_pointers(k, seqlen.k_batch, group, seqlen.k_start, key)
        k_tile = tiles.load(k_rows, seen, k.dim, CHUNKS, cfg.dim)
        products = tiles.matmul_nt(q_tile, k_tile, cfg)
        active = chooses[:, None] & seen[None, :]
        if cfg.relu:
            active &= products > 0
        dweight += tl.sum(tl.where(active, products * grad[None, :], 0.0), 1)

        grad_scale = _largest_magnitude(grad)
        by_key = tl.where(active, (grad / grad_scale)[None, :], 0.0).to(q_tile[0].dtype)
        by_head = tl.trans(tl.where(active, (weight / weight_scale)[:, None], 0.0).to(q_tile[0].dtype))
        dk_rows = tiles.row_pointers(dk, seqlen.k_batch, group, seqlen.k_start, key)
        summed: tl.tuple = ()
        for i in tl.static_range(len(CHUNKS)):
            summed += (dq_tile[i] + grad_scale * tiles.dot(by_key, k_tile[i], None, cfg),)
            terms = tiles.dot(by_head, q_tile[i], None, cfg) * (grad * weight_scale)[:, None]
            channel = i * CHUNKS[0] + tl.arange(0, CHUNKS[i])[None, :]
            terms = terms.to(dk_rows.dtype.element_ty)
            tl.atomic_add(dk_rows[:, None] + channel, terms, seen[:, None] & (channel < cfg.dim), sem="relaxed")
        dq_tile = summed
    tiles.store(_row_of(dq, query, head), is_head, tiles.scaled(dq_tile, weight[:, None]), CHUNKS, cfg.dim)
    tl.store(_row_of(dweights, query, head), dweight, is_head)


@triton.jit
def weigh_keys(
    q: View,
    k: View,
    lse: View,
    indices: View,
    out: View,
    lists: int,
    entries: int,
    kv_heads_of_list: int,
    scale: float,
    softcap: float,
    seqlens: SeqlenParams,
    cfg: tl.constexpr,
) -> None:
    """Average the probabilities of a tile of one list's keys over the list's heads."""
    KEYS: tl.constexpr = cfg.tile_inner
    BLOCK: tl.constexpr = cfg.padded_block
    BLOCKS: tl.constexpr = KEYS // BLOCK
    CHUNK: tl.constexpr = cfg.head_dim_chunks[0]
    tiles_of_list = tl.cdiv(entries, BLOCKS)
    list_idx, first_entry = tl.program_id(0) // tiles_of_list, tl.program_id(0) % tiles_of_list * BLOCKS
    query = _query_of(list_idx // lists, seqlens)
    group, seqlen = list_idx % lists, get_seqlen_info(seqlens, query.seq_idx)
    stop = _keys_in_reach(query, seqlen, cfg)

    lane = tl.arange(0, KEYS)
    entry = first_entry + lane // BLOCK
    index = tl.load(_row_of(indices, query, group) + entry * indices.dim, entry < entries, -1)
    is_listed = (index >= 0) & (index < tl.cdiv(stop, cfg.key_block)) & (lane % BLOCK < cfg.key_block)
    key = tl.where(is_listed, index, 0).to(tl.int32) * cfg.key_block + lane % BLOCK
    k_rows, seen = _key_rows(k, key, is_listed & (key < stop), seqlen, seqlens, cfg)

    total = tl.zeros([KEYS], tl.float32)
    for kv_head in range(group * kv_heads_of_list, (group + 1) * kv_heads_of_list):
        for first_head in range(0, cfg.heads, cfg.padded_heads):
            member = first_head + tl.arange(0, cfg.padded_heads)
            head, is_head = kv_head * cfg.heads + member, member < cfg.heads
            scores = tl.zeros([KEYS, cfg.padded_heads], tl.float32)
            for first_channel in range(0, cfg.dim, CHUNK):
                channel = first_channel + tl.arange(0, CHUNK)[None, :]
                k_part = tl.load(
                    (k_rows + kv_head * k.head)[:, None] + channel * k.dim, seen[:, None] & (channel < cfg.dim), 0.0
                )
                q_part = tl.load(
                    _row_of(q, query, head)[:, None] + channel * q.dim, is_head[:, None] & (channel < cfg.dim), 0.0
                )
                scores = tiles.dot(k_part, q_part, scores, cfg, TRANSPOSE_B=True)
            scores *= scale
            if softcap is not None:
                scores = softcap * libdevice.tanh(scores / softcap)
            row_lse = tl.load(_row_of(lse, query, head), is_head, NEG_INF).to(tl.float32)[None, :]
            total += tl.sum(tl.where(tl.abs(row_lse) == float("inf"), 0.0, tl.exp(scores - row_lse)), 1)

    total = tl.sum(tl.reshape(tl.where(seen, total, 0.0), [BLOCKS, BLOCK]), 1) / (kv_heads_of_list * cfg.heads)
    stored = first_entry + tl.arange(0, BLOCKS)
    tl.store(_row_of(out, query, group) + stored, total, stored < entries)
