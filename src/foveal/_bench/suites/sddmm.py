"""SDDMM in fp32 on xFormers' 64 cases: each strategy beside PyTorch, Sputnik and GE-SpMM."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...sparse import Pattern, sddmm
from .. import Case, Implementation, Recorded, close
from ._sddmm_recorded import CASES, KERNELS


def cases(device: torch.device) -> Iterator[Case]:
    # The recorded times are of eager launches, so the first group's are too.
    for batch, length, dim, sparsity, entries, *times in CASES:
        label = f"{batch} x {length} x {dim}, {sparsity:.2%} sparse"
        problem = batch, length, dim, entries, device
        recorded = [Recorded(*pair) for pair in zip(KERNELS, times, strict=True)]
        check = partial(close, tolerance=2e-6)
        yield Case(label, partial(peers, *problem), group="eager", timing="events", check=check, recorded=recorded)
        yield Case(label, partial(strategies, *problem), group="strategies", check=check)
    for length, entries in {(length, sparsity): (length, n) for _, length, _, sparsity, n, *_ in CASES}.values():
        yield Case(
            f"{length} x {length}, {entries:,} entries", partial(to_coo, length, entries, device), group="CSR to COO"
        )


def _problem(batch: int, length: int, dim: int, entries: int, device: torch.device) -> tuple[Tensor, Tensor, Pattern]:
    a, b = (torch.rand(batch, length, dim, device=device) for _ in range(2))
    return a, b, Pattern.random(length, entries / length**2, device=device)


def peers(*problem: Any) -> dict[str, Any]:
    a, b, pattern = _problem(*problem)
    rows, columns = pattern.to_coo()
    cells = rows.long() * pattern.shape[1] + columns

    def sampled_addmm() -> Any:
        sampled = pattern.to_torch(a.new_zeros(len(a), pattern.nnz))
        return partial(torch.sparse.sampled_addmm, sampled, a, b.mT, beta=0)

    return {
        "foveal": partial(sddmm, a, b, pattern),
        "dense, gathered": lambda: torch.bmm(a, b.mT).flatten(1).index_select(1, cells),
        "sampled_addmm": Implementation(sampled_addmm, Tensor.values),
    }


def strategies(*problem: Any) -> dict[str, Any]:
    call = partial(sddmm, *_problem(*problem))
    return {"foveal": call, **{f"foveal, {name}": partial(call, strategy=name) for name in ("gather", "tiles")}}


def to_coo(length: int, entries: int, device: torch.device) -> dict[str, Any]:
    pattern = Pattern.random(length, entries / length**2, device=device)
    return {
        "foveal": Implementation(lambda: pattern.to_coo, torch.stack),
        "PyTorch": partial(torch._convert_indices_from_csr_to_coo, *pattern.to_csr(), out_int32=True),
    }
