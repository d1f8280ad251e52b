from unittest import mock

import pytest
import torch

from foveal import Packed, Padded, attention_with_cache
from foveal._attention.cache import checks as cache_checks
from foveal.compat import _flash_cache
from foveal.compat import flash_attn as fa2
from foveal.compat import flash_attn_interface as fa3
from foveal.compat.flash_attn.layers.rotary import apply_rotary_emb
from foveal.testing import offsets_of, paged_cache, random_qkv, reference_attention

from .helpers import assert_same_function, leaves

LENGTHS = torch.tensor([4, 7], dtype=torch.int32)
ANGLES = torch.linspace(0, 40, 16 * 3, dtype=torch.float64).view(16, 3)
TABLES = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}


def rotated(x, positions, interleaved):
    """By complex multiplication. `positions` has x's first axes."""
    first, second = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    turned = torch.complex(x[..., first], x[..., second]) * (1j * ANGLES[positions]).exp().unsqueeze(-2)
    x = x.clone()
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def appended(cache, new):
    cache = cache.clone()
    for row, start in enumerate(LENGTHS.tolist()):
        cache[row, start : start + new.shape[1]] = new[row]
    return cache


def step(**sizes):
    """q, the caches, k and v."""
    q, k_cache, v_cache = random_qkv(2, 3, 12, 4, 8, kv_heads=2, dtype=torch.float64, **sizes)
    return q, k_cache, v_cache, torch.randn_like(k_cache[:, :3]), torch.randn_like(v_cache[:, :3])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shim", [fa2, fa3])
def test_append_rotate_and_attend(shim, causal, interleaved):
    q, k_cache, v_cache, k, v = step()
    positions, leftpad = LENGTHS[:, None] + torch.arange(3), torch.tensor([1, 3], dtype=torch.int32)
    keys, values = appended(k_cache, rotated(k, positions, interleaved)), appended(v_cache, v)
    queries = rotated(q, positions if causal else LENGTHS[:, None], interleaved)
    sequences = Padded(k_lengths=LENGTHS + 3, k_start=leftpad)
    expected = reference_attention(queries, keys, values, causal=causal, sequences=sequences, return_lse=True)

    k_cache, v_cache, rows = k_cache.flip(0), v_cache.flip(0), torch.tensor([1, 0], dtype=torch.int32)
    found = shim.flash_attn_with_kvcache(
        q.requires_grad_(), k_cache, v_cache, k, v, **TABLES, cache_seqlens=LENGTHS, cache_batch_idx=rows,
        cache_leftpad=leftpad, causal=causal, return_softmax_lse=True,
        **({} if interleaved else {"rotary_interleaved": False}),
    )  # fmt: skip
    assert len(found) == (2 if shim is fa2 else 4)
    torch.testing.assert_close(found[:2], expected)
    torch.testing.assert_close((k_cache.flip(0), v_cache.flip(0)), (keys, values))


@pytest.mark.parametrize(("shim", "table"), [(fa2, "block_table"), (fa3, "page_table")])
def test_pages(shim, table):
    q, k_cache, v_cache, k, v = step()
    *pages, page_table = paged_cache(k_cache, v_cache, 4, k_lengths=LENGTHS)
    found = shim.flash_attn_with_kvcache(
        q,
        *pages,
        k,
        v,
        cache_seqlens=LENGTHS,
        cache_leftpad=LENGTHS - 2,
        window_size=(3, 0),
        softcap=2.0,
        **{table: page_table},
    )
    options = {"window": (3, 0), "softcap": 2.0, "sequences": Padded(k_lengths=LENGTHS + 3, k_start=LENGTHS - 2)}
    torch.testing.assert_close(found, reference_attention(q, appended(k_cache, k), appended(v_cache, v), **options))


def test_lengths_as_an_integer_or_none():
    q, k, v, *_ = step()
    slopes = torch.rand(4)
    found = fa2.flash_attn_with_kvcache(q, k, v, cache_seqlens=5, alibi_slopes=slopes)
    torch.testing.assert_close(found, reference_attention(q, k[:, :5], v[:, :5], alibi_slopes=slopes))
    metadata = fa3.get_scheduler_metadata(2, 3, 12, 4, 2, 8, LENGTHS)
    assert metadata.dtype == torch.int32
    found = fa3.flash_attn_with_kvcache(q, k, v, attention_chunk=5, scheduler_metadata=metadata)
    torch.testing.assert_close(found, reference_attention(q, k, v, chunk=5))


