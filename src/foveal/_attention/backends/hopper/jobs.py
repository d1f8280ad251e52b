"""Blocks stay resident and work through the tiles. The producer finds each job and posts it to the consumers."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...._runtime import Buffer, Plan
from ...._runtime.gluon import warpgroup_barrier
from ...._runtime.pdl import pdl_wait_and_launch
from ...kernels.records import Layout, Schedule
from ...kernels.sequence import Work, locate
from . import rings
from .rings import Ring

WORDS = tl.constexpr(4)


@triton.jit
def reset_counters(words: tl.tensor) -> None:
    pdl_wait_and_launch()
    tl.store(words + tl.arange(0, WORDS), 0)


def plan_counters(plan: Plan) -> list[Buffer]:
    """A few words of zeros. They belong to one call, so that calls on different streams share nothing."""
    words = plan.empty((WORDS.value,), torch.int32)
    plan.launch(reset_counters, (1,), words, num_warps=1, launch_pdl=True)
    return [words[i].unaligned() for i in range(WORDS.value)]


@gluon.constexpr_function
def _word_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def mailbox(READERS: gl.constexpr) -> Ring:
    words: gl.tuple = ()
    for _ in gl.static_range(3):
        words += (gl.allocate_shared_memory(gl.int32, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    return rings.around(words, 1, READERS)


@gluon.jit
def following(index: gl.tensor, counter: gl.tensor) -> gl.tensor:
    """Where jobs differ in length, each block takes the next from a counter when it needs one."""
    if counter is not None:
        index = gl.atomic_add(counter, 1, sem="relaxed")
    return index + gl.num_programs(0)


@gluon.jit
def find(index: gl.tensor, counter: gl.tensor, schedule: Schedule, layout: Layout, cfg: gl.constexpr) -> gl.tuple:
    """The first real job from `index` on, and its index. Its tile is negative if none is left."""
    work = Work(0, 0, -1)
    while (work.tile < 0) & (index < schedule.total):
        work = locate(index, schedule, layout, cfg)
        if work.tile < 0:
            index = following(index, counter)
    return work, index


@gluon.jit
def post(box: Ring, count: gl.tensor, work: Work) -> None:
    words = rings.claim(box, count)
    for i in gl.static_range(3):
        words[i].store(gl.full([1], work[i], gl.int32, _word_layout(gl.num_warps())))
    rings.publish(box, count)


@gluon.jit
def take(box: Ring, count: gl.tensor) -> Work:
    words = [gl.max(word.load(_word_layout(gl.num_warps())), 0) for word in rings.receive(box, count)]
    warpgroup_barrier()
    rings.release(box, count)
    return Work(words[0], words[1], words[2])
