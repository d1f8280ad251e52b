"""For `foveal run`: small models with FlashAttention 2, 3 and 4, held to the accuracy rule against eager attention."""

import copy

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MistralConfig, modeling_flash_attention_utils
from transformers.utils import import_utils

from foveal.testing import assert_accurate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"vocab_size": 99, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}


def pretend_there_is_a_gpu():
    """transformers takes FlashAttention only where there is one. Its probes of the packages stay as they are."""
    import_utils.is_torch_cuda_available = lambda: True
    import_utils.is_flash_attn_2_available.cache_clear()
    import_utils.is_flash_attn_3_available.cache_clear()
    import_utils.is_flash_attn_4_available.cache_clear()
    for entry in modeling_flash_attention_utils.FLASH_ATTENTION_COMPATIBILITY_MATRIX.values():
        entry.pop("cuda_min_major_version", None)


def training_step(model, tokens, mask):
    model.zero_grad()
    logits = model(tokens, attention_mask=mask).logits[mask.bool()]
    logits.float().square().sum().backward()
    attention = model.model.layers[0].self_attn
    return logits, *(projection.weight.grad for projection in (attention.q_proj, attention.k_proj, attention.v_proj))


@torch.no_grad()
def decoding_step(model, tokens, mask):
    cache = model(tokens[:, :-1], attention_mask=mask[:, :-1]).past_key_values
    return (model(tokens[:, -1:], attention_mask=mask, past_key_values=cache).logits,)


def check(config, implementation, steps):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation, dtype=torch.bfloat16).to(
        DEVICE
    )
    plain = copy.deepcopy(model)
    plain.set_attn_implementation("eager")
    exact = copy.deepcopy(plain).float()
    tokens = torch.randint(1, 99, (2, 40), device=DEVICE)
    for padding in (0, 9):
        mask = (torch.arange(40) >= torch.tensor([[padding], [0]])).long().to(DEVICE)
        for step in steps:
            for results in zip(*(step(one, tokens, mask) for one in (model, exact, plain)), strict=True):
                assert_accurate(*results, name=f"{config.model_type}, {step.__name__}, padding {padding}")
    print(config.model_type, implementation, modeling_flash_attention_utils._flash_fn.__module__, flush=True)


if DEVICE == "cpu":
    pretend_there_is_a_gpu()
check(LlamaConfig(**SIZES), "flash_attention_2", (training_step, decoding_step))
check(MistralConfig(**SIZES, sliding_window=16), "flash_attention_2", (training_step,))
check(LlamaConfig(**SIZES), "flash_attention_3", (training_step, decoding_step))
check(MistralConfig(**SIZES, sliding_window=16), "flash_attention_4", (training_step,))
