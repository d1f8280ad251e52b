"""`foveal.override_sdpa`.

The override lives in PyTorch's dispatcher. So it holds however the function was imported, in every thread, for callers
in C++, and when `torch.compile` traces the operator.
"""

import threading
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from ..._version import __version__
from ._kernels import KernelOverrides
from ._multi_head import multi_head_attention
from ._routing import try_sdpa

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
# torch.compile's disk caches know a graph by its operators, and cannot tell which kernels were traced behind them.
_CACHE_TAG = f"+foveal-{__version__}"

_lock = threading.Lock()
_handles: set["SdpaOverride"] = set()
_kernels: list[KernelOverrides] = []


class SdpaOverride:
    """What `override_sdpa` returns. The override ends once every such handle has been removed."""

    def __enter__(self) -> "SdpaOverride":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def remove(self) -> None:
        with _lock:
            _handles.discard(self)
            if _kernels and not _handles:
                _kernels.pop().remove()
                torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.replace(_CACHE_TAG, "")


def override_sdpa() -> SdpaOverride:
    """Send `torch.nn.functional.scaled_dot_product_attention` to foveal, from now on and in every thread.

    That includes the calls of `nn.MultiheadAttention` and the transformer layers. A call that foveal does not take, or
    for which it has no kernel on a GPU, stays with PyTorch. Use the result as a context manager, or call its
    `remove()`, to undo the override.
    """
    with _lock:
        if not _kernels:
            _kernels.append(_install())
            _tag_compiler_caches()
        _handles.add(handle := SdpaOverride())
    return handle


def _install() -> KernelOverrides:
    kernels = KernelOverrides()
    for device in ("CPU", "CUDA"):
        for key in (f"Autograd{device}", device):  # inference mode skips the first
            kernels.add("scaled_dot_product_attention", key, _sdpa)
        for key in (device, f"NestedTensor{device}"):
            kernels.replace("_native_multi_head_attention", key, multi_head_attention)
    # Under vmap, PyTorch would decompose the call before it came to those keys.
    kernels.replace("scaled_dot_product_attention", "FuncTorchVmapMode", _sdpa)
    return kernels


def _tag_compiler_caches() -> None:
    if _CACHE_TAG not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _CACHE_TAG


def _sdpa(*args: Any, **kwargs: Any) -> Tensor:
    if type(args[0]) is FakeTensor:  # newer releases keep the tag per thread, and this may be another thread
        _tag_compiler_caches()
    # An exported program must run without foveal, as it would have without the override.
    out = None if torch.compiler.is_exporting() else try_sdpa(*args, **kwargs)
    return _SDPA.decompose(*args, **kwargs) if out is None else out
