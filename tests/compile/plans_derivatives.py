"""The kernels of attention's forward mode and second derivatives."""

import torch

import foveal

from .attention import every_feature, higher_order_plans_of, integers
from .cards import CARDS, FULL, meta, registers_and_spills

SPILLS = {"jvp": 64, "hvp": 512}  # bytes


def plans():
    small = meta(1, 256, 2, 32)
    for name, plan in higher_order_plans_of(CARDS[90], small, small, small, bias=meta(2, 256, 256), causal=True):
        yield f"a bias, {name}, sm_90", plan
    if not FULL:
        return
    tokens, everything = meta(512, 4, 32), {"sequences": foveal.Packed(integers(4)), **every_feature(4, 512)}
    table = meta(4, 512, dtype=torch.float32)
    everything["score_mod"] = lambda score, b, h, i, j: (score * table[h, j]).tanh()
    everything["mask_mod"] = lambda b, h, i, j: i // 48 >= j // 48
    q, wide, exact = meta(2, 1024, 4, 128), meta(1, 256, 2, 256), meta(1, 256, 2, 64, dtype=torch.float32)
    for capability in 80, 90:
        for name, plan in higher_order_plans_of(CARDS[capability], q, q, q, causal=True):
            yield f"causal, {name}, sm_{capability}", plan
            assert max(registers_and_spills(binary)[1] for binary in plan.compile()) <= SPILLS[name]
    for label, capability, x, options in (
        ("every feature", 80, tokens, everything),
        ("every feature", 90, tokens, everything),
        ("dim 256", 86, wide, {}),
        ("fp32", 86, exact, {}),
        ("causal", 100, q, {"causal": True}),
        ("causal", 120, q, {"causal": True}),
    ):
        for name, plan in higher_order_plans_of(CARDS[capability], x, x, x, **options):
            yield f"{label}, {name}, sm_{capability}", plan
