import inspect

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from foveal import Packed, Padded
from foveal.compat import flash_attn as fa2
from foveal.compat import flash_attn_interface as fa3
from foveal.compat.flash_attn import flash_attn_interface as low
from foveal.testing import offsets_of, paged_cache, reference_attention

from .helpers import assert_same_function, leaves

CU_Q, CU_K = offsets_of([3, 0, 6]), offsets_of([5, 2, 4])
LENGTHS = (CU_Q, CU_K, 6, 5)
SLOPES = torch.tensor([[0.5, 0.25, 0.1, 1.0], [0.3, 0.2, 0.7, 0.0], [0.9, 0.4, 0.6, 0.8]])
FP8 = torch.float8_e4m3fn

SHARED = [  # the original's options, and what they mean
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.9}, {"causal": True, "scale": 0.9}),
    ({"window_size": (2, 1), "softcap": 1.5}, {"window": (2, 1), "softcap": 1.5}),
    ({"window_size": (1, -1), "deterministic": True}, {"window": (1, None)}),
    ({"window_size": (1, 3), "causal": True}, {"window": (1, 0)}),
]
OPTIONS = [
    *((shim, *pair) for shim in (fa2, fa3) for pair in SHARED),
    (fa2, {"alibi_slopes": SLOPES, "causal": True}, {"alibi_slopes": SLOPES, "causal": True}),
    (fa2, {"alibi_slopes": SLOPES[0]}, {"alibi_slopes": SLOPES[0]}),
    (fa3, {"attention_chunk": 2, "num_splits": 3, "pack_gqa": True, "sm_margin": 4}, {"chunk": 2}),
]


def dense():
    return leaves((3, 6, 4, 8), (3, 5, 2, 8), (3, 5, 2, 8))


def packed():
    return leaves((9, 4, 8), (11, 2, 8), (11, 2, 8))


@pytest.mark.parametrize(("shim", "given", "meant"), OPTIONS)
def test_options(shim, given, meant):
    qkv = dense()
    found = shim.flash_attn_func(*qkv, **given, return_attn_probs=True)
    assert torch.equal(shim.flash_attn_func(*qkv, **given), found[0])
    assert [t.numel() for t in found[2:]] == ([0] if shim is fa2 else [])
    assert_same_function(found[:2], reference_attention(*qkv, **meant, return_lse=True), qkv)

    qkv = packed()
    found = shim.flash_attn_varlen_func(
        *qkv, CU_Q, CU_K, torch.tensor(6), torch.tensor(5), **given, return_attn_probs=True
    )
    expected = reference_attention(*qkv, **meant, sequences=Packed(CU_Q, CU_K), return_lse=True)
    assert_same_function(found[:2], expected, qkv)


def test_stacked_inputs():
    (qkv,) = inputs = leaves((2, 5, 3, 2, 8))
    q, kv, tokens, lengths = qkv[:, :, 0], qkv[:, :, 1:], qkv.flatten(0, 1), offsets_of([5, 5])
    for found in (
        fa2.flash_attn_qkvpacked_func(qkv, causal=True),
        fa2.flash_attn_kvpacked_func(q, kv, causal=True),
        fa2.flash_attn_varlen_qkvpacked_func(tokens, lengths, 5, causal=True),
        fa2.flash_attn_varlen_kvpacked_func(tokens[:, 0], tokens[:, 1:], lengths, lengths, 5, 5, causal=True),
        fa3.flash_attn_qkvpacked_func(qkv, causal=True),
        fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), causal=True, num_heads_q=2),
    ):
        assert_same_function(found.view(q.shape), reference_attention(*qkv.unbind(2), causal=True), inputs)


