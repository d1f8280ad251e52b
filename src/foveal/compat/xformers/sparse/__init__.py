"""xFormers' sparse tensors."""

from ..._registry import claim_operators, refuse_others
from . import _operators, utils
from .blocksparse_tensor import BlockSparseTensor
from .csr_tensor import SparseCSRTensor

claim_operators("xformers", _operators.define)

__all__ = ["BlockSparseTensor", "SparseCSRTensor", "utils"]
__getattr__ = refuse_others(__name__)
