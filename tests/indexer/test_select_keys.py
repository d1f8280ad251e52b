"""`select_keys` against its definition. Small integers make every score exact, and make many of them tie."""

import math
import random
from dataclasses import replace

import pytest
import torch

import foveal
from foveal._indexer import op
from foveal._indexer import torch as plain
from foveal._runtime import KernelTooLargeError
from foveal.testing import assert_accurate
from tests.support.memory import peak_bytes

from .reference import FULL, LAYOUTS, Batch, all_scores, batch_in, chosen, layouts_and_forms, scores_at, visible_keys

FORMS = {
    "DeepSeek-V3.2": {"heads": 16, "weighted": True, "causal": True},
    "pooled keys": {"heads": 3, "dim": 40, "ranged": True},
    "blocks": {
        "heads": 2,
        "lists": 2,
        "causal": True,
        "masked": True,
        "key_block": 4,
        "local_blocks": 1,
        "relu": False,
    },
}


def integers(*shape, most=2):
    return torch.randint(-most, most + 1, shape).double()


def check(batch, count=4, heads=2, lists=1, dim=16, weighted=False, ranged=False, masked=False, dtype=None, **options):
    """Compare the indices, the scores and the gradients with the reference's, bit for bit."""
    dtype, trains = dtype or torch.float32, "paged" not in batch.layout
    qs = [integers(n, heads, dim).requires_grad_() for n in batch.q_lengths]
    ks = [integers(n, lists, dim).requires_grad_() for n in batch.k_lengths]
    ws = [(integers(n, heads) if weighted else torch.ones(n, heads).double()).requires_grad_() for n in batch.q_lengths]
    lengths = list(zip(batch.q_lengths, batch.k_lengths, strict=True))
    firsts = [torch.randint(-3, keys // 2 + 1, (n,)) if ranged else None for n, keys in lengths]
    stops = [torch.randint(-3, keys + 4, (n,)) if ranged else None for n, keys in lengths]
    masks = [torch.rand(n) < 0.7 if masked else None for n in batch.k_lengths]
    blocks = {name: options[name] for name in ("key_block", "local_blocks") if name in options}

    indices, scores = [], []
    for q, k, w, first, stop, mask in zip(qs, ks, ws, firsts, stops, masks, strict=True):
        every = all_scores(q, k, w, options.get("relu", True))
        in_range = visible_keys(len(q), len(k), options.get("causal", False), first, stop)
        listed, best = chosen(every, in_range, count, mask, **blocks)
        indices.append(listed)
        scores.append(scores_at(every, best))

    k, sequences = batch.keys_and_sequences([k.detach() for k in ks])
    inputs = [t.detach().to(dtype).requires_grad_(trains) for t in (batch.of_queries(qs), k, batch.of_queries(ws))]
    options["weights"] = inputs[2] if weighted else None
    options["key_range"] = (batch.of_queries(firsts, 0), batch.of_queries(stops, 99)) if ranged else None
    options["key_mask"] = batch.of_keys(masks, True) if masked else None
    found = foveal.select_keys(*inputs[:2], count, sequences=sequences, return_scores=True, **options)
    assert (found[0].dtype, found[1].dtype) == (torch.int32, torch.promote_types(dtype, torch.float32))
    assert torch.equal(found[0].long(), batch.of_queries(indices, -1))
    assert torch.equal(found[1].double(), batch.of_queries(scores, -math.inf))
    if not trains:
        assert torch.equal(foveal.select_keys(*inputs[:2], count, sequences=sequences, **options), found[0])
        return

    # Powers of two stay exact when the kernels scale them.
    incoming = [2 ** integers(*part.shape, most=1) * (part > -math.inf) for part in scores]
    torch.autograd.backward(scores, incoming)
    found[1].backward(batch.of_queries(incoming).to(found[1].dtype).masked_fill(found[0] < 0, math.nan))
    for leaf, parts, join in zip(inputs[: 2 + weighted], (qs, ks, ws), "qkq", strict=False):
        expected = (batch.of_keys if join == "k" else batch.of_queries)([part.grad for part in parts], 0)
        assert torch.equal(leaf.grad, expected.to(dtype))


@pytest.mark.parametrize(("layout", "form"), layouts_and_forms(FORMS))
def test_each_form_in_each_layout(layout, form, device):
    check(batch_in(layout, device), **FORMS[form])


@pytest.mark.parametrize("seed", range(150 if FULL else 2))
def test_random_calls(seed, device):
    rng, layout = random.Random(seed), LAYOUTS[seed % 5]
    torch.manual_seed(seed)
    sizes = [[rng.choice(some) for _ in range(3)] for some in ((0, 1, 1, 2, 6), (0, 1, 17, 64, 65, 150))]
    q_lengths = [sizes[0][0] + 1] * 3 if layout in ("dense", "paged") else sizes[0]
    k_lengths = [sizes[1][0]] * 3 if layout == "dense" else sizes[1]
    options = {name: rng.random() < 0.5 for name in ("weighted", "ranged", "masked", "causal", "relu")}
    lists, count = rng.choice([1, 1, 3]), rng.choice([1, 5, 40])
    options |= {"lists": lists, "heads": lists * rng.choice([1, 4, 20]), "dim": rng.choice([1, 24, 96])}
    options |= {"key_block": rng.choice([1, 1, 3, 16, 128]), "local_blocks": rng.choice([0, 1, count])}
    check(Batch(layout, q_lengths, k_lengths, device), count, dtype=rng.choice([torch.float32, torch.half]), **options)


def test_slabs_join_up(device, monkeypatch):
    monkeypatch.setattr(plain, "SLAB", 300)
    if op.BACKENDS[0].launches_kernels:
        for name, value in ("SLAB", 1), ("FEWEST_SLAB_ROWS", 5), ("RANKS_PER_WARP", 4):
            monkeypatch.setattr(f"foveal._indexer.plans.{name}", value)
    check(batch_in("packed", device), 40, heads=4, lists=2, weighted=True, causal=True)


def test_long_rows_of_close_scores(device):
    """The scores differ only in their last bits, and the ties span several steps of the kernel."""
    k = (1 + torch.randint(0, 600, (1, 9000, 1, 1)) * 2.0**-23).to(device)
    q = torch.tensor([1.0, -1.0], device=device).view(1, 2, 1, 1)
    indices = foveal.select_keys(q, k, 5000, relu=False)
    expected = (q.view(2, 1) * k.flatten()).sort(descending=True, stable=True).indices[:, :5000].sort().values
    assert torch.equal(indices.view(2, -1).long(), expected)


@pytest.mark.parametrize("pattern", ["random", "high where sampled", "low where sampled", "all equal"])
def test_a_misleading_sample_changes_nothing(pattern, device):
    """The kernel filters a long row by a sample of every fourth score."""
    scores, is_sampled = torch.randperm(4000).float(), torch.arange(4000) % 4 == 0
    lift = {"high where sampled": 1e4, "low where sampled": -1e4}.get(pattern, 0)
    scores = (scores + lift * is_sampled) * (pattern != "all equal")
    q, k = torch.eye(16)[:1].view(1, 1, 1, 16), scores[:, None].expand(-1, 16).reshape(1, -1, 1, 16)
    found = foveal.select_keys(q.to(device), k.to(device), 200, relu=False).flatten().cpu()
    assert found.tolist() == sorted(scores.argsort(descending=True, stable=True)[:200].tolist())


def test_nan_ranks_first_and_both_zeros_tie(device):
    k = torch.tensor([0.0, -math.inf, math.inf, -0.0, math.nan, -3e38, 0.0], device=device).view(1, -1, 1, 1)
    q = torch.ones(1, 1, 1, 1, device=device)
    for count, expected in (1, [4]), (2, [2, 4]), (4, [0, 2, 3, 4]), (7, [0, 2, 3, 4, 5, 6, -1]):
        indices, scores = foveal.select_keys(q, k, count, relu=False, return_scores=True)
        assert indices.flatten().tolist() == expected
        assert torch.equal(scores.isnan(), indices == 4)
    assert foveal.select_keys(q, k, 1).item() == 4


def check_accuracy(device, dtype, queries=6, keys=150, heads=8, dim=48, count=40):
    """The inputs have a mean, and the gradients are as small as those of a loss that is averaged over many tokens."""
    shapes = (queries, heads, dim), (keys, 1, dim), (queries, heads)
    inputs = [(torch.randn(shape, device=device) * 16 + 3).to(dtype).requires_grad_() for shape in shapes]
    q, k, weights = (tensor[None] for tensor in inputs)
    indices, scores = foveal.select_keys(q, k, count, weights=weights, return_scores=True)
    incoming = torch.randn_like(scores[0]) * 2.0**-22

    def results(precision):
        leaves = [tensor.detach().to(precision).requires_grad_() for tensor in inputs]
        every = all_scores(*leaves)
        listed = scores_at(every, indices[0])
        return every, listed, *torch.autograd.grad(listed, leaves, incoming.to(precision))

    (every, *exact), (_, *rounded) = results(torch.float64), results(torch.float32)
    assert (exact[0].amin(2) >= every.topk(count).values[..., -1] - 1e-5 * every.abs().amax(2)).all()
    assert (scores[0] - exact[0]).abs().max() < 1e-5 * every.abs().max()
    # The kernels round each product's factors to the inputs' dtype, as autograd would.
    for found, want, near in zip(torch.autograd.grad(scores[0], inputs, incoming), exact[1:], rounded[1:], strict=True):
        assert_accurate(found, want, near.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_scores_and_gradients_are_accurate(dtype, device):
    check_accuracy(device, dtype)


def test_a_key_keeps_its_small_terms_beside_a_large_one_in_fp32(device):
    q, k = torch.ones(1, 65, 1, 16, device=device), torch.ones(1, 2, 1, 16, device=device, requires_grad=True)
    scores = foveal.select_keys(q, k, 1, return_scores=True)[1]
    incoming = torch.ones_like(scores)
    incoming[:, 0] = 2**24  # In fp32, adding one to this changes nothing.
    assert torch.autograd.grad(scores, k, incoming)[0][0, :, 0, 0].tolist() == [2**24 + 64, 0]


@pytest.mark.gpu
def test_deepseeks_shape_in_bf16_over_several_slabs():
    check_accuracy(torch.device("cuda"), torch.bfloat16, queries=64, keys=20_000, heads=64, dim=128, count=2048)
    q, k = (integers(1, 12_000, heads, 128).to("cuda", torch.bfloat16) for heads in (64, 1))
    indices = foveal.select_keys(q, k, 2048, causal=True)
    for rows in (slice(2100, 2110), slice(5585, 5600), slice(11_990, 12_000)):
        scores = all_scores(q[0, rows].double(), k[0].double())[:, 0]
        scores[torch.arange(12_000) > torch.arange(12_000)[rows, None]] = -math.inf
        expected = scores.sort(descending=True, stable=True).indices[:, :2048].sort().values
        assert torch.equal(indices[0, rows, 0].long(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [1, 32, 128])
def test_the_tensor_cores_take_any_number_of_heads(heads):
    q, k = (integers(1, *shape, 128).to("cuda", torch.bfloat16) for shape in ((70, heads), (3000, 1)))
    scores = (q.float() @ k[:, :, 0].float().mT[:, None]).relu().sum(2, keepdim=True)
    expected = scores.argsort(descending=True, stable=True)[..., :100].sort().values
    assert torch.equal(foveal.select_keys(q, k, 100).long(), expected)


@pytest.mark.gpu
def test_a_graph_replays_with_other_lengths():
    q, k = (torch.randn(3, length, heads, 128, device="cuda").bfloat16() for length, heads in ((1, 64), (5000, 1)))
    layout = foveal.Padded(k_lengths=torch.tensor([5000, 7, 300], device="cuda"))
    foveal.select_keys(q, k, 256, sequences=layout)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        indices = foveal.select_keys(q, k, 256, sequences=layout)
    layout.k_lengths.copy_(layout.k_lengths.flip(0))
    graph.replay()
    assert torch.equal(indices, foveal.select_keys(q, k, 256, sequences=layout))


def test_wrong_lengths_offsets_and_pages_choose_only_keys_that_exist(device):
    q, k = torch.randn(2, 3, 2, 8, device=device), torch.randn(2, 6, 1, 8, device=device)
    table, lengths = torch.tensor([[1, -1, 0], [2**40, 0, 7]], device=device), torch.tensor([99, 14], device=device)
    indices = foveal.select_keys(q, k, 13, sequences=foveal.Paged(table, lengths))
    assert indices[:, 0, 0].tolist() == [[*range(6), *range(12, 18), -1], [*range(6, 12), *[-1] * 7]]
    offsets = torch.tensor([-5, 4, 2, 2**35, 0], device=device)
    q, k = (tensor.flatten(0, 1)[:6].requires_grad_() for tensor in (q, k))
    indices, scores = foveal.select_keys(q, k, 3, sequences=foveal.Packed(offsets), return_scores=True)
    assert ((indices >= -1) & (indices < 4)).all()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(scores, (q, k), torch.ones_like(scores)))


def test_any_strides(device):
    q, k, weights = (integers(*shape).float().to(device) for shape in ((2, 5, 4, 16), (2, 30, 1, 16), (2, 5, 4)))
    moved = [tensor.transpose(0, -1).contiguous().transpose(0, -1) for tensor in (q, k, weights)]
    found = foveal.select_keys(moved[0], moved[1].expand(-1, -1, 2, -1), 4, weights=moved[2])
    assert torch.equal(found, foveal.select_keys(q, k.repeat(1, 1, 2, 1), 4, weights=weights))


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "count"), [(0, 3, 4, 2), (2, 0, 4, 2), (2, 3, 0, 2), (2, 3, 4, 0)]
)
def test_empty_tensors(batch, queries, keys, count):
    q, k = (torch.randn(batch, length, 1, 8, requires_grad=True) for length in (queries, keys))
    indices, scores = foveal.select_keys(q, k, count, return_scores=True)
    assert indices.shape == (batch, queries, 1, count) and (indices == -1).all() and (scores == -math.inf).all()
    assert not any(grad.any() for grad in torch.autograd.grad(scores.sum(), (q, k)))


@pytest.mark.parametrize("options", [{"dtype": torch.float64}, {"key_block": 200}, {"dim": 300}, {"heads": 130}])
def test_what_the_kernels_lack_runs_in_pytorch(options):
    check(batch_in("packed", torch.device("cuda" if torch.cuda.is_available() else "cpu")), **options)


def test_a_kernel_that_does_not_fit_leaves_its_pass_to_pytorch(monkeypatch):
    def too_large(*_):
        raise KernelTooLargeError

    monkeypatch.setattr(pytest.importorskip("foveal._indexer.plans"), "backward", too_large)
    monkeypatch.setattr(op, "BACKENDS", (replace(op.BACKENDS[0], priority=lambda *_: 1), op.BACKENDS[1]))
    check(Batch("dense", [2], [9], torch.device("cuda" if torch.cuda.is_available() else "cpu")))


def test_the_loss_takes_less_memory_than_a_byte_for_each_score(monkeypatch):
    monkeypatch.setattr(plain, "SLAB", 1 << 17)
    q, k = (torch.randn(1, 2048, heads, 8, requires_grad=True) for heads in (2, 1))

    def both_passes():
        indices, scores = foveal.select_keys(q, k, 8, causal=True, return_scores=True)
        scores.backward(foveal.key_weights(q, k, torch.zeros(1, 2, 2048), indices))

    assert peak_bytes(both_passes) < 2048**2


def scores_and_gradients(function, *inputs):
    indices, scores = function(*inputs)
    return indices, scores, torch.autograd.grad(scores.nan_to_num(neginf=0).square().sum(), inputs)


def test_it_compiles_once_for_all_lengths():
    def choose(q, k, weights):
        stop = (torch.arange(q.shape[1]) + 1) // 2
        return foveal.select_keys(q, k, 3, weights=weights, key_range=(None, stop), return_scores=True)

    torch.compiler.reset()
    compiled = torch.compile(choose, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (10, 14):
        inputs = [
            torch.randn(2, *shape, requires_grad=True) for shape in ((length, 4, 8), (length // 2, 1, 8), (length, 4))
        ]
        with torch.compiler.set_stance("default" if length == 10 else "fail_on_recompile"):
            torch.testing.assert_close(scores_and_gradients(compiled, *inputs), scores_and_gradients(choose, *inputs))


def test_vmap_and_autocast():
    q, k = torch.randn(3, 1, 5, 2, 8), torch.randn(1, 9, 1, 8)

    def loss(q):
        return foveal.select_keys(q, k, 3, return_scores=True)[1].square().sum()

    each = [torch.autograd.grad(loss(sample.requires_grad_()), sample)[0] for sample in q.clone().unbind()]
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(q), torch.stack(each))
    with torch.autocast("cpu"):
        found = foveal.select_keys(q[0], k, 3, return_scores=True)
    torch.testing.assert_close(found, foveal.select_keys(q[0].bfloat16(), k.bfloat16(), 3, return_scores=True))


Q, K = torch.zeros(2, 3, 4, 8), torch.zeros(2, 5, 1, 8)
PAGED = foveal.Paged(torch.zeros(2, 1, dtype=torch.int32), torch.ones(2, dtype=torch.int32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": None}, "q and k must be tensors"),
        ({"k": K[:, :, 0]}, "k must have shape"),
        ({"k": K.half()}, "k must have dtype"),
        ({"k": K.expand(-1, -1, 3, -1)}, "multiple of k's"),
        ({"q": Q[:, :, :0]}, "at least one head"),
        ({"count": -1}, "count must be at least 0"),
        ({"count": 2.0}, "count must be an integer"),
        ({"weights": Q}, "weights must have shape"),
        ({"key_range": torch.zeros(3).long()}, "key_range must be a pair"),
        ({"key_range": (None, torch.zeros(5).long())}, r"key_range\[1\] must broadcast"),
        ({"key_mask": torch.ones(2, 5)}, "key_mask must have dtype"),
        ({"key_block": 0}, "key_block must be at least 1"),
        ({"local_blocks": 3}, "local_blocks must be at most count"),
        ({"causal": None}, "causal must be True or False"),
        ({"sequences": (1, 2)}, "sequences must be"),
        ({"q": Q.clone().requires_grad_(), "sequences": PAGED, "return_scores": True}, "no backward pass"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.select_keys(**{"q": Q, "k": K, "count": 2} | changes)
