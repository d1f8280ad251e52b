"""Between a padded batch and packed tokens, as in FlashAttention 3's source tree. Both ways are differentiable."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import scalar
from ._registry import refuse_others

__all__ = ["pad_input", "unpad_input"]
__getattr__ = refuse_others(__name__)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens that either mask marks, their indices, `cu_seqlens`, the longest length, and `seqused`."""
    used = attention_mask.bool()
    if used.ndim != 2 or hidden_states.shape[:2] != used.shape:
        raise ValueError(f"attention_mask must have shape {tuple(hidden_states.shape[:2])}, got {tuple(used.shape)}")
    kept = used if unused_mask is None else used | unused_mask.bool()
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`, with zeros for padding."""
    batch, seqlen = scalar("batch", batch), scalar("seqlen", seqlen)
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_put_((indices,), hidden_states).unflatten(0, (batch, seqlen))


def _packed(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, Any]:
    indices = kept.flatten().nonzero().flatten()
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = torch.nn.functional.pad(lengths, (1, 0)).max().item()
    return hidden_states.flatten(0, 1).index_select(0, indices), indices, cu_seqlens, longest
