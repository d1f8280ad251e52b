"""Ping-pong scheduling: two consumer warpgroups take turns at one part of their main loop.

Left alone they run in lockstep, so that both wait for the tensor cores and then both for the exponential unit.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..gluon import named_barriers

THREADS = gl.constexpr(256)  # in the two warpgroups


@gluon.jit
def begin(WG: gl.constexpr) -> None:
    """Give warpgroup 0 the first turn."""
    if WG == 1:
        arrive(WG)


@gluon.jit
def sync(WG: gl.constexpr) -> None:
    """Wait for this warpgroup's turn."""
    named_barriers.sync(named_barriers.PINGPONG + WG, THREADS)


@gluon.jit
def arrive(WG: gl.constexpr) -> None:
    """Give the turn to the other warpgroup."""
    named_barriers.arrive(named_barriers.PINGPONG + 1 - WG, THREADS)


@gluon.jit
def end(WG: gl.constexpr) -> None:
    """Take the last turn, so that no arrival is pending when the kernel exits."""
    if WG == 0:
        sync(WG)
