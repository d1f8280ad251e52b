"""The two passes of ring attention. Queries stay where they are; keys, values and their gradients travel."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .._attention import internal
from .._attention.internal import BackwardInputs, Operands
from .._merge import merge
from ._calls import Call, Schedule
from ._steps import Step
from ._transfer import Transfer

# Merging so many parts at once moves far fewer bytes than a running sum in fp32 would, and holds about as many.
PARTS_HELD = 8


def forward(q: Tensor, k: Tensor, v: Tensor, schedule: Schedule, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    parts = _Parts(q, v)
    for step, held in _visits(k, v, schedule, group):
        for call in schedule.calls(step):
            out, lse = internal.forward(_operands(call, q, *held), call.options)
            parts.add(call.rows, out, lse if call.lse_shift is None else lse + call.lse_shift)
    return parts.merged()


def backward(
    q: Tensor, k: Tensor, v: Tensor, incoming: BackwardInputs, slots: list[int], schedule: Schedule,
    group: dist.ProcessGroup,
) -> list[Tensor]:  # fmt: skip
    """Return dQ, dK and dV, and the gradients of the captured tensors in `slots`.

    Given the output and LSE over all the keys, each call's gradients are simply a term of the sum.
    """
    dout, dlse, out, lse, _ = incoming
    dq = q.new_zeros(q.shape, dtype=lse.dtype)
    captured = [schedule.captured[slot] for slot in slots]
    dcaptured = [tensor.new_zeros(tensor.shape, dtype=lse.dtype) for tensor in captured]
    sums = (_RelayedSums if schedule.relayed else _ReturnedSums)((k, v), lse.dtype, schedule, group)
    for step, held in _visits(k, v, schedule, group):
        for call in schedule.calls(step):
            rows = call.rows
            own_lse = lse[..., rows] if call.lse_shift is None else lse[..., rows] - call.lse_shift
            part = BackwardInputs(dout[:, rows], None if dlse is None else dlse[..., rows], out[:, rows], own_lse, None)
            operands = _operands(call, q, *held)._replace(sink_logits=None)
            gradients = internal.backward(operands, call.options, part)
            terms = internal.captured_backward(operands, call.options, part, slots) if slots else []
            for total, term in zip(dcaptured, terms, strict=True):
                total.add_(term)
            dq[:, rows].add_(gradients.q)
            for total, term in zip(sums.of(step), (gradients.k, gradients.v), strict=True):
                total[:, call.keys].add_(term)
        sums.send(step)
    dq = dq.to(q.dtype)
    totals = zip((dq, *sums.own(), *dcaptured), (q, k, v, *captured), strict=True)
    return [total.to(tensor.dtype) for total, tensor in totals]


def _operands(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Operands:
    return call.operands._replace(q=q[:, call.rows], k=k[:, call.keys], v=v[:, call.keys])


def _size(tokens: slice) -> int:
    return tokens.stop - tokens.start


def _visits(
    k: Tensor, v: Tensor, schedule: Schedule, group: dist.ProcessGroup
) -> Iterator[tuple[Step, Sequence[Tensor]]]:
    """Each step with its keys and values. While the caller works on those, the next step's are on their way."""
    held: Sequence[Tensor] = k, v
    for step, following in itertools.pairwise(schedule.steps):
        if schedule.relayed:
            arriving = Transfer(held, _size(following.received), group)
        else:
            sent = k[:, following.sent], v[:, following.sent]
            arriving = Transfer(sent, _size(following.received), group, following.distance)
        yield step, held
        held = arriving.wait()
    yield schedule.steps[-1], held


