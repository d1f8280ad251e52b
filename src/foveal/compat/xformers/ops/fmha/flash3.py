"""The ops of FlashAttention 3."""

from ...._registry import FLASH_ATTENTION_3, MAKER, refuse_others
from ..common import register_operator
from .common import AttentionBwOpBase, AttentionFwOpBase

__getattr__ = refuse_others(__name__)

FLASH_VERSION = FLASH_ATTENTION_3.version


@register_operator
class FwOp(AttentionFwOpBase):
    NAME = f"fa3F@{MAKER}"


@register_operator
class BwOp(AttentionBwOpBase):
    NAME = f"fa3B@{MAKER}"


class FwOp_KVSplit(FwOp):
    """For decoding. foveal chooses for itself whether and how to split the keys."""

    enable_kvsplit_attn = True
