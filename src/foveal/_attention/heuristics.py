"""Estimates of what kind of call this is, from its shapes. They choose among kernels, and change only the rounding."""

import math

from .._runtime import Buffer, Device, cdiv, maximum, minimum, tf32_allowed
from .problem import UNBOUNDED, Operands, Options, has_additive_mask, has_mask

DECODING_ROWS = 64
FEW_SEQUENCES = 4
FEW_ROWS = 8192  # queries times heads, which leave most of a card idle unless their keys are split
LONG_CACHE = 2048
SHORT_TOKENS = 64
NARROW_WINDOW = 128  # keys. A guess: in wider ones, the scores that small tiles save do not pay for their loads.
NARROW_HEAD = 80  # channels
MANY_HEADS = 1024  # of all the sequences together: several for each SM
HEADS_FOR_SLABS, TOKENS_FOR_SLABS = 32, 1024  # the fewest and the most; beyond those, fp32 slabs have not been timed
ONE_BLOCK = 128  # keys, among which a mask leaves nothing to skip
HEADS_FOR_LISTS = 4  # A guess: with fewer, reading a whole bias once more could cost more than its lists save.


def longest_sequence(operands: Operands, options: Options) -> int:
    """Estimate the keys of the longest sequence. Packed, they are taken to be as many as its queries."""
    keys = operands.key_positions
    if operands.cu_seqlens_k is None:
        return keys
    return maximum(keys // operands.sequences, minimum(options.max_queries, keys))


def longest_rows(operands: Operands, options: Options, kv_outer: bool) -> int:
    """Estimate the keys of the longest sequence if `kv_outer`, and otherwise its queries."""
    if kv_outer:
        return longest_sequence(operands, options)
    queries = operands.q.shape[1]
    if operands.cu_seqlens_q is None:
        return queries
    return maximum(queries // operands.sequences, minimum(options.max_queries, queries))


def wastes_large_tiles(operands: Operands, options: Options, kv_outer: bool = False) -> bool:
    """Return whether an outer tile of 128 rows would compute far more scores than two of 64.

    It is half empty on a short sequence. It visits every block that either half sees, which in a block mask of 64
    may be twice as many, and in a narrow window a third more.
    """
    if options.block_shape is not None and options.block_shape[int(kv_outer)] <= SHORT_TOKENS:
        return True
    return has_narrow_window(options) or longest_rows(operands, options, kv_outer) <= SHORT_TOKENS


def has_narrow_window(options: Options) -> bool:
    return UNBOUNDED not in (options.left, options.right) and options.left + options.right <= NARROW_WINDOW


def typical_keys_seen(operands: Operands, options: Options) -> int:
    """Estimate how many keys a typical query sees."""
    keys = longest_sequence(operands, options)  # The longest sequences hold most of the work.
    queries = operands.q.shape[1] if operands.cu_seqlens_k is None else keys
    if options.right != UNBOUNDED:
        keys -= minimum(queries, keys) // 2
        if options.left != UNBOUNDED:
            keys = minimum(keys, options.left + options.right)
    return minimum(keys, options.chunk or keys)


def loads_per_score(operands: Operands, staged_bias: bool = False) -> bool:
    """Return whether a mask or a bias is loaded from global memory for each score, which takes registers."""
    if has_additive_mask(operands) and staged_bias:
        return False
    has_square_mask = operands.mask is not None and not is_key_mask(operands.mask)
    return has_square_mask or (operands.bias is not None and not staged_bias)


def shares_large_bias(operands: Operands, device: Device) -> bool:
    """Return whether the batch shares a bias that would not stay in the L2 cache beside K and V."""
    bias = operands.bias
    if bias is None or bias.shape[0] != 1 or bias.shape[2] == 1:
        return False
    return 4 * math.prod(bias.shape) * bias.dtype.itemsize > device.l2_cache


def is_key_mask(mask: Buffer) -> bool:
    """Return whether a mask is the same for every query. A tile then needs one row of it, and only where it masks."""
    return mask.strides[2] == 0


def with_bias_as_mask(operands: Operands, options: Options, can_stage: bool = False) -> Operands:
    """Make a bias that all the heads share the call's mask, since as a rule it is zero but for padding.

    It then gets block lists. Blocks that are all -inf are skipped, and those that are all zero run with no mask. Only
    the others add it, so any values give the right result. A kernel that `can_stage` a bias, in shared memory, adds
    it to every block at little cost. So there it stays the bias too, and the lists only skip.
    """
    bias = operands.bias
    if bias is None or bias.strides[1] != 0 or has_mask(operands, options) or options.score_mod or options.softcap:
        return operands
    if operands.key_positions <= ONE_BLOCK or options.batch_invariant or is_serving(operands, options):
        return operands
    if is_key_mask(bias):
        return operands._replace(mask=bias, bias=None)
    if operands.q.shape[2] < HEADS_FOR_LISTS:
        return operands
    return operands._replace(mask=bias, bias=bias if can_stage else None)


def decoding_rows(operands: Operands, options: Options) -> int:
    """If a sequence's queries, times the heads of a group, fit in one small tile: how many they are. Otherwise 0."""
    queries = operands.q.shape[1]
    if operands.cu_seqlens_q is not None:
        queries = minimum(queries, options.max_queries or cdiv(queries, operands.sequences))
    rows = queries * (operands.q.shape[2] // operands.k.shape[2])
    return rows if rows <= DECODING_ROWS and operands.key_positions >= 4 * queries else 0


def is_serving(operands: Operands, options: Options) -> bool:
    """Return whether queries meet a cache, or are far fewer than the keys.

    Then a group shares tiles, and keys are split.
    """
    if operands.page_table is not None or operands.k.dtype != operands.q.dtype or decoding_rows(operands, options):
        return True
    queries, keys = operands.q.shape[1], operands.key_positions
    if operands.cu_seqlens_q is not None:
        return operands.cu_seqlens_k is None or keys >= 4 * queries
    return keys >= maximum(4 * queries, LONG_CACHE) and math.prod(operands.lse_shape) <= FEW_ROWS


def most_tokens(operands: Operands, options: Options) -> int:
    """Estimate the most queries or keys in one sequence. Only packed self-attention has a hint that covers both."""
    queries, keys = operands.q.shape[1], operands.key_positions
    if operands.cu_seqlens_k is not None and options.max_queries and queries == keys:
        return longest_sequence(operands, options)
    return maximum(queries, keys)


def largest_short_tile(operands: Operands) -> int:
    """Return how many tokens' whole backward pass fits in a thread block's registers."""
    row_bytes = max(operands.k.shape[3], operands.v.shape[3]) * operands.q.dtype.itemsize
    return SHORT_TOKENS if row_bytes <= 256 else SHORT_TOKENS // 2


def has_many_short_sequences(operands: Operands, options: Options) -> bool:
    """Return whether the other kernels' tiles would be mostly empty, while a block for each head fills a GPU."""
    return (
        most_tokens(operands, options) <= largest_short_tile(operands)
        and operands.sequences * operands.k.shape[2] >= MANY_HEADS
        and (operands.cu_seqlens_k is not None or not is_serving(operands, options))
    )


def is_small_decoding(operands: Operands, options: Options) -> bool:
    """Return whether so few sequences decode that splitting them all alike is as good as going by their lengths."""
    return operands.sequences <= FEW_SEQUENCES and decoding_rows(operands, options) > 0


def is_dense_decoding(operands: Operands, options: Options) -> bool:
    """Return whether sequences of one length decode into the smallest tile, with 16-bit heads of about 128 channels."""
    usual_heads = operands.k.dtype.itemsize == 2 and 64 < max(operands.k.shape[3], operands.v.shape[3]) <= 128
    return usual_heads and not operands.ragged and 0 < decoding_rows(operands, options) <= 16


def _has_16_bit_heads_up_to(dim: int, operands: Operands) -> bool:
    return operands.k.dtype.itemsize == 2 and max(operands.k.shape[3], operands.v.shape[3]) <= dim


def decodes_many_narrow_heads(operands: Operands, options: Options, multiprocessors: int) -> bool:
    """Return whether sequences of one length decode with heads so narrow that TMA is slow, and need no splitting."""
    if not _has_16_bit_heads_up_to(NARROW_HEAD, operands) or operands.ragged or not decoding_rows(operands, options):
        return False
    return 2 * operands.sequences * operands.k.shape[2] >= 3 * multiprocessors


def has_few_narrow_queries(operands: Operands) -> bool:
    """Return whether a backward pass only streams K and V past queries that would leave half a `wgmma` empty."""
    if not _has_16_bit_heads_up_to(64, operands) or operands.cu_seqlens_q is not None:
        return False
    return operands.q.shape[1] <= SHORT_TOKENS // 2 and operands.key_positions > 2 * ONE_BLOCK


def suits_fp32_slabs(operands: Operands, options: Options, device: Device) -> bool:
    """Return whether an H100 takes a backward pass in fp32 faster by slabs than in the fused kernels.

    Slabs split fp32 as they load it, and run on `wgmma`. But they split no head's rows among thread blocks.
    """
    if device.capability != 90 or operands.q.dtype.itemsize != 4 or tf32_allowed():
        return False
    if operands.ragged or operands.bias is not None or options.has_mask_function:
        return False
    dim, (batch, keys, kv_heads, _) = min(operands.k.shape[3], operands.v.shape[3]), operands.k.shape
    if dim <= 64 or batch * kv_heads < HEADS_FOR_SLABS:
        return False
    return keys <= SHORT_TOKENS or (dim > 96 and maximum(operands.q.shape[1], keys) <= TOKENS_FOR_SLABS)


def decodes_in_full_waves(operands: Operands, options: Options, multiprocessors: int) -> bool:
    """Return whether dense decoding keeps the GPU at least 85% full with one unsplit tile on each SM at a time."""
    tiles = operands.sequences * operands.k.shape[2]
    return is_dense_decoding(operands, options) and 20 * tiles >= 17 * cdiv(tiles, multiprocessors) * multiprocessors
