import math
import random

import pytest
import torch

import foveal
from foveal._merge import op
from foveal.testing import assert_accurate, random_qkv, reference_attention
from tests.support.backends import use_backend

DENSE, PACKED, GROUPED = (2, 5, 3, 32), (7, 3, 16), (2, 3, 2, 2, 64)


@pytest.fixture(params=["triton", "torch"])
def device(request, monkeypatch):
    return use_backend(monkeypatch, op, request.param)


def chunks(count, shape, device="cpu", dtype=torch.float32):
    lse_shape = torch.empty(shape[:-1], device="meta").movedim(0 if len(shape) == 3 else 1, -1).shape
    outs = [torch.randn(shape, device=device).to(dtype) for _ in range(count)]
    return outs, [3 * torch.randn(lse_shape, device=device) for _ in range(count)]


def by_definition(outs, lses, dtype):
    outs, lses = torch.stack(list(outs)).to(dtype), torch.stack(list(lses)).to(dtype)
    weights = lses.softmax(0).movedim(-1, 1 if outs.ndim == 4 else 2)
    top = lses.detach().amax(0)  # beside a huge LSE, the gradient of a bare logsumexp is wrong
    return (outs * weights[..., None]).sum(0), top + (lses - top).logsumexp(0)


def differentiated(function, outs, lses, dout, dlse):
    """The output, the LSE, and the stacked gradients of the outputs and of the LSEs."""
    given = [
        t.detach().requires_grad_() if torch.is_tensor(t) else [c.detach().requires_grad_() for c in t]
        for t in (outs, lses)
    ]
    out, lse = function(*given)
    used = [(result, grad.to(result.dtype)) for result, grad in ((out, dout), (lse, dlse)) if grad is not None]
    leaves = [leaf for t in given for leaf in ([t] if torch.is_tensor(t) else t)]
    grads = torch.autograd.grad([r for r, _ in used], leaves, [g for _, g in used], materialize_grads=True)
    split = 1 if torch.is_tensor(outs) else len(outs)
    douts, dlses = grads[:split], grads[split:]
    return out, lse, *(g[0] if torch.is_tensor(t) else torch.stack(g) for g, t in ((douts, outs), (dlses, lses)))


def check(outs, lses, through=("out", "lse"), out_dtype=None, merge=foveal.merge):
    dtype = out_dtype or outs[0].dtype
    dout = torch.randn(outs[0].shape, device=outs[0].device).to(dtype) if "out" in through else None
    dlse = torch.randn_like(lses[0]) if "lse" in through else None
    wide = [torch.stack(list(given)).double() for given in (outs, lses)]
    actual = differentiated(lambda *c: merge(*c, out_dtype=out_dtype), outs, lses, dout, dlse)
    exact = differentiated(lambda *c: by_definition(*c, torch.float64), *wide, dout, dlse)
    plain = differentiated(lambda *c: by_definition(*c, torch.float32), *wide, dout, dlse)
    assert [t.dtype for t in actual] == [dtype, lses[0].dtype, outs[0].dtype, lses[0].dtype]
    for name, *results in zip(("out", "lse", "douts", "dlses"), actual, exact, plain, strict=True):
        assert_accurate(*results, name=name, cancelled=torch.ones_like(results[1]) if "lse" in name else None)


@pytest.mark.parametrize("shape", [DENSE, PACKED, GROUPED])
@pytest.mark.parametrize("stacked", [(False, False), (True, True), (True, False), (False, True)])
def test_layouts(device, shape, stacked):
    check(
        *(
            torch.stack(given) if stack else given
            for given, stack in zip(chunks(3, shape, device), stacked, strict=True)
        )
    )


@pytest.mark.parametrize("count", [1, 2, 16, 17, 35])
def test_any_number_of_chunks(device, count):
    check(*chunks(count, (2, 2, 32), device))


@pytest.mark.parametrize("dim", [1, 77, 512, 600])
def test_any_head_dim(device, dim):
    check(*chunks(2, (3, 1, dim), device))


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [(torch.float16, None), (torch.bfloat16, torch.float32), (torch.float32, torch.float16), (torch.bfloat16, None)],
)
def test_dtypes(device, dtype, out_dtype):
    check(*chunks(3, DENSE, device, dtype), out_dtype=out_dtype)


