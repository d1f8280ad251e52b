"""Checks of arguments, and life among PyTorch's compiler, autograd and autocast."""

import gc
import weakref

import pytest
import torch
from torch import ones
from torch.utils.checkpoint import checkpoint

from foveal import sparse
from foveal.sparse import Pattern

from .reference import normal, uneven_mask

P = Pattern.band((3, 4), 0, 1)  # 6 entries
Q, K = ones(1, 3, 2, 8), ones(1, 4, 2, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sparse.sddmm(ones(1, 4, 8), ones(1, 4, 8), P), ValueError, r"a must have shape \(batch, 3, K\)"),
        (lambda: sparse.sddmm(ones(1, 3, 8), ones(1, 4, 7), P), ValueError, r"b must have shape \(1, 4, 8\)"),
        (lambda: sparse.sddmm(ones(1, 3, 8), ones(1, 4, 8).half(), P), TypeError, "b must have the dtype of a"),
        (lambda: sparse.sddmm(ones(1, 3, 8), ones(1, 4, 8), P.to_mask()), TypeError, "pattern must be"),
        (lambda: sparse.sddmm(ones(1, 3, 8), ones(1, 4, 8), P, strategy="coo"), ValueError, "strategy must be one of"),
        (lambda: sparse.sddmm(ones(1, 3, 8), ones(1, 4, 8), P, strategy="tiles"), ValueError, "needs a CUDA GPU"),
        (lambda: sparse.softmax(ones(6), P), ValueError, r"values must have shape \(batch, 6\)"),
        (lambda: sparse.softmax(ones(1, 6).long(), P), TypeError, "values must be fp16"),
        (lambda: sparse.softmax(ones(1, 6, device="meta"), P), ValueError, "on meta and the pattern on cpu"),
        (lambda: sparse.softmax(P.to_torch(layout=torch.sparse_coo), P), TypeError, "must be a dense tensor"),
        (lambda: sparse.spmm(ones(1, 6), P, ones(2, 4, 8)), ValueError, r"dense must have shape \(1, 4, K\)"),
        (lambda: sparse.attention(K, K, K, P), ValueError, "q must have shape"),
        (lambda: sparse.attention(Q, Q, K, P), ValueError, "k must have shape"),
        (lambda: sparse.attention(Q, K, Q, P), ValueError, "v must have shape"),
        (lambda: sparse.attention(Q[:, :, :1], K, K, P), ValueError, "multiple of k's 2"),
        (lambda: sparse.attention(Q, K, K, P, scale=torch.nan), ValueError, "scale must be finite"),
        (lambda: sparse.attention(Q, K, K, P, scale=ones(())), TypeError, "scale must be a Python number"),
        (lambda: sparse.attention(Q, K, K, P, strategy="tiles"), ValueError, "needs a CUDA GPU"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def layer(x, pattern):
    a = x[:, :, 0]
    unfused = sparse.spmm(sparse.softmax(sparse.sddmm(a, a, pattern), pattern), pattern, a)
    return sparse.attention(x, x, x, pattern) + unfused[:, :, None]


def with_gradient(function, x, *rest):
    out = function(x, *rest)
    return out, *torch.autograd.grad(out.square().sum(), x)


def problem(side=5, batch=2):
    return torch.randn(batch, side, 2, 4, requires_grad=True), Pattern.from_mask(uneven_mask(side, side, "cpu", 0.3))


@pytest.mark.parametrize("name", ["sddmm", "softmax", "spmm", "attention"])
def test_opcheck(name):
    a, b, values, q, k = (
        t.requires_grad_() for t in normal("cpu", torch.float32, (1, 3, 8), (1, 4, 8), (1, 6), Q.shape, K.shape)
    )
    indices = *P.to_csr(), 4
    arguments = {
        "sddmm": (a, b, *indices, ""),
        "softmax": (values, *indices),
        "spmm": (values, a, *indices, True),
        "attention": (q, k, k, *indices, 0.3, ""),
    }
    torch.library.opcheck(getattr(torch.ops.foveal, f"sparse_{name}"), arguments[name])


def test_one_compiled_graph_serves_other_patterns():
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for side, batch in ((9, 3), (11, 5)):
            arguments = problem(side, batch)
            torch.testing.assert_close(with_gradient(compiled, *arguments), with_gradient(layer, *arguments))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x, pattern = problem()
    checkpoint(layer, x, pattern, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close(x.grad, with_gradient(layer, x, pattern)[1])


def test_autocast():
    x, pattern = problem()
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x, pattern)
    torch.testing.assert_close(out, layer(x.bfloat16(), pattern), rtol=0, atol=0)


def test_a_pattern_first_used_for_inference_can_then_train():
    x, pattern = problem()
    with torch.inference_mode():
        built_there = Pattern.from_mask(pattern.to_mask())
        layer(x, built_there)
    torch.testing.assert_close(with_gradient(layer, x, built_there), with_gradient(layer, x, pattern))


def test_schedules_live_as_long_as_the_pattern_or_a_backward_pass_needs_them():
    x, pattern = problem()
    csr, out = weakref.ref(pattern._csr), layer(x, pattern)
    gc.disable()  # on a GPU, waiting for the collector would hold memory
    try:
        del pattern
        assert csr() is not None
        out.sum().backward()
        del out
        assert csr() is None
    finally:
        gc.enable()


def test_a_repeated_call_skips_nothing_that_matters(kernel_device):
    pattern, a = Pattern.band(4, 1, 0, device=kernel_device), torch.randn(1, 4, 8, device=kernel_device)
    first = sparse.sddmm(a, a, pattern)
    assert torch.equal(sparse.sddmm(2 * a, a, pattern), 2 * first)
    unaligned = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a)
    torch.testing.assert_close(sparse.sddmm(unaligned, a, pattern), first)
    leaf = a.detach().requires_grad_()
    with torch.no_grad():
        sparse.sddmm(leaf, a, pattern)
    assert sparse.sddmm(leaf, a, pattern).requires_grad
    with torch.autocast(kernel_device, torch.float16):
        assert sparse.sddmm(a, a, pattern).dtype == torch.float16
    with pytest.raises(ValueError, match="b is on meta"):
        sparse.sddmm(a, a.to("meta"), pattern)
    with pytest.raises(ValueError, match="b must have shape"):
        sparse.sddmm(a, a[:, 1:], pattern)
