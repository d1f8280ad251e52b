"""Small models with random weights, and the comparison of foveal with eager attention inside them."""

import copy

import torch
import transformers

import foveal

foveal.integrations.transformers.register()

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTH = 24
WINDOW = 7

# The weights are large enough for attention to be far from uniform, so that a wrong mask or cap shows.
ENCODER = {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
DECODER = ENCODER | {
    "vocab_size": 50,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "eos_token_id": None,
}
WINDOWED = DECODER | {"sliding_window": WINDOW}
CONFIGS = {
    "llama": DECODER,
    "mistral": WINDOWED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 20},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
    "llama4_text": DECODER | {"attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 32},
    "bert": ENCODER | {"vocab_size": 50},
    "modernbert": ENCODER | {"vocab_size": 50, "local_attention": 2 * WINDOW, "pad_token_id": 0},
    "vit": ENCODER | {"image_size": 20, "patch_size": 4},
    "t5": {"vocab_size": 50, "d_model": 64, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 4},
}
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss", "llama4_text"]


def small(kind, auto=transformers.AutoModel, **changes):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    return auto.from_config(config, attn_implementation="foveal").to(DEVICE).eval()


def with_eager_attention(model):
    eager = type(model)._from_config(copy.deepcopy(model.config), attn_implementation="eager")
    eager.load_state_dict(model.state_dict())
    return eager.to(DEVICE, model.dtype).train(model.training)


def tokens(batch=3, length=LENGTH):
    return torch.randint(1, 50, (batch, length), device=DEVICE)


def packed_positions(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows]).to(DEVICE)


def padding(kind):
    """For three rows, of which the first is full."""
    mask = torch.ones(3, LENGTH, dtype=torch.int64, device=DEVICE)
    if kind in ("left", "both"):
        mask[1, :3] = mask[2, :10] = 0
    if kind in ("right", "both"):
        mask[1, -5:] = mask[2, -2:] = 0
    if kind == "within":
        mask[1, 4:9] = mask[2, 1::3] = 0
    return mask


def outputs_and_gradients(model, inputs, rows=None):
    """Of the hidden states in `rows`, and of all parameters as one vector."""
    states = model(**inputs).last_hidden_state
    states = states if rows is None else states[rows]
    incoming = torch.randn(states.shape, generator=torch.Generator().manual_seed(1)).to(states)
    model.zero_grad()
    states.backward(incoming)
    return states.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_same_results(actual, expected):
    """In fp32, whose rounding comes to about 1e-6 in these models. One wrong key in one row comes to about 1e-2."""
    for name, ours, theirs in zip(("outputs", "gradients"), actual, expected, strict=True):
        assert error(ours, theirs) < 2e-5, name


def assert_matches_eager(model, rows=None, **inputs):
    expected = outputs_and_gradients(with_eager_attention(model), inputs, rows)
    assert_same_results(outputs_and_gradients(model, inputs, rows), expected)
