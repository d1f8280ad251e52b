import copy
import pickle

import pytest
import torch
from torch import tensor

from foveal import sparse
from foveal.sparse import Pattern

from .reference import uneven_mask

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=[(7, 9, 0.3), (7, 9, 0), (0, 4, 0), (4, 0, 0), (1, 1, 1)], ids=str)
def mask(request):
    *shape, density = request.param
    return torch.rand(shape) < density


@pytest.mark.parametrize("place", PLACES)
def test_round_trips(mask, place):
    mask = mask.to(place)
    pattern = Pattern.from_mask(mask)
    assert (pattern.shape, pattern.nnz, pattern.device) == (mask.shape, mask.sum(), mask.device)
    assert torch.equal(torch.stack(pattern.to_coo(), 1), mask.nonzero())
    for again in (
        Pattern.from_csr(*pattern.to_csr(), mask.shape),
        Pattern.from_coo(*pattern.to_coo(), mask.shape),
        Pattern.from_torch(pattern.to_torch()),
        Pattern.from_torch(pattern.to_torch(layout=torch.sparse_coo)),
        Pattern.from_torch(pattern.to_torch().to_sparse_csc()),
        pattern.transpose().transpose(),
        pattern.to("cpu").to(place),
        pickle.loads(pickle.dumps(pattern)),
        copy.deepcopy(pattern),
    ):
        assert torch.equal(again.to_mask(), mask)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_values_go_into_a_torch_tensor(layout):
    mask, dense = uneven_mask(7, 9, "cpu"), torch.randn(3, 7, 9)
    pattern = Pattern.from_mask(mask)
    assert torch.equal(pattern.to_torch(dense[:, mask], layout=layout).to_dense(), dense * mask)


def test_stored_zeros_and_whole_blocks_are_entries():
    assert Pattern.from_torch(Pattern.band(4, 0, 0).to_torch(torch.zeros(4))).nnz == 4
    assert Pattern.from_torch(torch.eye(4).to_sparse_bsr((2, 2))).nnz == 8


def test_order_sorts_values_as_they_were_given():
    values = tensor([10, 20, 30, 40])
    coo = Pattern.from_coo(tensor([1, 0, 1, 0]), tensor([2, 1, 0, 0]), (2, 3))
    csr = Pattern.from_csr(tensor([0, 2, 4]), tensor([1, 0, 2, 0]), (2, 3))
    assert values[coo.order].tolist() == [40, 20, 30, 10]
    assert values[csr.order].tolist() == [20, 10, 40, 30]
    assert Pattern.band(2, 1, 1).order.tolist() == [0, 1, 2, 3]


def test_transpose():
    mask, dense = uneven_mask(7, 9, "cpu"), torch.randn(7, 9)
    transpose = Pattern.from_mask(mask).transpose()
    assert torch.equal(transpose.to_mask(), mask.T)
    assert torch.equal(dense[mask][transpose.order], dense.T[mask.T])


def test_a_pattern_shares_no_memory_with_its_user():
    offsets, columns = tensor([0, 1, 2], dtype=torch.int32), tensor([1, 0], dtype=torch.int32)
    pattern = Pattern.from_csr(offsets, columns, 2)
    for given_or_taken in (offsets, columns, *pattern.to_csr(), *pattern.to_coo(), pattern.transpose().order):
        given_or_taken.fill_(99)
    assert pattern.to_mask().tolist() == [[False, True], [True, False]]
    assert pattern.transpose().order.tolist() == [1, 0]


def test_nothing_is_of_size_m_by_n():
    side = 300_000  # a mask would take 90 GB
    pattern = Pattern.random(side, 1e-8)
    for other in (
        pattern.transpose(),
        Pattern.from_csr(*pattern.to_csr(), side),
        Pattern.from_torch(pattern.to_torch()),
    ):
        assert other.nnz == 900
    x = torch.ones(1, side, 1, 1)
    assert sparse.attention(x, x, x, pattern).sum() == len(pattern.to_coo()[0].unique())
    assert Pattern.band(side, 0, 1).nnz == 2 * side - 1


