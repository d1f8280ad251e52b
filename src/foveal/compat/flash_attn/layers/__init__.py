"""Of FlashAttention's layers, only the rotary embedding is offered."""

from ..._registry import refuse_others

__getattr__ = refuse_others(__name__)
