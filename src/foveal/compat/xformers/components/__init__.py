"""Of xFormers' model parts, only the core of sparse attention is offered."""

from ..._registry import refuse_others

__getattr__ = refuse_others(__name__)
