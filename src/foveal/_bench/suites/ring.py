"""The kernels of one step of causal ring attention, with 32 / 8 heads of dim 128: what hides a transfer."""

from collections.abc import Iterator

import torch

from ..._attention import attention
from .. import Case
from ..attention import Shape, backward_case, forward_case

SHARDS = (1024, 2048, 4096, 8192, 16384)  # tokens on each rank


def step_of(tokens: int) -> Shape:
    """Under the causal rule a step computes half of a square of scores."""
    return Shape(1, tokens, 32, 128, kv_heads=8, kv_length=tokens // 2)


def label_of(tokens: int) -> str:
    return f"{tokens // 1024}k a rank"


def cases(device: torch.device) -> Iterator[Case]:
    for group, case in ("forward", forward_case), ("backward", backward_case):
        for tokens in SHARDS:
            attends = {"foveal": attention}
            yield case(step_of(tokens), attends, device, label=label_of(tokens), group=group, timing="graph")
