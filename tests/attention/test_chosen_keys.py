"""Attention over the keys that `key_indices` lists."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import foveal
from foveal._attention import op, sliced_values
from foveal._attention.backends import BACKENDS
from foveal._attention.backends.torch import chosen, passes, spans, tiles
from foveal._attention.options import normalise
from foveal._attention.problem import AttentionProblem, BackwardInputs, Result
from foveal._runtime import Plan, buffers_of, select
from foveal.testing import assert_accurate, paged_cache, reference_attention

from ..cache import model
from ..cache.test_draft_trees import mask_of
from .cases import CHOSEN, FEATURES, LAYOUTS, Size, Variant, build, random_lists
from .targets import CPU, FULL, HOPPER, INTERPRETER, TORCH, TRITON, on, same_bits, with_gradients

TARGETS = (CPU, INTERPRETER, TORCH, TRITON)
SIZES = (Size(37, 301, 200, 30, 3, 250), Size(41, 23, 9, 2, 2, 16, "top_left"))
BRIEF = Size(2, 135, 100, 30, 3, 120, batch=1)  # The interpreter, and the reference for a large group, are slow.


def case(target, variant, size):
    variant = replace(variant, dtype=target.half) if variant.dtype == torch.bfloat16 else variant
    return build(variant, size._replace(heads=variant.group * (1 if variant.group > 16 else 2)), target.device)


def _cases():
    for target in TARGETS:
        for variant in CHOSEN:
            is_quick = variant.name in ("rules", "pages") if target.interpreted else variant.group < 128
            if FULL or is_quick or target.device == "cuda":
                yield pytest.param(target, variant, id=f"{target.name}-{variant.name}", marks=target.marks)


@pytest.mark.parametrize(("target", "variant"), list(_cases()))
def test_accurate(target, variant, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE", tiles.TileShape(128, 48, 1 << 17))  # so that small cases cross its edges
    is_slow = target.interpreted or (target == CPU and variant.group > 4)
    for size in (BRIEF, *[size._replace(queries=5) for size in SIZES] * FULL) if is_slow else SIZES:
        q, k, v, options = case(target, variant, size)
        target.check(q, k, v, backward=variant.trains, **options)


@on(INTERPRETER, TRITON)
def test_decoding_splits_a_long_list(target):
    q, k, v = target.qkv(1, 1, 900, 12, kv_heads=1)
    lists = torch.randint(-1, 225, (1, 1, 1, 150), device=target.device)
    sinks = torch.randn(12, device=target.device)
    target.check(q, k, v + 3, key_indices=lists, key_block=4, sink_logits=sinks, backward=False)


@on(INTERPRETER, TRITON)
def test_batch_invariance(target):
    """A query gets the same bits in a prompt and in a step of decoding from pages, where its list is shorter."""
    q, k, v = target.qkv(1, 3, 64, 4, kv_heads=1)
    lists, options = random_lists((1, 3, 1, 40), 64, q.device), {"causal": True, "batch_invariant": True}
    whole = target.attention(q, k, v, key_indices=torch.nn.functional.pad(lists, (0, 600), value=-1), **options)
    *pages, table = paged_cache(k, v, 16)
    paged = foveal.Paged(table, target.integers(64))
    assert same_bits(
        target.attention(q[:, 2:], *pages, key_indices=lists[:, 2:], sequences=paged, **options), whole[:, 2:]
    )


@on(TORCH, TRITON)
def test_deterministic_gradients_repeat(target):
    inputs = target.qkv(1, 300, 40, 4, kv_heads=1)
    options = {"key_indices": random_lists((1, 300, 1, 64), 40, target.device), "deterministic": True}
    assert all(map(same_bits, *(with_gradients(target.attention, *inputs, **options) for _ in range(2))))


def _in_place_of_the_latent_kernel(monkeypatch):
    """Have the interpreter run the Hopper backend's way, with the portable kernel for the paged call."""
    from foveal._attention.backends.hopper.one_token_pages import forward_over_pages
    from foveal._attention.backends.triton import chosen, plans

    def plan_serving(plan, operands, options, params, out, row_outputs, base, has_all_pages):
        monkeypatch.setattr(plans, "allocate_result", lambda *_: (Result(out, None, None), row_outputs))
        plans.forward(plan, operands, options, False, False)

    monkeypatch.setattr(chosen, "forward", lambda *args: forward_over_pages(*args[:4], plan_serving))


