"""Merging under `vmap`. The samples are folded into the batch or, packed, into the tokens."""

from collections.abc import Callable
from typing import Any

from .._runtime.batching import Batched, fold, sample_shape, unfold


def forward_rule(operator: Callable[..., Any], size: int, *args: Any) -> tuple[Batched, Batched]:
    *chunks, out_dtype = args
    out, lse = operator(*_folded(size, *chunks), out_dtype)
    return unfold(out, size), unfold(lse, size, _lse_axis(out.ndim))


def backward_rule(operator: Callable[..., Any], size: int, dout: Any, dlse: Any, *chunks: Any) -> tuple[Batched, ...]:
    axis = _lse_axis(len(sample_shape(dout)))
    douts, dlses = operator(fold(dout, size), None if dlse is None else fold(dlse, size, axis), *_folded(size, *chunks))
    return unfold(douts, size, 1), unfold(dlses, size, 1 + axis)


def _folded(size: int, outs: list[Any], lses: list[Any], outs_stacked: bool, lses_stacked: bool) -> tuple[Any, ...]:
    axis = lses_stacked + _lse_axis(len(sample_shape(outs[0])) - outs_stacked)
    folded = [fold(out, size, int(outs_stacked)) for out in outs], [fold(lse, size, axis) for lse in lses]
    return *folded, outs_stacked, lses_stacked


def _lse_axis(out_ndim: int) -> int:
    """The axis of an LSE that is its output's first."""
    return 1 if out_ndim == 3 else 0
