"""Time a training step of a Llama-style model in transformers, with "foveal" beside "sdpa".

    python examples/llama_training_step.py [--size 1b 8b] [--length 8192] [--layers 4] [--json FILE]

A step is the forward pass, the backward pass and AdamW, in bf16, with random weights and tokens. It is timed on one
full sequence, and on four that are padded on the right. Without a GPU, the model and the length are tiny.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import foveal

IMPLEMENTATIONS = ("foveal", "sdpa")
VOCABULARY = 32_000
# Width, MLP width, heads and key/value heads. The first two are the layers of Llama 3.2 1B and Llama 3.1 8B.
SIZES = {"1b": (2048, 8192, 32, 8), "8b": (4096, 14336, 32, 8), "tiny": (64, 128, 4, 2)}
BATCHES = {"full": [1.0], "padded": [1.0, 0.75, 0.5, 0.25]}  # the share of each row that is real
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def build_model(size: str, layers: int) -> Any:
    width, mlp_width, heads, kv_heads = SIZES[size]
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        use_cache=False,
    )
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def build_batch(shares: list[float], length: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(VOCABULARY, (len(shares), length), device=DEVICE)
    real = torch.arange(length, device=DEVICE) < length * torch.tensor(shares, device=DEVICE)[:, None]
    return {"input_ids": tokens, "attention_mask": real, "labels": tokens.masked_fill(~real, -100)}


def gradient_difference(model: Any, batch: dict[str, torch.Tensor]) -> float:
    """How far apart the two put the gradient of the first layer's queries, which has been through every layer."""
    weight = model.model.layers[0].self_attn.q_proj.weight
    gradients = []
    for implementation in IMPLEMENTATIONS:
        model.set_attn_implementation(implementation)
        gradients.append(torch.autograd.grad(model(**batch).loss, weight)[0].float())
    return float((gradients[0] - gradients[1]).norm() / gradients[1].norm())


def timed_step(model: Any, optimizer: torch.optim.Optimizer, batch: dict[str, torch.Tensor]) -> float:
    device = torch.get_device_module(DEVICE)
    device.synchronize()
    start = time.perf_counter()
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    device.synchronize()
    return time.perf_counter() - start


def time_interleaved(model: Any, batch: dict[str, torch.Tensor], turns: int) -> dict[str, float]:
    """Median milliseconds. The two take turns, and the first turn only warms up."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    seconds: dict[str, list[float]] = {implementation: [] for implementation in IMPLEMENTATIONS}
    for _ in range(1 + turns):
        for implementation in IMPLEMENTATIONS:
            model.set_attn_implementation(implementation)
            seconds[implementation].append(timed_step(model, optimizer, batch))
    return {implementation: 1e3 * statistics.median(times[1:]) for implementation, times in seconds.items()}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", nargs="+", choices=SIZES, default=["1b", "8b"] if on_gpu else ["tiny"])
    parser.add_argument("--length", type=positive, default=8192 if on_gpu else 64, help="tokens in a row")
    parser.add_argument("--layers", type=positive, default=4)
    parser.add_argument("--turns", type=positive, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this new file")
    args = parser.parse_args()
    if args.json and (args.json.exists() or not args.json.parent.is_dir()):
        parser.error(f"--json needs a new file in a folder that exists, got {args.json}")

    foveal.integrations.transformers.register()
    torch.manual_seed(0)
    card = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{card}, {args.layers} layers, rows of {args.length} tokens")
    print(f"{'size':6}{'batch':8}{'foveal ms':>10}{'sdpa ms':>10}{'speed-up':>10}{'gradients differ by':>21}")
    results = []
    for size in args.size:
        model = build_model(size, args.layers)
        for name, shares in BATCHES.items():
            batch = build_batch(shares, args.length)
            difference = gradient_difference(model, batch)
            if not difference < 0.1:  # rounding to bf16 comes to a few hundredths
                raise SystemExit(f"{size}, {name}: the gradients differ by {difference:.1%}")
            times = time_interleaved(model, batch, args.turns)
            ours, theirs = times["foveal"], times["sdpa"]
            print(f"{size:6}{name:8}{ours:10.1f}{theirs:10.1f}{theirs / ours:10.2f}{difference:21.1%}", flush=True)
            results.append({"size": size, "batch": name, "milliseconds": times, "gradient_difference": difference})
    if args.json:
        versions = {module.__name__: str(module.__version__) for module in (foveal, torch, transformers)}
        setting = {"device": card, "versions": versions, "layers": args.layers, "length": args.length}
        args.json.write_text(json.dumps(setting | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