def test_lse_keeps_its_dtype(device):
    outs, lses = chunks(3, DENSE, device, torch.float16)
    check(outs, [lse.half() for lse in lses])


def test_fp64_gradients():
    outs, lses = (torch.stack(given).double().requires_grad_() for given in chunks(3, (2, 2, 3)))
    assert torch.autograd.gradcheck(foveal.merge, (outs, lses))


@pytest.mark.parametrize("through", [("out",), ("lse",)])
def test_one_result_unused(device, through):
    check(*chunks(3, DENSE, device), through=through)


def scrambled(tensor, rng):
    """The same values with the axes in another order in memory, gaps between them, and perhaps misaligned."""
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    gap = rng.choice([0, 1, 4])
    room = tensor.new_full([tensor.shape[axis] + gap for axis in order], math.nan)
    view = room[(slice(gap, None),) * tensor.ndim].permute([order.index(axis) for axis in range(tensor.ndim)])
    return view.copy_(tensor)


@pytest.mark.parametrize("seed", range(4))
def test_every_chunk_with_strides_of_its_own(device, seed):
    rng = random.Random(seed)
    given = chunks(rng.randint(2, 4), rng.choice([DENSE, PACKED, GROUPED]), device)
    check(*([scrambled(chunk, rng) for chunk in listed] for listed in given))


def test_broadcast_incoming_gradients(device):
    outs, lses = chunks(3, DENSE, device)
    one = torch.ones((), device=device)
    broadcast = one.expand(DENSE), one.expand(lses[0].shape)
    expected = differentiated(foveal.merge, outs, lses, *(t.contiguous() for t in broadcast))
    torch.testing.assert_close(differentiated(foveal.merge, outs, lses, *broadcast), expected)


@pytest.mark.parametrize("shape", [(0, 2, 16), (2, 0, 2, 16), (2, 3, 0, 16), (2, 3, 2, 0)])
def test_empty_tensors(device, shape):
    check(*chunks(2, shape, device))


@pytest.mark.parametrize("count", [2, 18])
def test_rows_that_are_empty_in_every_chunk(device, count):
    outs, lses = chunks(count, (2, 1, 16), device)
    outs[1].fill_(math.nan)
    lses = [lse.fill_(-math.inf) for lse in lses]
    out, lse, douts, dlses = differentiated(foveal.merge, outs, lses, outs[1], torch.full_like(lses[0], math.nan))
    assert (lse == -math.inf).all()
    assert all((result == 0).all() for result in (out, douts, dlses))


@pytest.mark.parametrize("marker", [-math.inf, math.inf])
def test_an_empty_chunk_has_no_effect(device, marker):
    outs, lses = chunks(3, DENSE, device)
    outs[0].fill_(math.nan), lses[0].fill_(marker)
    incoming = torch.randn_like(outs[0]), torch.randn_like(lses[0])
    out, lse, douts, dlses = differentiated(foveal.merge, outs, lses, *incoming)
    expected = differentiated(foveal.merge, outs[1:], lses[1:], *incoming)
    torch.testing.assert_close((out, lse, douts[1:], dlses[1:]), expected)
    assert (douts[0] == 0).all() and (dlses[0] == 0).all()


def test_nan_in_a_real_chunk_shows(device):
    outs, lses = chunks(2, PACKED, device)
    outs[0][0, 0, 0] = lses[1][1, 1] = math.nan
    out, lse = foveal.merge(outs, lses)
    assert out[0, 0, 0].isnan() and out[1, 1].isnan().all() and lse[1, 1].isnan()
    assert out.isnan().sum() == 1 + PACKED[2] and lse.isnan().sum() == 1


@pytest.mark.parametrize("size", [torch.finfo(torch.float32).min, torch.finfo(torch.float32).max])
def test_any_finite_lse_is_real(device, size):
    outs, lses = chunks(2, DENSE, device)
    check(outs, [lse.fill_(size) for lse in lses])


