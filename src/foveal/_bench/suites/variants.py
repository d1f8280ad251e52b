"""Attention with a bias, fp8, dropout, fp32, repeatable gradients, and V of its own dim."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._attention import attention
from .. import REFERENCE, Case, WrongResult, close, relative_error
from ..attention import TYPICAL, Attend, Shape, backward_case, both_cases, cudnn, efficient, fa3, flash, pytorch
from ..case import Call

DROPOUT = 0.1
FP8_TOLERANCE = 0.05  # the probabilities are rounded to three bits on their way to the second product


def cases(device: torch.device) -> Iterator[Case]:
    shapes = TYPICAL, TYPICAL._replace(causal=True)
    yield Case(TYPICAL.label, partial(_with_bias, TYPICAL, device), group="bias forward", flops=TYPICAL.flops)

    for shape in shapes:
        label, check = shape.label.replace("bf16", "fp8"), partial(close, tolerance=FP8_TOLERANCE)
        yield Case(label, partial(_in_fp8, shape, device), group="fp8 forward", flops=shape.flops, check=check)

    attends: dict[str, Attend] = {"foveal": attention, "PyTorch flash": flash, "cuDNN": cudnn}
    attends = {name: partial(attend, dropout_p=DROPOUT) for name, attend in attends.items()} | {REFERENCE: pytorch}
    for shape in shapes:
        yield from both_cases(shape, attends, device, "dropout", check=partial(has_dropout_noise, dropout_p=DROPOUT))

    attends = {"foveal": attention, "PyTorch efficient": efficient}
    for shape in shapes:
        yield from both_cases(shape._replace(batch=1, dtype=torch.float32), attends, device, "fp32")

    attends = {"foveal deterministic": partial(attention, deterministic=True), "foveal": attention, REFERENCE: pytorch}
    for shape in shapes:
        yield backward_case(shape, attends, device, group="deterministic backward")

    attends = {"foveal": attention, "cuDNN": cudnn, "FlashAttention-3": fa3}
    for shape in shapes:
        yield from both_cases(shape._replace(dim=192, v_dim=128), attends, device, "192/128")


def has_dropout_noise(got: Tensor, undropped: Tensor, dropout_p: float) -> None:
    """Each library draws its own mask. On random inputs, any fair one adds unbiased noise of a known size."""
    noise, expected = relative_error(got, undropped), math.sqrt(dropout_p / (1 - dropout_p))
    got, undropped = got.flatten().float(), undropped.flatten().float()
    gain = (got.dot(undropped) / undropped.dot(undropped)).item()
    if not (abs(noise / expected - 1) < 0.1 and abs(gain - 1) < 0.02):
        raise WrongResult(f"noise {noise:.3f} and gain {gain:.3f}, where dropout gives {expected:.3f} and 1")


def _with_bias(shape: Shape, device: torch.device) -> dict[str, Call]:
    inputs = shape.inputs(device)
    bias = torch.randn(1, shape.heads, shape.length, shape.keys, dtype=shape.dtype, device=device)
    attends: dict[str, Attend] = {"foveal": attention, "cuDNN": cudnn, "PyTorch efficient": efficient}
    return {name: partial(attend, *inputs, bias=bias) for name, attend in attends.items()}


def _in_fp8(shape: Shape, device: torch.device) -> dict[str, Call]:
    inputs = [tensor.to(torch.float8_e4m3fn) for tensor in shape.inputs(device)]
    descale = torch.empty(3, shape.batch, shape.heads, device=device).uniform_(0.5, 1.5).unbind()
    wide = [(x.float() * factor[:, None, :, None]).bfloat16() for x, factor in zip(inputs, descale, strict=True)]
    named: dict[str, Any] = dict(zip(("q_descale", "k_descale", "v_descale"), descale, strict=True))
    return {
        "foveal": partial(attention, *inputs, causal=shape.causal, descale=descale),
        "FlashAttention-3": partial(fa3, *inputs, causal=shape.causal, **named),
        REFERENCE: partial(pytorch, *wide, causal=shape.causal),
    }
