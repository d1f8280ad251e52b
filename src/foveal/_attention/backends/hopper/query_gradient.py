"""dQ, where the kernel that owns keys makes it too.

Both warpgroups leave their dS in shared memory. A step later, so that neither waits for the other, each multiplies
all of it by K for its half of dQ, and adds that to an fp32 sum. A last pass scales and rounds the sum.

The sum has a row for each of the terms' (see terms.py). Each strip of 16 rows lies in the order of a warp's
accumulator registers, so that threads add straight from those, and a warp covers 512 adjacent bytes at a time.
"""

from dataclasses import replace

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...._runtime import Buffer, Plan
from ...._runtime.pdl import pdl_wait_and_launch
from ...kernels import tiles
from ...kernels.describe import schedule_of, view
from ...kernels.records import Config, Problem, Schedule, Terms, View
from ...kernels.sequence import Sequence, locate, sequence_at
from ...kernels.terms import sums_at
from ...problem import Operands
from . import products, rings
from .products import ROWS
from .rings import Ring

STRIP = tl.constexpr(16)


def exchange_bytes(cfg: Config) -> int:
    return 2 * cfg.own * cfg.step * 2


@gluon.jit
def exchange_for(dtype: gl.constexpr, cfg: gl.constexpr) -> Ring:
    """Two slots of dS. A warpgroup publishes one only when it has finished with the other, so none is released."""
    ds = gl.allocate_shared_memory(dtype, [2, cfg.own, cfg.step], gl.NVMMASharedLayout(128, 16, rank=2))
    return rings.around((ds,), 2, 0)


@gluon.jit
def issue_half(
    exchange: Ring, count: gl.tensor, when: gl.tensor, keys: gl.tuple, GROUP: gl.constexpr, cfg: gl.constexpr
) -> gl.tensor:
    """Half of the queries where a step has 128, and otherwise half of the head dim."""
    ds = rings.receive(exchange, count, when)[0]
    if cfg.step > ROWS:
        ds, k = ds.slice(GROUP * ROWS, ROWS, dim=1), keys[0]
    else:
        k = keys[GROUP] if len(keys) == 2 else keys[0].slice(GROUP * 64, 64, dim=1)
    WIDTH: gl.constexpr = k.shape[1]
    unused = products.zeros((WIDTH,), k.dtype)[0]
    return warpgroup_mma(ds.permute((1, 0)), k, unused, use_acc=False, is_async=True)


@gluon.jit
def leave_ds(exchange: Ring, count: gl.tensor, ds: gl.tensor, GROUP: gl.constexpr) -> None:
    rings.tile(exchange, count)[0].slice(GROUP * ROWS, ROWS).store(ds)


@gluon.jit
def add_half(
    half: gl.tensor,
    terms: Terms,
    head: gl.tensor,
    start: gl.tensor,
    sequence: Sequence,
    problem: Problem,
    GROUP: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    FIRST_HALF: gl.constexpr = cfg.widths[0] if len(cfg.widths) == 2 else 64
    row, column = (start + GROUP * ROWS, 0) if cfg.step > ROWS else (start, GROUP * FIRST_HALF)
    SIZE: gl.constexpr = STRIP * half.shape[1]
    strips = half.reshape(ROWS // STRIP, 2, 8, half.shape[1] // 8, 4, 2).permute(0, 3, 2, 4, 1, 5)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])
    strips = gl.convert_layout(strips.reshape(ROWS // STRIP, SIZE), LAYOUT, assert_trivial=True)
    rows = row + STRIP * products.pinned(gl.arange(0, ROWS // STRIP, gl.SliceLayout(1, LAYOUT)))
    places = gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT))[None, :]
    first = sums_at(terms, rows, head, sequence, problem, cfg)[:, None] + column * STRIP
    gl.atomic_add(first + places % 128 + places // 128 * 128, strips, sem="relaxed")


@triton.jit
def round_query_gradient(terms: Terms, dq: View, problem: Problem, schedule: Schedule, cfg: tl.constexpr) -> None:
    pdl_wait_and_launch()
    # Backwards, because the last sums to be made are still in the cache.
    work = locate(schedule.total - 1 - tl.program_id(0), schedule, problem.layout, cfg)
    if work.tile < 0:
        return
    sequence = sequence_at(problem.layout, work.sequence)
    first = work.tile * cfg.own
    starts = sums_at(terms, first + STRIP * tl.arange(0, cfg.own // STRIP), work.head, sequence, problem, cfg)[:, None]
    tile: tl.tuple = ()
    for i in tl.static_range(len(cfg.widths)):
        strips = tl.load(starts + i * cfg.widths[0] * STRIP + tl.arange(0, STRIP * cfg.widths[i])[None, :])
        strips = strips.reshape(cfg.own // STRIP, cfg.widths[i] // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5)
        tile += (strips.reshape(cfg.own, cfg.widths[i]) * problem.scoring.scale,)
    query = first + tl.arange(0, cfg.own)
    rows = tiles.row_pointers(dq, sequence.q_batch, work.head, sequence.q_start, query)
    tiles.store(rows, query < sequence.q_length, tile, cfg.widths, cfg.dim)


def plan_rounding(plan: Plan, operands: Operands, terms: Terms, dq: Buffer, problem: Problem, cfg: Config) -> None:
    cfg = replace(cfg, own=32, step=0, by_keys=False)
    schedule = schedule_of(operands, cfg)
    plan.launch(round_query_gradient, (schedule.total,), terms, view(dq), problem, schedule, cfg, launch_pdl=True)