def test_packed_queries_and_new_keys():
    q, k_cache, v_cache, k, v = step()
    real, offsets = torch.tensor([[1, 0, 0], [1, 1, 1]]).bool(), offsets_of([1, 3])
    starts = torch.tensor([9, 2], dtype=torch.int32)
    positions = starts[:, None] + torch.arange(3)
    keys, values = appended(k_cache, rotated(k, positions, True)), appended(v_cache, v)
    sequences = Packed(offsets, offsets_of([12, 12]), used_k=LENGTHS + offsets.diff())
    expected = reference_attention(
        rotated(q, positions, True)[real], keys.flatten(0, 1), values.flatten(0, 1), causal=True, sequences=sequences
    )
    found = fa3.flash_attn_with_kvcache(
        q[real], k_cache, v_cache, k[real], v[real], **TABLES, cache_seqlens=LENGTHS, cu_seqlens_q=offsets,
        cu_seqlens_k_new=offsets, max_seqlen_q=3, rotary_seqlens=starts, causal=True,
    )  # fmt: skip
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("latent", [False, True])
def test_qv(latent):
    q, k_cache, v_cache, k, v = step(v_dim=16)
    if latent:
        v_cache, k_cache = torch.cat([v_cache, k_cache], -1).split([16, 8], -1)
    qv, positions = torch.randn(2, 3, 4, 16, dtype=torch.float64), LENGTHS[:, None] + torch.arange(3)
    keys, values = appended(k_cache, rotated(k, positions, True)), appended(v_cache, v)
    bias = torch.einsum("bqhd,bkhd->bhqk", qv, values.repeat_interleave(2, 2)) * 24**-0.5
    options = {"causal": True, "bias": bias, "scale": 24**-0.5, "sequences": Padded(k_lengths=LENGTHS + 3)}
    found = fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, qv, **TABLES, cache_seqlens=LENGTHS, causal=True)
    torch.testing.assert_close(found, reference_attention(rotated(q, positions, True), keys, values, **options))
    torch.testing.assert_close((k_cache, v_cache), (keys, values))


@pytest.mark.parametrize("appends", [False, True])
def test_qv_over_a_latent_cache_is_one_call_on_a_view(appends, monkeypatch):
    monkeypatch.setattr(_flash_cache, "attention_with_cache", called := mock.Mock(wraps=attention_with_cache))
    monkeypatch.setattr(_flash_cache, "append", None)
    wide_q, new = torch.randn(2, 3, 4, 24).double() + 1, torch.randn(2, 3, 1, 24).double() + 1
    pool, table = torch.randn(24, 1, 24).double() + 1, torch.arange(24, dtype=torch.int32).view(2, 12)
    keys = appended(pool.view(2, 12, 1, 24), new) if appends else pool.view(2, 12, 1, 24).clone()
    # This is how SGLang makes its pages of one token. The axes of size one get other strides in K than in V.
    v_cache, k_cache = pool[..., :16].view(-1, 1, 1, 16), pool[..., 16:].view(-1, 1, 1, 8)
    tokens = {"k": new[..., 16:], "v": new[..., :16]} if appends else {}
    found = fa3.flash_attn_with_kvcache(
        wide_q[..., 16:], k_cache, v_cache, qv=wide_q[..., :16], page_table=table, cache_seqlens=LENGTHS, causal=True,
        **tokens,
    )  # fmt: skip
    sequences = Padded(k_lengths=LENGTHS + 3 * appends)
    torch.testing.assert_close(
        found, reference_attention(wide_q, keys, keys[..., :16], causal=True, sequences=sequences)
    )
    assert torch.equal(pool.view(keys.shape), keys)
    (((_, k, v, _), _),) = called.call_args_list
    assert k.data_ptr() == v.data_ptr() == pool.data_ptr() and (k.shape[3], v.shape[3]) == (24, 16)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_qv_keeps_its_diagonal_in_a_full_cache(device, monkeypatch):
    """A GPU never checks its lengths, so here the host does not either."""
    monkeypatch.setattr(cache_checks, "_check_room", lambda *_: None)
    (q, qv, k, v), caches = torch.randn(4, 2, 3, 1, 32, device=device) + 1, torch.randn(2, 2, 8, 1, 32, device=device)
    lengths = LENGTHS.to(device)
    found = fa3.flash_attn_with_kvcache(q, *caches, k, v, qv, cache_seqlens=lengths, causal=True)
    mask = torch.arange(8, device=device) <= lengths.view(2, 1, 1, 1) + torch.arange(3, device=device)[:, None]
    expected = reference_attention(torch.cat([q, qv], -1), torch.cat([*caches], -1), caches[1], mask=mask)
    torch.testing.assert_close(found, expected.float())
    assert torch.equal(caches[0, 1, 7], k[1, 0])


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offsets", [2, LENGTHS])
def test_apply_rotary_emb(offsets, interleaved, inplace):
    (x,) = inputs = leaves((2, 5, 3, 8))
    positions = torch.arange(5) + torch.as_tensor(offsets).expand(2)[:, None]
    given = x.clone()
    found = apply_rotary_emb(given, *TABLES.values(), interleaved, inplace, offsets)
    assert (found is given) == inplace
    assert_same_function(found, rotated(x, positions, interleaved), inputs)

    real = torch.arange(5) < torch.tensor([[2], [5]])
    found = apply_rotary_emb(x[real], *TABLES.values(), interleaved, inplace, offsets, offsets_of([2, 5]), 5)
    torch.testing.assert_close(found, rotated(x, positions, interleaved)[real])


def test_rotary_tables_that_are_too_short():
    x = torch.randn(2, 5, 3, 8, dtype=torch.float64)
    with pytest.raises(ValueError, match="17 positions"):
        apply_rotary_emb(x, *TABLES.values(), seqlen_offsets=12)
    found = apply_rotary_emb(x, *TABLES.values(), seqlen_offsets=torch.tensor([0, 12]))
    assert torch.equal(found[1, 4], x[1, 4]) and not torch.equal(found[1, 3], x[1, 3])
