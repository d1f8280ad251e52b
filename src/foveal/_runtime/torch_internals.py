"""Every private PyTorch name that foveal uses, with what takes its place in a release that lacks it: see private.py.

Where there is a public form, the private one is here only because it saves CPU time in every call.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.fx.traceback
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import forward_ad

from .private import SLOWER, find, missing, private, warn_of_missing

_LEGACY_LEVELS = 63


# Global settings and modes.


def _count_dispatch_modes() -> int:
    """Count them one by one. If even that is impossible, take it that there is one, which is slow but right."""
    count = 0
    try:
        while _dispatch_mode_at(count) is not None:
            count += 1
    except NotImplementedError:
        return 1
    except RuntimeError:  # That was the end of the stack.
        pass
    return count


class _Probe(torch.autograd.Function):
    """PyTorch refuses to apply a function without `setup_context` under a functorch transform."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None

    @staticmethod
    def is_refused() -> bool:
        try:
            _Probe.apply()
        except RuntimeError:
            return True
        return False


is_deterministic = private("torch._C:_get_deterministic_algorithms", SLOWER, torch.are_deterministic_algorithms_enabled)
in_functorch = private("torch._C:_are_functorch_transforms_active", SLOWER, _Probe.is_refused)
dispatch_modes = private("torch._C:_len_torch_dispatch_stack", SLOWER, _count_dispatch_modes)  # how many are in force
_dispatch_mode_at = private("torch._C:_get_dispatch_stack_at", "dropout cannot run under a dispatch mode")
is_any_autocast_enabled = private(
    "torch._C:_is_any_autocast_enabled", SLOWER, lambda: any(map(torch.is_autocast_enabled, ("cuda", "cpu", "mps")))
)
matmul_precision = functools.partial(
    private("torch._C:_get_fp32_precision_getter", SLOWER, lambda *_: torch.backends.cuda.matmul.fp32_precision),
    "cuda",
    "matmul",
)


def tf32_allowed() -> bool:
    return matmul_precision() == "tf32"


def is_intercepted() -> bool:
    """Whether something wants to see each operator: a dispatch mode, a functorch transform or the JIT tracer."""
    return bool(dispatch_modes() or in_functorch() or torch.jit.is_tracing())


def without_dispatch_modes() -> Any:
    """Return a context within which no dispatch mode is in force."""
    cost = "tracers see some operators that compute nothing"
    return private("torch.utils._python_dispatch:_disable_current_modes", cost, contextlib.nullcontext)()


# Tensors.


