"""The ops for decoding. foveal chooses for itself whether and how to split the keys."""

import torch
from torch import Tensor

from ...._registry import MAKER, refuse_others
from .common import AttentionFwOpBase, Inputs

__getattr__ = refuse_others(__name__)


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


def _splitting(count: int) -> type[FwOp]:
    attributes = {"NAME": f"triton_splitK{count}@{MAKER}", "SPLIT_K": count, "__module__": __name__}
    return type(f"FwOp_S{count}", (FwOp,), attributes)


FwOp_Map = {count: _splitting(count) for count in (1, 2, 4, 8, 16, 32, 64, 128)}
FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = FwOp_Map.values()
