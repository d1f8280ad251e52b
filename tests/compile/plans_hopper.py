"""The Hopper attention kernels."""

import re

import torch

import foveal
from foveal._bench.contention import plan_hold
from foveal._runtime import plan_for

from .attention import every_feature, integers, plans_of
from .cards import CARDS, dump, meta


def checked_plans(label, q, k, v, **options):
    for direction, plan in plans_of("hopper", CARDS[90], q, k, v, **options):
        yield f"{label}, {direction}", plan
        for binary in plan.compile():
            if binary.name.startswith("hopper"):
                _check_machine_code(dump(binary, "-sass"))


def _check_machine_code(code):
    barriers = [int(place, 16) for place in re.findall(r"SYNCS\.EXCH\S* \w+, \[\w+\+(0x\w+)\]", code)]
    assert max(barriers) - min(barriers) < 1024, "a barrier lies among the tiles"
    assert code.count("WARPGROUP.DEPBAR") < code.count("GMMA.") / 2, "ptxas waits for each product in turn"


def plans():
    for dim in (64, 128, 256):
        q = meta(4, 4096, 8, dim)
        yield from checked_plans(f"dim {dim}", q, q, q, causal=dim != 64)

    fp8 = meta(4, 4096, 8, 128, dtype=torch.float8_e4m3fn)
    yield from checked_plans("fp8", fp8, fp8, fp8, backward=False)

    small = meta(1, 512, 4, 128)
    yield from checked_plans("small, with a bias", small, small, small, backward=False, bias=meta(1, 4, 512, 512))

    tokens, packed = meta(8192, 4, 96), foveal.Packed(integers(4))
    options = every_feature(4, 8192) | {"sequences": packed, "sm_margin": 8}
    yield from checked_plans("every feature", tokens, tokens, tokens, **options)

    hold = plan_for(CARDS[90], plan_hold, integers(1), integers(1), 8)
    yield "holding multiprocessors", hold
    assert hold.compile()[0].metadata.shared > CARDS[90].shared_memory / 2, "two thread blocks could share an SM"
