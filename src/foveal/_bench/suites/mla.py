"""Decoding from a paged latent cache of dims 576 / 512, beside FlashMLA."""

from collections.abc import Iterator
from functools import partial

import torch

from ..._attention import Paged, attention
from .. import Case
from ..case import Call
from ..serving import SPREAD, Inputs, Step, decoding, flash_mla, serving_case

_step = partial(Step, kv_heads=1, dim=576, latent_dim=512, page_size=64)
EVEN = [4096] * 64
STEPS = {
    "usual": [
        _step("64 x 4,096 keys", decoding(EVEN), heads=16),
        _step("64 x 4,096 keys", decoding(EVEN), heads=128),
        _step("64 x 4,096 keys with 2 new", decoding(EVEN, 2), heads=128),
        _step("4 x 32,768 keys", decoding([32768] * 4), heads=128),
    ],
    "other shapes": [
        _step("the spread", decoding(SPREAD), heads=8),
        _step("the spread with 4 new", decoding(SPREAD, 4), heads=16),
        _step("the spread with 3 new", decoding(SPREAD, 3), heads=32),
        _step("100,000 keys, and 31 x 700", decoding([100_000] + [700] * 31), heads=64),
        _step("the spread", decoding(SPREAD), heads=64, page_size=16),
        _step("the spread", decoding(SPREAD), heads=16, page_size=1),
    ],
}


def cases(device: torch.device) -> Iterator[Case]:
    for group, steps in STEPS.items():
        for step in steps:
            yield serving_case(step, {"foveal": _ours, "FlashMLA": flash_mla}, device, group=group)


def _ours(inputs: Inputs) -> Call:
    sequences = Paged(inputs.page_table, inputs.k_lengths)
    return partial(attention, inputs.batched_q, inputs.k, inputs.v, causal=True, sequences=sequences)
