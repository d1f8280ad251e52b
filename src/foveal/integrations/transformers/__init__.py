"""foveal as an attention implementation of Hugging Face transformers."""

import inspect

import transformers
from transformers.masking_utils import sdpa_mask

from ._attention import attend
from ._masks import make_mask

__all__ = ["register"]


def register() -> None:
    """Let models in this process be loaded with `attn_implementation="foveal"`."""
    if "q_offset" not in inspect.signature(sdpa_mask).parameters:
        raise ImportError(f"transformers {transformers.__version__} is too old: pip install 'transformers>=5.17'")
    transformers.AttentionInterface.register("foveal", attend)
    transformers.AttentionMaskInterface.register("foveal", make_mask)
