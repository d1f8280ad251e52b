"""What programs import beside attention, once they have detected xFormers."""

import pytest
import torch
from torch.nn.functional import silu

from foveal import Padded
from foveal.compat.xformers import attn_bias_utils, ops
from foveal.compat.xformers.ops import fmha
from foveal.compat.xformers.ops.fmha import attn_bias, dispatch
from foveal.compat.xformers.sparse.utils import _coo_to_csr
from foveal.testing import reference_attention

from .biases import cases
from .helpers import assert_same_function, leaves


@pytest.mark.parametrize("scaled", [False, True])
def test_scaled_index_add(scaled):
    x, source, scaling = inputs = leaves((4, 3, 2), (2, 3, 2), (2,))
    target, added = x * 1, 0.5 * source * (scaling if scaled else 1)
    found = ops.scaled_index_add(target, torch.tensor([3, 1]), source, scaling if scaled else None, 0.5)
    assert found is target
    assert_same_function(found, torch.stack([x[0], x[1] + added[1], x[2], x[3] + added[0]]), inputs[: 2 + scaled])


def test_scaled_index_add_keeps_the_inputs_dtype():
    x, ones = torch.ones(2, 1, 2, dtype=torch.bfloat16), torch.ones(1, 1, 2, dtype=torch.bfloat16)
    assert ops.scaled_index_add(x, torch.tensor([1]), ones, torch.tensor([2.0, 3.0])).tolist() == [[[1, 1]], [[3, 4]]]
    with pytest.raises(ValueError, match=r"^scaling must have shape"):
        ops.scaled_index_add(x, torch.tensor([1]), ones, torch.ones(1))


def test_index_select_cat():
    a, b = inputs = leaves((4, 3), (2, 5))
    found = ops.index_select_cat(inputs, [torch.tensor([2, 0]), torch.tensor([1], dtype=torch.int32)])
    assert_same_function(found, torch.cat([a[2], a[0], b[1]]), inputs)


@pytest.mark.parametrize("packed", [False, True])
def test_swiglu(packed):
    x, w12, b12, w3, b3 = leaves((2, 3, 4), (2, 6, 4), (2, 6), (5, 6), (5,))
    expected = (silu(x @ w12[0].T + b12[0]) * (x @ w12[1].T + b12[1])) @ w3.T + b3
    first = {"w12.weight": w12.flatten(0, 1), "w12.bias": b12.flatten()}
    if not packed:
        first = {"w1.weight": w12[0], "w1.bias": b12[0], "w2.weight": w12[1], "w2.bias": b12[1]}
    layer = ops.SwiGLU(4, 6, 5, _pack_weights=packed).double()
    layer.load_state_dict(first | {"w3.weight": w3, "w3.bias": b3})
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(ops.swiglu(x, w12[0], b12[0], w12[1], b12[1], w3, b3, op=ops.SwiGLUFusedOp), expected)
    torch.testing.assert_close(ops.swiglu_op.swiglu_packed(x, w12, b12, w3, b3, op=ops.SwiGLUPackedFusedOp), expected)


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_stacking_without_a_copy(dim):
    (x,) = leaves((4, 3, 5))
    parts = ops.unbind(x, 1)
    stacked = ops.stack_or_none(parts, dim)
    assert stacked.data_ptr() == x.data_ptr() and ops.get_stack_strides(parts, dim) == x.movedim(1, dim).stride()
    assert_same_function(stacked, torch.stack(parts, dim), [x])


def test_what_cannot_be_stacked_without_a_copy():
    a, b, c, d = torch.randn(4, 2, 2)
    for parts in [a], [b, a], [a, b, d], [a, b.clone()], [a, b.T], [a, b, c[:1]], [a, b.view(torch.int32)]:
        assert ops.get_stack_strides(parts, 0) is None and ops.stack_or_none(parts, 0) is None


def test_probing_for_an_operator():
    class Missing(ops.common.BaseOperator):
        OPERATOR = ops.common.get_xformers_operator("swiglu_packedw")

    assert not Missing.is_available() and ops.common.get_operator("aten", "mm") is torch.ops.aten.mm
    with pytest.raises(RuntimeError, match=r"^No such operator xformers::swiglu_packedw "):
        Missing.OPERATOR()
    assert all(op.is_available() and op in ops.common.OPERATORS_REGISTRY for op in fmha.ALL_FW_OPS + fmha.ALL_BW_OPS)


@pytest.mark.parametrize(
    "op",
    [
        fmha.flash3.FwOp_KVSplit,
        fmha.triton_splitk.FwOp_Map[48],
        fmha.triton_splitk.FwOp.get_operator(3, block_n=32),
        fmha.ck_splitk.FwOp_S1,
        fmha.MemoryEfficientAttentionCkDecoderOp[0],
    ],
)
def test_the_decoding_ops(op):
    q, (k, v) = torch.randn(1, 2, 2, 8), torch.randn(2, 2, 5, 2, 8) + 1
    bias = attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 1], 5, [5, 2], device="cpu")
    found = fmha.memory_efficient_attention_forward(q, k.view(1, 10, 2, 8), v.view(1, 10, 2, 8), bias, op=op)
    expected = reference_attention(q.transpose(0, 1), k, v, sequences=Padded(k_lengths=torch.tensor([5, 2])))
    torch.testing.assert_close(found, expected.transpose(0, 1).float())


