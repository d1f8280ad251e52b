"""The two passes round the ring. Queries stay where they are; keys, values and their gradients travel."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from .._attention import internal
from .._attention.internal import UNBOUNDED, BackwardInputs, Operands, Options
from .._merge import merge
from ._layout import ALL, Layout, Step
from ._transfer import Transfer

# Merging so many parts at once moves far fewer bytes than a running sum in fp32 would, and holds about as many.
PARTS_HELD = 8


def forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, layout: Layout, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    boundary = layout.early_tokens(group.rank()) if options.right == 0 else 0
    early, late = _Parts(), _Parts()
    for step, operands, step_options in _visits(q, k, v, options, layout, group):
        out, lse = internal.forward(operands, step_options)
        split = boundary if step.queries == ALL else 0
        if split:
            early.add(out[:, :split], lse[..., :split])
        late.add(out[:, split:], lse[..., split:])
    if not boundary:
        return late.merged(q.dtype)
    outs, lses = zip(early.merged(q.dtype), late.merged(q.dtype), strict=True)
    return torch.cat(outs, 1), torch.cat(lses, 2)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    incoming: BackwardInputs,
    options: Options,
    layout: Layout,
    group: dist.ProcessGroup,
) -> tuple[Tensor, Tensor, Tensor]:
    """Given the output and LSE over all the keys, each step's gradients are simply a term of the sum."""
    dout, dlse, out, lse, _ = incoming
    dq = q.new_zeros(q.shape, dtype=lse.dtype)
    sums, arriving = [t.new_zeros(t.shape, dtype=lse.dtype) for t in (k, v)], None
    for step, operands, step_options in _visits(q, k, v, options, layout, group):
        rows = step.queries
        part = BackwardInputs(
            dout[:, rows], None if dlse is None else dlse[..., rows], out[:, rows], lse[..., rows], None
        )
        gradients = internal.backward(operands, step_options, part)
        dq[:, rows].add_(gradients.q)
        # The sums follow their keys one step behind, so they have had this step's kernels to arrive in.
        sums = arriving.wait() if arriving else sums
        for total, term in zip(sums, (gradients.k, gradients.v), strict=True):
            total[:, step.keys].add_(term)
        if layout.ranks > 1:
            arriving = Transfer(sums, layout.tokens((step.source - 1) % layout.ranks), group)
    dq = dq.to(q.dtype)
    dk, dv = arriving.wait() if arriving else sums
    return dq, dk.to(k.dtype), dv.to(v.dtype)


def _visits(
    q: Tensor, k: Tensor, v: Tensor, options: Options, layout: Layout, group: dist.ProcessGroup
) -> Iterator[tuple[Step, Operands, Options]]:
    """Each step's problem. While the caller works on it, the next step's keys and values are on their way."""
    steps = list(layout.steps(group.rank(), options.right == 0))
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        arriving = following and Transfer((k, v), layout.tokens(following.source), group)
        operands = Operands(q[:, step.queries], k[:, step.keys], v[:, step.keys])
        yield step, operands, options._replace(right=0 if step.causal else UNBOUNDED)
        if arriving:
            k, v = arriving.wait()


class _Parts:
    """The outputs and LSEs of some queries, over the keys that they have met so far."""

    def __init__(self) -> None:
        self._outs: list[Tensor] = []
        self._lses: list[Tensor] = []
        self._earlier: tuple[Tensor, Tensor] | None = None  # merged, and as wide as an LSE

    def add(self, out: Tensor, lse: Tensor) -> None:
        if len(self._outs) == PARTS_HELD:
            self._earlier = self.merged(lse.dtype)
            self._outs, self._lses = [], []
        self._outs.append(out)
        self._lses.append(lse)

    def merged(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self._earlier is None:
            return merge(self._outs, self._lses, out_dtype=dtype)
        out, lse = merge(self._outs, self._lses, out_dtype=self._earlier[0].dtype)
        return merge([self._earlier[0], out], [self._earlier[1], lse], out_dtype=dtype)
