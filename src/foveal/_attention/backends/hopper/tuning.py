"""Tile sizes for the Hopper kernels: what was fastest on an H100, with as many stages as shared memory allows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...._runtime import Device, KernelTooLargeError, cdiv, gcd, maximum, minimum, triton_version
from ...auxiliary.dq_postprocess import may_accumulate_dq
from ...common.params import with_branching_score_mod
from ...common.records import Config, Schedule
from ...common.tile_scheduler import dkv_heads_per_block, inner_splits, make_schedule
from ...heuristics import (
    decoding_rows,
    has_narrow_window,
    is_serving,
    loads_per_score,
    longest_rows,
    longest_sequence,
    shares_large_bias,
    typical_keys_seen,
    wastes_large_tiles,
)
from ...mods.graph import parse
from ...problem import FP8, UNBOUNDED, Operands, Options, has_mask, has_very_long_rows
from .costs import Tiling, fastest_tiling
from .support import is_latent, is_wide

BARRIER_BYTES = 1024  # for the mbarriers, the work pipeline and the arguments of the warp-specialised partitions
RESERVED_BYTES = 1024  # of an SM's shared memory, for each thread block
SPARE_ROLE_BYTES = 512  # for the barriers and the scalars of the backward kernel's two more roles
SHORT_ROWS = 256  # keys
LONG_ROWS = 1024  # keys seen, from which a third warpgroup pays at dim 64, and so does accumulating dQ
BESIDE_A_BIAS = 384  # channels of K and V, up to which tiles of 128 rows leave a bias room in shared memory
LONG_TILES = 2048  # keys, from which the launch that resets a tile counter is under 2% of a call
MODELLED_ROWS = 2048  # keys, from which the largest tiles win
FEW_WAVES = 6  # of equal tiles, the last of which may leave so many SMs idle that smaller tiles win
MOST_PACKED_HEADS = 16
ORDERED_WAVES = 4  # of tiles, from which a fixed order for dQ makes up for their staggered start and end
# How long after a key tile the next should start, so as not to wait for its turn at dQ. A causal mask adds two steps.
HALF_STEPS_APART, CAUSAL_HALF_STEPS_APART = 5, 3
SHORT_SCORE_MOD = 12  # operations for each score, beyond which a tile of 128 keys spills
SHORT_MASK_MOD = 8
HEADROOM = 6.0  # as a power of two, by which P may exceed 1. With `max_offset`, it stays within fp16.


@dataclass(frozen=True, kw_only=True)
class HopperConfig(Config):
    warpgroups: int = 2  # consumers, of 64 outer rows each
    other_warps: tuple[int, ...] = (1,)  # of the producer, and of any other roles
    blocks_per_sm: int = 1  # or two or three, of one warpgroup each
    stages: tuple[int, ...] = ()  # of each pipeline, in the order of ForwardLoads or BackwardLoads
    use_tma_store: bool = False  # see epilogue.py
    staged_bias: bool = False  # the bias is loaded by TMA, through a pipeline
    speculative: bool = False  # see speculative_softmax.py
    from_diagonal: bool = False  # key blocks are visited backwards from the diagonal, where ALiBi's scores peak
    skips_masked: bool = False  # a warpgroup skips a tile's last blocks if all its rows mask them
    segment_steps: int = 0  # after which the accumulators are flushed, or 0 for never: see long_sums.py
    segments_by_key: bool = False
    serving: bool = False  # GQA groups share tiles, which come from a WorkTable
    has_all_pages: bool = False  # see one_token_pages.py
    gathers_kv: bool = False  # see kv_loader.py
    dequantises: bool = False  # see fp8.py
    wide: bool = False  # this and the next five: see latent.py
    half: int = 0  # of V's chunks
    latent: bool = False
    holds_back: bool = False
    v_first: bool = False
    headroom: float = 0.0
    computes_dq_or_dk: bool = False  # dK if `kv_outer`, and otherwise dQ
    computes_dv: bool = False
    splits_gradients: bool = False  # both warpgroups take the same 64 keys: the first for dV, and the second for dK
    accumulates_dq: bool = False  # see dq_accum.py
    orders_dq: bool = False  # see dq_order.py
    postprocess: Config | None = None  # of the tiles in dq_accum.py
    saves_registers: bool = False  # in accumulating dQ, nothing is done early if ptxas would spill for it
    branches_to_release: bool = False  # the outer stage, since Triton after 3.6 puts a barrier before every arrival
    exp_overlaps_dp: bool = False  # P's exponentials are taken while the tensor cores compute dP
    prefetched_stats: int = 0  # how many of lse_log2 and delta are loaded a step ahead
    vector_dbias: bool = False  # dS is stored to a 16-bit gradient of the bias, whose rows are aligned
    shares_gpu: bool = False  # kernels of other streams may hold some SMs: see scheduler.py

    @property
    def of_each_warpgroup(self) -> tuple["HopperConfig", "HopperConfig"]:
        return replace(self, warpgroups=1, computes_dq_or_dk=False), replace(self, warpgroups=1, computes_dv=False)


def persistent_blocks(options: Options, device: Device) -> int:
    """Return how many thread blocks a persistent kernel may have: one for each SM outside the margin."""
    if not options.shares_gpu:
        return device.multiprocessors
    return maximum(device.multiprocessors - options.sm_margin, 1)


def shared_memory_of(cfg: HopperConfig, device: Device) -> int:
    return (device.shared_memory + RESERVED_BYTES) // cfg.blocks_per_sm - RESERVED_BYTES


def narrowest_chunk(operands: Operands, options: Options, backward: bool = False) -> int:
    """Return the fewest channels that a head is padded to. Serving, fp8 and dQ's accumulator have layouts for 64."""
    if max(operands.q.shape[3], operands.v.shape[3]) > 32 or operands.q.dtype == FP8 or options.batch_invariant:
        return 64
    return 64 if (_dq_accumulation_pays if backward else is_serving)(operands, options) else 32