def test_the_signs_of_s_dmask_give_the_dropout_mask():
    qkv, options = dense(), {"causal": True, "alibi_slopes": SLOPES, "softcap": 2.0}
    torch.manual_seed(1)
    out, _, signed = fa2.flash_attn_func(*qkv, 0.4, **options, return_attn_probs=True)
    torch.manual_seed(1)
    assert torch.equal(fa2.flash_attn_func(*qkv, 0.4, **options), out)
    assert signed.shape == (3, 4, 128, 128) and signed.dtype == out.dtype
    signed = signed[..., :6, :5]
    expected, probs = reference_attention(*qkv, **options, dropout_p=0.4, dropout_mask=signed >= 0, return_probs=True)
    assert 0.3 < (signed < 0).double().mean() < 0.5
    torch.testing.assert_close(signed.abs(), probs)
    assert_same_function(out, expected, qkv)


def test_s_dmask_of_packed_sequences():
    qkv = packed()
    out, _, signed = fa2.flash_attn_varlen_func(*qkv, *LENGTHS, 0.4, return_attn_probs=True)
    assert signed.shape == (3, 4, 128, 128)
    kept = torch.zeros(1, 4, 9, 11, dtype=torch.bool)
    kept[0, :, :3, :5], kept[0, :, 3:, 7:] = signed[0, :, :3, :5] >= 0, signed[2, :, :6, :4] >= 0
    assert_same_function(
        out, reference_attention(*qkv, sequences=Packed(CU_Q, CU_K), dropout_p=0.4, dropout_mask=kept), qkv
    )


@pytest.mark.parametrize("home", [low, torch.ops.flash_attn], ids=["functions", "operators"])
@pytest.mark.parametrize(("infix", "inputs", "lengths"), [("", dense, ()), ("_varlen", packed, LENGTHS)])
def test_the_passes_as_separate_calls(home, infix, inputs, lengths):
    qkv, settings = inputs(), (0.3, 0.5, True, 3, -1, 0.0, SLOPES)
    out, lse, signed, rng_state = getattr(home, f"_flash_attn{infix}_forward")(*qkv, *lengths, *settings, True)
    assert (rng_state.shape, rng_state.dtype) == ((2,), torch.int64) and (signed < 0).any()
    dout, found = torch.randn_like(out), [torch.empty_like(t) for t in qkv]
    backward = getattr(home, f"_flash_attn{infix}_backward")
    sums = backward(dout, *qkv, out, lse, *found, *lengths, *settings, False, rng_state)
    torch.testing.assert_close(tuple(found), torch.autograd.grad(out, qkv, dout))
    torch.testing.assert_close(sums, (dout * out).sum(-1).mT)
    if not lengths:
        options = {"scale": 0.5, "window": (3, 0), "alibi_slopes": SLOPES, "dropout_mask": signed[..., :6, :5] >= 0}
        torch.testing.assert_close(out, reference_attention(*qkv, dropout_p=0.3, **options))


def test_ring_attention_by_hand():
    q, k, v = qkv = dense()
    settings, chunks = (0.0, 0.5, False, -1, -1, 0.0, None, False), (slice(0, 2), slice(2, 5))
    outs, lses = zip(
        *(low._wrapped_flash_attn_forward(q, k[:, c], v[:, c], *settings)[:2] for c in chunks), strict=True
    )
    out, lse = fa3.flash_attn_combine(torch.stack(outs), torch.stack(lses).mT)
    dout, dqs, dk, dv = torch.randn_like(out), q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for c, dq in zip(chunks, dqs, strict=True):
        low._wrapped_flash_attn_backward(dout, q, k[:, c], v[:, c], out, lse.mT, dq, dk[:, c], dv[:, c], *settings)
    expected = torch.autograd.grad(reference_attention(*qkv, scale=0.5), qkv, dout)
    torch.testing.assert_close((dqs.sum(0), dk, dv), expected)


def test_combine_fills_a_given_tensor():
    outs, lses, out = torch.randn(2, 1, 3, 2, 4), torch.randn(2, 1, 3, 2), torch.empty(1, 3, 2, 4).half()
    assert fa3.flash_attn_combine(outs, lses, out)[0] is out
    torch.testing.assert_close(out, (outs * lses.softmax(0)[..., None]).sum(0).half())


