"""Merging as PyTorch operators. `outs` and `lses` are lists: of the chunks, or of the one tensor that stacks them."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import Operator, backend_for, fast_path, is_differentiated, planned
from . import batching, higher_order
from .backends import BACKENDS
from .problem import Merge, lse_shape_of

_CHUNKS = "Tensor[] outs, Tensor[] lses, bool outs_stacked, bool lses_stacked"


def _unpacked(outs: list[Tensor], lses: list[Tensor], outs_stacked: bool, lses_stacked: bool) -> tuple[Any, Any]:
    return outs[0] if outs_stacked else tuple(outs), lses[0] if lses_stacked else tuple(lses)


@planned
def _run_forward(*args: Any) -> tuple[Tensor, Tensor]:
    *chunks, out_dtype = args
    backend = backend_for(BACKENDS, Merge(chunks[0], chunks[1], out_dtype))
    return backend.run("forward", _empty_results, *_unpacked(*chunks), out_dtype)


def _empty_results(outs: Any, lses: Any, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    (out, shape), (lse, _) = _first_chunk(outs), _first_chunk(lses)
    return out.new_empty(shape, dtype=out_dtype), lse.new_empty(lse_shape_of(shape))


@planned
def _run_backward(dout: Tensor, dlse: Tensor | None, *chunks: Any) -> tuple[Tensor, Tensor]:
    """The gradients of the outputs and of the LSEs, each stacked."""
    backend = backend_for(BACKENDS, Merge(chunks[0], chunks[1], dout.dtype))
    douts, dlses = backend.run("backward", _empty_gradients, *_unpacked(*chunks), dout, dlse)
    return douts, dlses.to(chunks[1][0].dtype)


def _empty_gradients(outs: Any, lses: Any, dout: Tensor, dlse: Tensor | None) -> tuple[Tensor, Tensor]:
    count = outs.shape[0] if isinstance(outs, Tensor) else len(outs)
    (out, shape), (lse, _) = _first_chunk(outs), _first_chunk(lses)
    return out.new_empty((count, *shape)), lse.new_empty((count, *lse_shape_of(shape)))


def _first_chunk(chunks: Any) -> tuple[Tensor, tuple[int, ...]]:
    """A tensor that holds it, and its shape."""
    return (chunks, chunks.shape[1:]) if isinstance(chunks, Tensor) else (chunks[0], chunks[0].shape)


def _save(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    outs, lses, ctx.outs_stacked, ctx.lses_stacked, ctx.out_dtype = args
    ctx.out_tensors = len(outs)
    ctx.save_for_backward(*outs, *lses)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, Any]:
    saved = list(ctx.saved_tensors)
    outs, lses = saved[: ctx.out_tensors], saved[ctx.out_tensors :]
    if dout is None:
        dout = outs[0].new_zeros(outs[0].shape[ctx.outs_stacked :], dtype=ctx.out_dtype)
    if is_differentiated():
        found = higher_order.gradients(_apart(outs, ctx.outs_stacked), _apart(lses, ctx.lses_stacked), dout, dlse)
        return _together(found[0], ctx.outs_stacked), _together(found[1], ctx.lses_stacked)
    douts, dlses = _gradients(dout, dlse, outs, lses, ctx.outs_stacked, ctx.lses_stacked)
    return [douts] if ctx.outs_stacked else douts.unbind(), [dlses] if ctx.lses_stacked else dlses.unbind()


def _forward_mode(args: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    outs, lses, outs_stacked, lses_stacked, out_dtype = args
    outs, lses = _apart(outs, outs_stacked), _apart(lses, lses_stacked)
    moves = [
        [None] * len(outs) if stacked and given[0] is None else _apart(given, stacked)
        for given, stacked in ((tangents[0], outs_stacked), (tangents[1], lses_stacked))
    ]
    return forward(*args), higher_order.tangents(outs, lses, moves[0], moves[1], out_dtype)


def _apart(tensors: list[Any], stacked: bool) -> list[Any]:
    return list(tensors[0].unbind()) if stacked else tensors


def _together(chunks: list[Tensor], stacked: bool) -> list[Tensor]:
    return [torch.stack(chunks)] if stacked else chunks


@fast_path
def _gradients(*args: Any) -> tuple[Tensor, Tensor]:
    return _backward(*args)


forward = Operator(
    "merge",
    f"({_CHUNKS}, ScalarType out_dtype) -> (Tensor, Tensor)",
    _run_forward,
    lambda *args: _empty_results(*_unpacked(*args[:4]), args[4]),
    save=_save,
    backward=_differentiate,
    jvp=_forward_mode,
    vmap=batching.forward_rule,
)
_backward = Operator(
    "merge_backward",
    f"(Tensor dout, Tensor? dlse, {_CHUNKS}) -> (Tensor, Tensor)",
    _run_backward,
    lambda dout, dlse, *chunks: _empty_gradients(*_unpacked(*chunks), dout, dlse),
    vmap=batching.backward_rule,
)
