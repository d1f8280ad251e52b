"""What a plan passes to a kernel. The type of an argument says what the compiler may assume about it.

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
"""

import math
from dataclasses import dataclass, replace

import torch

Description = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, bool]


class Int64(int):
    """An integer that takes part in address arithmetic, but says nothing useful about alignment."""


class Divisible(int):
    """A length whose divisibility lets masked loads and stores be vectorised."""


class Stride(int):
    """A stride in elements. It is 64 bits wide, so an index times a stride cannot overflow."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def describe(tensor: torch.Tensor) -> Description:
    """All that a plan may know of a tensor."""
    return tensor.shape, tensor.stride(), tensor.dtype, not tensor.data_ptr() & 15


def dense(shape: tuple[int, ...], dtype: torch.dtype) -> Description:
    """The description of a new tensor."""
    return shape, contiguous_strides(shape), dtype, True


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Buffer:
    """A tensor without an address: it stands for the `slot`th tensor of each run of a plan."""

    slot: int
    shape: tuple[int, ...]
    raw_strides: tuple[int, ...]
    dtype: torch.dtype
    base_aligned: bool = True
    offset: int = 0  # in elements

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def aligned(self) -> bool:
        return self.base_aligned and self.offset * self.dtype.itemsize % 16 == 0

    @property
    def strides(self) -> tuple[Stride, ...]:
        """Axes of size one get stride 0, so they broadcast."""
        return tuple(Stride(0 if n == 1 else s) for n, s in zip(self.shape, self.raw_strides, strict=True))

    @property
    def has_aligned_rows(self) -> bool:
        """Whether the last axis is dense, and each row starts and ends on a multiple of 16 bytes."""
        steps = (*self.strides[:-1], self.shape[-1])
        return self.aligned and self.strides[-1] == 1 and all(n * self.dtype.itemsize % 16 == 0 for n in steps)

    def unaligned(self) -> "Buffer":
        """For a tensor whose alignment varies and gains nothing: one compiled kernel then serves both."""
        return replace(self, base_aligned=False)

    def permuted(self, *axes: int) -> "Buffer":
        shape, strides = (tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self.raw_strides))
        return replace(self, shape=shape, raw_strides=strides)

    def __getitem__(self, index: int) -> "Buffer":
        offset = self.offset + index * self.raw_strides[0]
        return replace(self, shape=self.shape[1:], raw_strides=self.raw_strides[1:], offset=offset)


@dataclass(frozen=True)
class TensorMap:
    """A view of a buffer for the TMA unit, which moves it one `tile` at a time. Gluon kernels only."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    tile: tuple[int, ...]
    swizzle: int  # bytes, or 0
