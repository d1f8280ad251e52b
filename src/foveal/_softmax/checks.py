"""Check the arguments of the fused softmax."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import FLOATS, broadcasts_to

LARGEST_SCALE = 1e38  # It must stay finite in fp32 after a change of base.


def check_scores(name: str, scores: Any, causal: Any) -> None:
    if not isinstance(scores, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(scores).__name__}")
    if scores.dtype not in FLOATS:
        raise TypeError(f"{name} must be fp16, bf16, fp32 or fp64, got {scores.dtype}")
    if scores.layout != torch.strided:
        raise TypeError(f"{name} must be dense, got {scores.layout}: see foveal.sparse.softmax")
    if not isinstance(causal, (bool, int)):
        raise TypeError(f"causal must be True or False, got {type(causal).__name__}")
    if scores.ndim < (2 if causal else 1):
        layout = "(..., queries, keys) when causal" if causal else "(..., keys)"
        raise ValueError(f"{name} must have shape {layout}, got {tuple(scores.shape)}")


def check_mask(mask: Any, dtypes: tuple[torch.dtype, ...], x: Tensor) -> None:
    if mask is None:
        return
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor or None, got {type(mask).__name__}")
    if mask.dtype not in dtypes:
        raise TypeError(f"mask must have dtype {' or '.join([str(dtype) for dtype in dtypes])}, got {mask.dtype}")
    if mask.device != x.device:
        raise ValueError(f"mask must be on the scores' device, {x.device}, but is on {mask.device}")
    if not broadcasts_to(mask.shape, x.shape):
        raise ValueError(f"mask must broadcast to the scores' shape, {tuple(x.shape)}, got {tuple(mask.shape)}")


def checked_scale(scale: Any) -> float:
    if isinstance(scale, Tensor) or not (isinstance(scale, (int, float)) or hasattr(scale, "__float__")):
        raise TypeError(f"scale must be a Python number, got {type(scale).__name__}")
    if not -LARGEST_SCALE <= scale <= LARGEST_SCALE:
        raise ValueError(f"scale must be finite, and at most {LARGEST_SCALE} in size, got {scale}")
    return float(scale)
