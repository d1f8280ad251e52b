import copy
import pickle

import pytest
import torch

from foveal.compat.xformers.ops import masked_matmul
from foveal.compat.xformers.sparse import BlockSparseTensor
from foveal.testing import reference_attention

from .helpers import assert_same_function, leaves

LAYOUT = torch.tensor([[[1, 0, 1], [0, 0, 0]], [[0, 1, 0], [1, 1, 1]]])  # the first head has an empty row of blocks
SIZE, COUNT = 4, 6
VISIBLE = LAYOUT.bool().repeat_interleave(SIZE, 1).repeat_interleave(SIZE, 2)


def random(batch=3):
    return BlockSparseTensor(*leaves((batch, COUNT, SIZE, SIZE)), LAYOUT)


def test_the_blocks_lie_in_the_order_of_the_layouts_nonzeros():
    sparse = random()
    dense = sparse.to_dense()
    assert sparse.shape == dense.shape == (3, 2, 8, 12) and torch.equal(dense != 0, VISIBLE.expand(3, -1, -1, -1))
    for index, (head, row, column) in enumerate(LAYOUT.nonzero().tolist()):
        block = dense[:, head].narrow(1, row * SIZE, SIZE).narrow(2, column * SIZE, SIZE)
        assert torch.equal(block, sparse.values()[:, index])


@pytest.mark.parametrize("batch", [1, 3])
def test_products(batch):
    sparse, (a, b) = random(batch), leaves((3, 2, 8, 5), (3, 2, 12, 5))
    assert_same_function(masked_matmul(a, b.mT, sparse).to_dense(), a @ b.mT * VISIBLE, [a, b])
    assert_same_function(sparse @ b, sparse.to_dense() @ b, [sparse.values(), b])


def test_attention_step_by_step():
    q, k, v = qkv = leaves((3, 2, 8, 5), (3, 2, 12, 5), (3, 2, 12, 7))
    found = masked_matmul(q, k.mT, random()).softmax(dim=-1) @ (v + 1)
    expected = reference_attention(*(t.transpose(1, 2) for t in (q, k, v + 1)), mask=VISIBLE, scale=1.0)
    assert_same_function(found, expected.transpose(1, 2), qkv)


def test_gradients_gather_on_the_values():
    sparse = random().detach().requires_grad_()
    torch.nn.functional.dropout(sparse, 0.5).to_dense().sum().backward()
    assert sparse.grad.to_dense()[:, VISIBLE].unique().tolist() == [0, 2]


def test_copies():
    sparse = random().detach()
    other = BlockSparseTensor(torch.zeros(3, 12 - COUNT, SIZE, SIZE).double(), 1 - LAYOUT)
    assert not torch.equal(sparse, other) and not torch.equal(sparse, random())
    for same in copy.deepcopy(sparse), pickle.loads(pickle.dumps(sparse)), sparse.to("cpu"), other.copy_(sparse):
        assert torch.equal(same, sparse) and torch.equal(same.to_dense(), sparse.to_dense())
    assert sparse.float().values().dtype == torch.float32


def test_a_layout_that_is_changed_is_read_again():
    layout, values, ones = torch.tensor([[[1, 0]]]), torch.ones(1, 1, 2, 2), torch.arange(4.0).view(1, 1, 4, 1)
    assert (BlockSparseTensor(values, layout) @ ones).flatten().tolist() == [1, 1]
    layout.copy_(1 - layout)
    assert (BlockSparseTensor(values, layout) @ ones).flatten().tolist() == [5, 5]


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (ValueError, "the 6 blocks", lambda: BlockSparseTensor(torch.ones(1, 5, 4, 4), LAYOUT)),
        (ValueError, "^values and layout", lambda: BlockSparseTensor(torch.ones(1, 6, 4, 2), LAYOUT)),
        (ValueError, "^the dense matrix", lambda: random() @ torch.ones(3, 4, 6, 5).double()),
        (ValueError, "^a and b", lambda: masked_matmul(torch.ones(3, 4, 4, 5), torch.ones(3, 4, 5, 6), random())),
        (NotImplementedError, "last axis", lambda: random().softmax(2)),
        (NotImplementedError, "BlockSparseTensor has no", lambda: random().exp()),
    ],
)
def test_bad_input(error, words, call):
    with pytest.raises(error, match=words):
        call()
