"""Launch a compiled kernel from raw addresses, or run it in Triton's interpreter."""

import functools
import threading
from ctypes import c_float, c_int32, c_int64, c_uint64
from typing import Any

import torch
import triton

from . import driver
from .arguments import Buffer, TensorMap
from .compiler import Binary
from .plan import KernelCompileError, Launch, rebuilt
from .signature import as_constant

SCALARS = {"i32": c_int32, "i64": c_int64, "fp32": c_float}
SCRATCH_POINTERS = 2  # Triton ends every kernel's parameters with them


class Launcher:
    """One launch, with its parameters ready but for the addresses."""

    def __init__(self, launch: Launch, binary: Binary, gpu: int) -> None:
        metadata = binary.metadata
        if metadata.global_scratch_size or metadata.profile_scratch_size:
            raise KernelCompileError(f"{binary.name} wants scratch memory: turn off Triton's instrumentation")
        driver.ensure_context(gpu)
        parameters, self._pointers = parameters_of(launch, binary)
        self._call = driver.Call(
            _load(binary, gpu), launch.grid, 32 * metadata.num_warps, metadata.launch_pdl, parameters
        )
        self._lock = threading.Lock()

    def launch(self, addresses: list[int], stream: int) -> None:
        with self._lock:
            for parameter, slot, offset in self._pointers:
                parameter.value = addresses[slot] + offset
            self._call.launch(stream)


def parameters_of(launch: Launch, binary: Binary) -> tuple[list[Any], list[tuple[c_uint64, int, int]]]:
    """All of them, and each that holds an address, with its tensor's slot and its bytes from that tensor's start."""
    parameters: list[Any] = []
    pointers = []
    layouts = iter(binary.metadata.tensordesc_meta or ())
    for kind, value in launch.bound[1]:
        if isinstance(value, TensorMap):
            buffer, layout = value.buffer, next(layouts)
            address = driver.tensor_map(
                buffer.dtype, value.shape, value.strides, layout["block_size"], layout["swizzle"]
            )
            parameters += [address, *map(c_int32, value.shape), *map(c_int64, value.strides)]
        elif isinstance(value, Buffer):
            buffer, address = value, c_uint64()
            parameters.append(address)
        else:
            parameters.append(SCALARS[kind](value))
            continue
        pointers.append((address, buffer.slot, buffer.offset * buffer.dtype.itemsize))
    return parameters + [c_uint64()] * SCRATCH_POINTERS, pointers


@functools.cache
def _load(binary: Binary, gpu: int) -> driver.Kernel:
    return driver.Kernel(binary.kernel, binary.name, binary.metadata.shared, gpu)


def interpret(launch: Launch, tensors: list[torch.Tensor]) -> None:
    def actual(value: Any) -> Any:
        if isinstance(value, Buffer):
            tensor = tensors[value.slot].detach()
            return tensor.as_strided(value.shape, value.raw_strides, tensor.storage_offset() + value.offset)
        if isinstance(value, tuple):
            return rebuilt(value, [actual(item) for item in value])
        if isinstance(value, int):
            return triton.language.constexpr(value) if isinstance(value, bool) else int(value)
        return as_constant(value)

    import numpy

    with numpy.errstate(all="ignore"):  # infinities are part of the arithmetic
        launch.kernel[launch.grid](*map(actual, launch.arguments.values()))
