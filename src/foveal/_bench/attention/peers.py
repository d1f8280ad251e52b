"""foveal and its peers behind one signature: `attend(q, k, v, causal=...)`, in foveal's layout."""

import functools
import importlib
import re
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..._attention import attention, explain
from ..case import Unavailable

Attend = Callable[..., Tensor]

_FORWARD_ONLY_FA3 = "fa3_fwd_interface"


def usual_implementations(device: torch.device) -> dict[str, Attend]:
    if device.type != "cuda":
        return {"foveal": attention, "PyTorch": pytorch}
    return {"foveal": attention, "cuDNN": cudnn, "FlashAttention-3": fa3, "PyTorch flash": flash}


def ours(backend: str) -> Attend:
    """foveal on one backend. That it cannot run on this card is no failure."""

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        try:
            return attention(q, k, v, backend=backend, **options)
        except ValueError:
            if reasons := explain(q, k, v, backend=backend, **options).reasons.get(backend):
                raise Unavailable("; ".join(reasons)) from None
            raise

    return attend


def pytorch(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, bias: Any = None, dropout_p: float = 0) -> Tensor:
    """PyTorch's own choice of kernel."""
    if causal and q.shape[1] != k.shape[1]:
        # Imported here because it brings in the whole of Dynamo.
        from torch.nn.attention.bias import causal_lower_right

        causal, bias = False, causal_lower_right(q.shape[1], k.shape[1])
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = scaled_dot_product_attention(q, k, v, bias, dropout_p, causal, enable_gqa=q.shape[1] != k.shape[1])
    return out.transpose(1, 2)


def _pytorch_on(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    if backend == SDPBackend.CUDNN_ATTENTION and options.get("causal") and q.shape[1] != k.shape[1]:
        raise Unavailable("PyTorch can give it this causal rule only as a dense mask")
    # PyTorch gives its reasons for refusing as warnings, and then raises an error that holds none.
    with sdpa_kernel(backend), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return pytorch(q, k, v, **options)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reasons = (re.sub(r"\s*\(Triggered internally.*", "", str(w.message), flags=re.DOTALL) for w in caught)
            telling = [reason for reason in reasons if not re.search("not used because|runtime disabled", reason)]
            raise Unavailable(" ".join(telling) or str(error).partition("\n")[0]) from error


cudnn = functools.partial(_pytorch_on, SDPBackend.CUDNN_ATTENTION)
flash = functools.partial(_pytorch_on, SDPBackend.FLASH_ATTENTION)
efficient = functools.partial(_pytorch_on, SDPBackend.EFFICIENT_ATTENTION)


def fa3(q: Tensor, k: Tensor, v: Tensor, *packing: Any, **options: Any) -> Tensor:
    """`packing` is the offsets of the queries and of the keys, and then the greatest length of each."""
    interface = flash_attention_3(q.device)
    if q.requires_grad and interface.__name__ == _FORWARD_ONLY_FA3:
        # Its backward pass does not raise: it returns uninitialised memory.
        raise Unavailable("the fa3-fwd build has no backward pass")
    function = interface.flash_attn_varlen_func if packing else interface.flash_attn_func
    return fa3_output(function(q, k, v, *packing, **options))


def fa3_output(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result  # older builds also return the LSE


@functools.cache
def flash_attention_3(device: torch.device) -> ModuleType:
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        raise Unavailable("needs a Hopper GPU")
    reason = "not installed: pip install fa3-fwd"
    for name in ("flash_attn_interface", _FORWARD_ONLY_FA3):
        try:
            interface = importlib.import_module(name)
        except (ImportError, OSError) as error:
            if getattr(error, "name", None) != name:
                reason = f"{name} cannot be imported: {error}"
            continue
        # After `foveal.compat.install()`, the first name is foveal itself.
        if not interface.flash_attn_func.__module__.startswith("foveal"):
            return interface
    raise Unavailable(reason)
