"""What `batch_invariant=True` costs, in the steps of a serving engine."""

from collections.abc import Iterator
from functools import partial

import torch

from .. import Case
from ..case import Call
from ..serving import SPREAD, Inputs, Step, decoding, ours, prompts, serving_case

STEPS = [
    Step("4 x 2,048 new on 8,192 keys", prompts(4, 2048, 8192)),
    Step("8 whole prompts of 1,000", prompts(8, 1000, 1000)),
    Step("2,048 new on 6,000 keys, then the spread", prompts(1, 2048, 6000) + decoding(SPREAD)),
    Step("the spread", decoding(SPREAD)),
    Step("256 x 2,000 keys", decoding([2000] * 256)),
    Step("1 x 32,768 keys", decoding([32768])),
]


def cases(device: torch.device) -> Iterator[Case]:
    for step in STEPS:
        yield serving_case(step, {"foveal, batch-invariant": _invariant, "foveal, default": ours}, device)


def _invariant(inputs: Inputs) -> Call:
    return partial(ours(inputs), batch_invariant=True)  # type: ignore[call-arg]
