"""The public functions of foveal.sparse. Their checks read only shapes, dtypes and devices."""

import math
from typing import Any

import torch
from torch import Tensor

from .._runtime import autocast_inputs
from . import _op
from ._calls import noted, repeat
from ._pattern import Pattern

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
STRATEGIES = ("gather", "tiles")


def sddmm(a: Tensor, b: Tensor, pattern: Pattern, *, strategy: str | None = None) -> Tensor:
    """The entries of `a @ b.mT` that the pattern holds: `(B, M, K)` and `(B, N, K)` give `(B, nnz)`, row-major.

    Args:
        strategy: `"gather"` takes one dot product for each entry, and `"tiles"` multiplies whole tiles on the tensor
            cores. A named strategy runs or raises. By default, the one that suits the pattern.
    """
    strategy = _checked_strategy(strategy)
    if (out := repeat("sddmm", pattern, (a, b), strategy)) is not None:
        return out
    indices = _indices_of(pattern)
    a, b = _checked(indices, ("a", "b"), a, b)
    a_shape, height, width = a.shape, indices[0].shape[0] - 1, indices[2]
    if len(a_shape) != 3 or a_shape[1] != height:
        raise _wrong_shape("a", a, f"(batch, {height}, K)", pattern)
    if b.shape != (a_shape[0], width, a_shape[2]):
        raise _wrong_shape("b", b, f"({a_shape[0]}, {width}, {a_shape[2]})", pattern)
    return noted(_op.sddmm(a, b, *indices, strategy), "sddmm", pattern, (a, b), strategy)


def softmax(values: Tensor, pattern: Pattern) -> Tensor:
    """The softmax of `(B, nnz)` values over the entries of each row. A row of nothing but `-inf` gives zeros."""
    if (out := repeat("softmax", pattern, (values,))) is not None:
        return out
    indices = _indices_of(pattern)
    (values,) = _checked(indices, ("values",), values, autocast=False)
    _check_values(values, pattern)
    return noted(_op.softmax(values, *indices), "softmax", pattern, (values,))


def spmm(values: Tensor, pattern: Pattern, dense: Tensor) -> Tensor:
    """The sparse matrices that `(B, nnz)` values fill, times `(B, N, K)` dense ones: `(B, M, K)`."""
    if (out := repeat("spmm", pattern, (values, dense))) is not None:
        return out
    indices = _indices_of(pattern)
    values, dense = _checked(indices, ("values", "dense"), values, dense)
    _check_values(values, pattern)
    if dense.ndim != 3 or dense.shape[:2] != (values.shape[0], pattern.shape[1]):
        raise _wrong_shape("dense", dense, f"({values.shape[0]}, {pattern.shape[1]}, K)", pattern)
    return noted(_op.spmm(values, dense, *indices, False), "spmm", pattern, (values, dense))


def attention(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, *, scale: float | None = None, strategy: str | None = None
) -> Tensor:
    """Attention in which query `i` sees key `j` if the pattern holds `(i, j)`. The scores are never stored.

    Tensors are `(batch, length, heads, dim)`. K and V may have fewer heads than Q, and V its own dim. A query that
    sees no key has output 0. `scale` is by default `dim ** -0.5`, and `strategy` is as for `sddmm`.
    """
    indices = _indices_of(pattern)
    q, k, v = _checked(indices, ("q", "k", "v"), q, k, v)
    queries, keys = pattern.shape
    if q.ndim != 4 or q.shape[1] != queries:
        raise _wrong_shape("q", q, f"(batch, {queries}, heads, dim)", pattern)
    batch, _, heads, dim = q.shape
    if k.ndim != 4 or (k.shape[0], k.shape[1], k.shape[3]) != (batch, keys, dim):
        raise _wrong_shape("k", k, f"({batch}, {keys}, kv heads, {dim})", pattern)
    if v.ndim != 4 or v.shape[:3] != k.shape[:3]:
        raise _wrong_shape("v", v, f"({batch}, {keys}, {k.shape[2]}, dim)", pattern)
    if heads != k.shape[2] and (k.shape[2] == 0 or heads % k.shape[2]):
        raise ValueError(f"q's {heads} heads must be a multiple of k's {k.shape[2]}")
    if dim == 0:
        raise ValueError(f"q's dim must be at least 1, got shape {tuple(q.shape)}")
    scale = dim**-0.5 if scale is None else _checked_scale(scale)
    return _op.attention(q, k, v, *indices, scale, _checked_strategy(strategy))[0]


def _indices_of(pattern: Pattern) -> tuple[Tensor, Tensor, int]:
    if not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a foveal.sparse.Pattern, got {type(pattern).__name__}")
    csr = pattern._csr
    return csr.offsets, csr.columns, csr.width


def _checked(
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


def _check_values(values: Tensor, pattern: Pattern) -> None:
    if values.ndim != 2 or values.shape[1] != pattern.nnz:
        raise _wrong_shape("values", values, f"(batch, {pattern.nnz})", pattern)


def _checked_strategy(strategy: str | None) -> str:
    if strategy is not None and strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {STRATEGIES} or None, got {strategy!r}")
    return strategy or ""


def _checked_scale(scale: Any) -> float:
    if isinstance(scale, (Tensor, str)) or not (isinstance(scale, (int, float)) or hasattr(scale, "__float__")):
        raise TypeError(f"scale must be a Python number, got {type(scale).__name__}")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")
    return float(scale)


def _wrong_shape(name: str, tensor: Tensor, needed: str, pattern: Pattern) -> ValueError:
    return ValueError(f"{name} must have shape {needed} to go with {pattern}, got {tuple(tensor.shape)}")
