"""Which outer tile each linear index stands for. The host builds a Schedule, and kernels decode indices with it."""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime import Device, cdiv, maximum, minimum
from ..heuristics import shares_large_bias, typical_keys_seen
from ..problem import UNBOUNDED, Operands, Options, has_very_long_sums
from .records import Config, Schedule, SeqlenParams
from .seqlen import SeqlenInfo, find_sequence, get_seqlen_info, packed_first_block

PACKED_L2_SWIZZLE = 4  # heads
SPLIT_TILE = 128  # rows. The kernels with smaller tiles have several on each SM.
SHORTEST_SPLIT = 512  # inner rows. A guess: four of the longest steps, which take about as long as a tile's setup.
FEWEST_SPLITS = 3  # A guess: two would not pay for the launch that adds them up.


class Split(NamedTuple):
    """The parts from `first` to `stop`, of the `count` into which a tile's keys are divided."""

    first: tl.tensor
    stop: tl.tensor
    count: tl.tensor
    slot: tl.tensor  # where its partial result goes, if `count` exceeds one


class WorkTile(NamedTuple):
    """One unit of work. The numbers are int32 scalars."""

    sequence: tl.tensor
    head: tl.tensor
    block: tl.tensor  # m_block, or n_block if `kv_outer`; negative if the sequence is too short to have it
    split: tl.tuple  # a Split, or empty in kernels that never split