def test_used_lengths_and_left_padding():
    q, k, v = qkv = packed()
    used_q, used_k = torch.tensor([2, 0, 6]).int(), torch.tensor([4, 2, 3]).int()
    expected = reference_attention(*qkv, causal=True, sequences=Packed(CU_Q, CU_K, used_q=used_q, used_k=used_k))
    assert_same_function(fa3.flash_attn_varlen_func(*qkv, *LENGTHS, used_q, used_k, causal=True), expected, qkv)

    found = low._flash_attn_varlen_forward(*qkv, *LENGTHS, 0.0, 0.5, False, leftpad_k=used_k - 2, seqused_k=used_k)[0]
    rows = [2, 3, 5, 6, 8, 9]
    torch.testing.assert_close(
        found, reference_attention(q, k[rows], v[rows], scale=0.5, sequences=Packed(CU_Q, offsets_of([2] * 3)))
    )

    qkv = dense()
    expected = reference_attention(*qkv, causal=True, sequences=Padded(q_lengths=used_q, k_lengths=used_k))
    torch.testing.assert_close(
        fa3.flash_attn_varlen_func(*qkv, None, None, 6, 5, used_q, used_k, causal=True), expected
    )


def test_pages_and_fp8_refuse_only_the_backward_pass():
    q, (_, k, v) = packed()[0], dense()
    k_pages, v_pages, table = paged_cache(k.detach(), v.detach(), 2)
    paged = fa2.flash_attn_varlen_func(q, k_pages, v_pages, *LENGTHS, causal=True, block_table=table)
    real = torch.arange(5) < CU_K.diff()[:, None]
    torch.testing.assert_close(
        paged, reference_attention(q, k[real], v[real], causal=True, sequences=Packed(CU_Q, CU_K))
    )

    qkv, descale = [t.detach().to(FP8).requires_grad_() for t in dense()], torch.rand(3, 3, 2).unbind()
    narrow = fa3.flash_attn_func(*qkv, None, False, None, *descale)
    torch.testing.assert_close(narrow, reference_attention(*qkv, descale=descale).bfloat16())
    for out in paged, narrow:
        with pytest.raises(NotImplementedError, match="no backward pass"):
            out.sum().backward()


def test_descales_apply_only_to_fp8():
    qkv = dense()
    assert torch.equal(fa3.flash_attn_func(*qkv, k_descale=torch.rand(3, 2)), fa3.flash_attn_func(*qkv))


def test_qv():
    q, k, v, qv = inputs = leaves((2, 3, 4, 8), (2, 5, 1, 8), (2, 5, 1, 24), (2, 3, 4, 24))
    bias = torch.einsum("bqhd,bkd->bhqk", qv, v[:, :, 0]) * 32**-0.5
    expected = reference_attention(q, k, v, causal=True, bias=bias, scale=32**-0.5)
    with torch.no_grad():
        for views in torch.cat([k, v], -1).split([8, 24], -1), torch.cat([v, k], -1).split([24, 8], -1)[::-1]:
            torch.testing.assert_close(fa3.flash_attn_func(q, *views, qv=qv, causal=True), expected)
    assert_same_function(fa3.flash_attn_func(q, k, v, qv=qv, causal=True), expected, inputs)


def ring_step(q, k, v):
    settings = (0.0, 0.5, True, -1, -1, 0.0, None, False)
    out, lse, _, _ = torch.ops.flash_attn._flash_attn_forward(q, k, v, *settings)
    dq = torch.empty_like(q)
    torch.ops.flash_attn._flash_attn_backward(out, q, k, v, out, lse, dq, None, None, *settings)
    return dq


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda q, k, v: fa2.flash_attn_func(q, k, v, causal=True, window_size=(2, 0)), dense),
        (lambda q, k, v: fa2.flash_attn_varlen_func(q, k, v, *LENGTHS), packed),
        (lambda q, k, v: fa3.flash_attn_func(q, k, v, qv=q), dense),
        (lambda q, k, v: fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=4), dense),
        (ring_step, dense),
    ],
)
def test_compiles_as_one_graph(function, inputs):
    qkv = inputs()
    found = torch.compile(function, fullgraph=True, backend="aot_eager")(*qkv)
    torch.testing.assert_close(found, function(*qkv))