@on(INTERPRETER, HOPPER)
@pytest.mark.parametrize("layout", LAYOUTS if FULL else ["dense", "packed", "paged"])
def test_as_pages_of_one_token(target, layout, monkeypatch):
    features = "causal window sink_tokens chunk softcap sink_logits"
    variant = Variant(layout, torch.bfloat16, 576, layout, features, 512, group=64, key_block=2, latent=True)
    if target.interpreted:
        _in_place_of_the_latent_kernel(monkeypatch)
        variant = replace(variant, dim=32, v_dim=16, group=3)
    sizes = [BRIEF._replace(batch=2 if layout == "dense" else 1, queries=1 if layout == "paged" else 2)]
    for size in sizes if target.interpreted else (*sizes, *SIZES):
        q, k, v, options = build(replace(variant, dtype=target.half), size._replace(heads=variant.group), target.device)
        target.check(q, k, v, backward=variant.trains, **options)


def _latent_gradients(target, q, latent, dout, v_dim, **options):
    """Return dQ and dK with V as a slice that nobody holds, and then in fp64."""

    def gradients(attend, q, k):
        return with_gradients(lambda q, k: attend(q, k, k[..., :v_dim], **options), q, k, dout=dout.to(q.dtype))[1:]

    return gradients(target.attention, q, latent), gradients(reference_attention, q.double(), latent.double())


@on(HOPPER)
@pytest.mark.parametrize("sweeps", [False, True])
@pytest.mark.parametrize(("heads", "dim", "dtype"), [(24, 576, torch.float16), (128, 512, torch.bfloat16)])
def test_the_latent_backward_kernel(target, heads, dim, dtype, sweeps, monkeypatch):
    """There are several waves of thread blocks, and the lists have holes, repeats, and more than one step of slots."""
    from foveal._attention.backends.hopper import chosen_backward

    monkeypatch.setattr(chosen_backward, "_outgrows_l2", lambda *_: sweeps)
    q, k, _ = target.qkv(2, 150, 700, heads, dim, kv_heads=1, dtype=dtype)
    options = {"key_indices": torch.randint(-40, 800, (2, 150, 1, 2100), device=q.device), "causal": True}
    options["key_indices"][:, ::7, :, 70:] = -1
    options["key_indices"][0, 3] = -1
    k, dout = k + 0.25, torch.randn(2, 150, heads, 512, device=q.device).to(dtype)
    target.check(q, k, k[..., :512], **options)
    for got, want in zip(*_latent_gradients(target, q, k, dout, 512, **options), strict=True):
        assert (got - want).norm() < 2 * torch.finfo(dtype).eps * want.norm()


@on(CPU, INTERPRETER, TRITON)
@pytest.mark.parametrize("v_dim", [64, 80])
def test_dv_joins_dk_where_nobody_holds_v(target, v_dim, monkeypatch):
    joins = []
    monkeypatch.setattr(op, "joined", lambda gradients: joins.append(1) or sliced_values.joined(gradients))
    q, k, _ = target.qkv(1, 3, 50, 4, 80, kv_heads=1, dtype=torch.float16)
    lists, dout = random_lists((1, 3, 1, 40), 50, q.device), torch.randn(1, 3, 4, v_dim, device=q.device).half()
    for _ in range(2):  # The second call replays a plan.
        for got, want in zip(*_latent_gradients(target, q, k + 0.5, dout, v_dim, key_indices=lists), strict=True):
            assert (got - want).norm() < 4e-3 * want.norm()
    assert len(joins) == 2


