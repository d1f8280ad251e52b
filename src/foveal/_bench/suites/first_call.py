"""The first forward and backward pass of a new process, with an empty kernel cache."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..._attention import attention
from .. import REFERENCE, Case, SelfTimed, timing
from ..attention import TYPICAL, Attend, Shape, pytorch
from ..case import Call

SHAPE = TYPICAL._replace(causal=True)


def cases(device: torch.device) -> Iterator[Case]:
    implementations: dict[str, Call] = {
        "foveal": partial(in_new_process, SHAPE, device),
        REFERENCE: lambda: _run(pytorch, SHAPE, device).result,
    }
    yield Case(SHAPE.label, lambda: implementations, timing="once")


def in_new_process(shape: Shape, device: torch.device) -> SelfTimed:
    with tempfile.TemporaryDirectory() as folder:
        torch.save((tuple(shape), device), Path(folder, "problem.pt"))
        environment = os.environ | {"TRITON_CACHE_DIR": str(Path(folder, "cache"))}
        child = subprocess.run(
            [sys.executable, "-m", __name__, folder], env=environment, capture_output=True, text=True
        )
        if child.returncode:
            raise RuntimeError(f"the new process ended with status {child.returncode}: {child.stderr[-1000:]}")
        return SelfTimed(*torch.load(Path(folder, "result.pt")))


def _run(attend: Attend, shape: Shape, device: torch.device) -> SelfTimed:
    """The clock starts with PyTorch imported and the inputs ready. Importing Triton counts."""
    torch.manual_seed(0)
    leaves, dout = [tensor.requires_grad_() for tensor in shape.inputs(device)], shape.incoming(device)
    # PyTorch imports SymPy, which takes seconds, when it is first handed a gradient for any function.
    torch.autograd.grad(leaves[0], leaves[0], leaves[0].detach())
    timing.synchronize(device)
    start = time.perf_counter()
    out = attend(*leaves, causal=shape.causal)
    results: list[Tensor] = [out.detach(), *torch.autograd.grad(out, leaves, dout)]
    timing.synchronize(device)
    return SelfTimed(time.perf_counter() - start, [tensor[-1, :, -1].clone() for tensor in results])


if __name__ == "__main__":
    sizes, place = torch.load(Path(sys.argv[1], "problem.pt"))
    torch.save(tuple(_run(attention, Shape(*sizes), place)), Path(sys.argv[1], "result.pt"))
