"""The rules that no option of foveal expresses, as traced mask functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._attention.internal import Traced, both_masks, trace
from ._mask_spec import MaskSpec


def traced_mask(
    function: Callable[..., Any],
    offsets: tuple[int | Tensor, int],
    valid: Tensor | None,
    device: torch.device,
    hints: dict[str, Any],
) -> Traced | None:
    """Return None for a function that cannot be traced. `offsets` are the positions of the first query and key."""
    if torch.jit.is_tracing() or (torch.compiler.is_dynamo_compiling() and not _dynamo_can_follow(hints)):
        return None
    # These are copies, since a static cache moves its offset on before the layers run.
    q_offset, kv_offset = [torch.zeros((), dtype=torch.int32, device=device).add_(offset) for offset in offsets]

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        visible = function(b, h.new_zeros(()), q_idx.add(q_offset), kv_idx.add(kv_offset))  # All heads share a mask.
        return visible if valid is None else visible & valid[b, kv_idx]

    try:
        return trace("mask_mod", mask_mod, device)
    except Exception:  # If the function itself is at fault, it raises again when it is run on tensors.
        return None


def _dynamo_can_follow(hints: dict[str, Any]) -> bool:
    """It can follow the functions of `masking_utils`. `use_vmap` announces others, except in the Gemma models."""
    return not hints.get("use_vmap") or getattr(hints.get("config"), "model_type", "").startswith("gemma")


def within_documents(spec: MaskSpec, of_queries: Tensor, of_keys: Tensor) -> MaskSpec:
    """Also hide the keys of other documents. Both tensors are `(batch, length)`, and number each token's document."""
    if spec.k_start is not None:  # A function counts keys from there.
        places = torch.arange(of_keys.shape[1], device=of_keys.device) + spec.k_start[:, None]
        of_keys = of_keys.gather(1, places.clamp_max(of_keys.shape[1] - 1))
    same = trace("mask_mod", lambda b, h, q_idx, kv_idx: of_queries[b, q_idx] == of_keys[b, kv_idx], of_keys.device)
    earlier = spec.mask_mod()
    return spec.with_mask_mod(same if earlier is None else both_masks(earlier, same))
