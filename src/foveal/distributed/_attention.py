"""Ring attention: the public function, and the operators that let PyTorch's tracers see it."""

from typing import Any, Literal, TypedDict, overload

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import Unpack

from .._attention.internal import FLOATS, UNBOUNDED, BackwardInputs, Options, normalise
from .._runtime import Operator
from . import _passes
from ._layout import Layout
from ._ring import Ring


class RingKeywords(TypedDict, total=False):
    """For type checkers."""

    causal: bool
    scale: float | None
    softcap: float | None
    deterministic: bool | None
    backend: str | None


@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, ring: Ring, *, return_lse: Literal[False] = False, **options: Unpack[RingKeywords]
) -> Tensor: ...
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, ring: Ring, *, return_lse: Literal[True], **options: Unpack[RingKeywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, ring: Ring, *, return_lse: bool, **options: Unpack[RingKeywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ring: Ring,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """This rank's shard of `foveal.attention` over the whole sequence, given its shards of Q, K and V.

    Every rank of the ring must make the call, and run its backward pass, with the same batch size, heads, dims,
    dtype and options. The options are those of `foveal.attention`. The LSE's tokens lie along its last axis.
    """
    if not isinstance(ring, Ring):
        raise TypeError(f"ring must be a foveal.distributed.Ring, got {type(ring).__name__}")
    operands, options = normalise(
        q,
        k,
        v,
        autocast=True,
        causal=causal,
        scale=scale,
        softcap=softcap,
        deterministic=deterministic,
        backend=backend,
    )
    if operands.k.dtype not in FLOATS:
        raise TypeError(f"k and v must be fp16, bf16, fp32 or fp64 in a ring, got {operands.k.dtype}")
    ring._check_shard("q", q, 1)
    ring._check_shard("k", k, 1)
    out, lse = _forward(
        *operands[:3], ring.group.group_name, ring.length,
        bool(causal), options.scale, options.softcap, options.deterministic, options.backend,
    )  # fmt: skip
    return (out, lse) if return_lse else out


_SETTINGS = "str group, SymInt length, bool causal, float scale, float softcap, bool deterministic, str backend"


def _resolved(
    name: Any, length: int, causal: bool, scale: float, softcap: float, deterministic: bool, backend: str
) -> tuple[Options, Layout, dist.ProcessGroup]:
    group = dist.distributed_c10d._resolve_process_group(name)
    right = 0 if causal else UNBOUNDED
    options = Options(scale, right=right, softcap=softcap, deterministic=deterministic, backend=backend)
    return options, Layout(length, group.size()), group


def _run_forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return _passes.forward(q, k, v, *_resolved(*settings))


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = q.shape
    lse = q.new_empty((batch, heads, tokens), dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty((batch, tokens, heads, v.shape[3])), lse


def _run_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return _passes.backward(q, k, v, BackwardInputs(dout, dlse, out, lse, None), *_resolved(*settings))


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.settings = inputs[3:]
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse = ctx.saved_tensors
    return _backward(q, k, v, out, lse, torch.zeros_like(out) if dout is None else dout, dlse, *ctx.settings)


_forward = Operator(
    "ring_attention",
    f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor)",
    _run_forward,
    _fake_forward,
    save=_save,
    backward=_differentiate,
)
_backward = Operator(
    "ring_attention_backward",
    f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor)",
    _run_backward,
    _fake_backward,
)
