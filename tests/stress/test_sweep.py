"""A seeded random sweep over every operator, with all the memory that it does not own full of NaN.

With FOVEAL_TEST_FULL=1 it has over 10,000 cases on a GPU. Those of one family share their kernels.
"""

import math
import random
from dataclasses import replace

import pytest
import torch

from ..attention.cases import BF16, CHOSEN, FP16, FP32, PLAIN, VARIANTS, WIDE_HEADS, Variant
from ..attention.targets import CPU, FULL, GLUON, HOPPER, SERVING, SHORT, TRITON, poisoned_allocations
from ..attention.test_derivatives import FOR_HOPPER
from ..attention.test_serving import CACHES
from . import draws

SEEDS = range(105 if FULL else 1)
# One variant for each dtype. All but the last have their kernels compiled for the short rows already.
LONG_ROWS = (
    *(variant for variant in VARIANTS if variant.name in ("causal64", "plain192", "fp8", "fp8cache")),
    Variant("plain_fp32", FP32, 64),
)
SHORT_VARIANTS = (
    Variant("swin", BF16, 32, "dense", "bias", group=1),
    Variant("sentences", FP16, 40, "packed", "causal window sink_logits"),
    Variant("tables", FP32, 136, "padded", "softcap", v_dim=64),
)
ORDERED = (
    Variant("ordered64", FP16, 64, "padded", "causal deterministic"),
    Variant("ordered128", BF16, 128, "dense", "causal sink_logits deterministic"),
)
SETTINGS = {
    draws.cache: [(FP16, 64, 0, "halves"), (BF16, 128, 0, ""), (BF16, 64, 16, "interleaved"), (FP16, 32, 3, "")],
    draws.merge: [(FP16, 64, 3), (BF16, 128, 2), (FP32, 24, 5), (BF16, 64, 0), (FP32, 7, 0)],
    draws.softmax: [
        (FP16, 16, True, True),
        (BF16, 128, False, True),
        (BF16, 1024, True, False),
        (FP32, 256, True, True),
        (FP16, 40_000, False, False),
    ],
    draws.sddmm: [(FP32, 32, "gather"), (FP32, 48, "tiles"), (BF16, 64, "tiles"), (FP16, 7, None)],
    draws.spmm: [(FP32, 32), (BF16, 80)],
    draws.sparse_softmax: [(FP32,), (FP16,)],
    draws.sparse_attention: [(BF16, 64, "gather"), (FP16, 32, "tiles"), (FP32, 16, None)],
}


def _families():
    for variant in VARIANTS:
        for target in (*[GLUON] * variant.suits(GLUON), TRITON, *[CPU] * (variant not in PLAIN)):
            yield f"{target.name}-{variant.name}", draws.attention, target, (variant,)
    for target in GLUON, TRITON:
        for name, dim in ("documents", 64), ("2d", 128), ("dilated", 32):
            yield f"{target.name}-{name}", draws.functions, target, (name, dim)
        for variant in FOR_HOPPER:
            yield f"{target.name}-derivatives-{variant.name}", draws.derivatives, target, (variant,)
    for variant in CHOSEN:
        for target in TRITON, *[CPU] * (variant.group <= 16), *[HOPPER] * (variant.name in ("latent", "same512")):
            yield f"{target.name}-chosen-{variant.name}", draws.chosen_keys, target, (variant,)
    for target in SERVING:
        for name, model in CACHES.items():
            yield f"{target.name}-serving-{name}", draws.serving_step, target, (model,)
        yield f"{target.name}-batch-invariant", draws.serving_step, target, (CACHES["gathered"], True)
        yield f"{target.name}-shared-pages", draws.shared_pages, target, ()
    for variant in WIDE_HEADS:
        for target in TRITON, *[HOPPER] * (variant.name in ("wide512", "wide_packed")):
            yield f"{target.name}-{variant.name}", draws.attention, target, (variant,)
    for variant in SHORT_VARIANTS:
        yield f"{SHORT.name}-{variant.name}", draws.short_sequences, SHORT, (variant,)
    for variant in ORDERED:
        yield f"{HOPPER.name}-{variant.name}", draws.ordered_dq, HOPPER, (variant,)
    for target in GLUON, TRITON:
        for name, is_additive in ("boolean", False), ("additive", True):
            yield f"{target.name}-{name}-key-mask", draws.key_masks, target, (is_additive,)
        yield f"{target.name}-prefix-tree", draws.prefix_tree, target, ("window, sinks",)
    for draw, every in SETTINGS.items():
        for n, settings in enumerate(every):
            for target in (TRITON, CPU) if n == 0 else (TRITON,):
                yield f"{target.device}-{draw.__name__}{n}", draw, target, settings


def _long_row_families():
    for variant in LONG_ROWS:
        for target in (*[GLUON] * variant.suits(GLUON), TRITON):
            for queries in (129,) if target == GLUON else (129, 1):
                yield f"{target.name}-{variant.name}", target, (variant, queries)
        yield f"{CPU.name}-{variant.name}", CPU, (replace(variant, dim=4), 3)


def _cases():
    for name, target, settings in _long_row_families():
        marks = [*target.marks, pytest.mark.xdist_group(name)]
        for seed in SEEDS[:2]:
            title = f"{name}-long{settings[1]}-{seed}"
            yield pytest.param(draws.long_rows, target, settings, title, id=title, marks=marks)
    for name, draw, target, settings in _families():
        marks = [*target.marks, pytest.mark.xdist_group(name)]
        for seed in SEEDS:
            yield pytest.param(draw, target, settings, f"{name}-{seed}", id=f"{name}-{seed}", marks=marks)


@pytest.mark.parametrize(("draw", "target", "settings", "seed"), list(_cases()))
def test_random_problem(draw, target, settings, seed):
    rng = random.Random(seed)
    torch.manual_seed(rng.getrandbits(32))
    freed = [torch.full((size,), math.nan, device=target.device) for size in [1 << 17] * 8 + [1 << 22]]
    del freed
    with poisoned_allocations():
        draw(rng, target, *settings)