def forward_config(
    base: Config, operands: Operands, options: Options, device: Device, staged_bias: bool
) -> HopperConfig:
    if not options.batch_invariant:  # The two branches may round differently.
        base = with_branching_score_mod(base, operands, options)
    (warpgroups, tile_n, blocks_per_sm), pack_gqa = _forward_tiling(base, operands, options, device, staged_bias)
    if options.batch_invariant:
        warpgroups, tile_n = min(warpgroups, 2), _serving_shape(base, operands, options)[1]
    if base.two_level:  # A chunk of P V needs registers beside all of O.
        widest = 64 if warpgroups == 3 else 128
        base = replace(base, v_dim_chunks=(widest, widest)) if base.v_dim_chunks[0] > widest else base
    has_alibi, listed = operands.alibi_slopes is not None, has_mask(operands, options)
    # A window may hide a tile's first block from its last rows. In a narrow one, redoing a step would cost too much.
    speculative = (
        _may_speculate(base, operands, options) and not (has_alibi and listed) and not has_narrow_window(options)
    )
    from_diagonal = speculative and has_alibi
    ends_masked = options.right == 0 if from_diagonal else options.right != UNBOUNDED and not listed
    return HopperConfig(
        **vars(replace(base, tile_outer=64 * warpgroups, tile_inner=tile_n, pack_gqa=pack_gqa)),
        warpgroups=warpgroups,
        blocks_per_sm=blocks_per_sm,
        use_tma_store=not staged_bias and not (blocks_per_sm > 1 and options.block_shape),  # A stage pays better.
        staged_bias=staged_bias,
        speculative=speculative,
        from_diagonal=from_diagonal,
        skips_masked=64 * warpgroups > tile_n and ends_masked,
        shares_gpu=options.shares_gpu,
    )


