import enum

import pytest
import torch

from foveal.nn import AttnMaskType, FusedScaleMaskSoftmax

from .reference import assert_softmax_accurate, reference

MegatronMaskType = enum.Enum("AttnMaskType", "padding causal no_mask padding_causal")


def module(kind=AttnMaskType.padding, fusion=True, **changes):
    arguments = {
        "input_in_fp16": True,
        "input_in_bf16": False,
        "attn_mask_type": kind,
        "scaled_masked_softmax_fusion": fusion,
        "mask_func": lambda scores, mask: scores.masked_fill(mask, -10_000.0),
        "softmax_in_fp32": True,
        "scale": 0.3,
    }
    return FusedScaleMaskSoftmax(**arguments | changes)


def scores(device, queries=48, keys=48):
    return 4 * torch.randn(2, 3, queries, keys, dtype=torch.float16, device=device)


@pytest.mark.parametrize("kinds", [AttnMaskType, MegatronMaskType])
@pytest.mark.parametrize("fusion", [False, True])
def test_true_hides(device, kinds, fusion):
    layer = module(kinds.padding, fusion)
    visible = torch.rand(2, 1, 48, 48, device=device) < 0.7
    assert_softmax_accurate(scores(device), visible, function=lambda x, mask, scale: layer(x, ~mask), scale=0.3)


@pytest.mark.parametrize("kinds", [AttnMaskType, MegatronMaskType])
@pytest.mark.parametrize("fusion", [False, True])
@pytest.mark.parametrize("queries", [5, 48, 60])
def test_the_causal_type_is_causal_fused_or_not(device, kinds, fusion, queries):
    layer = module(kinds.causal, fusion)
    x = scores(device, queries)
    assert_softmax_accurate(x, function=lambda x, mask, **_: layer(x, None), scale=0.3, causal=True)


@pytest.mark.parametrize(
    ("fusion", "shape", "mask_counts"),
    [
        (True, (2, 4, 48, 48), False),
        (True, (1, 4, 132, 132), False),
        (False, (2, 4, 48, 48), True),
        (True, (2, 4, 1, 1024), True),
        (True, (1, 4, 48, 48), True),
        (True, (2, 4, 50, 50), True),
        (True, (2, 4, 16, 16), True),
        (True, (2, 4, 24, 48), True),
    ],
)
def test_with_the_causal_type_the_mask_counts_wherever_the_originals_does(device, fusion, shape, mask_counts):
    """Where it counts it is the only rule, so it may show later keys, as a prefix LM's does."""
    x, hidden = torch.randn(shape, device=device).half(), torch.arange(shape[-1], device=device) < shape[-1] // 2
    found = module(AttnMaskType.causal, fusion)(x, hidden)
    expected = reference(x.float(), ~hidden if mask_counts else None, scale=0.3, causal=not mask_counts)
    torch.testing.assert_close(found, expected.half())
    assert found[..., hidden].any() != mask_counts


def test_the_scale_may_be_a_tensor(device):
    x = scores(device)
    assert torch.equal(
        module(AttnMaskType.causal, scale=torch.tensor(0.5))(x, None), module(AttnMaskType.causal, scale=0.5)(x, None)
    )


def test_a_hidden_row_is_zeros_when_fused(device):
    assert not module()(scores(device), torch.ones(2, 1, 48, 48, dtype=torch.uint8, device=device)).any()


def test_the_kernel_is_available_for_every_shape():
    mask = torch.zeros(1, dtype=torch.bool)
    for shape in ((1, 1, 1, 1), (3, 5, 7, 17), (1, 1, 4, 100_000)):
        assert module().is_kernel_available(mask, *shape)
        assert module(AttnMaskType.causal).is_kernel_available(None, *shape)
        assert not module().is_kernel_available(None, *shape)
        assert not module(fusion=False).is_kernel_available(mask, *shape)
        assert not module(input_in_fp16=False).is_kernel_available(mask, *shape)


def test_an_additive_mask_goes_to_mask_func():
    x, bias = scores("cpu"), torch.randn(48, 48)
    torch.testing.assert_close(module(mask_func=torch.add)(x, bias), (x.float() * 0.3 + bias).softmax(-1).half())


def test_the_unfused_path_widens_only_if_told_to():
    seen = []
    for in_fp32 in (True, False):
        layer = module(
            fusion=False, softmax_in_fp32=in_fp32, scale=None, mask_func=lambda x, _: seen.append(x.dtype) or x
        )
        assert layer(scores("cpu"), torch.zeros(1)).dtype == torch.float16
    assert seen == [torch.float32, torch.float16]


def test_autocast_casts_the_scores(device):
    x, layer = scores(device).float(), module(AttnMaskType.causal)
    with torch.autocast(device.type, torch.float16):
        y = layer(x, None)
    torch.testing.assert_close(y, layer(x.half(), None), rtol=0, atol=0)


@pytest.mark.parametrize("fusion", [False, True])
def test_compiles_whole(fusion):
    x, layer = scores("cpu"), module(AttnMaskType.causal, fusion)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x, None), layer(x, None))


def test_batch_per_block():
    found = [FusedScaleMaskSoftmax.get_batch_per_block(4, keys, 1, 4) for keys in (1, 16, 17, 128, 129, 8192)]
    assert found == [256, 16, 8, 8, 4, 4]


def test_errors():
    with pytest.raises(RuntimeError, match="cannot both be set"):
        module(input_in_bf16=True)
    with pytest.raises(RuntimeError, match="needs softmax_in_fp32"):
        module(softmax_in_fp32=False)
    for unknown in (MegatronMaskType.no_mask, "causal", None):
        with pytest.raises(ValueError, match="attn_mask_type must be"):
            module(unknown)
    assert module(MegatronMaskType.no_mask, fusion=False).attn_mask_type is MegatronMaskType.no_mask
    with pytest.raises(ValueError, match="input must have shape"):
        module()(torch.zeros(4, 4, 4), None)
