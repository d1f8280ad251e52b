"""What the generated code of score and mask functions calls.

First come PyTorch's operations, then the sums of captured tensors' gradients, then interval arithmetic.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .scores import LOG2E, tanh
from .seqlen import clamp_unsigned

__all__ = ["LOG2E", "tanh"]

FEW_ENTRIES = tl.constexpr(16)  # of a table, whose gradients a tile sums one by one
FAR = tl.constexpr(2**31)  # the bound of an unknown interval


@triton.jit
def real_of(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return the fp64 that has these two int32 words."""
    bits = (tl.cast(high, tl.int64) << 32) | tl.cast(low, tl.int32).to(tl.uint32).to(tl.int64)
    return bits.to(tl.float64, bitcast=True)


@triton.jit
def saturate(x: tl.tensor) -> tl.tensor:
    """Return the int32 that is nearest to an int64."""
    return tl.minimum(tl.maximum(x, -(2**31)), 2**31 - 1).to(tl.int32)


@triton.jit
def div_by_magic(a: tl.tensor, magic: tl.tensor, shift: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    """Divide and round down, by multiplying: see `passed_integers` in mod_source.py. `a` is negative only if SIGNED."""
    UNSIGNED: tl.constexpr = tl.uint32 if a.dtype == tl.int32 else tl.uint64
    if SIGNED:
        sign = a >> (a.dtype.primitive_bitwidth - 1)
        return div_by_magic_unsigned(a ^ sign, magic, shift, UNSIGNED) ^ sign
    else:
        return div_by_magic_unsigned(a, magic, shift, UNSIGNED)


@triton.jit
def div_by_magic_unsigned(a: tl.tensor, magic: tl.tensor, shift: tl.tensor, UNSIGNED: tl.constexpr) -> tl.tensor:
    high = tl.umulhi(a.to(UNSIGNED), tl.cast(magic, a.dtype).to(UNSIGNED))
    return (high >> tl.cast(shift, UNSIGNED)).to(a.dtype)


@triton.jit
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Divide and round down. Triton's own `//` and `%` round towards zero."""
    return a // b - ((a % b != 0) & ((a ^ b) < 0)).to(a.dtype)


@triton.jit
def floor_mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = a % b
    return tl.where((rest != 0) & ((rest ^ b) < 0), rest + b, rest)


@triton.jit
def shift_left(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Shift by any count. In LLVM, a shift by the width or more is undefined."""
    BITS: tl.constexpr = a.dtype.primitive_bitwidth
    return tl.where((count >= 0) & (count < BITS), a << (count & (BITS - 1)), 0)


@triton.jit
def shift_right(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = a.dtype.primitive_bitwidth
    return tl.where((count >= 0) & (count < BITS), a >> (count & (BITS - 1)), a >> (BITS - 1) >> 1)


@triton.jit
def integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Square and multiply. An exponent above 63 overflows unless the base is 0 or a unit, so only its parity counts."""
    bits = tl.where((exponent >= 0) & (exponent < 64), exponent, 64 + (exponent & 1))
    power, square = tl.where((bits & 1) != 0, base, 1), base
    for bit in tl.static_range(1, 7):
        square *= square
        power = tl.where((bits >> bit & 1) != 0, power * square, power)
    return tl.where((exponent < 0) & (base != 1) & (base != -1), 0, power)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Return a power that is exact wherever it can be, as `3.0 ** 5` is. That of libdevice is only close."""
    if base.dtype == tl.float32:
        return fast_power(base.to(tl.float64), exponent.to(tl.float64)).to(tl.float32)
    else:
        found = libdevice.pow(base, exponent)
        is_integer = (tl.floor(base) == base) & (tl.floor(exponent) == exponent) & (exponent >= 0)
        return tl.where(is_integer, libdevice.rint(found), found)


@triton.jit
def fast_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Return a power by way of logarithms, which costs it as many bits as its own exponent has."""
    size = tl.where((exponent == 0) | (tl.abs(base) == 1), 1.0, tl.exp2(exponent * tl.log2(tl.abs(base))))
    is_integer, is_even = tl.floor(exponent) == exponent, tl.floor(exponent * 0.5) * 2 == exponent
    signed = tl.where(is_integer & ~is_even & (base.to(tl.float32).to(tl.int32, bitcast=True) < 0), -size, size)
    return tl.where((base < 0) & ~is_integer & (base != float("-inf")), float("nan"), signed)


@triton.jit
def fast_log(x: tl.tensor) -> tl.tensor:
    return libdevice.fast_log2f(x) * (1 / LOG2E)


@triton.jit
def fast_log1p(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 1 / 32, x + x * x * (x * (1 / 3) - 0.5), fast_log(1 + x))


@triton.jit
def fast_expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 1 / 32, x + x * x * (x * (1 / 6) + 0.5), tl.exp(x) - 1)


@triton.jit
def clamp_index(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return an index that is in range. A negative one counts from the end, and one outside becomes the last."""
    if size.dtype == tl.int64:
        return tl.where((index < size) & (index >= -size), tl.where(index < 0, index + size, index), size - 1)
    else:
        if index.dtype == tl.int64:
            index = tl.where((index < size) & (index >= -size), index, -1).to(tl.int32)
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
    DTYPE: tl.constexpr = sums.dtype.element_ty
    if len(offset.shape) == 0:
        tl.atomic_add(sums + offset, tl.sum(values).to(DTYPE), sem="relaxed")
    else:
        if offset.shape[0] == 1:
            values = tl.sum(values, 0, keep_dims=True)
        if offset.shape[1] == 1:
            values = tl.sum(values, 1, keep_dims=True)
        if not BUCKETS:
            tl.atomic_add(sums + offset, values.to(DTYPE), values != 0, sem="relaxed")
        else:
            # Far from the diagonal a tile lies in one bucket of relative positions, and some tables are tiny.
            first, last = tl.min(offset), tl.max(offset)
            if last - first < FEW_ENTRIES:
                for step in range((last - first).to(tl.int32) + 1):
                    total = tl.sum(tl.where(offset == first + step, values, 0.0))
                    tl.atomic_add(sums + first + step, total.to(DTYPE), sem="relaxed")
            else:
                tl.atomic_add(sums + offset, values.to(DTYPE), values != 0, sem="relaxed")


# Interval arithmetic decides most tiles of a mask function without evaluating it on their scores. An interval is a pair
# of int64 tensors, the least and the greatest value in a tile. A boolean is 0 or 1. If an integer may leave the range
# of int32 or of its own type, its interval is (-FAR, FAR), with which no comparison is certain.


@triton.jit
def interval_within(x: tl.tuple, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tuple:
    """Return the interval if it lies within these bounds, and otherwise the unknown one."""
    known, far = (x[0] >= LOW) & (x[1] <= HIGH), tl.cast(FAR, tl.int64)
    return tl.where(known, x[0], -far), tl.where(known, x[1], far)


@triton.jit
def unknown_interval() -> tl.tuple:
    return -tl.cast(FAR, tl.int64), tl.cast(FAR, tl.int64)


@triton.jit
def boolean_interval(surely: tl.tensor, possibly: tl.tensor) -> tl.tuple:
    return surely.to(tl.int64), possibly.to(tl.int64)


@triton.jit
def interval_of_boolean(x: tl.tuple) -> tl.tuple:
    return boolean_interval(x[0] > 0, x[1] > 0)


@triton.jit
def interval_of(values: tl.tensor) -> tl.tuple:
    """Return the interval of a scalar, or of each row of (tiles, positions) values."""
    if values.dtype != tl.int64:
        values = values.to(tl.int32)
    if len(values.shape) == 0:
        return values.to(tl.int64), values.to(tl.int64)
    else:
        return tl.min(values, 1).to(tl.int64), tl.max(values, 1).to(tl.int64)


@triton.jit
def interval_of_point(value: tl.tensor, is_constant: tl.tensor) -> tl.tuple:
    """Return the interval of any operation, given its value for the tiles in which no argument varies."""
    low, high = unknown_interval()
    return tl.where(is_constant, value.to(tl.int64), low), tl.where(is_constant, value.to(tl.int64), high)


@triton.jit
def interval_add(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] + b[0], a[1] + b[1]


@triton.jit
def interval_sub(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] - b[1], a[1] - b[0]


@triton.jit
def interval_mul(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    w, x, y, z = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return tl.minimum(tl.minimum(w, x), tl.minimum(y, z)), tl.maximum(tl.maximum(w, x), tl.maximum(y, z))


@triton.jit
def interval_neg(a: tl.tuple) -> tl.tuple:
    return -a[1], -a[0]


@triton.jit
def interval_abs(a: tl.tuple) -> tl.tuple:
    return tl.maximum(tl.maximum(a[0], -a[1]), 0), tl.maximum(-a[0], a[1])


@triton.jit
def interval_minimum(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return tl.minimum(a[0], b[0]), tl.minimum(a[1], b[1])


@triton.jit
def interval_maximum(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return tl.maximum(a[0], b[0]), tl.maximum(a[1], b[1])


@triton.jit
def interval_floordiv(a: tl.tuple, divisor: tl.tuple) -> tl.tuple:
    """Divide by a number that is positive and the same for every score, as `interval_floormod` does."""
    return floor_div(a[0], divisor[0]), tl.where(a[1] < FAR, floor_div(a[1], divisor[0]), a[1])


@triton.jit
def interval_floormod(a: tl.tuple, divisor: tl.tuple) -> tl.tuple:
    start = floor_div(a[0], divisor[0]) * divisor[0]
    wraps = a[1] - start >= divisor[0]
    return tl.where(wraps, 0, a[0] - start), tl.where(wraps, divisor[0] - 1, a[1] - start)


@triton.jit
def interval_lt(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return boolean_interval(a[1] < b[0], a[0] < b[1])


@triton.jit
def interval_le(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return boolean_interval(a[1] <= b[0], a[0] <= b[1])


@triton.jit
def interval_eq(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return interval_minimum(interval_le(a, b), interval_le(b, a))


@triton.jit
def interval_ne(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return interval_maximum(interval_lt(a, b), interval_lt(b, a))


@triton.jit
def interval_where(condition: tl.tuple, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    always, never = condition[0] > 0, condition[1] == 0
    low = tl.where(always, a[0], tl.where(never, b[0], tl.minimum(a[0], b[0])))
    return low, tl.where(always, a[1], tl.where(never, b[1], tl.maximum(a[1], b[1])))
