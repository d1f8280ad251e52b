"""Select a backend for a call, and add each of its passes to the plan that is being traced.

All the passes of a call go to one backend or its fallbacks. Between passes, the row statistics are in its units.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._runtime import (
    Buffer,
    Device,
    KernelCompileError,
    Plan,
    backend_for,
    buffers_of,
    call_eagerly,
    contiguous_copy,
    device_of,
    select,
    tf32_allowed,
)
from .._runtime.placeholder import as_meta, launch_kernels, strided_copy
from .backends import BACKENDS
from .backends.backend import HIGHER_ORDER_FEATURES, AttentionBackend
from .choice import Explanation
from .mods.functions import check_functions, sum_dtype
from .problem import (
    AttentionProblem,
    BackwardInputs,
    DualResult,
    Gradients,
    Operands,
    Options,
    Result,
    Tangents,
    out_strides,
    stats_planes,
)
from .row_stats import StatsUnits, converted


def explanation(operands: Operands, options: Options) -> Explanation:
    device = device_of(operands.q.device)
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands[:3])
    call = AttentionProblem(operands, options, trains)
    selection = select(BACKENDS, buffers_of(Plan(device), call), device, _named_backend(call, device))
    return Explanation(selection.backend.name if selection.backend else None, selection.reasons)


def forward(operands: Operands, options: Options, keep_stats: bool) -> Result:
    backend = _backend_of(operands, options, keep_stats)
    if keep_stats and backend.launches_kernels:
        plan, example = operands.q.plan, as_meta(AttentionProblem(operands, options))
        plan.precompile = functools.partial(_compile_backward, backend, plan.device, example, _uses_tf32(operands))
    return _run(backend, "forward", empty_result, operands, options, keep_stats)


def backward(operands: Operands, options: Options, inputs: BackwardInputs, bias_grad: bool) -> Gradients:
    backend, dout = _backend_of(operands, options), inputs.dout
    if backend.launches_kernels and operands.q.is_cuda and not (_is_dense(dout) or dout.buffer.has_aligned_rows):
        inputs = inputs._replace(dout=contiguous_copy(dout))  # As a rule, it is the broadcast gradient of a sum.
    return _summed(
        Gradients(*_run(backend, "backward", empty_gradients, operands, options, inputs, bias_grad)), operands
    )


def jvp(operands: Operands, options: Options, tangents: Tangents) -> DualResult:
    backend, options = _higher_order_backend(operands, options), options._replace(out_order="blh")
    return _run(backend, "jvp", empty_dual_result, operands, options, _with_dense_rows(backend, tangents))


def hvp(
    operands: Operands, options: Options, tangents: Tangents, dout: Any, dlse: Any, dual: DualResult, bias_grad: bool
) -> Gradients:
    """Return the tangents of the gradients, where `dout` and `dlse` stay as they are. `dual` is the result of `jvp`."""
    backend, sinks = _higher_order_backend(operands, options), operands.sink_logits
    arguments = operands, options, *_hvp_arguments(backend, tangents, dout, dlse, dual)
    like = functools.partial(empty_gradients, operands._replace(sink_logits=None), options, None, bias_grad)
    gradients = _run(backend, "hvp", lambda *_: like()[:4], *arguments, bias_grad)
    dsink = None if sinks is None else _run(backend, "sink_hvp", lambda *_: sinks.new_empty(sinks.shape), *arguments)
    return _summed(Gradients._make((*gradients, dsink)), operands)


def captured_backward(
    operands: Operands, options: Options, inputs: BackwardInputs, slots: tuple[int, ...]
) -> list[Tensor]:
    """Return the gradients of these captured tensors."""
    return _scattered(_backend_of(operands, options), "captured_backward", operands, options, inputs, slots)


def captured_hvp(
    operands: Operands,
    options: Options,
    tangents: Tangents,
    dout: Any,
    dlse: Any,
    dual: DualResult,
    slots: tuple[int, ...],
) -> list[Tensor]:
    """As `hvp`, for the gradients of these captured tensors."""
    backend = _higher_order_backend(operands, options)
    tangents, inputs, dual = _hvp_arguments(backend, tangents, dout, dlse, dual)
    return _scattered(backend, "captured_hvp", operands, options, inputs, slots, tangents, dual)


def stats_units(operands: Operands, options: Options) -> StatsUnits:
    """Return the units of the row statistics that this call's forward pass writes, and its backward pass reads."""
    return _backend_of(operands, options).stats_units(operands, options)


