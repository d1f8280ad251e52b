"""The PyTorch operators: schemas, fake kernels, backward formulas and the choice of backend.

Each takes its pattern as `offsets, columns, width`. SDDMM and SpMM are each other's derivatives.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from .._runtime import Operator, device_of, triton_unsupported_reasons
from ._backends import torch as _torch
from ._csr import CsrIndices, csr_of, owner_of, transposed

_PATTERN = "Tensor offsets, Tensor columns, SymInt width"
WIDEST_FUSED_DIM = 1024

# Inductor's CUDA graphs would hand these operators copies of the indices, which have no schedules.
_operator = functools.partial(Operator, tags=(torch.Tag.cudagraph_unsafe,))


@functools.cache
def objections(place: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """Why the Triton kernels cannot run; empty if they can."""
    if place.type != "cuda":
        return (f"needs a CUDA GPU, and the tensors are on {place}",)
    return ("needs fp32, fp16 or bf16",) if dtype == torch.float64 else triton_unsupported_reasons(device_of(place))


@functools.cache
def _triton() -> Any:
    return importlib.import_module("._backends.triton", __package__)


def _backend(csr: CsrIndices, *operands: Tensor, strategy: str = "") -> Any:
    """The PyTorch path, which is a gather, also takes every problem that has nothing to compute."""
    if reasons := objections(csr.device, operands[0].dtype):
        if strategy == "tiles":
            raise ValueError(f"strategy 'tiles' {'; '.join(reasons)}")
        return _torch
    return _triton() if csr.nnz and all(map(Tensor.numel, operands)) else _torch


def _attention_backend(csr: CsrIndices, q: Tensor, v: Tensor, strategy: str) -> Any:
    backend = _backend(csr, q, v, strategy=strategy)
    return _torch if max(q.shape[3], v.shape[3]) > WIDEST_FUSED_DIM and strategy != "tiles" else backend


def _save(ctx: Any, tensors: tuple[Tensor, ...], offsets: Tensor, columns: Tensor, width: int) -> None:
    ctx.save_for_backward(*tensors, offsets, columns)
    ctx.width = width
    ctx.csr = owner_of(offsets)  # the caller may drop the pattern, and its schedules, before the backward pass


def _run_sddmm(a: Tensor, b: Tensor, offsets: Tensor, columns: Tensor, width: int, strategy: str) -> Tensor:
    csr = csr_of(offsets, columns, width)
    return _backend(csr, a, strategy=strategy).sddmm(a, b, csr, strategy)


def _sddmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, *indices = ctx.saved_tensors
    da = spmm(grad, b, *indices, ctx.width, False) if ctx.needs_input_grad[0] else None
    db = spmm(grad, a, *indices, ctx.width, True) if ctx.needs_input_grad[1] else None
    return da, db, None, None, None, None


sddmm = _operator(
    "sparse_sddmm",
    _run_sddmm,
    lambda a, b, offsets, columns, *_: a.new_empty(a.shape[0], columns.shape[0]),
    save=lambda ctx, inputs, output: _save(ctx, inputs[:2], *inputs[2:5]),
    backward=_sddmm_backward,
    schema=f"(Tensor a, Tensor b, {_PATTERN}, str strategy) -> Tensor",
)


def _run_spmm(values: Tensor, dense: Tensor, offsets: Tensor, columns: Tensor, width: int, transpose: bool) -> Tensor:
    csr = csr_of(offsets, columns, width)
    if transpose:
        csr, order = csr.cached(transposed)
        values = values.index_select(1, order)
    return _backend(csr, dense).spmm(values, dense, csr)


def _fake_spmm(values: Tensor, dense: Tensor, offsets: Tensor, columns: Tensor, width: int, transpose: bool) -> Tensor:
    return dense.new_empty(dense.shape[0], width if transpose else offsets.shape[0] - 1, dense.shape[2])


def _save_spmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save(ctx, inputs[:2], *inputs[2:5])
    ctx.transpose = inputs[5]


def _spmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, dense, *indices = ctx.saved_tensors
    factors = (dense, grad) if ctx.transpose else (grad, dense)
    dvalues = sddmm(*factors, *indices, ctx.width, "") if ctx.needs_input_grad[0] else None
    ddense = spmm(values, grad, *indices, ctx.width, not ctx.transpose) if ctx.needs_input_grad[1] else None
    return dvalues, ddense, None, None, None, None


spmm = _operator(
    "sparse_spmm",
    _run_spmm,
    _fake_spmm,
    save=_save_spmm,
    backward=_spmm_backward,
    schema=f"(Tensor values, Tensor dense, {_PATTERN}, bool transpose) -> Tensor",
)


def _run_softmax(values: Tensor, *pattern: Any) -> Tensor:
    csr = csr_of(*pattern)
    return _backend(csr, values).softmax(values, csr)


def _run_softmax_backward(out: Tensor, grad: Tensor, *pattern: Any) -> Tensor:
    csr = csr_of(*pattern)
    return _backend(csr, out).softmax_backward(out, grad, csr)


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    out, *indices = ctx.saved_tensors
    return softmax_backward(out, grad, *indices, ctx.width), None, None, None


softmax = _operator(
    "sparse_softmax",
    _run_softmax,
    lambda values, *_: values.new_empty(values.shape),
    save=lambda ctx, inputs, output: _save(ctx, (output,), *inputs[1:]),
    backward=_softmax_backward,
    schema=f"(Tensor values, {_PATTERN}) -> Tensor",
)
softmax_backward = _operator(
    "sparse_softmax_backward",
    _run_softmax_backward,
    lambda out, *_: out.new_empty(out.shape),
    schema=f"(Tensor out, Tensor grad, {_PATTERN}) -> Tensor",
)


def _run_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    csr, (scale, strategy) = csr_of(*rest[:3]), rest[3:]
    return _attention_backend(csr, q, v, strategy).attention(q, k, v, csr, scale, strategy)


def _fake_attention(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, queries, heads = q.shape[:3]
    stats = q.new_empty((batch, heads, queries, 2), dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(batch, queries, heads, v.shape[3]), stats


def _run_attention_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, dout: Tensor, *rest: Any
) -> Any:
    csr, (scale, strategy) = csr_of(*rest[:3]), rest[3:]
    backend = _attention_backend(csr, q, v, strategy)
    return backend.attention_backward(q, k, v, out, stats, dout, csr, scale, strategy)


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save(ctx, (*inputs[:3], *output), *inputs[3:6])
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _attention_backward(ctx: Any, dout: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if dout is None:
        return (None,) * 8
    *tensors, offsets, columns = ctx.saved_tensors
    return (*attention_backward(*tensors, dout, offsets, columns, ctx.width, *ctx.options), *(None,) * 5)


# `stats` holds each row's largest score and the reciprocal of its sum. One log-sum-exp would round the sum away
# beside a huge score.
attention = _operator(
    "sparse_attention",
    _run_attention,
    _fake_attention,
    save=_save_attention,
    backward=_attention_backward,
    schema=f"(Tensor q, Tensor k, Tensor v, {_PATTERN}, float scale, str strategy) -> (Tensor, Tensor)",
)
attention_backward = _operator(
    "sparse_attention_backward",
    _run_attention_backward,
    lambda *args: tuple(t.new_empty(t.shape) for t in args[:3]),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor stats, Tensor dout, {_PATTERN}, "
    "float scale, str strategy) -> (Tensor, Tensor, Tensor)",
)
