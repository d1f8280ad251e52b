"""Hold some of a GPU's multiprocessors from another stream, as NCCL's kernels do during a transfer."""

import contextlib
import functools
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .._runtime import Buffer, Plan, planned
from .._runtime.placeholder import launch_kernels

# Two thread blocks with so much shared memory do not fit on one multiprocessor of an H100.
SHARED_WORDS = gl.constexpr(32 << 10)
DEADLINE_SECONDS = 5
_DEADLINE_NANOSECONDS = gl.constexpr(DEADLINE_SECONDS * 10**9)


@triton.jit
def _time_after_a_pause() -> tl.tensor:
    return tl.inline_asm_elementwise("nanosleep.u32 20000; mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1)


@gluon.jit
def hold_multiprocessor(holders: gl.tensor, released: gl.tensor) -> None:
    """Count in `holders` until `released` is set. A thread block that reaches the deadline first counts out again."""
    memory = gl.allocate_shared_memory(gl.int32, [SHARED_WORDS // 32, 32], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    memory.index(0).store(gl.full([32], 0, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    gl.atomic_add(holders, 1)
    deadline = _time_after_a_pause() + _DEADLINE_NANOSECONDS
    late = False
    while (gl.load(released, volatile=True) == 0) & ~late:
        late = _time_after_a_pause() > deadline
    if late:
        gl.atomic_add(holders, -1)


def plan_hold(plan: Plan, holders: Buffer, released: Buffer, count: int) -> None:
    plan.launch(hold_multiprocessor, (count,), holders, released, num_warps=1)


@planned
def _hold(holders: Tensor, released: Tensor, count: int) -> None:
    launch_kernels(plan_hold, holders, released, count)


@contextlib.contextmanager
def holding(count: int, device: torch.device) -> Iterator[None]:
    """Hold `count` multiprocessors meanwhile. Nothing within may wait for the whole device, as loading a kernel can."""
    holders, released = (torch.zeros(1, dtype=torch.int32, device=device) for _ in range(2))
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream := _other_stream(device)):
        _hold(holders, released, count)
    try:
        while holders.item() < count and not stream.query():
            pass
        yield
    finally:
        torch.cuda.current_stream(device).synchronize()
        released.copy_(torch.ones(1, dtype=torch.int32, device="cpu"))  # A copy needs no kernel to be loaded.
        stream.synchronize()
    if holders.item() < count:
        raise RuntimeError(f"the multiprocessors were given up after {DEADLINE_SECONDS} s, before the work had ended")


@functools.cache
def _other_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
