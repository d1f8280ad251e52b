"""Make the shims importable under the original libraries' names, with the metadata that probes look for."""

import importlib
import importlib.metadata
import importlib.util
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from .._version import __version__
from ._registry import GENERAL_NAMES, PREFIX, RELEASES, Release, claim_all_operators, is_ours, refusal

_CLAIMED = tuple(module for release in RELEASES for module in release.modules)
_PROBERS = ("diffusers", "transformers")  # these look for the libraries once and remember the answer


def install() -> None:
    """Let `import xformers`, `import flash_attn` and `import flash_attn_interface` give foveal's shims.

    This holds for this process only, and writes nothing to disk. Call it before importing transformers or
    diffusers. `hopper`, `padding` and `test_util` are offered too, unless another module has the name.

    Raises:
        RuntimeError: if one of the real libraries is already imported.
    """
    real = [name for name in _CLAIMED if sys.modules.get(name) is not None and not is_ours(name)]
    if real:
        raise RuntimeError(
            f"foveal cannot stand in for {' and '.join(real)}, already imported: call foveal.compat.install() "
            "before any other import, or start the program with `foveal run`"
        )
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    claim_all_operators()
    for name in _PROBERS:
        if name in sys.modules:
            warnings.warn(
                f"{name} was imported before foveal.compat.install(), and may already have concluded that "
                "xFormers and FlashAttention are missing",
                stacklevel=2,
            )


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith(PREFIX):
            # `from xformers import x` looks for the submodule under the package's own name.
            if name.count(".") == PREFIX.count(".") or PathFinder.find_spec(name, path) is not None:
                return None
        elif not self._claims(name):
            return None
        elif (shim := importlib.util.find_spec(PREFIX + name)) is not None:
            alias = ModuleSpec(name, _AliasLoader(), origin=shim.origin)
            alias.submodule_search_locations = shim.submodule_search_locations
            return alias
        if _is_probe():
            return None
        raise ModuleNotFoundError(refusal(name), name=name.removeprefix(PREFIX))

    def _claims(self, name: str) -> bool:
        if "." in name:
            return is_ours(name.partition(".")[0])
        if name in GENERAL_NAMES:
            others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
            return all(finder.find_spec(name, None) is None for finder in others)
        return name in _CLAIMED

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        wanted = getattr(context, "name", None)
        if getattr(context, "path", sys.path) == sys.path:  # any other path asks what is on disk there
            for release in RELEASES:
                if wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == release.name:
                    yield _Distribution(release)


def _is_probe() -> bool:
    """Whether `importlib.util.find_spec` is asking. It expects None for a missing module, not an explanation."""
    asker = sys._getframe(3)  # above this function, the finder and importlib's loop over the finders
    return asker.f_globals.get("__name__") == "importlib.util"


class _AliasLoader(Loader):
    """Gives the shim's own module, so that both names share one set of classes."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(PREFIX + module.__name__)


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, release: Release) -> None:
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {release.name}\nVersion: {release.version}\n"
            f"Summary: This interface, as offered by foveal {__version__}\n",
            "top_level.txt": "\n".join(release.modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path
