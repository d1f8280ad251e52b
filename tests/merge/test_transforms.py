"""Merging under forward mode, double backward and `torch.func`."""

import math

import pytest
import torch
from torch.func import grad, jvp
from torch.testing import assert_close

import foveal
from tests.support.transforms import (
    assert_passes_gradcheck,
    assert_second_order_accurate,
    assert_transforms_agree,
    draw,
    loss_of,
)


def by_definition(outs, lses):
    weights = lses.softmax(0).movedim(-1, 1 if outs.ndim == 4 else 2).to(outs.dtype)
    return (outs * weights[..., None]).sum(0), lses.logsumexp(0)


@pytest.mark.parametrize(
    ("ours", "out_shape", "lse_shape"),
    [
        (foveal.merge, (2, 2, 3, 1, 2), (2, 2, 1, 3)),
        (lambda outs, lses: foveal.merge(outs.unbind(), lses.unbind()), (2, 3, 2, 2), (2, 2, 3)),
    ],
    ids=["dense and stacked", "packed and listed"],
)
def test_every_transform_agrees_with_the_definition(ours, out_shape, lse_shape):
    x = draw(*out_shape), draw(*lse_shape)
    assert_transforms_agree(ours, by_definition, x)
    assert_passes_gradcheck(ours, x)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_derivatives_are_accurate(device):
    outs, lses = torch.randn(3, 2, 20, 2, 2, 32, device=device), torch.randn(3, 2, 2, 2, 20, device=device)
    assert_second_order_accurate(foveal.merge, by_definition, (outs.bfloat16(), lses))


def test_an_empty_chunk_may_hold_nan_in_every_derivative():
    """The last row is empty in every chunk."""
    x, t = (draw(3, 4, 1, 2), draw(3, 1, 4)), (draw(3, 4, 1, 2), draw(3, 1, 4))
    expected = jvp(grad(loss_of(by_definition), (0, 1)), *[(outs[:2, :3], lses[:2, :, :3]) for outs, lses in (x, t)])
    for outs, lses in x, t:
        outs[2] = outs[:, 3] = math.nan
        lses[2] = lses[..., 3] = -math.inf
    for (douts, dlses), kept in zip(jvp(grad(loss_of(foveal.merge), (0, 1)), x, t), expected, strict=True):
        assert_close(douts, torch.nn.functional.pad(kept[0], (0, 0, 0, 0, 0, 1, 0, 1)))
        assert_close(dlses, torch.nn.functional.pad(kept[1], (0, 1, 0, 0, 0, 1)))