def max_scores_of(stats: Tensor) -> Tensor:
    """Return a copy of the largest scores, since the backward pass keeps `stats`."""
    return call_eagerly(_last_plane, stats, like=lambda: stats.new_empty(stats.shape[1:]))


def _last_plane(stats: Tensor) -> Tensor:
    return stats[-1].clone()


def empty_dual_result(operands: Operands, options: Options, tangents: Tangents) -> DualResult:
    return DualResult(*empty_result(operands, options, True), *empty_result(operands, options, False)[:2])


def empty_result(operands: Operands, options: Options, keep_stats: bool) -> Result:
    q, lse_shape, lse_dtype = operands.q, operands.lse_shape, operands.lse_dtype
    planes = stats_planes(options, keep_stats)
    stats = q.new_empty((planes, *lse_shape), dtype=lse_dtype) if planes else None
    return Result(
        q.new_empty(operands.out_shape, dtype=operands.out_dtype), q.new_empty(lse_shape, dtype=lse_dtype), stats
    )


def in_out_order(result: Result, operands: Operands, options: Options) -> Result:
    """Copy a contiguous output into the layout that the call asks for, which kernels write directly."""
    if options.out_order == "blh":
        return result
    return result._replace(out=strided_copy(result.out, out_strides(operands, options)))


def empty_gradients(operands: Operands, options: Options, inputs: Any, bias_grad: bool) -> Gradients:
    wanted = (operands.q, operands.k, operands.v, operands.bias if bias_grad else None, operands.sink_logits)
    return Gradients._make(None if tensor is None else tensor.new_empty(tensor.shape) for tensor in wanted)


def _backend_of(operands: Operands, options: Options, trains: bool = True) -> AttentionBackend:
    call = AttentionProblem(operands, options, trains)
    backend: Any = backend_for(BACKENDS, call, _named_backend(call, operands.q.plan.device))
    if call.has_no_scores:  # There is nothing to launch a kernel for.
        return list(backend.with_fallbacks())[-1]
    check_functions(operands, options)
    return backend


def _higher_order_backend(operands: Operands, options: Options) -> AttentionBackend:
    backend = _backend_of(operands, options)
    if missing := sorted(AttentionProblem(operands, options).features - HIGHER_ORDER_FEATURES):
        raise NotImplementedError(f"attention has no forward-mode or second derivative with {' or '.join(missing)}")
    return backend


def _named_backend(call: AttentionProblem, device: Device) -> str:
    """Return the backend that must run the call, or "". For batch invariance, the model alone decides."""
    if call.options.backend or not call.options.batch_invariant or device.torch_device.type != "cuda":
        return call.options.backend
    return next(backend.name for backend in BACKENDS if backend.suits_model(call.operands, device))


def _run(
    chosen: AttentionBackend, name: str, fake: Callable[..., Any], operands: Operands, options: Options, *args: Any
) -> Any:
    """Run a pass on the chosen backend, or else on the first of its fallbacks that takes it and compiles."""
    plan, last = operands.q.plan, list(chosen.with_fallbacks())[-1]
    call = buffers_of(plan, AttentionProblem(operands, options))
    for backend in _candidates(chosen, name, plan.device, *buffers_of(plan, (operands, options, *args))):
        try:
            with plan.attempt():
                return _run_on(backend, chosen, name, fake, operands, options, *args)
        except KernelCompileError:
            if _is_named(options):
                raise
            _warn_of_fallback(backend.name, plan.device.name)
    if chosen is last and name == "forward" and not (operands.q.is_cpu or options.backend or call.has_no_scores):
        _warn_of_slow_backend(last.name, _reasons_against_others(last, call, plan.device))
    return _run_on(last, chosen, name, fake, operands, options, *args)


