"""Score and mask functions and block masks, in the Hopper kernels and in the portable ones."""

import torch

from foveal._attention.backends import TRITON
from foveal._attention.mods.api import Blocks, traced
from foveal._attention.options import normalise
from foveal._attention.problem import BackwardInputs
from foveal._runtime import plan_for

from .attention import integers, plans_of
from .cards import CARDS, EVERY_KERNEL, meta
from .plans_hopper import checked_plans


def plans():
    q, table, documents = meta(4, 4096, 8, 128), meta(8, 8192, dtype=torch.float32), integers(4, 4096)

    def score_mod(score, b, h, i, j):
        return score + table[h, i - j]

    def mask_mod(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & (j // 48 <= i // 48)

    lists = (integers(4, 1, 32), integers(4, 1, 32, 32)) * 2
    blocks = Blocks(lists, (128, 128), (4096, 4096), traced("mask_mod", mask_mod, q.device))
    if EVERY_KERNEL:
        yield from checked_plans("a block mask and a score function", q, q, q, score_mod=score_mod, block_mask=blocks)

    small, lse = meta(4, 4096, 8, 32), meta(4, 8, 4096, dtype=torch.float32)
    yield from plans_of("triton", CARDS[80], small, small, small, backward=False, mask_mod=mask_mod)
    arguments = *normalise(small, small, small, score_mod=score_mod), BackwardInputs(small, None, small, lse, None)
    yield (
        "captured gradient",
        plan_for(CARDS[80], TRITON.function("captured_backward"), *arguments, (0,), [table], False),
    )
