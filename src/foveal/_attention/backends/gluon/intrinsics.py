"""Inline PTX that steers the compiler."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def no_hoist(value: gl.tensor) -> gl.tensor:
    """Return `value` unchanged, but keep what is computed from it inside its loop. Hoisted, it would cost registers.

    A pointer must be aligned to 16 bytes.
    """
    if value.dtype.is_ptr():
        address = gl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [value.to(gl.int64)], gl.int64, False, 1)
        return gl.multiple_of(address.to(value.dtype), 16)
    else:
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], value.dtype, False, 1)
