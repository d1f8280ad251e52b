"""`PrefixTree`, against a trie in plain Python and against attention on each row."""

import pickle
import random

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import foveal
from foveal.testing import assert_accurate, reference_attention

from .targets import AMPERE_INTERPRETER, CPU, FULL, INTERPRETER, KERNELS, on, poisoned_allocations, with_gradients


def branching_rows(draws, rows, length, vocabulary=1000):
    """Rows of which each begins as an earlier one does."""
    ids = torch.tensor([[draws.randrange(-1, vocabulary) for _ in range(length)] for _ in range(rows)])
    for row in range(1, rows):
        shared = draws.randint(0, length)
        ids[row, :shared] = ids[draws.randrange(row), :shared]
    return ids


@pytest.mark.parametrize("seed", range(20))
def test_each_distinct_prefix_is_one_node_and_comes_after_its_parent(seed):
    draws = random.Random(seed)
    ids = branching_rows(draws, draws.randint(1, 9), draws.randint(1, 12), vocabulary=2)
    real = torch.tensor([[draws.random() < 1 - seed % 4 / 4 for _ in row] for row in ids])
    tree = foveal.PrefixTree(ids.int() if seed % 2 else ids, real.long())
    texts = [tuple(row[kept].tolist()) for row, kept in zip(ids, real, strict=True)]
    prefixes = sorted({text[:end] for text in texts for end in range(1, len(text) + 1)})
    assert tree.input_ids.tolist() == [[prefix[-1] for prefix in prefixes]]
    assert tree.position_ids.tolist() == [[len(prefix) - 1 for prefix in prefixes]]
    for text, nodes, kept in zip(texts, tree.node_ids, real, strict=True):
        assert [prefixes[node] for node in nodes[kept]] == [text[:end] for end in range(1, len(text) + 1)]
    assert torch.equal(tree.unpack(tree.pack(ids)), ids * real)

    # With Q and K of zero, and V the identity, the output shows the keys that each node sees.
    count = len(prefixes)
    zeros, identity = torch.zeros(1, count, 1, 4), torch.eye(count)[None, :, None]
    seen = foveal.attention(zeros, zeros, identity, causal=True, sequences=tree)[0, :, 0] > 0
    assert seen.tolist() == [[query[: len(key)] == key for key in prefixes] for query in prefixes]


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (2, 4)])
def test_a_tree_may_be_empty(shape):
    tree = foveal.PrefixTree(torch.ones(shape, dtype=torch.int64), torch.zeros(shape, dtype=torch.bool))
    q = tree.pack(torch.randn(*shape, 2, 8, requires_grad=True))
    out = tree.unpack(foveal.attention(q, q, q, causal=True, sequences=tree))
    assert torch.equal(out, torch.zeros(*shape, 2, 8))
    out.sum().backward()


def test_packing_is_differentiable_and_ignores_padding():
    real = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]]).bool()
    tree = foveal.PrefixTree(torch.tensor([[5, 6, 7, 9], [9, 5, 6, 8]]), real)
    rows = torch.randn(2, 4, 3, dtype=torch.float64)
    assert tree.pack(rows.where(real[..., None], torch.nan)).isfinite().all()
    assert torch.autograd.gradcheck(lambda x: tree.unpack(tree.pack(x)), rows.requires_grad_())
    assert torch.equal(pickle.loads(pickle.dumps(tree)).to("cpu").pack(rows), tree.pack(rows))


def options_of(name, device):
    table = torch.linspace(-2, 2, 400, device=device).sin()
    return {
        "plain": {},
        "window, sinks": {"window": (37, None), "sink_tokens": 3, "sink_logits": table[:2] + 4, "softcap": 5.0},
        "chunks, ALiBi": {"chunk": 48, "alibi_slopes": torch.tensor([0.5, 0.05], device=device)},
        "functions, ALiBi": {
            "score_mod": lambda s, b, h, i, j: s * 1.5 + table[i - j + 200] + h * j / 100,
            "mask_mod": lambda b, h, i, j: (i == j) | (j % 3 != 0),
            "alibi_slopes": torch.tensor([0.5, 0.05], device=device),
        },
    }[name]


