"""A window, a softcap and a document mask, beside compiled FlexAttention."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._attention import attention
from .. import Case, Implementation, backward
from ..attention import BACKWARD_COST, TYPICAL, Shape, uneven_lengths

WINDOW = 1024
SOFTCAP = 5.0  # low enough to change the result, so that the check would notice its absence
LONG = Shape(1, 16384, 16, 128, causal=True)
SHORT = TYPICAL._replace(causal=True)
DOCUMENTS = [uneven_lengths(SHORT.length, 50, SHORT.length // 2, seed) for seed in range(SHORT.batch)]


class Variant(NamedTuple):
    """One causal variant, in the terms of each library."""

    options: dict[str, Any]
    mask_mod: Callable[..., Tensor]
    score_mod: Callable[..., Tensor] | None = None
    sequences: int | None = None  # how many have masks of their own


def cases(device: torch.device) -> Iterator[Case]:
    in_documents = sum(length**2 / 2 for lengths in DOCUMENTS for length in lengths) / len(DOCUMENTS)
    for name, variant, shape, flops in (
        (f"window {WINDOW}", _window, LONG, LONG.flops_over(WINDOW * (LONG.length - WINDOW / 2))),
        ("softcap", _softcap, SHORT, SHORT.flops),
        ("document mask", _documents, SHORT, SHORT.flops_over(in_documents)),
    ):
        label, implementations = f"{name} {shape.label}", partial(_implementations, variant, shape, device)
        yield Case(label, partial(implementations, False), group="forward", flops=flops)
        # In a graph, since these are short enough for a compiled function's host time to show.
        yield Case(label, partial(implementations, True), group="backward", flops=BACKWARD_COST * flops)


def _window(device: torch.device) -> Variant:
    return Variant({"window": (WINDOW - 1, 0)}, lambda b, h, i, j: (j <= i) & (i - j < WINDOW))


def _softcap(device: torch.device) -> Variant:
    return Variant(
        {"softcap": SOFTCAP}, lambda b, h, i, j: j <= i, lambda score, b, h, i, j: SOFTCAP * torch.tanh(score / SOFTCAP)
    )


def _documents(device: torch.device) -> Variant:
    ids = torch.stack([torch.repeat_interleave(torch.tensor(lengths)) for lengths in DOCUMENTS]).to(device, torch.int32)
    mask = ids[:, None, :, None] == ids[:, None, None, :]
    return Variant({"mask": mask}, lambda b, h, i, j: (j <= i) & (ids[b, i] == ids[b, j]), sequences=len(ids))


def _implementations(
    make: Callable[[torch.device], Variant], shape: Shape, device: torch.device, is_backward: bool
) -> dict[str, Implementation]:
    variant, inputs, dout = make(device), shape.inputs(device), shape.incoming(device)

    def implementation(prepare: Callable[[], Callable[..., Tensor]]) -> Implementation:
        if is_backward:
            return Implementation(lambda: backward(prepare(), inputs, dout).prepare())
        return Implementation(lambda: partial(prepare(), *inputs))

    return {
        "foveal": implementation(lambda: partial(attention, causal=True, **variant.options)),
        "FlexAttention": implementation(partial(_compiled_flex, variant, shape, device)),
    }


def _compiled_flex(variant: Variant, shape: Shape, device: torch.device) -> Callable[..., Tensor]:
    """Its map of tiles is made here, once, and is not timed."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    tiles = create_block_mask(variant.mask_mod, variant.sequences, None, shape.length, shape.keys, device)
    torch.compiler.reset()  # past a few variants, the compiler would give up and run it unfused
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def attend(*inputs: Tensor) -> Tensor:
        return compiled(*(tensor.transpose(1, 2) for tensor in inputs), variant.score_mod, tiles).transpose(1, 2)

    return attend
