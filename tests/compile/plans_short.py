"""The `short` backend's kernels. They are bound by memory, so tiles must move 16 bytes at a time, and not spill."""

import torch

import foveal

from . import sass
from .attention import every_feature, integers, plans_of
from .cards import CARDS, EVERY_KERNEL, FULL, dump, meta

PACKED = {"sequences": foveal.Packed(integers(2049), max_seqlen_q=60)}
MODELS = {
    "swin": (meta(4096, 49, 3, 32), {"bias": meta(3, 49, 49)}),
    "temporal": (meta(8192, 16, 8, 40), {}),
    "tabular": (meta(8192, 24, 8, 16, dtype=torch.float32), {}),
    "packed": (meta(67_000, 12, 32), PACKED),
    "dim 64": (meta(4096, 64, 4, 64), {}),
    "dim 128": (meta(4096, 64, 4, 128), {}),
    "dim 256": (meta(4096, 16, 4, 256), {}),
}


def _calls():
    """Yield a model's name and a card's capability."""
    if FULL:
        yield from ((name, capability) for name in MODELS for capability in (80, 89, 90))
    else:
        yield from [("swin", 90), ("packed", 89), ("temporal", 80)] if EVERY_KERNEL else [("temporal", 90)]


def _other_calls():
    """Yield calls that may spill: a label, Q, K and the options."""
    for length, dim, dtype in (16, 8, torch.float16), (64, 64, torch.float16), (128, 32, torch.float32):
        q, k = (meta(512, length, heads, dim, dtype=dtype) for heads in (4, 2))
        yield f"every feature, {length} tokens", q, k, every_feature(4, length) | {"bias": None}
    q, lengths = meta(512, 30, 4, 24), integers(512)
    yield "padded", q, q, every_feature(4, 30) | {"sequences": foveal.Padded(q_lengths=lengths, k_lengths=lengths)}
    q, k = (meta(67_000, heads, 64, dtype=torch.float16) for heads in (4, 2))
    yield "packed, grouped", q, k, PACKED | {"causal": True, "dropout_p": 0.1, "sink_logits": meta(4)}


def _code(plan):
    return sass.parse(dump(plan.compile(plan.launches[-1:])[0], "-sass"))


def plans():
    for name, capability in _calls():
        q, options = MODELS[name]
        for direction, plan in plans_of("short", CARDS[capability], q, q, q, **options):
            yield (label := f"{name}, {direction}, sm_{capability}"), plan
            code = _code(plan)
            assert not sass.overwritten_operands(code), label
            assert not any(map(sass.spills_in, sass.main_loops(code))), f"{label} spills"
            # Only the rows' statistics and a bias of odd width move in smaller pieces, of one element.
            widths = {one.opcode.rpartition(".")[2] for one in code.values() if one.opcode.startswith(("LDG", "STG"))}
            assert "128" in widths and "64" not in widths and ("U16" in widths) == ("bias" in options), label
    q, _ = MODELS["tabular"]
    for direction, plan in plans_of("short", CARDS[90], q, q, q):  # Every Triton must compile the PTX that splits fp32.
        yield f"fp32, {direction}", plan
    for name, q, k, options in _other_calls() if FULL else ():
        for capability in 80, 89, 90, 100, 120:
            for direction, plan in plans_of("short", CARDS[capability], q, k, k, **options):
                yield (label := f"{name}, {direction}, sm_{capability}"), plan
                assert not sass.overwritten_operands(_code(plan)), label
