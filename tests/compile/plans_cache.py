import torch

from foveal._attention.cache import checks
from foveal._attention.cache.backends.triton import append
from foveal._runtime import plan_for

from .attention import integers
from .cards import CARDS, meta


def plans():
    for capability, card in CARDS.items():
        cache = meta(64, 16, 8, 128, dtype=torch.float8_e4m3fn if capability >= 89 else torch.bfloat16)
        descale = meta(4, 8, dtype=torch.float32) if capability >= 89 else None
        operands = checks.check_layout(meta(9, 32, 128), cache, cache, integers(5), integers(4, 16), None, None)
        operands = operands._replace(k_descale=descale, v_descale=descale)
        k, rotary = meta(9, 8, 128), (meta(256, 48), meta(256, 48))
        new = checks.checked_new_tokens(operands, integers(4), k, k, None, rotary, None, capability == 86)
        yield f"append, packed to pages, sm_{capability}", plan_for(card, append, operands, new, True)

    cache, k = meta(8, 256, 2, 64), meta(4, 1, 2, 64)
    operands = checks.check_layout(meta(4, 1, 4, 64), cache, cache, None, None, integers(4), None)
    new = checks.checked_new_tokens(operands, integers(4), k, k, None, None, None, False)
    yield "append, dense to rows", plan_for(CARDS[90], append, operands, new, False)