def test_the_steps_of_a_call_taken_one_by_one():
    *qkv, bias = leaves((4, 3, 8), (4, 5, 8), (4, 5, 6), (4, 3, 5))
    expected, inputs = fmha.memory_efficient_attention(*qkv, bias), fmha.Inputs(*qkv, bias)
    assert inputs.get_qkv_in_bmghk()[2].shape == (4, 5, 1, 1, 6) and inputs.get_output_dtype() == torch.float64
    assert inputs.nbytes == 8 * (96 + 160 + 120)
    shape = inputs.normalize_bmhk()
    out, context = dispatch._dispatch_fw(inputs, True).apply(inputs, True)
    torch.testing.assert_close(out.reshape(shape), expected)
    found = dispatch._dispatch_bw(inputs, None).apply(context, inputs, out)
    torch.testing.assert_close(found.dq[:, :, 0], torch.autograd.grad(expected, qkv[0], expected)[0])
    assert torch.equal(fmha.common.bmk2bmhk(expected, 2)[1, :, 0], expected[2])


@pytest.mark.parametrize("fmt", ["BMHK", "BMGHK"])
@pytest.mark.parametrize("kind", [None, torch.Tensor, *(type(case.bias) for case in cases().values())])
def test_a_random_bias_against_the_plain_attention(kind, fmt):
    bias = attn_bias_utils.create_attn_bias(kind, 3, 2, 4, 5, 8, "cpu", torch.float32, False, fmt, page_size=4)
    assert type(bias) is (kind or type(None))
    heads = (2,) if fmt == "BMHK" else (4, 2)
    q, k, v = (torch.randn(3, length, *heads, 8) + 1 for length in (5, 8, 8))
    if isinstance(bias, attn_bias.VARLEN_BIASES):
        q, k, v = (t.flatten(0, 1)[None] for t in (q, k, v))
    expected = attn_bias_utils.ref_attention(q, k, v, bias)
    torch.testing.assert_close(fmha.memory_efficient_attention(q, k, v, bias), expected)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 9), (9, 1), (7, 7), (40, 3)])
def test_random_blocks_cover_every_token(queries, keys):
    kind = attn_bias.BlockDiagonalCausalLocalAttentionMask
    bias = attn_bias_utils.create_attn_bias(kind, 2, 1, 1, queries, keys, "cpu", torch.float32, False, "BMHK")
    assert (bias.q_seqinfo.seqstart_py[-1], bias.k_seqinfo.seqstart_py[-1]) == (2 * queries, 2 * keys)
    assert bias.materialize((2 * queries, 2 * keys)).amax(-1).eq(0).all()


def test_the_plain_attention_with_heads_in_the_batch_and_dropout():
    q, k, v = torch.randn(3, 2, 5, 3, 8) + 1
    bias = attn_bias_utils.create_attn_bias(torch.Tensor, 2, 3, 1, 5, 5, "cpu", torch.float32, True, "BMK")
    kept, options = torch.rand(2, 3, 5, 5) > 0.3, {"bias": bias.unflatten(0, (2, 3)), "scale": 0.2}
    found = attn_bias_utils.ref_attention_bmhk(q, k, v, bias, 0.2)
    assert_same_function(found, reference_attention(q, k, v, **options).float(), [bias])
    folded = (t.transpose(1, 2).flatten(0, 1) for t in (q, k, v))
    found = attn_bias_utils.ref_attention(*folded, options["bias"], kept.flatten(0, 1), 0.3, 0.2)
    expected = reference_attention(q, k, v, **options, dropout_p=0.3, dropout_mask=kept)
    torch.testing.assert_close(fmha.common.bmk2bmhk(found, 3), expected.float())


def test_pack_kv_cache():
    q, (k, v), lengths = torch.randn(1, 3, 2, 8), torch.randn(2, 3, 10, 2, 8) + 1, [5, 10, 4]
    tables, k_pages, v_pages = attn_bias_utils.pack_kv_cache(k, v, lengths, 4)
    assert tables.tolist() == [[0, 1, 2], [2, 3, 4], [5, 6, 7]] and k_pages.shape == (1, 24, 2, 8)
    bias = attn_bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1] * 3, lengths, tables, 4, device="cpu")
    expected = reference_attention(q.transpose(0, 1), k, v, sequences=Padded(k_lengths=torch.tensor(lengths)))
    found = fmha.memory_efficient_attention(q, k_pages, v_pages, bias)
    torch.testing.assert_close(found, expected.transpose(0, 1).float())


def test_coo_to_csr():
    assert _coo_to_csr(4, 9, torch.tensor([0, 0, 2]).int(), None)[0].tolist() == [0, 2, 2, 3, 3]
