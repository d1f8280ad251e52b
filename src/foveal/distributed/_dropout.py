"""Cut dropout's keys, so that a call on some rows and columns drops what the call on all of them would."""

import math

import torch
from torch import Tensor


def split_keys(keys: Tensor, lse_shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Those of the rows, `(2, batch, heads, queries)`, and those of the columns, `(2, keys)`."""
    rows = math.prod(lse_shape)
    return keys[:, :rows].unflatten(1, lse_shape), keys[:, rows:]


def joined_keys(rows: Tensor, columns: Tensor) -> Tensor:
    return torch.cat([rows.flatten(1), columns], 1)
