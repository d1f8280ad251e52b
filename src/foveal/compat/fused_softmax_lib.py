"""The extension behind Megatron's fused softmax. In a mask, True or 1 hides an entry."""

from torch import Tensor

from .._softmax import softmax_backward, softmax_hiding
from ..nn import FusedScaleMaskSoftmax
from ._arguments import scalar, translating_errors
from ._registry import refuse_others

__getattr__ = refuse_others(__name__)

scaled_masked_softmax_get_batch_per_block = FusedScaleMaskSoftmax.get_batch_per_block


@translating_errors({})
def scaled_masked_softmax_forward(input: Tensor, mask: Tensor | None, scale: float | Tensor) -> Tensor:
    return softmax_hiding(input, mask, scale=scalar("scale", scale))


@translating_errors({})
def scaled_masked_softmax_backward(grad: Tensor, y: Tensor, scale: float | Tensor) -> Tensor:
    return softmax_backward(grad, y, scale=scalar("scale", scale))


@translating_errors({})
def scaled_upper_triang_masked_softmax_forward(input: Tensor, scale: float | Tensor) -> Tensor:
    return softmax_hiding(input, None, scale=scalar("scale", scale), causal=True)


@translating_errors({})
def scaled_upper_triang_masked_softmax_backward(grad: Tensor, y: Tensor, scale: float | Tensor) -> Tensor:
    return softmax_backward(grad, y, scale=scalar("scale", scale), causal=True)
