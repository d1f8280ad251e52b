"""One of the decoding ops of AMD's Composable Kernel."""

from ...._registry import MAKER
from .common import AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = f"ck_splitKF@{MAKER}"