def _forward_tiling(
    cfg: Config, operands: Operands, options: Options, device: Device, staged_bias: bool
) -> tuple[Tiling, int]:
    """Return the tiling, and how many heads of a GQA group share a tile.

    Sharing puts fewer tokens in a tile, which then has fewer empty rows and fewer masked scores.
    """
    if make_schedule(operands, replace(cfg, tile_outer=64)).total <= device.multiprocessors:
        return _large_tiling(cfg, operands, options, staged_bias)._replace(warpgroups=1), 1
    if _is_modelled(cfg, operands, options, device):
        group = 1 if operands.mask is not None else gcd(operands.q.shape[2] // operands.k.shape[2], MOST_PACKED_HEADS)
        dim = min(cfg.max_padded_dim, 128) if _holds_128_keys(cfg) else cfg.max_padded_dim
        return fastest_tiling(dim, int(group), operands, options, device), int(group)
    if staged_bias and _only_adds_a_bias(cfg, operands, options) and not shares_large_bias(operands, device):
        return Tiling(1, 64, 3), 1
    if _fits_half_an_sm(cfg, operands, options) and wastes_large_tiles(operands, options):
        return Tiling(1, 64, 2), 1
    tiling = _large_tiling(cfg, operands, options, staged_bias)
    return tiling._replace(keys=64) if _has_short_rows(cfg, operands, options) else tiling, 1


def _is_modelled(cfg: Config, operands: Operands, options: Options, device: Device) -> bool:
    """Return whether the largest tiles may lose, and nothing but a mask of the keys adds to a step's time."""
    adds_to_scores = operands.bias is not None or operands.alibi_slopes is not None or loads_per_score(operands)
    if adds_to_scores or options.softcap or options.score_mod or options.has_mask_function or options.dropout_p:
        return False
    if operands.q.dtype == FP8 or options.shares_gpu or options.batch_invariant:
        return False
    keys = longest_sequence(operands, options)
    if UNBOUNDED not in (options.left, options.right):
        keys = minimum(keys, options.left + options.right)
    if keys < MODELLED_ROWS:
        return True
    if options.right != UNBOUNDED or operands.ragged or has_mask(operands, options):  # The tiles differ in length.
        return False
    tiles = make_schedule(operands, replace(cfg, tile_outer=128)).total
    return tiles <= FEW_WAVES * device.multiprocessors and not has_very_long_rows(operands, options)


def _only_adds_a_bias(cfg: Config, operands: Operands, options: Options) -> bool:
    """Return whether a call with a staged bias has short rows, and fits in a third of an SM."""
    does_more = options.softcap or options.score_mod or options.has_mask_function or options.dropout_p
    if does_more or operands.alibi_slopes is not None or loads_per_score(operands, True):
        return False
    is_small = cfg.max_padded_dim <= 64 and operands.q.dtype.itemsize == operands.bias.dtype.itemsize == 2
    is_free = not options.shares_gpu and not options.batch_invariant
    return is_small and is_free and operands.key_positions <= MODELLED_ROWS


def serving_config(base: Config, operands: Operands, options: Options) -> HopperConfig:
    group, dequantises = operands.q.shape[2] // operands.k.shape[2], operands.k.dtype == FP8
    if wide := is_wide(operands):
        warpgroups, tile_m, tile_n = 2, 64, 64
    else:
        warpgroups, tile_n = _serving_shape(base, operands, options)
        tile_m = 64 * warpgroups
    if dequantises:  # A row of a stage must hold 32 bytes.
        chunks, v_chunks = (tuple(max(n, 32) for n in one) for one in (base.head_dim_chunks, base.v_dim_chunks))
        base = replace(base, head_dim_chunks=chunks, v_dim_chunks=v_chunks)
    return HopperConfig(
        **vars(replace(base, tile_outer=tile_m, tile_inner=tile_n, pack_gqa=group)),
        warpgroups=warpgroups,
        other_warps=(4, 4) if dequantises else (4,),
        speculative=_may_speculate(base, operands, options) and not wide and operands.alibi_slopes is None,
        skips_masked=tile_m > 64 and not has_mask(operands, options),
        serving=True,
        gathers_kv=_gathers_kv(base, operands, tile_n),
        dequantises=dequantises,
        wide=wide,
        half=len(base.v_dim_chunks) // 2 if wide else 0,
        latent=is_latent(operands),
        holds_back=is_latent(operands) and not dequantises,
        v_first=is_latent(operands) and dequantises,
        headroom=HEADROOM if wide and not options.max_scores else 0.0,
        shares_gpu=options.shares_gpu,
    )


def jvp_config(base: Config, options: Options) -> HopperConfig:
    """Return the tiles for forward mode. O, S and their tangents take 192 registers."""
    tile_n = 128 if base.max_padded_dim <= 64 and not options.has_mask_function else 64
    return HopperConfig(**vars(replace(base, tile_outer=128, tile_inner=tile_n)), use_tma_store=True)


def _may_speculate(cfg: Config, operands: Operands, options: Options) -> bool:
    """Return whether a call may use the speculative softmax.

    A bias, or a function that computes with the key's index, may rise along the row, so that every step would be
    redone. Batch invariance needs the same answer in serving as elsewhere.
    """
    may_rise = operands.bias is not None or operands.alibi_slopes is not None
    may_rise |= bool(options.score_mod) and parse(options.score_mod).computes_with("kv_idx")
    if options.batch_invariant and (may_rise or has_narrow_window(options)):
        return False
    return (cfg.fused_exp or not may_rise) and not cfg.two_level and not options.max_scores


def _serving_shape(cfg: Config, operands: Operands, options: Options) -> tuple[int, int]:
    """Return the consumer warpgroups and a block's keys. The second follows from the model alone."""
    warpgroups = 1 if decoding_rows(operands, options) else 2
    if operands.k.dtype == FP8:  # The stages of both dtypes share the memory.
        warpgroups = 1 if cfg.max_padded_dim > 128 else warpgroups
    has_tensors = operands.mask is not None or operands.bias is not None
    if cfg.max_padded_dim > 128 or has_tensors or _has_long_function(options) or options.dropout_p:
        return warpgroups, 64
    # A third warpgroup would leave the producer too few registers to gather, and none to a role that dequantises.
    has_room = cfg.max_padded_dim <= 64 and operands.k.dtype != FP8 and not _gathers_kv(cfg, operands, 128)
    return 3 if warpgroups == 2 and has_room else warpgroups, 128


def _gathers_kv(cfg: Config, operands: Operands, tile_n: int) -> bool:
    return operands.page_table is not None and (cfg.page_size % tile_n != 0 or operands.k_start is not None)


def _large_tiling(cfg: Config, operands: Operands, options: Options, staged_bias: bool) -> Tiling:
    """Return the tiling for long rows. The softmax bounds small head dims, so they get three warpgroups."""
    if loads_per_score(operands, staged_bias) or _has_long_function(options):
        return Tiling(2, 64)
    if staged_bias:
        fits = cfg.max_padded_dim <= 128 and operands.bias.dtype.itemsize == 2 and not options.dropout_p
        return Tiling(2, 128 if fits else 64)
    if options.has_mask_function:  # A third warpgroup would spill, and its tile would straddle two blocks of a mask.
        fits_blocks = options.block_shape is None or options.block_shape[1] % 128 == 0
        return Tiling(2, 128 if fits_blocks and cfg.max_padded_dim <= 128 else 64)
    seen = 0 if options.dropout_p else typical_keys_seen(operands, options)
    if cfg.max_padded_dim <= 64 and seen >= LONG_ROWS:
        return Tiling(3, 128)
    if operands.q.dtype == FP8:
        has_three = cfg.max_padded_dim <= 128 and seen >= LONG_ROWS // 2
        return Tiling(3 if has_three else 2, 64 if options.dropout_p else 128)
    if cfg.max_padded_dim <= (128 if _has_light_score_mod(cfg, options) else 96) and seen >= 2 * LONG_ROWS:
        return Tiling(3, 64)
    return Tiling(2, 128 if _holds_128_keys(cfg) else 64)


def _has_light_score_mod(cfg: Config, options: Options) -> bool:
    """Return whether a score function lengthens the softmax, and leaves three warpgroups enough registers."""
    runs_whole = bool(options.score_mod) and not cfg.score_mod_branches
    return runs_whole and not parse(options.score_mod).computes_with("kv_idx")


def _holds_128_keys(cfg: Config) -> bool:
    return sum(cfg.head_dim_chunks) <= 192 and sum(cfg.v_dim_chunks) <= 128


def _fits_half_an_sm(cfg: Config, operands: Operands, options: Options) -> bool:
    """Return whether two thread blocks with tiles of 64 x 64 may share an SM, and fill each other's gaps."""
    is_plain = operands.q.dtype != FP8 and operands.bias is None
    return is_plain and cfg.max_padded_dim <= 128 and not options.shares_gpu and not options.batch_invariant


def _has_short_rows(cfg: Config, operands: Operands, options: Options) -> bool:
    """Return whether a block of 128 keys would waste more, past the end or on the diagonal, than it saves."""
    if operands.q.dtype == FP8:
        return False
    if options.right == UNBOUNDED:
        return cfg.max_padded_dim <= 64 and operands.key_positions <= SHORT_ROWS
    return cfg.max_padded_dim <= 96 and operands.key_positions < LONG_ROWS


def backward_passes(
    base: Config, operands: Operands, options: Options, device: Device, staged_bias: bool
) -> list[HopperConfig]:
    """Return a config for each launch of the backward kernel."""
    has_spare_registers = not (loads_per_score(operands) or options.softcap or options.score_mod or options.dropout_p)
    cfg = HopperConfig(**vars(base), staged_bias=staged_bias, shares_gpu=options.shares_gpu)
    cfg = replace(cfg, tile_outer=128, computes_dq_or_dk=True, use_tma_store=base.max_padded_dim <= 128)
    keys = 128 if has_spare_registers and cfg.max_padded_dim <= 128 else 64
    queries = _query_step(operands.q.shape[1]) if has_spare_registers and cfg.max_padded_dim <= 64 else 64
    has_room = cfg.padded_dim + sum(cfg.v_dim_chunks) <= BESIDE_A_BIAS
    dq_pass = replace(cfg, tile_inner=keys, staged_bias=staged_bias and has_room)
    dkv_pass = replace(cfg, tile_inner=queries, kv_outer=True, computes_dv=True)
    if has_spare_registers and dkv_pass.tile_inner == 64 and cfg.fused_exp and not options.has_mask_function:
        dkv_pass = replace(dkv_pass, prefetched_stats=2)
    # Wider tiles leave dS no room, and the roles that finish dQ count whole tiles.
    may_accumulate = cfg.max_padded_dim <= 192 and inner_splits(operands, options, device, dkv_pass) == 1
    if may_accumulate and options.deterministic:
        may_accumulate = _dq_order_pays(dkv_pass, operands, options, device)
    accumulates = may_accumulate and _dq_accumulation_pays(operands, options._replace(deterministic=False))
    dv_passes = []
    if cfg.max_padded_dim > 128:  # The accumulators of dK and dV do not fit in one warpgroup's registers.
        is_short = minimum(typical_keys_seen(operands, options), operands.q.shape[1]) <= LONG_ROWS
        if not accumulates and (staged_bias or is_short):
            return [dq_pass, replace(dkv_pass, tile_outer=64, splits_gradients=True)]
        dv_passes = [replace(dkv_pass, computes_dq_or_dk=False, prefetched_stats=min(dkv_pass.prefetched_stats, 1))]
        dkv_pass = replace(dkv_pass, computes_dv=False)
    if accumulates:
        dkv_pass = _with_dq_accumulation(dkv_pass, options, has_spare_registers)
    # dK and dV share the epilogue's buffer.
    dkv_pass = replace(dkv_pass, use_tma_store=cfg.use_tma_store and dkv_pass.head_dim_chunks == dkv_pass.v_dim_chunks)
    return [dkv_pass, *dv_passes] if accumulates else [dq_pass, dkv_pass, *dv_passes]


def _query_step(queries: int) -> int:
    """Return the queries of a step: 128, unless that pads them to a fifth more than 64 does."""
    return 64 if 5 * 128 * cdiv(queries, 128) >= 6 * 64 * cdiv(queries, 64) else 128


def is_bound_by_launches(operands: Operands, cfg: Config, device: Device) -> bool:
    """Whether a backward pass is one wave of so few steps that a launch costs more than subtracting row_max in each."""
    is_short = maximum(operands.q.shape[1], operands.key_positions) <= 2 * SHORT_ROWS
    return bool(is_short and make_schedule(operands, cfg).total <= device.multiprocessors)


def _dq_accumulation_pays(operands: Operands, options: Options) -> bool:
    least = LONG_ROWS if max(operands.q.shape[3], operands.v.shape[3]) <= 128 else 2 * LONG_ROWS
    if options.dropout_p:  # A second launch would repeat the dropout draws.
        least //= 2
    return (
        not loads_per_score(operands)
        and typical_keys_seen(operands, options) >= least
        and may_accumulate_dq(operands, options)
    )


def _dq_order_pays(cfg: HopperConfig, operands: Operands, options: Options, device: Device) -> bool:
    """Return whether dQ can be added in a fixed order, and there are enough tiles that they seldom wait for a turn."""
    skips_blocks = options.left != UNBOUNDED or options.chunk or has_mask(operands, options)
    if skips_blocks or options.batch_invariant or cfg.head_dim_chunks[0] < 64:
        return False
    if typical_keys_seen(operands, options) < LONG_ROWS:
        return False
    schedule = make_schedule(operands, cfg, dkv_heads_per_block(operands, options, device, cfg))
    has_heads = schedule.total // schedule.tiles >= _staggered_heads(schedule, operands, options, device, cfg)
    return bool(has_heads and schedule.total >= ORDERED_WAVES * device.multiprocessors)


def _staggered_heads(schedule: Schedule, operands: Operands, options: Options, device: Device, cfg: Config) -> int:
    """Return how many heads must alternate for each one's tiles to start far enough apart. More would miss the L2."""
    half_steps = HALF_STEPS_APART if options.right == UNBOUNDED else CAUSAL_HALF_STEPS_APART
    rows = longest_rows(operands, options, kv_outer=False) * schedule.heads_per_block
    return cdiv(half_steps * cfg.tile_inner // 2 * device.multiprocessors, maximum(rows, 1))


def staggered(schedule: Schedule, operands: Operands, options: Options, device: Device, cfg: Config) -> Schedule:
    """Return the order of the tiles for `orders_dq`. The last section takes the heads that are left over as well."""
    section = _staggered_heads(schedule, operands, options, device, cfg)
    whole_sections = maximum(schedule.total // schedule.tiles // section - 1, 0)
    return schedule._replace(l2_swizzle=section, swizzled_heads=whole_sections * section, batch_minor=0)


def _with_dq_accumulation(cfg: HopperConfig, options: Options, has_spare_registers: bool) -> HopperConfig:
    """Have the dK/dV kernel compute dQ too, if it can.

    Each warpgroup computes half of dQ. If a step has only 64 queries, the head dim must split in two.
    """
    chunks = (32, 32) if cfg.tile_inner == 64 and cfg.head_dim_chunks == (64,) else cfg.head_dim_chunks
    overlaps = has_spare_registers and len(chunks) == 1 and cfg.fused_exp and not options.has_mask_function
    return replace(
        cfg,
        accumulates_dq=True,
        other_warps=(1, 1, 2),
        saves_registers=bool(options.score_mod) or cfg.tile_inner > 64,
        branches_to_release=triton_version() != (3, 6) and cfg.tile_inner > 64 and options.right == UNBOUNDED,
        head_dim_chunks=chunks,
        prefetched_stats=min(cfg.prefetched_stats, 1) if len(chunks) == 1 else 0,
        exp_overlaps_dp=overlaps and not (options.deterministic and cfg.tile_inner > 64),  # That would spill.
        orders_dq=options.deterministic,
    )


def fit_stages(
    cfg: HopperConfig,
    *,
    stage_bytes: Sequence[int],
    min_stages: Sequence[int],
    extra_stage_order: Sequence[int],
    smem_out_bytes: int,
    free: int,
) -> HopperConfig:
    """Give each pipeline its `min_stages`, and share out the `free` bytes of shared memory that are left.

    The epilogue's buffers come first. Then each entry of `extra_stage_order` adds a stage to that pipeline, if it fits.
    """
    stages = list(min_stages)
    free -= BARRIER_BYTES + sum(count * size for count, size in zip(stages, stage_bytes, strict=True))
    if free < 0:
        raise KernelTooLargeError(f"the pipelines of a Hopper kernel lack {-free} bytes of shared memory")
    if use_tma_store := cfg.use_tma_store and cfg.warpgroups * smem_out_bytes <= free:
        free -= cfg.warpgroups * smem_out_bytes
    for pipe in extra_stage_order:
        if stage_bytes[pipe] <= free:
            stages[pipe] += 1
            free -= stage_bytes[pipe]
    return replace(cfg, stages=tuple(stages), use_tma_store=use_tma_store)


def _has_long_function(options: Options) -> bool:
    limits = (
        (options.score_mod, SHORT_SCORE_MOD),
        (options.mask_mod, SHORT_MASK_MOD),
        (options.block_mod, SHORT_MASK_MOD),
    )
    return any(graph and parse(graph).operations_per_score() > limit for graph, limit in limits)
