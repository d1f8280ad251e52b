"""Values that have broken other libraries: empty rows, huge scores, NaN that must stay hidden."""

import functools
import math

import pytest
import torch

import foveal
from foveal.testing import assert_accurate, reference_attention

from .targets import (
    AMPERE,
    AMPERE_INTERPRETER,
    CAPABILITY,
    CPU,
    EVERY,
    FP8,
    FULL,
    INTERPRETER,
    KERNELS,
    SERVING,
    TORCH,
    TRITON,
    on,
    poisoned_allocations,
    with_gradients,
)


def assert_zero(*tensors):
    for tensor in tensors:
        assert (tensor == 0).all()


def assert_rounded_from(actual, exact):
    assert_accurate(actual, exact.double(), exact.to(actual.dtype))


@on(*EVERY, AMPERE_INTERPRETER)
@pytest.mark.parametrize("hidden_by", ["mask", "bias"])
def test_rows_that_see_no_key(target, hidden_by):
    q, k, v = (t.requires_grad_() for t in target.qkv(1, 70, 80, 1))
    visible = torch.rand(70, 80, device=target.device) < 0.5
    blind = [0, 33, 69]
    visible[blind] = False
    grid = visible if hidden_by == "mask" else visible.to(q.dtype).log()
    with poisoned_allocations():
        out, lse = target.attention(q, k, v, return_lse=True, deterministic=False, **{hidden_by: grid})
        dq, dk, dv = torch.autograd.grad((out, lse), (q, k, v), (torch.randn_like(out), torch.randn_like(lse)))
    assert_zero(out[:, blind], dq[:, blind])
    assert (lse[..., blind] == -math.inf).all()
    assert dk.isfinite().all() and dv.isfinite().all()


@on(*EVERY)
@pytest.mark.parametrize("wide", [True, False], ids=["fp32", "half"])
def test_a_bias_row_of_the_lowest_float_gives_the_mean_of_v(target, wide):
    q, k, v = target.qkv(1, 20, 48, 1, dtype=torch.float32 if wide else None)
    bias = torch.zeros(20, 48, device=target.device)
    bias[7] = torch.finfo(torch.float32).min
    dout = torch.zeros_like(q)
    dout[:, 7] = 1
    out, *gradients = with_gradients(lambda q, k, v, b: target.attention(q, k, v, bias=b), q, k, v, bias, dout=dout)
    assert_rounded_from(out[:, 7], v.double().mean(1))
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert_rounded_from(gradients[2], torch.full_like(v, 1 / 48, dtype=torch.float64))


