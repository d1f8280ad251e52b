"""`generate_batch` must write what eager attention writes for each prompt alone."""

import inspect

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers.generation.continuous_batching import initialization  # noqa: E402

from foveal.integrations.transformers import _batching  # noqa: E402

from .models import DEVICE, small, tokens, with_eager_attention  # noqa: E402

NEW_TOKENS = 9
PAGE_SIZE = (
    "page_size" if "page_size" in inspect.signature(transformers.ContinuousBatchingConfig).parameters else "block_size"
)


@pytest.fixture
def paged_calls(monkeypatch):
    """The page table of each call that decodes in place."""

    def record(*tensors, **options):
        recorded.append(options["page_table"])
        return attention_with_cache(*tensors, **options)

    recorded, attention_with_cache = [], _batching.attention_with_cache
    monkeypatch.setattr(_batching, "attention_with_cache", record)
    return recorded


def alone(model, prompt):
    """The greedy tokens, and their log-probabilities."""
    ids, scores = torch.tensor([prompt], device=DEVICE), []
    for _ in range(NEW_TOKENS):
        score, token = model(ids).logits[:, -1:].log_softmax(-1).max(-1)
        ids, scores = torch.cat([ids, token], 1), [*scores, score.item()]
    return ids[0, len(prompt) :].tolist(), scores


@torch.no_grad()
def assert_batch_matches_eager(model, **options):
    """The longest prompt is fed in chunks, beside other requests' decoding steps."""
    prompts = [tokens(1, length)[0].tolist() for length in (3, 21, 1, 10)]
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    options |= {PAGE_SIZE: 4, "num_blocks": 128, "max_batch_tokens": 16, "return_logprobs": True}
    results = model.generate_batch(prompts, generation, transformers.ContinuousBatchingConfig(**options))
    assert model.config._attn_implementation == "foveal"
    assert [result.prompt_ids for result in results.values()] == prompts
    eager = with_eager_attention(model)
    for result, prompt in zip(results.values(), prompts, strict=True):
        expected, scores = alone(eager, prompt)
        assert result.generated_tokens == expected, result.error
        assert result.logprobs == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_over_gathered_keys(kind, no_square_mask, paged_calls):
    assert_batch_matches_eager(small(kind, transformers.AutoModelForCausalLM), max_blocks_per_request=0)
    assert not paged_calls


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_over_pages(kind, paged_calls, monkeypatch):
    """transformers has no block tables for sliding windows, and makes them only where it finds an accelerator."""
    monkeypatch.setattr(initialization, "is_torch_xpu_available", lambda: True)
    model = small(kind, transformers.AutoModelForCausalLM, layer_types=["full_attention"] * 2)
    assert_batch_matches_eager(model)
    assert paged_calls


def test_a_row_that_pads_the_batch_writes_nothing():
    """A CUDA graph's batch is padded with empty requests that have no pages."""
    q, k, v = torch.randn(3, 1, 2, 2, 16, device=DEVICE)
    k_cache, v_cache = before = torch.randn(2, 3, 4, 2, 16, device=DEVICE)
    expected = before.clone()
    expected[:, 1, 0] = torch.stack([k[0, :, 0], v[0, :, 0]])
    table, offsets = torch.tensor([[1], [-1]], device=DEVICE), torch.tensor([0, 1, 1], device=DEVICE)
    layout = {"k_cache": k_cache, "v_cache": v_cache, "block_table": table, "cu_seq_lens_k": offsets}
    out = _batching._decode(q, k, v, **layout, sliding_window=None, scaling=None)
    torch.testing.assert_close(out[0, 0], v[0, :, 0])
    assert torch.equal(before, expected) and out.isfinite().all()


@pytest.mark.gpu
def test_a_gpu_uses_pages_by_default(paged_calls):
    assert_batch_matches_eager(small("llama", transformers.AutoModelForCausalLM))
    assert paged_calls


def test_other_implementations_are_left_alone(calls):
    model = with_eager_attention(small("llama", transformers.AutoModelForCausalLM))
    generation = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16)
    (result,) = model.generate_batch([[1, 2, 3]], generation, batching).values()
    assert len(result.generated_tokens) == 2 and not calls
