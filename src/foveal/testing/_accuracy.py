"""The accuracy rule: against fp64, twice the error of plain PyTorch in the same dtype, plus a rounding floor.

That leaves room for a scale that is off by over 1% in bf16, so `_scale_error.py` tests for such a bias separately.
"""

import torch
from torch import Tensor

from ._scale_error import SCALE_TOLERANCE, scale_error

_ERROR_RATIO = 2
# Sixteen-bit results are summed in fp32 and rounded once. Wider ones are rounded at every step of the sum.
_NARROW_FLOOR_ULPS = 1
_WIDE_FLOOR_ULPS = 8


def assert_accurate(
    actual: Tensor,
    exact: Tensor,
    plain: Tensor,
    *,
    name: str = "result",
    cancelled: Tensor | None = None,
    scale_tolerance: float = SCALE_TOLERANCE,
) -> None:
    """Raise `AssertionError` unless `actual` keeps the accuracy rule, in maximum error, RMS error and scale.

    Args:
        actual: The result under test. Its dtype sets the rounding floor.
        exact: The same computation in fp64. Where it is infinite or NaN, `actual` must be the same.
        plain: The same computation by plain PyTorch in the dtype under test.
        name: What the message calls the result.
        cancelled: Terms that cancel in the result. Their rounding does not cancel, so they count toward the floor.
        scale_tolerance: The relative error that all entries may have in common. By default, one rounding to bf16.
    """
    if problem := inaccuracy(actual, exact, plain, cancelled=cancelled, scale_tolerance=scale_tolerance):
        raise AssertionError(f"{name}: {problem}")


def inaccuracy(
    actual: Tensor,
    exact: Tensor,
    plain: Tensor,
    *,
    cancelled: Tensor | None = None,
    scale_tolerance: float = SCALE_TOLERANCE,
) -> str | None:
    """How `actual` breaks the rule of `assert_accurate`, in one line, or None if it keeps it."""
    if not actual.shape == exact.shape == plain.shape:
        return f"shape is {tuple(actual.shape)}, not that of exact {tuple(exact.shape)} and plain {tuple(plain.shape)}"
    if actual.numel() == 0:
        return None
    floor = rounding_floor(actual.dtype)
    scale_tolerance = max(scale_tolerance, torch.finfo(actual.dtype).eps / 2)
    subnormal = torch.finfo(actual.dtype).smallest_normal * floor
    actual, exact, plain = (t.detach().to(exact.device, torch.float64) for t in (actual, exact, plain))

    finite = exact.isfinite()
    wrong = torch.where(finite, ~actual.isfinite(), (actual != exact) & ~(actual.isnan() & exact.isnan()))
    if wrong.any():
        return f"{int(wrong.sum())} of {wrong.numel()} entries differ in finiteness, {_worst(wrong, actual, exact)}"

    error = _finite_part(actual - exact)
    size = _finite_part(exact) + (0 if cancelled is None else _finite_part(cancelled.detach().to(exact)))
    sizes = torch.stack([_max_and_rms(t) for t in (error, _finite_part(plain - exact), size)], dim=1)
    for measure, (found, of_plain, of_result) in zip(("max", "RMS"), sizes.tolist(), strict=True):
        allowed = _ERROR_RATIO * of_plain + floor * of_result + subnormal
        if found > allowed:
            return f"{measure} error {found:.3g} > {allowed:.3g} (plain {of_plain:.3g}), {_worst(error, actual, exact)}"
    if (bias := scale_error(actual, exact, plain, size, scale_tolerance, subnormal)) is not None:
        return f"scale error {bias:+.2%} over the whole tensor, where {scale_tolerance:.2%} is allowed"
    return None


def rounding_floor(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (_NARROW_FLOOR_ULPS if dtype.itemsize < 4 else _WIDE_FLOOR_ULPS)


def _finite_part(values: Tensor) -> Tensor:
    """Magnitudes, with zero for those that are not finite: an overflow in plain PyTorch excuses nothing."""
    return values.abs().nan_to_num(0, 0, 0)


def _max_and_rms(magnitudes: Tensor) -> Tensor:
    top = magnitudes.max()
    return torch.stack([top, top * (magnitudes / top).nan_to_num(0).square().mean().sqrt()])


def _worst(badness: Tensor, actual: Tensor, exact: Tensor) -> str:
    flat, index = int(badness.double().argmax()), []
    for size in reversed(actual.shape):
        flat, position = divmod(flat, size)
        index.append(position)
    at = tuple(reversed(index))
    return f"at {at}: {actual[at].item():.5g} for {exact[at].item():.5g}"
