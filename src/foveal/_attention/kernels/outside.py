"""Fill in the rows that lie outside every sequence, which the main kernels never touch."""

import triton
import triton.language as tl

from ..._runtime import Buffer, Divisible, Plan, cdiv
from .records import Problem, RowOutputs
from .sequence import last_at_or_before, sequence_at

ROWS = tl.constexpr(32)
COLUMNS = tl.constexpr(256)


@triton.jit
def _is_outside(rows: tl.tensor, batch: tl.tensor, problem: Problem, KEYS: tl.constexpr) -> tl.tensor:
    total = problem.layout.keys if KEYS else problem.layout.queries
    number = batch + rows * 0
    if KEYS and problem.layout.cu_seqlens_k is not None:
        number = last_at_or_before(problem.layout.cu_seqlens_k, rows, problem.layout.sequences, total, 0, 1)
    if not KEYS and problem.layout.cu_seqlens_q is not None:
        number = last_at_or_before(problem.layout.cu_seqlens_q, rows, problem.layout.sequences, total, 0, 1)
    sequence = sequence_at(problem.layout, number)
    position = rows - (sequence.k_start if KEYS else sequence.q_start)
    return (rows < total) & ((position < 0) | (position >= (sequence.k_length if KEYS else sequence.q_length)))


@triton.jit
def clear_outside(
    tensors: tl.tuple, widths: tl.tuple, outputs: RowOutputs, problem: Problem, KEYS: tl.constexpr
) -> None:
    total = problem.layout.keys if KEYS else problem.layout.queries
    batch = tl.program_id(0) // tl.cdiv(total, ROWS)
    rows = tl.program_id(0) % tl.cdiv(total, ROWS) * ROWS + tl.arange(0, ROWS)
    outside = _is_outside(rows, batch, problem, KEYS)
    if tl.max(outside.to(tl.int32)) == 0:
        return
    for i in tl.static_range(len(tensors)):
        pointers = tensors[i] + (batch.to(tl.int64) * total + rows[:, None]) * widths[i]
        for start in range(0, widths[i], COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            tl.store(pointers + columns, 0.0, outside[:, None] & (columns < widths[i]))
    if outputs.lse is not None:
        for head in range(problem.heads):
            at = (batch.to(tl.int64) * problem.heads + head) * total + rows
            tl.store(outputs.lse + at, float("-inf"), outside)
            if outputs.peak is not None:
                tl.store(outputs.peak + at, 0.0, outside)
                tl.store(outputs.log_sum + at, float("inf"), outside)


def plan_clearing(
    plan: Plan, problem: Problem, *tensors: Buffer, keys: bool = False, outputs: RowOutputs | None = None
) -> None:
    layout = problem.layout
    if keys:
        bounds = (layout.cu_seqlens_k, layout.k_lengths, layout.k_start)
    else:
        bounds = (layout.cu_seqlens_q, layout.q_lengths, layout.blind_margin)
    if any(bound is not None for bound in bounds):
        batch, rows = tensors[0].shape[:2]
        widths = tuple(Divisible(tensor.shape[2] * tensor.shape[3]) for tensor in tensors)
        plan.launch(
            clear_outside, (batch * cdiv(rows, ROWS.value),), tensors, widths, outputs or RowOutputs(), problem, keys
        )
