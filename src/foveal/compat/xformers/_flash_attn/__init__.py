"""xFormers' private copy of FlashAttention, of which programs import the fused softmax."""

from ..._registry import refuse_others

__getattr__ = refuse_others(__name__)
