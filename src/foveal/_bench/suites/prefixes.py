"""Prefixes that sequences share, in training and in decoding."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._attention import attention
from ..._attention.prefix_tree import PrefixTree
from .. import Case, Implementation, close
from ..attention import fa3_paged
from ..attention.peers import Attend, usual_implementations
from ..attention.shape import Shape
from ..case import TimedCall, required
from ..serving import Inputs, Step, decoding, ours, serving_case
from ..serving.flashinfer_peer import flashinfer_cascade
from . import suite
from .models import TOLERANCE

VOCABULARY = 32000


class Groups(NamedTuple):
    prompts: int
    prompt_length: int
    completions: int  # of each prompt
    completion_length: int

    @property
    def label(self) -> str:
        return f"{self.prompts} x {self.completions} completions of {self.completion_length} on {self.prompt_length}"

    def tokens(self, device: torch.device) -> Tensor:
        prompts = torch.randint(VOCABULARY, (self.prompts, self.prompt_length), device=device)
        completions = torch.randint(
            VOCABULARY, (self.prompts * self.completions, self.completion_length), device=device
        )
        return torch.cat([prompts.repeat_interleave(self.completions, 0), completions], 1)


GROUPS = [Groups(1, 4096, 8, 512), Groups(4, 1024, 8, 1024), Groups(1, 16384, 4, 256), Groups(16, 512, 2, 256)]


@suite("prefix-tree")
def tree_cases(device: torch.device) -> Iterator[Case]:
    """Training on a PrefixTree, beside the same rows one by one."""
    for groups in GROUPS:
        yield Case(groups.label, partial(_attention, groups, device), group="attention, both passes", timing="events")
    for groups in GROUPS[:2]:
        step, check = partial(_training_step, groups, device), partial(close, tolerance=TOLERANCE)
        yield Case(groups.label, step, group="4 layers of Llama 8B, a training step", timing="wall", check=check)


def _attention(groups: Groups, device: torch.device) -> dict[str, TimedCall | Implementation]:
    tree = PrefixTree(groups.tokens(device))
    shape = Shape(1, tree.input_ids.shape[1], 32, 128, kv_heads=8)
    inputs, dout = shape.inputs(device), shape.incoming(device)

    def both_passes(attend: Attend, inputs: list[Tensor], dout: Tensor) -> TimedCall:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return lambda: torch.autograd.grad(attend(*leaves, causal=True), leaves, dout)

    def on_rows(attend: Attend) -> Implementation:
        # Only a node's first row gets its gradient, so that the rows' gradients add up to the tree's.
        rows = [tree.unpack(tensor) for tensor in inputs]
        prepare = partial(both_passes, attend, rows, _adjoint(tree.pack, rows[0], dout))
        return Implementation(prepare, lambda found: tuple(map(partial(_adjoint, tree.unpack), inputs, found)))

    peers = {name: on_rows(attend) for name, attend in usual_implementations(device).items() if name != "foveal"}
    return {"foveal": both_passes(partial(attention, sequences=tree), inputs, dout), **peers}


def _adjoint(linear: Any, like: Tensor, gradient: Tensor) -> Tensor:
    return torch.func.vjp(linear, like.float())[1](gradient.float())[0].to(like.dtype)


def _training_step(groups: Groups, device: torch.device, width: int = 4096) -> dict[str, TimedCall]:
    transformers = required("transformers")
    required("foveal.integrations.transformers").register()
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": max(width // 512, 1)}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=width, intermediate_size=width * 7 // 2, num_hidden_layers=4, **heads
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    # With a rate of zero a step does all its work, and both sides keep the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    ids, last = groups.tokens(device), slice(-groups.completion_length - 1, -1)

    def step(implementation: str) -> tuple[Tensor, Tensor]:
        model.set_attn_implementation(implementation)
        optimizer.zero_grad()
        if implementation == "foveal":
            tree = PrefixTree(ids)
            states = model.model(**tree.model_inputs).last_hidden_state[0, tree.node_ids[:, last]]
        else:
            states = model.model(ids, use_cache=False).last_hidden_state[:, last]
        loss = torch.nn.functional.cross_entropy(
            model.lm_head(states).flatten(0, 1), ids[:, last.start + 1 :].flatten()
        )
        loss.backward()
        optimizer.step()
        return loss.detach(), model.model.layers[0].self_attn.v_proj.weight.grad

    return {"foveal": partial(step, "foveal"), "transformers' sdpa": partial(step, "sdpa")}


class Sharing(NamedTuple):
    groups: int
    group: int  # sequences
    shared_keys: int
    own_keys: int

    @property
    def step(self) -> Step:
        name = f"{self.groups} x {self.group} that share {self.shared_keys:,} keys, and have {self.own_keys:,} more"
        return Step(name, decoding([self.shared_keys + self.own_keys] * self.groups * self.group))

    def inputs(self, step: Step, device: torch.device) -> Inputs:
        inputs, pages = Inputs.random(step, device), self.shared_keys // step.page_size
        prefixes = inputs.page_table.unflatten(0, (self.groups, self.group))[..., :pages]
        prefixes.copy_(prefixes[:, :1].clone())
        return inputs


SHARINGS = {
    "shared": [
        Sharing(1, 64, 8192, 256),
        Sharing(4, 16, 8192, 256),
        Sharing(8, 16, 6144, 1000),
        Sharing(2, 64, 16384, 100),
    ],
    "too little or nothing shared": [Sharing(1, 16, 2048, 512), Sharing(2, 32, 512, 4096), Sharing(64, 1, 4096, 256)],
}


@suite("shared-pages")
def shared_pages_cases(device: torch.device) -> Iterator[Case]:
    """Decoding sequences that share pages. Only FlashInfer's cascade is told which."""
    for group, sharings in SHARINGS.items():
        for sharing in sharings:
            cascade = partial(flashinfer_cascade, group=sharing.group, shared_keys=sharing.shared_keys)
            prepares: dict[str, Any] = {
                "foveal": ours,
                "FlashAttention-3": _flash_attention_3,
                "FlashInfer's cascade": cascade,
            }
            yield serving_case(sharing.step, prepares, device, sharing.inputs, group=group)


def _flash_attention_3(inputs: Inputs) -> TimedCall:
    return partial(fa3_paged, inputs.q, inputs.k, inputs.v, inputs.sequences, 0)
