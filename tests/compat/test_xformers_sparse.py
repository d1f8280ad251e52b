import copy
import functools
import gc
import math
import pickle
import weakref

import pytest
import torch

from foveal.compat.xformers import ops
from foveal.compat.xformers.components.attention import AttentionMask, core, maybe_sparsify
from foveal.compat.xformers.components.attention.core import SparseCS
from foveal.compat.xformers.sparse import SparseCSRTensor, _entries, utils
from foveal.testing import reference_attention

from .helpers import assert_same_function, leaves

xformers = torch.ops.xformers
MASK = torch.tensor([[1, 0, 1, 0, 1], [0, 0, 0, 0, 0], [1, 1, 1, 1, 0], [0, 0, 1, 1, 0]], dtype=torch.bool)  # 9 entries


def indices(mask=MASK):
    return utils._dense_to_sparse(mask, "cpu")[1:]


def filled(values, fill=0.0):
    return values.new_full((len(values), *MASK.shape), fill).masked_scatter(MASK, values)


def csr(values):
    return SparseCSRTensor(*indices()[1:], values, (len(values), *MASK.shape))


def test_index_functions():
    order, offsets, columns = indices()
    assert (order.tolist(), offsets.tolist()) == ([2, 0, 3, 1], [0, 3, 3, 7, 9])
    rows, same = utils._csr_to_coo(4, 5, offsets, columns)
    assert (
        same is columns and rows.dtype == torch.int32 and torch.equal(torch.stack([rows, columns], 1), MASK.nonzero())
    )
    *transposed, source = utils._get_transpose_info(4, 5, order, offsets, columns)
    torch.testing.assert_close(transposed, list(indices(MASK.T)))
    values = torch.randn(1, 9)
    assert torch.equal(values[:, source], filled(values).mT[:, MASK.T])


