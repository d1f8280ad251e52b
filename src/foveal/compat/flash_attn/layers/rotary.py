"""Rotary position embeddings, in PyTorch."""

import torch
from torch import Tensor

from ..._registry import refuse_others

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
    """Rotate the first `2 * cos.shape[1]` channels of `(batch, length, heads, dim)`, or of packed tokens.

    Token `t` of a sequence takes row `seqlen_offsets + t` of the tables. One that only the device knows to lie
    beyond them is left as it is.
    """
    _check(x, cos, sin, seqlen_offsets, cu_seqlens)
    positions = _positions(x, seqlen_offsets, cu_seqlens)[..., None]
    known, rows = (positions >= 0) & (positions < len(cos)), positions.clamp(0, len(cos) - 1)
    wide, width = torch.promote_types(x.dtype, torch.float32), 2 * cos.shape[1]
    cos, sin = cos[rows].to(wide).where(known[..., None], 1), sin[rows].to(wide).where(known[..., None], 0)

    pair_axis = -1 if interleaved else -2
    first, second = x[..., :width].to(wide).unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    rotated = torch.stack([first * cos - second * sin, first * sin + second * cos], pair_axis).flatten(-2).to(x.dtype)
    if not inplace:
        return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], -1)
    x[..., :width] = rotated
    return x


apply_rotary_emb_func = apply_rotary_emb


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return tokens + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    sequences = torch.searchsorted(cu_seqlens[1:-1].long(), tokens, right=True)
    return tokens - cu_seqlens[sequences] + (offsets[sequences] if isinstance(offsets, Tensor) else offsets)


def _check(x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> None:
    if x.ndim != (4 if cu_seqlens is None else 3):
        layout = "(batch, length, heads, dim), or (tokens, heads, dim) with cu_seqlens"
        raise ValueError(f"x must have shape {layout}, got {tuple(x.shape)}")
    if cos.ndim != 2 or cos.shape != sin.shape or not 0 < 2 * cos.shape[1] <= x.shape[-1]:
        raise ValueError(
            f"cos and sin must have shape (positions, at most {x.shape[-1] // 2}), "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if isinstance(offsets, Tensor):
        sequences = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        if offsets.shape != (sequences,):
            raise ValueError(f"seqlen_offsets must have shape ({sequences},), got {tuple(offsets.shape)}")
    elif cu_seqlens is None and offsets + x.shape[1] > len(cos):
        raise ValueError(f"cos and sin must hold {offsets + x.shape[1]} positions, got {len(cos)}")
