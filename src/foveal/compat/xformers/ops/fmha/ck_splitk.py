"""The decoding ops of AMD's Composable Kernel. foveal chooses for itself whether and how to split the keys."""

from ...._registry import MAKER, refuse_others
from ..common import register_operator
from .common import AttentionFwOpBase

__getattr__ = refuse_others(__name__)


@register_operator
class FwOp(AttentionFwOpBase):
    NAME = f"ck_splitKF@{MAKER}"
    SPLIT_K: int | None = None


FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = (
    type(f"FwOp_S{count}", (FwOp,), {"NAME": f"ck_splitK{count}@{MAKER}", "SPLIT_K": count, "__module__": __name__})
    for count in (1, 2, 4, 8, 16, 32, 64, 128)
)
