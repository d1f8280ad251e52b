"""Fill a stage row by row, with `cp.async` from a whole warpgroup. Unlike TMA, it takes rows from anywhere."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ...._runtime import Buffer, Divisible, gcd, maximum
from ...._runtime.gluon import async_copy_to_shared
from .pipeline import Pipeline, full_barrier, make_pipeline, producer_acquire, swizzled_tiles

THREADS = gl.constexpr(128)


class RowSource(NamedTuple):
    """A (batch, rows, heads, dim) tensor whose rows are numbered in 32 bits, so that threads can pass them around."""

    base: gl.tensor
    step: int  # elements from one number to the next
    batch: int  # strides, in steps
    row: int
    head: int  # in elements


def row_source(tensor: Buffer) -> RowSource:
    batch_stride, row_stride, head_stride, _ = tensor.strides
    step = gcd(batch_stride, row_stride)
    return RowSource(
        tensor, Divisible(step), batch_stride // maximum(step, 1), row_stride // maximum(step, 1), head_stride
    )


@gluon.jit
def gather_pipeline(
    dtype: gl.constexpr, ROWS: gl.constexpr, CHUNKS: gl.constexpr, STAGES: gl.constexpr, CONSUMERS: gl.constexpr
) -> Pipeline:
    return make_pipeline(swizzled_tiles(dtype, ROWS, CHUNKS, STAGES), THREADS, CONSUMERS)


@gluon.constexpr_function
def copy_layout(buffers: gl.tuple_type) -> gl.BlockedLayout:
    """Return the layout that fills a pipeline's buffers: a thread moves 16 bytes, and up to eight share a row."""
    vector = 128 // buffers[0].element_ty.primitive_bitwidth
    lanes = min(buffers[-1].shape[-1] // vector, 8)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def gather(pipe: Pipeline, count: gl.tensor, rows: gl.tensor, real: gl.tensor, DIM: gl.constexpr) -> None:
    """Acquire a stage, and start copying DIM elements from each of the (N,) pointers. The rest become zeros."""
    buffers = producer_acquire(pipe, count)
    LAYOUT: gl.constexpr = rows.type.layout.parent
    RUN: gl.constexpr = LAYOUT.size_per_thread[1] * LAYOUT.threads_per_warp[1]
    for i in gl.static_range(len(buffers)):
        columns = gl.arange(0, buffers[i].shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
        # The thread's own part and a constant are added apart, so that a row's copies share one address register.
        pointers = rows[:, None] + columns % RUN + (i * buffers[0].shape[1] + columns // RUN * RUN)
        wanted = real[:, None]
        if i * buffers[0].shape[1] + buffers[i].shape[1] > DIM:
            wanted &= i * buffers[0].shape[1] + columns < DIM
        async_copy_to_shared(buffers[i], pointers, wanted)
    async_copy.mbarrier_arrive(full_barrier(pipe, count), increment_count=False)


@gluon.jit
def gather_numbered(
    pipe: Pipeline, count: gl.tensor, source: RowSource, head: gl.tensor, numbers: gl.tensor, DIM: gl.constexpr
) -> None:
    """As `gather`, from one head's rows with these (N,) numbers, in any layout. A negative number gives zeros."""
    numbers = gl.convert_layout(numbers, gl.SliceLayout(1, copy_layout(pipe.buffers.type)))
    gather(pipe, count, source.base + head * source.head + numbers.to(gl.int64) * source.step, numbers >= 0, DIM)
