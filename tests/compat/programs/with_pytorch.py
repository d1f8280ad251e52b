"""For `foveal run`: PyTorch's own providers of FlashAttention, which call the libraries' low-level functions."""

import torch
from torch.nn import attention
from torch.nn.attention import _fa3, _fa4

from foveal import Packed
from foveal.testing import assert_accurate, offsets_of, random_qkv, reference_attention

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
OFFSETS = offsets_of([30, 70], device=DEVICE)
QKV = [t[0] for t in random_qkv(1, 100, 100, 2, 64, dtype=DTYPE, device=DEVICE)]
DOUT = torch.randn_like(QKV[0]) + 1


def expected(precision):
    leaves = [t.detach().to(precision).requires_grad_() for t in QKV]
    out = reference_attention(*leaves, causal=True, window=(9, None), sequences=Packed(OFFSETS), precision=precision)
    return out, *torch.autograd.grad(out, leaves, DOUT.to(precision))


def check(name, forward, backward, lengths_backward):
    """The providers refuse CPU tensors, so this calls the functions behind that check."""
    attention.activate_flash_attention_impl(name)
    out, lse = forward(*QKV, OFFSETS, OFFSETS, 70, 70, None, True, 9, -1, None)
    found = out, *backward(DOUT, *QKV, out, lse, OFFSETS, OFFSETS, *lengths_backward, None, True, 9, -1)
    for results in zip(found, expected(torch.float64), expected(DTYPE), strict=True):
        assert_accurate(*results, name=name)
    print(name, flush=True)


if DEVICE == "cpu":
    _fa4._get_device_major = lambda device: 9  # In torch 2.16 the provider asks for it at every call.
check("FA3", _fa3._fa3_run_forward, _fa3._fa3_run_backward, (70, 70))
check("FA4", _fa4._fa4_run_forward, _fa4._fa4_run_backward, ())

# The other operators, with the schemas' defaults.
ops, qkv = torch.ops.flash_attn_3, [t.detach()[None] for t in QKV]
out, lse, _, _ = ops._flash_attn_forward(*qkv, causal=True)
assert torch.equal(out, ops.fwd(*qkv, is_causal=True)[0])
assert_accurate(out, *(reference_attention(*qkv, causal=True, precision=p) for p in (torch.float64, DTYPE)))
first, second = ({name: torch.empty_like(out) for name in ("dq", "dk", "dv")} for _ in range(2))
ops._flash_attn_backward(DOUT[None], *qkv, out, lse, **first, is_causal=True, deterministic=True)
ops.bwd(DOUT[None], *qkv, out, lse, **second, is_causal=True, deterministic=True)
torch.testing.assert_close(first, second, rtol=0, atol=0)
merged, doubled = ops.fwd_combine(torch.stack([out, out]).float(), torch.stack([lse.mT, lse.mT]))
torch.testing.assert_close((merged, doubled), (out.float(), torch.logaddexp(lse, lse).mT))
