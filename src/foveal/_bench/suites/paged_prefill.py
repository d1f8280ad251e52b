"""Chunks of prompts over a paged cache, beside FlashAttention-3."""

from collections.abc import Iterator

import torch

from .. import Case
from ..serving import Step, beside_flash_attention_3, prompts

CHUNKS = Step("4 x 2,048 new on 8,192 keys", prompts(4, 2048, 8192))
STEPS = {
    "usual": [CHUNKS._replace(page_size=size) for size in (1, 16, 256)],
    "other shapes": [
        Step("8 whole prompts of 1,000", prompts(8, 1000, 1000)),
        Step("512 new on 32,768 keys", prompts(1, 512, 32768)),
        Step("16 x 100 new on 4,000 keys", prompts(16, 100, 4000), page_size=32),
        CHUNKS._replace(heads=28, kv_heads=4, page_size=64),
        CHUNKS._replace(heads=64, dim=64),
        CHUNKS._replace(heads=16, dim=256, page_size=128),
    ],
}


def cases(device: torch.device) -> Iterator[Case]:
    return beside_flash_attention_3(STEPS, device)
