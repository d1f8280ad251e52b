"""The shapes of the Hopper kernels: what was fastest on an H100, with rings as deep as shared memory allows."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from ...._runtime import Device, KernelTooLargeError
from ...kernels.describe import schedule_of
from ...kernels.records import Config
from ...kernels.terms import PADDING
from ...problem import FP8, UNBOUNDED, Operands, Options
from .maps import Source

BARRIER_BYTES = 1024  # and the mailbox, and what the compiler hands to the warps
SHORT_ROWS = 256  # keys
LONG_ROWS = 1024  # keys seen, from which a third warpgroup pays at dim 64, and so does adding to dQ by keys


@dataclass(frozen=True)
class Pipeline(Config):
    groups: int = 2  # consumer warpgroups
    slots: tuple[int, ...] = ()  # of each ring
    boxed: bool = False  # see outlets.py
    staged_bias: bool = False
    hasty: bool = False  # see haste.py
    skips: bool = False  # a warpgroup passes over the last tiles of a job if they are hidden from it
    makes_gradient: bool = False  # dQ or dK, whichever is owned
    makes_dv: bool = False
    adds_dq: bool = False
    early_terms: int = 0  # how many of a step's terms are read during the step before


def forward_pipeline(base: Config, operands: Operands, options: Options, device: Device, staged_bias: bool) -> Pipeline:
    groups, step = _forward_shape(base, operands, options, staged_bias)
    if schedule_of(operands, replace(base, own=64)).total <= device.multiprocessors:
        groups = 1
    elif _has_short_rows(base, operands, options) and operands.q.dtype != FP8:
        step = 64
    return Pipeline(
        **asdict(replace(base, own=64 * groups, step=step)),
        groups=groups,
        boxed=not staged_bias,
        staged_bias=staged_bias,
        hasty=base.fused_exp and operands.q.dtype != FP8,  # whose probabilities have no range to spare
        skips=64 * groups > step and options.right != UNBOUNDED and operands.mask is None,
    )


def _forward_shape(cfg: Config, operands: Operands, options: Options, staged_bias: bool) -> tuple[int, int]:
    """The warpgroups and the keys of a step. Narrow heads spend longer in the softmax, so they need more turns."""
    if _reads_entries(operands, staged_bias):
        return 2, 64
    if staged_bias:
        return 2, 128 if cfg.widest <= 128 and operands.bias.dtype.itemsize == 2 and not options.dropout_p else 64
    seen = 0 if options.dropout_p else _keys_seen(operands, options)
    if cfg.widest <= 64 and seen >= LONG_ROWS:
        return 3, 128
    if operands.q.dtype == FP8:
        return 2, 64 if options.dropout_p else 128
    if cfg.widest <= 96 and seen >= 2 * LONG_ROWS:
        return 3, 64
    return 2, 128 if sum(cfg.widths) <= 192 and sum(cfg.v_widths) <= 128 else 64


def _has_short_rows(cfg: Config, operands: Operands, options: Options) -> bool:
    """So short that what a wide step wastes, past their end or on the diagonal, outweighs what it saves."""
    if options.right == UNBOUNDED:
        return cfg.widest <= 64 and operands.key_positions <= SHORT_ROWS
    return cfg.widest <= 96 and operands.key_positions < LONG_ROWS


def backward_passes(base: Config, operands: Operands, options: Options) -> list[Pipeline]:
    has_spare_registers = not (_reads_entries(operands) or options.softcap or options.dropout_p)
    wide_step = 128 if has_spare_registers else 64
    cfg = replace(Pipeline(**asdict(base)), own=128, makes_gradient=True, boxed=base.widest <= 128)
    by_queries = replace(cfg, step=wide_step if cfg.widest <= 128 else 64)
    by_keys = replace(cfg, step=wide_step if cfg.widest <= 64 else 64, by_keys=True, makes_dv=True)
    if has_spare_registers and by_keys.step == 64 and cfg.fused_exp:
        by_keys = replace(by_keys, early_terms=2)
    for_dv = []
    if cfg.widest > 128:  # the two sums do not fit in the registers together
        for_dv = [replace(by_keys, makes_gradient=False, early_terms=min(by_keys.early_terms, 1))]
        by_keys = replace(by_keys, makes_dv=False)
    if cfg.widest <= 192 and _adding_dq_pays(cfg, operands, options):  # wider tiles leave dS no room
        by_keys = _adding_dq(by_keys)
    by_keys = replace(by_keys, boxed=cfg.boxed and by_keys.widths == by_keys.v_widths)  # dK and dV share a box
    return [by_keys, *for_dv] if by_keys.adds_dq else [by_queries, by_keys, *for_dv]


def _adding_dq_pays(cfg: Config, operands: Operands, options: Options) -> bool:
    least = LONG_ROWS if cfg.widest <= 128 else 2 * LONG_ROWS
    if options.dropout_p:  # a second pass would draw again
        least //= 2
    if options.deterministic or _reads_entries(operands) or _keys_seen(operands, options) < least:
        return False
    # The sum of dQ pads each packed sequence, which must not take more memory than the tokens do.
    return operands.cu_seqlens_q is None or operands.sequences * PADDING.value <= operands.q.shape[1]


def _adding_dq(cfg: Pipeline) -> Pipeline:
    """The warpgroups need halves to share: of a step's queries, or else of the head dim."""
    widths = (32, 32) if cfg.step == 64 and cfg.widths == (64,) else cfg.widths
    return replace(cfg, adds_dq=True, widths=widths, early_terms=min(cfg.early_terms, 1) if len(widths) == 1 else 0)


def fitted(
    cfg: Pipeline, sizes: Sequence[int], least: Sequence[int], wishes: Sequence[int], box_bytes: int, room: int
) -> Pipeline:
    """Each ring gets its `least` slots. What room is left goes to the boxes, and then to the rings in `wishes`."""
    slots = list(least)
    room -= BARRIER_BYTES + sum(count * size for count, size in zip(slots, sizes, strict=True))
    if room < 0:
        raise KernelTooLargeError(f"the rings of a Hopper kernel lack {-room} bytes of shared memory")
    if boxed := cfg.boxed and cfg.groups * box_bytes <= room:
        room -= cfg.groups * box_bytes
    for ring in wishes:
        if sizes[ring] <= room:
            slots[ring] += 1
            room -= sizes[ring]
    return replace(cfg, slots=tuple(slots), boxed=boxed)


def bytes_of(source: Source) -> int:
    return sum(math.prod(piece.tile) * piece.buffer.dtype.itemsize for piece in source.maps) if source else 0


def _reads_entries(operands: Operands, staged_bias: bool = False) -> bool:
    """Whether each score brings operands of its own, which need registers."""
    return operands.mask is not None or (operands.bias is not None and not staged_bias)


def _keys_seen(operands: Operands, options: Options) -> int:
    """By a typical query."""
    if operands.cu_seqlens_k is None:
        queries, keys = operands.q.shape[1], operands.key_positions
    else:  # the longest sequences hold most of the work
        queries = keys = max(
            operands.key_positions // operands.sequences, min(options.max_queries, operands.key_positions)
        )
    if options.right != UNBOUNDED:
        keys -= min(queries, keys) // 2
        if options.left != UNBOUNDED:
            keys = min(keys, options.left + options.right)
    return min(keys, options.chunk or keys)
