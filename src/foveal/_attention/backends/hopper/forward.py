"""The forward kernel. One warp fetches tiles, and each consumer warpgroup attends with 64 of the queries.

A consumer issues each tile's Q K together with the last tile's P V, and takes the softmax while that runs.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from ...._runtime.gluon import warp_specialize, warpgroup_barrier
from ...._runtime.pdl import pdl_wait_and_launch
from ...kernels.records import Problem, RowOutputs, Schedule, Survey, View
from ...kernels.scores import Factors, biased, capped, dropped, factors_of
from ...kernels.sequence import Sequence, Work, sequence_at
from ...kernels.softmax import Running, absorb, conclude, nothing_seen, store_rows
from ...kernels.visibility import Positions, Walk, hide, narrowed, tile_at, walk_of
from . import haste, jobs, outlets, products, rings
from .maps import Source, fetch_rows
from .outlets import Place
from .products import ROWS
from .rings import Ring
from .transpose import transposed_corners


class Streams(NamedTuple):
    """Sources, or the rings that they fill. A bias that has neither is read entry by entry."""

    q: gl.tuple
    k: gl.tuple
    v: gl.tuple
    bias: gl.tuple


class Job(NamedTuple):
    work: Work
    sequence: Sequence
    walk: Walk
    factors: Factors
    q_count: gl.tensor  # where a consumer's queries are in their ring


class Tally(NamedTuple):
    """What a consumer carries from step to step."""

    count: gl.tensor  # of the steps taken, in all jobs
    weights: gl.tensor  # the last step's probabilities, packed, which have not met V yet
    sums: gl.tuple
    running: Running


@gluon.jit
def _never_empty(walk: Walk) -> Walk:
    """Where nothing is visible, one wholly hidden tile keeps the pipeline in step."""
    return Walk(gl.maximum(walk.steps, 1), walk.lead, walk.first, walk.clear_start, walk.clear_stop, walk.listing)


@gluon.jit
def _job_of(work: Work, q_count: gl.tensor, problem: Problem, survey: Survey, cfg: gl.constexpr) -> Job:
    sequence = sequence_at(problem.layout, work.sequence)
    walk = _never_empty(walk_of(work, work.head, sequence, problem, survey, cfg))
    return Job(work, sequence, walk, factors_of(problem, sequence, work.head // problem.group), q_count)


@gluon.jit
def _bias_corners(maps: gl.tuple, job: Job, start: gl.tensor, cfg: gl.constexpr) -> gl.tuple:
    batch, head = (
        gl.minimum(job.sequence.q_batch, maps[0].shape[0] - 1),
        gl.minimum(job.work.head, maps[0].shape[1] - 1),
    )
    found: gl.tuple = ()
    for group in gl.static_range(len(maps)):
        found += ((batch, head, job.sequence.q_start + job.work.tile * cfg.own + group * ROWS, start),)
    return found


@gluon.jit
def _produce(
    sources: Streams,
    pipes: Streams,
    mailbox: Ring,
    counter: gl.tensor,
    problem: Problem,
    schedule: Schedule,
    survey: Survey,
    cfg: gl.constexpr,
) -> None:
    count, done = 0, 0
    work, index = jobs.find(gl.program_id(0), counter, schedule, problem.layout, cfg)
    jobs.post(mailbox, done, work)
    while work.tile >= 0:
        job = _job_of(work, done * cfg.groups, problem, survey, cfg)
        kv_head = work.head // problem.group
        for group in gl.static_range(cfg.groups):
            first = work.tile * cfg.own + group * ROWS
            fetch_rows(pipes.q, job.q_count + group, sources.q, job.sequence, work.head, first, False)
        done += 1
        for step in range(job.walk.steps):
            start = tile_at(job.walk, step, survey, cfg)[0]
            fetch_rows(pipes.k, count, sources.k, job.sequence, kv_head, start, True)
            if cfg.staged_bias:
                rings.fetch(pipes.bias, count, sources.bias.maps, _bias_corners(sources.bias.maps, job, start, cfg))
            if step == job.walk.steps - 1:  # V's slot is not free yet, so the search costs no time
                work, index = jobs.find(jobs.following(index, counter), counter, schedule, problem.layout, cfg)
                jobs.post(mailbox, done, work)
            if sources.v.maps[0].dtype.is_fp8():
                corners = transposed_corners(sources.v.maps, job.sequence, kv_head, start, problem.layout)
                rings.fetch(pipes.v, count, sources.v.maps, corners)
            else:
                fetch_rows(pipes.v, count, sources.v, job.sequence, kv_head, start, True)
            count += 1


@gluon.jit
def _issue_dots(count: gl.tensor, job: Job, pipes: Streams) -> gl.tensor:
    return products.issue_dots(rings.tile(pipes.q, job.q_count), rings.receive(pipes.k, count))


@gluon.jit
def _issue_values(tally: Tally, pipes: Streams) -> gl.tuple:
    values = rings.receive(pipes.v, tally.count - 1)
    if values[0].dtype.is_fp8():
        values = products.transposed(values)
    return products.issue_sums(tally.sums, products.unpacked(tally.weights, values[0].dtype), values)


@gluon.jit
def _multiply(tally: Tally, job: Job, pipes: Streams) -> gl.tuple:
    """This tile's dot products, and the sums with the last tile's values, which are still under way."""
    pending_dots = _issue_dots(tally.count, job, pipes)
    pending_sums = _issue_values(tally, pipes)
    return warpgroup_mma_wait(len(pending_sums), deps=[pending_dots]), pending_sums


@gluon.jit
def _queries_of(work: Work, dtype: gl.constexpr, GROUP: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    return products.rows_from(work.tile * cfg.own + GROUP * ROWS, products.sum_layout(cfg.step, dtype))


@gluon.jit
def _staged_bias(pipes: Streams, count: gl.tensor, dots: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    bias = rings.receive(pipes.bias, count)[GROUP].load(dots.type.layout)
    warpgroup_barrier()
    rings.release(pipes.bias, count)
    return bias


@gluon.jit
def _scores(
    dots: gl.tensor,
    count: gl.tensor,
    step: gl.tensor,
    job: Job,
    pipes: Streams,
    problem: Problem,
    survey: Survey,
    GROUP: gl.constexpr,
    cfg: gl.constexpr,
) -> gl.tuple:
    start, partial = tile_at(job.walk, step, survey, cfg)
    queries = _queries_of(job.work, pipes.q.pieces[0].dtype, GROUP, cfg)
    at = Positions(queries[:, None], products.columns_from(start, dots)[None, :], job.work.head)
    bias = _staged_bias(pipes, count, dots, GROUP) if cfg.staged_bias else None
    scores = biased(capped(dots, job.factors, problem, cfg), bias, at, job.sequence, job.factors, problem)
    if partial:
        scores = hide(scores, at, job.sequence, problem, cfg)
    return scores, at


@gluon.jit
def _weights(p: gl.tensor, pipes: Streams, cfg: gl.constexpr) -> gl.tensor:
    return products.packed(products.as_weights(p, cfg.v_widths[0], pipes.q.pieces[0].dtype))


@gluon.jit
def _first_step(
    count: gl.tensor, job: Job, pipes: Streams, problem: Problem, survey: Survey, GROUP: gl.constexpr, cfg: gl.constexpr
) -> Tally:
    rings.receive(pipes.q, job.q_count)
    dots = warpgroup_mma_wait(0, deps=[_issue_dots(count, job, pipes)])
    rings.release(pipes.k, count)
    scores, at = _scores(dots, count, 0, job, pipes, problem, survey, GROUP, cfg)
    no_rows = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, dots.type.layout))
    p, _, running = absorb(scores, nothing_seen(no_rows), job.factors, cfg)
    weights = _weights(dropped(p, (), at, job.sequence, problem, cfg), pipes, cfg)
    return Tally(count + 1, weights, products.zeros(cfg.v_widths, pipes.q.pieces[0].dtype), running)


@gluon.jit
def _careful_step(
    tally: Tally,
    step: gl.tensor,
    job: Job,
    pipes: Streams,
    problem: Problem,
    survey: Survey,
    GROUP: gl.constexpr,
    cfg: gl.constexpr,
) -> Tally:
    dots, pending_sums = _multiply(tally, job, pipes)
    rings.release(pipes.k, tally.count)
    scores, at = _scores(dots, tally.count, step, job, pipes, problem, survey, GROUP, cfg)
    p, rescale, running = absorb(scores, tally.running, job.factors, cfg)
    p = dropped(p, (), at, job.sequence, problem, cfg)
    sums = products.finished(pending_sums)
    rings.release(pipes.v, tally.count - 1)
    sums = [piece * products.per_row(rescale, piece) for piece in sums]
    return Tally(tally.count + 1, _weights(p, pipes, cfg), sums, running)


@gluon.jit
def _hasty_steps(
    tally: Tally,
    step: gl.tensor,
    job: Job,
    pipes: Streams,
    problem: Problem,
    survey: Survey,
    GROUP: gl.constexpr,
    cfg: gl.constexpr,
) -> gl.tuple:
    """Up to the job's end, or to a step that is not safe. That one keeps its slots, and leaves useless weights."""
    count, weights, sums, running = tally
    shares, safe = haste.shares_of(products.zeros((cfg.step,), pipes.q.pieces[0].dtype)[0]), True
    while safe & (step < job.walk.steps):
        dots, pending_sums = _multiply(Tally(count, weights, sums, running), job, pipes)
        scores, at = _scores(dots, count, step, job, pipes, problem, survey, GROUP, cfg)
        p = haste.probabilities(scores, running, job.factors)
        more = haste.shares_of(p)
        p = dropped(p, (), at, job.sequence, problem, cfg)
        safe = haste.all_safe(more, GROUP)  # before the wait, which ptxas would otherwise move above the softmax
        sums = products.finished(pending_sums)
        weights = _weights(p, pipes, cfg)
        rings.release(pipes.k, count, safe)
        rings.release(pipes.v, count - 1, safe)
        shares += gl.where(safe, more, 0.0)
        count += safe.to(gl.int32)
        step += safe.to(gl.int32)
    return Tally(count, weights, sums, haste.with_shares(running, shares)), step


