"""The sparse operators under forward mode, double backward and `torch.func`."""

import pytest
import torch

from foveal import sparse
from tests.support.transforms import (
    assert_passes_gradcheck,
    assert_second_order_accurate,
    assert_transforms_agree,
    draw,
)

from .reference import dense_attention, masked_softmax, normal, uneven_mask


def attention_on(mask):
    pattern = sparse.Pattern.from_mask(mask)
    return lambda *qkv: (sparse.attention(*qkv, pattern),), lambda *qkv: (dense_attention(*qkv, mask),)


def three_operators_on(mask):
    pattern = sparse.Pattern.from_mask(mask)
    return (
        lambda a, b, c: (sparse.spmm(sparse.softmax(sparse.sddmm(a, b, pattern), pattern), pattern, c),),
        lambda a, b, c: (masked_softmax(a @ b.mT, mask) @ c,),
    )


@pytest.mark.parametrize(
    ("functions", "shapes"),
    [
        (attention_on, [(1, 3, 4, 2), (1, 4, 2, 2), (1, 4, 2, 1)]),
        (three_operators_on, [(2, 3, 2), (2, 4, 2), (2, 4, 1)]),
    ],
)
def test_every_transform_agrees_with_dense_matrices(functions, shapes):
    ours, dense = functions(torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0], [0, 1, 0, 1]], dtype=torch.bool))
    x = tuple(draw(*shape) for shape in shapes)
    assert_transforms_agree(ours, dense, x)
    assert_passes_gradcheck(ours, x)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_derivatives_are_accurate(place):
    qkv = normal(place, torch.bfloat16, (2, 70, 4, 32), (2, 90, 2, 32), (2, 90, 2, 16))
    mask = uneven_mask(70, 90, place, density=0.2)
    assert_second_order_accurate(*attention_on(mask), qkv)
    assert_second_order_accurate(*three_operators_on(mask), [tensor[:, :, 0] / 2 for tensor in qkv])
