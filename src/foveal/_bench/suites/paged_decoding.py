"""Decoding sequences of uneven lengths from a paged cache, beside FlashAttention-3."""

from collections.abc import Iterator

import torch

from .. import Case
from ..serving import SPREAD, Step, beside_flash_attention_3, decoding

ONE_TOKEN = Step("the spread", decoding(SPREAD))
STEPS = {
    "usual": [
        ONE_TOKEN,
        Step("the spread with 4 new", decoding(SPREAD, 4)),
        Step("100,000 keys, and 31 x 700", decoding([100_000] + [700] * 31)),
        ONE_TOKEN._replace(heads=64, dim=64),
        Step("the spread with 16 new", decoding(SPREAD, 16), heads=64),
        ONE_TOKEN._replace(heads=8, kv_heads=1),
    ],
    "other shapes": [
        ONE_TOKEN._replace(page_size=1),
        ONE_TOKEN._replace(page_size=256),
        Step("1 x 32,768 keys", decoding([32768])),
        Step("512 x 300 keys", decoding([300] * 512)),
        Step("the spread with 3 new", decoding(SPREAD, 3), heads=28, kv_heads=4, page_size=64),
        Step("16 of the spread", decoding(SPREAD[:16]), kv_heads=32, page_size=32),
        ONE_TOKEN._replace(heads=8, kv_heads=4, dim=256),
    ],
}


def cases(device: torch.device) -> Iterator[Case]:
    return beside_flash_attention_3(STEPS, device)
