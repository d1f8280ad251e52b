"""The hardware's 16 named barriers. Every one that a kernel uses by hand gets its number here.

The compiler numbers its own from 0, with one for each warp-specialised partition.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

SOFTMAX_VOTE = gl.constexpr(8)  # 8 to 11: one for each consumer warpgroup
PINGPONG = gl.constexpr(12)  # 12 and 13: one for each of two consumer warpgroups


@gluon.constexpr_function
def _instruction(operation: str, barrier: int, threads: int) -> str:
    return f"bar.{operation} {barrier}, {threads};"


@gluon.jit
def sync(BARRIER: gl.constexpr, THREADS: gl.constexpr) -> None:
    """Arrive, and wait until THREADS threads have arrived."""
    gl.inline_asm_elementwise(_instruction("sync", BARRIER, THREADS), "=r", [], gl.int32, False, 1)


@gluon.jit
def arrive(BARRIER: gl.constexpr, THREADS: gl.constexpr) -> None:
    """Arrive without waiting."""
    gl.inline_asm_elementwise(_instruction("arrive", BARRIER, THREADS), "=r", [], gl.int32, False, 1)
