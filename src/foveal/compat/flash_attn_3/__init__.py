"""The package by which probes find FlashAttention 3. Its functions are in `flash_attn_interface`."""

from .._registry import FLASH_ATTENTION_3, refuse_others

__version__ = FLASH_ATTENTION_3.version
__getattr__ = refuse_others(__name__)
