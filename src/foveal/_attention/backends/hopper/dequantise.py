"""A warpgroup that widens an fp8 cache to the queries' dtype, between the producer's stages and the consumers'."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...._runtime.gluon import warpgroup_barrier
from ...common.records import BlockLists, Params, WorkTable
from ..gluon.pipeline import Pipeline, consumer_release, consumer_wait, producer_acquire, producer_commit
from ..gluon.scheduler import next_work
from .forward_mainloop import ForwardPipelines
from .work_tile import get_forward_tile

# Triton would convert to bf16 one value at a time, at a quarter of the rate.
_TO_BF16 = gl.constexpr("""{
    .reg .b16 pair<2>, half<4>;
    .reg .b32 halves<2>;
    .reg .f32 wide<4>;
    mov.b32 {pair0, pair1}, $2;
    cvt.rn.f16x2.e4m3x2 halves0, pair0;
    cvt.rn.f16x2.e4m3x2 halves1, pair1;
    mov.b32 {half0, half1}, halves0;
    mov.b32 {half2, half3}, halves1;
    cvt.f32.f16 wide0, half0;
    cvt.f32.f16 wide1, half1;
    cvt.f32.f16 wide2, half2;
    cvt.f32.f16 wide3, half3;
    cvt.rn.bf16x2.f32 $0, wide1, wide0;
    cvt.rn.bf16x2.f32 $1, wide3, wide2;
}""")


# Neighbouring threads take 16 bytes from different rows, so the swizzle keeps their banks apart.
_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 16], [16, 2], [4, 1], [0, 1]))


@gluon.jit
def _widen_stage(narrow: Pipeline, wide: Pipeline, count: gl.tensor) -> None:
    sources, targets = consumer_wait(narrow, count), producer_acquire(wide, count)
    for i in gl.static_range(len(sources)):
        values = sources[i].load(_LAYOUT)
        if targets[i].dtype == gl.bfloat16:
            targets[i].store(gl.inline_asm_elementwise(_TO_BF16, "=r,=r,r", [values], gl.bfloat16, True, 4))
        else:
            targets[i].store(values.to(gl.float16))
    fence_async_shared()
    warpgroup_barrier()
    producer_commit(wide, count)
    consumer_release(narrow, count)


@gluon.jit
def dequantise(
    narrow: ForwardPipelines,
    wide: ForwardPipelines,
    work_pipeline: Pipeline,
    params: Params,
    table: WorkTable,
    block_lists: BlockLists,
    cfg: gl.constexpr,
) -> None:
    count, work_count = 0, 0
    work = next_work(work_pipeline, work_count)
    while work.block >= 0:
        for _ in range(get_forward_tile(work, 0, params, table, block_lists, cfg).steps):
            _widen_stage(narrow.k, wide.k, count)
            _widen_stage(narrow.v, wide.v, count)
            count += 1
        work_count += 1
        work = next_work(work_pipeline, work_count)
