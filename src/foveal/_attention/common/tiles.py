"""Load, store and multiply tiles in plain Triton.

A tile is a tuple of (rows, chunk) tensors that split the head dim, so that 96 is 64 + 32 and not 128.
"""

import triton
import triton.language as tl

from .records import View

FP8_SUM = tl.constexpr(32)  # products that an fp8 MMA sums in its short accumulator, before they are added in fp32


@triton.jit
def row_pointers(view: View, batch: tl.tensor, head: tl.tensor, start: tl.tensor, tile_rows: tl.tensor) -> tl.tensor:
    """Return pointers to rows `start + tile_rows` of one head, shaped as `tile_rows`."""
    return view.base + batch * view.batch + start * view.row + head * view.head + tile_rows * view.row


@triton.jit
def chunk_pointers(
    rows: tl.tensor, valid: tl.tensor, stride: int, INDEX: tl.constexpr, CHUNKS: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    """Return the (rows, chunk) pointers and mask of one chunk, from (rows,) pointers and mask."""
    columns = INDEX * CHUNKS[0] + tl.arange(0, CHUNKS[INDEX])
    inside = valid[:, None]
    if INDEX * CHUNKS[0] + CHUNKS[INDEX] > DIM:
        inside &= (columns < DIM)[None, :]
    return rows[:, None] + columns[None, :] * stride, inside


@triton.jit
def load(rows: tl.tensor, valid: tl.tensor, stride: int, CHUNKS: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    """Load a tile from (rows,) pointers. Rows that are not `valid`, and columns from DIM on, are zeros."""
    tile: tl.tuple = ()
    for i in tl.static_range(len(CHUNKS)):
        pointers, inside = chunk_pointers(rows, valid, stride, i, CHUNKS, DIM)
        tile += (tl.load(pointers, inside, 0.0),)
    return tile


@triton.jit
def store(rows: tl.tensor, valid: tl.tensor, tile: tl.tuple, CHUNKS: tl.constexpr, DIM: tl.constexpr) -> None:
    """Store a tile's `valid` rows at (rows,) pointers. The head dim must have stride 1."""
    for i in tl.static_range(len(CHUNKS)):
        pointers, inside = chunk_pointers(rows, valid, 1, i, CHUNKS, DIM)
        tl.store(pointers, tile[i], inside)


@triton.jit
def zeros(ROWS: tl.constexpr, CHUNKS: tl.constexpr) -> tl.tuple:
    tile: tl.tuple = ()
    for i in tl.static_range(len(CHUNKS)):
        tile += (tl.zeros([ROWS, CHUNKS[i]], tl.float32),)
    return tile


@triton.jit
def scaled(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [chunk * factor for chunk in tile]


@triton.jit
def widened(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Convert a chunk of K or V. A card without fp8 instructions is given an fp8 cache as bytes."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        magnitude = tl.where(bits & 0x7F == 0x7F, 0x7E00, (bits & 0x7F) << 7).to(tl.uint16)  # 0x7F is NaN.
        x = (magnitude | ((bits & 0x80) << 8)).to(tl.float16, bitcast=True) * 256.0  # The exponents' biases differ.
    return x.to(dtype)


SPLIT, SPLIT_AS_LOADED = tl.constexpr("bf16x6"), tl.constexpr("bf16x6, as loaded")
SPLIT_PAIR = tl.constexpr("""{
    .reg .b32 x, y, part;
    cvt.rn.bf16x2.f32 $0, $4, $3;
    shl.b32 part, $0, 16;
    sub.f32 x, $3, part;
    and.b32 part, $0, 0xFFFF0000;
    sub.f32 y, $4, part;
    cvt.rn.bf16x2.f32 $1, y, x;
    shl.b32 part, $1, 16;
    sub.f32 x, x, part;
    and.b32 part, $1, 0xFFFF0000;
    sub.f32 y, y, part;
    cvt.rn.bf16x2.f32 $2, y, x;
}""")


@triton.jit
def _bf16_parts(x: tl.tensor, PURE: tl.constexpr) -> tl.tuple:
    """Return three bf16 tensors whose sum is the fp32 `x`, the largest first.

    Triton moves a PURE operation into the MMA's layout, where the warps of a small tile would all repeat it.
    """
    return tl.inline_asm_elementwise(
        SPLIT_PAIR, "=&r,=&r,=&r,f,f", [x], (tl.bfloat16, tl.bfloat16, tl.bfloat16), PURE, 2
    )


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, cfg: tl.constexpr, TRANSPOSE_B: tl.constexpr = False) -> tl.tensor:
    """Return acc + a @ b in fp32, where `acc` may be None.

    fp32 takes six products of bf16 parts. Triton's own "bf16x6" converts each value alone, which is slower.
    """
    if cfg.precision == SPLIT or cfg.precision == SPLIT_AS_LOADED:
        x, y = _bf16_parts(a, cfg.precision == SPLIT), _bf16_parts(b, cfg.precision == SPLIT)
        if TRANSPOSE_B:
            y = [tl.trans(part) for part in y]
        small = tl.dot(x[1], y[1], tl.dot(x[2], y[0], tl.dot(x[0], y[2])))
        small = tl.dot(x[0], y[1], tl.dot(x[1], y[0], small))
        product = tl.dot(x[0], y[0], tl.where(small == small, small, 0.0))  # An infinity's lower parts are NaN.
        return product if acc is None else acc + product
    elif TRANSPOSE_B:
        return tl.dot(a, tl.trans(widened(b, a.dtype)), acc, cfg.precision, max_num_imprecise_acc=FP8_SUM)
    else:
        return tl.dot(a, widened(b, a.dtype), acc, cfg.precision)


@triton.jit
def matmul_nt(a: tl.tuple, b: tl.tuple, cfg: tl.constexpr) -> tl.tensor:
    """Return a @ b^T as one (M, N) tensor in fp32, from tiles of (M, dim) and (N, dim)."""
    acc = tl.zeros([a[0].shape[0], b[0].shape[0]], tl.float32)
    for i in tl.static_range(len(a)):
        acc = dot(a[i], b[i], acc, cfg, TRANSPOSE_B=True)
    return acc


@triton.jit
def rescale_and_add(acc: tl.tuple, rescale: tl.tensor, p: tl.tensor, v: tl.tuple, cfg: tl.constexpr) -> tl.tuple:
    """Return acc * rescale + p @ v, with an (M,) `rescale`. The other shapes are as in `matmul_acc`."""
    if cfg.two_level:
        tile: tl.tuple = ()
        for i in tl.static_range(len(acc)):
            tile += (tl.fma(acc[i], rescale[:, None], dot(p, v[i], None, cfg)),)
        return tile
    else:
        return matmul_acc(scaled(acc, rescale[:, None]), p, v, cfg)


@triton.jit
def matmul_acc(acc: tl.tuple, a: tl.tensor, b: tl.tuple, cfg: tl.constexpr) -> tl.tuple:
    """Return acc + a @ b, where `a` is one (M, N) tensor, and `acc` and `b` are tiles of (M, dim) and (N, dim)."""
    tile: tl.tuple = ()
    for i in tl.static_range(len(acc)):
        if cfg.two_level:  # Triton would fold a plain addition back into the MMA.
            tile += (tl.fma(acc[i], 1.0, dot(a, b[i], None, cfg)),)
        else:
            tile += (dot(a, b[i], acc[i], cfg),)
    return tile
