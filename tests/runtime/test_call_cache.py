"""What a call does never depends on the calls before it, and ordinary calls are planned once."""

import inspect
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

import foveal
from foveal._attention import checks, dispatch
from foveal._attention.cache import checks as cache_checks
from foveal._attention.cache.api import CacheKeywords
from foveal._attention.options import AttentionKeywords, with_options
from foveal._runtime import call_eagerly, fast_path, maximum, minimum, planned
from foveal._runtime.codegen import Namespace
from foveal._runtime.replay import bind_of
from foveal._runtime.sizes import Size, SizeTrace, source_of
from tests.attention.targets import CPU, INTERPRETER, SERVING, on


@pytest.fixture
def checked(monkeypatch):
    """Counts the calls whose arguments are checked, which are those that find no plan."""
    counter = mock.Mock(wraps=checks.checked_qkv)
    monkeypatch.setattr(checks, "checked_qkv", counter)
    monkeypatch.setattr(cache_checks, "checked_qkv", counter)
    return counter


@on(CPU, *SERVING)
def test_calls_of_one_shape_do_not_evict_each_other(target, checked):
    q = target.qkv(2, 40, 40, 2)[0]
    strided = q.transpose(1, 2).contiguous().transpose(1, 2)
    alike = [x.detach().requires_grad_(grad) for x in (q, strided, q.half(), strided.half()) for grad in (False, True)]
    first = [foveal.attention(x, x, x, backend=target.backend) for x in alike]
    checked.reset_mock()
    for x, expected in zip(alike * 2, first * 2, strict=True):
        out = foveal.attention(x, x, x, backend=target.backend)
        assert torch.equal(out, expected) and out.requires_grad == x.requires_grad
    assert not checked.called


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("chunk", 4, 4.0),
        ("chunk", 1, True),
        ("chunk", 4, 0),
        ("sink_tokens", 0, False),
        ("sink_tokens", 1, -1),
        ("window", (4, 0), (4.0, 0)),
        ("window", (4, 0), (-4, 0)),
        ("scale", 1.0, True),
        ("scale", 1.0, float("nan")),
        ("causal", 1, 1.0),
    ],
)
def test_a_good_call_lets_no_bad_one_through(name, good, bad):
    inputs = CPU.qkv(1, 5, 7, 2)
    for _ in range(2):
        foveal.attention(*inputs, **{name: good})
        with pytest.raises((TypeError, ValueError), match=name):
            foveal.attention(*inputs, **{name: bad})


def test_keywords_may_change_their_order_along_with_the_sizes(monkeypatch):
    q, k, v = CPU.qkv(1, 20, 20, 2, 16)
    foveal.attention(q, k=k, v=v)
    q, k, v = CPU.qkv(2, 30, 30, 2, 32)
    assert torch.equal(foveal.attention(q, v=v, k=k), foveal.attention(q, k, v))


def test_a_latent_cache_is_planned_once_whatever_the_order_of_the_keywords(checked):
    q, k, _ = CPU.qkv(2, 1, 1, 2, 24)
    cache, lengths = CPU.qkv(2, 1, 9, 2, 24)[1], CPU.integers(3, 4)
    for _ in range(3):
        foveal.attention_with_cache(lengths=lengths, v_cache=cache[..., :16], k=k, k_cache=cache, q=q)
    assert checked.call_count == 1


def test_the_two_zeros_are_told_apart():
    q, echo = torch.ones(1), fast_path(lambda q, scale: scale)
    assert [str(echo(q, float(zero))) for zero in ["0.0", "-0.0"] * 2] == ["0.0", "-0.0"] * 2


def test_a_fast_path_that_is_given_up_by_oversight_warns_once_and_fails_the_tests():
    @fast_path
    def width(q):
        return q.element_size()

    with pytest.raises(RuntimeWarning, match=r"fast path of .*width.*element_size"):
        width(torch.ones(1))
    with pytest.warns(RuntimeWarning) as caught:
        assert [width(torch.ones((1,) * ndim)) for ndim in (2, 2, 3)] == [4] * 3
    assert len(caught) == 1
    assert fast_path(lambda q: q.item())(torch.ones(1)) == 1  # This is known to have none.


