"""What `FlopCounterMode` counts, and which operator a checkpointing policy lists."""

import functools
import subprocess
import sys

import torch
from torch.utils import flop_counter
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import foveal
from foveal import sparse
from foveal.testing import offsets_of, random_qkv


def counted(function, *args, **options):
    with flop_counter.FlopCounterMode(display=False) as counter:
        function(*args, **options)
    return counter.get_total_flops()


def inputs():
    return [tensor.requires_grad_() for tensor in random_qkv(2, 5, 7, 4, 8, kv_heads=2, v_dim=16, dtype=torch.float32)]


SHAPES = (2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 16)
FORWARD = flop_counter.sdpa_flop_count(*SHAPES)
BACKWARD = flop_counter.sdpa_backward_flop_count((2, 4, 5, 16), *SHAPES)


def test_attention_counts_as_pytorchs_does():
    q, k, v = inputs()
    assert counted(foveal.attention, q, k, v, causal=True) == FORWARD
    assert counted(foveal.attention(q, k, v).sum().backward) == BACKWARD
    assert counted(torch.func.jvp, foveal.attention, (q, k, v), (q, k, v)) == 3 * FORWARD
    (dq,) = torch.autograd.grad(foveal.attention(q, k, v).sum(), q, create_graph=True)
    assert counted(dq.sum().backward) == 3 * FORWARD + 2 * (2 * 4 * 5 * 7) * (7 * 8 + 3 * 16)
    with torch.no_grad():
        assert counted(foveal.attention_with_cache, q, k, v, 2, k=k[:, :5].clone(), v=v[:, :5].clone()) == FORWARD


def test_packed_sequences_count_by_their_lengths():
    q = torch.randn(10, 2, 8)
    assert counted(foveal.attention, q, q, q, sequences=foveal.Packed(offsets_of([3, 7]))) == 4 * 2 * (9 + 49) * 8


def test_a_full_pattern_counts_as_dense_matrices_do():
    (q, k, v), pattern = inputs(), sparse.Pattern.from_mask(torch.ones(5, 7, dtype=torch.bool))
    assert counted(lambda: sparse.attention(q, k, v, pattern).sum().backward()) == FORWARD + BACKWARD
    a, b, c = (tensor[:, :, 0] for tensor in (q, k, v))
    assert counted(lambda: sparse.spmm(sparse.sddmm(a, b, pattern), pattern, c)) == counted(lambda: a @ b.mT @ c)


def test_the_counter_may_be_imported_after_foveal():
    """In this process it may have come first."""
    code = """
import sys, torch, foveal
assert "triton" not in sys.modules
from torch.utils.flop_counter import flop_registry
assert torch.ops.foveal.attention in flop_registry
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_checkpointing_policy_can_keep_attention():
    def gradients(operators):
        torch.manual_seed(0)
        policy = functools.partial(create_selective_checkpoint_contexts, operators)
        out = checkpoint(lambda: foveal.attention(*qkv, dropout_p=0.3).sin(), use_reentrant=False, context_fn=policy)
        with flop_counter.FlopCounterMode(display=False) as counter:
            found = torch.autograd.grad(out.sum(), qkv)
        return found, counter.get_total_flops()

    qkv = inputs()
    (kept, flops), (recomputed, more_flops) = gradients([torch.ops.foveal.attention.default]), gradients([])
    torch.testing.assert_close(kept, recomputed)
    assert (flops, more_flops) == (BACKWARD, FORWARD + BACKWARD)
