"""Warpgroup MMAs (`wgmma`), and the register layouts that they dictate.

A warpgroup works on 64 rows. A tile is a tuple of chunks that split the head dim, so that 96 is 64 + 32. MMAs are
asynchronous, and each chunk of a result is one commit group for `warpgroup_mma_wait` to count.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..gluon.speculative_softmax import per_row
from ..gluon.sync import no_hoist

ROWS = gl.constexpr(64)


@gluon.constexpr_function
def acc_layout(width: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    """Return the layout of a (64, width) accumulator, for operands of `dtype`."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 256 // dtype.primitive_bitwidth])


@gluon.constexpr_function
def operand_layout(width: int, dtype: gl.dtype) -> gl.DotOperandLayout:
    """Return the register layout of the A operand of an MMA whose result is (64, width)."""
    return gl.DotOperandLayout(0, acc_layout(width, dtype), 32 // dtype.primitive_bitwidth)


@gluon.constexpr_function
def layout_of(kind: gl.distributed_type) -> gl.constexpr:
    """Return the layout of a (64, N) tensor of this type, or of the one that a (64,) vector was reduced from."""
    return kind.layout if len(kind.shape) == 2 else kind.layout.parent


@gluon.jit
def row_indices(start: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """Return `start` plus the (64,) row numbers of a tensor with this layout."""
    return start + no_hoist(gl.arange(0, ROWS, gl.SliceLayout(1, layout)))


@gluon.jit
def column_indices(start: gl.tensor, tile: gl.tensor, ALIGNED: gl.constexpr = False) -> gl.tensor:
    """Return `start` plus the (N,) column numbers of a (64, N) tensor.

    Each is written as the thread's own part plus a constant, so that all of them share one register. If `start`
    is known to be ALIGNED to N, a mask function's `kv_idx // 256` is computed once for the tile.
    """
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    start = no_hoist(start) & -tile.shape[1] if ALIGNED else no_hoist(start)
    return start + columns % 8 + columns // 8 * 8


@gluon.jit
def distances(first_row: gl.tensor, first_column: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """Return each entry's row less its column, in fp32, for a (64, N) tile that begins at these two.

    Each is the thread's own part plus a constant, and a thread's two rows have nearly all their constants in common.
    """
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, tile.type.layout))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    own = first_row - first_column + (rows & ~8) - (columns & 6)
    return own.to(gl.float32) + ((rows & 8) - (columns & ~6)).to(gl.float32)


@gluon.jit
def zeros(CHUNKS: gl.constexpr, dtype: gl.constexpr) -> gl.tuple:
    """Return a zero accumulator: a (64, chunk) tensor in fp32 for each chunk."""
    acc: gl.tuple = ()
    for i in gl.static_range(len(CHUNKS)):
        acc += (gl.zeros([ROWS, CHUNKS[i]], gl.float32, acc_layout(CHUNKS[i], dtype)),)
    return acc


@gluon.jit
def pinned(values: gl.tensor) -> gl.tensor:
    """Return fp32 values unchanged, but have them computed here, and not after the next MMA has been issued."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [values], gl.float32, False, 1)


@gluon.jit
def issue_ss(a: gl.tuple, b: gl.tuple, addend: gl.tensor = None, LAYOUT: gl.constexpr = None) -> gl.tensor:
    """Issue addend + a @ b^T, from tiles of (64, dim) and (N, dim) in shared memory. The (64, N) result is pending.

    `a` stays in shared memory because ptxas 12.8 can overwrite an operand that is kept in registers round a loop.
    """
    N: gl.constexpr = b[0].shape[0]
    RESULT: gl.constexpr = acc_layout(N, b[0].dtype) if LAYOUT is None else LAYOUT
    acc = gl.zeros([ROWS, N], gl.float32, RESULT) if addend is None else addend
    for i in gl.static_range(len(a)):
        acc = warpgroup_mma(a[i], b[i].permute((1, 0)), acc, use_acc=i > 0 or addend is not None, is_async=True)
    return acc


@gluon.jit
def acc_to_operand(values: gl.tensor, WIDTH: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Convert a (64, N) accumulator to the A operand of an MMA that is WIDTH wide. No data moves between threads."""
    if dtype.is_fp8():  # This matches the order of the keys in V: see fp8.py.
        columns = values.reshape(ROWS, values.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4)
        values = columns.reshape(ROWS, values.shape[1])
    return gl.convert_layout(values, operand_layout(WIDTH, dtype), assert_trivial=True).to(dtype)


@gluon.jit
def packed(a: gl.tensor) -> gl.tensor:
    """View an operand as 32-bit registers, each followed by unused ones, to carry it round a loop.

    The compiler would unpack and repack narrower values in every iteration.
    """
    PACK: gl.constexpr = 4 // a.dtype.itemsize
    ASM: gl.constexpr = "mov.b32 $0, $2;" if PACK == 2 else "mov.b32 $0, $4;"
    return gl.inline_asm_elementwise(ASM, "=r," * PACK + "r", [a], gl.int32, False, PACK)


@gluon.jit
def unpacked(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Undo `packed`."""
    PACK: gl.constexpr = 4 // dtype.itemsize
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r" + ",r" * PACK, [words], dtype.value, True, PACK)


@gluon.jit
def issue_rs(acc: gl.tuple, a: gl.tensor, b: gl.tuple) -> gl.tuple:
    """Issue acc + a @ b, with `a` of (64, N) in registers and a tile `b` of (N, dim) in shared memory."""
    pending: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        operand = gl.convert_layout(a, operand_layout(b[i].shape[1], a.dtype), assert_trivial=True)
        pending += (warpgroup_mma(operand, b[i], acc[i], is_async=True),)
    return pending


@gluon.jit
def wait(pending: gl.tuple, PENDING: gl.constexpr = 0) -> gl.tuple:
    """Wait until at most PENDING commit groups are in flight, and return the finished accumulator."""
    acc = warpgroup_mma_wait(PENDING, deps=pending)
    return acc if len(pending) > 1 else (acc,)


@gluon.jit
def scale_rows(acc: gl.tuple, factors: gl.tensor) -> gl.tuple:
    """Multiply each row of an accumulator by its entry of the (64,) `factors`."""
    return [chunk * per_row(factors, chunk) for chunk in acc]