@gluon.jit
def _later_steps(
    tally: Tally, job: Job, pipes: Streams, problem: Problem, survey: Survey, GROUP: gl.constexpr, cfg: gl.constexpr
) -> Tally:
    if cfg.hasty:
        step = 1
        while step < job.walk.steps:
            tally, step = _hasty_steps(tally, step, job, pipes, problem, survey, GROUP, cfg)
            if step < job.walk.steps:
                spent = Tally(tally.count, gl.zeros_like(tally.weights), tally.sums, tally.running)
                tally = _careful_step(spent, step, job, pipes, problem, survey, GROUP, cfg)
                step += 1
    else:
        for step in range(1, job.walk.steps):
            tally = _careful_step(tally, step, job, pipes, problem, survey, GROUP, cfg)
    return tally


@gluon.jit
def _pass_over(pipes: Streams, first: gl.tensor, stop: gl.tensor, cfg: gl.constexpr) -> None:
    """Steps that only the other warpgroups need."""
    for count in range(first, stop):
        rings.pass_over(pipes.k, count)
        if cfg.staged_bias:
            rings.pass_over(pipes.bias, count)
        rings.pass_over(pipes.v, count)


@gluon.jit
def _own_part(job: Job, problem: Problem, GROUP: gl.constexpr, cfg: gl.constexpr) -> Job:
    if cfg.skips:
        walk = narrowed(job.walk, job.work.tile * cfg.own + GROUP * ROWS, ROWS, job.sequence, problem.rule, cfg)
        job = Job(job.work, job.sequence, _never_empty(walk), job.factors, job.q_count)
    return job


