"""Random problems for every operator, each checked against fp64.

A function here takes a seeded `random.Random`, a target, and the settings that its kernels are compiled for.
"""

import math

import pytest
import torch

import foveal
from foveal.testing import assert_accurate, assert_attention_accurate, paged_cache, reference_attention
from foveal.testing._accuracy import rounding_floor

from ..attention import mods
from ..attention import test_prefix_tree as trees
from ..attention import test_serving as serving
from ..attention.cases import Size, build, random_lists
from ..attention.derivatives import assert_derivatives_accurate
from ..attention.targets import FP8, GLUON, with_gradients
from ..attention.views import VIEWS

LONG_ROW = 128 * 1024


def draw_length(rng, most):
    """Often beside the edge of a tile."""
    return min(max(rng.choice([rng.randint(1, most), 64 * rng.randint(1, 6) + rng.randint(-2, 2)]), 1), most)


def draw_view(rng, tensor):
    name = rng.choice(["contiguous", "heads_first", "batch_second", "within_nan"])
    if name == "contiguous" or tensor.dtype == FP8 or tensor.shape[-1] % 16:
        return tensor
    return VIEWS[name](tensor)


def draw_mean(rng, values):
    """Values of mean 0 hide a sum that loses its low bits, since the sum stays small and the losses have both signs."""
    return _shifted(values, rng.choice([0, 1, -1]))


def _shifted(values, mean):
    return (values.float() + mean).to(values.dtype) if values.dtype == FP8 else values + mean


def check(function, plainly, *inputs, softmax_scale=None):
    """Hold the result and the gradients of `function` to those of `plainly`, in fp64 and in the inputs' dtype.

    A softmax's gradient is `scale * y * (dy - y . dy)`, in which the rounding of `y` does not cancel.
    """
    dout = torch.randn_like(plainly(*inputs))
    found, plain = (with_gradients(f, *inputs, dout=dout) for f in (function, plainly))
    exact = with_gradients(plainly, *(t.double() for t in inputs), dout=dout.double())
    for n, results in enumerate(zip(found, exact, plain, strict=True)):
        cancelled = softmax_scale * exact[0] * dout if n and softmax_scale else None
        assert_accurate(*results, name=f"gradient {n - 1}" if n else "result", cancelled=cancelled)


