"""Inline PTX for ordering: what steers the compiler's schedule, fences, named barriers and ping-pong."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def address_of(pointers: gl.tensor) -> gl.tensor:
    """Return pointers as int64, and have them worked out here rather than where they are used."""
    return gl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [pointers.to(gl.int64)], gl.int64, False, 1)


@gluon.jit
def no_hoist(value: gl.tensor) -> gl.tensor:
    """Return `value` unchanged, but keep what is computed from it inside its loop. Hoisted, it would cost registers.

    A pointer must be aligned to 16 bytes.
    """
    if value.dtype.is_ptr():
        return gl.multiple_of(address_of(value).to(value.dtype), 16)
    else:
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], value.dtype, False, 1)


@gluon.jit
def acquire_fence() -> None:
    """Order what follows after the stores of the thread blocks whose flags this thread has seen."""
    gl.inline_asm_elementwise("fence.acq_rel.gpu;", "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def sleep(NANOSECONDS: gl.constexpr) -> None:
    gl.inline_asm_elementwise("nanosleep.u32 $1;", "=r,r", [gl.to_tensor(NANOSECONDS)], gl.int32, False, 1)


@gluon.jit
def reduce_add(addresses: gl.tensor, values: gl.tensor, wanted: gl.tensor = None) -> None:
    """Add each `wanted` run of four fp32 values to global memory, from the address of its first.

    In a kernel with a fence, Triton 3.6's `atomic_add` would fetch the old values.
    """
    ASM: gl.constexpr = "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11};"
    KINDS: gl.constexpr = "=r,=r,=r,=r,l,l,l,l,f,f,f,f"
    if wanted is None:
        gl.inline_asm_elementwise(ASM, KINDS, [addresses, values], gl.int32, False, 4)
    else:
        IF: gl.constexpr = "{ .reg .pred wanted; setp.ne.b32 wanted, $12, 0; @wanted " + ASM + " }"
        gl.inline_asm_elementwise(IF, KINDS + ",r,r,r,r", [addresses, values, wanted.to(gl.int32)], gl.int32, False, 4)


@gluon.jit
def exit_warps() -> None:
    """End a role for good. Either every warp of a kernel does this, idle ones included, or none may.

    Otherwise the roles return to a loop that hands them out. What the compiler hoists from that loop for one role then
    takes registers in all.
    """
    gl.inline_asm_elementwise("exit;", "=r", [], gl.int32, False, 1)


# The hardware's 16 named barriers. Every one that a kernel uses by hand gets its number here.
#
# The compiler numbers its own from 0, with one for each warp-specialised partition.

SOFTMAX_VOTE = gl.constexpr(8)  # 8 to 11: one for each consumer warpgroup
PINGPONG = gl.constexpr(12)  # 12 and 13: one for each of two consumer warpgroups


@gluon.constexpr_function
def _instruction(operation: str, barrier: int, threads: int) -> str:
    return f"bar.{operation} {barrier}, {threads};"


@gluon.jit
def _barrier_sync(BARRIER: gl.constexpr, THREADS: gl.constexpr) -> None:
    """Arrive, and wait until THREADS threads have arrived."""
    gl.inline_asm_elementwise(_instruction("sync", BARRIER, THREADS), "=r", [], gl.int32, False, 1)


@gluon.jit
def _barrier_arrive(BARRIER: gl.constexpr, THREADS: gl.constexpr) -> None:
    """Arrive without waiting."""
    gl.inline_asm_elementwise(_instruction("arrive", BARRIER, THREADS), "=r", [], gl.int32, False, 1)


# Ping-pong scheduling: two consumer warpgroups take turns at one part of their main loop.
#
# Left alone they run in lockstep, so that both wait for the tensor cores and then both for the exponential unit.


PINGPONG_THREADS = gl.constexpr(256)  # in the two warpgroups


@gluon.jit
def pingpong_begin(WG: gl.constexpr) -> None:
    """Give warpgroup 0 the first turn."""
    if WG == 1:
        pingpong_arrive(WG)


@gluon.jit
def pingpong_sync(WG: gl.constexpr) -> None:
    """Wait for this warpgroup's turn."""
    _barrier_sync(PINGPONG + WG, PINGPONG_THREADS)


@gluon.jit
def pingpong_arrive(WG: gl.constexpr) -> None:
    """Give the turn to the other warpgroup."""
    _barrier_arrive(PINGPONG + 1 - WG, PINGPONG_THREADS)


@gluon.jit
def pingpong_end(WG: gl.constexpr) -> None:
    """Take the last turn, so that no arrival is pending when the kernel exits."""
    if WG == 0:
        pingpong_sync(WG)


# Waiting for another thread block.

SPIN = gl.constexpr("""{
    .reg .pred other;
    again:
    ld.acquire.gpu.global.b32 $0, [$1];
    setp.ne.b32 other, $0, $2;
    @other bra again;
}""")


@gluon.jit
def wait_until_equal(word: gl.tensor, value: gl.tensor) -> None:
    """Spin until an int32 in global memory has been released with this value."""
    gl.inline_asm_elementwise(SPIN, "=&r,l,r,~{memory}", [word.to(gl.int64), value], gl.int32, False, 1)
