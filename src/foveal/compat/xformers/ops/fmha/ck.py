"""The ops of AMD's Composable Kernel."""

from ...._registry import MAKER, refuse_others
from ..common import register_operator
from .common import AttentionBwOpBase, AttentionFwOpBase

__getattr__ = refuse_others(__name__)


@register_operator
class FwOp(AttentionFwOpBase):
    NAME = f"ckF@{MAKER}"


@register_operator
class BwOp(AttentionBwOpBase):
    NAME = f"ckB@{MAKER}"
