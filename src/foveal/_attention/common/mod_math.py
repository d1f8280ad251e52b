"""What the generated code of score and mask functions calls. Each operation follows PyTorch's rules."""

import triton
import triton.language as tl

from .scores import LOG2E, tanh
from .seqlen import clamp_unsigned

__all__ = ["LOG2E", "tanh"]


@triton.jit
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's own `//` and `%` round towards zero."""
    return a // b - ((a % b != 0) & ((a ^ b) < 0)).to(a.dtype)


@triton.jit
def floor_mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = a % b
    return tl.where((rest != 0) & ((rest ^ b) < 0), rest + b, rest)


@triton.jit
def shift_left(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A shift by the width or more is undefined in LLVM."""
    BITS: tl.constexpr = a.dtype.primitive_bitwidth
    return tl.where((count >= 0) & (count < BITS), a << (count & (BITS - 1)), 0)


@triton.jit
def shift_right(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = a.dtype.primitive_bitwidth
    return tl.where((count >= 0) & (count < BITS), a >> (count & (BITS - 1)), a >> (BITS - 1) >> 1)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    base, exponent = tl.broadcast(base, exponent)
    size = tl.where((exponent == 0) | (tl.abs(base) == 1), 1.0, tl.exp2(exponent * tl.log2(tl.abs(base))))
    is_even = tl.floor(exponent * 0.5) * 2 == exponent
    signed = tl.where(tl.floor(exponent) == exponent, tl.where(is_even, size, -size), float("nan"))
    return tl.where(base < 0, signed, size)


@triton.jit
def fast_log2(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def clamp_index(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A negative index counts from the end of its axis. One that is out of range becomes the last."""
    if index.dtype == tl.int64:
        index = tl.where((index < size) & (index + size >= 0), index, -1).to(tl.int32)
    return clamp_unsigned(clamp_unsigned(index, index + size), size - 1).to(tl.int32)


@triton.jit
def on_each_diagonal(q_idx: tl.tensor, kv_idx: tl.tensor) -> tl.tuple:
    """Return (2, M) queries and one key, whose distances are those of `diagonal_sums`."""
    M: tl.constexpr = q_idx.shape[0]
    return tl.min(q_idx) + tl.arange(0, M)[None, :] - M * tl.arange(0, 2)[:, None], tl.min(kv_idx)


@triton.jit
def diagonal_sums(values: tl.tensor) -> tl.tensor:
    """Sum (M, N) values to (2, M). Entry (w, d) has those whose row less their column is d - M w."""
    M: tl.constexpr = values.shape[0]
    N: tl.constexpr = values.shape[1]
    tl.static_assert(M >= N)
    # In the order of an MMA accumulator's layout, the tile goes to shared memory with no bank conflicts.
    flat = values.reshape(M // 8, 8, N // 8, 4, 2).permute(0, 2, 4, 1, 3).reshape(M * N)
    column = tl.arange(0, M * N) // M
    row = (tl.arange(0, M * N) + column) % M
    place = (row // 8 * (N // 8) + column // 8) * 64 + column % 2 * 32 + row % 8 * 4 + column % 8 // 2
    skewed = tl.gather(flat, place, 0).reshape(N, M)
    wraps = tl.arange(0, N)[:, None] + tl.arange(0, M)[None, :] >= M
    return tl.join(tl.sum(tl.where(wraps, 0.0, skewed), 0), tl.sum(tl.where(wraps, skewed, 0.0), 0)).trans()


@triton.jit
def scatter_add(sums: tl.tensor, offset: tl.tensor, values: tl.tensor, BUCKETS: tl.constexpr) -> None:
    """Add (M, N) values to `sums[offset]`. Those that are sure to share an address are summed first."""
    if len(offset.shape) == 0:
        tl.atomic_add(sums + offset, tl.sum(values), sem="relaxed")
    else:
        if offset.shape[0] == 1:
            values = tl.sum(values, 0, keep_dims=True)
        if offset.shape[1] == 1:
            values = tl.sum(values, 1, keep_dims=True)
        if not BUCKETS:
            tl.atomic_add(sums + offset, values, values != 0, sem="relaxed")
        elif tl.min(offset) == tl.max(
            offset
        ):  # Far from the diagonal, a tile lies in one bucket of relative positions.
            tl.atomic_add(sums + tl.min(offset), tl.sum(values), sem="relaxed")
        else:
            tl.atomic_add(sums + offset, values, values != 0, sem="relaxed")
