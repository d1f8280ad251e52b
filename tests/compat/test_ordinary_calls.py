"""What the originals accept beyond their signatures, what PyTorch's tracers do to a call, and the words of errors."""

import pytest
import torch
from torch.export import Dim

from foveal import Packed, Padded
from foveal.compat import flash_attn as fa2
from foveal.compat import flash_attn_interface as fa3
from foveal.compat import fused_softmax_lib
from foveal.compat.flash_attn import flash_attn_interface as low
from foveal.compat.flash_attn.bert_padding import pad_input, unpad_input
from foveal.compat.xformers.components.attention import core
from foveal.compat.xformers.ops import fmha
from foveal.testing import offsets_of, paged_cache, reference_attention

from .helpers import assert_same_function, leaves

FP8 = torch.float8_e4m3fn
T = torch.tensor
xformers = fmha.memory_efficient_attention


def dense(dtype=torch.float64):
    return leaves((2, 6, 2, 8), (2, 5, 2, 8), (2, 5, 2, 8), dtype=dtype)


@pytest.mark.parametrize("window", [T([2, 1]), (T(2), T([1])), T([2, 1]).numpy()])
def test_tensors_for_scalars_in_flash_attention(window):
    q, k, v = dense()
    given = {"softmax_scale": T(0.5), "causal": T(False), "window_size": window, "softcap": T([2.0])}
    expected = reference_attention(q, k, v, scale=0.5, window=(2, 1), softcap=2.0)
    packed = [t.flatten(0, 1) for t in (q, k, v)] + [offsets_of([6, 6]), offsets_of([5, 5]), T(6), T(5)]
    for found in (
        fa2.flash_attn_func(q, k, v, T(0.0), **given, deterministic=T(True)),
        fa2.flash_attn_varlen_func(*packed, T(0.0), **given),
        fa2.flash_attn_with_kvcache(q, k, v, **given),
        low._flash_attn_forward(q, k, v, T(0.0), T(0.5), T(False), *window, T(2.0), None, False)[0],
        fa3.flash_attn_func(q, k, v, **given, attention_chunk=T(0)),
        fa3.flash_attn_varlen_func(*packed, **given),
        fa3.flash_attn_with_kvcache(q, k, v, **given),
    ):
        torch.testing.assert_close(found.view(q.shape), expected)


def test_tensors_for_scalars_elsewhere():
    q, k, v = dense()
    torch.testing.assert_close(
        fa3.flash_attn_func(q, k, v, attention_chunk=T(2)), reference_attention(q, k, v, chunk=2)
    )
    bias = fmha.attn_bias.LocalAttentionFromBottomRightMask(T(2), T(1))
    expected = reference_attention(q, k, v, scale=0.5, window=(2, 1))
    torch.testing.assert_close(xformers(q, k, v, bias, T(0.0), T(0.5)), expected)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, bias, T(0.0), T(0.5))
    found = fmha.memory_efficient_attention_backward(q, out, lse, q, k, v, bias, T(0.0), T(0.5))
    torch.testing.assert_close(found, torch.autograd.grad(expected, (q, k, v), q))
    blocks = fmha.BlockDiagonalMask.from_seqlens(T([2, 4])).make_local_attention(T(2))
    expected = reference_attention(q[0], q[0], q[0], window=(1, 0), sequences=Packed(offsets_of([2, 4])))
    torch.testing.assert_close(xformers(q[:1], q[:1], q[:1], blocks)[0], expected)
    torch.testing.assert_close(fused_softmax_lib.scaled_masked_softmax_forward(q, None, T(0.5)), (q / 2).softmax(-1))
    assert pad_input(torch.ones(2), T([0, 3]), T(2), T(2)).tolist() == [[1, 0], [0, 1]]


def test_a_window_holds_whatever_max_seqlen_says():
    qkv, offsets = leaves(*[(500, 1, 8)] * 3), T([0, 300, 500]).int()
    found = fa2.flash_attn_varlen_func(*qkv, offsets, offsets, 32, 32, window_size=(32, 32))
    assert_same_function(found, reference_attention(*qkv, window=(32, 32), sequences=Packed(offsets)), qkv)


