"""Hold an attention function to the accuracy rule, forward and backward."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._accuracy import inaccuracy, rounding_floor
from ._dropout import dropout_mask
from ._layout import grid_shape, spans
from ._reference import reference_attention
from ._scale_error import FP8_SCALE_TOLERANCE, SCALE_TOLERANCE


def assert_attention_accurate(
    attention: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    backward: bool = True,
    through_lse: bool = True,
    **options: Any,
) -> None:
    """Call `attention(q, k, v, return_lse=True, **options)` and check its output, its LSE and its gradients.

    The gradients are those of Q, K, V, the bias and the sink logits, under random incoming gradients of the output
    and, if `through_lse`, of the LSE. Those are NaN on rows outside every sequence.
    The `AssertionError` has a line for each tensor that breaks the rule of `assert_accurate`.
    """
    inputs = {"q": q, "k": k, "v": v}
    inputs |= {name: t for name in ("bias", "sink_logits") if (t := options.pop(name, None)) is not None}
    shared = dict(options)
    if options.get("dropout_p"):
        shared["dropout_mask"] = dropout_mask(q, k, options["dropout_p"], sequences=options.get("sequences"))

    def run(function: Callable[..., Any], widen: bool, **keywords: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
        leaves = {n: (t.double() if widen else t).detach().requires_grad_(backward) for n, t in inputs.items()}
        q, k, v, *_ = every = list(leaves.values())
        with torch.set_grad_enabled(backward):
            out, lse = function(q, k, v, **dict(list(leaves.items())[3:]), return_lse=True, **keywords)
        return out, lse, every

    all_fp8 = q.itemsize == 1
    precision = torch.bfloat16 if all_fp8 else q.dtype
    scale_tolerance = FP8_SCALE_TOLERANCE if all_fp8 else SCALE_TOLERANCE
    actual = run(attention, False, **options)
    exact = run(reference_attention, True, **shared)
    plain = run(
        reference_attention, False, **shared,
        precision=precision, reorder=precision == torch.float64, round_probs=q.dtype if all_fp8 else None,
    )  # fmt: skip

    problems = {
        "out": inaccuracy(actual[0], exact[0], plain[0], scale_tolerance=scale_tolerance),
        # The logarithm turns the sum's relative error into an absolute one, however near zero the LSE is.
        "lse": inaccuracy(actual[1], exact[1], plain[1], cancelled=torch.ones_like(exact[1])),
    }
    if backward:
        dout, dlse = torch.randn_like(plain[0]), torch.randn_like(plain[1]) if through_lse else None
        cancelled = _cancelled_terms(*exact, dout)
        expected = [_gradients(*results, dout, dlse) for results in (exact, plain)]
        found = _gradients(*actual, *_poisoned(dout, dlse, k, options.get("sequences")))
        for name, *gradients, terms in zip(inputs, found, *expected, cancelled, strict=True):
            # The terms were rounded as the output was, even where a bias or a sink has a wider dtype.
            coarseness = rounding_floor(precision) / rounding_floor(gradients[0].dtype)
            problems[f"d{name}"] = inaccuracy(*gradients, cancelled=terms * coarseness)
    if lines := [f"{name}: {problem}" for name, problem in problems.items() if problem]:
        raise AssertionError("\n".join(lines))


def _gradients(out: Tensor, lse: Tensor, leaves: list[Tensor], dout: Tensor, dlse: Tensor | None) -> Any:
    if dlse is None:
        return torch.autograd.grad(out, leaves, dout.to(out.dtype), materialize_grads=True)
    return torch.autograd.grad((out, lse), leaves, (dout.to(out.dtype), dlse.to(lse.dtype)), materialize_grads=True)


def _cancelled_terms(out: Tensor, lse: Tensor, leaves: list[Tensor], dout: Tensor) -> Any:
    """A score's gradient is `p * (dp - dout . out)`, and a kernel has only the rounded output for the second term.

    That term reaches each input as a gradient of the LSE does, with errors of random signs. One draw of the signs may
    happen to cancel in a gradient of few entries, so the larger of two is taken.
    """
    size = (out.detach() * dout).norm(dim=-1).mT
    draws = [
        torch.autograd.grad(
            lse, leaves, size * torch.randn_like(size).sign(), retain_graph=True, materialize_grads=True
        )
        for _ in range(2)
    ]
    return [one.abs().maximum(other.abs()) for one, other in zip(*draws, strict=True)]


def _poisoned(dout: Tensor, dlse: Tensor | None, k: Tensor, sequences: Any) -> tuple[Tensor, Tensor | None]:
    """The incoming gradients, with NaN on the rows outside every sequence."""
    if sequences is None:
        return dout, dlse
    batch, _, queries, keys = grid_shape(dout, k, sequences)
    outside = torch.ones(batch, queries, dtype=torch.bool)
    for span in spans(sequences, batch, queries, keys):
        outside[span.batch, span.queries] = False
    outside = outside.view(dout.shape[:-2]).to(dout.device)
    dout = dout.masked_fill(outside[..., None, None], math.nan)
    return dout, None if dlse is None else dlse.masked_fill(outside[..., None, :], math.nan)
