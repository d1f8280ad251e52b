"""The public functions of foveal.sparse."""

from torch import Tensor

from .._runtime import fast_path
from . import _op
from ._checks import check_values, checked_scale, checked_strategy, checked_tensors, indices_of, wrong_shape
from ._pattern import Pattern


@fast_path
def sddmm(a: Tensor, b: Tensor, pattern: Pattern, *, strategy: str | None = None) -> Tensor:
    """The entries of `a @ b.mT` that the pattern holds: `(B, M, K)` and `(B, N, K)` give `(B, nnz)`, row-major.

    Args:
        strategy: `"gather"` takes one dot product for each entry, and `"tiles"` multiplies whole tiles on the tensor
            cores. A named strategy runs or raises. By default, the one that suits the pattern.
    """
    strategy = checked_strategy(strategy)
    indices = indices_of(pattern)
    a, b = checked_tensors(indices, ("a", "b"), a, b)
    a_shape, height, width = a.shape, indices[0].shape[0] - 1, indices[2]
    if len(a_shape) != 3 or a_shape[1] != height:
        raise wrong_shape("a", a, f"(batch, {height}, K)", pattern)
    if b.shape != (a_shape[0], width, a_shape[2]):
        raise wrong_shape("b", b, f"({a_shape[0]}, {width}, {a_shape[2]})", pattern)
    return _op.sddmm(a, b, *indices, strategy)


@fast_path
def softmax(values: Tensor, pattern: Pattern) -> Tensor:
    """The softmax of `(B, nnz)` values over the entries of each row. A row of nothing but `-inf` gives zeros."""
    indices = indices_of(pattern)
    (values,) = checked_tensors(indices, ("values",), values, autocast=False)
    check_values(values, pattern)
    return _op.softmax(values, *indices)


@fast_path
def spmm(values: Tensor, pattern: Pattern, dense: Tensor) -> Tensor:
    """The sparse matrices that `(B, nnz)` values fill, times `(B, N, K)` dense ones: `(B, M, K)`."""
    indices = indices_of(pattern)
    values, dense = checked_tensors(indices, ("values", "dense"), values, dense)
    check_values(values, pattern)
    if dense.ndim != 3 or dense.shape[:2] != (values.shape[0], pattern.shape[1]):
        raise wrong_shape("dense", dense, f"({values.shape[0]}, {pattern.shape[1]}, K)", pattern)
    return _op.spmm(values, dense, *indices, False)


@fast_path
def attention(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, *, scale: float | None = None, strategy: str | None = None
) -> Tensor:
    """Attention in which query `i` sees key `j` if the pattern holds `(i, j)`. The scores are never stored.

    Tensors are `(batch, length, heads, dim)`. K and V may have fewer heads than Q, and V its own dim. A query that
    sees no key has output 0. `scale` is by default `dim ** -0.5`, and `strategy` is as for `sddmm`.
    """
    indices = indices_of(pattern)
    q, k, v = checked_tensors(indices, ("q", "k", "v"), q, k, v)
    queries, keys = pattern.shape
    if q.ndim != 4 or q.shape[1] != queries:
        raise wrong_shape("q", q, f"(batch, {queries}, heads, dim)", pattern)
    batch, _, heads, dim = q.shape
    if k.ndim != 4 or (k.shape[0], k.shape[1], k.shape[3]) != (batch, keys, dim):
        raise wrong_shape("k", k, f"({batch}, {keys}, kv heads, {dim})", pattern)
    if v.ndim != 4 or v.shape[:3] != k.shape[:3]:
        raise wrong_shape("v", v, f"({batch}, {keys}, {k.shape[2]}, dim)", pattern)
    if heads != k.shape[2] and (k.shape[2] == 0 or heads % k.shape[2]):
        raise ValueError(f"q's {heads} heads must be a multiple of k's {k.shape[2]}")
    if dim == 0:
        raise ValueError(f"q's dim must be at least 1, got shape {tuple(q.shape)}")
    scale = dim**-0.5 if scale is None else checked_scale(scale)
    return _op.attention(q, k, v, *indices, scale, checked_strategy(strategy))[0]
