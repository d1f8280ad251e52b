"""One of the decoding ops of AMD's Composable Kernel."""

from ...._registry import MAKER
from ..common import register_operator
from .common import AttentionFwOpBase


@register_operator
class FwOp(AttentionFwOpBase):
    NAME = f"ck_decoderF@{MAKER}"
