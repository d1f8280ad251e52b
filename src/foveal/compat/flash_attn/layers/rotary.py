"""Rotary position embeddings, in PyTorch."""

from typing import Any

import torch
from torch import Tensor

from ..._registry import refuse_others
from .._rotation import rotated, stored_in
from ..ops.triton.rotary import apply_rotary

__getattr__ = refuse_others(__name__)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate the first `2 * cos.shape[1]` channels of `(batch, length, heads, dim)`, or of packed tokens."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


class ApplyRotaryEmb:
    """`apply` is `apply_rotary_emb`."""

    apply = staticmethod(apply_rotary_emb)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate Q and K in `(batch, length, 3, heads, dim)` or `(batch, length, num_heads_q + 2 * kv heads, dim)`."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and num_heads_q and qkv.shape[2] > num_heads_q and (qkv.shape[2] - num_heads_q) % 2 == 0:
        q, k, v = qkv.split([num_heads_q] + [(qkv.shape[2] - num_heads_q) // 2] * 2, dim=2)
    else:
        raise ValueError(
            "qkv must have shape (batch, length, 3, heads, dim) or (batch, length, num_heads_q + 2 * kv heads, dim), "
            f"got {tuple(qkv.shape)} with num_heads_q={num_heads_q}"
        )
    q = rotated(q, cos, sin, interleaved, seqlen_offsets)
    k = rotated(k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, interleaved, seqlen_offsets)
    return stored_in(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotate K in `(batch, length, 2, heads, dim)`."""
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv must have shape (batch, length, 2, heads, dim), got {tuple(kv.shape)}")
    k, v = kv.unbind(2)
    return stored_in(kv, torch.stack([rotated(k, cos, sin, interleaved, seqlen_offsets), v], 2))


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair of channels `(a, b)` becomes `(-b, a)`."""
    pair_axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    return torch.stack([-second, first], pair_axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The rotation in the inputs' own precision. The tables have one row for each token, and may have a batch axis."""
    width = 2 * cos.shape[-1]
    cos, sin = ((t.repeat_interleave(2, -1) if interleaved else t.tile(2)).unsqueeze(-2) for t in (cos, sin))
    pairs, rest = x.split([width, x.shape[-1] - width], -1)
    return torch.cat([pairs * cos + rotate_half(pairs, interleaved) * sin, rest], -1)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables, and rotates in place. With `scale_base`, queries and keys are also scaled as in XPos.

    Subclasses in other libraries use the original's private members, so those have the same names here.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        if not pos_idx_in_fp32:
            raise NotImplementedError("pos_idx_in_fp32 must be True: positions are always counted in fp32")
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.pos_idx_in_fp32 = True
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._channels(device) + 0.4 * dim) / (1.4 * dim)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """The rotated `qkv` or, with `kv`, the rotated pair `(q, kv)`. Offsets in a tensor need `max_seqlen`."""
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif not isinstance(seqlen_offset, Tensor):
            self._update_cos_sin_cache(qkv.shape[1] + seqlen_offset, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("max_seqlen is needed to size the tables, since seqlen_offset is a tensor")
        q_tables = self._cos_cached, self._sin_cached
        k_tables = q_tables if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *q_tables, *k_tables, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *q_tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *k_tables, self.interleaved, seqlen_offset)

    def _channels(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** (self._channels(device) / self.dim)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        kept = self._cos_cached
        if kept is not None and seqlen <= self._seq_len_cached and (kept.device, kept.dtype) == (device, dtype):
            return
        # `to(dtype)` rounds a module's buffers, and 16 bits are too few for the frequencies.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        with torch.inference_mode(False):  # a later call may save the tables for a backward pass
            positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
            angles = positions * frequencies.to(positions.device)
            tables = torch.stack([angles.cos(), angles.sin()])
            if self.scale is not None and self.scale_base is not None:
                factors = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (tables / factors).to(dtype)
                tables = tables * factors
            self._cos_cached, self._sin_cached = tables.to(dtype)
        self._seq_len_cached = seqlen
