"""The version of xFormers whose interface this is."""

from .._registry import XFORMERS

__version__ = XFORMERS.version
