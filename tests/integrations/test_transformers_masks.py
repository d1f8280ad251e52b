"""The mask function and the attention function, called as a model would call them."""

import random

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers import masking_utils as masks  # noqa: E402

from .models import DEVICE, assert_matches_eager, padding, tokens  # noqa: E402

make_mask = transformers.AttentionMaskInterface()["foveal"]
attend = transformers.AttentionInterface()["foveal"]
LAYER = torch.nn.Module()


def random_request(rng):
    """The arguments of a mask function, with any rule, padding and state of a cache."""
    batch, queries, past, unused = rng.randint(1, 3), rng.randint(1, 9), rng.choice([0, 0, 4, 7]), rng.choice([0, 0, 3])
    dropped, size = rng.choice([0, 0, past // 2]), rng.randint(1, 5)
    position = torch.arange(past + queries)
    real = torch.ones(batch, past + queries, dtype=torch.bool)
    if rng.random() < 0.4:
        real &= position >= torch.randint(past + queries + 1, (batch, 1))
    if rng.random() < 0.4:
        real &= position < torch.randint(past + queries + 1, (batch, 1))
    if rng.random() < 0.2:
        real &= torch.rand(real.shape) < 0.7
    real = real.to(DEVICE)
    functions = [
        masks.causal_mask_function,
        masks.bidirectional_mask_function,
        masks.sliding_window_causal_mask_function(size),
        masks.sliding_window_bidirectional_mask_function(size),
        masks.chunked_causal_mask_function(size, (real.cumsum(1) == 0).sum(1)),
        masks.and_masks(masks.sliding_window_causal_mask_function(size), masks.sliding_window_overlay(3)),
        masks.or_masks(masks.causal_mask_function, lambda b, h, q, k: k < size),
        masks.and_masks(masks.causal_mask_function, lambda b, h, q, k: k != size),
    ]
    return {
        "batch_size": batch,
        "q_length": queries,
        "kv_length": past + queries + unused - dropped,
        "q_offset": rng.choice([past, torch.tensor(past, device=DEVICE)]),
        "kv_offset": dropped,
        "mask_function": rng.choice(functions),
        "attention_mask": None if real.all() and rng.random() < 0.5 else real,
        "device": DEVICE,
    }


def qkv(batch, queries, keys):
    return [torch.randn(batch, 2, n, 16, dtype=torch.float64, device=DEVICE) for n in (queries, keys, keys)]


def by_hand(q, k, v, visible, sinks=None):
    scores = (q @ k.mT / 4).masked_fill(~visible, -torch.inf)
    scores = scores if sinks is None else torch.cat([scores, sinks], -1)
    return (scores.softmax(-1).nan_to_num()[..., : k.shape[2]] @ v).transpose(1, 2)


def test_every_request_gets_the_mask_of_eager_attention(no_square_mask):
    rng = random.Random(0)
    for _ in range(600):
        request = random_request(rng)
        mask, expected = make_mask(**request), masks.eager_mask(**request)
        tensors = qkv(request["batch_size"], request["q_length"], request["kv_length"])
        torch.testing.assert_close(attend(LAYER, *tensors, mask)[0], by_hand(*tensors, expected == 0))
        assert torch.equal(mask, expected), request


def causal_mask():
    return make_mask(batch_size=2, q_length=5, kv_length=5, device=DEVICE)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_only_passed_along_is_never_built(mode, no_square_mask):
    with mode():
        mask = causal_mask().contiguous().clone().detach().to("cpu").to(DEVICE, torch.float16)
        assert (mask.shape, mask.dtype) == ((2, 1, 5, 5), torch.float16)
        attend(LAYER, *qkv(2, 5, 5), mask)


def test_a_function_that_cannot_be_traced_gets_a_dense_mask():
    tensors, visible = qkv(2, 5, 5), torch.rand(5, 5, device=DEVICE) < 0.6
    request = {"batch_size": 2, "q_length": 5, "kv_length": 5, "device": DEVICE}
    mask = make_mask(**request, mask_function=lambda b, h, q, k: visible.take(q * 5 + k))
    torch.testing.assert_close(attend(LAYER, *tensors, mask)[0], by_hand(*tensors, visible))


@pytest.mark.parametrize("rule", [masks.causal_mask_function, lambda b, h, q, k: (k <= q) | (k == 3 + b)])
def test_offsets_pack_a_batch_that_has_padding_or_a_function(rule, no_square_mask):
    real = torch.arange(6, device=DEVICE) >= torch.tensor([[0], [2]], device=DEVICE)
    request = {"batch_size": 2, "q_length": 6, "kv_length": 6, "mask_function": rule, "attention_mask": real}
    tensors, offsets = qkv(2, 6, 6), torch.tensor([0, 2, 6, 11, 12], device=DEVICE)
    document = torch.tensor([[0, 0, 1, 1, 1, 1], [2, 2, 2, 2, 2, 3]], device=DEVICE)[:, None, None]
    visible = (masks.eager_mask(**request, device=DEVICE) == 0) & (document == document.mT)
    out, _ = attend(LAYER, *tensors, make_mask(**request, device=DEVICE), cu_seq_lens_q=offsets)
    torch.testing.assert_close(out, by_hand(*tensors, visible))


def test_what_a_model_writes_to_its_mask_counts():
    mask, tensors = causal_mask(), qkv(2, 5, 5)
    mask[..., 3] = 0
    visible = torch.ones(5, 5, dtype=torch.bool, device=DEVICE).tril()
    visible[:, 3] = True
    torch.testing.assert_close(attend(LAYER, *tensors, mask.detach())[0], by_hand(*tensors, visible))


def test_a_model_with_attention_of_its_own_can_add_the_mask():
    config = transformers.BloomConfig(vocab_size=50, hidden_size=32, n_layer=1, n_head=2, initializer_range=0.2)
    model = transformers.AutoModel.from_config(config, attn_implementation="foveal").to(DEVICE).eval()
    assert_matches_eager(model, input_ids=tokens(), attention_mask=padding("right"))


@pytest.mark.parametrize("causal", [False, True])
def test_without_a_mask_the_flags_give_the_rule(causal):
    tensors = qkv(2, 4, 9)
    distance = torch.arange(5, 9, device=DEVICE)[:, None] - torch.arange(9, device=DEVICE)
    visible = (distance.abs() < 3) & ((distance >= 0) | (not causal))
    out, weights = attend(LAYER, *tensors, None, is_causal=causal, sliding_window=3)
    torch.testing.assert_close(out, by_hand(*tensors, visible))
    assert weights is None and out.is_contiguous()


def test_a_sink_for_each_query():
    tensors, sinks = qkv(2, 5, 5), torch.randn(2, 2, 5, 1, dtype=torch.float64, device=DEVICE)
    visible = torch.ones(5, 5, dtype=torch.bool, device=DEVICE).tril()
    torch.testing.assert_close(
        attend(LAYER, *tensors, causal_mask(), sinks=sinks)[0], by_hand(*tensors, visible, sinks)
    )


@pytest.mark.parametrize("heads", [(), (2,)])
def test_an_indexers_keys_join_the_mask(heads):
    tensors, indices = qkv(2, 5, 5), torch.randint(-1, 6, (2, *heads, 5, 3), device=DEVICE)
    indices[..., 0] = 0
    key = torch.arange(5, device=DEVICE)
    visible = (indices[..., None] == key).any(-2).view(2, -1, 5, 5) & (key <= key[:, None])
    torch.testing.assert_close(attend(LAYER, *tensors, causal_mask(), indices=indices)[0], by_hand(*tensors, visible))


@pytest.mark.parametrize("option", ["indices", "block_indices"])
def test_indices_that_cannot_be_read_are_refused(option):
    with pytest.raises(ValueError, match=option):
        attend(LAYER, *qkv(2, 5, 5), causal_mask(), **{option: torch.zeros(2, 4, 1, dtype=torch.int64)})
