"""Decoding one token in bf16, with 32 / 8 heads of dim 128, from contiguous keys and from shuffled pages."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._attention import Paged, attention
from ..._attention.cache import attention_with_cache
from ..._runtime import cdiv, device_of
from .. import Case, rotating
from ..attention import Shape, cudnn, fa3, fa3_with_cache, flash

SIZES = [(1, 8192), (1, 131072), (16, 8192), (128, 2048)]  # batch, length
HEADS, KV_HEADS, DIM = 32, 8, 128
PAGE_SIZE = 16

Calls = dict[str, Callable[[], Any]]


def cases(device: torch.device) -> Iterator[Case]:
    for group, calls in ("contiguous", _contiguous), (f"pages of {PAGE_SIZE}", _paged), ("with rotary", _appending):
        for batch, length in SIZES:
            shape = Shape(batch, 1, HEADS, DIM, kv_heads=KV_HEADS, kv_length=length)
            moved = 2 * batch * length * KV_HEADS * DIM * shape.dtype.itemsize
            # In a model, the other layers push a cache out of L2 between its turns. Here, copies of it do.
            copies = cdiv(4 * device_of(device).l2_cache, moved) if torch.cuda.is_available() else 1
            label = f"batch {batch}, {length // 1024}k keys"
            yield Case(label, partial(_implementations, calls, shape, copies, device), group=group, bytes=moved)


def _implementations(calls: Callable[..., Calls], shape: Shape, copies: int, device: torch.device) -> dict[str, Any]:
    each = [calls(*shape.inputs(device)) for _ in range(copies)]
    return {name: rotating([copy[name] for copy in each]) for name in each[0]}


def _contiguous(q: Tensor, k: Tensor, v: Tensor) -> Calls:
    attends: dict[str, Any] = {
        "foveal": attention,
        "cuDNN": cudnn,
        "FlashAttention-3": partial(fa3, num_splits=0),  # left to choose; by default it would not split
        "PyTorch flash": flash,
    }
    return {name: partial(attend, q, k, v) for name, attend in attends.items()}


def _paged(q: Tensor, k: Tensor, v: Tensor) -> Calls:
    batch, length = k.shape[:2]
    order = torch.randperm(batch * length // PAGE_SIZE, device=q.device)
    pages = [tensor.view(-1, PAGE_SIZE, KV_HEADS, DIM)[order] for tensor in (k, v)]
    layout = Paged(order.argsort().int().view(batch, -1), _filled(batch, length, q.device))
    return {
        "foveal, paged": partial(attention, q, *pages, sequences=layout),
        "foveal, contiguous": partial(attention, q, k, v),
    }


def _appending(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Calls:
    """A model's whole step: rotate, write the last slot, and attend."""
    batch, length = k_cache.shape[:2]
    k, v = torch.randn(2, batch, 1, KV_HEADS, DIM, dtype=q.dtype, device=q.device)
    angles = torch.randn(length, DIM // 2, dtype=q.dtype, device=q.device)
    cos, sin, lengths = angles.cos(), angles.sin(), _filled(batch, length - 1, q.device)

    ours = partial(attention_with_cache, q, k_cache, v_cache, lengths, k=k, v=v, rotary=(cos, sin))
    return {"foveal": ours, "FlashAttention-3": partial(fa3_with_cache, q, k_cache, v_cache, k, v, lengths, cos, sin)}


def _filled(batch: int, length: int, device: torch.device) -> Tensor:
    return torch.full((batch,), length, dtype=torch.int32, device=device)
