"""Operators that PyTorch's tracers can see, and that plain eager calls reach without the dispatcher."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Operator:
    """`torch.ops.foveal.<name>`, with a light eager path. Arguments are positional, and the first is a tensor.

    `run` and `fake` are as for `torch.library.custom_op`; `save` and `backward` are its `setup_context` and
    `backward`. Without them, differentiating the operator raises.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        *,
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
        schema: str | None = None,
        mutates: tuple[str, ...] = (),
        tags: tuple[torch.Tag, ...] = (),
    ) -> None:
        self.run = run
        definition = torch.library.custom_op(f"foveal::{name}", run, mutates_args=mutates, schema=schema, tags=tags)
        definition.register_fake(fake)
        self.op = getattr(torch.ops.foveal, name).default
        self._differentiable = self.op
        if backward is None:
            if not mutates:
                definition.register_autograd(_refusal(name))
        elif save is not None:
            definition.register_autograd(backward, setup_context=save)
            self._differentiable = _autograd_function(name, run, save, backward).apply

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or _is_intercepted() or args[0].is_meta:
            return self.op(*args)
        if forward_ad._current_level >= 0:
            _refuse_tangents(args)
        requires_grad = False
        for arg in args:
            if arg is not None and isinstance(arg, torch.Tensor):
                if type(arg) not in _PLAIN_TENSORS:
                    return self.op(*args)
                requires_grad |= arg.requires_grad
        if requires_grad and torch.is_grad_enabled():
            return self._differentiable(*args)
        return self.run(*args)


def _is_intercepted() -> bool:
    """Whether something wants to see each operator: a dispatch mode, a functorch transform or the JIT tracer."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )


def is_transformed() -> bool:
    """Whether the compiler or forward-mode differentiation is at work, which a `recogniser` cannot see."""
    return torch.compiler.is_compiling() or forward_ad._current_level >= 0


def needs_dispatcher(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether a call must go through its custom op. `Operator` asks this of its own arguments, in line for speed."""
    if torch.compiler.is_compiling() or _is_intercepted() or tensors[0].is_meta:
        return True
    return any(type(tensor) not in _PLAIN_TENSORS for tensor in tensors)


def recogniser(*tensors: torch.Tensor) -> Callable[..., bool] | None:
    """A quick test for tensors just like these but for their addresses, or None if these are not plain and aligned.

    It is the compiler's guard, which compares types, dtypes, devices, sizes, strides, `requires_grad`, and the modes in
    force, such as autocast.
    """
    if needs_dispatcher(tensors) or any(t.data_ptr() & 15 for t in tensors):
        return None
    matches, kind = _guard(tensors), tensors[0].device.type
    if not torch._C._is_any_autocast_enabled() or not torch.is_autocast_enabled(kind):
        return matches
    dtype = torch.get_autocast_dtype(kind)
    return lambda *others: matches(*others) and torch.get_autocast_dtype(kind) is dtype


def _guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    guards: Any = torch._C._dynamo.guards
    guard = functools.partial(guards.TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    if len(set(map(id, tensors))) == len(tensors):
        return guard(*tensors).check
    checks = [guard(tensor).check for tensor in tensors]  # one guard refuses a tensor that comes twice
    return lambda *others: all(check(other) for check, other in zip(checks, others, strict=True))


def _refuse_tangents(args: tuple[Any, ...]) -> None:
    if any(isinstance(arg, torch.Tensor) and forward_ad.unpack_dual(arg).tangent is not None for arg in args):
        raise NotImplementedError("foveal's operators have no forward-mode derivative")


def _refusal(name: str) -> Callable[..., Any]:
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        raise NotImplementedError(f"foveal's {name} cannot be differentiated: second derivatives are not implemented")

    return backward


def _autograd_function(
    name: str, run: Callable[..., Any], save: Callable[..., None], backward: Callable[..., Any]
) -> Any:
    # With a separate setup_context, PyTorch would bind the signature on every call.
    def forward(ctx: Any, *args: Any) -> Any:
        output = run(*args)
        save(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Foveal" + name.title().replace("_", ""), (torch.autograd.Function,), methods)


def autocast_inputs(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Cast as autocast casts the inputs of a matrix product."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    kind = tensors[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(t.to(dtype) if t.dtype in (torch.float32, torch.float16, torch.bfloat16) else t for t in tensors)


def tf32_allowed() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"  # the public property is slow