def _has_address(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


_NO_SUBCLASSES = "sparse tensors in xFormers' style and transformers' masks cannot be made"
_NESTED = "nested tensors stay with PyTorch's multi-head attention"

increment_version = private("torch._C:_increment_version", SLOWER, torch.autograd.graph.increment_version)
has_storage = private("torch._C:_has_storage", SLOWER, _has_address)
is_view = private("torch:Tensor._is_view", SLOWER, lambda _: True)
_unsafe_view = private("torch:ops.aten._unsafe_view", "traced attention copies its output", lambda x, _: x.clone())
make_wrapper_subclass = private("torch:Tensor._make_wrapper_subclass", _NO_SUBCLASSES)
without_subclass_functions = private("torch._C:DisableTorchFunctionSubclass", _NO_SUBCLASSES)
tree_map_only = private("torch.utils._pytree:tree_map_only", _NO_SUBCLASSES)
assert_async = private("torch:_assert_async", "transformers' packed batches cannot be checked in a traced graph")


# A COO tensor's indices as they lie. The public method needs them sorted, and their duplicates summed.
stored_indices = private("torch:Tensor._indices", "a Pattern cannot be made from an uncoalesced tensor", Tensor.indices)


def count_of_writes(tensor: Tensor) -> int | None:
    """Return how often a tensor has been written to, or None if that is not counted, as in inference mode."""
    if tensor.is_inference() or not _all_of("sparse indices are compared by value", "torch:Tensor._version"):
        return None
    return tensor._version


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are simply those in its memory, so that a kernel may be given its address."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    if not has_storage(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_neg():
        return False
    return _has_memory(tensor)


def _has_memory(tensor: Tensor) -> bool:
    """Whether a tensor is other than the zeros that forward mode makes, which have no address."""
    try:
        return tensor.data_ptr() != 0 or tensor.numel() == 0
    except RuntimeError:  # Functionalisation's wrappers refuse to say.
        return False


def unviewed(tensor: Tensor) -> Tensor:
    """Return a tensor that has no history as one that autograd does not take for a view, and so lets be changed."""
    if not is_view(tensor):
        return tensor
    # `detach` would drop a tangent, and cut a graph that a tracer records to differentiate it later.
    return _unsafe_view(tensor, tensor.shape) if dispatch_modes() or may_have_tangents() else tensor.detach()


class _GuardInPython:
    def __init__(self, *tensors: Tensor, dynamic_dims_sizes: list[Any], **_: Any) -> None:
        self._is_static = None not in dynamic_dims_sizes[0]
        self._expected = [(type(tensor), self._facts_of(tensor)) for tensor in tensors]

    def check(self, *values: Any) -> bool:
        pairs = zip(values, self._expected, strict=True)
        return all(type(value) is kind and self._facts_of(value) == facts for value, (kind, facts) in pairs)

    def _facts_of(self, tensor: Tensor) -> tuple[Any, ...]:
        autocasts = is_any_autocast_enabled() and torch.is_autocast_enabled(tensor.device.type)
        modes = is_intercepted(), autocasts, torch.is_inference_mode_enabled()
        layout = (tensor.shape, tensor.stride()) if self._is_static and is_plain(tensor) else tensor.ndim
        return tensor.dtype, tensor.device, layout, tensor.requires_grad, is_plain(tensor), *modes


_TensorGuards = private("torch._C:_dynamo.guards.TensorGuards", SLOWER, _GuardInPython)


def tensor_guard(tensor: Tensor) -> Callable[[Any], bool]:
    """Return Dynamo's test for a tensor like this one, of any sizes and strides.

    It compares the type, dtype, device, rank, `requires_grad` and dispatch keys. The keys include those of the modes
    in force, so it also tells whether autocast is on, and all that `is_plain` and `is_intercepted` do, but for some
    dispatch modes: it overlooks those of `make_fx` and of selective checkpointing.
    """
    unknown = [[None] * tensor.ndim]
    return _TensorGuards(tensor, dynamic_dims_sizes=unknown, dynamic_dims_strides=unknown).check


def static_guard(*tensors: Tensor) -> Callable[..., bool]:
    """As `tensor_guard`, for these tensors at once, with their sizes and strides. It fails if two are one object."""
    sizes, strides = [list(tensor.shape) for tensor in tensors], [list(tensor.stride()) for tensor in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


class NestedFunctions(NamedTuple):
    """For nested tensors of strided layout. The first three give the arguments that the last takes after a buffer."""

    sizes: Callable[[Tensor], Tensor]
    strides: Callable[[Tensor], Tensor]
    offsets: Callable[[Tensor], Tensor]
    from_buffer: Callable[..., Tensor]


def nested_functions() -> NestedFunctions | None:
    paths = [f"torch:Tensor._nested_tensor_{name}" for name in ("size", "strides", "storage_offsets")]
    found = _all_of(_NESTED, *paths, "torch:_nested_view_from_buffer")
    return found and NestedFunctions(*found)


def _all_of(cost: str, *paths: str) -> Any:
    """Return a list of what the paths name or, with a warning, None."""
    for path in paths:
        if find(path) is None:
            warn_of_missing(path, cost)
            return None
    return [find(path) for path in paths]


# Kernels and operators.


class CudaFunctions(NamedTuple):
    empty_strided: Callable[..., Tensor]  # Inductor's, on the current device; it ignores deterministic mode
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]


def cuda_functions() -> CudaFunctions:
    """Return what each launch needs. A CPU build of PyTorch lacks some of it."""

    def empty_strided(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    return CudaFunctions(
        private("torch._C:_dynamo.guards._empty_strided_cuda", SLOWER, empty_strided),
        private("torch._C:_cuda_getDevice", SLOWER, torch.cuda.current_device),
        private("torch._C:_cuda_getCurrentRawStream", SLOWER, lambda gpu: torch.cuda.current_stream(gpu).cuda_stream),
    )


@functools.cache
def fused_attention(kernel: str | None) -> list[Callable[..., Any]] | None:
    """Return the two passes of one of PyTorch's fused attention kernels."""
    paths = f"torch:_scaled_dot_product_{kernel}", f"torch:ops.aten._scaled_dot_product_{kernel}_backward.default"
    return _all_of("attention that has no kernel of foveal's is slower", *paths) if kernel else None


def is_copy_or_alias(op: Any) -> bool:
    """Whether an operator that a dispatch handler gets returns its argument's values, perhaps converted."""
    return str(op.overloadpacket) in ("aten.clone", "aten.detach", "aten.to", "aten._to_copy")


def aten_operator(name: str, cost: str) -> Any:
    """Return an operator that may be private, for foveal to override, or None."""
    found = _all_of(cost, f"torch:ops.aten.{name}.default")
    return found and found[0]


# Without this, a library's kernels go when it is collected.
destroy_library = private("torch.library:Library._destroy", "an override may outlast its removal", lambda _: None)
# The dispatcher that traces a program remembers each operator's kernel for a key, and does not notice a new one.
forget_kernel = private(
    "torch._ops:OpOverload._uncache_dispatch", "torch.compile may not see an override start or end", lambda *_: None
)


def process_group_named(name: str) -> Any:
    path = "torch.distributed.distributed_c10d:_resolve_process_group"
    return private(path, "distributed attention cannot run")(name)


def forward_hooks_of(module: torch.nn.Module) -> list[dict[int, Any]]:
    """Return a module's tables, by the ids of hooks: its pre-hooks, its hooks, and which of those always run."""
    names = "_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called"
    for name in names:
        if not hasattr(module, name):
            raise NotImplementedError(missing(f"torch.nn:Module.{name}", "it cannot be enabled for single modules"))
    return [getattr(module, name) for name in names]


def description_of_timer(timer: Any) -> str | None:
    """Return the description that a `torch.utils.benchmark.Timer` was given, if that can be told before it runs."""
    return getattr(getattr(timer, "_task_spec", None), "description", None)


# Autograd.

_LEVEL = "torch.autograd.forward_ad:_current_level"
_NO_TRANSFORMS = "torch.func cannot differentiate foveal's operators"
_NO_BATCHED_GRADIENTS = "is_grads_batched cannot be used"
_traced_forward_mode = False


def _is_in_a_dual_level() -> bool:
    return forward_ad._current_level >= 0


# Whether any tensor may have a tangent.
in_forward_mode = _is_in_a_dual_level if find(_LEVEL) is not None else private(_LEVEL, SLOWER, lambda: True)
_tracing_context = private("torch._guards:TracingContext.try_get", SLOWER, object)
_will_execute = private("torch._C:_will_engine_execute_node", "some gradients are computed in vain", lambda _: True)
_below_autograd = private("torch._C:_AutoDispatchBelowAutograd", SLOWER, contextlib.nullcontext)
_without_autograd = private(
    "torch._C:_after_autograd_keyset.__and__", SLOWER, lambda keys: keys.remove(keys.highestPriorityTypeId())
)
_is_legacy_batched = private("torch._C:_functorch.is_legacy_batchedtensor", _NO_BATCHED_GRADIENTS)
_remove_batch_dim = private("torch:_remove_batch_dim", _NO_BATCHED_GRADIENTS)
_add_batch_dim = private("torch:_add_batch_dim", _NO_BATCHED_GRADIENTS)


def may_have_tangents() -> bool:
    """As `in_forward_mode`, for kernels that a compiled graph may call.

    Such a graph enters forward mode without telling Python. But Dynamo does tell it while it traces that graph.
    """
    global _traced_forward_mode
    if in_forward_mode():
        _traced_forward_mode = _traced_forward_mode or _tracing_context() is not None
        return True
    return _traced_forward_mode or in_functorch()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply`, less its search for functorch's transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def apply_at_this_level(function: type[torch.autograd.Function], *args: Any) -> Any:
    """Apply a function in an autograd kernel, which the dispatcher calls once for each level of a transform."""
    if not in_functorch():
        return direct_apply(function)(*args)
    with private("torch._functorch.utils:enable_single_level_autograd_function", _NO_TRANSFORMS)():
        return _single_level(function).apply(*args)


@functools.cache
def _single_level(function: type[torch.autograd.Function]) -> Any:
    """Give the same methods the class that functorch's own rules use. A transform would run any other by itself."""
    if (base := find(path := "torch.autograd.function:_SingleLevelFunction")) is None:
        raise NotImplementedError(missing(path, _NO_TRANSFORMS))
    methods = {name: value for name, value in vars(function).items() if isinstance(value, staticmethod)}
    return type(function.__name__, (base,), methods)


def will_run(node: Any) -> bool:
    """In a backward pass: whether a gradient that it was asked for lies at or behind this node."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # It refuses to answer for a leaf whose gradient `torch.autograd.grad` returns.
        return True


def redispatch_below_autograd(op: Any, keys: Any, args: tuple[Any, ...]) -> Any:
    with _below_autograd():
        return op.redispatch(_without_autograd(keys), *args)


def legacy_batch_level(value: Any) -> int:
    """Return the innermost level at which the vmap behind `is_grads_batched` maps over a value, or 0.

    Nothing reports it. But removing a level that a tensor lacks gives an axis of the size that is asked for.
    """
    if not (isinstance(value, Tensor) and _is_legacy_batched(value)):
        return 0
    return next((level for level in range(_LEGACY_LEVELS, 0, -1) if len(remove_legacy_batch(value, level))), 0)


def remove_legacy_batch(tensor: Tensor, level: int) -> Tensor:
    return _remove_batch_dim(tensor, level, 0, 0)


def add_legacy_batch(tensor: Tensor, level: int) -> Tensor:
    return _add_batch_dim(tensor, 0, level)


# Activation checkpointing.


def checkpointed_functions() -> list[tuple[type, str]]:
    """Return the classes and attributes in which each kind of checkpoint keeps the function that it will repeat.

    DeepSpeed, Megatron and others name it in their autograd functions as PyTorch's reentrant checkpoint does.
    """
    cost = "override_sdpa must stay on until a checkpointed backward pass has ended"
    frames = _all_of(cost, "torch.utils.checkpoint:_CheckpointFrame") or ()
    return [(torch.autograd.function.BackwardCFunction, "run_function"), *[(frame, "recompute_fn") for frame in frames]]


@contextlib.contextmanager
def marked_as_checkpointed() -> Iterator[None]:
    """Mark the operators that AOTAutograd traces in this block as it marks those within a checkpoint."""
    with torch.fx.traceback.preserve_node_meta():
        torch.fx.traceback.current_meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.PREFER_RECOMPUTE
        yield


def saved_by_selective_checkpointing(tensor: Tensor) -> Tensor:
    """Return a copy that selective checkpointing saves whatever its policy, or outside it the tensor itself."""
    stack = [_dispatch_mode_at(index) for index in range(dispatch_modes())]
    if not (modes := [mode for mode in stack if type(mode).__module__ == torch.utils.checkpoint.__name__]):
        return tensor
    with contextlib.ExitStack() as policies:
        for mode in modes:
            policies.callback(setattr, mode, "policy_fn", getattr(mode, "policy_fn", None))
            mode.policy_fn = lambda *_, **__: torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE
        return tensor.clone()


# Tracing and compiling.

# The types of the tensors with which torch.compile traces. Without one, it leaves attention to PyTorch.
FakeTensor = find("torch._subclasses.fake_tensor:FakeTensor")
FunctionalTensor = find("torch._subclasses.functional_tensor:FunctionalTensor")
is_fake = private("torch._subclasses.fake_tensor:is_fake", "reports count traced calls too", lambda _: False)
check_when_run = private("torch:_check", "compiled programs check fewer of their arguments", lambda _: None)


def untraced() -> Any:
    """Return a context within which `make_fx` records nothing. Its module is slow to import."""
    path = "torch.fx.experimental.proxy_tensor:disable_proxy_modes_tracing"
    return private(path, "traced graphs hold some operators that compute nothing", contextlib.nullcontext)()


def is_tracing_for_compiler() -> bool:
    """Whether AOTAutograd is tracing, for a graph that it may divide into the two passes."""
    return bool(dispatch_modes()) and torch.fx.traceback.has_preserved_node_meta() and not torch.compiler.is_exporting()


def hide_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, but in place, at no cost for each call, and without importing Dynamo."""
    names = "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP"
    if not (found := _all_of(SLOWER, *(f"torch._C:_dynamo.eval_frame.{name}" for name in names))):
        return torch.compiler.disable(function)
    set_strategy, strategy, skip = found
    set_strategy(function.__code__, strategy(skip, skip))
    return function


def constant_to_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.assume_constant_result`, but without importing Dynamo, and for cached functions too."""

    def call(*args: Any) -> Any:
        return function(*args)

    call.__dict__["_dynamo_marked_constant"] = True
    return call


def origin_in_graph(tensor: Tensor) -> tuple[str, tuple[tuple[Any, ...], ...]]:
    """Under Dynamo: follow a tensor back through Python's `abs` and `[]`.

    Return the name of the node where that ends, and the methods and constant arguments that lead from it to the tensor.
    """
    if reason := _without_comptime():
        raise TypeError(reason)
    from torch._dynamo.comptime import comptime

    comptime(_note_origin)
    return _noted_origin()


@constant_to_dynamo
def _without_comptime() -> str:
    path = "torch._dynamo.comptime:comptime"
    return "" if find(path) else missing(path, "`abs` in a score or mask function breaks the graph")


def _note_origin(context: Any) -> None:
    node = context.get_local("tensor").as_proxy().node
    steps: list[tuple[Any, ...]] = []
    while node.target in (operator.abs, operator.getitem):
        steps.insert(0, (f"__{node.target.__name__}__", *node.args[1:]))
        node = node.args[0]
    _origins.append((node.name, tuple(steps)))


_origins: list[Any] = []
_noted_origin = constant_to_dynamo(_origins.pop)
