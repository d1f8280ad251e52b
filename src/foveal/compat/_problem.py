"""The steps of an attention call, taken apart for interfaces that split it or reach beyond `foveal.attention`."""

from typing import Any

import torch
from torch import Tensor

from .._attention import checks
from .._attention.api import checked_options, with_scores
from .._attention.op import attend_backward
from .._attention.problem import Gradients, Incoming, Operands, Options
from .._attention.sequences import Packed, Padded, Paged

Problem = tuple[Operands, Options]

# SplitMix64's increment and its two rounds of shift and multiplier, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def autocasting() -> bool:
    """Whether `foveal.attention` might cast its inputs, which the originals never do."""
    return torch._C._is_any_autocast_enabled()


def posed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Packed | Padded | Paged | None = None,
    *,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    descale: Any = None,
    **options: Any,
) -> Problem:
    """Check and normalise as `foveal.attention` does, but leave dtypes alone under autocast, as the originals do."""
    operands = with_scores(checks.laid_out(q, k, v, sequences), None, bias, alibi_slopes, None, descale)
    return operands, checked_options(operands, max_seqlen_q=getattr(sequences, "max_seqlen_q", None), **options)


def new_rng_state(dropout_p: float, device: torch.device) -> Tensor:
    """Two words that fix a dropout mask. They stay on the device, so a CUDA graph draws anew on each replay."""
    if dropout_p == 0:
        return torch.zeros(2, dtype=torch.int64, device=device)
    return torch.randint(-(2**63), 2**63 - 1, (2,), dtype=torch.int64, device=device)


def with_seeded_dropout(operands: Operands, options: Options, rng_state: Tensor | None) -> Operands:
    """Each word of the state seeds one word of every row's and every column's key."""
    if options.dropout_p == 0:
        return operands
    if rng_state is None:
        raise ValueError("with dropout, the backward pass needs the rng_state of the forward pass")
    device = operands.q.device
    checks.check_tensor("rng_state", rng_state, (torch.int64,), device)
    checks.check_shape("rng_state", rng_state, (2,), "(words,)")
    batch, heads, queries = operands.lse_shape
    count = batch * heads * queries + operands.key_positions
    words = rng_state[:, None] + torch.arange(count, device=device) * _INCREMENT
    for shift, multiplier in _ROUNDS:
        words = (words ^ ((words >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    return operands._replace(dropout_keys=(words >> 32).to(torch.int32))


def gradients(
    operands: Operands, options: Options, dout: Tensor, out: Tensor, lse: Tensor, bias_grad: bool = False
) -> Gradients:
    """The backward pass alone. `out` and `lse` may be those of attention over more keys than these."""
    device = operands.q.device
    for name, tensor, shape in (
        ("the output's gradient", dout, operands.out_shape),
        ("the output", out, operands.out_shape),
        ("the LSE", lse, operands.lse_shape),
    ):
        checks.check_tensor(name, tensor, checks.FLOATS, device)
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
    checks.check_differentiable(operands)
    with torch.no_grad():
        dout, out = dout.to(operands.out_dtype), out.to(operands.out_dtype).contiguous()
        incoming = Incoming(dout, None, out, lse.to(operands.lse_dtype).contiguous(), None)
        return attend_backward(operands, options, incoming, bias_grad)
