"""Check the arguments of the sparse operators. Only shapes, dtypes and devices are read."""

import math
from typing import Any

import torch
from torch import Tensor

from .._runtime import autocast_inputs
from .._runtime.checks import FLOATS
from ._pattern import Pattern

STRATEGIES = ("gather", "tiles")


def indices_of(pattern: Pattern) -> tuple[Tensor, Tensor, int]:
    if not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a foveal.sparse.Pattern, got {type(pattern).__name__}")
    csr = pattern._csr
    return csr.offsets, csr.columns, csr.width


def checked_tensors(
    indices: tuple[Tensor, Tensor, int], names: tuple[str, ...], *tensors: Tensor, autocast: bool = True
) -> tuple[Tensor, ...]:
    """Dense floating-point tensors of one dtype, on the pattern's device."""
    device = indices[0].device
    for name, tensor in zip(names, tensors, strict=True):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            got = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{name} must be a dense tensor, got {got}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} and the pattern on {device}: move one of them with to()")
    if autocast:
        tensors = autocast_inputs(*tensors)
    dtype = tensors[0].dtype
    if dtype not in FLOATS:
        raise TypeError(f"{names[0]} must be fp16, bf16, fp32 or fp64, got {dtype}")
    for i in range(1, len(tensors)):
        if tensors[i].dtype != dtype:
            raise TypeError(f"{names[i]} must have the dtype of {names[0]}, {dtype}, got {tensors[i].dtype}")
    return tensors


def check_values(values: Tensor, pattern: Pattern) -> None:
    if values.ndim != 2 or values.shape[1] != pattern.nnz:
        raise wrong_shape("values", values, f"(batch, {pattern.nnz})", pattern)


def checked_strategy(strategy: str | None) -> str:
    if strategy is not None and strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {STRATEGIES} or None, got {strategy!r}")
    return strategy or ""


def checked_scale(scale: Any) -> float:
    if isinstance(scale, (Tensor, str)) or not (isinstance(scale, (int, float)) or hasattr(scale, "__float__")):
        raise TypeError(f"scale must be a Python number, got {type(scale).__name__}")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")
    return float(scale)


def wrong_shape(name: str, tensor: Tensor, needed: str, pattern: Pattern) -> ValueError:
    return ValueError(f"{name} must have shape {needed} to go with {pattern}, got {tuple(tensor.shape)}")
