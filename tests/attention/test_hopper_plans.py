"""What can be known of the Hopper backend's plans without compiling them."""

import itertools
import math

import pytest
import torch

import foveal
from foveal._runtime import TensorMap

pytest.importorskip("triton")

from foveal._attention.backends.gluon.tma import VIRTUAL_ROWS
from tests.compile.attention import integers, plans_of
from tests.compile.cards import CARDS, meta

DIMS = (16, 64, 96, 128, 160, 192, 256)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("bias", [None, torch.bfloat16, torch.float32])
def test_the_pipelines_fit_in_shared_memory(dtype, bias):
    for dim, v_dim, length in itertools.product(DIMS, DIMS, (128, 1024, 4096)):
        q, v = (meta(4, length, 8, width, dtype=dtype) for width in (dim, v_dim))
        options = {"bias": bias and meta(length, length, dtype=bias), "backward": dtype.itemsize == 2}
        assert all(plan.launches for _, plan in plans_of("hopper", CARDS[90], q, q, v, **options))


def test_they_fit_with_dropout_too():
    for dim, v_dim, length in itertools.product((*DIMS, 224), (64, 256), (128, 4096)):
        q, v = (meta(4, length, 8, width) for width in (dim, v_dim))
        assert all(plan.launches for _, plan in plans_of("hopper", CARDS[90], q, q, v, dropout_p=0.1))


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2), (0, 2, 1)], ids=["plain", "batch_second", "heads_first"])
def test_a_tensor_map_finds_each_row(axes):
    shape = (3, 700, 5)
    q = meta(*(shape[axis] for axis in axes), 64).permute(*axes, 3)
    layout = foveal.Padded(q_lengths=integers(3))
    (_, plan), *_ = plans_of("hopper", CARDS[90], q, q, q, backward=False, sequences=layout)
    source = plan.launches[-1].arguments["sources"].q
    (tensor_map,) = source.maps
    assert isinstance(tensor_map, TensorMap) and tensor_map.buffer.offset == 0
    batch, start, length, row, head = 2, 30, 600, 599, 4
    rows = VIRTUAL_ROWS.value
    coords = rows, batch * source.batch + (start + length) * source.row, head, rows - length + row, 0
    assert all(0 <= at < size for at, size in zip(coords, tensor_map.shape, strict=True))
    assert coords[3] + 1 == tensor_map.shape[3]
    offset = sum(at * stride for at, stride in zip(coords, tensor_map.strides, strict=True)) % 2**64
    assert offset == q[batch, start + row, head].storage_offset()


@pytest.mark.parametrize(("sequences", "accumulates_dq"), [(4, True), (4000, False)])
def test_many_short_sequences_do_not_pad_a_dq_accumulator(sequences, accumulates_dq):
    tokens, layout = meta(16384, 8, 128), foveal.Packed(integers(sequences + 1), max_seqlen_q=8192)
    plan = dict(plans_of("hopper", CARDS[90], tokens, tokens, tokens, sequences=layout))["backward"]
    assert any(launch.kernel.__name__ == "dq_postprocess" for launch in plan.launches) == accumulates_dq


def scratch_bytes(plan, *inputs):
    """What a plan allocates, beyond results as large as these inputs."""
    allocated = sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in plan.allocations.values())
    return allocated - sum(tensor.nbytes for tensor in inputs)


def test_a_broadcast_mask_takes_linear_memory():
    q, mask = meta(1, 1 << 20, 8, 64), meta(1, 8, 1, 1 << 20, dtype=torch.bool)
    plans = dict(plans_of("hopper", CARDS[90], q, q, q, mask=mask, window=(256, 0)))
    assert scratch_bytes(plans["forward"], q) < q.nbytes / 8 > scratch_bytes(plans["backward"], q, q, q)


def test_very_short_sequences_are_not_padded_to_whole_tiles():
    tokens, layout = meta(200_000, 8, 64), foveal.Packed(integers(100_001))
    plan = dict(plans_of("hopper", CARDS[90], tokens, tokens, tokens, sequences=layout))["backward"]
    assert scratch_bytes(plan, tokens, tokens, tokens) < tokens.nbytes / 2
