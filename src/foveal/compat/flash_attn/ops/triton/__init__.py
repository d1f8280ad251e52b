"""The original's Triton kernels. Only the rotary one is offered, in PyTorch."""

from ...._registry import refuse_others

__getattr__ = refuse_others(__name__)
