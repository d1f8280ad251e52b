"""Checks of groups, meshes and the compiler, which every rank of four runs."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.flop_counter import FlopCounterMode

from foveal.distributed import Ring, ring_attention, ulysses_attention
from foveal.distributed._transfer import staging_device
from tests.attention.targets import FULL

from .ranks import check, functions

FUNCTIONS = ring_attention, ulysses_attention


def on_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "dp"))
    for function in FUNCTIONS:
        check(function, 21, mesh["cp"], causal=True)
    assert dist.get_process_group_ranks(Ring(8, mesh["cp"]).group) == [dist.get_rank() % 2, dist.get_rank() % 2 + 2]
    with pytest.raises(ValueError, match="DeviceMesh of one dimension"):
        Ring(8, mesh)


def gloo_is_known_by_any_name():
    for name in "gloo", "cpu:gloo,cuda:gloo":
        assert staging_device(torch.device("cuda", 0), dist.new_group(backend=name)) == torch.device("cpu")


def ranks_that_disagree_get_an_error():
    odd = dist.get_rank() == 2
    x = torch.zeros(1, 4, 4, 8)
    for function in FUNCTIONS:
        group = dist.new_group()
        with pytest.raises(ValueError, match="causal is False on rank 0 of the group and True on rank 2"):
            function(x, x, x, Ring(16, group), causal=odd)
        function(x, x, x, Ring(16, group))

        ring = Ring(16, group, check=True)
        for y, options, name in [
            (x.double() if odd else x, {}, "q"),
            (x[..., : 8 - odd], {}, "q"),
            (x, {"window": (2 + odd, None)}, "window"),
            (x, {"cu_seqlens": [*range(12), 15 + odd]}, "cu_seqlens"),
        ]:
            with pytest.raises(ValueError, match=f"every rank must call {function.__name__} alike, but {name} is"):
                function(y, y, y, ring, **options)
    with pytest.raises(ValueError, match="the function is ring_attention on rank 0 of the group and ulysses_attention"):
        FUNCTIONS[odd](x, x, x, ring)
    ring = Ring(16 + 8 * odd, dist.new_group())
    with pytest.raises(ValueError, match="the ring's length is 16 on rank 0 of the group and 24 on rank 2"):
        ring.gather(ring.shard(torch.zeros(1, ring.length)))


def compiled():
    """Only two ranks compile, which is slow."""
    group = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        torch.manual_seed(0)
        options = {"cu_seqlens": torch.tensor([0, 9, 25]), "sink_logits": torch.randn(4), "window": (7, None)}
        for function in FUNCTIONS:
            compiled = torch.compile(function, fullgraph=True, dynamic=FULL, backend="aot_eager")
            check(compiled, 25, group, causal=True, dropout_p=0.2, **options, **functions(wrapped=True))


def each_rank_counts_its_share_of_the_flops():
    x, table = torch.randn(1, 4, 4, 8, requires_grad=True), torch.randn(16, requires_grad=True)
    for function, score_mod in (*((f, None) for f in FUNCTIONS), (ring_attention, lambda s, b, h, i, j: s + table[j])):
        with FlopCounterMode(display=False) as counter:
            function(x, x, x, Ring(16), score_mod=score_mod).sum().backward()
        assert counter.get_total_flops() == 7 * 2 * x.numel() * 16


CHECKS = (
    each_rank_counts_its_share_of_the_flops,
    on_a_mesh,
    gloo_is_known_by_any_name,
    ranks_that_disagree_get_an_error,
    compiled,
)
