import pytest
import torch

from foveal import Packed, Padded
from foveal.compat import flash_mla
from foveal.testing import offsets_of, paged_cache, reference_attention

from .helpers import assert_same_function, leaves

LENGTHS = torch.tensor([128, 70, 0]).int()


def decoding(dim=576):
    q, latent = torch.randn(3, 2, 4, dim).double(), torch.randn(3, 128, 1, dim).double() + 1
    latent[torch.arange(128) >= LENGTHS[:, None]] = torch.nan  # as in the original's tests
    pages, _, table = paged_cache(latent, latent, 64)
    return latent, {"q": q, "k_cache": pages, "block_table": table, "cache_seqlens": LENGTHS}


@pytest.mark.parametrize("causal", [False, True])
def test_decoding(causal):
    latent, inputs = decoding()
    found = flash_mla.flash_mla_with_kvcache(
        *inputs.values(), 512, *flash_mla.get_mla_metadata(LENGTHS, 8, 1), softmax_scale=0.05, causal=causal
    )
    options = {"scale": 0.05, "causal": causal, "sequences": Padded(k_lengths=LENGTHS), "return_lse": True}
    torch.testing.assert_close(found, reference_attention(inputs["q"], latent, latent[..., :512], **options))


@pytest.mark.parametrize(
    ("error", "words", "changed"),
    [
        (NotImplementedError, "^indices belongs", {"indices": LENGTHS, "is_fp8_kvcache": True}),
        (NotImplementedError, "^attn_sink belongs", {"attn_sink": torch.zeros(4)}),
        (ValueError, "^head_dim_v must be at most 16", {"head_dim_v": 17}),
        (ValueError, "^head_dim_v must", {"head_dim_v": -8}),
        (TypeError, "^block_table must", {"block_table": None}),
        (TypeError, "^cache_seqlens must", {"cache_seqlens": None}),
        (ValueError, "^cache_seqlens must have shape", {"cache_seqlens": LENGTHS[:2]}),
    ],
)
def test_bad_input(error, words, changed):
    inputs = decoding(16)[1] | {"head_dim_v": 8, "tile_scheduler_metadata": flash_mla.FlashMLASchedMeta()}
    with pytest.raises(error, match=words):
        flash_mla.flash_mla_with_kvcache(**inputs | changed)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, cu: flash_mla.flash_attn_varlen_func(*x.split(12, -1), cu, cu, 5, 5, causal=True),
        lambda x, cu: flash_mla.flash_attn_varlen_kvpacked_func(
            x[..., :12], x[..., 12:], cu, cu, 5, 5, 12, causal=True
        ),
        lambda x, cu: flash_mla.flash_attn_varlen_qkvpacked_func(x, cu, 5, 12, causal=True),
    ],
)
def test_prefill(call):
    (qkv,), offsets = leaves((7, 2, 32)), offsets_of([5, 2])
    out, lse = reference_attention(*qkv.split(12, -1), causal=True, sequences=Packed(offsets), return_lse=True)
    assert_same_function(call(qkv, offsets), (out, lse.T), [qkv])
