"""Attention with the roundings of a correct GPU kernel, on the CPU."""

import math

import torch

FP8 = torch.float8_e4m3fn
TILE = 64


class Emulated(torch.autograd.Function):
    """Over `(batch, heads, length, dim)`. P and dS are rounded before their products, and delta comes from the output.

    With `stale_max`, a row keeps its first tile's maximum, so that not even its largest probability is exact.
    """

    @staticmethod
    def forward(ctx, q, k, v, hidden, scale, stale_max):
        scores = (q.float() @ k.float().mT * scale).masked_fill(hidden, -math.inf)
        gain = 256 if q.dtype == FP8 else 1
        row_max, row_sum, acc = torch.full_like(scores[..., :1], -1e30), 0, 0
        for s, values in zip(scores.split(TILE, -1), v.float().split(TILE, -2), strict=True):
            new_max = row_max.maximum(s.amax(-1, keepdim=True))
            if stale_max and q.dtype != FP8:
                new_max = row_max.where(new_max < row_max + 6, new_max)
            p, rescale, row_max = (s - new_max).exp() * gain, (row_max - new_max).exp(), new_max
            row_sum = row_sum * rescale + p.sum(-1, keepdim=True)
            acc = acc * rescale + p.to(q.dtype).float() @ values
        out = (acc / row_sum).nan_to_num(0).to(torch.bfloat16 if q.dtype == FP8 else q.dtype)
        ctx.save_for_backward(q, k, v, out, ((scores - row_max).exp() / row_sum).nan_to_num(0))
        ctx.scale = scale
        return out, (row_max + (row_sum / gain).log())[..., 0]

    @staticmethod
    def backward(ctx, dout, dlse):
        dtype = dout.dtype
        q, k, v, out, p, dout = (t.float() for t in (*ctx.saved_tensors, dout))
        delta = (out * dout).sum(-1, keepdim=True) - dlse[..., None]
        p, ds = (t.to(dtype).float() for t in (p, p * (dout @ v.mT - delta)))
        return *(t.to(dtype) for t in (ds @ k * ctx.scale, ds.mT @ q * ctx.scale, p.mT @ dout)), None, None, None


def emulated_attention(q, k, v, *, causal=False, scale=None, stale_max=False, return_lse=True):
    queries, keys = q.shape[1], k.shape[1]
    hidden = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1) & causal
    scale = q.shape[3] ** -0.5 if scale is None else scale
    out, lse = Emulated.apply(*(t.transpose(1, 2) for t in (q, k, v)), hidden, scale, stale_max)
    return out.transpose(1, 2), lse