def _candidates(
    chosen: AttentionBackend, name: str, device: Device, operands: Operands, options: Options, *args: Any
) -> Iterator[AttentionBackend]:
    """Yield the chosen backend and its fallbacks but the last, where they take a pass and should be the faster."""
    for backend in list(chosen.with_fallbacks())[:-1]:
        if backend is not chosen and backend.unsupported(AttentionProblem(operands, options), device):
            continue
        if (own := backend.passes.get(name)) is not None and own.takes(operands, options, *args):
            if _is_named(options) or own.pays(operands, options, device):
                yield backend


def _is_named(options: Options) -> bool:
    return bool(options.backend) or options.batch_invariant


def _run_on(
    backend: AttentionBackend,
    chosen: AttentionBackend,
    name: str,
    fake: Callable[..., Any],
    operands: Operands,
    options: Options,
    *args: Any,
) -> Any:
    """Run a pass whose arguments and results have their row statistics in the chosen backend's units."""
    outside, inside = chosen.stats_units(operands, options), backend.stats_units(operands, options)
    args = tuple(_in_units(arg, outside, inside) for arg in args)
    if backend.launches_kernels:
        return _in_units(backend.run(name, None, operands, options, *args, _uses_tf32(operands)), inside, outside)
    result = _in_units(backend.run(name, fake, operands, options, *args), inside, outside)
    return in_out_order(result, operands, options) if isinstance(result, Result) else result


def _in_units(record: Any, given: StatsUnits, wanted: StatsUnits) -> Any:
    stats = getattr(record, "stats", None)
    if given == wanted or stats is None or stats.shape[0] < 2:  # One plane holds only the largest scores.
        return record
    return record._replace(
        stats=call_eagerly(converted, stats, given, wanted, like=lambda: stats.new_empty(stats.shape))
    )


@functools.cache
def _warn_of_fallback(backend: str, card: str) -> None:
    warnings.warn(
        f"The installed Triton cannot compile foveal's {backend} kernels for a call on {card}, so a slower backend "
        f"runs it. To see the error, pass backend={backend!r}.",
        RuntimeWarning,
        stacklevel=2,
    )


def _reasons_against_others(chosen: AttentionBackend, call: AttentionProblem, device: Device) -> str:
    """Return why the general backends cannot run a call: the portable kernels, and PyTorch's."""
    nearest = [one for one in BACKENDS if one is not chosen and (one.fallback is chosen or not one.launches_kernels)]
    return ", and ".join(f"{one.name} {reason}" for one in nearest for reason in one.unsupported(call, device)[:1])


@functools.cache
def _warn_of_slow_backend(backend: str, reasons: str) -> None:
    warnings.warn(
        f"Attention runs as many small operations on the GPU, which is slow, because the backend {reasons}. "
        f"To silence this, pass backend={backend!r}.",
        RuntimeWarning,
        stacklevel=2,
    )


def _compile_backward(backend: AttentionBackend, device: Device, call: AttentionProblem, tf32: bool) -> None:
    """Compile the likeliest backward pass: one that gets a contiguous gradient of the output, and none of the LSE."""
    operands, options = call[:2]
    out, lse, stats = empty_result(operands, options, True)
    inputs = BackwardInputs(dout=out, dlse=None, out=out, lse=lse, stats=stats)
    plan = Plan(device)
    operands, inputs = buffers_of(plan, (operands, inputs))
    options = options._replace(dv_joins_dk=operands.key_indices is not None and operands.k.starts_with(operands.v))
    if (first := next(_candidates(backend, "backward", device, operands, options, inputs, False), None)) is not None:
        gradients = first.function("backward")(plan, operands, options, inputs, False, tf32)
        for gradient, like in zip(gradients[:3], operands[:3], strict=True):
            _plan_sum_over_groups(plan, gradient, like)
        plan.compile()


