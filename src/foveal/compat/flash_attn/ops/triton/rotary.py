"""The rotation beneath `flash_attn.layers.rotary`, which programs wrap in autograd functions of their own."""

from torch import Tensor

from ...._registry import refuse_others
from ..._rotation import rotated, stored_in

__getattr__ = refuse_others(__name__)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """As `apply_rotary_emb`. With `conjugate`, it rotates the other way."""
    result = rotated(x, cos, -sin if conjugate else sin, interleaved, seqlen_offsets, cu_seqlens)
    return stored_in(x, result) if inplace else result