def test_options_are_named_in_the_signatures():
    """transformers sends only the options that it finds there."""
    shared = {"window_size", "deterministic", "softcap", "max_seqlen_q", "max_seqlen_k"}
    assert shared | {"dropout_p"} < set(inspect.signature(fa2.flash_attn_varlen_func).parameters)
    assert shared < set(inspect.signature(fa3.flash_attn_varlen_func).parameters)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("dtype", lambda q, k, v: fa2.flash_attn_func(q, k.half(), v)),
        ("multiple", lambda q, k, v: fa3.flash_attn_func(q[:, :, :3], k, v)),
        ("must be tensors", lambda q, k, v: fa2.flash_attn_func(q, None, v)),
        ("pair", lambda q, k, v: fa2.flash_attn_func(q, k, v, window_size=(1,))),
        ("qkv must have shape", lambda q, k, v: fa2.flash_attn_qkvpacked_func(q)),
        ("num_heads_q", lambda q, k, v: fa3.flash_attn_qkvpacked_func(q)),
        ("qv must have shape", lambda q, k, v: fa3.flash_attn_func(q, k, v, qv=v)),
        ("cu_seqlens_k", lambda q, k, v: fa2.flash_attn_varlen_func(q[0], k[0], v[0], CU_Q, CU_K[1:], 6, 5)),
        ("together", lambda q, k, v: fa2.flash_attn_with_kvcache(q, k, v, rotary_cos=q)),
        ("lse_partial", lambda q, k, v: fa3.flash_attn_combine(q[None], q)),
        (
            "dk must have shape",
            lambda q, k, v: low._flash_attn_backward(q, q, k, v, q, q, q, q, q, 0, 1, 0, -1, -1, 0, None, 0),
        ),
        (
            "rng_state",
            lambda q, k, v: low._flash_attn_backward(q, q, k, v, q, q, q, k, v, 0.1, 1, 0, -1, -1, 0, None, 0),
        ),
    ],
)
def test_bad_input_is_a_runtime_error(words, call):
    with pytest.raises(RuntimeError, match=words):
        call(*dense())


@pytest.mark.parametrize("shim", [fa2, fa3])
def test_new_lengths_compile_nothing_new(shim):
    def attend(x, offsets, longest):
        return shim.flash_attn_varlen_func(x, x, x, offsets, offsets, longest, longest, causal=True)

    torch._dynamo.reset()
    counter = CompileCounter()
    compiled = torch.compile(attend, fullgraph=True, backend=counter)
    for lengths in [3, 4], [2, 7, 5], [9, 2, 3, 4], [6, 6, 8, 2, 2], [11, 3, 2]:
        arguments = torch.randn(sum(lengths), 2, 8), offsets_of(lengths).long(), max(lengths)
        torch.testing.assert_close(compiled(*arguments), attend(*arguments))
    assert counter.frame_count <= 2


def test_dropping_everything():
    out, _, signed = fa2.flash_attn_func(*dense(), 1.0, return_attn_probs=True)
    assert not out.any() and (signed[..., :6, :5] < 0).all()


@pytest.mark.parametrize("shim", [fa2, fa3])
def test_autocast_changes_nothing(shim):
    qkv = [t.float() for t in dense()]
    with torch.autocast("cpu"):
        found = shim.flash_attn_func(*qkv, causal=True)
    assert torch.equal(found, shim.flash_attn_func(*qkv, causal=True))
