"""The backward kernel. One warp fetches tiles, and each of two consumer warpgroups owns 64 rows.

One pair of tensors makes the scores (Q and K) and the other their gradient (dO and V); a block owns one of each pair
and streams the other. Owning keys it makes dK, dV or both, and can add to dQ as well: see query_gradient.py.
Owning queries it makes dQ, and then nothing is summed across blocks.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from ...._runtime.gluon import specialise, warpgroup_barrier
from ...._runtime.handover import take_over
from ...kernels.records import Problem, Schedule, Survey, Terms, View
from ...kernels.scores import Factors, biased, capped, dropped, factors_of, recomputed, through_cap, through_softmax
from ...kernels.sequence import Sequence, Work, sequence_at
from ...kernels.terms import first_term, load_terms, terms_start
from ...kernels.tiles import scaled
from ...kernels.visibility import Positions, hide, tile_at, walk_of
from . import jobs, products, query_gradient, rings
from .maps import Source, fetch_rows
from .products import ROWS
from .query_gradient import Exchange
from .rings import Ring

ANCHOR, SHIFT, DELTA = map(gl.constexpr, range(3))


class Streams(NamedTuple):
    """Sources, or the rings that they fill. Those that a launch does not need are empty."""

    own_qk: gl.tuple
    own_ov: gl.tuple
    qk: gl.tuple
    ov: gl.tuple
    terms: gl.tuple


class Job(NamedTuple):
    work: Work
    sequence: Sequence
    factors: Factors
    terms: gl.tuple  # of the owned rows, if they are queries
    anchored: gl.tensor  # whether any anchor is not zero, where they are zero as a rule


class Tally(NamedTuple):
    """What a consumer carries from step to step."""

    count: gl.tensor  # of the steps taken, in all jobs
    sums: gl.tuple  # of dQ or dK
    v_sums: gl.tuple
    last_head: gl.tensor  # of the last step, or negative before a job's first
    last_start: gl.tensor


@gluon.jit
def _members(schedule: Schedule, cfg: gl.constexpr) -> gl.tensor:
    return schedule.fold if cfg.by_keys else 1


@gluon.jit
def _term_corners(sequence: Sequence, head: gl.tensor, start: gl.tensor, problem: Problem) -> gl.tuple:
    column = first_term(sequence, problem) + start
    return (0, sequence.q_batch, head, column), (1, sequence.q_batch, head, column), (2, sequence.q_batch, head, column)


@gluon.jit
def _produce(
    sources: Streams,
    pipes: Streams,
    box: Ring,
    counter: gl.tensor,
    problem: Problem,
    schedule: Schedule,
    survey: Survey,
    cfg: gl.constexpr,
) -> None:
    count, done = 0, 0
    work, index = jobs.find(gl.program_id(0), counter, schedule, problem.layout, cfg)
    jobs.post(box, done, work)
    while work.tile >= 0:
        sequence = sequence_at(problem.layout, work.sequence)
        kv_head = work.head * schedule.fold // problem.group
        own_head, first = kv_head if cfg.by_keys else work.head, work.tile * cfg.own
        fetch_rows(pipes.own_qk, done, sources.own_qk, sequence, own_head, first, cfg.by_keys)
        if cfg.makes_gradient:
            fetch_rows(pipes.own_ov, done, sources.own_ov, sequence, own_head, first, cfg.by_keys)
        for member in range(_members(schedule, cfg)):
            head = work.head * schedule.fold + member
            walk = walk_of(work, head, sequence, problem, survey, cfg)
            for step in range(walk.steps):
                start, other_head = tile_at(walk, step, survey, cfg)[0], head if cfg.by_keys else kv_head
                fetch_rows(pipes.qk, count, sources.qk, sequence, other_head, start, not cfg.by_keys)
                if cfg.by_keys:
                    rings.fetch(pipes.terms, count, sources.terms.maps, _term_corners(sequence, head, start, problem))
                fetch_rows(pipes.ov, count, sources.ov, sequence, other_head, start, not cfg.by_keys)
                count += 1
        done += 1
        work, index = jobs.find(jobs.following(index, counter), counter, schedule, problem.layout, cfg)
        jobs.post(box, done, work)


@gluon.jit
def _owned_positions(work: Work, dtype: gl.constexpr, GROUP: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    return products.rows_from(work.tile * cfg.own + GROUP * ROWS, products.sum_layout(cfg.step, dtype))[:, None]


@gluon.jit
def _own_rows(ring: Ring, done: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    return [piece.slice(GROUP * ROWS, ROWS) for piece in rings.tile(ring, done)]


@gluon.jit
def _term(job: Job, pipes: Streams, count: gl.tensor, WHICH: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    if len(job.terms) > 0:
        return job.terms[WHICH]
    else:
        layout: gl.constexpr = gl.SliceLayout(0, products.sum_layout(cfg.step, pipes.qk.pieces[0].dtype))
        return rings.tile(pipes.terms, count)[WHICH].load(layout)[None, :]


@gluon.jit
def _release_owned(pipes: Streams, done: gl.tensor, when: gl.tensor, cfg: gl.constexpr) -> None:
    if not cfg.adds_dq:
        rings.release(pipes.own_qk, done, when)
    if cfg.makes_gradient:
        rings.release(pipes.own_ov, done, when)


@gluon.jit
def _step(
    tally: Tally,
    head: gl.tensor,
    start: gl.tensor,
    partial: gl.tensor,
    is_last: gl.tensor,
    done: gl.tensor,
    job: Job,
    pipes: Streams,
    exchange: Exchange,
    problem: Problem,
    GROUP: gl.constexpr,
    cfg: gl.constexpr,
) -> Tally:
    dtype: gl.constexpr = pipes.qk.pieces[0].dtype
    count, sums, v_sums = tally.count, tally.sums, tally.v_sums
    qk = rings.receive(pipes.qk, count)
    pending_dots = products.issue_dots(_own_rows(pipes.own_qk, done, GROUP), qk)
    ov = rings.receive(pipes.ov, count)
    if cfg.makes_gradient:
        pending_dp = products.issue_dots(_own_rows(pipes.own_ov, done, GROUP), ov)
    if cfg.by_keys:
        rings.receive(pipes.terms, count)
    dots = warpgroup_mma_wait(1 if cfg.makes_gradient else 0, deps=[pending_dots])

    own = _owned_positions(job.work, dtype, GROUP, cfg)
    other = products.columns_from(start, dots)[None, :]
    at = Positions(other if cfg.by_keys else own, own if cfg.by_keys else other, head)
    tanh = capped(dots, job.factors, problem, cfg)
    scores = biased(tanh, None, at, job.sequence, job.factors, problem)
    if partial | job.anchored:
        scores = hide(scores, at, job.sequence, problem, cfg)
        if cfg.fused_exp:
            scores -= _term(job, pipes, count, ANCHOR, cfg)
    if not cfg.fused_exp:
        scores -= _term(job, pipes, count, ANCHOR, cfg)
    p = recomputed(scores, _term(job, pipes, count, SHIFT, cfg), job.factors, cfg)
    if cfg.makes_gradient:
        dp = warpgroup_mma_wait(0, deps=[pending_dp])
        ds, p = through_softmax(p, dp, _term(job, pipes, count, DELTA, cfg), at, job.sequence, problem)
        ds = products.as_weights(through_cap(ds, tanh, problem), cfg.widths[0], dtype)
    else:
        p = dropped(p, at, job.sequence, problem)
    _release_owned(pipes, done, is_last, cfg)
    if not cfg.makes_dv:
        rings.release(pipes.ov, count)

    if cfg.makes_dv:
        p = products.as_weights(p, cfg.v_widths[0], dtype)
    if cfg.adds_dq:
        keys = rings.tile(pipes.own_qk, done)
        pending_dq = query_gradient.issue_half(exchange, count - 1, tally.last_head >= 0, keys, GROUP, cfg)
    if cfg.makes_dv:
        pending_v_sums = products.issue_sums(v_sums, p, ov)
    if cfg.makes_gradient:
        pending_sums = products.issue_sums(sums, ds, qk)
    if cfg.adds_dq:
        query_gradient.leave_ds(exchange, count, ds, GROUP)
        half = warpgroup_mma_wait(len(sums) + len(v_sums), deps=[pending_dq])
        when = tally.last_head >= 0
        query_gradient.add_half(exchange, half, when, job.sequence, tally.last_head, tally.last_start, GROUP, cfg)
        rings.publish(exchange.ds, count)
    elif cfg.by_keys:
        warpgroup_barrier()
    if cfg.by_keys:
        rings.release(pipes.terms, count)
    if cfg.makes_dv:
        v_sums = products.finished(pending_v_sums, len(sums))
        rings.release(pipes.ov, count)
    if cfg.makes_gradient:
        sums = products.finished(pending_sums)
    rings.release(pipes.qk, count)
    return Tally(count + 1, sums, v_sums, head, start)


@gluon.jit
def _begin(
    work: Work,
    done: gl.tensor,
    pipes: Streams,
    terms: Terms,
    anchored: gl.tensor,
    problem: Problem,
    schedule: Schedule,
    GROUP: gl.constexpr,
    cfg: gl.constexpr,
) -> Job:
    sequence = sequence_at(problem.layout, work.sequence)
    own_terms = ()
    if not cfg.by_keys:
        own = _owned_positions(work, pipes.qk.pieces[0].dtype, GROUP, cfg)
        own_terms = load_terms(terms, terms_start(terms, work.head, sequence, problem) + own)
    rings.receive(pipes.own_qk, done)
    if cfg.makes_gradient:
        rings.receive(pipes.own_ov, done)
    factors = factors_of(problem, sequence, work.head * schedule.fold // problem.group)
    return Job(work, sequence, factors, own_terms, gl.load(anchored) != 0)


@gluon.jit
def _deliver(tensor: View, tile: gl.tuple, job: Job, DIM: gl.constexpr, GROUP: gl.constexpr, cfg: gl.constexpr) -> None:
    first, sequence = job.work.tile * cfg.own + GROUP * ROWS, job.sequence
    if cfg.by_keys:
        batch, start, length = sequence.k_batch, sequence.k_start, sequence.k_length
    else:
        batch, start, length = sequence.q_batch, sequence.q_start, sequence.q_length
    products.store(tensor, tile, batch, job.work.head, start + first, length - first, DIM)


@gluon.jit
def _consume(
    pipes: Streams,
    box: Ring,
    exchange: Exchange,
    terms: Terms,
    anchored: gl.tensor,
    gradient: View,
    dv: View,
    problem: Problem,
    schedule: Schedule,
    survey: Survey,
    cfg: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    dtype: gl.constexpr = pipes.qk.pieces[0].dtype
    count, done = 0, 0
    work = jobs.take(box, done)
    while work.tile >= 0:
        job = _begin(work, done, pipes, terms, anchored, problem, schedule, GROUP, cfg)
        sums = products.zeros(cfg.widths, dtype) if cfg.makes_gradient else ()
        tally = Tally(count, sums, products.zeros(cfg.v_widths, dtype) if cfg.makes_dv else (), -1, 0)
        released = False
        for member in range(_members(schedule, cfg)):
            head = work.head * schedule.fold + member
            walk = walk_of(work, head, job.sequence, problem, survey, cfg)
            for step in range(walk.steps):
                start, partial = tile_at(walk, step, survey, cfg)
                is_last = (step == walk.steps - 1) & (member == _members(schedule, cfg) - 1)
                tally = _step(tally, head, start, partial, is_last, done, job, pipes, exchange, problem, GROUP, cfg)
            released = walk.steps > 0
        _release_owned(pipes, done, not released, cfg)  # a mask can leave the last head with no step
        count, stepped = tally.count, tally.last_head >= 0
        if cfg.adds_dq:
            keys = rings.tile(pipes.own_qk, done)
            half = warpgroup_mma_wait(
                0, deps=[query_gradient.issue_half(exchange, count - 1, stepped, keys, GROUP, cfg)]
            )
            rings.release(pipes.own_qk, done)
            query_gradient.add_half(
                exchange, half, stepped, job.sequence, tally.last_head, tally.last_start, GROUP, cfg
            )
        if cfg.makes_dv:
            _deliver(dv, scaled(tally.v_sums, job.factors.out), job, cfg.v_dim, GROUP, cfg)
        if cfg.makes_gradient:
            _deliver(gradient, scaled(tally.sums, problem.scoring.scale), job, cfg.dim, GROUP, cfg)
        done += 1
        work = jobs.take(box, done)
    if cfg.adds_dq:
        tma.store_wait(0)


@gluon.jit
def hopper_backward(
    sources: Streams,
    dq_sum: Source,
    terms: Terms,
    anchored: gl.tensor,
    gradient: View,
    dv: View,
    counter: gl.tensor,
    problem: Problem,
    schedule: Schedule,
    survey: Survey,
    cfg: gl.constexpr,
) -> None:
    """`gradient` is dQ or dK."""
    pipes = Streams(
        rings.for_maps(sources.own_qk.maps, cfg.slots[0], cfg.groups),
        rings.for_maps(sources.own_ov.maps, cfg.slots[1], cfg.groups) if cfg.makes_gradient else (),
        rings.for_maps(sources.qk.maps, cfg.slots[2], cfg.groups),
        rings.for_maps(sources.ov.maps, cfg.slots[3], cfg.groups),
        rings.for_maps(sources.terms.maps, cfg.slots[4], cfg.groups) if cfg.by_keys else (),
    )
    exchange = query_gradient.exchange_for(dq_sum, sources.qk.maps[0].dtype, cfg) if cfg.adds_dq else ()
    box = jobs.mailbox(cfg.groups)
    fence_async_shared()
    take_over()
    specialise(
        _produce,
        (sources, pipes, box, counter, problem, schedule, survey, cfg),
        _consume,
        (pipes, box, exchange, terms, anchored, gradient, dv, problem, schedule, survey, cfg),
        cfg.groups,
    )