def test_random_sparsity():
    matrix = torch.randn(2, 30, 30)
    torch.manual_seed(1)
    found = core._create_random_sparsity(matrix, 0.8, divisible_by=16)
    torch.manual_seed(1)
    drawn = (torch.rand(30, 30) > 0.8).nonzero()
    assert len(drawn) % 16 and torch.equal(found[1].nonzero(), drawn[: len(drawn) // 16 * 16])
    assert torch.equal(found, matrix * (found[0] != 0))


@pytest.mark.parametrize("shuffled", [False, True])
def test_operators(shuffled):
    order, offsets, columns = indices()
    given = torch.tensor([2, 0, 1, 6, 3, 5, 4, 8, 7]) if shuffled else torch.arange(9)
    columns, back = columns[given], given.argsort()
    a, b, values, grad = leaves((3, 4, 7), (3, 5, 7), (3, 9), (3, 9))
    for name, rows in ("sddmm_sputnik", offsets), ("csr_sddmm", offsets), ("coo_sddmm", MASK.nonzero()[:, 0].int()):
        found = getattr(xformers, name)(a, b, order, rows, columns)
        assert_same_function(found, (a @ b.mT)[:, MASK][:, given], (a, b))
    found = xformers.spmm_sputnik(b, order, values, offsets, columns, 4)
    assert_same_function(found, filled(values[:, back]) @ b, (values, b))

    expected = filled(values[:, back], -1e300).softmax(-1)[:, MASK][:, given]
    torch.testing.assert_close(xformers.sparse_softmax_sputnik(4, 5, order, values, offsets, columns), expected)
    found = xformers.sparse_softmax_backward_sputnik(4, 5, order, expected, grad, offsets, columns)
    torch.testing.assert_close(found, torch.autograd.grad(expected, values, grad)[0])


def test_a_pattern_is_built_once_and_freed_with_its_indices():
    _, offsets, columns = indices()
    entries = _entries.csr_entries(offsets, columns, (4, 5))
    assert _entries.coo_entries(*utils._csr_to_coo(4, 5, offsets, columns), (4, 5)) is entries
    pattern = weakref.ref(entries.pattern)
    del entries, offsets, columns
    gc.collect()
    assert pattern() is None


@pytest.mark.parametrize("inference", [False, True])
def test_indices_changed_in_place_take_effect(inference):
    a, b = torch.randn(1, 4, 7), torch.randn(1, 5, 7)
    with torch.inference_mode(inference):
        order, offsets, columns = indices()
        rows, _ = utils._csr_to_coo(4, 5, offsets, columns)
        xformers.coo_sddmm(a, b, order, rows, columns)
        columns[1] = 3
        torch.testing.assert_close(xformers.csr_sddmm(a, b, order, offsets, columns)[0, 1], a[0, 0] @ b[0, 3])
        rows[1] = 1
        torch.testing.assert_close(xformers.coo_sddmm(a, b, order, rows, columns)[0, 1], a[0, 1] @ b[0, 3])


def test_operators_raise_runtime_errors():
    a, b = torch.randn(1, 4, 7), torch.randn(1, 5, 7)
    for words, args in ("out of range", (a, b[:, :4])), ("offsets must hold", (b, b)), ("dtype", (a, b.half())):
        with pytest.raises(RuntimeError, match=words):
            xformers.sddmm_sputnik(*args, *indices())


@pytest.mark.parametrize("matmul", [ops.masked_matmul, xformers.matmul_with_mask])
def test_masked_matmul(matmul):
    a, b = leaves((3, 4, 7), (3, 7, 5))
    assert_same_function(matmul(a, b, MASK), (a @ b).masked_fill(~MASK, -math.inf), (a, b))
    for mask in MASK, MASK[None], torch.rand(3, 4, 5) > 0.5:
        assert_same_function(matmul(a, b, mask.to_sparse()).to_dense(), a @ b * mask, (a, b))


def test_matmul_with_mask_adds_nothing():
    a = torch.tensor([[[1.0], [2.0]]])
    assert xformers.matmul_with_mask(a, a.mT, torch.ones(1, 2, 2).to_sparse()).values().tolist() == [1, 2, 2, 4]
    assert xformers.matmul_with_mask(a, a.mT, 3 * torch.eye(2)).tolist() == [[[1, -math.inf], [-math.inf, 4]]]


@pytest.mark.parametrize("form", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.Tensor.clone])
def test_a_float_mask_is_added_even_if_sparse(form):
    a, mask = torch.tensor([[[1.0], [2.0]]]), torch.tensor([[[0, -math.inf], [0, 0]]])
    for dropout in None, torch.nn.Identity():
        found = core.scaled_dot_product_attention(a, a, a, form(mask), dropout)
        torch.testing.assert_close(found.flatten(), torch.tensor([1, 1.880797]))
    assert torch.equal(ops.masked_matmul(a, a.mT, form(mask)), a @ a.mT + mask)
    torch.testing.assert_close(core.scaled_query_key_softmax(a, a, form(mask)), (a @ a.mT + mask).softmax(-1))


def test_a_float_mask_repeats_over_a_batch_that_it_divides():
    x, mask = inputs = leaves((4, 3, 4), (2, 3, 3))
    expected = (x @ x.mT / 2 + torch.cat([mask, mask])).softmax(-1) @ x
    assert_same_function(core.scaled_dot_product_attention(x, x, x, mask), expected, inputs)


def test_from_dense_drops_nothing():
    dense = filled(torch.randn(2, 9))
    assert torch.equal(SparseCSRTensor.from_dense(dense).to_dense(), dense)
    assert torch.equal(SparseCS(MASK).to_dense()[0], MASK)
    with pytest.raises(ValueError, match="same places"):
        SparseCSRTensor.from_dense(torch.stack([MASK, ~MASK]))


def test_tensor_functions_are_differentiable():
    values, a, b = leaves((3, 9), (3, 4, 7), (3, 5, 7))
    x = csr(values)
    assert isinstance(x, torch.Tensor) and (x.shape, x.ndim, x.dtype) == ((3, 4, 5), 3, torch.float64)
    for product in torch.bmm, torch.matmul, lambda left, right: left @ right:
        assert_same_function(product(x, b), filled(values) @ b, (values, b))
    assert_same_function(x.transpose(1, 2) @ a, filled(values).mT @ a, (values, a))
    assert_same_function((2 * x + x * x * 0.5).to_dense(), filled(2 * values + values**2 / 2), [values])
    assert_same_function(ops.masked_matmul(a, b.mT, x).to_dense(), a @ b.mT * MASK, (a, b))
    found = torch.nn.functional.softmax(x, dim=-1).to_dense()
    assert_same_function(found, filled(values, -1e300).softmax(-1) * MASK, [values])
    dropped = torch.nn.Dropout(0.5)(x).values()
    assert (dropped == 0).any() and torch.equal(dropped, 2 * values * (dropped != 0))


def test_tensor_housekeeping():
    x = SparseCSRTensor.from_dense(filled(torch.randn(2, 9))).requires_grad_()
    assert x.requires_grad and x.grad is None and not x.detach().requires_grad
    (x * 3).to_dense().sum().backward()
    assert torch.equal(x.grad.to_dense(), filled(torch.full((2, 9), 3.0)))
    for twin in copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.to("cpu"):
        assert torch.equal(twin, x) and twin.requires_grad
    other = SparseCSRTensor.from_dense(torch.ones(2, 4, 5))
    assert not other.equal(x) and other.copy_(x.detach()).equal(x)
    assert torch.equal(torch.logical_and(x, torch.eye(4, 5)).to_dense()[0], MASK & torch.eye(4, 5).bool())
    for unsupported in lambda: x + torch.ones(2, 4, 5), lambda: x.softmax(1), lambda: x.exp():
        with pytest.raises(NotImplementedError):
            unsupported()


def test_sparse_cs():
    a, b, v = leaves((3, 4, 7), (3, 7, 5), (3, 5, 2))
    mask = SparseCS(MASK)
    assert (mask.shape, mask.ndim, mask.dtype, mask.is_sparse) == ((4, 5), 3, torch.bool, True)
    scores = mask.matmul_with_mask(a, b)
    fields = scores.values, scores.row_indices, scores.row_offsets, scores.column_indices, scores._transp_info
    found = (SparseCS.wrap(scores.shape, *fields) * 2 + scores).softmax().spmm(v)
    assert_same_function(found, ((a @ b * 3).masked_fill(~MASK, -1e300).softmax(-1) * MASK) @ v, (a, b, v))
    assert torch.equal(mask.transpose().to_dense()[0], MASK.T)
    assert torch.equal((mask & MASK.tril()).to_dense()[0], MASK.tril())
    assert isinstance(maybe_sparsify(torch.eye(4).bool()), SparseCS)
    assert torch.equal(maybe_sparsify(MASK).to_bool()[0], MASK)


MASKS = {
    "bool": lambda: MASK,
    "additive": lambda: AttentionMask.from_bool(MASK).values,
    "AttentionMask": lambda: AttentionMask.from_bool(MASK),
    "SparseCS": lambda: SparseCS(MASK),
    "CSR": lambda: SparseCSRTensor.from_dense(MASK[None]),
    "COO": lambda: MASK.to_sparse(),
}


@pytest.mark.parametrize("dropout", [None, torch.nn.Dropout(0.5).eval(), torch.nn.Identity()], ids=repr)
@pytest.mark.parametrize("kind", MASKS)
def test_attention(kind, dropout):
    qkv = leaves((3, 4, 7), (3, 5, 7), (3, 5, 2))
    expected = reference_attention(*(t.unsqueeze(2) for t in qkv), mask=MASK).squeeze(2)
    assert_same_function(core.scaled_dot_product_attention(*qkv, MASKS[kind](), dropout), expected, qkv)


@pytest.mark.parametrize("kind", ["bool", "SparseCS", "COO"])
def test_attention_drops_probabilities(kind):
    q, k = torch.randn(50, 4, 7), torch.randn(50, 5, 7)
    attend = functools.partial(core.scaled_dot_product_attention, q, k, torch.eye(5).expand(50, 5, 5), MASKS[kind]())
    dropped = attend(torch.nn.Dropout(0.5))
    torch.testing.assert_close(dropped, 2 * attend(None) * (dropped != 0))
    assert 0.4 < (dropped[:, MASK] == 0).float().mean() < 0.6


def test_a_sparse_mask_forces_fp32():
    q, k = torch.randn(1, 4, 8).bfloat16(), torch.randn(1, 5, 8).bfloat16()
    with torch.autocast("cpu"):
        found = core.scaled_dot_product_attention(q, k, k, SparseCS(MASK))
    torch.testing.assert_close(found, core.scaled_dot_product_attention(q.float(), k.float(), k.float(), MASK))


def test_as_a_buffer_of_a_module():
    first, second = torch.nn.Module(), torch.nn.Module()
    first.register_buffer("matrix", SparseCSRTensor.from_dense(filled(torch.randn(2, 9))))
    second.register_buffer("matrix", SparseCSRTensor.from_dense(torch.ones(2, 4, 5)))
    second.load_state_dict(first.state_dict())
    assert torch.equal(second.half().matrix.to_dense(), first.matrix.to_dense().half())
    assert (second.matrix @ torch.ones(2, 5, 3).half()).dtype == torch.float16
