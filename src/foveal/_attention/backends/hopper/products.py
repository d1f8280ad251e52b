"""Matrix products on the tensor cores, and the register layouts that they dictate.

A warpgroup works on 64 rows. A tile is a tuple of pieces side by side, so that a head dim of 96 is 64 + 32.
Products are only issued here: each piece is one group for `warpgroup_mma_wait` to count.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

ROWS = gl.constexpr(64)


@gluon.constexpr_function
def sum_layout(width: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 256 // dtype.primitive_bitwidth])


@gluon.constexpr_function
def operand_layout(width: int, dtype: gl.dtype) -> gl.DotOperandLayout:
    """Of the left operand of a product that is `width` wide."""
    return gl.DotOperandLayout(0, sum_layout(width, dtype), 32 // dtype.primitive_bitwidth)


@gluon.jit
def pinned(value: gl.tensor) -> gl.tensor:
    """What is worked out from this stays where it is written. Hoisted out of a loop, it would cost registers."""
    if value.dtype.is_ptr():
        address = gl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [value.to(gl.int64)], gl.int64, False, 1)
        return gl.multiple_of(address.to(value.dtype), 16)
    else:
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], value.dtype, False, 1)


@gluon.jit
def rows_from(start: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    return start + pinned(gl.arange(0, ROWS, gl.SliceLayout(1, layout)))


@gluon.jit
def columns_from(start: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """Written as the thread's own part plus a constant for each register, so that only the first takes one."""
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    return pinned(start) + columns % 8 + columns // 8 * 8


@gluon.jit
def zeros(WIDTHS: gl.constexpr, dtype: gl.constexpr) -> gl.tuple:
    sums: gl.tuple = ()
    for i in gl.static_range(len(WIDTHS)):
        sums += (gl.zeros([ROWS, WIDTHS[i]], gl.float32, sum_layout(WIDTHS[i], dtype)),)
    return sums


@gluon.jit
def transposed(tile: gl.tuple) -> gl.tuple:
    return [piece.permute((1, 0)) for piece in tile]


@gluon.jit
def issue_dots(owned: gl.tuple, streamed: gl.tuple) -> gl.tensor:
    """Each owned row with each streamed row.

    The owned tile stays in shared memory. Kept in registers round a loop, it can be overwritten by ptxas 12.8.
    """
    STEP: gl.constexpr = streamed[0].shape[0]
    dots = gl.zeros([ROWS, STEP], gl.float32, sum_layout(STEP, streamed[0].dtype))
    for i in gl.static_range(len(owned)):
        dots = warpgroup_mma(owned[i], streamed[i].permute((1, 0)), dots, use_acc=i > 0, is_async=True)
    return dots


@gluon.jit
def as_weights(values: gl.tensor, WIDTH: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """The result of one product as the left operand of the next, with no exchange between threads."""
    if dtype.is_fp8():  # see transpose.py
        columns = values.reshape(ROWS, values.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4)
        values = columns.reshape(ROWS, values.shape[1])
    return gl.convert_layout(values, operand_layout(WIDTH, dtype), assert_trivial=True).to(dtype)


@gluon.jit
def packed(weights: gl.tensor) -> gl.tensor:
    """As whole registers, each followed by unused ones. A loop would take apart and repack anything narrower."""
    PACK: gl.constexpr = 4 // weights.dtype.itemsize
    ASM: gl.constexpr = "mov.b32 $0, $2;" if PACK == 2 else "mov.b32 $0, $4;"
    return gl.inline_asm_elementwise(ASM, "=r," * PACK + "r", [weights], gl.int32, False, PACK)


@gluon.jit
def unpacked(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    PACK: gl.constexpr = 4 // dtype.itemsize
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r" + ",r" * PACK, [words], dtype.value, True, PACK)


@gluon.jit
def issue_sums(sums: gl.tuple, weights: gl.tensor, streamed: gl.tuple) -> gl.tuple:
    """sums + weights @ streamed"""
    pending: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        operand = gl.convert_layout(weights, operand_layout(sums[i].shape[1], weights.dtype), assert_trivial=True)
        pending += (warpgroup_mma(operand, streamed[i], sums[i], is_async=True),)
    return pending


@gluon.jit
def finished(pending: gl.tuple, LATER: gl.constexpr = 0) -> gl.tuple:
    """Wait for all but the last `LATER` groups."""
    sums = warpgroup_mma_wait(LATER, deps=pending)
    return sums if len(pending) > 1 else (sums,)


@gluon.jit
def per_row(factor: gl.tensor, piece: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factor, gl.SliceLayout(1, piece.type.layout), assert_trivial=True)[:, None]