@pytest.mark.parametrize("packed", [False, True])
def test_whoever_can_ask_for_the_gradient_of_a_slice_gets_it(packed):
    q, k, _ = CPU.qkv(1, 6, 6, 2, 24, kv_heads=1, dtype=torch.float64)
    options = {"key_indices": random_lists((1, 6, 1, 4), 6, q.device)}
    if packed:
        q, k, options = q[0], k[0], {"key_indices": options["key_indices"][0]}
        options["sequences"] = foveal.Packed(CPU.integers(0, 6))
    _, _, dk, dv = with_gradients(lambda *qkv: foveal.attention(*qkv, **options).sum(), q, k, k[..., :16], dout=q.sum())
    k.requires_grad_()

    def loss(v):
        return foveal.attention(q, k, v, **options).sum() * q.sum()

    v = k[..., :16]
    torch.testing.assert_close(torch.autograd.grad(loss(v), (k, v))[1], dv)
    seen, total = [], loss(v)
    v.register_hook(seen.append)
    del v
    torch.testing.assert_close(torch.autograd.grad(total, k)[0], dk + torch.nn.functional.pad(dv, (0, 8)))
    torch.testing.assert_close(seen, [dv])
    torch.testing.assert_close(torch.autograd.grad(loss(k.detach()[..., :16]), k)[0], dk)
    other = k.detach().requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(loss(other[..., :16]), k)[0], dk)

    v = k[..., :16]
    total, edge = loss(v), torch.autograd.graph.get_gradient_edge(v)
    del v
    with pytest.raises(RuntimeError, match="not have been used"):
        torch.autograd.grad(total, [edge])


@on(CPU, TORCH, TRITON)
def test_fp32_gradients_of_keys_that_every_query_chooses(target):
    q, k, v = target.qkv(1, 16384, 4, 1, 32, dtype=torch.float32)
    lists, dout = torch.arange(4, device=q.device).expand(1, 16384, 1, 4), torch.ones_like(q)
    *_, dv = with_gradients(target.attention, q, k, v, dout=dout, key_indices=lists)
    *_, exact = with_gradients(reference_attention, q.double(), k.double(), v.double(), dout=dout.double())
    torch.testing.assert_close(dv.double(), exact, rtol=4 * torch.finfo(q.dtype).eps, atol=0)


def test_which_calls_an_h100_gives_to_the_latent_kernel():
    pytest.importorskip("triton")
    from ..compile.cards import CARDS, meta
    from ..compile.plans_chosen import call_of

    def backend(form, **changes):
        call = AttentionProblem(*normalise(**call_of(form, 2, 8) | changes), trains=True)
        return select(BACKENDS, buffers_of(Plan(CARDS[90]), call), CARDS[90]).backend.name

    assert backend("DeepSeek-V3.2") == backend("DeepSeek-V4") == "hopper"
    assert {backend(form) for form in ("Qwen", "MiniMax")} == {"triton"}
    for changes in {"alibi_slopes": meta(128)}, {"q": meta(2, 9, 128, 576)[:, 1:]}, {"v": meta(2, 8192, 1, 512)}:
        assert backend("DeepSeek-V3.2", **changes) == "triton"


def test_every_feature_meets_chosen_keys():
    assert [feature for feature in FEATURES if not any(variant.has(feature) for variant in CHOSEN)] == []


@pytest.mark.parametrize("variant", [v for v in CHOSEN if v.name in ("rules", "pages")], ids=lambda v: v.name)
def test_the_torch_backend_without_reading_values(variant, monkeypatch):
    for module in spans, tiles, chosen:
        monkeypatch.setattr(module, "may_read", lambda tensor: False)
    q, k, v, options = case(CPU, variant, SIZES[0])
    CPU.check(q, k, v, backward=variant.trains, **options)


def test_the_reference_is_attention_over_the_gathered_keys():
    q, k, v = CPU.qkv(1, 1, 9, 4, kv_heads=2, dtype=torch.float64)
    lists = torch.tensor([[[[4, 0, -1, 0, 5], [1, 2, 2, -7, 2]]]])
    found = reference_attention(q, k, v, key_indices=lists, key_block=2, return_lse=True)
    for head, keys in enumerate([[8, 0, 1, 0, 1], [2, 3, 4, 5, 4, 5, 4, 5]]):
        group = slice(2 * head, 2 * head + 2)
        alone = reference_attention(q[:, :, group], *(t[:, keys, head, None] for t in (k, v)), return_lse=True)
        torch.testing.assert_close((found[0][:, :, group], found[1][:, group]), alone)


