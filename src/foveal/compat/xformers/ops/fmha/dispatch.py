"""xFormers' switch for FlashAttention 3. It is remembered, but every op runs the same kernels."""

from ...._registry import refuse_others

__getattr__ = refuse_others(__name__)

_use_fa3 = True


def _set_use_fa3(use_flash_attention3: bool) -> None:
    global _use_fa3
    _use_fa3 = use_flash_attention3


def _get_use_fa3() -> bool:
    return _use_fa3
