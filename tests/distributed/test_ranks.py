"""Start the ranks that run the checks."""

import os

import pytest
import torch
import torch.distributed as dist

from foveal.distributed import Ring, ring_attention, ulysses_attention

from . import checks_dtensor, checks_groups, checks_ring, checks_ulysses
from .ranks import check, needs_gloo, spawn, torchrun

pytestmark = needs_gloo


def test_on_four_ranks_and_their_subgroups(tmp_path):
    spawn(4, [*checks_ring.CHECKS, *checks_ulysses.CHECKS, *checks_groups.CHECKS, *checks_dtensor.CHECKS], tmp_path)


def on_one_gpu():
    torch.manual_seed(0)
    offsets, like = [0, 130, 131, 870, 1001], {"dtype": torch.bfloat16, "device": "cuda", "dims": (128, 128)}
    local = {"window": (300, 280), "sink_tokens": 4, "sink_logits": torch.randn(4, device="cuda")}
    for function in ring_attention, ulysses_attention:
        for causal in False, True:
            check(function, 1001, causal=causal, **like)
        for cu_seqlens in offsets, torch.tensor(offsets, device="cuda"):
            check(function, 1001, cu_seqlens=cu_seqlens, causal=True, **like)
            check(function, 1001, cu_seqlens=cu_seqlens, **local, **like)
        check(function, 1001, chunk=400, alibi_slopes=torch.rand(4, device="cuda") / 16, dropout_p=0.1, **like)


def without_waiting():
    ring, offsets = Ring(1001), torch.tensor([0, 130, 870, 1001], device="cuda")
    x = torch.randn(1001, 4, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    for mode in "default", "error":  # The first calls compile.
        torch.cuda.set_sync_debug_mode(mode)
        for function in ring_attention, ulysses_attention:
            function(x, x, x, ring, cu_seqlens=offsets, causal=True, window=(300, None), sink_tokens=4).sum().backward()
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_on_two_ranks_that_share_a_gpu(tmp_path):
    spawn(2, [on_one_gpu], tmp_path, "cpu:gloo,cuda:gloo")


@pytest.mark.gpu
@pytest.mark.skipif(not (dist.is_available() and dist.is_nccl_available()), reason="needs NCCL")
def test_on_nccl_with_one_rank(tmp_path):
    spawn(1, [on_one_gpu, without_waiting], tmp_path, "nccl")


def test_the_ring_example():
    printed = torchrun("ring_attention.py", "--length", "250")
    assert "250 tokens on 2 ranks" in printed
    errors = [float(line.split()[-1]) for line in printed.splitlines() if "relative error" in line]
    assert len(errors) == 4 and max(errors) < 1e-5


@pytest.mark.parametrize("attention", ["ring", "ulysses"] if os.environ.get("FOVEAL_TEST_FULL") == "1" else ["ring"])
def test_llama_under_fsdp_follows_one_process(attention):
    pytest.importorskip("transformers")
    printed = torchrun("llama_fsdp.py", "--attention", attention, "--length", "301", "--steps", "8")
    losses = [tuple(map(float, line.split()[1:])) for line in printed.splitlines() if line.split()[0].isdigit()]
    sharded, alone = zip(*losses, strict=True)
    assert len(sharded) == 8 and sharded[-1] < sharded[0] - 1
    assert sharded == pytest.approx(alone, abs=2e-5)