@gluon.jit
def _consume(
    pipes: Streams,
    mailbox: Ring,
    out: Source | View,
    boxes: gl.tuple,
    outputs: RowOutputs,
    problem: Problem,
    survey: Survey,
    cfg: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    count, done = 0, 0
    work = jobs.take(mailbox, done)
    while work.tile >= 0:
        whole = _job_of(work, done * cfg.groups + GROUP, problem, survey, cfg)
        job = _own_part(whole, problem, GROUP, cfg)
        tally = _first_step(count, job, pipes, problem, survey, GROUP, cfg)
        tally = _later_steps(tally, job, pipes, problem, survey, GROUP, cfg)
        count, done = count + whole.walk.steps, done + 1

        pending_sums = _issue_values(tally, pipes)
        rings.release(pipes.q, job.q_count)
        normaliser, kept_rows = conclude(tally.running, job.work.head, job.factors, problem, cfg)
        tile = [piece * products.per_row(normaliser, piece) for piece in products.finished(pending_sums)]
        rings.release(pipes.v, tally.count - 1)
        if cfg.skips:
            _pass_over(pipes, tally.count, count, cfg)

        place = Place(job.sequence, job.work.head, job.work.tile * cfg.own + GROUP * ROWS)
        outlets.deliver(tile, out, boxes, place, cfg.v_dim, GROUP, cfg, normaliser == 0)
        queries = _queries_of(job.work, pipes.q.pieces[0].dtype, GROUP, cfg)
        store_rows(outputs, kept_rows, queries, job.work.head, job.sequence, problem)  # last, or a fence would wait
        work = jobs.take(mailbox, done)
    tma.store_wait(0)


@gluon.jit
def hopper_forward(
    sources: Streams,
    out: Source | View,
    outputs: RowOutputs,
    counter: gl.tensor,
    problem: Problem,
    schedule: Schedule,
    survey: Survey,
    cfg: gl.constexpr,
) -> None:
    pipes = Streams(
        rings.for_maps(sources.q.maps, cfg.slots[0] * cfg.groups, 1),
        rings.for_maps(sources.k.maps, cfg.slots[1], cfg.groups),
        rings.for_maps(sources.v.maps, cfg.slots[2], cfg.groups),
        rings.for_maps(sources.bias.maps, cfg.slots[3], cfg.groups) if cfg.staged_bias else (),
    )
    boxes, mailbox = outlets.boxes_for(out, cfg), jobs.mailbox(cfg.groups)
    fence_async_shared()
    pdl_wait_and_launch()
    warp_specialize(
        _produce,
        (sources, pipes, mailbox, counter, problem, schedule, survey, cfg),
        _consume,
        (pipes, mailbox, out, boxes, outputs, problem, survey, cfg),
        cfg.groups,
    )
