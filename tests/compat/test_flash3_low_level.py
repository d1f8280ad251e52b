"""FlashAttention 3's passes as separate calls, as ring libraries make them."""

import inspect

import pytest
import torch

from foveal import Packed, Padded
from foveal.compat import flash_attn_interface as fa3
from foveal.testing import offsets_of, paged_cache, reference_attention

from .helpers import leaves

LENGTHS = torch.tensor([5, 3]).int()


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        ({"causal": True, "window_size_left": 2}, {"is_causal": True, "window_size_left": 2}),
        ({"causal": True, "window_size": (2, -1), "out": None}, {"causal": True, "window_size": (2, -1)}),
    ],
)
def test_both_spellings(forward, backward):
    qkv = leaves((2, 6, 4, 8), (2, 5, 2, 8), (2, 5, 2, 8))
    expected = reference_attention(*qkv, causal=True, window=(2, None), softcap=3.0, return_lse=True)
    out, lse, _, _ = fa3._flash_attn_forward(*qkv, softcap=3.0, **forward)
    torch.testing.assert_close((out, lse), expected)

    dout, grads = torch.randn_like(out) + 1, {f"d{n}": torch.empty_like(t) for n, t in zip("qkv", qkv, strict=True)}
    row_sums = fa3._flash_attn_backward(dout, *qkv, out, lse, **grads, softcap=3.0, **backward)
    torch.testing.assert_close(tuple(grads.values()), torch.autograd.grad(expected[0], qkv, dout))
    torch.testing.assert_close(row_sums, (dout * out).sum(-1).mT)


@pytest.mark.parametrize("packed", ["", "q", "k", "qk"])
def test_sequences_of_different_lengths(packed):
    padded = leaves(*[(2, 5, 2, 8)] * 3)
    real, offsets = torch.arange(5) < LENGTHS[:, None], offsets_of([5, 3])
    q, k, v = (t[real] if side in packed else t for side, t in zip("qkk", padded, strict=True))
    cu_q, cu_k = (offsets if side in packed else None for side in "qk")
    used_q, used_k = (None if side in packed else LENGTHS for side in "qk")
    expected = reference_attention(*padded, causal=True, sequences=Padded(q_lengths=LENGTHS, k_lengths=LENGTHS))
    expected = expected[real] if "q" in packed else expected

    out, lse, _, _ = fa3._flash_attn_forward(
        q, k, v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, seqused_q=used_q, seqused_k=used_k, causal=True
    )
    torch.testing.assert_close(out, expected)
    dout, grads = torch.randn_like(out) + 1, [torch.empty_like(t) for t in (q, k, v)]
    fa3._flash_attn_backward(dout, q, k, v, out, lse, cu_q, cu_k, used_q, used_k, 5, 5, *grads, None, True)
    wanted = torch.autograd.grad(expected, padded, dout)
    torch.testing.assert_close(grads, [g[real] if side in packed else g for side, g in zip("qkk", wanted, strict=True)])


def test_the_backward_pass_of_a_ring_step_takes_the_whole_output():
    q, k, v = qkv = leaves((1, 4, 2, 8), (1, 6, 2, 8), (1, 6, 2, 8))
    out, lse = reference_attention(*qkv, return_lse=True)
    dout, (dq, dk, dv) = torch.randn_like(out) + 1, (torch.zeros_like(t) for t in qkv)
    for keys in slice(0, 2), slice(2, 6):
        part = torch.empty_like(q)
        fa3._flash_attn_backward(dout, q, k[:, keys], v[:, keys], out, lse, dq=part, dk=dk[:, keys], dv=dv[:, keys])
        dq += part
    torch.testing.assert_close((dq, dk, dv), torch.autograd.grad(out, qkv, dout))


def test_pages_and_a_tensor_for_the_output():
    q, (k, v) = torch.randn(3, 2, 8).double(), torch.randn(2, 2, 6, 2, 8).double() + 1
    (k_pages, v_pages, table), out, cu_q = paged_cache(k, v, 2), torch.empty_like(q), offsets_of([2, 1])
    found = fa3._flash_attn_forward(
        q, k_pages, v_pages, out_=out, cu_seqlens_q=cu_q, seqused_k=LENGTHS, page_table=table, causal=True
    )[0]
    real = torch.arange(6) < LENGTHS[:, None]
    assert found is out
    expected = reference_attention(q, k[real], v[real], causal=True, sequences=Packed(cu_q, offsets_of([5, 3])))
    torch.testing.assert_close(out, expected)


def test_appending():
    (q, k_new, v_new), (k, v) = torch.randn(3, 2, 1, 2, 8).double(), torch.randn(2, 2, 6, 2, 8).double() + 1
    out = fa3._flash_attn_forward(q, k, v, k_new, v_new, seqused_k=LENGTHS)[0]
    assert torch.equal(v[[0, 1], LENGTHS], v_new[:, 0])
    torch.testing.assert_close(out, reference_attention(q, k, v, sequences=Padded(k_lengths=LENGTHS + 1)))


def test_ring_libraries_can_read_the_defaults():
    assert inspect.getfullargspec(fa3._flash_attn_forward).args[:4] == ["q", "k", "v", "k_new"]
