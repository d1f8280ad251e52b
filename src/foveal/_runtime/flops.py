"""Formulas for PyTorch's `FlopCounterMode`.

Importing its module would import Triton, so the formulas are registered only once the program has imported it.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_COUNTER = "torch.utils.flop_counter"
_formulas: dict[Any, Callable[..., int]] = {}


def register_flops(packet: Any, defaults: tuple[Any, ...], formula: Callable[..., int]) -> None:
    """`formula` is given all the operator's arguments."""
    _formulas[packet] = lambda *args, **_: formula(*args, *defaults[len(args) :])
    if _COUNTER in sys.modules:
        _register(sys.modules[_COUNTER], packet)


def _register(counter: ModuleType, *packets: Any) -> None:
    for packet in packets:
        counter.register_flop_formula(packet, get_raw=True)(_formulas[packet])


class _AfterImport:
    """Finds the counter's module as Python would, and registers the formulas when that has run."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name != _COUNTER or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register(module, *_formulas)


if _COUNTER not in sys.modules:
    sys.meta_path.insert(0, _AfterImport())
