"""Operators that PyTorch's tracers can see, and that plain eager calls reach without the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .placeholder import Placeholder, call_eagerly, new_like
from .torch_internals import direct_apply, in_forward_mode, is_intercepted, is_plain, redispatch_below_autograd
from .trees import leaves, map_leaves

_LIBRARY = torch.library.Library("foveal", "FRAGMENT")


class Operator:
    """`torch.ops.foveal.<name>`. Arguments are positional, and tensors may come in lists.

    Args:
        schema: The arguments and results. Exported programs store it, so it may only gain arguments at its end.
        run: Computes the results. It must also accept placeholders, if a function with a fast path calls it.
        fake: Makes empty tensors like the results.
        save, backward: As `setup_context` and `backward` are for `torch.autograd.Function`, but `backward` gives a
            list of gradients for a list of tensors, and may leave out those of the last arguments. Without them,
            differentiating the operator raises.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        *,
        save: Callable[..., None] = lambda *_: None,
        backward: Callable[..., Any] | None = None,
        tags: tuple[torch.Tag, ...] = (),
    ) -> None:
        self.name, self.run = name, run
        self.op, defaults = _define(name, schema, (torch.Tag.pt2_compliant_tag, *tags))
        self._defaults = defaults
        _LIBRARY.impl(name, lambda *args: run(*args, *defaults[len(args) :]), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self._autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(self.op, lambda *args: fake(*args, *defaults[len(args) :]), lib=_LIBRARY)
        self._function = _autograd_function(name, save, backward or self._refuse_backward)
        self._apply = direct_apply(self._function)

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or is_intercepted() or in_forward_mode():
            return self.op(*args)
        tensors = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
        traced = any(type(tensor) is Placeholder for tensor in tensors)
        if not (traced or all(map(is_plain, tensors))):
            return self.op(*args)
        if not _needs_gradients(tensors):
            return self.run(*args)
        with torch.no_grad():
            outputs = self.run(*args)
        if not traced:
            return self._apply(*_with_history(args, outputs))
        like = map_leaves(lambda out: None if out is None else new_like(out, None, True), outputs)
        return call_eagerly(self._apply, *_with_history(args, outputs), like=lambda: like)

    def _autograd_kernel(self, keys: Any, *args: Any) -> Any:
        """Every call that comes through the dispatcher passes here, at each level of a functorch transform."""
        args += self._defaults[len(args) :]
        tensors = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
        if in_forward_mode() and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise NotImplementedError(f"foveal's {self.name} has no forward-mode derivative")
        needs_gradients = _needs_gradients(tensors)
        with torch.no_grad():
            outputs = redispatch_below_autograd(self.op, keys, args)
        return self._function.apply(*_with_history(args, outputs)) if needs_gradients else outputs

    def _refuse_backward(self, *_: Any) -> Any:
        raise NotImplementedError(
            f"foveal's {self.name} cannot be differentiated: second derivatives are not implemented"
        )


def composite_operator(name: str, schema: str, function: Callable[..., Any]) -> Any:
    """An operator that calls others, and has their gradients."""
    op, defaults = _define(name, schema, ())
    _LIBRARY.impl(name, lambda *args: function(*args, *defaults[len(args) :]), "CompositeImplicitAutograd")
    return op


def _define(name: str, schema: str, tags: tuple[torch.Tag, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Return the operator and its defaults. The dispatcher leaves out the last arguments where they have those."""
    _LIBRARY.define(name + schema, tags=tags)
    op = getattr(torch.ops.foveal, name).default
    return op, tuple(argument.default_value for argument in op._schema.arguments)


def _needs_gradients(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _with_history(args: tuple[Any, ...], outputs: Any) -> tuple[Any, ...]:
    """The arguments of the autograd function: the call, and then only the tensors that need gradients."""
    places, tensors = [], []
    for index, arg in enumerate(args):
        for position, item in enumerate(arg) if isinstance(arg, list) else [(None, arg)]:
            if isinstance(item, Tensor) and item.requires_grad:
                places.append((index, position))
                tensors.append(item)
    return (args, outputs, tuple(places)), *tensors


def _autograd_function(name: str, save: Callable[..., None], backward: Callable[..., Any]) -> Any:
    """It is applied after the operator has run, and only gives the outputs their history."""

    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor) -> Any:
        args, outputs, ctx.places = call
        save(ctx, args, outputs)
        return outputs

    def backward_to_places(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        found = backward(ctx, *grads)
        return None, *[
            None if i >= len(found) else found[i] if position is None else found[i][position]
            for i, position in ctx.places
        ]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward_to_places)}
    return type("Foveal" + name.title().replace("_", ""), (torch.autograd.Function,), methods)