@on(*TARGETS)
def test_keys_that_are_not_listed_may_hold_anything(target):
    q, k, v = target.qkv(1, 3, 40, 2, kv_heads=1)
    lists = random_lists((1, 3, 1, 9), 19, target.device) * 2 + 1
    k[:, ::2], v[:, ::2] = math.nan, math.nan
    target.check(q, k, v + 3, key_indices=lists)


@on(*TARGETS)
def test_a_latent_gets_the_gradients_of_both_k_and_v(target):
    q, latent, _ = target.qkv(1, 4, 50, 4, 96, kv_heads=1)
    options = {"key_indices": random_lists((1, 4, 1, 40), 50, target.device), "causal": True}

    def results(attention, dtype, **more):
        def over_latent(q, k):
            return attention(q, k, k[..., :64], **options, **more)

        return with_gradients(over_latent, q.to(dtype), (latent + 1).to(dtype), dout=q[..., :64].to(dtype))

    exact, plain = (results(reference_attention, dtype, precision=dtype) for dtype in (torch.float64, q.dtype))
    for compared in zip(results(target.attention, q.dtype), exact, plain, strict=True):
        assert_accurate(*compared)


@on(*TARGETS)
@pytest.mark.parametrize("shape", [(2, 3, 7, 0), (2, 3, 0, 4), (2, 0, 7, 4), (0, 3, 7, 4)], ids=str)
def test_empty_tensors(target, shape):
    lists = torch.zeros(*shape[:2], 1, shape[3], dtype=torch.int32, device=target.device)
    sinks = torch.randn(2, device=target.device)
    target.check(*target.qkv(*shape[:3], 2), key_indices=lists)
    target.check(*target.qkv(*shape[:3], 2), key_indices=lists, sink_logits=sinks)


@on(*TARGETS)
def test_huge_indices_of_64_bits_do_not_wrap_round(target):
    lists = torch.tensor([2**32 + 1, 2**62, 2**63 - 1, -(2**63), 2**30, 2, 0], device=target.device)
    target.check(*target.qkv(2, 2, 20, 2), key_indices=lists.repeat_interleave(2)[::2].expand(2, 2, 1, 7), key_block=4)


@on(*TARGETS)
def test_functions_see_the_keys_own_positions(target):
    q, k, v = target.qkv(2, 3, 30, 4, 32, kv_heads=2, dtype=torch.float32)
    table = torch.randn(4, 30, device=target.device)
    options = {
        "key_indices": random_lists((2, 3, 2, 20), 30, target.device),
        "mask_mod": lambda b, h, i, j: (i + j + h) % 3 != 0,
        "sequences": foveal.Padded(k_start=target.integers(0, 4)),
    }

    def results(attention):
        def attend(q, k, v, table):
            return attention(q, k, v, score_mod=lambda s, b, h, i, j: s * table[h, j] + i, **options).float()

        return with_gradients(attend, q, k, v, table)

    torch.testing.assert_close(results(target.attention), results(reference_attention), atol=1e-4, rtol=1e-4)


@on(*TARGETS)
def test_a_block_mask_applies_too(target):
    blocks = create_block_mask(lambda b, h, i, j: (j >= 128) & (j % 5 != h), 1, 2, 2, 300, device=target.device)
    lists = torch.randint(300, (1, 2, 1, 40), device=target.device)
    target.check(*target.qkv(1, 2, 300, 2, kv_heads=1), key_indices=lists, block_mask=blocks)


@on(*TARGETS)
def test_max_scores_and_out(target):
    q, k, v = target.qkv(1, 2, 9, 2, 32, dtype=torch.float32)
    lists, out = target.integers(3, 3, 5, -1).expand(1, 2, 1, 4), torch.empty_like(q)
    found, largest = target.attention(q, k, v, key_indices=lists, scale=1.0, return_max_scores=True, out=out)
    assert found is out and same_bits(out, target.attention(q, k, v, key_indices=lists, scale=1.0))
    torch.testing.assert_close(largest, torch.einsum("bqhd,bkhd->bhqk", q, k[:, [3, 5]]).amax(-1))


