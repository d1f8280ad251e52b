"""One small problem, in a CUDA graph and eagerly, where the host's time counts."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from ..._attention import attention
from .. import Case, Implementation
from ..attention import Shape, bare_fa3, fa3_output, forward_case, usual_implementations

SHAPE = Shape(1, 512, 6, 256)


def cases(device: torch.device) -> Iterator[Case]:
    yield forward_case(SHAPE, usual_implementations(device), device, group="graph")
    yield Case(SHAPE.label, partial(_bare_calls, device), group="eager", flops=SHAPE.flops, timing="wall")


def _bare_calls(device: torch.device) -> dict[str, Implementation]:
    """Each library's own function on its own layout, since an adapter's microseconds would show."""
    inputs = SHAPE.inputs(device)
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    return {
        "foveal": Implementation(lambda: partial(attention, *inputs)),
        "PyTorch": Implementation(
            lambda: partial(scaled_dot_product_attention, q, k, v), lambda out: out.transpose(1, 2)
        ),
        "FlashAttention-3": Implementation(partial(bare_fa3, *inputs), fa3_output),
    }
