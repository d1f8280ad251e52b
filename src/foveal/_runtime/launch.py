"""One launch of a kernel, as a plan records it, and the ways in which compiling it can fail."""

import dataclasses
from typing import Any, NamedTuple

from .sizes import Size
from .trees import map_leaves


class KernelCompileError(RuntimeError):
    """The installed Triton could not compile a kernel, or the kernel does not fit the device."""


class KernelTooLargeError(KernelCompileError):
    """A kernel needs more shared memory than the device has."""


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: dict[str, Any]  # in the order of the kernel's parameters
    options: dict[str, Any]  # num_warps and the like, and `unpipelined`: see assembler.py


def pinned(constant: Any) -> Any:
    """A compile-time constant with plain integers throughout. Its plan then holds only for those values."""

    def pin(leaf: Any) -> Any:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            return dataclasses.replace(leaf, **{name: pinned(field) for name, field in vars(leaf).items()})
        return int(leaf) if type(leaf) is Size or (isinstance(leaf, int) and not isinstance(leaf, bool)) else leaf

    return map_leaves(pin, constant)
