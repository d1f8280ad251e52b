"""`attention_with_cache` as it is defined: one sequence and one token at a time."""

import math
from itertools import pairwise

import torch

import foveal
from foveal.testing import assert_accurate, reference_attention

FP8 = torch.float8_e4m3fn


def rotary_tables(positions, channels, device, dtype=torch.float32):
    angles = 6 * torch.rand(positions, channels // 2, device=device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotated(x, position, rotary, interleaved):
    """One token, in fp64, by a product of complex numbers."""
    x = x.to(torch.float64, copy=True)
    if rotary is not None:
        cos, sin = (table[position].double() for table in rotary)
        pairs = torch.arange(2 * len(cos), device=x.device)
        real, imaginary = pairs.view(-1, 2).T if interleaved else pairs.view(2, -1)
        turned = torch.complex(x[:, real], x[:, imaginary]) * torch.complex(cos, sin)
        x[:, real], x[:, imaginary] = turned.real, turned.imag
    return x


def by_sequence(tensor, offsets):
    return list(tensor) if offsets is None else [tensor[a:b] for a, b in pairwise(offsets.tolist())]


def slots_of(sequence, end, cache, page_table, cache_rows):
    slots = torch.arange(end, device=cache.device)
    if page_table is not None:
        return page_table[sequence, slots // cache.shape[1]], slots % cache.shape[1]
    return torch.full_like(slots, sequence if cache_rows is None else cache_rows[sequence]), slots


def check(q, k_cache, v_cache, lengths, *, function=None, **arguments):
    """Make the call, and hold the caches and the results to the model."""
    expected = [k_cache.double().clone(), v_cache.double().clone()]
    out, lse = (function or foveal.attention_with_cache)(q, k_cache, v_cache, lengths, return_lse=True, **arguments)

    names = "k v page_table cache_rows k_start cu_seqlens_q cu_seqlens_new max_seqlen_q rotary rotary_start descale"
    k, v, page_table, cache_rows, k_start, cu_q, cu_new, _, rotary, rotary_start, descale = (
        arguments.pop(name, None) for name in names.split()
    )
    interleaved, factors = arguments.pop("rotary_interleaved", False), descale or (None,) * 3
    positions, latent = arguments.pop("rotary_positions", None), k is not None and v is None
    advance = any(arguments.get(name) for name in ("causal", "window", "chunk"))
    cu_new = cu_q if cu_new is None and k is not None and k.ndim == 3 else cu_new
    queries, found, exact, plain = by_sequence(q, cu_q), [], [], []
    for b, query in enumerate(queries):
        length = int(lengths[b]) if torch.is_tensor(lengths) else k_cache.shape[1] if lengths is None else lengths
        start = length if rotary_start is None else int(rotary_start[b])
        new = [[] if t is None else by_sequence(t, cu_new)[b] for t in (k, v)]
        places = range(start, start + len(query) + len(new[0]))
        if positions is not None:
            places, advance = by_sequence(positions, cu_new)[b].tolist(), True
        rows, slots = slots_of(b, length + len(new[0]), k_cache, page_table, cache_rows)
        for cache, tokens, tables, factor in zip(expected, new, (rotary, None), factors[1:], strict=True):
            for t, token in enumerate(tokens):
                value = rotated(token, places[t], tables, interleaved)
                if k_cache.dtype == FP8:
                    value = (value if factor is None or token.dtype == FP8 else value / factor[b, :, None]).clamp(
                        -448, 448
                    )
                cache[rows[length + t], slots[length + t]] = value
        if len(query) == 0:
            continue
        query = torch.stack([rotated(x, places[i * advance], rotary, interleaved) for i, x in enumerate(query)])
        query = query.to(q.dtype)[None]
        first = 0 if k_start is None else int(k_start[b])
        keys = [cache.double()[rows[first:], slots[first:]][None] for cache in (k_cache, v_cache)]
        own = {"descale": [None if factor is None else factor[b : b + 1] for factor in factors], **arguments}
        own |= {name: own[name][..., first : len(slots)] for name in ("mask", "bias") if name in own}
        exact.append(reference_attention(query, *keys, return_lse=True, **own))
        narrow = {"precision": out.dtype, "round_probs": FP8 if q.dtype == FP8 else None, "reorder": True}
        plain.append(reference_attention(query, *keys, return_lse=True, **narrow, **own))
        found.append((by_sequence(out, cu_q)[b][None], by_sequence(lse.mT, cu_q)[b].T[None]))

    if latent:
        expected[1] = expected[0][..., : v_cache.shape[3]]
    for cache, wanted in zip((k_cache, v_cache), expected, strict=True):
        eps = torch.finfo(cache.dtype).eps
        slack = max(torch.finfo(cache.dtype).smallest_normal * eps, 4 * min(eps, 2**-23))  # subnormals, and fp32 sums
        torch.testing.assert_close(cache.double(), wanted, rtol=eps, atol=slack, equal_nan=True)
    assert_accurate(*(torch.cat([r[0] for r in results], 1) for results in (found, exact, plain)), name="out")
    lses = [torch.cat([r[1] for r in results], 2) for results in (found, exact, plain)]
    assert_accurate(*lses, name="lse", cancelled=torch.ones_like(lses[1]))


def poisoned(cache, lengths):
    """With NaN in every slot that is not filled."""
    unused = torch.arange(cache.shape[1], device=cache.device) >= lengths[:, None]
    return cache.float().masked_fill(unused[..., None, None], math.nan).to(cache.dtype)
