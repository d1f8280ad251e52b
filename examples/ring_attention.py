"""Causal attention over one long sequence, split across processes, checked against the same on one.

    torchrun --nproc-per-node 2 examples/ring_attention.py --length 8192

With a GPU for each process it runs in bf16 on NCCL, and otherwise in fp32 on gloo.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist

import foveal
from foveal.distributed import Ring, ring_attention

HEADS, KV_HEADS, DIM = 8, 2, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=4096, help="tokens in the whole sequence")
    length = parser.parse_args().length
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")

    # Every rank draws the same whole tensors, for the check. A model would shard its token ids, and never hold these.
    torch.manual_seed(0)
    like = {"device": "cuda", "dtype": torch.bfloat16} if on_gpus else {}
    q, k, v, dout = (torch.randn(1, length, heads, DIM, **like) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS))

    ring = Ring(length)
    shards = [ring.shard(tensor).requires_grad_() for tensor in (q, k, v)]
    for _ in range(2):  # the first time compiles the kernels
        dist.barrier()
        start = time.perf_counter()
        out = ring_attention(*shards, ring, causal=True)
        gradients = torch.autograd.grad(out, shards, ring.shard(dout))
        if on_gpus:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    gathered = [ring.gather(tensor.detach()) for tensor in (out, *gradients)]

    if dist.get_rank() == 0:
        print(f"{length} tokens on {dist.get_world_size()} ranks: forward and backward in {1e3 * seconds:.1f} ms")
        whole = foveal.attention(q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), causal=True)
        expected = whole.detach(), *torch.autograd.grad(whole, (q, k, v), dout)
        for name, got, want in zip(("out", "dq", "dk", "dv"), gathered, expected, strict=True):
            print(f"{name:>3}: relative error {(got - want).norm() / want.norm():.1e}")
    dist.barrier()  # A rank that exits straight after a collective can abort in gloo.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