def test_a_window_holds_where_it_is_longer_than_the_keys():
    q, k, v = qkv = leaves((1, 300, 1, 8), (1, 64, 1, 8), (1, 64, 1, 8))
    expected = reference_attention(*qkv, window=(16, 100))
    torch.testing.assert_close(fa2.flash_attn_func(*qkv, window_size=(16, 100)), expected)
    torch.testing.assert_close(fa2.flash_attn_with_kvcache(*qkv, window_size=(16, 100)), expected)
    settings, grads = (0.0, 8**-0.5, False, 16, 100, 0.0, None, False), [torch.empty_like(t) for t in qkv]
    out, lse, _, _ = low._flash_attn_forward(*qkv, *settings)
    low._flash_attn_backward(q, q, k, v, out, lse, *grads, *settings)
    torch.testing.assert_close((out, *grads), (expected, *torch.autograd.grad(expected, qkv, q)))


@pytest.mark.parametrize("packed_side", ["q", "k"])
def test_offsets_on_one_side_only(packed_side):
    q, k, v = qkv = dense()
    lengths = T([4, 3]).int()
    real, offsets = torch.arange(q.shape[1] if packed_side == "q" else 5) < lengths[:, None], offsets_of([4, 3])

    def call():
        inputs = (q[real], k, v, offsets, None) if packed_side == "q" else (q, k[real], v[real], None, offsets)
        return fa3.flash_attn_varlen_func(*inputs, 6, 5, causal=True, return_attn_probs=True)

    sequences = Padded(**{f"{packed_side}_lengths": lengths})
    out, lse = reference_attention(*qkv, causal=True, sequences=sequences, return_lse=True)
    expected = (out[real], lse.mT[real].T) if packed_side == "q" else (out, lse)
    with torch.no_grad():
        torch.testing.assert_close(call(), expected)
    assert_same_function(call(), expected, qkv)


@pytest.mark.parametrize(("shim", "name"), [(fa2, "block_table"), (fa3, "page_table")])
def test_pages_with_cache_batch_idx(shim, name):
    (k, v), (q, new_k, new_v) = torch.randn(2, 3, 6, 2, 8).double(), torch.randn(3, 2, 1, 2, 8).double()
    k_pages, v_pages, table = paged_cache(k, v, 2)
    rows, lengths = T([2, 0]).int(), T([5, 2]).int()
    found = shim.flash_attn_with_kvcache(
        q, k_pages, v_pages, new_k, new_v, cache_seqlens=lengths, cache_batch_idx=rows, **{name: table}
    )
    k[rows, lengths], v[rows, lengths] = new_k[:, 0], new_v[:, 0]
    torch.testing.assert_close(found, reference_attention(q, k[rows], v[rows], sequences=Padded(k_lengths=lengths + 1)))
    assert torch.equal(k_pages[table].flatten(1, 2), k)


def test_fp8_rotary_tables():
    tensors = [torch.randn(shape).to(FP8) for shape in [(2, 2, 2, 16), *[(2, 6, 2, 16)] * 2, *[(2, 2, 2, 16)] * 2]]
    angles = torch.randn(6, 8)
    cos, sin = angles.cos().to(FP8), angles.sin().to(FP8)

    def call(cos, sin):
        copies = [t.clone() for t in tensors]
        return fa3.flash_attn_with_kvcache(*copies, rotary_cos=cos, rotary_sin=sin, cache_seqlens=3, causal=True)

    assert torch.equal(call(cos, sin), call(cos.float(), sin.float()))


def test_sglangs_call():
    """It passes the offsets of new keys without any keys, and sinks, and a tensor for the output."""
    q, (k, v), sinks = (torch.randn(shape).double() for shape in [(4, 2, 8), (2, 2, 6, 2, 8), (2,)])
    (k_pages, v_pages, table), lengths, offsets = paged_cache(k, v, 1), T([6, 4]).int(), offsets_of([3, 1])
    out = torch.empty_like(q)
    found = fa3.flash_attn_with_kvcache(
        q, k_pages, v_pages, page_table=table, cache_seqlens=lengths, cu_seqlens_q=offsets, max_seqlen_q=3,
        cu_seqlens_k_new=offsets_of([6, 4]), causal=True, attention_chunk=None, sinks=sinks, out=out,
    )  # fmt: skip
    real = torch.arange(6) < lengths[:, None]
    packed = q, k[real], v[real]
    expected = reference_attention(
        *packed, causal=True, sink_logits=sinks, sequences=Packed(offsets, offsets_of([6, 4]))
    )
    assert found is out
    torch.testing.assert_close(out, expected)
    found = fa3.flash_attn_varlen_func(
        *packed, offsets, offsets_of([6, 4]), 3, 6, causal=True, sinks=sinks, out=out.zero_()
    )
    assert found is out
    torch.testing.assert_close(out, expected)


