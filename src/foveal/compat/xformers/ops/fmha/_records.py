"""What goes into an op and what comes out, and the checks that are made in xFormers' own terms."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....._attention.internal import FLOATS
from ...._arguments import check_tensors
from ._block_biases import BlockBias
from ._cache_biases import PagedBias
from ._dense_biases import AttentionBias, LowerTriangularMaskWithTensorBias

Bias = Tensor | AttentionBias | None


@dataclass
class Inputs:
    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Bias = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def scale_float(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def nbytes(self) -> int:
        """The storage behind the query, the key and the value."""
        return sum(t.untyped_storage().nbytes() for t in (self.query, self.key, self.value))

    def get_output_dtype(self) -> torch.dtype:
        widest = torch.float64 if self.query.dtype == torch.float64 else torch.float32
        return self.output_dtype or (widest if self.is_partial else self.query.dtype)

    def get_qkv_in_bmghk(self) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.query, self.key, self.value
        while q.ndim < 5:
            q, k, v = q.unsqueeze(2), k.unsqueeze(2), v.unsqueeze(2)
        return q, k, v

    def normalize_bmhk(self) -> tuple[int, ...]:
        """Give BMK inputs one head, in place, and return the output's shape in the form that they had."""
        shape = (*self.query.shape[:-1], self.value.shape[-1])
        if self.query.ndim == 3:
            self.query, self.key, self.value = (t.unsqueeze(2) for t in (self.query, self.key, self.value))
            if (bias := tensor_of(self.attn_bias)) is not None and bias.ndim == 3:
                is_causal = isinstance(self.attn_bias, LowerTriangularMaskWithTensorBias)
                self.attn_bias = LowerTriangularMaskWithTensorBias(bias[:, None]) if is_causal else bias[:, None]
        return shape

    def validate_inputs(self) -> None:
        """Raise `ValueError` for what no op can take. foveal's own checks of sizes follow at the call."""
        q, k, v, bias = self.query, self.key, self.value, self.attn_bias
        check_tensors(q, k, v)
        if not 3 <= q.ndim <= 5 or not q.ndim == k.ndim == v.ndim:
            raise ValueError(f"query, key and value must all be BMK, BMHK or BMGHK, got {self._shapes()}")
        if k.dtype == torch.int32:
            raise ValueError("foveal does not take a cache quantized into int32: pass 16-bit or fp8 keys and values")
        if k.dtype != v.dtype or (k.dtype != q.dtype and k.itemsize != 1):
            raise ValueError(f"query, key and value must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
        if q.ndim == 5 and not (q.shape[2] == k.shape[2] == v.shape[2] and {k.shape[3], v.shape[3]} <= {1, q.shape[3]}):
            raise ValueError(f"key and value must have the query's groups, and its heads or one, got {self._shapes()}")
        if self.output_dtype is not None and self.output_dtype not in FLOATS:
            raise ValueError(f"output_dtype must be fp16, bf16, fp32, fp64 or None, got {self.output_dtype!r}")
        if isinstance(bias, BlockBias):
            self._check_blocks(bias)
        elif (tensor := tensor_of(bias)) is not None:
            self._check_tensor_bias(tensor)
        elif bias is not None and not isinstance(bias, AttentionBias):
            raise TypeError(f"attn_bias must be a tensor, an AttentionBias or None, got {type(bias).__name__}")

    def _check_blocks(self, bias: BlockBias) -> None:
        q, k = self.query, self.key
        if not q.shape[0] == k.shape[0] == self.value.shape[0] == 1:
            raise ValueError(f"a {type(bias).__name__} needs a batch of 1, got {self._shapes()}")
        if bias.q_seqinfo.seqstart.device != q.device:
            place = bias.q_seqinfo.seqstart.device
            raise ValueError(f"attn_bias must be on the query's device, {q.device}, but is on {place}: use its to()")
        if not torch.compiler.is_compiling():  # a graph that read the lists would serve only these lengths
            queries, keys = bias.q_seqinfo.seqstart_py[-1], bias._keys_needed()
            if queries > q.shape[1] or keys > k.shape[1]:
                raise ValueError(f"attn_bias needs at least {queries} queries and {keys} keys, got {self._shapes()}")
        if isinstance(bias, PagedBias) and k.shape[1] % bias.page_size:
            raise ValueError(f"key and value must hold whole pages of {bias.page_size}, got {self._shapes()}")

    def _check_tensor_bias(self, bias: Tensor) -> None:
        full = scores_shape(self)
        fits = bias.ndim in (2, len(full))  # with any other rank, batches could be taken for heads
        for size, wanted in zip(reversed(bias.shape), reversed(full), strict=False):
            fits = fits and (size == wanted or size == 1)
        if not fits:
            raise ValueError(f"attn_bias must have shape {full}, or 1 on some of those axes, got {tuple(bias.shape)}")
        if bias.dtype not in FLOATS:
            raise ValueError(f"attn_bias is added to the scores, so it must be floating point, got {bias.dtype}")

    def _shapes(self) -> str:
        return f"{tuple(self.query.shape)}, {tuple(self.key.shape)} and {tuple(self.value.shape)}"


@dataclass
class Context:
    lse: Tensor
    out: Tensor
    op_bw: Any = None
    rng_state: Tensor | None = None
    qkv_share_storage: bool = False


@dataclass
class Gradients:
    dq: Tensor
    dk: Tensor
    dv: Tensor
    db: Tensor | None = None


def tensor_of(bias: Bias) -> Tensor | None:
    if isinstance(bias, LowerTriangularMaskWithTensorBias):
        return bias._bias
    return bias if isinstance(bias, Tensor) else None


def scores_shape(inputs: Inputs) -> tuple[int, ...]:
    batch, queries, *heads, _ = inputs.query.shape
    return batch, *heads, queries, inputs.key.shape[1]