def _calls(target, n):
    q, k, v = target.qkv(2, n, n, 2)
    lengths, offsets, on_target = target.integers(n - 9, 3), target.integers(0, 7, n), {"backend": target.backend}
    table, grid = target.integers(1, 0)[:, None], torch.randn(n, n, device=target.device)
    yield foveal.attention(q[0], k[0], v[0], sequences=foveal.Packed(offsets, max_seqlen_q=n - 7), **on_target)
    yield foveal.attention(q, k, v, sequences=foveal.Padded(k_lengths=lengths), window=(n // 2, 0), **on_target)
    yield foveal.attention(q, k, v, mask=grid > 0, bias=grid, dropout_p=0.5, return_lse=True, **on_target)
    pages = (tensor[:, :16].contiguous() for tensor in (k, v))
    yield foveal.attention(q, *pages, sequences=foveal.Paged(table, lengths), **on_target)
    new = {"k": k[:, :1].clone(), "v": v[:, :1].clone()}
    yield foveal.attention_with_cache(q[:, :1].clone(), k, v, lengths, **new, **on_target)


@on(CPU, INTERPRETER)
def test_new_sizes_are_not_planned_again(target, checked):
    first = len(list(_calls(target, 35)))
    assert checked.call_count == first
    list(_calls(target, 37))
    assert checked.call_count == first


def test_a_backend_refuses_an_option_that_it_does_not_list(monkeypatch):
    lacking = [replace(backend, features=backend.features - {"softcap"}) for backend in dispatch.BACKENDS]
    monkeypatch.setattr(dispatch, "BACKENDS", lacking)
    inputs = CPU.qkv(1, 5, 7, 2)
    foveal.attention(*inputs)
    with pytest.raises(ValueError, match="torch does not implement softcap"):
        foveal.attention(*inputs, softcap=5.0)


def test_type_checkers_are_told_of_every_option():
    declared = set(inspect.signature(with_options).parameters) - {"operands", "over_cache", "max_seqlen_q"}
    assert set(AttentionKeywords.__annotations__) == declared | {"sequences"}
    keywords = set(inspect.signature(foveal.attention_with_cache).parameters) - {"q", "k_cache", "v_cache", "lengths"}
    assert set(CacheKeywords.__annotations__) == keywords - {"return_lse", "return_max_scores"}


def _host_code(a, b):
    if a % 4 == 0 and not b:
        return -a
    low, high = minimum(a, b), maximum(a, 3 - b)
    return (high - low) * 2 // maximum(b, 1) + (1 << a.bit_length()) if low < 10 else min(a, b) + int(b // 16)


def test_sizes_that_pass_the_guards_give_what_the_host_code_would():
    rng, served = random.Random(0), 0
    for _ in range(50):
        trace = SizeTrace()
        trace.lines.append("a, b = sizes")
        result = _host_code(*(Size(trace, name, rng.randrange(40)) for name in "ab"))
        bind = bind_of(trace, Namespace(), [source_of(result)])
        for sizes in [(rng.randrange(40), rng.randrange(40)) for _ in range(100)]:
            served += bind(sizes) is not None
            assert bind(sizes) in (None, (_host_code(*sizes),))
    assert served > 250


def test_the_guard_of_the_last_sizes_tells_every_difference():
    @planned
    def seen(a, b, number):
        facts = (*a.shape, *a.stride(), b.buffer.misalignment, int(bool(b.buffer.aliases_previous)), number)
        return facts, a.dtype == torch.float32, a.requires_grad

    memory = torch.empty(64)
    a, b = memory[:16].view(1, 2, 2, 4), memory[16:32].view(1, 2, 2, 4)
    others = [
        (a[:, :1], b, 3),
        (a.transpose(1, 2), b, 3),
        (a, memory[17:33].view_as(b), 3),
        (a, a.detach(), 3),
        (a, a, 3),
        (a, b, 4),
        (a.double(), b, 3),
        (a.detach().requires_grad_(), b, 3),
    ]
    usual, expected = seen(a, b, 3), [seen(*other) for other in others]
    assert usual not in expected
    for other, result in zip(others, expected, strict=True):
        assert [seen(a, b, 3) for _ in range(3)] == [usual] * 3
        assert [seen(*other) for _ in range(3)] == [result] * 3


@pytest.mark.parametrize("shape", [(4, 16, 1, 24), (64, 1, 24)], ids=["dense", "packed"])
def test_a_plan_knows_whether_one_tensor_starts_with_the_next(shape):
    seen = []

    @planned
    def look(k, v):
        call_eagerly(lambda _, found: seen.append(found), k, k.buffer.starts_with(v.buffer))

    k = torch.empty(shape)
    views = k[..., :16], torch.empty_like(k)[..., :16], k[..., 8:], k[..., :16:2]
    for v in views * 2:
        look(k, v)
    assert seen == [True, False, False, False] * 2
