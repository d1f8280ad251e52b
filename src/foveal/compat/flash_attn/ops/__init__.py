"""Of FlashAttention's other operators, only the rotary one is offered."""

from ..._registry import refuse_others

__getattr__ = refuse_others(__name__)
