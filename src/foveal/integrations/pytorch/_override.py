"""`foveal.override_sdpa`.

The override lives in PyTorch's dispatcher. So it holds however the function was imported, in every thread, for callers
in C++, and when `torch.compile` traces the operator.
"""

import contextlib
import inspect
import itertools
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._attention import Packed, attention
from ..._runtime.torch_internals import (
    FakeTensor,
    aten_operator,
    checkpointed_functions,
    destroy_library,
    forget_kernel,
    nested_functions,
)
from ..._version import __version__
from .. import _report
from ._routing import try_sdpa, why_not

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
# torch.compile's disk caches know a graph by its operators, and cannot tell which kernels were traced behind them.
_CACHE_TAG = f"+foveal-{__version__}"
_PADDING_MASK = 1  # the `mask_type` of a (batch, keys) mask; the other types broadcast as they are
_HIDING = -9000  # A float mask that adds this or less, such as BERT's -10000 in bf16, leaves its key no weight.


class _Thread(threading.local):
    """While a thread repeats a checkpointed function, it sees the override as that function first did."""

    is_overridden = False
    ignored: frozenset["SdpaOverride"] = frozenset()


_lock = threading.Lock()
_handles: set["SdpaOverride"] = set()
_users: set[object] = set()  # The kernels stay installed for the handles, and for the recomputations that are running.
_installed = contextlib.ExitStack()
_thread = _Thread()


class SdpaOverride:
    """What `override_sdpa` returns. The override ends once every such handle has been removed."""

    def __enter__(self) -> "SdpaOverride":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def remove(self) -> None:
        _handles.discard(self)
        _release(self)


def override_sdpa() -> SdpaOverride:
    """Send `torch.nn.functional.scaled_dot_product_attention` to foveal, from now on and in every thread.

    That includes the calls of `nn.MultiheadAttention` and the transformer layers. A call that foveal does not take, or
    for which it has no kernel on a GPU, stays with PyTorch. Use the result as a context manager, or call its
    `remove()`, to undo the override.
    """
    _acquire(handle := SdpaOverride())
    _handles.add(handle)
    return handle


def _is_on() -> bool:
    return _thread.is_overridden or not _handles <= _thread.ignored


def _acquire(user: object) -> None:
    with _lock:
        if not _users:
            _install()
        _users.add(user)


def _release(user: object) -> None:
    with _lock:
        _users.discard(user)
        if not _users:
            _installed.close()


def _install() -> None:
    kernels = KernelOverrides()
    _installed.callback(kernels.remove)
    for device in ("CPU", "CUDA"):
        for key in (f"Autograd{device}", device):  # inference mode skips the first
            kernels.add("scaled_dot_product_attention", key, _sdpa)
        for key in (device, f"NestedTensor{device}"):
            kernels.replace("_native_multi_head_attention", key, _while_on(_multi_head_attention))
        kernels.replace("_nested_tensor_from_mask_left_aligned", device, _while_on(_refuse_soft_padding))
    # Under vmap, PyTorch would decompose the call before it came to those keys.
    kernels.replace("scaled_dot_product_attention", "FuncTorchVmapMode", _while_on(_sdpa))
    for owner, name in checkpointed_functions():
        setattr(owner, name, _CheckpointedFunction(name))
        _installed.callback(delattr, owner, name)
    _tag_compiler_caches()
    _installed.callback(_untag_compiler_caches)


