"""foveal behind PyTorch's own attention functions."""

import torch.nn.attention

from ._flash import activate
from ._override import SdpaOverride, override_sdpa

__all__ = ["SdpaOverride", "override_sdpa", "register"]


def register() -> None:
    """Let `torch.nn.attention.activate_flash_attention_impl("foveal")` run `varlen_attn` on foveal."""
    torch.nn.attention.register_flash_attention_impl("foveal", register_fn=activate)
