"""The ops for decoding. foveal chooses for itself whether and how to split the keys."""

import torch
from torch import Tensor

from ...._registry import MAKER, refuse_others
from ..common import register_operator
from .common import AttentionFwOpBase, Inputs

__getattr__ = refuse_others(__name__)


@register_operator
class FwOp(AttentionFwOpBase):
    NAME = f"triton_splitKF@{MAKER}"
    SPLIT_K: int | None = None

    @classmethod
    def _output_dtype(cls, inp: Inputs) -> torch.dtype | None:
        widened = inp.is_partial and inp.output_dtype is None and inp.query.dtype != torch.float64
        return torch.float32 if widened else inp.output_dtype

    @classmethod
    def _formed_lse(cls, lse: Tensor, out: Tensor, inp: Inputs) -> Tensor:
        return lse.double() if out.itemsize >= 4 else lse

    @classmethod
    def get_operator(
        cls,
        splitk: int,
        *,
        block_m: int | None = None,
        block_n: int | None = None,
        num_warps: int | None = None,
        num_stages: int | None = None,
        split_k_early_exit: bool | None = None,
    ) -> type["FwOp"]:
        """An op that is named for this number of splits. The arguments tune the original's kernel."""
        attributes = {"NAME": f"triton_splitK{splitk}@{MAKER}", "SPLIT_K": splitk, "__module__": __name__}
        return type(f"FwOp_S{splitk}", (cls,), attributes)


FwOp_Map = {count: FwOp.get_operator(count) for count in (1, 2, 4, 8, 16, 32, 48, 64, 72, 80, 96, 112, 128)}
FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = (FwOp_Map[2**n] for n in range(8))
