"""Patterns that were pickled by the first release name their indices' class as `foveal.sparse._structure.Structure`."""

from ._csr import CsrIndices as Structure

__all__ = ["Structure"]