def _while_on(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: kernel(*args, **kwargs) if _is_on() else None


def _tag_compiler_caches() -> None:
    if _CACHE_TAG not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _CACHE_TAG


def _untag_compiler_caches() -> None:
    torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.replace(_CACHE_TAG, "")


def _sdpa(*args: Any, **kwargs: Any) -> Tensor:
    if type(args[0]) is FakeTensor:  # newer releases keep the tag per thread, and this may be another thread
        _tag_compiler_caches()
    # An exported program must run without foveal, as it would have without the override.
    out = try_sdpa(*args, **kwargs) if _is_on() and not torch.compiler.is_exporting() else None
    return _SDPA.decompose(*args, **kwargs) if out is None else out


class _Recomputation:
    """A checkpointed function that runs with the override on or off, as it did in the forward pass.

    Otherwise it would drop other entries, and save other tensors, whenever the override starts or ends in between.
    """

    def __init__(self, function: Callable[..., Any], is_overridden: bool) -> None:
        self._function, self._is_overridden = function, is_overridden

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _seeing_override(self._is_overridden):
            return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_function"), name)


@contextlib.contextmanager
def _seeing_override(is_on: bool) -> Iterator[None]:
    """Turn the override on or off in this thread alone. One that starts within the block counts all the same."""
    before = _thread.is_overridden, _thread.ignored
    _acquire(user := object())
    _thread.is_overridden, _thread.ignored = is_on, frozenset(_handles)
    try:
        yield
    finally:
        _thread.is_overridden, _thread.ignored = before
        _release(user)


class _CheckpointedFunction:
    """While the kernels are installed, this stands for the attribute in which a checkpoint keeps its function.

    What it stores outlasts it. A function that it did not store is from a forward pass without the override.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, checkpoint: Any, function: Any) -> None:
        vars(checkpoint)[self._name] = _Recomputation(function, _is_on()) if callable(function) else function

    def __get__(self, checkpoint: Any, owner: type | None = None) -> Any:
        if checkpoint is None or self._name not in vars(checkpoint):
            raise AttributeError(self._name)
        stored = vars(checkpoint)[self._name]
        return _Recomputation(stored, False) if callable(stored) and type(stored) is not _Recomputation else stored

    def __delete__(self, checkpoint: Any) -> None:
        del vars(checkpoint)[self._name]


class KernelOverrides:
    """Kernels of `aten` operators that stay registered until `remove()`."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        self._registered: list[tuple[Any, torch.DispatchKey]] = []

    def add(self, name: str, key: str, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
        """Register a kernel for a dispatch key."""
        self._library.impl(name, kernel, key, with_keyset=with_keyset)
        self._registered.append((getattr(torch.ops.aten, name).default, getattr(torch.DispatchKey, key)))
        forget_kernel(*self._registered[-1])

    def replace(self, name: str, key: str, kernel: Callable[..., Any]) -> None:
        """Put `kernel` in front of PyTorch's, which still gets every call for which it returns None."""
        if (operator := aten_operator(name, "the calls that went through it stay with PyTorch")) is None:
            return
        has_original = operator.has_kernel_for_dispatch_key(getattr(torch.DispatchKey, key))
        original = torch.library.get_kernel(operator, key) if has_original else None

        def with_fallback(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
            if (result := kernel(*args, **kwargs)) is not None:
                return result
            if original is None:
                raise NotImplementedError(f"neither foveal nor PyTorch has a {key} kernel for this call to {name}")
            return original.call_boxed(keys, *args, **kwargs)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self.add(name, key, with_fallback, with_keyset=True)

    def remove(self) -> None:
        destroy_library(self._library)
        for operator, key in self._registered:
            forget_kernel(operator, key)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None] | None:
    """Run self-attention with its projections, or return None to leave the call to PyTorch.

    This is the operator behind the inference fast path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.
    Switching that path off would be simpler, but it would change what a padded `nn.TransformerEncoder` returns, and
    refuse nested tensors.
    """
    if reason := _unsupported(query, key, value, embed_dim // num_head, mask, need_weights, mask_type):
        _report.declined("nn.MultiheadAttention", query, key, reason)
        return None
    if query.is_nested:
        if (nested := nested_functions()) is None:
            return None
        query = query.contiguous()
        tokens, sequences = query.values().view(-1, embed_dim), _packed(nested.sizes(query), query.device)
        q, k, v = F.linear(tokens, qkv_weight, qkv_bias).unflatten(-1, (3, num_head, -1)).unbind(1)
        out = F.linear(attention(q, k, v, sequences=sequences).flatten(1), proj_weight, proj_bias)
        layout = nested.sizes(query), nested.strides(query), nested.offsets(query)
        return nested.from_buffer(out.flatten(), *layout), None

    q, k, v = F.linear(query, qkv_weight, qkv_bias).unflatten(-1, (3, num_head, -1)).permute(2, 0, 3, 1, 4)
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        # A float mask is added to the scores, as in training. PyTorch's kernel hides every key whose entry is not zero.
        mask = mask if mask.is_floating_point() else mask.logical_not()
    out = F.scaled_dot_product_attention(q, k, v, mask)
    return F.linear(out.transpose(1, 2).flatten(2), proj_weight, proj_bias), None


def _refuse_soft_padding(*_: Tensor) -> bool | None:
    """Keep `nn.TransformerEncoder` from dropping tokens that a float padding mask only weighs down.

    This answers its question whether the padding may be cut off, or returns None to leave that to PyTorch. The operator
    is told only which entries are zero, so the mask itself is read from the caller's frame.
    """
    code = torch.nn.TransformerEncoder.forward.__code__
    callers = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code is code)
    mask = next((frame.f_locals.get("src_key_padding_mask") for frame in callers), None)
    return None if mask is None or ((mask == 0) | (mask <= _HIDING)).all() else False


def _unsupported(
    query: Tensor, key: Tensor, value: Tensor, dim: int, mask: Tensor | None, need_weights: bool, mask_type: int | None
) -> str | None:
    if need_weights:
        return "need_weights=True asks for the attention weights, which foveal never forms"
    if query is not key or key is not value or query.ndim != 3 or not query.numel():
        return "not self-attention over a batch of tokens"
    if mask is not None and (mask_type is None or query.is_nested):
        return "a mask of unknown type"
    if not query.is_nested:
        return None  # scaled_dot_product_attention decides
    head = query.values()[:dim]
    return why_not(head, head, head)


def _packed(sizes: Tensor, device: torch.device) -> Packed:
    lengths = sizes[:, 0].tolist()  # they are kept on the host
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    return Packed(offsets, max_seqlen_q=max(lengths), max_seqlen_k=max(lengths))