def _scattered(
    backend: AttentionBackend,
    name: str,
    operands: Operands,
    options: Options,
    inputs: BackwardInputs,
    slots: tuple[int, ...],
    *more: Any,
) -> list[Tensor]:
    """Run a pass that adds to captured tensors' gradients, and return those."""
    dtypes = [sum_dtype(operands, options, slot) if backend.launches_kernels else operands.lse_dtype for slot in slots]
    sums = [_zeros_like(operands.captured[slot], dtype) for slot, dtype in zip(slots, dtypes, strict=True)]
    _run(backend, name, lambda *_: None, operands, options, inputs, slots, sums, *more)
    return [total.to(operands.captured[slot].dtype) for total, slot in zip(sums, slots, strict=True)]


def _zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return call_eagerly(_new_zeros, tensor, dtype, like=lambda: tensor.new_empty(tensor.shape, dtype=dtype))


def _new_zeros(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.new_zeros(tensor.shape, dtype=dtype)


def _hvp_arguments(
    backend: AttentionBackend, tangents: Tangents, dout: Any, dlse: Any, dual: DualResult
) -> tuple[Tangents, BackwardInputs, DualResult]:
    """Return a second derivative's arguments, in the layouts that the backend reads."""
    if backend.may_launch_kernels:
        dout = dout if dout.stride(3) == 1 else contiguous_copy(dout)
        dual = dual._replace(lse_tangent=dual.lse_tangent.contiguous())
    return _with_dense_rows(backend, tangents), BackwardInputs(dout, dlse, *dual[:3]), dual


def _with_dense_rows(backend: AttentionBackend, tangents: Tangents) -> Tangents:
    """Copy for kernels the tangents whose rows are not dense. As a rule, such a one is the gradient of a sum."""
    if not backend.may_launch_kernels:
        return tangents
    q, k, v = (x if x.stride(3) == 1 else contiguous_copy(x) for x in tangents[:3])
    return tangents._replace(q=q, k=k, v=v)


def _uses_tf32(operands: Operands) -> bool:
    return operands.q.dtype is torch.float32 and tf32_allowed()


def _is_dense(tensor: Any) -> bool:
    return tensor.is_contiguous() and tensor.buffer.aligned


def _summed(gradients: Gradients, operands: Operands) -> Gradients:
    """Add up what kernels leave in parts: dQ, dK and dV by head, and the bias's and the sinks' by thread block."""
    dq, dk, dv = map(_summed_over_groups, gradients[:3], operands[:3])
    dbias, dsink = gradients[3:]
    return Gradients(dq, dk, dv, _summed_like(dbias, operands.bias), _summed_like(dsink, operands.sink_logits))


def _summed_like(gradient: Tensor | None, like: Tensor) -> Tensor | None:
    if gradient is None or gradient.shape == like.shape:
        return gradient
    return call_eagerly(_sum_of_partials, gradient, like, like=lambda: like.new_empty(like.shape))


def _sum_of_partials(partials: Tensor, like: Tensor) -> Tensor:
    return partials.sum_to_size(like.shape).to(like.dtype)


def _summed_over_groups(gradient: Tensor, like: Tensor) -> Tensor:
    """Sum a gradient that has several heads for each of its own, as it does where SMs would otherwise be idle."""
    return gradient if gradient.shape[2] == like.shape[2] else launch_kernels(_plan_sum_over_groups, gradient, like)


def _plan_sum_over_groups(plan: Plan, gradient: Buffer, like: Buffer) -> Buffer:
    from .auxiliary.copy import plan_sum_parts  # Only kernels leave parts, and only they need Triton.

    return gradient if gradient.shape[2] == like.shape[2] else plan_sum_parts(plan, gradient, like.shape[2])
