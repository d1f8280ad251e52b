"""A sequence's split across a process group, and the way into it and out of it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._attention.internal import checked_count
from ._agreement import check_agreement, described_shard
from ._layout import Layout


class Ring:
    """How a sequence of `length` tokens is split across the ranks of `group`, by default all of them.

    Any length will do. Each rank holds two pieces, one from each half, which balances causal attention.
    Making a ring communicates nothing, and every rank must give the same length.

    Args:
        group: A process group, or a `DeviceMesh` of one dimension.
        check: Compare the ranks' shapes and options in every call, which waits for the GPU. Otherwise that is done
            only in each function's first call on the group.
    """

    def __init__(
        self, length: int, group: dist.ProcessGroup | DeviceMesh | None = None, *, check: bool = False
    ) -> None:
        length = checked_count("length", length, 0)
        if not (dist.is_available() and dist.is_initialized()):
            raise ValueError("a Ring needs a process group: call torch.distributed.init_process_group first")
        if isinstance(group, DeviceMesh):
            group = _group_of(group)
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group or a DeviceMesh that holds this rank, got {group!r}")
        self.length, self.group, self.check = length, group, bool(check)
        self._rank, self._layout = dist.get_rank(group), Layout(length, dist.get_world_size(group))

    def shard(self, whole: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of a tensor that has all of them along `dim`. Nothing is communicated."""
        _check_axis("whole", whole, dim, self.length, "the ring's length")
        return torch.cat([whole.narrow(dim, p.start, p.stop - p.start) for p in self._layout.pieces(self._rank)], dim)

    def gather(self, shard: Tensor, dim: int = 1) -> Tensor:
        """The whole tensor, in order, on every rank. Its gradient is that of the sum of all the ranks' losses."""
        self._check_shard("shard", shard, dim)
        if not torch.compiler.is_compiling():
            described = {"the ring's length": self.length, "shard": described_shard(shard, dim)}
            check_agreement("gather", lambda: described, self.group, shard.device, self.check)
        return _Gather.apply(shard, self, dim)

    def _check_shard(self, name: str, shard: Any, dim: int) -> None:
        _check_axis(name, shard, dim, self._layout.tokens(self._rank), "this rank's share of the ring's length")


def _group_of(mesh: DeviceMesh) -> dist.ProcessGroup:
    if mesh.ndim != 1:
        raise ValueError(
            f"group must be a DeviceMesh of one dimension, such as mesh['cp'], got one of shape {tuple(mesh.shape)}"
        )
    if mesh.get_coordinate() is None:
        raise ValueError(f"group must be a DeviceMesh that holds this rank, got {mesh}")
    return mesh.get_group()


def _check_axis(name: str, tensor: Any, dim: int, wanted: int, meaning: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] != wanted:
        raise ValueError(f"{name} must have {wanted} tokens along axis {dim}, {meaning}, got {tuple(tensor.shape)}")


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, ring: Ring, dim: int) -> Tensor:
        ctx.ring, ctx.dim = ring, dim
        layout, ranks = ring._layout, range(ring._layout.ranks)
        tokens_first = shard.movedim(dim, 0)
        # A collective wants the same size from every rank, and shards can differ by a token or two.
        padded = shard.new_zeros(max([layout.tokens(rank) for rank in ranks]), *tokens_first.shape[1:])
        padded[: len(tokens_first)] = tokens_first
        shards = [torch.empty_like(padded) for _ in ranks]
        dist.all_gather(shards, padded, ring.group)
        early = [shards[rank][: layout.early_tokens(rank)] for rank in ranks]
        late = [shards[rank][layout.early_tokens(rank) : layout.tokens(rank)] for rank in reversed(ranks)]
        return torch.cat([piece.movedim(0, dim) for piece in early + late], dim)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.ring.group)
        return ctx.ring.shard(total, ctx.dim), None, None
