"""The distributions that the shims stand in for, their operators, and the error for a name that they lack."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._version import __version__

PREFIX = "foveal.compat."
MAKER = f"foveal-{__version__}"


class Release(NamedTuple):
    """A distribution that a shim stands in for."""

    name: str
    version: str
    modules: tuple[str, ...]


XFORMERS = Release("xformers", "0.0.30", ("xformers",))
FLASH_ATTENTION_2 = Release("flash_attn", "2.8.3", ("flash_attn", "fused_softmax_lib"))
FLASH_ATTENTION_3 = Release("flash_attn_3", "3.0.0", ("flash_attn_3", "flash_attn_interface"))
RELEASES = (XFORMERS, FLASH_ATTENTION_2, FLASH_ATTENTION_3)

# Files of FlashAttention 3's source tree. Anyone may have a module of such a name, and then theirs comes first.
GENERAL_NAMES = ("hopper", "padding", "test_util")

_installed = False
_held_back: list[Callable[[], object]] = []


class InvalidInput(RuntimeError, ValueError, TypeError):
    """The originals' C++ raises the first and foveal the others. A handler for any of them catches this."""


def refusal(name: str) -> str:
    return (
        f"foveal stands in for this library and does not offer {name.removeprefix(PREFIX)}: "
        "foveal's docs/migrating.md lists what it offers"
    )


def refuse_others(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def missing(name: str) -> Any:
        raise AttributeError(refusal(f"{module}.{name}"))

    return missing


def is_ours(name: str) -> bool:
    """Whether what has been imported under this name is a shim."""
    return getattr(sys.modules.get(name), "__name__", "").startswith(PREFIX)


def claim_operators(package: str, define: Callable[[], object]) -> None:
    """Fill `torch.ops.<package>`. Where the real package is installed, it keeps that right until `install()`."""
    if _installed or not _can_be_imported(package):
        define()
    else:
        _held_back.append(define)


def claim_all_operators() -> None:
    global _installed
    _installed = True
    while _held_back:
        _held_back.pop()()


def _can_be_imported(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None and not is_ours(package)
    return getattr(importlib.util.find_spec(package), "origin", None) is not None  # a mere folder has no origin
