"""Attention over a sequence that is split across the ranks of a process group."""

from ._attention import ring_attention
from ._ring import Ring
from ._ulysses import ulysses_attention

__all__ = ["Ring", "ring_attention", "ulysses_attention"]
