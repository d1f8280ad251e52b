"""Train a small transformers Llama on packed documents, with its weights and each sequence split across the ranks.

    torchrun --nproc-per-node 2 examples/llama_fsdp.py [--attention ulysses] [--length 4096] [--steps 20]

FSDP shards the weights, and `foveal.distributed` attends across the shards of the sequence. The documents are lines of
alice.txt, read as bytes. Rank 0 also trains a copy by itself, with PyTorch's attention, and prints both losses.
With a GPU for each process it runs under bf16 autocast on NCCL, and otherwise in fp32 on gloo.
"""

import argparse
import copy
import itertools
import os
import random
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from foveal.distributed import Ring, ring_attention, ulysses_attention

ATTENTIONS = {"ring": ring_attention, "ulysses": ulysses_attention}
DOCUMENTS = [line for line in Path(__file__).with_name("alice.txt").read_bytes().splitlines() if line]
NO_LABEL = -100


class Batch(NamedTuple):
    """One sequence of documents. The tensors are `(1, length)`."""

    tokens: Tensor
    positions: Tensor  # in the token's document
    labels: Tensor  # Each is the next token. They are shifted here, since that token may go to another rank.
    cu_seqlens: list[int]


def packed_batch(seed: int, length: int, device: torch.device) -> Batch:
    rng, documents, left = random.Random(seed), [], length
    while left:
        documents.append(rng.choice(DOCUMENTS)[:left])
        left -= len(documents[-1])
    rows = (
        [token for document in documents for token in document],
        [position for document in documents for position in range(len(document))],
        [label for document in documents for label in (*document[1:], NO_LABEL)],
    )
    offsets = [0, *itertools.accumulate(map(len, documents))]
    return Batch(*(torch.tensor([row], device=device) for row in rows), offsets)


def use_attention(model: Any, name: str) -> None:
    """transformers makes no mask for an implementation of its user's, and hands it the model's extra keywords."""

    def attend(
        module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, ring: Ring, documents: list[int], **others: Any
    ) -> tuple[Tensor, None]:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        options = {"causal": True, "scale": others["scaling"], "dropout_p": others["dropout"]}
        return ATTENTIONS[name](q, k, v, ring, cu_seqlens=documents, **options), None

    transformers.AttentionInterface.register(name, attend)
    model.set_attn_implementation(name)


def summed_loss(model: Any, tokens: Tensor, positions: Tensor, labels: Tensor, **keywords: Any) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
        logits = model(input_ids=tokens, position_ids=positions, **keywords).logits
    return F.cross_entropy(logits[0].float(), labels[0], ignore_index=NO_LABEL, reduction="sum")


def update(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--attention", choices=ATTENTIONS, default="ring")
    parser.add_argument("--length", type=int, default=2048, help="tokens in the whole sequence")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    ranks = dist.get_world_size()
    mesh = init_device_mesh(device.type, (ranks,))
    ring = Ring(args.length, mesh)

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device)
    alone = copy.deepcopy(model)  # It finds the documents by their positions, and masks each from the others.
    use_attention(model, args.attention)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer, optimizer_alone = (torch.optim.AdamW(one.parameters(), lr=1e-3) for one in (model, alone))

    if dist.get_rank() == 0:
        print(f"step {f'{ranks} ranks':>12} {'one process':>12}")
    for step in range(args.steps):
        *tensors, offsets = batch = packed_batch(step, args.length, device)
        labelled = (batch.labels != NO_LABEL).sum()
        loss = summed_loss(model, *map(ring.shard, tensors), ring=ring, documents=offsets) / labelled
        update(optimizer, loss * ranks)  # FSDP takes the mean of the ranks' gradients, and their sum is wanted.
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0:
            update(optimizer_alone, loss_alone := summed_loss(alone, *tensors) / labelled)
            print(f"{step:>4} {total.item():12.6f} {loss_alone.item():12.6f}")
    dist.barrier()  # A rank that exits straight after a collective can abort in gloo.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