def varlen(shim):
    def call(q, k, v):
        tokens = (t.flatten(0, 1) for t in (q, k, v))
        return shim.flash_attn_varlen_func(*tokens, offsets_of([6, 6]), offsets_of([5, 5]), 6, 5)

    return call


@pytest.mark.parametrize(
    "call",
    [
        fa2.flash_attn_func,
        fa3.flash_attn_func,
        varlen(fa2),
        varlen(fa3),
        xformers,
        lambda q, k, v: fa2.flash_attn_func(q, k, v, return_attn_probs=True)[0],
        lambda q, k, v: fa3.flash_attn_func(q, k, v, qv=q),
        lambda q, k, v: fa3.flash_attn_with_kvcache(q, v.clone(), v.clone(), k, v, qv=q, cache_seqlens=0) + 0 * v.sum(),
        lambda q, k, v: xformers(q, k, v, fmha.attn_bias.LowerTriangularFromBottomRightMask()),
    ],
)
def test_autocast_reconciles_mixed_dtypes(call):
    q, k, v = dense(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found = call(q, k, v.bfloat16())
    expected = call(q.bfloat16(), k.bfloat16(), v.bfloat16())
    assert found.dtype == torch.bfloat16 and torch.equal(found, expected)
    assert_same_function(found, expected, [v])
    with pytest.raises(ValueError, match="dtype"):
        call(q, k, v.bfloat16())


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: fa2.flash_attn_func(x, x, x, window_size=(8, 2)),
        lambda x: fa3.flash_attn_func(x, x, x, window_size=(8, 2)),
        lambda x: fa2.flash_attn_with_kvcache(x, x, x, window_size=(8, 2)),
        lambda x: xformers(x, x, x, fmha.attn_bias.LocalAttentionFromBottomRightMask(8, 2)),
    ],
)
def test_export_with_a_window(function):
    shapes = [{1: Dim("length", max=4096)}]
    program = torch.export.export(
        Calling(function), (torch.randn(2, 16, 2, 8).double(),), dynamic_shapes=shapes
    ).module()
    for length in 4, 40:
        x = torch.randn(2, length, 2, 8).double()
        torch.testing.assert_close(program(x), reference_attention(x, x, x, window=(8, 2)))


def test_padding_compiles_as_one_graph():
    def round_trip(x, mask):
        tokens, indices, offsets, longest, _ = unpad_input(x, mask)
        return pad_input(2 * tokens, indices, *mask.shape), offsets, longest

    (x,), compiled = leaves((2, 5, 3)), torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    for lengths in [5, 2], [1, 3]:
        mask = torch.arange(5) < T(lengths)[:, None]
        padded, offsets, longest = compiled(x, mask)
        assert_same_function(padded, 2 * x * mask[..., None], [x])
        assert torch.equal(offsets, offsets_of(lengths)) and longest == max(lengths)


