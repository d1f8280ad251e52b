"""Find the documents that are packed into a row, from `position_ids` that restart.

transformers does this for eager attention only when there is no cache and no `attention_mask`. Its FlashAttention
path does it in every layer, so people who train with that rely on it under the default `use_cache` too.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from ._functions import within_documents
from ._mask_spec import LazyMask, MaskSpec, spec_of

_NOT_IN_A_TRACE = (
    "position_ids restart, but foveal cannot look for packed documents in a compiled model that has a cache or an "
    "attention_mask: pass cu_seq_lens_q and cu_seq_lens_k, or use_cache=False and no attention_mask"
)


def with_documents(spec: MaskSpec, mask: Tensor | None, position_ids: Any, q: Tensor, k: Tensor) -> MaskSpec:
    """Add the documents' offsets to `spec`, or return it as it is if every row holds one document."""
    batch, queries = q.shape[:2]
    if not isinstance(position_ids, Tensor) or position_ids.shape not in ((1, queries), (batch, queries)):
        return spec
    if isinstance(mask, LazyMask):
        packable = spec_of(mask).packable
    else:  # a mask of the caller's own says everything
        packable = mask is None and queries == k.shape[1] and (batch == 1 or spec.right == 0)
    if packable is False or queries == 1:
        return spec

    if is_tracing(q):
        return _in_a_trace(spec, _starts(position_ids, batch), packable, k.shape[1])
    if not isinstance(mask, LazyMask):
        cu_seqlens = _cu_seqlens(_starts(position_ids, batch), packable)
    else:  # the layers share their mask, so they can share one device sync
        if mask.documents is None or mask.documents[0] is not position_ids:
            mask.documents = position_ids, _cu_seqlens(_starts(position_ids, batch), packable)
        cu_seqlens = mask.documents[1]
    return spec if cu_seqlens is None else spec._replace(cu_seqlens=cu_seqlens, k_lengths=None)


def _starts(position_ids: Tensor, batch: int) -> Tensor:
    """True at each token, past a row's first, where a document starts. Not all models count positions from 0."""
    return (position_ids[:, 1:] == position_ids.amin(1, keepdim=True)).expand(batch, -1)


def _cu_seqlens(starts: Tensor, packable: bool | Tensor) -> Tensor | None:
    if not (starts.any() & packable):
        return None
    starts = torch.nn.functional.pad(starts, (1, 0), value=True).flatten()
    return torch.nn.functional.pad(starts.nonzero().flatten(), (0, 1), value=starts.numel())


def _in_a_trace(spec: MaskSpec, starts: Tensor, packable: bool | Tensor, keys: int) -> MaskSpec:
    """Offsets would need a device sync, and a mask function would slow down every batch that is not packed."""
    starts = starts & packable
    if not spec.graph and (spec.mask is None or spec.mask.shape[2] == 1):
        torch._assert_async(~starts.any(), _NOT_IN_A_TRACE)
        return spec
    documents = torch.nn.functional.pad(starts, (1, keys - starts.shape[1] - 1)).cumsum(1, dtype=torch.int32)
    return within_documents(spec, documents, documents)
