"""Hold forward mode and second derivatives to the accuracy rule."""

import torch

from foveal.testing import dropout_mask, inaccuracy, reference_attention
from foveal.testing._accuracy import rounding_floor

from .targets import poisoned_allocations

NAMES = ("q", "k", "v", "bias", "sink_logits")


def as_function(attention, q, k, v, **options):
    """`(function, inputs)`: the output and the LSE, from all the differentiable tensors of a call."""
    inputs = {"q": q, "k": k, "v": v} | {name: options.pop(name) for name in NAMES[3:] if name in options}

    def function(q, k, v, *more):
        return attention(q, k, v, **dict(zip(list(inputs)[3:], more, strict=True)), return_lse=True, **options)

    return function, inputs


def _derivatives(function, inputs, tangents, incoming):
    """The results, their tangents, the gradients, and the Hessian times the tangents."""
    leaves = tuple(tensor.detach().requires_grad_() for tensor in inputs)
    tangents = tuple(tangent.to(leaf.dtype) for tangent, leaf in zip(tangents, leaves, strict=True))
    results, moved = torch.func.jvp(function, leaves, tangents)
    incoming = [gradient.to(result.dtype) for gradient, result in zip(incoming, results, strict=True)]
    gradients = torch.autograd.grad(results, leaves, incoming, retain_graph=True, materialize_grads=True)
    return *results, *moved, *gradients, *torch.autograd.grad(moved, leaves, incoming, materialize_grads=True)


def _cancelled_terms(function, inputs, tangents, incoming):
    """Kernels form `dout . out` from the rounded output. Its error acts as a gradient of the LSE would, of any sign.

    `dout . out'` does so in a second derivative. In the output's tangent, `lse' * out` cancels. In dV's, `lse'`
    cancels against the scores' tangents, but in fp32.
    """
    leaves = tuple(tensor.detach().requires_grad_() for tensor in inputs)
    (out, lse), (out_tangent, lse_tangent) = torch.func.jvp(function, leaves, tuple(t.double() for t in tangents))

    def through(result, multiplied):
        size = (multiplied.detach() * incoming[0]).norm(dim=-1).mT
        signs = (torch.randn_like(size).sign() for _ in range(2))
        draws = [
            torch.autograd.grad(result, leaves, size * s, retain_graph=True, materialize_grads=True) for s in signs
        ]
        return [one.abs().maximum(other.abs()) for one, other in zip(*draws, strict=True)]

    second = [a + b for a, b in zip(through(lse_tangent, out), through(lse, out_tangent), strict=True)]
    weighted = (lse_tangent.detach().nan_to_num().mT[..., None] * incoming[0]).abs()
    fineness = rounding_floor(torch.float32) / rounding_floor(incoming[0].dtype)
    second[2] += fineness * torch.autograd.grad(out, leaves[2], weighted, retain_graph=True, materialize_grads=True)[0]
    return None, torch.ones_like(lse), lse_tangent.mT[..., None] * out, None, *through(lse, out), *second


def assert_derivatives_accurate(attention, q, k, v, **options):
    """The tangents have a mean, and hold NaN wherever their tensors do."""
    function, named = as_function(attention, q, k, v, **options)
    inputs = list(named.values())
    tangents = [(torch.randn_like(tensor) + 0.5).where(~tensor.isnan(), tensor) for tensor in inputs]
    dout = torch.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype, device=q.device)
    incoming = dout, torch.randn(dout.shape[:-1], device=q.device).mT
    if options.get("dropout_p"):
        options["dropout_mask"] = dropout_mask(q, k, options["dropout_p"], sequences=options.get("sequences"))
    with poisoned_allocations():
        actual = _derivatives(function, inputs, tangents, incoming)

    exact = as_function(reference_attention, q, k, v, **options)[0], [t.double() for t in inputs], tangents, incoming
    plain = as_function(reference_attention, q, k, v, precision=q.dtype, **options)[0], inputs, tangents, incoming
    names = "out", "lse", "out'", "lse'", *[f"d{name}{prime}" for prime in ("", "'") for name in named]
    lines = []
    for name, *results, terms in zip(
        names, actual, _derivatives(*exact), _derivatives(*plain), _cancelled_terms(*exact), strict=True
    ):
        coarseness = 1 if name == "lse" else rounding_floor(q.dtype) / rounding_floor(results[0].dtype)
        if problem := inaccuracy(*results, cancelled=None if terms is None else terms * coarseness):
            lines.append(f"{name}: {problem}")
    assert not lines, "\n".join(lines)
