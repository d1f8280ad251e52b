"""xFormers' attention, dense and sparse, on foveal."""

from .._registry import XFORMERS, refuse_others
from . import ops, utils

__version__ = XFORMERS.version
__all__ = ["ops", "utils"]
__getattr__ = refuse_others(__name__)
