import pytest
import torch

from foveal import Packed
from foveal.compat.flash_attn.modules import mha
from foveal.testing import offsets_of, reference_attention

from .helpers import assert_same_function, leaves

SLOPES = torch.tensor([0.5, 0.25])
MEANT = {"scale": 0.3, "window": (2, None), "alibi_slopes": SLOPES}


def test_alibi_slopes():
    assert mha.get_alibi_slopes(1) == [2**-8] and mha.get_alibi_slopes(8) == [2**-n for n in range(1, 9)]
    assert mha.get_alibi_slopes(6) == [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]


def test_self_attention():
    (qkv,), offsets = leaves((1, 7, 3, 2, 8)), offsets_of([4, 3])
    layer = mha.FlashSelfAttention(True, 0.3, 0.5, (2, -1), SLOPES).half().eval()
    assert_same_function(layer(qkv), reference_attention(*qkv.unbind(2), causal=True, **MEANT), [qkv])
    expected = reference_attention(*qkv[0].unbind(1), sequences=Packed(offsets), **MEANT)
    assert_same_function(layer(qkv[0], False, offsets, 4), expected, [qkv])
    assert not torch.allclose(layer.train()(qkv[0], False, offsets, 4), expected) and not layer.state_dict()


def test_cross_attention():
    q, kv = inputs = leaves((1, 5, 2, 8), (1, 7, 2, 1, 8))
    layer, cu_q, cu_k = (
        mha.FlashCrossAttention(False, 0.3, 0.0, SLOPES, (2, -1)),
        offsets_of([2, 3]),
        offsets_of([4, 3]),
    )
    assert_same_function(layer(q, kv), reference_attention(q, *kv.unbind(2), **MEANT), inputs)
    expected = reference_attention(q[0], *kv[0].unbind(1), causal=True, sequences=Packed(cu_q, cu_k), **MEANT)
    assert_same_function(layer(q[0], kv[0], True, cu_q, 3, cu_k, 4), expected, inputs)
    with pytest.raises(ValueError, match="together"):
        layer(q[0], kv[0], True, cu_q, 3)
