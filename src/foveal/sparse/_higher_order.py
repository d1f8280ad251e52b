"""Derivatives that have no kernel of their own. They are made of operators that can be differentiated in their turn.

They work in fp32 at least, and keep a few values for each entry of the pattern and each head.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import sum_of_given


class Unfused(NamedTuple):
    """The operators of one pattern."""

    sddmm: Callable[[Tensor, Tensor], Tensor]
    spmm: Callable[[Tensor, Tensor], Tensor]
    transposed_spmm: Callable[[Tensor, Tensor], Tensor]
    softmax: Callable[[Tensor], Tensor]
    softmax_backward: Callable[[Tensor, Tensor], Tensor]
    width: int

    def gradient_of_softmax_output(self, incoming: Tensor, out: Tensor, grad: Tensor) -> Tensor:
        """The softmax's backward pass is `out * (grad - sum(grad * out))`."""
        incoming, p, grad = map(_widened, (incoming, out, grad))
        return (incoming * (grad - self._row_sums(grad * p)) - grad * self._row_sums(incoming * p)).to(out.dtype)

    def tangent_along_softmax_output(self, tangent: Tensor, out: Tensor, grad: Tensor) -> Tensor:
        tangent, p, grad = map(_widened, (tangent, out, grad))
        return (tangent * (grad - self._row_sums(grad * p)) - p * self._row_sums(grad * tangent)).to(out.dtype)

    def attention_tangent(self, qkv: Sequence[Tensor], tangents: Sequence[Tensor | None], scale: float) -> Tensor:
        heads = qkv[0].shape[2]
        q, k, v = (_by_head(tensor, heads) for tensor in qkv)
        q_tangent, k_tangent, v_tangent = (None if t is None else _by_head(t, heads) for t in tangents)
        p = self.softmax(self.sddmm(q, k) * scale)
        moves = sum_of_given(
            None if q_tangent is None else self.sddmm(q_tangent, k),
            None if k_tangent is None else self.sddmm(q, k_tangent),
        )
        total = sum_of_given(
            None if moves is None else self.spmm(self.softmax_backward(p, moves * scale), v),
            None if v_tangent is None else self.spmm(p, v_tangent),
        )
        return _by_token(total, qkv[0], heads)

    def attention_gradients(self, qkv: Sequence[Tensor], dout: Tensor, scale: float) -> tuple[Any, ...]:
        heads = dout.shape[2]
        q, k, v, dout = (_by_head(tensor, heads) for tensor in (*qkv, dout))
        p = self.softmax(self.sddmm(q, k) * scale)
        dscores = self.softmax_backward(p, self.sddmm(dout, v)) * scale
        gradients = self.spmm(dscores, k), self.transposed_spmm(dscores, q), self.transposed_spmm(p, dout)
        return tuple(_by_token(gradient, like, heads) for gradient, like in zip(gradients, qkv, strict=True))

    def _row_sums(self, values: Tensor) -> Tensor:
        """For each entry, the sum of its row."""
        ones = torch.ones(values.shape[0], self.width, 1, dtype=values.dtype, device=values.device)
        return self.sddmm(self.spmm(values, ones), ones)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _by_head(tensor: Tensor, heads: int) -> Tensor:
    """From `(batch, length, own heads, dim)` to `(batch * heads, length, dim)`."""
    batch, length, own, dim = tensor.shape
    grouped = _widened(tensor).transpose(1, 2).unsqueeze(2).expand(batch, own, heads // max(own, 1), length, dim)
    return grouped.reshape(batch * heads, length, dim)


def _by_token(tensor: Tensor, like: Tensor, heads: int) -> Tensor:
    """The way back, to the dtype and the heads of `like`. A group's heads are summed."""
    batch, length, own, _ = like.shape
    grouped = tensor.reshape(batch, own, heads // max(own, 1), length, tensor.shape[2])
    return grouped.sum(2).transpose(1, 2).to(like.dtype)
