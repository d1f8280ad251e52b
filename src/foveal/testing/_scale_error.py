"""A statistical test of whether a result is the exact one times a factor other than 1.

Rounding errors have either sign and average out over a tensor, and a wrong factor does not. The entries of one row
share their probabilities, and so their errors, so the samples are rows. Each gives `x = error . exact`, less what
the tolerance allows, and the statistic is `sum(x) / sqrt(sum(x ** 2))`. For independent and symmetric samples of any
sizes, that exceeds `z` with a probability below `exp(-z ** 2 / 2)`. It cannot exceed the square root of their number,
so a small tensor, or one that a few rows dominate, never raises an alarm.
"""

import torch
from torch import Tensor

# One rounding to bf16 can be common to a whole tensor, as that of uniform probabilities is. Wider dtypes get no less,
# since tensor cores truncate their sums whatever the dtype, and their bound on the RMS error is tighter than this.
SCALE_TOLERANCE = 2.0**-8
FP8_SCALE_TOLERANCE = 0.01  # The fp8 tensor cores truncate their sums to about 14 bits.

_Z = 6  # a false alarm in fewer than one of 10 ** 7 tensors
_LONGEST_ROW, _BLOCK = 1024, 128  # Longer rows are cut into blocks, or a wide matrix would have too few samples.


def scale_error(
    actual: Tensor, exact: Tensor, plain: Tensor, size: Tensor, tolerance: float, subnormal: float
) -> float | None:
    """Return the relative error of `actual`'s scale if it is significantly beyond the tolerance, and otherwise None.

    All tensors are fp64. `size` holds the magnitudes that the tolerance is relative to.
    """
    error, plain_error, exact = (t.nan_to_num(0, 0, 0) for t in (actual - exact, plain - exact, exact))
    unit = exact.abs().max()  # Dividing by this keeps the squares in range.
    if unit == 0:
        return None
    error, plain_error, exact, size = (_rows(t / unit) for t in (error, plain_error, exact, size))

    # A row counts for no more than the mean row does, or the first rows of causal attention would be the only samples.
    energy = exact.square().sum(1)
    weights = (energy.mean() / energy).clamp(max=1)[:, None]
    weighted = weights * exact
    total = (weighted * exact).sum()
    bias, plain_bias = ((weighted * e).sum() / total for e in (error, plain_error))
    # Where plain PyTorch is biased or very noisy, the problem is ill-conditioned and the noise itself shifts the scale.
    plain_noise = ((weights * plain_error.square()).sum() / total).sqrt()
    allowed = max(tolerance, 2 * plain_bias.abs().item(), plain_noise.item() / 3)
    if not bias.abs() > allowed:
        return None

    excess = (bias.sign() * weighted * error - weighted.abs() * (allowed * size + subnormal / unit)).sum(1)
    # Equal rows have equal errors, so they are one sample.
    distinct, sample = energy.float().unique(return_inverse=True)
    samples = excess.new_zeros(len(distinct)).index_add_(0, sample, excess)
    return bias.item() if samples.sum() > _Z * samples.norm() else None


def _rows(tensor: Tensor) -> Tensor:
    if tensor.ndim < 2:
        return tensor.reshape(-1, 1)
    if tensor.shape[-1] <= _LONGEST_ROW:
        return tensor.reshape(-1, tensor.shape[-1])
    return torch.nn.functional.pad(tensor, (0, -tensor.shape[-1] % _BLOCK)).reshape(-1, _BLOCK)
