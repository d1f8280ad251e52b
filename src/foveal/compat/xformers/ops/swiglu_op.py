"""The SwiGLU feed-forward block, in PyTorch."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import linear, silu

from ..._registry import refuse_others

__getattr__ = refuse_others(__name__)


class SwiGLUOp(NamedTuple):
    """One of the original's kernels. Choosing one has no effect."""

    NAME: str
    PACKED_WEIGHTS: bool


SwiGLUEagerOp = SwiGLUOp("eager", False)
SwiGLUFusedOp = SwiGLUOp("fused", False)
SwiGLUPackedFusedOp = SwiGLUOp("fused.p.cpp", True)


def swiglu(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    w3: Tensor,
    b3: Tensor | None,
    *,
    op: SwiGLUOp | None = None,
) -> Tensor:
    """The third linear map of `silu(first(x)) * second(x)`."""
    if w1.ndim != 2 or w1.shape != w2.shape:
        raise ValueError(f"w1 and w2 must be matrices of one shape, got {tuple(w1.shape)} and {tuple(w2.shape)}")
    return linear(silu(linear(x, w1, b1)) * linear(x, w2, b2), w3, b3)


def swiglu_packed(
    x: Tensor, w1w2: Tensor, b1b2: Tensor | None, w3: Tensor, b3: Tensor | None, *, op: SwiGLUOp | None = None
) -> Tensor:
    """As `swiglu`, with the first two maps stacked on a leading axis."""
    (w1, w2), (b1, b2) = w1w2.unbind(), (None, None) if b1b2 is None else b1b2.unbind()
    return swiglu(x, w1, b1, w2, b2, w3, b3)


class SwiGLU(nn.Module):
    """`swiglu` with its weights, which have the original's names: `w12` and `w3`, or `w1`, `w2` and `w3`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.hidden_features = hidden_features or in_features
        self.out_features = out_features or in_features
        self.op: SwiGLUOp | None = None
        self.w12 = nn.Linear(in_features, 2 * self.hidden_features, bias) if _pack_weights else None
        if not _pack_weights:
            self.w1, self.w2 = (nn.Linear(in_features, self.hidden_features, bias) for _ in range(2))
        self.w3 = nn.Linear(self.hidden_features, self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = (self.w1(x), self.w2(x)) if self.w12 is None else self.w12(x).chunk(2, -1)
        return self.w3(silu(gate) * up)
