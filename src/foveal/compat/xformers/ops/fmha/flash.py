"""The ops of FlashAttention 2."""

from ...._registry import FLASH_ATTENTION_2, MAKER, refuse_others
from ..common import register_operator
from .common import AttentionBwOpBase, AttentionFwOpBase

__getattr__ = refuse_others(__name__)

FLASH_VERSION = FLASH_ATTENTION_2.version


@register_operator
class FwOp(AttentionFwOpBase):
    NAME = f"fa2F@{MAKER}"


@register_operator
class BwOp(AttentionBwOpBase):
    NAME = f"fa2B@{MAKER}"
