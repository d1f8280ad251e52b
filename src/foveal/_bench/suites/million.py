"""Time and peak memory of both passes over a video of up to a million tokens, with a 3D neighbourhood as a mask_mod."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._attention import attention
from .. import REFERENCE, Case, Implementation
from ..attention import Shape

SIDE = 128  # of a frame
FRAMES = 16, 32, 64
REACH = 3  # along each axis
CHECKED_ROWS = 32


def cases(device: torch.device) -> Iterator[Case]:
    for frames in FRAMES:
        shape = Shape(1, frames * SIDE * SIDE, 4, 128)
        yield Case(f"{frames} frames {shape.label}", partial(_implementations, shape, device), timing="events")


def _neighbourhood(b: Any, h: Any, i: Tensor, j: Tensor) -> Tensor:
    frames, rows = i // SIDE**2 - j // SIDE**2, i // SIDE % SIDE - j // SIDE % SIDE
    return (frames.abs() <= REACH) & (rows.abs() <= REACH) & ((i % SIDE - j % SIDE).abs() <= REACH)


def _implementations(shape: Shape, device: torch.device) -> dict[str, Any]:
    """No peer can make this mask in memory linear in the length. So some rows of the output and of dQ are checked."""
    leaves, dout = [tensor.requires_grad_() for tensor in shape.inputs(device)], shape.incoming(device)
    rows = torch.linspace(0, shape.length - 1, CHECKED_ROWS, device=device).long()

    def both_passes() -> list[Tensor]:
        out = attention(*leaves, mask_mod=_neighbourhood)
        return [out.detach(), *torch.autograd.grad(out, leaves, dout)]

    def reference() -> list[Tensor]:
        q, k, v = (tensor.detach().transpose(1, 2).float() for tensor in (leaves[0][:, rows], *leaves[1:]))
        visible = _neighbourhood(0, 0, rows[:, None], torch.arange(shape.length, device=device))
        scores = q.requires_grad_() @ k.mT * shape.dim**-0.5
        out = (scores.where(visible, -torch.inf).softmax(-1) @ v).transpose(1, 2)
        return [out.detach(), torch.autograd.grad(out, q, dout[:, rows].float())[0].transpose(1, 2)]

    return {
        "foveal": Implementation(lambda: both_passes, lambda results: [tensor[:, rows] for tensor in results[:2]]),
        REFERENCE: reference,
    }
