"""The functions of the fused softmax."""

import torch
from torch import Tensor

from .._runtime import fast_path
from . import op
from .checks import check_mask, check_scores, checked_scale


@fast_path
def softmax(x: Tensor, mask: Tensor | None = None, *, scale: float = 1.0, causal: bool = False) -> Tensor:
    """The softmax of `x * scale` along the last axis, over the entries that are visible.

    Hidden entries are exactly 0, whatever `x` holds there, and a row that is wholly hidden is all zeros.
    The result is contiguous and has the dtype of `x`, also under autocast. Sums are kept in at least fp32.

    Args:
        x: Scores of any shape and strides.
        mask: Boolean, True where visible. Broadcasts to the shape of `x`.
        scale: Any finite number.
        causal: With `x` of shape `(..., Lq, Lk)`, row `i` sees columns `j <= i + Lk - Lq`.
    """
    check_scores("x", x, causal)
    check_mask(mask, (torch.bool,), x)
    return op.forward(x, mask, 0, checked_scale(scale), bool(causal))


@fast_path
def softmax_hiding(x: Tensor, hidden: Tensor | None, *, scale: float = 1.0, causal: bool = False) -> Tensor:
    """`softmax` with Megatron's kind of mask: boolean or uint8, in which exactly 1 hides an entry."""
    check_scores("input", x, causal)
    check_mask(hidden, (torch.bool, torch.uint8), x)
    return op.forward(x, hidden, 1, checked_scale(scale), bool(causal))


@fast_path
def softmax_backward(grad: Tensor, y: Tensor, *, scale: float = 1.0, causal: bool = False) -> Tensor:
    """The gradient of the scores, from the output `y` of a softmax with this scale and causality."""
    check_scores("y", y, causal)
    check_scores("grad", grad, causal)
    if (grad.shape, grad.device) != (y.shape, y.device):
        raise ValueError(
            f"grad must be {tuple(y.shape)} on {y.device} as y is, got {tuple(grad.shape)} on {grad.device}"
        )
    if grad.dtype != y.dtype:
        raise TypeError(f"grad must have y's dtype, {y.dtype}, got {grad.dtype}")
    return op.gradient(grad, y, checked_scale(scale), bool(causal))