@pytest.mark.parametrize("density", [0, 0.01, 0.2, 0.9, 1])
def test_random_is_exact_seeded_and_even(density):
    first, second = (Pattern.random((100, 200), density, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    mask = first.to_mask()
    assert torch.equal(mask, second.to_mask())
    assert mask.sum() == first.nnz == round(density * 20_000)
    assert first.density == pytest.approx(density)
    assert mask[50:, 100:].float().mean() == pytest.approx(density, abs=0.02)


@pytest.mark.parametrize("shape", [(5, 9), (9, 5)])
def test_band(shape):
    assert torch.equal(Pattern.band(shape, 2, 1).to_mask(), torch.ones(shape, dtype=torch.bool).triu(-2).tril(1))


def test_blocks():
    layout = uneven_mask(4, 5, "cpu")
    assert torch.equal(Pattern.blocks(layout, (2, 3)).to_mask(), torch.kron(layout, torch.ones(2, 3, dtype=torch.bool)))


def cells_agree(grid, along_y, along_x):
    y, x = torch.cartesian_prod(*map(torch.arange, grid)).T
    return along_y(y[:, None], y) & along_x(x[:, None], x)


@pytest.mark.parametrize("shift", [0, 1, 5])
def test_windows_2d(shift):
    want = cells_agree((7, 8), *(lambda a, b, w=w: (a - shift) // w == (b - shift) // w for w in (3, 4)))
    assert torch.equal(Pattern.windows_2d((7, 8), (3, 4), shift).to_mask(), want)


def test_band_2d():
    want = cells_agree((5, 6), lambda a, b: (a - b).abs() <= 1, lambda a, b: (a - b).abs() <= 2)
    assert torch.equal(Pattern.band_2d((5, 6), (1, 2)).to_mask(), want)


def csr(offsets, columns):
    return lambda: Pattern.from_csr(tensor(offsets), tensor(columns), (3, 4))


def coo(rows, columns):
    return lambda: Pattern.from_coo(tensor(rows), tensor(columns), (3, 4))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (csr([0, 2, 1, 3], [0, 1, 2]), ValueError, r"must not fall, but offsets\[1\] = 2 and offsets\[2\] = 1"),
        (csr([1, 1, 2, 3], [0, 1, 2]), ValueError, r"offsets\[0\] must be 0"),
        (csr([0, 1, 2, 2], [0, 1, 2]), ValueError, r"offsets\[3\] must be the number of columns given, 3"),
        (csr([0, 3], [0, 1, 2]), ValueError, "must hold 4 numbers"),
        (csr([0, 1, 2, 3], [0, 4, 2]), ValueError, r"columns\[1\] = 4 is out of range"),
        (csr([0, 0, 3, 3], [2, 1, 2]), ValueError, "entries 0 and 2 are duplicates: both are at row 1, column 2"),
        (coo([0, -1], [0, 0]), ValueError, r"rows\[1\] = -1 is out of range"),
        (coo([0, 0], [0, 2**32]), ValueError, r"columns\[1\] = 4294967296 is out of range"),
        (coo([2, 2], [3, 3]), ValueError, "entries 0 and 1 are duplicates"),
        (coo([0, 1], [0]), ValueError, "equally long"),
        (coo([0.0], [0]), TypeError, "rows must be a tensor of integers"),
        (coo([[0]], [[0]]), ValueError, "one axis"),
        (lambda: Pattern.from_mask(torch.ones(2, 2)), TypeError, "boolean"),
        (lambda: Pattern.from_mask(torch.ones(1, 2, 2, dtype=torch.bool)), ValueError, "two axes"),
        (lambda: Pattern.from_torch(torch.ones(2, 2)), TypeError, "use from_mask"),
        (lambda: Pattern.from_torch(torch.ones(1, 2, 2).to_sparse()), ValueError, "two sparse axes"),
        (lambda: Pattern.random(4, 1.5), ValueError, "density must lie between 0 and 1"),
        (lambda: Pattern.random((1, 2, 3), 0.5), ValueError, "one integer or two"),
        (lambda: Pattern.band(4, -1, 0), ValueError, "left must lie between"),
        (lambda: Pattern.band(4.0, 1, 0), TypeError, "shape must be an integer"),
        (lambda: Pattern.windows_2d(4, 0), ValueError, "window must lie between 1"),
        (lambda: Pattern.band(2, 0, 0).to(torch.float16), TypeError, "must be a device"),
        (lambda: Pattern.band(2, 0, 0).to_torch(torch.ones(3)), ValueError, r"values must be \(2,\)"),
        (lambda: Pattern(torch.eye(2)), TypeError, "from_mask"),
    ],
)
def test_errors_say_where(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("height", [1, 2, 4, 5, 17, 1000])
def test_coo_of_uneven_and_empty_rows(kernel_device, height):
    mask = torch.rand(height, 150) < torch.rand(height, 1) ** 40
    mask[height // 2] = True
    pattern = Pattern.from_mask(mask.to(kernel_device))
    assert torch.equal(torch.stack(pattern.to_coo(), 1).cpu(), mask.nonzero())
