"""Read a mask once, to list for each owned tile the streamed tiles that show anything.

A list is its length, then twice each tile's number, plus one if the tile is partly hidden.
"""

import math

import torch
import triton
import triton.language as tl

from ..._runtime import Int64, Plan, cdiv
from ..problem import Operands
from .records import Config, Problem, Schedule, Survey
from .sequence import locate, owned_rows, sequence_at
from .visibility import Positions, list_of, read_grid, tile_at, walk_by_rule


@triton.jit
def survey_mask(survey: Survey, problem: Problem, schedule: Schedule, cfg: tl.constexpr) -> None:
    work = locate(tl.program_id(0), schedule, problem.layout, cfg)
    if work.tile < 0:
        return
    sequence = sequence_at(problem.layout, work.sequence)
    owned, head = owned_rows(work, schedule, tl.arange(0, cfg.own)[:, None], cfg)
    walk = walk_by_rule(work.tile * cfg.own, cfg.own, sequence, problem.rule, cfg)
    entries = survey.lists + list_of(survey, work, work.head * schedule.fold, problem.layout, cfg)
    count = 0
    for step in tl.range(walk.steps, num_stages=4):
        start, partial = tile_at(walk, step, None, cfg)
        streamed = start + tl.arange(0, cfg.step)[None, :]
        at = Positions(streamed if cfg.by_keys else owned, owned if cfg.by_keys else streamed, head)
        mask = read_grid(problem.mask, at, sequence, problem.layout)
        shown = tl.sum(mask.to(tl.int32))
        partial |= shown < mask.numel
        tl.store(entries + 1 + count, start // cfg.step * 2 + partial.to(tl.int32), shown > 0)
        count += (shown > 0).to(tl.int32)
    if count == 0:  # a wholly hidden tile, for a kernel that must take a step
        tl.store(entries + 1, 1)
    tl.store(entries, count)


def plan_survey(plan: Plan, operands: Operands, problem: Problem, schedule: Schedule, cfg: Config) -> Survey | None:
    if operands.mask is None:
        return None
    fold = 1 if cfg.by_keys else schedule.fold
    heads = cdiv(operands.mask.shape[1], fold)
    packed = (operands.cu_seqlens_k if cfg.by_keys else operands.cu_seqlens_q) is not None
    sequences = 1 if packed or (operands.mask.shape[0] == 1 and not operands.ragged) else operands.sequences
    length = 1 + cdiv(operands.q.shape[1] if cfg.by_keys else operands.key_positions, cfg.step)
    # Lists are found by query head, so those of heads that share a tile stay unused.
    shape = (sequences, operands.mask.shape[1], schedule.tiles, length)
    strides = [Int64(math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0) for axis in range(3)]
    survey = Survey(plan.empty(shape, torch.int32), *strides)
    total = sequences * heads * schedule.tiles
    schedule = Schedule(total, schedule.tiles, heads, fold, lead=heads - 1 if packed else sequences * heads)
    plan.launch(survey_mask, (total,), survey, problem, schedule, cfg, num_warps=8)
    return survey
