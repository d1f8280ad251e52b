"""What the attention suites share: shapes, the peers, and cases made of the two."""

from .cases import BACKWARD_COST, backward_case, both_cases, forward_case, training_case
from .peers import (
    Attend,
    cudnn,
    efficient,
    fa3,
    fa3_output,
    flash,
    flash_attention_3,
    ours,
    pytorch,
    usual_implementations,
)
from .shape import DTYPES, TYPICAL, Shape, grid, uneven_lengths

__all__ = [
    "BACKWARD_COST",
    "DTYPES",
    "TYPICAL",
    "Attend",
    "Shape",
    "backward_case",
    "both_cases",
    "cudnn",
    "efficient",
    "fa3",
    "fa3_output",
    "flash",
    "flash_attention_3",
    "forward_case",
    "grid",
    "ours",
    "pytorch",
    "training_case",
    "uneven_lengths",
    "usual_implementations",
]