@triton.jit
def outer_first_block(seqlens: SeqlenParams, seq_idx: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Return the number of a sequence's first outer tile among all the packed ones, or 0 if they are not packed."""
    if cfg.kv_outer:
        return packed_first_block(seqlens.cu_seqlens_k, seq_idx, seqlens.keys, cfg.tile_outer, 1)
    else:
        return packed_first_block(seqlens.cu_seqlens_q, seq_idx, seqlens.queries, cfg.tile_outer, cfg.pack_gqa)


@triton.jit
def get_work_tile(index: tl.tensor, schedule: Schedule, seqlens: SeqlenParams, cfg: tl.constexpr) -> WorkTile:
    """Decode an index. The longest tiles under a causal mask come first: the last queries, or the first keys."""
    if (seqlens.cu_seqlens_k if cfg.kv_outer else seqlens.cu_seqlens_q) is None:
        seq_idx, head, rank = _decode_batched(index, schedule, seqlens)
    else:
        seq_idx, head, rank = _decode_packed(index, schedule, seqlens, cfg)
    num_blocks = num_outer_blocks(get_seqlen_info(seqlens, seq_idx), cfg)
    block = rank if cfg.kv_outer else num_blocks - 1 - rank
    return WorkTile(seq_idx, head, tl.where(block < num_blocks, block, -1), ())


@triton.jit
def _head_and_rank(index: tl.tensor, heads: tl.tensor, num_blocks: tl.tensor, schedule: Schedule) -> tl.tuple:
    """Return the head, and the tile's rank in it. Within a section of `l2_swizzle` heads, the head varies fastest."""
    first = tl.minimum(index // (schedule.l2_swizzle * num_blocks) * schedule.l2_swizzle, schedule.swizzled_heads)
    size = tl.where(first < schedule.swizzled_heads, schedule.l2_swizzle, heads - first)
    within = index - first * num_blocks
    return first + within % size, within // size


@triton.jit
def _decode_batched(index: tl.tensor, schedule: Schedule, seqlens: SeqlenParams) -> tl.tuple:
    pair, rank = _head_and_rank(index, seqlens.sequences * schedule.heads, schedule.tiles, schedule)
    batch_minor = schedule.batch_minor != 0
    minors = tl.where(batch_minor, seqlens.sequences, schedule.heads)
    major, minor = pair // minors, pair % minors
    return tl.where(batch_minor, minor, major), tl.where(batch_minor, major, minor), rank


@triton.jit
def _decode_packed(index: tl.tensor, schedule: Schedule, seqlens: SeqlenParams, cfg: tl.constexpr) -> tl.tuple:
    packed_block = index // schedule.heads
    if cfg.kv_outer:
        seq_idx = find_sequence(seqlens.cu_seqlens_k, packed_block, seqlens.sequences, seqlens.keys, cfg.tile_outer, 1)
    else:
        seq_idx = find_sequence(
            seqlens.cu_seqlens_q, packed_block, seqlens.sequences, seqlens.queries, cfg.tile_outer, cfg.pack_gqa
        )
    first = outer_first_block(seqlens, seq_idx, cfg)
    num_blocks = tl.maximum(outer_first_block(seqlens, seq_idx + 1, cfg) - first, 1)
    head, rank = _head_and_rank(tl.maximum(index - first * schedule.heads, 0), schedule.heads, num_blocks, schedule)
    return seq_idx, head, tl.where(packed_block < first, -1, rank)


@triton.jit
def num_outer_blocks(seqlen: SeqlenInfo, cfg: tl.constexpr) -> tl.tensor:
    return tl.cdiv(seqlen.k_length if cfg.kv_outer else seqlen.q_length * cfg.pack_gqa, cfg.tile_outer)


@triton.jit
def query_and_head(work: WorkTile, schedule: Schedule, tile_rows: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """Return the position in the sequence and the (first) query head of some of a tile's rows, each shaped as those."""
    rows = work.block * cfg.tile_outer + tile_rows
    return rows // cfg.pack_gqa, work.head * schedule.heads_per_block + rows % cfg.pack_gqa


@triton.jit
def unsplit_head(work: WorkTile, schedule: Schedule) -> tl.tensor:
    """Return the head that a backward tile reads. It writes to `work.head`, which counts the parts of a split too."""
    return work.head // schedule.splits[0] if len(schedule.splits) > 0 else work.head


def make_schedule(operands: Operands, cfg: Config, heads_per_block: int = 1) -> Schedule:
    """Order the tiles head by head, so that thread blocks which run together share K and V in the L2 cache."""
    rows = operands.key_positions if cfg.kv_outer else operands.q.shape[1] * cfg.pack_gqa
    heads = operands.q.shape[2] // heads_per_block
    if _is_packed(operands, cfg):
        tiles = rows // cfg.tile_outer + operands.sequences
        return Schedule(tiles * heads, tiles, heads, heads_per_block, swizzled_heads=heads - 1)
    tiles, pairs = cdiv(rows, cfg.tile_outer), heads * operands.sequences
    return Schedule(tiles * pairs, tiles, heads, heads_per_block, swizzled_heads=pairs - 1)


def swizzled_schedule(
    operands: Operands, options: Options, device: Device, cfg: Config, heads_per_block: int = 1
) -> Schedule:
    """Return the order in which thread blocks take tiles.

    Where tiles differ in length, interleave the last heads, so that the GPU ends on the shortest tiles.
    """
    schedule = make_schedule(operands, cfg, heads_per_block)
    if _is_packed(operands, cfg):
        swizzled_heads = (schedule.heads - 1) // PACKED_L2_SWIZZLE * PACKED_L2_SWIZZLE
        return schedule._replace(l2_swizzle=PACKED_L2_SWIZZLE, swizzled_heads=swizzled_heads)
    pairs = schedule.heads * operands.sequences
    if shares_large_bias(operands, device):  # The batch then reads each tile of the bias together.
        return schedule._replace(
            l2_swizzle=operands.sequences, swizzled_heads=pairs - operands.sequences, batch_minor=1
        )
    if options.right == UNBOUNDED and not options.has_mask_function:
        return schedule
    return schedule._replace(swizzled_heads=maximum(pairs - cdiv(device.multiprocessors, schedule.tiles), 0))


# dK and dV get a wave of tiles for so many keys that a query sees, up to a limit. Both are fitted to times on an H100.
KEYS_PER_WAVE, MOST_WAVES = 400, 6
SHARED_GPU_WAVES = 20  # The loss of a few SMs can add a whole wave of tiles, which should cost no more than 5%.


def dkv_heads_per_block(operands: Operands, options: Options, device: Device, cfg: Config) -> int:
    """Return how many query heads a thread block sums dK and dV over: its whole group, unless that leaves SMs idle.

    Each part of a group writes its own gradients, and dispatch.py adds them up. Beside long rows that costs little, so
    those get more waves, of which the last is then a smaller share. It also costs less than a kernel for long sums.
    """
    group = int(operands.q.shape[2] // operands.k.shape[2])
    if group == 1:
        return 1
    waves = minimum(maximum(typical_keys_seen(operands, options) // KEYS_PER_WAVE, 2), MOST_WAVES)
    tiles = (SHARED_GPU_WAVES if options.shares_gpu else waves) * device.multiprocessors
    most = 1
    for heads in (heads for heads in range(2, group + 1) if group % heads == 0):
        if has_very_long_sums(operands, options, True, heads) and not has_very_long_sums(operands, options, True, 1):
            break
        fills_gpu = minimum(make_schedule(operands, cfg, heads).total // tiles, 1)  # A comparison would add plans.
        most = maximum(most, heads * fills_gpu)
    return most


def inner_splits(operands: Operands, options: Options, device: Device, cfg: Config) -> int:
    """Return among how many thread blocks a backward launch splits each tile's inner rows.

    Few queries on many keys give dQ too few tiles to fill the GPU, and many queries on few keys do that to dK and dV.
    Each part then writes its own gradient, as a query head of a group may, and dispatch.py adds them up in order.
    """
    if options.left != UNBOUNDED or options.chunk or options.has_mask_function or options.batch_invariant:
        return 1
    queries = operands.q.shape[1] // (1 if operands.cu_seqlens_q is None else operands.sequences)
    keys = operands.key_positions // (1 if operands.cu_seqlens_k is None else operands.sequences)
    outer, inner = (keys, queries) if cfg.kv_outer else (queries, keys)
    tiles = make_schedule(operands, replace(cfg, tile_outer=SPLIT_TILE)).total
    splits = minimum(2 * device.multiprocessors // tiles, inner // SHORTEST_SPLIT)
    return splits if splits >= FEWEST_SPLITS and inner >= 4 * outer else 1


def with_splits(schedule: Schedule, splits: int) -> Schedule:
    if splits == 1:
        return schedule
    total, heads = schedule.total * splits, schedule.heads * splits
    return Schedule(total, schedule.tiles, heads, schedule.heads_per_block, splits=(splits,))


def _is_packed(operands: Operands, cfg: Config) -> bool:
    return (operands.cu_seqlens_k if cfg.kv_outer else operands.cu_seqlens_q) is not None
