"""Two warpgroups take turns at a stretch of their loops. Left alone they fall into step, and wait for the same unit."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

FIRST_BARRIER = gl.constexpr(12)  # the compiler numbers its own from 0, and haste.py from 8


@gluon.constexpr_function
def _meeting(verb: str, barrier: int) -> str:
    return f"bar.{verb} {barrier}, 256;"


@gluon.jit
def begin(GROUP: gl.constexpr) -> None:
    if GROUP == 1:
        pass_on(GROUP)


@gluon.jit
def take(GROUP: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_meeting("sync", FIRST_BARRIER + GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def pass_on(GROUP: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_meeting("arrive", FIRST_BARRIER + 1 - GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def end(GROUP: gl.constexpr) -> None:
    """So that no arrival is left over."""
    if GROUP == 0:
        take(GROUP)
