"""FlashAttention 3's modules, under the name of their folder in its source tree."""

from .._registry import FLASH_ATTENTION_3, refuse_others

__version__ = FLASH_ATTENTION_3.version
__getattr__ = refuse_others(__name__)
