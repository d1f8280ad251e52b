"""Serve a Llama-style model with continuous batching, chunked prefill, a paged cache and one CUDA graph.

    python examples/serve.py [--model NAME]    # pretrained: needs transformers, and downloads the model
    python examples/serve.py --random          # random weights and prompts: needs only torch

Every step has the same shapes: a fixed number of packed tokens, from a fixed number of sequences. What a step leaves
unused belongs to no sequence and has no slot. So one graph serves any mix of prompts and single tokens.
"""

import argparse
import itertools
import random
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import foveal

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Explain in one sentence why the sky is blue, so that a child of six can understand it.",
    "Name three fruits.",
    "Write a Python function that adds two numbers.",
]


class Llama(NamedTuple):
    """The weights have the names that transformers gives them."""

    weights: dict[str, Tensor]
    layers: int
    kv_heads: int
    dim: int
    rope_theta: float = 1e5
    eps: float = 1e-5


class Batch(NamedTuple):
    """A step's inputs."""

    tokens: Tensor  # (tokens,)
    positions: Tensor
    slots: Tensor
    cu_seqlens: Tensor  # (sequences + 1,)
    lengths: Tensor  # (sequences,), with this step's tokens
    page_table: Tensor  # (sequences, pages)


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the answer
    limit: int  # on their number
    cached: int = 0
    pages: list[int] = field(default_factory=list)