BAD = torch.zeros(7, dtype=torch.int32)
CU = offsets_of([2, 3])


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("^softmax_scale must", lambda x: fa2.flash_attn_func(x, x, x, softmax_scale=float("inf"))),
        ("^softmax_scale must be a single", lambda x: fa3.flash_attn_func(x, x, x, softmax_scale=x)),
        ("of window_size must", lambda x: fa2.flash_attn_func(x, x, x, window_size=(1.5, 0))),
        ("window_size_left", lambda x: low._flash_attn_forward(x, x, x, 0.0, 1.0, False, "1", 0, 0.0, None, False)),
        ("^attention_chunk must", lambda x: fa3.flash_attn_func(x, x, x, attention_chunk=-1)),
        ("^sinks must", lambda x: fa3.flash_attn_func(x, x, x, sinks=x)),
        ("^out must have shape", lambda x: fa3.flash_attn_func(x, x, x, out=x[0])),
        ("^out must have dtype", lambda x: fa3.flash_attn_with_kvcache(x, x, x, out=x.half())),
        ("^k_descale must", lambda x: fa3.flash_attn_func(*[x.to(FP8)] * 3, k_descale=x)),
        ("^qkv must be fp16", lambda x: fa2.flash_attn_qkvpacked_func(torch.stack([x] * 3, 2).int())),
        ("^kv must have dtype", lambda x: fa2.flash_attn_kvpacked_func(x, torch.stack([x] * 2, 2).half())),
        ("^cu_seqlens must", lambda x: fa2.flash_attn_varlen_qkvpacked_func(torch.stack([x[0]] * 3, 1), x, 3)),
        ("^seqused_k must", lambda x: fa3.flash_attn_varlen_func(x[0], x[0], x[0], CU, CU, 3, 3, seqused_k=BAD)),
        ("^seqused_q must", lambda x: fa3.flash_attn_varlen_func(x, x, x, None, None, 3, 3, seqused_q=BAD)),
        ("without cu_seqlens_q", lambda x: fa3.flash_attn_varlen_func(x[0], x[0], x[0], None, CU, 3, 3)),
        ("^block_table must", lambda x: fa2.flash_attn_varlen_func(x[0], x, x, CU, CU, 3, 3, block_table=BAD)),
        ("^block_table must", lambda x: fa2.flash_attn_with_kvcache(x, x, x, block_table=BAD)),
        ("^cache_seqlens must", lambda x: fa2.flash_attn_with_kvcache(x, x, x, cache_seqlens=BAD)),
        ("full: cache_seqlens is", lambda x: fa2.flash_attn_with_kvcache(x, x, x, x, x, cache_seqlens=1)),
        ("^cache_batch_idx must", lambda x: fa2.flash_attn_with_kvcache(x, x, x, cache_batch_idx=BAD)),
        ("^cache_leftpad must", lambda x: fa3.flash_attn_with_kvcache(x, x, x, cache_leftpad=BAD)),
        ("^rotary_cos must", lambda x: fa2.flash_attn_with_kvcache(x, x, x, x, x, x, x, 0)),
        (
            "^cu_seqlens_k_new must",
            lambda x: fa3.flash_attn_with_kvcache(*[x] * 5, cache_seqlens=0, cu_seqlens_k_new=BAD),
        ),
        ("^kv_batch_idx must", lambda x: fa3._flash_attn_forward(x, x, x, kv_batch_idx=BAD)),
        ("^k_new must", lambda x: fa3._flash_attn_forward(x, x, x, x[0], x, seqused_k=BAD[:2])),
        ("^softmax_lse must", lambda x: fa3._flash_attn_backward(x, x, x, x, x, x)),
        ("^p must", lambda x: xformers(x, x, x, p=2.0)),
        ("^query and key must", lambda x: xformers(x, x[..., :4], x)),
        ("^attn_bias must", lambda x: xformers(x, x, x, torch.zeros(5, 5, device="meta"))),
        (r"^lse_split\[0\] must", lambda x: fmha.merge_attentions([x], [x])),
        ("^att_mask must", lambda x: core.scaled_dot_product_attention(x[0], x[0], x[0], torch.zeros(7, 7))),
    ],
)
def test_errors_name_the_callers_argument(words, call):
    with pytest.raises(ValueError, match=words):
        call(torch.randn(2, 5, 2, 8))


def test_an_unknown_keyword_is_quoted_as_it_was_written():
    with pytest.raises(TypeError, match="unexpected keyword argument 'scale'"):
        fa2.flash_attn_func(*dense(), scale=0.5)


def test_sinks_that_are_a_parameter_beside_fp8():
    (sinks,), qkv = leaves((2,), dtype=torch.float32), [t.detach().to(FP8) for t in dense()]
    found = fa3.flash_attn_func(*qkv, sinks=sinks)
    assert torch.equal(found, fa3.flash_attn_func(*qkv, sinks=sinks.detach()))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        found.sum().backward()