def test_training_through_chunks_is_exact(device):
    q, k, v = (t.requires_grad_() for t in random_qkv(2, 9, 30, 2, 16, device=device))
    mask = torch.rand(9, 30, device=device) < 0.3
    mask[0] = False
    cuts = slice(7), slice(7, 8), slice(8, 30)
    parts = [foveal.attention(q, k[:, c], v[:, c], mask=mask[:, c], return_lse=True, backend="torch") for c in cuts]
    merged = foveal.merge(*zip(*parts, strict=True))
    whole = reference_attention(q, k, v, mask=mask, return_lse=True)
    incoming = [torch.randn_like(result) for result in merged]
    torch.testing.assert_close(merged, whole, check_dtype=False, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(results, (q, k, v), incoming) for results in (merged, whole)))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda o, s: ([*o[:2], o[2][:1]], s), ValueError, r"outs\[2\] must have the shape"),
        (lambda o, s: ([o[0], o[1].half(), o[2]], s), TypeError, r"outs\[1\] must have the dtype"),
        (lambda o, s: (o, [s[0], s[1].to("meta"), s[2]]), ValueError, r"lses\[1\] must be on the device"),
        (lambda o, s: (o, [s[0], None, s[2]]), TypeError, r"lses\[1\] must be a tensor"),
        (lambda o, s: (o, [lse.mT for lse in s]), ValueError, r"lses\[0\] must have shape \(2, 3, 5\)"),
        (lambda o, s: ([out.int() for out in o], s), TypeError, r"outs\[0\] must be fp16"),
        (lambda o, s: ([out[0, 0] for out in o], s), ValueError, r"outs\[0\] must have shape"),
        (lambda o, s: (o, s[:2]), ValueError, "as many chunks, got 3 and 2"),
        (lambda o, s: ([], []), ValueError, "at least one chunk"),
        (lambda o, s: (iter(o), s), TypeError, "a tensor or a sequence"),
    ],
)
def test_errors_name_the_chunk(spoil, error, message):
    with pytest.raises(error, match=message):
        foveal.merge(*spoil(*chunks(3, DENSE)))


@pytest.mark.parametrize("stacked", [False, True])
def test_opcheck(stacked):
    given = [[torch.stack(listed)] if stacked else listed for listed in chunks(2, DENSE)]
    outs, lses = ([tensor.requires_grad_() for tensor in listed] for listed in given)
    torch.library.opcheck(torch.ops.foveal.merge.default, (outs, lses, stacked, stacked, torch.float32))


def test_compiles_whole_with_dynamic_shapes():
    compiled = torch.compile(foveal.merge, fullgraph=True, dynamic=True, backend="aot_eager")
    check(*chunks(2, DENSE), merge=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(*chunks(2, (4, 9, 6, 16)), merge=compiled)


@pytest.mark.gpu
def test_graph_follows_new_values_in_a_long_list():
    outs, lses = chunks(20, DENSE, "cuda")
    foveal.merge(outs, lses)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = foveal.merge(outs, lses)
    for chunk in outs + lses:
        chunk.normal_()
    graph.replay()
    torch.testing.assert_close(captured, by_definition(outs, lses, torch.float32))


@pytest.mark.gpu
def test_lists_are_not_copied():
    outs, lses = chunks(8, (4, 512, 8, 128), "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    foveal.merge(outs, lses)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * outs[0].nbytes


@pytest.mark.gpu
@pytest.mark.xdist_group("gigabytes")
def test_over_two_billion_elements():
    outs = torch.randn(2, 8200, 1024, 128, dtype=torch.bfloat16, device="cuda")
    lses = torch.randn(2, 1024, 8200, device="cuda")
    whole = differentiated(foveal.merge, outs, lses, outs[0], None)
    tail = differentiated(foveal.merge, outs[:, -4:].clone(), lses[..., -4:].clone(), outs[0, -4:], None)
    torch.testing.assert_close((whole[0][-4:], whole[1][:, -4:], whole[2][:, -4:], whole[3][..., -4:]), tail)
