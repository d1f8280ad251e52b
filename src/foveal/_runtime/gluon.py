"""The Gluon names that are private, missing or renamed in some Triton from 3.6 to 3.9."""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.jit import mangle_type

__all__ = [
    "REGISTERS",
    "GluonASTSource",
    "async_copy_to_shared",
    "descriptor_type",
    "tma_load",
    "tma_store",
    "warp_specialize",
    "warpgroup_barrier",
]


class Registers(NamedTuple):
    """For each thread. The other roles give up what the consumers gain."""

    at_launch: int
    consumer: int
    others: tuple[int, ...]


# By the number of consumer warpgroups, and the warps of each other role.
REGISTERS = {
    (1, (1,)): Registers(168, 248, (88,)),
    (2, (1,)): Registers(168, 240, (24,)),
    (2, (1, 1, 2)): Registers(168, 240, (24, 24, 24)),
    (3, (1,)): Registers(128, 160, (32,)),
    (1, (4,)): Registers(168, 248, (88,)),
    (2, (4,)): Registers(168, 224, (56,)),
    (3, (4,)): Registers(128, 160, (32,)),
    (1, (4, 4)): Registers(168, 248, (128, 128)),
    (2, (4, 4)): Registers(128, 200, (56, 56)),
}


@builtin
def warp_specialize(cfg: gl.constexpr, *functions_and_args: Any, _semantic: Any = None, _generator: Any = None) -> None:
    """Take each role's function, followed by the tuple of its arguments.

    The first runs on each of `cfg.warpgroups`, and gets its number as one more argument. The others have
    `cfg.other_warps`, and those beyond its end do not run.
    """
    (consume, consumer_args), *others = zip(functions_and_args[::2], functions_and_args[1::2], strict=True)
    count, warps = cfg.value.warpgroups.value, tuple(number.value for number in cfg.value.other_warps)
    roles = [
        *((consume, gl.tuple([*consumer_args, gl.constexpr(group)])) for group in range(count)),
        *others[: len(warps)],
    ]
    # The first warpgroup is the one that was launched, and gets the registers that are left.
    _, consumer, rest = REGISTERS[count, warps]
    _semantic.warp_specialize(roles, [*[4] * (count - 1), *warps], [*[consumer] * (count - 1), *rest], _generator)


async_copy_to_shared = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
warpgroup_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@functools.cache
def descriptor_type(dtype: torch.dtype, tile: tuple[int, ...], swizzle: int) -> str:
    """How a kernel's signature spells the type of a tensor map."""
    layout = gl.NVMMASharedLayout(swizzle, 8 * dtype.itemsize, rank=len(tile))
    base = SimpleNamespace(data_ptr=lambda: 0, dtype=dtype)
    return mangle_type(TensorDescriptor(base, list(tile), [16] * (len(tile) - 1) + [1], list(tile), layout))
