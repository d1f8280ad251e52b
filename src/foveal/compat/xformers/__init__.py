"""xFormers' attention, dense and sparse, on foveal."""

from .._registry import XFORMERS, refuse_others
from . import ops, utils, version

__version__ = XFORMERS.version
__all__ = ["ops", "utils", "version"]
_has_cpp_library = True  # programs take this to mean that attention works
__getattr__ = refuse_others(__name__)
