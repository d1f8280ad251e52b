"""The function that transformers calls in each attention layer."""

from typing import Any

import torch
from torch import Tensor

from ..._attention import Packed, Padded, attention
from ._documents import with_documents
from ._functions import within_documents
from ._indexers import chosen_keys, with_chosen_blocks
from ._mask_spec import LazyMask, MaskSpec, documents_of, spec_of


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: Any = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Take `(batch, heads, length, dim)`, and return `(batch, length, heads, dim)`.

    As in eager attention, `is_causal` and `sliding_window` apply only when there is no mask.
    """
    if output_attentions:
        raise ValueError(
            'foveal never forms the attention weights: output_attentions needs attn_implementation="eager"'
        )
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] == 1 and k.shape[0] != 1:  # learned queries, shared by the batch
        q = q.expand(k.shape[0], -1, -1, -1)
    if block_indices is not None:
        attention_mask = with_chosen_blocks(module, attention_mask, block_indices, position_ids, q, k)
    if attention_mask is not None:
        spec, bias = _split_mask(attention_mask, q, k)
    else:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        radius = None if sliding_window is None else sliding_window - 1
        spec, bias = MaskSpec(left=radius, right=0 if causal else radius), None
    if indices is not None:  # Only some releases have put these into the mask.
        chosen = chosen_keys(indices, q, k)
        spec = spec._replace(mask=chosen if spec.mask is None else spec.mask & chosen)
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    if cu_seq_lens_q is not None:
        spec = spec._replace(cu_seqlens=cu_seq_lens_q)
    elif position_ids is not None:
        spec = with_documents(spec, attention_mask, position_ids, q, k)
        if spec.cu_seqlens is not None and (filled := q.shape[1]) != k.shape[1]:  # a static cache has unused slots
            k, v, bias = k[:, :filled], v[:, :filled], None if bias is None else bias[..., :filled]
            spec = spec._replace(mask=None if spec.mask is None else spec.mask[..., :filled])
    # This hint picks the decoding kernels. A tensor would need a device sync, and each new number a new trace.
    longest = max_length_q if not torch.compiler.is_compiling() and isinstance(max_length_q, int) else None
    spec, sequences = _sequence_layout(spec, bias, q, k, cu_seq_lens_k, longest)

    shape = (*q.shape[:3], v.shape[3])
    if isinstance(sequences, Packed):
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    out, lse = attention(
        q,
        k,
        v,
        window=(spec.left, spec.right),
        chunk=spec.chunk,
        align="top_left" if spec.top_left else "bottom_right",
        mask=spec.mask,
        mask_mod=spec.mask_mod(),
        scale=scaling,
        softcap=softcap,
        bias=bias,
        sink_logits=s_aux,
        dropout_p=dropout,
        sequences=sequences,
        return_lse=True,
    )
    out = out.view(shape)
    if sinks is not None:  # these sink logits are per query, whereas s_aux is per head
        lse = lse.transpose(-1, -2).reshape(*shape[:3], 1)
        out = (out * (lse - sinks.transpose(1, 2)).sigmoid()).to(out.dtype)
    return out, None


def _split_mask(mask: Tensor, q: Tensor, k: Tensor) -> tuple[MaskSpec, Tensor | None]:
    """Turn a mask into a spec of the visible keys, and an additive bias or None."""
    # Once built, a lazy mask may have been written to.
    if isinstance(mask, LazyMask) and mask.built is None and mask.shape == (q.shape[0], 1, q.shape[1], k.shape[1]):
        return spec_of(mask), None
    mask = mask[..., : k.shape[1]]
    return (MaskSpec(mask=mask), None) if mask.dtype == torch.bool else (MaskSpec(), mask)


def _sequence_layout(
    spec: MaskSpec, bias: Tensor | None, q: Tensor, k: Tensor, cu_seqlens_k: Tensor | None, max_seqlen_q: int | None
) -> tuple[MaskSpec, Packed | Padded | None]:
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    has_padding = spec.k_start is not None or spec.k_lengths is not None
    padded = Padded(k_start=spec.k_start, k_lengths=spec.k_lengths) if has_padding else None
    if spec.cu_seqlens is None:
        return spec, padded
    # Packing flattens the batch, which a mask or a bias with several rows cannot follow. Nor can a function's indices.
    if not has_padding and not spec.graph and (batch == 1 or (spec.mask is None and bias is None)):
        return spec, Packed(spec.cu_seqlens, cu_seqlens_k, max_seqlen_q=max_seqlen_q)
    if queries != keys and (cu_seqlens_k is None or not spec.graph):
        raise ValueError(f"cu_seq_lens_q with a mask needs as many keys as queries, got {keys} and {queries}")
    of_keys = documents_of(spec.cu_seqlens if cu_seqlens_k is None else cu_seqlens_k, batch, keys)
    return within_documents(spec, documents_of(spec.cu_seqlens, batch, queries), of_keys), padded