def check_against_rows(target, name, length=150):
    torch.manual_seed(0)
    ids = branching_rows(random.Random(1), 5, length).to(target.device)
    tree = foveal.PrefixTree(
        ids, torch.arange(length, device=ids.device) < target.integers(150, 9, 130, 150, 77)[:, None]
    )
    check_tree(target, tree, name)


def check_tree(target, tree, name):
    nodes, options = tree.input_ids.shape[1], options_of(name, target.device) | {"causal": True}
    q, k, v = target.qkv(1, nodes, nodes, 2, 16 if target.device == "cpu" else 64, kv_heads=1)
    v, dout = v + 1, torch.randn_like(q)

    def on_rows(*inputs, precision):
        return tree.pack(reference_attention(*map(tree.unpack, inputs), precision=precision, **options))

    with poisoned_allocations():
        actual = with_gradients(target.attention, q, k, v, dout=dout, sequences=tree, deterministic=False, **options)
    exact = with_gradients(on_rows, q.double(), k.double(), v.double(), dout=dout.double(), precision=torch.float64)
    plain = with_gradients(on_rows, q, k, v, dout=dout, precision=q.dtype)
    for results in zip(actual, exact, plain, strict=True):
        assert_accurate(*results)


@on(CPU, *([INTERPRETER, AMPERE_INTERPRETER] if FULL else []), *KERNELS)
@pytest.mark.parametrize("name", ["plain", "window, sinks", "chunks, ALiBi", "functions, ALiBi"])
def test_each_node_gets_what_its_row_would(target, name):
    check_against_rows(target, name)


@on(INTERPRETER)
def test_the_kernels_skip_no_tile_with_an_ancestor(target):
    check_against_rows(target, "window, sinks")


def test_compiled_code_serves_trees_of_any_size():
    def layer(q, tree, slopes):
        out = foveal.attention(q, q, q, window=(5, 0), alibi_slopes=slopes, sequences=tree)
        return tree.unpack(out)

    compiled, slopes = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager"), torch.rand(2)
    for length, stance in (20, "default"), (31, "fail_on_recompile"):
        tree = foveal.PrefixTree(branching_rows(random.Random(length), 3, length))
        q = torch.randn(1, tree.input_ids.shape[1], 2, 8)
        expected = with_gradients(layer, q, tree=tree, slopes=slopes)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(with_gradients(compiled, q, tree=tree, slopes=slopes), expected)


TWO = torch.zeros(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": False}, "needs causal=True"),
        ({"causal": False, "window": (2, 1)}, "needs causal=True"),
        ({"mask_mod": lambda b, h, i, j: j >= b}, "mask_mod must not read b"),
        ({"score_mod": lambda s, b, h, i, j: s + TWO[b]}, "score_mod must not read b"),
        ({"score_mod": lambda s, b, h, i, j: s + TWO[i]}, "reads index 2"),
        ({"block_mask": True}, "does not take a block_mask"),
        ({"key_indices": torch.zeros(1, 4, 1, 2, dtype=torch.int32)}, "does not take key_indices"),
        ({"length": 3}, r"q must have shape \(1, 4\)"),
    ],
)
def test_what_has_no_meaning_on_a_tree_is_refused(options, message):
    tree, options = foveal.PrefixTree(torch.tensor([[1, 2, 3], [1, 2, 4]])), {"causal": True} | options
    if "block_mask" in options:
        options["block_mask"] = create_block_mask(lambda b, h, i, j: j <= i, None, None, 4, 4, "cpu")
    q = torch.randn(1, options.pop("length", 4), 1, 8)
    with pytest.raises(ValueError, match=message):
        foveal.attention(q, q, q, sequences=tree, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2]],), "input_ids must be a tensor"),
        ((torch.ones(2, 3),), "input_ids must have dtype"),
        ((torch.arange(3),), r"input_ids must have shape \(batch, length\)"),
        ((torch.arange(3)[None], torch.ones(1, 3)), "attention_mask must have dtype"),
        ((torch.arange(3)[None], torch.ones(1, 4).bool()), "attention_mask must have input_ids' shape"),
    ],
)
def test_bad_rows_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.PrefixTree(*arguments)