class _RelayedSums:
    """The sums of dK and dV follow their keys one step behind, so they have a step's first kernels to arrive in."""

    def __init__(self, kv: Sequence[Tensor], dtype: torch.dtype, schedule: Schedule, group: dist.ProcessGroup) -> None:
        self._layout, self._group = schedule.layout, group
        self._sums = [tensor.new_zeros(tensor.shape, dtype=dtype) for tensor in kv]
        self._arriving: Transfer | None = None

    def of(self, step: Step) -> list[Tensor]:
        return self._held()

    def send(self, step: Step) -> None:
        if (ranks := self._layout.ranks) > 1:
            self._arriving = Transfer(self._held(), self._layout.tokens((step.source - 1) % ranks), self._group)

    def own(self) -> list[Tensor]:
        return self._held()

    def _held(self) -> list[Tensor]:
        if self._arriving:
            self._sums, self._arriving = self._arriving.wait(), None
        return self._sums


class _ReturnedSums:
    """Each step's dK and dV go straight back to the rank that sent the keys, during the next step."""

    def __init__(self, kv: Sequence[Tensor], dtype: torch.dtype, schedule: Schedule, group: dist.ProcessGroup) -> None:
        self._group = group
        self._own = [tensor.new_zeros(tensor.shape, dtype=dtype) for tensor in kv]
        self._sums: list[Tensor] | None = None
        self._arriving: tuple[slice, Transfer] | None = None

    def of(self, step: Step) -> list[Tensor]:
        if step.distance == 0:
            return self._own
        if self._sums is None:
            self._sums = [t.new_zeros(t.shape[0], _size(step.received), *t.shape[2:]) for t in self._own]
        return self._sums

    def send(self, step: Step) -> None:
        if step.distance:
            self.own()
            self._arriving = step.sent, Transfer(self.of(step), _size(step.sent), self._group, -step.distance)
            self._sums = None

    def own(self) -> list[Tensor]:
        if self._arriving:
            (keys, transfer), self._arriving = self._arriving, None
            for total, term in zip(self._own, transfer.wait(), strict=True):
                total[:, keys].add_(term)
        return self._own


class _Parts:
    """The outputs and LSEs of runs of a rank's queries, each over some of the keys that they have met so far."""

    def __init__(self, q: Tensor, v: Tensor) -> None:
        self._q, self._v_dim = q, v.shape[3]
        self._wide = torch.promote_types(q.dtype, torch.float32)
        self._parts: list[tuple[slice, Tensor, Tensor]] = []
        self._earlier: tuple[Tensor, Tensor] | None = None  # all rows, merged, and as wide as an LSE

    def add(self, rows: slice, out: Tensor, lse: Tensor) -> None:
        if self._parts and sum(_size(held) for held, _, _ in self._parts) >= PARTS_HELD * self._q.shape[1]:
            self._earlier, self._parts = self.merged(self._wide), []
        self._parts.append((rows, out, lse))

    def merged(self, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        dtype = dtype or self._q.dtype
        borders = sorted({0, self._q.shape[1]}.union(*[(rows.start, rows.stop) for rows, _, _ in self._parts]))
        runs = list(itertools.pairwise(borders)) or [(0, 0)]
        outs, lses = zip(*[self._merged_run(*run, self._wide if self._earlier else dtype) for run in runs], strict=True)
        out, lse = (outs[0], lses[0]) if len(runs) == 1 else (torch.cat(outs, 1), torch.cat(lses, 2))
        if self._earlier is None:
            return out, lse
        return merge([self._earlier[0], out], [self._earlier[1], lse], out_dtype=dtype)

    def _merged_run(self, start: int, stop: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Each part holds all of the run or none of it."""
        outs, lses = [], []
        for rows, out, lse in self._parts:
            if rows.start <= start < rows.stop:
                run = slice(start - rows.start, stop - rows.start)
                outs.append(out[:, run])
                lses.append(lse[..., run])
        if outs:
            return merge(outs, lses, out_dtype=dtype)
        batch, _, heads, _ = self._q.shape
        out = self._q.new_zeros((batch, stop - start, heads, self._v_dim), dtype=dtype)
        return out, out.new_full((batch, heads, stop - start), -math.inf, dtype=self._wide)