def next_tokens(model: Llama, caches: Tensor, batch: Batch) -> Tensor:
    """Run the model, and return the likeliest token after each sequence's last."""

    def norm(x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], model.weights[f"model.{name}.weight"], model.eps)

    def linear(x: Tensor, name: str) -> Tensor:
        return F.linear(x, model.weights[f"model.{name}.weight"])

    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    x = model.weights["model.embed_tokens.weight"][batch.tokens]
    frequencies = torch.pow(model.rope_theta, torch.arange(0, model.dim, 2, device=x.device) / -model.dim)
    angles = batch.positions[:, None, None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    pages = foveal.Paged(batch.page_table, batch.lengths, cu_seqlens_q=batch.cu_seqlens)
    for index, (k_cache, v_cache) in enumerate(caches):
        layer = f"layers.{index}"
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(y, f"{layer}.self_attn.{name}_proj").unflatten(1, (-1, model.dim)) for name in "qkv")
        foveal.write_cache(k_cache, v_cache, rotated(k), v, batch.slots)
        y = foveal.attention(rotated(q), k_cache, v_cache, sequences=pages, causal=True)
        x = x + linear(y.flatten(1), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        y = F.silu(linear(y, f"{layer}.mlp.gate_proj")) * linear(y, f"{layer}.mlp.up_proj")
        x = x + linear(y, f"{layer}.mlp.down_proj")
    return F.linear(norm(x[batch.cu_seqlens[1:] - 1], "norm"), model.weights["lm_head.weight"]).argmax(-1)


class Engine:
    """A step takes up to `tokens` tokens from up to `sequences` requests, each of which may grow to `length`."""

    def __init__(
        self, model: Llama, *, tokens: int, sequences: int, length: int, pages: int, page_size: int, graph: bool
    ) -> None:
        weight = model.weights["lm_head.weight"]
        self.model, self.page_size, self.free_pages = model, page_size, list(range(pages))
        self.max_tokens, self.max_sequences, self.max_pages = tokens, sequences, self.pages_for(length)
        self.caches = weight.new_empty(model.layers, 2, pages, page_size, model.kv_heads, model.dim)
        self.batch = Batch._make(tensor.to(weight.device) for tensor in self.batch_of({}))
        self.graph = torch.cuda.CUDAGraph() if graph else None
        self.sampled = next_tokens(model, self.caches, self.batch)  # This empty step compiles the kernels.
        if self.graph:
            with torch.cuda.graph(self.graph):
                self.sampled = next_tokens(model, self.caches, self.batch)

    def generate(self, prompts: list[list[int]], new_tokens: int, stop: int | None = None) -> list[list[int]]:
        """Answer each prompt greedily, up to the token `stop`."""
        requests = [Request(list(prompt), len(prompt) + new_tokens) for prompt in prompts]
        room = min(self.max_pages, len(self.free_pages)) * self.page_size
        if new_tokens < 1 or not all(request.tokens and request.limit <= room for request in requests):
            raise ValueError(f"a prompt and its answer must each have a token, and together at most {room}")
        waiting, running = deque(requests), []
        while waiting or running:
            while waiting and len(running) < self.max_sequences and self.reserve_pages(waiting[0]):
                running.append(waiting.popleft())
            chunks = self.schedule(running)
            for (request, count), token in zip(chunks.items(), self.step(chunks), strict=False):
                request.cached += count
                if request.cached == len(request.tokens):
                    request.tokens.append(token)
                    if token == stop or len(request.tokens) == request.limit:
                        running.remove(request)
                        self.free_pages += request.pages
        return [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def reserve_pages(self, request: Request) -> bool:
        """A request starts only once it has all its pages, so none is ever evicted."""
        if (needed := self.pages_for(request.limit)) <= len(self.free_pages):
            request.pages = [self.free_pages.pop() for _ in range(needed)]
        return bool(request.pages)

    def schedule(self, running: list[Request]) -> dict[Request, int]:
        """Share out a step's tokens by age. So decoding goes first, and a prompt's chunk takes what is left."""
        chunks, left = {}, self.max_tokens
        for request in running:
            if count := min(len(request.tokens) - request.cached, left):
                chunks[request], left = count, left - count
        return chunks

    def batch_of(self, chunks: dict[Request, int]) -> Batch:
        def padded(values: list[int], size: int, filler: int) -> list[int]:
            return values + [filler] * (size - len(values))

        new = [(one, at) for one, count in chunks.items() for at in range(one.cached, one.cached + count)]
        size, tables = self.page_size, [one.pages for one in chunks] + [[]] * (self.max_sequences - len(chunks))
        columns = (
            padded([one.tokens[at] for one, at in new], self.max_tokens, 0),
            padded([at for _, at in new], self.max_tokens, 0),
            padded([one.pages[at // size] * size + at % size for one, at in new], self.max_tokens, -1),
            padded([0, *itertools.accumulate(chunks.values())], self.max_sequences + 1, len(new)),
            padded([one.cached + count for one, count in chunks.items()], self.max_sequences, 0),
            [padded(pages, self.max_pages, 0) for pages in tables],
        )
        return Batch._make(torch.tensor(column, dtype=torch.int32) for column in columns)

    def step(self, chunks: dict[Request, int]) -> list[int]:
        for static, tensor in zip(self.batch, self.batch_of(chunks), strict=True):
            static.copy_(tensor, non_blocking=True)
        if self.graph:
            self.graph.replay()
        else:
            self.sampled = next_tokens(self.model, self.caches, self.batch)
        return self.sampled.tolist()


def from_transformers(model: torch.nn.Module) -> Llama:
    config, weights = model.config, model.state_dict()
    rope = config.rope_parameters
    if config.model_type != "llama" or rope["rope_type"] != "default" or any("bias" in name for name in weights):
        raise ValueError("this example runs only Llama models with plain rotary embeddings and no biases")
    shape = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
    return Llama(weights, *shape, rope["rope_theta"], config.rms_norm_eps)


def random_llama(
    device: str, dtype: torch.dtype, layers: int = 30, heads: int = 9, kv_heads: int = 3, vocabulary: int = 49152
) -> Llama:
    """By default it has the shape of SmolLM2-135M."""
    dim = 64
    width, kv_width, mlp_width = heads * dim, kv_heads * dim, heads * dim * 8 // 3
    of_layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (width, width)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (kv_width, width)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (mlp_width, width)),
        "mlp.down_proj": (width, mlp_width),
    }
    shapes = {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in of_layer.items()}
    shapes |= {"model.embed_tokens": (vocabulary, width), "model.norm": (width,), "lm_head": (vocabulary, width)}
    weights = {
        name: torch.randn(shape, device=device) * shape[1] ** -0.5 if shape[1:] else torch.ones(shape, device=device)
        for name, shape in shapes.items()
    }
    return Llama({f"{name}.weight": weight.to(dtype) for name, weight in weights.items()}, layers, kv_heads, dim)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOLLM, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument(
        "--random", action="store_true", help="use random weights, and prompts of up to --prompt tokens"
    )
    parser.add_argument("--prompt", type=int, default=1024 if on_gpu else 32)
    parser.add_argument("--requests", type=int, default=256 if on_gpu else 4)
    parser.add_argument("--new-tokens", type=int, default=128 if on_gpu else 32, help="in each answer, at most")
    parser.add_argument("--tokens", type=int, default=512 if on_gpu else 32, help="in each step")
    parser.add_argument("--sequences", type=int, default=64 if on_gpu else 4, help="in each step")
    parser.add_argument("--page-size", type=int, default=16)
    parser.add_argument("--eager", action="store_true", help="capture no CUDA graph")
    args = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)

    if args.random:
        model, tokenizer, rng = random_llama(device, dtype), None, random.Random(0)
        prompts = [rng.choices(range(49152), k=rng.randint(1, args.prompt)) for _ in range(args.requests)]
    else:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = from_transformers(AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device))
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        chats = [[{"role": "user", "content": QUESTIONS[i % len(QUESTIONS)]}] for i in range(args.requests)]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)

    length = max(map(len, prompts)) + args.new_tokens
    sizes = {"tokens": args.tokens, "sequences": args.sequences, "length": length, "page_size": args.page_size}
    pages = args.sequences * -(-length // args.page_size)
    engine = Engine(model, **sizes, pages=pages, graph=on_gpu and not args.eager)
    start = time.perf_counter()
    answers = engine.generate(prompts, args.new_tokens, tokenizer and tokenizer.eos_token_id)
    seconds = time.perf_counter() - start

    if tokenizer:
        for question, answer in zip(QUESTIONS, answers, strict=False):
            print(f"> {question}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    read, written = (sum(map(len, texts)) for texts in (prompts, answers))
    print(f"{len(prompts)} requests on {device} in {seconds:.2f} s: {read} tokens read, {written} written")
    print(f"{written / seconds:,.0f} tokens a second written, {(read + written) / seconds:,.0f} in all")


if __name__ == "__main__":
    main()
