"""The ops of FlashAttention 3."""

from ...._registry import MAKER, refuse_others
from .common import AttentionBwOpBase, AttentionFwOpBase

__getattr__ = refuse_others(__name__)


class FwOp(AttentionFwOpBase):
    NAME = f"fa3F@{MAKER}"


class BwOp(AttentionBwOpBase):
    NAME = f"fa3B@{MAKER}"