@on(*TARGETS)
@pytest.mark.parametrize("paged", [False, True], ids=["rows", "pages"])
def test_appending_to_a_cache(target, paged):
    q, k, v = target.qkv(2, 2, 2, 4, kv_heads=2)
    _, k_cache, v_cache = target.qkv(6, 1, 16 if paged else 48, 4, kv_heads=2)
    where = {"page_table": target.integers(4, 0, 2, 1, 5, 3).view(2, 3)}
    where = where if paged else {"cache_rows": target.integers(4, 1), "k_start": target.integers(3, 0)}
    lists = torch.cat([random_lists((1, 2, 2, 30), 48, q.device), target.integers(40, 7).expand(1, 2, 2, 2)], 3)

    def attend(*args, key_indices, **options):  # The model takes one sequence at a time.
        return foveal.attention_with_cache(*args, key_indices=key_indices.expand(2, -1, -1, -1), **options)

    options = {"key_indices": lists, "causal": True, "backend": target.backend}
    model.check(q, k_cache, v_cache, target.integers(40, 7), k=k, v=v, function=attend, **where, **options)


@on(*TARGETS)
def test_a_draft_tree_over_every_key_in_any_order(target):
    q, k, v = target.qkv(1, 4, 24, 2, 32, dtype=torch.float32)
    options = {"mask": mask_of([[0], [0, 1], [0, 2], [0, 2, 3]], q.device), "window": (5, None)}
    options |= {"alibi_slopes": torch.rand(2, device=q.device), "backend": target.backend}
    lists = torch.rand(1, 4, 2, 24, device=q.device).argsort()
    found = foveal.attention_with_cache(q, k, v, 20, key_indices=lists, **options)
    torch.testing.assert_close(found, foveal.attention_with_cache(q, k, v, 20, **options))


class Chosen(torch.nn.Module):
    def forward(self, q, k, lists):
        return foveal.attention(q, k, k[..., :8], causal=True, key_indices=lists, key_block=2)


def small(queries=5, keys=11, listed=3):
    return *CPU.qkv(2, queries, keys, 4, 16, kv_heads=1, dtype=torch.float32)[:2], torch.randint(
        6, (2, queries, 1, listed)
    )


def test_compiled_and_exported_with_dynamic_sizes():
    compiled = torch.compile(Chosen(), fullgraph=True, dynamic=True, backend="inductor" if FULL else "aot_eager")
    queries, keys, listed = torch.export.dims("queries", "keys", "listed")
    dynamic = {1: queries}, {1: keys}, {1: queries, 3: listed}
    exported = torch.export.export(Chosen(), small(), dynamic_shapes=dynamic).module()
    for q, k, lists in small(), small(7, 13, 6):
        expected = with_gradients(Chosen(), q, k, lists=lists)
        assert all(map(torch.equal, with_gradients(compiled, q, k, lists=lists), expected))
        assert torch.equal(exported(q, k, lists), expected[0])
    torch.compiler.reset()


def test_vmap_over_the_lists():
    q, k, _ = small()
    lists = torch.stack([small()[2] for _ in range(3)])
    found = torch.vmap(Chosen(), (None, None, 0))(q, k, lists)
    assert torch.equal(found, torch.stack([Chosen()(q, k, one) for one in lists]))


def test_higher_derivatives_are_refused():
    q, k, lists = small()
    with pytest.raises(NotImplementedError, match="key_indices"):
        torch.func.jvp(lambda q: Chosen()(q, k, lists), (q,), (q,))
    (dq,) = torch.autograd.grad(Chosen()(q.requires_grad_(), k, lists).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="key_indices"):
        dq.sum().backward()


def test_flops_go_by_the_lists():
    with FlopCounterMode(display=False) as counter:
        Chosen()(*small())
    assert counter.get_total_flops() == 2 * (2 * 5 * 4) * (3 * 2) * (16 + 8)


def test_the_torch_backend_makes_nothing_quadratic(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(tiles, "CPU_TILE", tiles.TileShape(128, 48, 1 << 15))
    q, k, v = CPU.qkv(1, 2048, 2048, 2, 8, dtype=torch.float32)
    operands, options = normalise(q, k, v, causal=True, key_indices=torch.randint(2048, (1, 2048, 1, 16)))
    with Largest() as largest:
        passes.backward(operands, options, BackwardInputs(q, None, *passes.forward(operands, options, True)), False)
    assert largest.elements == q.numel()
