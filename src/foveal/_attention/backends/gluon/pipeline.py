"""Multi-stage pipelines in shared memory, with a full and an empty mbarrier for each stage, as in CUTLASS.

The producer and each consumer keep a `count` of the stages that they have passed. It gives the stage and the phase.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ...._runtime.gluon import tma_load, warpgroup_barrier
from .sync import no_hoist


class Pipeline(NamedTuple):
    buffers: gl.tuple  # each has the stages on its first axis
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def _barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit
def make_pipeline(
    buffers: gl.tuple, PRODUCERS: gl.constexpr, CONSUMERS: gl.constexpr, BARE_STAGES: gl.constexpr = 0
) -> Pipeline:
    """Add barriers to (stages, ...) buffers, or make BARE_STAGES of them alone. No CONSUMERS means no empty barriers.

    No barrier may go unused: the compiler would put data at its address, which the barrier's cache later overwrites.
    """
    STAGES: gl.constexpr = buffers[0].shape[0] if len(buffers) > 0 else BARE_STAGES
    return Pipeline(buffers, _barriers(STAGES, PRODUCERS), _barriers(STAGES, CONSUMERS) if CONSUMERS > 0 else ())


@gluon.constexpr_function
def _squeezed(shape: list[int]) -> list[int]:
    rows = math.prod(shape[:-1])
    return [rows, shape[-1]] if rows > 1 else [shape[-1]]


@gluon.constexpr_function
def _staged_shape(stages: int, shape: list[int]) -> list[int]:
    return [stages, *_squeezed(shape)]


@gluon.constexpr_function
def _tile_layout(layout: gl.NVMMASharedLayout, shape: list[int]) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(layout.swizzle_byte_width, layout.element_bitwidth, rank=len(_squeezed(shape)))


@gluon.jit
def allocate_tiles(maps: gl.tuple, STAGES: gl.constexpr) -> gl.tuple:
    """Allocate a (STAGES, *box) buffer for each tensor map, with the box as a matrix or a vector."""
    return [
        gl.allocate_shared_memory(m.dtype, _staged_shape(STAGES, m.block_shape), _tile_layout(m.layout, m.block_shape))
        for m in maps
    ]


@gluon.constexpr_function
def _swizzled_layout(dtype: gl.dtype, width: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(width * dtype.primitive_bitwidth // 8, 128), dtype.primitive_bitwidth, rank=2)


@gluon.jit
def swizzled_tiles(dtype: gl.constexpr, ROWS: gl.constexpr, CHUNKS: gl.constexpr, STAGES: gl.constexpr) -> gl.tuple:
    """Allocate a (STAGES, ROWS, chunk) buffer for each chunk, laid out as an MMA reads it."""
    buffers: gl.tuple = ()
    for i in gl.static_range(len(CHUNKS)):
        buffers += (gl.allocate_shared_memory(dtype, [STAGES, ROWS, CHUNKS[i]], _swizzled_layout(dtype, CHUNKS[i])),)
    return buffers


@gluon.jit
def tma_pipeline(maps: gl.tuple, STAGES: gl.constexpr, CONSUMERS: gl.constexpr) -> Pipeline:
    """Allocate a pipeline whose stage holds one box of each tensor map."""
    return make_pipeline(allocate_tiles(maps, STAGES), 1, CONSUMERS)


@gluon.jit
def _stage_of(pipe: Pipeline, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % pipe.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(pipe: Pipeline, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) // pipe.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def full_barrier(pipe: Pipeline, count: gl.tensor) -> gl.shared_memory_descriptor:
    return pipe.full.index(_stage_of(pipe, count))


@gluon.jit
def stage_buffers(pipe: Pipeline, count: gl.tensor) -> gl.tuple:
    """Return a stage's part of each buffer, without waiting."""
    stage = no_hoist(_stage_of(pipe, count))
    return [buffer.index(stage) for buffer in pipe.buffers]


@gluon.jit
def producer_acquire(pipe: Pipeline, count: gl.tensor) -> gl.tuple:
    """Wait until the stage is empty, and return its buffers."""
    mbarrier.wait(pipe.empty.index(_stage_of(pipe, count)), _phase_of(pipe, count) ^ 1)
    return stage_buffers(pipe, count)


@gluon.jit
def producer_wait_released(pipe: Pipeline, count: gl.tensor) -> None:
    """Wait until the consumers have released the stage that was committed at `count`."""
    mbarrier.wait(pipe.empty.index(_stage_of(pipe, count)), _phase_of(pipe, count))


@gluon.jit
def _arrive(barrier: gl.shared_memory_descriptor, when: gl.tensor, SYNCED: gl.constexpr) -> None:
    """Arrive at a barrier.

    One thread arrives for its warpgroup, which is SYNCED if it has just passed a barrier or waited for an MMA.

    Triton puts a barrier of its own before each arrival, but 3.6 spares one that expects a number of bytes.
    """
    if SYNCED:
        mbarrier.expect(barrier, 0, when)
    else:
        mbarrier.arrive(barrier, pred=when)


@gluon.jit
def producer_commit(pipe: Pipeline, count: gl.tensor, when: gl.tensor = True, SYNCED: gl.constexpr = False) -> None:
    """Arrive on the full barrier of a stage that threads have written."""
    _arrive(full_barrier(pipe, count), when, SYNCED)


@gluon.constexpr_function
def _bytes_of(types: gl.tuple_type) -> int:
    return sum(kind.block_type.nbytes for kind in types)


@gluon.jit
def load_stage(pipe: Pipeline, count: gl.tensor, maps: gl.tuple, coords: gl.tuple) -> None:
    """Acquire a stage, and start a TMA load into each of its buffers. The loads complete its full barrier."""
    buffers = producer_acquire(pipe, count)
    full = full_barrier(pipe, count)
    mbarrier.expect(full, _bytes_of(maps.type))
    for i in gl.static_range(len(maps)):
        tma_load(maps[i], coords[i], full, buffers[i])


@gluon.jit
def consumer_wait(pipe: Pipeline, count: gl.tensor, when: gl.tensor = True) -> gl.tuple:
    """Wait until the stage is full, unless `when` is false, and return its buffers."""
    mbarrier.wait(full_barrier(pipe, count), _phase_of(pipe, count), when)
    return stage_buffers(pipe, count)


@gluon.jit
def consumer_release(pipe: Pipeline, count: gl.tensor, when: gl.tensor = True, SYNCED: gl.constexpr = False) -> None:
    """Arrive on the empty barrier. If threads loaded from the stage, see `consumer_release_after_loads`."""
    _arrive(pipe.empty.index(_stage_of(pipe, count)), when, SYNCED)


@gluon.jit
def consumer_skip(pipe: Pipeline, count: gl.tensor) -> None:
    """Release a stage without reading it. It must be full first, or the arrival would count for the previous phase."""
    consumer_wait(pipe, count)
    warpgroup_barrier()
    consumer_release(pipe, count)


@gluon.jit
def consumer_release_after_loads(pipe: Pipeline, count: gl.tensor) -> None:
    """Release a stage that TMA fills, and whose values the threads have loaded but may not have used yet.

    A barrier does not wait for those loads. Behind an MMA they can take so long that TMA overwrites the stage first.
    If the values have been used, or threads fill the stage, warpgroup_barrier() before `consumer_release` is enough.
    """
    fence_async_shared()
    warpgroup_barrier()
    consumer_release(pipe, count, SYNCED=True)
