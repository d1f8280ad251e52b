"""Chunks of prompts and single tokens in one call over a paged cache, beside FlashAttention-3."""

from collections.abc import Iterator

import torch

from .. import Case
from ..serving import SPREAD, Step, beside_flash_attention_3, decoding, prompts

LARGE_CHUNK = Step("2,048 new on 6,000 keys, then the spread", prompts(1, 2048, 6000) + decoding(SPREAD))
SMALL_CHUNK = Step("the spread, then 256 new on 3,000 keys", decoding(SPREAD) + prompts(1, 256, 3000))
STEPS = {
    "usual": [LARGE_CHUNK, SMALL_CHUNK],
    "other shapes": [
        Step("the spread, then 17 new on 3,000 keys", decoding(SPREAD) + prompts(1, 17, 3000)),
        Step("the spread with 4 new, then 3 prompts of 600", decoding(SPREAD, 4) + prompts(3, 600, 600)),
        Step("8 of the spread, then 4,096 new on 20,000 keys", decoding(SPREAD[:8]) + prompts(1, 4096, 20_000)),
        Step("1 new on 100,000 keys, then a prompt of 1,024", decoding([100_000]) + prompts(1, 1024, 1024)),
        LARGE_CHUNK._replace(heads=28, kv_heads=4, page_size=1),
        LARGE_CHUNK._replace(heads=64, dim=64, page_size=256),
        SMALL_CHUNK._replace(heads=8, kv_heads=1, page_size=64),
    ],
}


def cases(device: torch.device) -> Iterator[Case]:
    return beside_flash_attention_3(STEPS, device)
