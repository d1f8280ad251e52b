"""The ops of FlashAttention 2."""

from ...._registry import MAKER, refuse_others
from .common import AttentionBwOpBase, AttentionFwOpBase

__getattr__ = refuse_others(__name__)


class FwOp(AttentionFwOpBase):
    NAME = f"fa2F@{MAKER}"


class BwOp(AttentionBwOpBase):
    NAME = f"fa2B@{MAKER}"
