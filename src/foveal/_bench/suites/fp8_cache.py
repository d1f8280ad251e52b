"""Decoding with bf16 queries from a paged fp8 cache, beside foveal on the same values in bf16."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..._attention import attention
from .. import Case
from ..case import Call
from ..serving import SPREAD, Inputs, Step, decoding, ours, serving_case

FP8 = torch.float8_e4m3fn
ONE_TOKEN = Step("the spread", decoding(SPREAD))
STEPS = {
    "usual": [
        ONE_TOKEN,
        Step("the spread with 4 new", decoding(SPREAD, 4)),
        Step("16 x 8,192 keys", decoding([8192] * 16)),
        Step("1 x 131,072 keys", decoding([131072])),
    ],
    "other shapes": [
        ONE_TOKEN._replace(page_size=1),
        ONE_TOKEN._replace(heads=28, kv_heads=4, page_size=256),
        ONE_TOKEN._replace(heads=64, dim=64),
        ONE_TOKEN._replace(heads=8, kv_heads=4, dim=256, page_size=64),
    ],
}


def cases(device: torch.device) -> Iterator[Case]:
    prepares = {"foveal, fp8 cache": _from_fp8, "foveal, bf16 cache": ours}
    for group, steps in STEPS.items():
        for step in steps:
            # The two move different numbers of bytes, so no one figure gives the bandwidth of both.
            yield serving_case(step, prepares, device, _exact_in_fp8, group=group, bytes=0)


def _factors(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Of K and of V, `(KV heads,)`. They differ, so a wrong one shows, and are powers of two, so they lose nothing."""
    k_factor = 0.5 ** (2 + torch.arange(inputs.step.kv_heads, device=inputs.q.device) % 3)
    return k_factor, k_factor / 2


def _quantised(pages: Tensor, factor: Tensor) -> Tensor:
    return (pages / factor.to(pages.dtype)[:, None]).to(FP8)


def _exact_in_fp8(step: Step, device: torch.device) -> Inputs:
    inputs = Inputs.random(step, device)
    for pages, factor in zip((inputs.k, inputs.v), _factors(inputs), strict=True):
        pages.copy_(_quantised(pages, factor)).mul_(factor[:, None])
    return inputs


def _from_fp8(inputs: Inputs) -> Call:
    k, v = map(_quantised, (inputs.k, inputs.v), factors := _factors(inputs))
    k_descale, v_descale = (factor.repeat(len(inputs.k_lengths), 1) for factor in factors)
    descale = None, k_descale, v_descale
    return partial(attention, inputs.q, k, v, causal=True, sequences=inputs.sequences, descale=descale)
