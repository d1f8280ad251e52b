"""Kernels that share a GPU neither hang nor disturb each other: 10,000 repeats with FOVEAL_TEST_FULL=1."""

import time
from functools import partial

import pytest
import torch

from ..attention.cases import VARIANTS, Size, build
from ..attention.targets import FP8, FULL, GLUON, HOPPER, on, same_bits, with_gradients
from ..attention.test_serving import CACHES, MIXES, step

REPEATS = 10_000 if FULL else 100
PATIENCE = 120  # seconds
SHORT = Size(385, 641, 300, 65, 129, 384, batch=2, heads=20)
LONG = SHORT._replace(keys=2177)  # for three warpgroups, and a backward pass in one launch
SIZES = {
    "plain64": SHORT,
    "causal64": LONG,
    "plain128": LONG,
    "causal128": SHORT,
    "causal192x128": SHORT,
    "causal256": SHORT,
    "cover0": SHORT,
}


def repeated_step(target, variant, stream):
    """A graph of both passes, and the largest change, so far, of the output and of each gradient."""
    q, k, v, options = build(variant, SIZES[variant.name], target.device)
    options.pop("dropout_p", None)
    options["dout"] = torch.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype, device=q.device)
    first = with_gradients(target.attention, q, k, v, **options)
    changes = torch.zeros(4, dtype=q.dtype, device=q.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        again = with_gradients(target.attention, q, k, v, **options)
        found = torch.stack([(a - b).norm(torch.inf) for a, b in zip(again, first, strict=True)])
        torch.maximum(changes, found, out=changes)
    return graph, changes, first, (q, k, v, options)


def replay(graphs, streams):
    torch.cuda.synchronize()
    deadline = time.monotonic() + PATIENCE
    for _ in range(REPEATS // 100):
        for _ in range(100):  # few enough to fit in the queue, so that a hang does not block the host
            for stream, graph in zip(streams, graphs, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
        while not all(stream.query() for stream in streams):
            assert time.monotonic() < deadline, "the kernels hang"


def assert_repeats(*calls, exactly=True):
    """Replay each call, which returns tensors, on a stream of its own, and hold every result to the first."""
    streams, graphs, kept = [torch.cuda.Stream() for _ in calls], [torch.cuda.CUDAGraph() for _ in calls], []
    for call, stream, graph in zip(calls, streams, graphs, strict=True):
        first, changed = call(), torch.tensor(False, device="cuda")
        roundings = [0 if exactly else torch.finfo(tensor.dtype).eps * tensor.abs().max() for tensor in first]
        with torch.cuda.graph(graph, stream=stream):
            for again, usual, rounding in zip(call(), first, roundings, strict=True):
                changed |= ~((again - usual).norm(torch.inf) <= rounding)
        kept.append((changed, first, roundings))
    replay(graphs, streams)
    assert not any(changed for changed, *_ in kept)


WIDE_CACHES = {
    "dim 512": {"dim": 512},
    "fp8 latent": CACHES["latent"] | {"page_size": 64, "cache_dtype": FP8},
}


@on(HOPPER)
@pytest.mark.parametrize("cache", CACHES | WIDE_CACHES)
def test_serving_repeats_on_two_streams(target, cache):
    def call(mix):
        *inputs, layout = step(target, MIXES[mix], **(CACHES | WIDE_CACHES)[cache])
        return lambda: [target.attention(*inputs, sequences=layout, causal=True)]

    assert_repeats(call("mixed"), call("one long"))


@on(HOPPER)
def test_forward_mode_repeats_on_two_streams(target):
    def call(dim, causal):
        inputs = tuple(target.qkv(2, 641, 641, 20, dim))
        return partial(torch.func.jvp, partial(target.attention, causal=causal), inputs, inputs[::-1])

    assert_repeats(call(64, False), call(128, True))


def _both_passes(attention, inputs, **options):
    return with_gradients(attention, *inputs, **options)


def _functions(attention, inputs):
    score_mod, mask_mod = (
        lambda score, b, h, q, k: score + (q - k) / 512,
        lambda b, h, q, k: (q // 300 + k // 200) % 2 == 0,
    )
    return with_gradients(attention, *inputs, score_mod=score_mod, mask_mod=mask_mod)


def _fp8(attention, inputs):
    return [attention(*(tensor.to(FP8) for tensor in inputs))]


def _second_derivative(attention, inputs):
    leaves = [tensor[:, :300, :4].detach().requires_grad_() for tensor in inputs]
    gradients = torch.autograd.grad(attention(*leaves), leaves, leaves[2], create_graph=True)
    return torch.autograd.grad(gradients, leaves, leaves)


def _chosen_keys(attention, inputs):
    q, k = (x.flatten()[: 9600 * 576].view(1, -1, heads, 576) for x, heads in zip(inputs, (32, 1), strict=False))
    lists = (torch.arange(300 * 200, device=q.device) * 7919 % 9600).view(1, 300, 1, 200)
    return with_gradients(lambda q, k: attention(q, k, k[..., :512], key_indices=lists), q, k)


@on(HOPPER)
@pytest.mark.parametrize(
    "work", [_both_passes, _functions, _fp8, _second_derivative, _chosen_keys], ids=lambda work: work.__name__
)
def test_many_waves_repeat_on_two_streams(target, work):
    """With several waves, the backward kernel's thread blocks wait for each other while the other stream holds SMs."""
    calls = [partial(work, target.attention, target.qkv(2, 1100, 1100, 20, 128)) for _ in range(2)]
    assert_repeats(*calls, exactly=False)


@on(HOPPER)
def test_turns_at_dq_repeat_on_two_streams(target):
    """Thread blocks wait for each other's turns while the other stream holds SMs."""

    def call(causal):
        inputs = target.qkv(2, 2100, 2100, 16, 128)
        return partial(with_gradients, target.attention, *inputs, dout=inputs[2], causal=causal, deterministic=True)

    assert_repeats(call(False), call(True))


@on(GLUON)
@pytest.mark.parametrize("variant", [v for v in VARIANTS if v.name in SIZES], ids=lambda variant: variant.name)
def test_repeats_on_two_streams(target, variant):
    streams = [torch.cuda.Stream() for _ in range(2)]
    steps = [repeated_step(target, variant, stream) for stream in streams]
    replay([graph for graph, *_ in steps], streams)

    for _, changes, (_, *gradients), _ in steps:
        assert changes[0] == 0
        for change, gradient in zip(changes[1:], gradients, strict=True):
            # Sums that arrive in another order may round the other way.
            rounding = torch.finfo(gradient.dtype).eps * gradient.abs().max()
            assert change <= (0 if variant.has("deterministic") else rounding)


@on(HOPPER)
@pytest.mark.parametrize("dim", [32, 80, 128])
def test_no_stage_of_a_bias_is_overwritten_while_it_is_read(target, dim):
    """A bias that many sequences share comes from the L2 cache, sooner than a load that waits behind an MMA."""
    q, k, v = target.qkv(341, 246, 246, 2, dim, dtype=torch.float16)
    bias = torch.randn(2, 246, 246, dtype=q.dtype, device=q.device)
    run = partial(with_gradients, target.attention, q, k, v, bias=bias)
    first = run()
    assert all(all(map(same_bits, first, run())) for _ in range(REPEATS // 5))
    target.check(q[:64], k[:64], v[:64], bias=bias)
