"""The ops of AMD's Composable Kernel."""

from ...._registry import MAKER, refuse_others
from .common import AttentionBwOpBase, AttentionFwOpBase

__getattr__ = refuse_others(__name__)


class FwOp(AttentionFwOpBase):
    NAME = f"ckF@{MAKER}"


class BwOp(AttentionBwOpBase):
    NAME = f"ckB@{MAKER}"
