"""The calls into the CUDA driver that load and launch a kernel.

Triton's own launcher is a C module built for each signature, which parses every argument on every call. Here the
parameters stay in place between calls, and no C compiler is needed.
"""

import ctypes
import functools
import sys
from collections.abc import Sequence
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


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


_OVERLAP = _LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))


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


class Call:
    """A kernel with its grid and parameters. Each launch takes the values that the parameters hold at that moment."""

    def __init__(
        self, kernel: Kernel, grid: tuple[int, int, int], threads: int, overlaps: bool, parameters: Sequence[Any]
    ) -> None:
        self._kernel, self._parameters = kernel, parameters
        self._config = _LaunchConfig(grid, (threads, 1, 1), kernel.shared_bytes, 0, ctypes.pointer(_OVERLAP), overlaps)
        places = _array(c_void_p, [ctypes.addressof(parameter) for parameter in parameters])
        self._launch = functools.partial(
            _library().cuLaunchKernelEx, byref(self._config), kernel.function, places, None
        )

    def launch(self, stream: int) -> None:
        self._config.stream = stream
        status = self._launch()
        if status and ensure_context(self._kernel.gpu):
            status = self._launch()
        if status:
            raise _error(f"launching {self._kernel.name}", status)


def tensor_map(
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
    address: int = _ANY_ADDRESS,
) -> c_uint64:
    """The first word of a TMA descriptor. Only that depends on the tensor's address: it is the address."""
    room = ctypes.create_string_buffer(MAP_BYTES + _MAP_ALIGNMENT)
    first_word = c_uint64.from_buffer(room, -ctypes.addressof(room) % _MAP_ALIGNMENT)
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
    return first_word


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
