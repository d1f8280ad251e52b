"""Replace kernels in PyTorch's dispatcher, and put them back."""

import warnings
from collections.abc import Callable
from typing import Any

import torch


class KernelOverrides:
    """Kernels of `aten` operators that stay registered until `remove()`."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")

    def add(self, name: str, key: str, kernel: Callable[..., Any]) -> None:
        """Register a kernel for a dispatch key that has none of its own."""
        self._library.impl(name, kernel, key)

    def replace(self, name: str, key: str, kernel: Callable[..., Any]) -> None:
        """Put `kernel` in front of PyTorch's, which still gets every call for which it returns None."""
        operator = getattr(torch.ops.aten, name).default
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
            self._library.impl(name, with_fallback, key, with_keyset=True)

    def remove(self) -> None:
        self._library._destroy()
