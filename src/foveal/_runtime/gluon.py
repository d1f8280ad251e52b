"""The Gluon names that are private, missing or renamed in some Triton from 3.6 to 3.9."""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.jit import mangle_type

__all__ = [
    "REGISTERS",
    "GluonASTSource",
    "descriptor_type",
    "tma_load",
    "tma_store",
    "warp_specialize",
    "warpgroup_barrier",
]


class Registers(NamedTuple):
    """For each thread. The producer gives up what the consumers gain."""

    at_launch: int
    consumer: int
    producer: int


REGISTERS = {1: Registers(168, 248, 88), 2: Registers(168, 240, 24), 3: Registers(128, 160, 32)}  # by consumers


@builtin
def warp_specialize(
    produce: Any,
    producer_args: Any,
    consume: Any,
    consumer_args: Any,
    groups: gl.constexpr,
    _semantic: Any = None,
    _generator: Any = None,
) -> None:
    """Run `produce` on one warp, and `consume` on each of `groups` warpgroups, whose number is its last argument."""
    count = groups.value
    roles = [(consume, gl.tuple([*consumer_args, gl.constexpr(group)])) for group in range(count)]
    # The first warpgroup is the one that was launched, and gets the registers that are left.
    warps = [4] * (count - 1) + [1]
    registers = [REGISTERS[count].consumer] * (count - 1) + [REGISTERS[count].producer]
    _semantic.warp_specialize([*roles, (produce, producer_args)], warps, registers, _generator)


tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
warpgroup_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@functools.cache
def descriptor_type(dtype: torch.dtype, tile: tuple[int, ...], swizzle: int) -> str:
    """How a kernel's signature spells the type of a tensor map."""
    layout = gl.NVMMASharedLayout(swizzle, 8 * dtype.itemsize, rank=len(tile))
    base = SimpleNamespace(data_ptr=lambda: 0, dtype=dtype)
    return mangle_type(TensorDescriptor(base, list(tile), [16] * (len(tile) - 1) + [1], list(tile), layout))
