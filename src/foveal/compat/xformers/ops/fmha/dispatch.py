"""xFormers' choice of an op, and its switch for FlashAttention 3. Every op runs the same kernels."""

from ...._registry import refuse_others
from . import flash, flash3
from .common import AttentionBwOpBase, AttentionFwOpBase, Inputs

__getattr__ = refuse_others(__name__)

_use_fa3 = True


def _set_use_fa3(use_flash_attention3: bool) -> None:
    global _use_fa3
    _use_fa3 = use_flash_attention3


def _get_use_fa3() -> bool:
    return _use_fa3


def fa3_available() -> bool:
    return True


def _dispatch_fw(inp: Inputs, needs_gradient: bool) -> type[AttentionFwOpBase]:
    inp.validate_inputs()
    return flash3.FwOp if _use_fa3 else flash.FwOp


def _dispatch_bw(inp: Inputs, varlen_lse_packed: bool | None = None) -> type[AttentionBwOpBase]:
    inp.validate_inputs()
    return flash3.BwOp if _use_fa3 else flash.BwOp