def attention(rng, target, variant):
    def length(most):
        drawn = draw_length(rng, most)
        if variant.aligned:
            return -(-drawn // 16) * 16
        return max(drawn, 2) if variant.takes_any_length else max(drawn | 1, 3)

    queries, keys = length(400), length(600)
    if target != GLUON and rng.random() < 0.2:
        queries, keys = rng.choice([1, 3]), 512 + length(1500)
    elif queries <= 64 and keys >= 4 * queries:  # each height of a decoding tile is a kernel of its own
        queries, keys = keys, queries
    reaches = [rng.choice([0, 1, draw_length(rng, keys)]) for _ in range(2)]
    align = rng.choice(["bottom_right", "top_left"])
    size = Size(queries, keys, *reaches, draw_length(rng, keys), draw_length(rng, 700), align, rng.randint(2, 4))
    if target == GLUON:  # which has other kernels for problems that fill the card, and for long rows
        size = size._replace(heads=rng.choice([4, 24]))
        if rng.random() < 0.25:
            size = size._replace(keys=keys + 8192, left=size.left + 2048, chunk=size.chunk + 2048, batch=2, heads=12)
    q, k, v, options = build(variant, size, target.device)
    options |= {"scale": rng.uniform(0.2, 1.9) * variant.dim**-0.5, "through_lse": rng.random() < 0.5}
    target.check(*(draw_view(rng, t) for t in (q, k, draw_mean(rng, v))), backward=variant.trains, **options)


def short_sequences(rng, target, variant):
    """Of up to two tiles each way, and now and then so many that a thread block takes a run of them."""
    queries, keys = (rng.randint(2, most) | 1 for most in [rng.choice([15, 31, 127])] * 2)
    reaches = [rng.randint(0, keys) for _ in range(3)]
    align, batch = rng.choice(["bottom_right", "top_left"]), rng.choice([2, 5, 300 if variant.layout == "dense" else 7])
    size = Size(queries, keys, *reaches, rng.randint(1, 150), align, batch)
    q, k, v, options = build(variant, size, target.device)
    target.check(q, k, draw_mean(rng, v), through_lse=rng.random() < 0.5, **options)


def ordered_dq(rng, target, variant):
    """Rows so long that a deterministic call adds dQ in order. Some queries see no key, and some keys no query."""
    from ..attention.test_dq_accum import ordering_any_size

    queries, keys = 2049 + 2 * draw_length(rng, 600), 2049 + 2 * draw_length(rng, 600)
    size = Size(queries, keys, 0, 0, 0, 0, rng.choice(["bottom_right", "top_left"]), rng.randint(2, 3))
    q, k, v, options = build(variant, size, target.device)
    with ordering_any_size():
        target.check(q, k, draw_mean(rng, v), sm_margin=rng.choice([0, 100, 129]), **options)


def key_masks(rng, target, is_additive):
    """Masks that pad on the right or on the left, and now and then have a hole."""
    from ..attention.test_padding_masks import check_unlearned

    batch, queries, keys = rng.randint(2, 5), 65 + draw_length(rng, 400), (130 + draw_length(rng, 120)) | 1
    q, k, v = target.qkv(batch, queries, keys, 4)
    visible = torch.zeros(batch, 1, 1, keys, dtype=torch.bool, device=target.device)
    for row in visible:
        row[..., rng.choice([0, 0, draw_length(rng, keys)]) : draw_length(rng, keys)] = True
        row[..., rng.randrange(keys)] &= rng.random() < 0.7
    if is_additive:
        check_unlearned(target, q, k, draw_mean(rng, v), torch.where(visible, 0, -math.inf))
    else:
        target.check(q, k, draw_mean(rng, v), mask=visible)


def prefix_tree(rng, target, name):
    rows, length = rng.randint(2, 7), rng.randint(70, 190)
    lengths = target.integers(length, *(rng.randint(0, length) for _ in range(rows - 1)))
    ids = trees.branching_rows(rng, rows, length).to(target.device)
    trees.check_tree(target, foveal.PrefixTree(ids, torch.arange(length, device=ids.device) < lengths[:, None]), name)


def shared_pages(rng, target):
    """Sequences that begin with up to three levels of prefixes, in any order."""
    from ..attention import test_shared_pages as sharing

    def prefixes():
        path = [rng.randrange(level + 1) for level in range(rng.randint(0, 3))]
        return [(tuple(path[: level + 1]), lengths[level]) for level in range(len(path))]

    lengths = [sharing.PAGE * rng.randint(1, 20) for _ in range(3)]
    rows = [(rng.choice([1, 1, 2, 0]), draw_length(rng, 300) + 1, prefixes()) for _ in range(rng.randint(8, 24))]
    with pytest.MonkeyPatch.context() as patch:
        sharing.let_small_calls_share(patch)
        serving.check(target, *sharing.step(target, [(1, 9, []), *rows]), causal=True)


def chosen_keys(rng, target, variant):
    """With lists of any size, and so few queries that now and then the lists are split."""
    most = 40 if target.device == "cuda" and variant.group <= 16 else 3
    queries, keys = rng.choice([1, rng.randint(2, most)]), draw_length(rng, 600) | 1
    reaches = [rng.choice([0, 1, draw_length(rng, keys)]) for _ in range(2)]
    align, heads = rng.choice(["bottom_right", "top_left"]), variant.group * (1 if variant.latent else 2)
    size = Size(queries, keys, *reaches, draw_length(rng, keys), draw_length(rng, 700), align, rng.randint(1, 2), heads)
    q, k, v, options = build(variant, size, target.device)
    k, count = draw_mean(rng, k), -(-draw_length(rng, 900) // variant.key_block)
    v = k[..., : v.shape[-1]] if variant.latent else draw_view(rng, draw_mean(rng, v))
    lists = random_lists((*options["key_indices"].shape[:-1], count), -(-keys // variant.key_block), target.device)
    options |= {"key_indices": lists, "scale": rng.uniform(0.2, 1.9) * variant.dim**-0.5}
    if target.backend != "hopper":  # That takes only queries which are all equally far apart.
        q = draw_view(rng, q)
    target.check(q, k, v, backward=variant.trains, through_lse=rng.random() < 0.5, **options)


def long_rows(rng, target, variant, queries):
    """Over 128k keys, whose values always have a mean."""
    keys = LONG_ROW + (draw_length(rng, 600) | 1)
    q, k, v, options = build(variant, Size(queries, keys, 0, 0, 0, 0, batch=1, heads=2), target.device)
    v = _shifted(v, rng.choice([1, -1]))
    options["scale"] = rng.uniform(0.2, 1.9) * variant.dim**-0.5
    if variant.dtype.itemsize < 4:
        target.check(q, k, v, backward=variant.trains, **options)
        return
    # A running sum is rounded once for each tile of 64 keys, which only a wide result shows. Those errors add up as a
    # random walk. PyTorch's product may sum as a tree, so its error does not stand for them.
    exact = reference_attention(q, k, v, **options)
    plain = reference_attention(q, k, v, precision=q.dtype, **options)
    walk = exact * math.sqrt(keys / 64) * torch.finfo(q.dtype).eps
    assert_accurate(target.attention(q, k, v, **options), exact, plain, cancelled=walk / rounding_floor(q.dtype))


def functions(rng, target, name, dim):
    """One of the usual masks, under a score function, over lengths that reach many ranges of tiles."""
    queries, keys = 65 + draw_length(rng, 700), 65 + draw_length(rng, 200)
    keys += rng.choice([0, 0, 4200]) if queries > 300 else 0
    q, k, v = target.qkv(2, queries, keys, 4, dim, kv_heads=2)
    gains = 0.5 + torch.rand(4, device=target.device)
    options = {"mask_mod": mods.masks(target.device, 4608)[name], "score_mod": lambda s, b, h, i, j: s * gains[h]}
    target.check(*(draw_view(rng, t) for t in (q, k, draw_mean(rng, v))), **options)


def derivatives(rng, target, variant):
    queries, keys = (draw_length(rng, most) | 3 for most in (400, 600))
    reaches = [draw_length(rng, keys) for _ in range(4)]
    size = Size(queries, keys, *reaches, rng.choice(["bottom_right", "top_left"]), rng.randint(2, 3))
    q, k, v, options = build(variant, size, target.device)
    assert_derivatives_accurate(target.attention, q, k, draw_mean(rng, v), **options)


def serving_step(rng, target, model, batch_invariant=False):
    """Any mix of prompts, drafts and single tokens, over pages."""

    def sequence():
        new = rng.choice([0, 1, 1, 1, rng.randint(2, 8), draw_length(rng, 200)])
        return new, rng.choice([new, draw_length(rng, 400), draw_length(rng, 6000)])

    lengths = [(1, 130), *(sequence() for _ in range(rng.choice([1, 5, 20])))]
    serving.check(target, *serving.step(target, lengths, **model), causal=True, batch_invariant=batch_invariant)


def cache(rng, target, dtype, dim, page_size, rotary_style):
    batch, new, slots = rng.randint(2, 5), rng.choice([1, 2, 70]), 70 + draw_length(rng, 900)
    q, *added = target.qkv(batch, new, new, 4, dim, kv_heads=2, dtype=dtype)
    _, *whole = target.qkv(batch, 0, slots, 2, dim, dtype=dtype)
    whole[1] = draw_mean(rng, whole[1])
    lengths = target.integers(*(rng.choice([0, slots - new, rng.randint(0, slots - new)]) for _ in range(batch)))
    options = {"causal": True, "window": (draw_length(rng, slots), None)}

    if page_size:
        *caches, table = paged_cache(*whole, page_size, k_lengths=lengths)
        keywords = {"page_table": table}
    else:
        unused = torch.arange(slots, device=q.device) >= lengths[:, None]
        caches, keywords = [draw_view(rng, t.masked_fill(unused[..., None, None], math.nan)) for t in whole], {}
    positions = lengths[:, None] + torch.arange(new, device=q.device)
    angles = 6 * torch.rand(slots + page_size, dim // 4, device=q.device)
    if rotary_style:
        keywords |= {"rotary": (angles.cos(), angles.sin()), "rotary_interleaved": rotary_style == "interleaved"}
    out = foveal.attention_with_cache(
        draw_view(rng, q), *caches, lengths, k=added[0], v=added[1], **keywords, **options
    )

    def plainly(precision):
        queries, keys = (_rotated(t, angles[positions], rotary_style).to(precision) for t in (q, added[0]))
        at = (torch.arange(batch, device=q.device)[:, None], positions)
        k, v = (t.to(precision).index_put(at, n.to(precision)) for t, n in zip(whole, (keys, added[1]), strict=True))
        layout = foveal.Padded(k_lengths=lengths + new)
        return reference_attention(queries, k, v, sequences=layout, precision=precision, **options)

    assert_accurate(out, plainly(torch.float64), plainly(dtype))


def _rotated(tensor, angles, style):
    if not style:
        return tensor
    pairs = torch.arange(2 * angles.shape[-1], device=tensor.device)
    real, imaginary = pairs.view(-1, 2).T if style == "interleaved" else pairs.view(2, -1)
    tensor = tensor.to(torch.float64, copy=True)
    turned = torch.complex(tensor[..., real], tensor[..., imaginary]) * (1j * angles.double()).exp()[:, :, None]
    tensor[..., real], tensor[..., imaginary] = turned.real, turned.imag
    return tensor


def merge(rng, target, dtype, dim, listed):
    """With `listed`, that many separate tensors; otherwise any number, stacked."""
    chunks, batch, length, heads = (
        listed or rng.randint(1, 9),
        rng.randint(1, 3),
        draw_length(rng, 70),
        rng.randint(1, 5),
    )
    outs = torch.randn(chunks, batch, length, heads, dim, device=target.device).to(dtype)
    lses = 3 * torch.randn(chunks, batch, heads, length, device=target.device)
    empty = torch.rand_like(lses) < 0.3
    lses[empty], outs[empty.mT] = -math.inf, math.nan
    outs = draw_view(rng, outs.flatten(0, 1)).view(outs.shape)

    def joined(out, lse):
        return out + lse.mT[..., None].nan_to_num(neginf=0).to(out.dtype)

    def merged(outs, lses):
        return joined(*(foveal.merge(outs.unbind(), lses.unbind()) if listed else foveal.merge(outs, lses)))

    def plainly(outs, lses):
        lses = lses.masked_fill(empty, -1e30)
        weights = lses.softmax(0).masked_fill(empty, 0).mT[..., None].to(outs.dtype)
        out = (weights * outs.masked_fill(empty.mT[..., None], 0)).sum(0)
        return joined(out, lses.logsumexp(0).masked_fill(empty.all(0), -math.inf))

    check(merged, plainly, outs, lses)


def _softmax_over(visible, scores):
    return scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible


def softmax(rng, target, dtype, widest, masked, causal):
    shape = (rng.randint(1, 2), rng.randint(1, 3), draw_length(rng, 40), rng.randint(widest // 2 + 1, widest))
    x, scale = draw_view(rng, 3 * torch.randn(shape, device=target.device).to(dtype)), rng.uniform(-1, 2)
    mask_shape = [rng.choice([1, size]) for size in shape[:3]]
    mask = torch.rand(*mask_shape, shape[3], device=x.device) < rng.choice([0.01, 0.5, 1]) if masked else None
    visible = torch.ones(shape, dtype=torch.bool, device=x.device) & (True if mask is None else mask)
    if causal:
        visible = visible.tril(shape[3] - shape[2])
    check(
        lambda x: foveal.softmax(x, mask, scale=scale, causal=causal),
        lambda x: _softmax_over(visible, x * scale),
        x,
        softmax_scale=scale,
    )


def _pattern(rng, target):
    """Of very uneven rows, some of them empty."""
    rows, columns = draw_length(rng, 200), draw_length(rng, 200)
    shares = rng.choice([0.02, 0.3, 2]) * torch.rand(rows, 1, device=target.device) ** 3
    mask = torch.rand(rows, columns, device=target.device) < shares
    return mask, foveal.sparse.Pattern.from_mask(mask)


def _random(target, dtype, *shape):
    return torch.randn(shape, device=target.device).to(dtype)


def _scattered(values, mask):
    return values.new_zeros(len(values), *mask.shape).masked_scatter(mask, values)


def sddmm(rng, target, dtype, dim, strategy):
    (mask, pattern), batch = _pattern(rng, target), rng.randint(1, 3)
    a, b = (draw_view(rng, _random(target, dtype, batch, length, dim)) for length in mask.shape)
    check(lambda a, b: foveal.sparse.sddmm(a, b, pattern, strategy=strategy), lambda a, b: (a @ b.mT)[:, mask], a, b)


def spmm(rng, target, dtype, dim):
    (mask, pattern), batch = _pattern(rng, target), rng.randint(1, 3)
    values, dense = _random(target, dtype, batch, pattern.nnz), _random(target, dtype, batch, mask.shape[1], dim)
    check(
        lambda values, dense: foveal.sparse.spmm(values, pattern, dense),
        lambda values, dense: _scattered(values, mask) @ dense,
        values,
        draw_view(rng, draw_mean(rng, dense)),
    )


def sparse_softmax(rng, target, dtype):
    mask, pattern = _pattern(rng, target)
    check(
        lambda values: foveal.sparse.softmax(values, pattern),
        lambda values: _softmax_over(mask, _scattered(values, mask))[:, mask],
        3 * _random(target, dtype, rng.randint(1, 3), pattern.nnz),
        softmax_scale=1,
    )


def sparse_attention(rng, target, dtype, dim, strategy):
    def with_borrowed_lse(q, k, v, **options):
        lse = reference_attention(q, k, v, **options)[1].float()
        return foveal.sparse.attention(q, k, v, pattern, strategy=strategy), lse

    mask, pattern = _pattern(rng, target)
    q, k, v = target.qkv(rng.randint(1, 2), *mask.shape, 4, dim, kv_heads=2, dtype=dtype)
    inputs = (draw_view(rng, t) for t in (q, k, draw_mean(rng, v)))
    assert_attention_accurate(with_borrowed_lse, *inputs, mask=mask, through_lse=False)
