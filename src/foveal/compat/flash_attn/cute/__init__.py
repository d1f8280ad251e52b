"""FlashAttention 4, on foveal."""

from ..._registry import FLASH_ATTENTION_4, refuse_others
from .interface import BlockScales, TensorwiseScales, flash_attn_func, flash_attn_varlen_func

__version__ = FLASH_ATTENTION_4.version
__all__ = ["BlockScales", "TensorwiseScales", "flash_attn_func", "flash_attn_varlen_func"]
__getattr__ = refuse_others(__name__)
