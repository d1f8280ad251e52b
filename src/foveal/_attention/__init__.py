"""Attention: the public functions, their checks, the operator, and the backends that run it."""

from .api import attention, explain
from .cache import attention_with_cache
from .sequences import Packed, Padded, Paged

__all__ = ["Packed", "Padded", "Paged", "attention", "attention_with_cache", "explain"]
