"""The attention functions as modules, which hold their options and have no weights."""

from typing import Any

from torch import Tensor, nn

from ..._registry import refuse_others
from ..flash_attn_interface import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__getattr__ = refuse_others(__name__)


def get_alibi_slopes(nheads: int) -> list[float]:
    """The slopes of the ALiBi paper. Heads beyond a power of two take those that lie between the others'."""
    regular = 1 << (nheads.bit_length() - 1)
    steps = [*range(2, 2 * regular + 1, 2), *range(1, 2 * (nheads - regular), 2)]
    return [2 ** (-4 * step / regular) for step in steps]


class _Attention(nn.Module):
    alibi_slopes: Tensor | None

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        alibi_slopes: Tensor | None = None,
        window_size: tuple[int, int] = (-1, -1),
        deterministic: bool = False,
    ) -> None:
        super().__init__()
        self.causal, self.softmax_scale = causal, softmax_scale
        self.window_size, self.deterministic = window_size, deterministic
        self.drop = nn.Dropout(attention_dropout)
        self.register_buffer("alibi_slopes", alibi_slopes, persistent=False)

    def _options(self, causal: bool | None) -> dict[str, Any]:
        return {
            "dropout_p": self.drop.p if self.training else 0.0,
            "softmax_scale": self.softmax_scale,
            "causal": self.causal if causal is None else causal,
            "window_size": self.window_size,
            "alibi_slopes": None if self.alibi_slopes is None else self.alibi_slopes.float(),
            "deterministic": self.deterministic,
        }


class FlashSelfAttention(_Attention):
    """Takes `qkv` of `(batch, length, 3, heads, dim)` or, with `cu_seqlens`, `(tokens, 3, heads, dim)`."""

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        window_size: tuple[int, int] = (-1, -1),  # the original's two modules order these differently
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout, alibi_slopes, window_size, deterministic)

    def forward(
        self, qkv: Tensor, causal: bool | None = None, cu_seqlens: Tensor | None = None, max_seqlen: Any = None
    ) -> Tensor:
        if cu_seqlens is None:
            return flash_attn_qkvpacked_func(qkv, **self._options(causal))
        return flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, **self._options(causal))


class FlashCrossAttention(_Attention):
    """Takes `q`, and `kv` of `(batch, length, 2, heads, dim)` or, with both offsets, `(tokens, 2, heads, dim)`."""

    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Any = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_k: Any = None,
    ) -> Tensor:
        if cu_seqlens is None and cu_seqlens_k is None:
            return flash_attn_kvpacked_func(q, kv, **self._options(causal))
        if cu_seqlens is None or cu_seqlens_k is None:
            raise ValueError("cu_seqlens and cu_seqlens_k must be given together")
        lengths = cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k
        return flash_attn_varlen_kvpacked_func(q, kv, *lengths, **self._options(causal))
