"""The public function of merging."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime import fast_path, store_out
from .._runtime.checks import FLOATS
from . import op
from .checks import check_merged_out, checked_arguments


@fast_path
def merge(
    outs: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Given the output and LSE of the same queries over each chunk of keys, return those over all the keys.

    Gradients reach every output and every LSE. An LSE of `-inf`, or FlashAttention-2's `+inf`, marks a row as empty in
    its chunk, and that output is ignored, even if NaN. A row that is empty in every chunk has output 0 and LSE `-inf`.

    | Layout | Each output | Each LSE |
    |---|---|---|
    | dense | `(batch, length, heads, dim)` | `(batch, heads, length)` |
    | packed | `(tokens, heads, dim)` | `(heads, tokens)` |
    | grouped | `(batch, length, groups, heads, dim)` | `(batch, groups, heads, length)` |

    Args:
        outs: A sequence of tensors, or one tensor with the chunks on its first axis. Nothing is copied.
        lses: Likewise, whichever form `outs` has. The merged LSE has their dtype.
        out_dtype: The merged output's dtype; by default, that of `out` or of the chunks. Sums are in fp32 at least.
        out: Receives the output, and is returned. It is refused if a gradient is needed, or if it overlaps an input.
    """
    if out is None:
        return op.forward(*checked_arguments(outs, lses, out_dtype))
    if out_dtype is None and isinstance(out, Tensor) and out.dtype in FLOATS:
        out_dtype = out.dtype
    arguments = checked_arguments(outs, lses, out_dtype)
    check_merged_out(out, *arguments)
    result, lse = op.forward(*arguments)
    return store_out(out, result), lse
