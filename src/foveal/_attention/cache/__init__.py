"""Attention over a KV cache: append the new keys and values, rotated if asked, and then attend as usual."""

from .api import attention_with_cache
from .write import write_cache

__all__ = ["attention_with_cache", "write_cache"]
