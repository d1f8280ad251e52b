"""Of FlashAttention's modules, only the attention without projections is offered."""

from ..._registry import refuse_others

__getattr__ = refuse_others(__name__)
