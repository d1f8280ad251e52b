"""The CUTLASS ops, whose LSE is padded."""

from ...._registry import MAKER, refuse_others
from ..common import register_operator
from .common import AttentionBwOpBase, AttentionFwOpBase

__getattr__ = refuse_others(__name__)


@register_operator
class FwOp(AttentionFwOpBase):
    NAME = f"cutlassF@{MAKER}"
    VARLEN_LSE_PACKED = False


@register_operator
class BwOp(AttentionBwOpBase):
    NAME = f"cutlassB@{MAKER}"
    VARLEN_LSE_PACKED = False
