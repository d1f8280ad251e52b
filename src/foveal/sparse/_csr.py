"""A pattern as the operators see it: validated CSR indices, with a cache of the schedules derived from them."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._runtime import ComparedByIdentity
from .._runtime.torch_internals import is_plain
from . import _indices

T = TypeVar("T")

# Operators take tensors, not objects. They find the CsrIndices again by the address of its offsets.
_by_address: "weakref.WeakValueDictionary[int, CsrIndices]" = weakref.WeakValueDictionary()


class CsrIndices(ComparedByIdentity):
    """The CSR indices of sorted, unique entries. The tensors are private copies, which nothing writes to."""

    def __init__(self, offsets: Tensor, columns: Tensor, width: int) -> None:
        with torch.inference_mode(False):  # they may later be saved for a backward pass
            self.offsets = offsets.to(_indices.index_dtype(len(columns)), copy=True)
            self.columns = columns.to(torch.int32, copy=True)
        self.height, self.width, self.nnz = len(offsets) - 1, width, len(columns)
        self.device = offsets.device
        self._cache: dict[Hashable, Any] = {}
        _by_address[self.offsets.data_ptr()] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return CsrIndices, (self.offsets, self.columns, self.width)

    @classmethod
    def from_sorted(cls, rows: Tensor, columns: Tensor, height: int, width: int) -> "CsrIndices":
        every_row = torch.arange(height + 1, dtype=rows.dtype, device=rows.device)
        return cls(torch.searchsorted(rows.contiguous(), every_row), columns, width)

    def rows(self) -> Tensor:
        return _indices.segment_ids(self.offsets, self.nnz)

    def cached(self, compute: Callable[..., T], *args: Hashable) -> T:
        """Return `compute(self, *args)`, which is computed only on the first call."""
        key = (compute, *args)
        if key not in self._cache:
            on_gpu = self.device.type == "cuda"
            if on_gpu and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "a pattern's first use waits on the GPU, so it cannot be captured in a CUDA graph: "
                    "make the same call once before capturing, with its backward pass if that is captured too"
                )
            with torch.inference_mode(False):
                result = compute(self, *args)
            if on_gpu:  # the next call may come on another stream
                torch.cuda.current_stream(self.device).synchronize()
            self._cache[key] = result
        return self._cache[key]


def transposed(csr: CsrIndices) -> tuple[CsrIndices, Tensor]:
    """Return the transpose, and for each of its entries the position of that entry in the original."""
    columns, order = csr.columns.sort(stable=True)
    return CsrIndices.from_sorted(columns, csr.rows()[order], csr.width, csr.height), order


def from_coo(rows: Tensor, columns: Tensor, height: int, width: int) -> tuple[CsrIndices, Tensor | None]:
    rows, columns = _indices.checked_vectors(rows=rows, columns=columns)
    if len(rows) != len(columns):
        raise ValueError(f"rows and columns must be equally long, got {len(rows)} and {len(columns)}")
    _indices.check_range("rows", rows, height)
    _indices.check_range("columns", columns, width)
    rows, columns, order = _indices.row_major(rows, columns, width)
    return CsrIndices.from_sorted(rows, columns, height, width), order


def from_csr(offsets: Tensor, columns: Tensor, height: int, width: int) -> tuple[CsrIndices, Tensor | None]:
    offsets, columns = _indices.checked_vectors(offsets=offsets, columns=columns)
    _indices.check_offsets(offsets, height, len(columns))
    return from_coo(_indices.segment_ids(offsets, len(columns)), columns, height, width)


def csr_of(offsets: Tensor, columns: Tensor, width: int) -> CsrIndices:
    """Find the CsrIndices that own these tensors. Build equal ones if the tensors are copies or have no owner."""
    found = _by_address.get(offsets.data_ptr())
    if found is not None and found.width == width:
        if found.columns is columns or found.columns.is_set_to(columns):
            return found
    return from_csr(offsets, columns, len(offsets) - 1, width)[0]


def owner_of(offsets: Tensor) -> CsrIndices | None:
    """Find the CsrIndices that own these offsets, if they still exist. A tracer's tensors have no owner."""
    return _by_address.get(offsets.data_ptr()) if is_plain(offsets) else None
