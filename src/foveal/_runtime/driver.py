"""The calls into the CUDA driver that load and launch a kernel.

Triton's own launcher is a C module built for each signature, which parses every argument on every call. Here the
parameters stay in place between calls, and no C compiler is needed.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

import torch

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PREFER_SHARED = 1
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_DEFAULT_SHARED_BYTES = 48 << 10

MAP_BYTES, _MAP_ALIGNMENT = 128, 128
_MAP_ELEMENTS = {torch.float8_e4m3fn: 0, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_NO_INTERLEAVE, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 0, 2, 0
_ANY_ADDRESS = 0x7654_3210_0000


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_int * 16))


_PDL = _LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))

# CUlaunchConfig: the grid, the block, shared memory; then the stream; then the attributes and their number.
CONFIG_FORMAT, CONFIG_STREAM_OFFSET = "7I4xQQI4x", 32


class Kernel:
    """A binary that is loaded on one GPU."""

    def __init__(self, cubin: bytes, name: str, shared_bytes: int, gpu: int) -> None:
        self.name, self.shared_bytes, self.gpu = name, shared_bytes, gpu
        module, self.function = c_void_p(), c_void_p()
        _call("cuModuleLoadData", byref(module), cubin)
        _call("cuModuleGetFunction", byref(self.function), module, name.encode())
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            _call("cuFuncSetCacheConfig", self.function, _PREFER_SHARED)
            _call("cuFuncSetAttribute", self.function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)

    def config(self, grid: tuple[int, int, int], threads: int, pdl: bool) -> tuple[int, ...]:
        """The values for CONFIG_FORMAT, with no stream yet."""
        return *grid, threads, 1, 1, self.shared_bytes, 0, ctypes.addressof(_PDL), int(pdl)


class Call:
    """A kernel with the addresses of its config and parameters. Each launch takes what they hold at that moment."""

    def __init__(self, kernel: Kernel, config: int, parameters: Sequence[int]) -> None:
        self._kernel = kernel
        self.launch: Callable[[], int] = functools.partial(  # It returns the driver's status.
            _library().cuLaunchKernelEx, c_void_p(config), kernel.function, _array(c_void_p, parameters), None
        )

    def recover(self, status: int) -> None:
        """After a failed launch, try again if this thread merely lacked a context, and otherwise raise."""
        if ensure_context(self._kernel.gpu):
            status = self.launch()
        if status:
            raise _error(f"launching {self._kernel.name}", status)


@functools.lru_cache(4096)
def tensor_map(
    gpu: int,
    dtype: torch.dtype,
    box: tuple[int, ...],
    swizzle: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    address: int = _ANY_ADDRESS,
) -> bytes:
    """A TMA descriptor. Only its first word depends on the tensor's address: it is the address."""
    room = ctypes.create_string_buffer(MAP_BYTES + _MAP_ALIGNMENT)
    first_word = c_uint64.from_buffer(room, -ctypes.addressof(room) % _MAP_ALIGNMENT)
    ensure_context(gpu)
    _call(
        "cuTensorMapEncodeTiled",
        byref(first_word),
        _MAP_ELEMENTS[dtype],
        len(shape),
        c_void_p(address),
        _array(c_uint64, shape[::-1]),
        _array(c_uint64, [stride * dtype.itemsize for stride in strides[-2::-1]]),
        _array(c_uint, box[::-1]),
        _array(c_uint, [1] * len(shape)),
        _NO_INTERLEAVE,
        swizzle,
        _L2_PROMOTION_128B,
        _FILL_WITH_ZEROS,
    )
    if first_word.value != address:
        raise RuntimeError("this CUDA driver lays out TMA descriptors in an unknown way: pass backend='triton'")
    return ctypes.string_at(ctypes.addressof(first_word), MAP_BYTES)


def ensure_context(gpu: int) -> bool:
    """Give this thread the GPU's context if it has none, as a new thread does not. Returns whether it had none."""
    context, device = c_void_p(), c_int()
    _call("cuCtxGetCurrent", byref(context))
    if context:
        return False
    _call("cuDeviceGet", byref(device), gpu)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    _call("cuCtxSetCurrent", context)
    return True


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _array(kind: Any, items: Sequence[int]) -> Any:
    return (kind * len(items))(*items)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise _error(name, status)


def _error(action: str, status: int) -> RuntimeError:
    text = c_char_p()
    _library().cuGetErrorString(status, byref(text))
    return RuntimeError(f"CUDA error in {action}: {text.value.decode() if text.value else status}")
