"""The Hopper attention kernels."""

import re

import torch

import foveal
from foveal._bench.contention import plan_hold
from foveal._runtime import plan_for, triton_version

from . import sass
from .attention import every_feature, hopper_jvp_plan, integers, plans_of
from .cards import CARDS, EVERY_KERNEL, FULL, dump, meta, registers_and_spills

# The most loads and stores of local memory in a main loop, under each of these Tritons. Any other kernel may have none.
# A later Triton is held to the last budget.
BUDGETED_TRITONS = (3, 6), (3, 9)
SPILLS = {
    "dim 64, backward": (3, 0),
    "dim 64, jvp": (0, 4),
    "dim 128, jvp": (0, 2),
    "every feature, backward": (134, 89),
    "a block mask and a score function, forward": (14, 4),
    "a block mask and a score function, backward": (15, 34),
}


def checked_plans(label, q, k, v, **options):
    for direction, plan in plans_of("hopper", CARDS[90], q, k, v, **options):
        yield from _checked(f"{label}, {direction}", plan)


def _checked(label, plan):
    yield label, plan
    for binary in plan.compile():
        if binary.name.startswith("hopper"):
            _check_machine_code(dump(binary, "-sass"), SPILLS.get(label, (0, 0)))


def _check_machine_code(code, budgets):
    barriers = [int(place, 16) for place in re.findall(r"SYNCS\.EXCH\S* \w+, \[\w+\+(0x\w+)\]", code)]
    assert max(barriers) - min(barriers) < 1024, "a barrier lies among the tiles"
    assert code.count("WARPGROUP.DEPBAR") < code.count("GMMA.") / 2, "ptxas waits for each product in turn"
    instructions = sass.parse(code)
    assert not sass.overwritten_operands(instructions), "ptxas overwrites the operand of a wgmma in flight"
    if (version := min(triton_version(), BUDGETED_TRITONS[-1])) in BUDGETED_TRITONS:
        spills = max(map(sass.spills_in, sass.main_loops(instructions)))
        assert spills <= budgets[BUDGETED_TRITONS.index(version)], f"a main loop has {spills} spills"


def plans():
    for dim in (64, 128, 256) if EVERY_KERNEL else (64, 128):
        q = meta(4, 4096, 8, dim)
        yield from checked_plans(f"dim {dim}", q, q, q, causal=dim != 64)

    for dim in 64, 128:
        q = meta(4, 4096, 8, dim)
        yield from _checked(f"dim {dim}, jvp", hopper_jvp_plan(CARDS[90], q, q, q, causal=dim != 64))

    tokens, packed = meta(8192, 4, 96), foveal.Packed(integers(4))
    options = every_feature(4, 8192) | {"sequences": packed, "sm_margin": 8}
    yield from checked_plans("every feature", tokens, tokens, tokens, **options)

    if not EVERY_KERNEL:
        return

    q = meta(4, 4096, 16, 128)
    yield from checked_plans("deterministic", q, q, q, causal=True, deterministic=True)

    long = meta(1, 65_536, 4, 128, dtype=torch.float16)
    yield from checked_plans("very long", long, long, long, causal=True)

    fp8 = meta(4, 4096, 8, 128, dtype=torch.float8_e4m3fn)
    yield from checked_plans("fp8", fp8, fp8, fp8, backward=False)

    small = meta(1, 512, 4, 128)
    yield from checked_plans("small, with a bias", small, small, small, backward=False, bias=meta(1, 4, 512, 512))

    for dim in (64, 128) if FULL else ():
        q, keys = meta(4, 4096, 8, dim), (4, 1, 1, 4096)
        yield from checked_plans(f"a key mask at dim {dim}", q, q, q, mask=meta(*keys, dtype=torch.bool))
        yield from checked_plans(f"an additive key mask at dim {dim}", q, q, q, backward=False, bias=meta(*keys))

    short = meta(1024, 50, 16, 128 if FULL else 64)
    ((label, plan),) = checked_plans("two thread blocks on an SM", short, short, short, backward=False)
    yield label, plan
    registers, shared = registers_and_spills(plan.compile()[-1])[0], plan.compile()[-1].metadata.shared
    assert registers <= 128 and 2 * shared + 1024 <= CARDS[90].shared_memory, "an SM holds only one thread block"

    if FULL:
        for queries, keys in (64, 32768), (32768, 77):
            q, k = meta(2, queries, 8, 128), meta(2, keys, 8, 128)
            yield from checked_plans(f"{queries} queries on {keys} keys", q, k, k, deterministic=True)

    hold = plan_for(CARDS[90], plan_hold, integers(1), integers(1), 8)
    yield "holding multiprocessors", hold
    assert hold.compile()[0].metadata.shared > CARDS[90].shared_memory / 2, "two thread blocks could share an SM"
