"""A kernel's launch, as a plan records it, and its arguments.

The type of an argument says what the compiler may assume about it.

| Argument | The kernel gets | Compiled again when |
|---|---|---|
| `Buffer` | a pointer | its dtype or 16-byte alignment changes |
| `TensorMap` | a TMA descriptor | its dtype or tile changes |
| `int`, `float` | int32 (int64 if need be), fp32 | never |
| `Int64` | int64 | never |
| `Divisible` | int32 (int64 if need be) | it changes class: a multiple of 16, of 8, of 4, or none |
| `Stride` | int64, or the constant 1 | as `Divisible`, or it becomes 1 |
| a tuple, named or not | a tuple of the above | |
| `None`, a `bool`, and anything given to a `constexpr` parameter | a constant | it changes |

Any of these integers may be symbolic: see sizes.py.
"""

import dataclasses
import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .private import KernelCompileError
from .sizes import Size, maximum
from .trees import map_leaves


class _TypedInt(int):
    def __new__(cls, value: Any) -> Any:
        return value.typed(cls) if type(value) is Size else super().__new__(cls, value)


class Int64(_TypedInt):
    """An integer that takes part in address arithmetic, but says nothing useful about alignment."""


class Divisible(_TypedInt):
    """A length whose divisibility lets masked loads and stores be vectorised."""


class Stride(_TypedInt):
    """A stride in elements. It is 64 bits wide, so an index times a stride cannot overflow."""


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * maximum(size, 1))
    return tuple(strides[::-1][: len(shape)])


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor without an address: it stands for a view of the `slot`th tensor of each run of a plan."""

    slot: int
    shape: tuple[int, ...]
    raw_strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0  # the slot's address modulo 16
    offset: int = 0  # in elements
    aliases_previous: bool = False  # the slot has three axes or more, and the address of the one before it

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def aligned(self) -> bool:
        return self.misalignment == 0 and self.offset * self.dtype.itemsize % 16 == 0

    @functools.cached_property
    def strides(self) -> tuple[Stride, ...]:
        """The strides for a kernel. Axes of size one get stride 0, so they broadcast."""
        return tuple(Stride(0 if n == 1 else s) for n, s in zip(self.shape, self.raw_strides, strict=True))

    @property
    def has_aligned_rows(self) -> bool:
        """Whether the last axis is dense, and each row starts and ends on a multiple of 16 bytes."""
        steps, vector = (*self.strides[:-1], self.shape[-1]), 16 // self.dtype.itemsize
        return self.aligned and self.strides[-1] == 1 and all(n % vector == 0 for n in steps)

    def starts_with(self, other: "Buffer") -> bool:
        """Whether `other` is a view of this one's first channels. It is seen only as the next tensor of a call."""
        if not (other.slot == self.slot + 1 and other.aliases_previous and other.dtype == self.dtype):
            return False
        same_layout = (other.offset, other.strides, other.shape[:-1]) == (self.offset, self.strides, self.shape[:-1])
        return same_layout and other.shape[-1] <= self.shape[-1]

    def unaligned(self) -> "Buffer":
        """Forget the alignment, where it varies and gains nothing. One compiled kernel then serves both cases."""
        return replace(self, misalignment=1)

    def permuted(self, *axes: int) -> "Buffer":
        shape, strides = (tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self.raw_strides))
        return replace(self, shape=shape, raw_strides=strides)

    def channels(self, start: int, stop: int) -> "Buffer":
        """Return `self[..., start:stop]`, where the last axis is dense."""
        return replace(self, shape=(*self.shape[:-1], stop - start), offset=self.offset + start)

    def __getitem__(self, index: int) -> "Buffer":
        offset = self.offset + index * self.raw_strides[0] if index else self.offset
        return replace(self, shape=self.shape[1:], raw_strides=self.raw_strides[1:], offset=offset)


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A view of a buffer for the TMA unit, which moves it one `tile` at a time. Gluon kernels only."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    tile: tuple[int, ...]
    swizzle: int  # bytes, or 0


class KernelTooLargeError(KernelCompileError):
    """A kernel needs more shared memory than the device has."""


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: dict[str, Any]  # in the order of the kernel's parameters
    options: dict[str, Any]  # num_warps and the like, and `unpipelined`: see triton_internals.py


def pinned(constant: Any) -> Any:
    """Return a compile-time constant with plain integers throughout. Its plan then holds only for those values."""

    def pin(leaf: Any) -> Any:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            return dataclasses.replace(leaf, **{name: pinned(field) for name, field in vars(leaf).items()})
        return int(leaf) if type(leaf) is Size or (isinstance(leaf, int) and not isinstance(leaf, bool)) else leaf

    return map_leaves(pin, constant)
