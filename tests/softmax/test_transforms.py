"""The softmax under forward mode, double backward and `torch.func`."""

import math

import torch
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import foveal
from tests.support.transforms import (
    assert_passes_gradcheck,
    assert_second_order_accurate,
    assert_transforms_agree,
    draw,
)

from .reference import reference


def both(mask, **options):
    return [lambda x, softmax=softmax: (softmax(x, mask, **options),) for softmax in (foveal.softmax, reference)]


def test_every_transform_agrees_with_the_reference():
    ours, plain = both(torch.tensor([False, False, True, True, True]), scale=1.7, causal=True)
    assert_transforms_agree(ours, plain, (draw(2, 4, 5),))
    assert_passes_gradcheck(ours, (draw(2, 4, 5),))


def test_the_kernels_give_accurate_derivatives(device):
    x = torch.randn(40, 70, device=device).half()
    assert_second_order_accurate(*both(x[0] > -1, scale=0.7, causal=True), (x,))


def test_vmap_over_a_mask_that_broadcasts():
    x, masks = draw(3, 3, 4), draw(3, 4) > 0
    expected = torch.stack([reference(x, mask) for mask in masks])
    assert_close(vmap(lambda mask: foveal.softmax(x, mask))(masks), expected)


def test_what_is_hidden_may_hold_nan_in_every_derivative():
    mask, (x, tangent, weights) = draw(3, 4) > 0, draw(3, 3, 4)

    def derivatives(x, tangent, weights):
        return jvp(grad(lambda x: (foveal.softmax(x, mask) * weights).sum()), (x,), (tangent,))

    poisoned = [tensor.where(mask, math.nan) for tensor in (x, tangent, weights)]
    assert_close(derivatives(*poisoned), derivatives(x, tangent, weights))