@on(CPU, INTERPRETER, TRITON)
def test_sinks_and_tables_share_a_row_of_huge_scores_with_its_keys(target):
    q, k, v = target.qkv(1, 6, 20, 1, dtype=torch.float32)

    def derivatives(attention, hidden):
        def attend(v, sinks, table):
            def score_mod(score, b, h, i, j):
                return score * 0 + table[j] + hidden

            return attention(q, k, v, sink_logits=sinks, score_mod=score_mod, deterministic=True)

        leaves = [t.requires_grad_() for t in (v + 1, q.new_full((1,), hidden), q.new_zeros(20))]
        first = torch.autograd.grad(attend(*leaves).sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(first[0].square().sum(), leaves[1:])

    # Adding one number to all the logits of a row changes nothing.
    expected = derivatives(functools.partial(foveal.attention, backend="torch"), 0.0)
    torch.testing.assert_close(derivatives(target.attention, -1e9), expected, rtol=1e-4, atol=1e-4)


@on(*EVERY, AMPERE_INTERPRETER)
@pytest.mark.parametrize("sign", [1, -1])
def test_one_huge_score(target, sign):
    value = 133_120 if target.half == torch.bfloat16 else 60_000
    q = torch.full((1, 1, 1, 64), value, dtype=target.half, device=target.device)
    out, _, _, dv = with_gradients(target.attention, q, sign * q, q, dout=torch.ones_like(q))
    assert torch.equal(out, q)
    assert (dv == 1).all()


@on(*EVERY)
def test_equal_negative_scores_give_the_mean_of_what_is_seen(target):
    heads, kv_heads = (2, 1) if target.interpreted else (14, 2)
    q, k, v = target.qkv(1, 88, 448, heads, kv_heads=kv_heads)
    out = target.attention(q.fill_(4), k.fill_(-4), v, causal=True)
    means = v.double().cumsum(1) / torch.arange(1, 449, device=target.device)[:, None, None]
    assert_rounded_from(out, means[:, -88:].repeat_interleave(heads // kv_heads, 2))


@on(*EVERY)
@pytest.mark.parametrize("scale", [0.0, -0.2, 3.0])
def test_causal_with_any_scale(target, scale):
    target.check(*target.qkv(1, 70, 90, 1), causal=True, scale=scale)


@on(*EVERY)
@pytest.mark.parametrize(("keys", "dim"), [(64, 64), (64, 128), (1100, 128)])
def test_large_scores_have_right_gradients(target, keys, dim):
    """Scores of several thousand, exact in every dtype, so that plain PyTorch's error excuses nothing."""
    q, k, v = target.qkv(1, 40, keys, 1, dim)
    q, k = q.round(), k.round()
    q[..., 0], k[..., 0] = 512, 512
    out, dq, dk, dv = with_gradients(target.attention, q, k, v)
    q[..., 0], k[..., 0] = 0, 0  # which shifts every score of a row alike
    exact = with_gradients(reference_attention, q.double(), k.double(), v.double())
    plain = with_gradients(reference_attention, q, k, v, precision=q.dtype)
    for name, *results in zip(("out", "dq", "dk", "dv"), (out, dq, dk, dv), exact, plain, strict=True):
        assert_accurate(*(t[..., 1:] for t in results), name=name)


@on(*KERNELS)
@pytest.mark.parametrize("blind", [slice(0, None, 2), slice(1, None, 2)], ids=["first", "last"])
def test_one_head_of_each_group_sees_nothing(target, blind):
    """With so many blocks that each sums dK and dV over a whole group."""
    q, k, v = target.qkv(10, 144, 272, 20, 128, kv_heads=10)
    mask = torch.rand(20, 144, 272, device=target.device) < 0.8
    mask[blind] = False
    target.check(q, k, v, mask=mask)


@on(*EVERY, AMPERE_INTERPRETER)
@pytest.mark.parametrize("keys_of_64", [11, 35], ids=["short", "long"])
@pytest.mark.parametrize("jumps", ["steady", "rare", "by a function"])
def test_scores_that_leap_from_tile_to_tile(target, jumps, keys_of_64):
    """By less than the Hopper kernels let pass, by more, and by so much that an exponential overflows.

    The function also hides the first keys of some rows, and gives those of others a score far below the rest.
    """
    if target.interpreted and keys_of_64 > 11:
        pytest.skip("the interpreter is too slow")
    batch, heads = (4, 8) if target.device == "cuda" else (1, 1)
    q, k, v = target.qkv(batch, 300 if target.device == "cuda" else 70, 64 * keys_of_64, heads)
    leaps = torch.tensor([0, 5, 9, 12, 30, 128.0], device=target.device)
    if jumps == "steady":
        k[..., 0] = torch.arange(k.shape[1], device=target.device)[:, None] // 128
    else:
        k[..., 0] = (torch.rand_like(k[..., 0]) < 0.003) * torch.randint_like(k[..., 0], 1, 3)
    q[..., 0] = 8 * leaps[torch.randint_like(q[..., 0], len(leaps), dtype=torch.int64)]
    q[:, 64:250, :, 0] *= torch.rand_like(q[:, 64:250, :, 0]) < 0.01

    def starting_low(score, b, h, i, j):
        return torch.where((j < 200) & (i % 7 < 2), torch.where(i % 7 == 0, -math.inf, -1e9), score)

    target.check(q, k, v, score_mod=starting_low if jumps == "by a function" else None)


@on(*EVERY, AMPERE_INTERPRETER)
def test_nan_in_a_masked_key_has_no_effect(target):
    q, k, v = target.qkv(1, 70, 80, 1)
    mask = (torch.arange(80, device=target.device) % 7 != 3).repeat(70, 1)
    clean = target.attention(q, k, v, mask=mask)
    k[:, 3::7] = math.nan
    assert torch.equal(target.attention(q, k, v, mask=mask), clean)


@on(*EVERY)
@pytest.mark.parametrize("keys", [3, 70])
def test_nan_in_a_visible_key_is_not_swallowed(target, keys):
    q, k, v = target.qkv(1, keys, keys, 1)
    k[:, 1] = math.nan
    out = target.attention(q, k, v, causal=True)
    assert torch.equal(out[:, 0], v[:, 0])
    assert out[:, 1:].isnan().all()


@on(*EVERY)
def test_a_row_without_keys_has_its_sink_logit_for_lse(target):
    q, k, v = target.qkv(1, 9, 5, 2)
    logits = torch.tensor([-3.0, 1e4], device=target.device)
    out, lse = target.attention(q, k, v, causal=True, sink_logits=logits, return_lse=True)
    assert_zero(out[:, :4], out[:, :, 1])
    assert_rounded_from(lse[0, :, :4], logits[:, None].expand(2, 4))


@on(*EVERY)
def test_gradient_through_the_lse_alone(target):
    def lse_of(attention, **options):
        return lambda q, k, v: attention(q, k, v, causal=True, return_lse=True, **options)[1]

    q, k, v = target.qkv(1, 70, 90, 1)
    _, dq, dk, dv = with_gradients(lse_of(target.attention), q, k, v)
    exact = with_gradients(lambda q, k: lse_of(reference_attention)(q, k, v), q.double(), k.double())
    plain = with_gradients(lambda q, k: lse_of(reference_attention, precision=q.dtype)(q, k, v), q, k)
    assert_accurate(dq, exact[1], plain[1], name="dq")
    assert_accurate(dk, exact[2], plain[2], name="dk")
    assert_zero(dv)


@on(CPU, TORCH)
def test_fp64_passes_gradcheck(target):
    def attention(q, k, v, bias, sinks):
        return foveal.attention(q, k, v, bias=bias, sink_logits=sinks, causal=True, softcap=2.0, return_lse=True)

    extras = (torch.randn(shape, dtype=torch.float64, device=target.device) for shape in ((3, 4), (2,)))
    inputs = (*target.qkv(1, 3, 4, 2, 3, kv_heads=1, dtype=torch.float64), *extras)
    assert torch.autograd.gradcheck(attention, [t.requires_grad_() for t in inputs], fast_mode=True)


@on(TRITON, AMPERE, AMPERE_INTERPRETER)
def test_tf32_is_used_only_when_allowed(target, request):
    q, k, v = target.qkv(1, 128, 128, 2, dtype=torch.float32)
    exact = reference_attention(q, k, v)
    error = (target.attention(q, k, v) - exact).abs().max()
    assert error < 1e-5
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    matmul.fp32_precision = "tf32"
    least = 2 * error if target.backend == "ampere" else 1e-5  # Its two parts in bf16 have more bits than TF32.
    assert least < (target.attention(q, k, v) - exact).abs().max() < 1e-2


@on(TRITON, AMPERE)
@pytest.mark.parametrize(("dim", "v_dim"), [(48, 24), (24, 48)])
def test_fp32_keys_and_values_of_unlike_widths(target, dim, v_dim):
    target.check(*target.qkv(1, 150, 210, 2, dim, v_dim=v_dim, dtype=torch.float32), causal=True)


@on(CPU, INTERPRETER, TRITON)
@pytest.mark.parametrize("dim", [1, 3])
def test_tiny_head_dims(target, dim):
    target.check(*target.qkv(1, 21, 33, 1, dim, v_dim=4 - dim), causal=True)


@on(*EVERY)
@pytest.mark.parametrize(
    "options", [{"scale": 1e-50}, {"scale": -1e-42}, {"softcap": 1e-50}, {"softcap": 1e-30, "scale": 1e30}], ids=str
)
def test_scores_too_small_for_fp32_give_the_mean_of_v(target, options):
    q, k, v = target.qkv(1, 70, 70, 1)
    q[0, 5] = 0
    out, *gradients = with_gradients(target.attention, q, k, v, causal=True, **options)
    assert_rounded_from(out, v.double().cumsum(1) / torch.arange(1, 71, device=v.device).view(-1, 1, 1))
    assert gradients[2].isfinite().all()


@on(*SERVING)
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("keys", [4096, 32_768, 131_072])
def test_fp8_sums_keep_their_size(target, dim, keys):
    if CAPABILITY < 89:
        pytest.skip("needs fp8")
    q, k, v = target.qkv(1, 256, keys, 2, dim)
    q, k, v = (tensor.to(FP8) for tensor in (q / 2 + 0.5, k / 2 + 0.5, v / 2 + 1))
    out, lse = target.attention(q, k, v, return_lse=True)
    exact, exact_lse = reference_attention(q, k, v, return_lse=True)
    assert (out / exact - 1).abs().max() < 0.01
    # Q K^T is still summed in the short accumulator, where each of its `dim` products can lose 2^-14 of the score.
    assert (lse - exact_lse).abs().max() < dim * 2**-14 * (exact_lse - math.log(keys)).max()


@on(CPU, *KERNELS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1501, 1501), (301, 2001), (1201, 401)])
def test_alibi_of_any_steepness_and_sign(target, causal, queries, keys):
    """The Hopper kernel begins at the diagonal, where the scores peak unless a slope is negative."""
    is_brief = target is CPU and not FULL  # The reference takes seconds there.
    q, k, v = target.qkv(1, queries // 2, keys // 2, 6, 16) if is_brief else target.qkv(2, queries, keys, 6, 128)
    slopes = torch.tensor([0.0, 2**-8, 0.7, 30.0, -0.01, -0.5], device=target.device)
    target.check(q, k + 0.5, v + 1, causal=causal, alibi_slopes=slopes)
