"""The backward kernel. One warp fetches tiles, and each of two consumer warpgroups owns 64 rows.

One pair of tensors makes the scores (Q and K) and the other their gradient (dO and V); a block owns one of each pair
and streams the other. Owning keys it makes dK, dV or both, and can add to dQ as well: see query_gradient.py.
Owning queries it makes dQ, and then nothing is summed across blocks.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ...._runtime.gluon import warp_specialize
from ...._runtime.pdl import pdl_wait_and_launch
from ...kernels.records import Problem, Schedule, Survey, Terms, View
from ...kernels.scores import factors_of
from ...kernels.sequence import Sequence, Work, sequence_at
from ...kernels.terms import first_term, load_terms, terms_start
from ...kernels.tiles import scaled
from ...kernels.visibility import tile_at, walk_of
from . import jobs, outlets, products, query_gradient, rings, turns
from .backward_step import Job, Step, Streams, Tally, early_terms, finish_dq, owned_positions, release_owned, take_step
from .maps import Source, fetch_rows
from .outlets import Place
from .products import ROWS
from .rings import Ring


@gluon.jit
def _members(schedule: Schedule, cfg: gl.constexpr) -> gl.tensor:
    return schedule.fold if cfg.by_keys else 1


@gluon.jit
def _term_corners(maps: gl.tuple, sequence: Sequence, head: gl.tensor, start: gl.tensor, problem: Problem) -> gl.tuple:
    corners: gl.tuple = ()
    for plane in gl.static_range(len(maps)):
        corners += ((plane, sequence.q_batch, head, first_term(sequence, problem) + start),)
    return corners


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
                if cfg.by_keys:
                    maps = sources.terms.maps
                    rings.fetch(pipes.terms, count, maps, _term_corners(maps, sequence, head, start, problem))
                fetch_rows(pipes.qk, count, sources.qk, sequence, other_head, start, not cfg.by_keys)
                fetch_rows(pipes.ov, count, sources.ov, sequence, other_head, start, not cfg.by_keys)
                count += 1
        done += 1
        work, index = jobs.find(jobs.following(index, counter), counter, schedule, problem.layout, cfg)
        jobs.post(mailbox, done, work)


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
        own = owned_positions(work, pipes.qk.pieces[0].dtype, GROUP, cfg)
        own_terms = load_terms(terms, terms_start(terms, work.head, sequence, problem) + own)
    rings.receive(pipes.own_qk, done)
    if cfg.makes_gradient:
        rings.receive(pipes.own_ov, done)
    factors = factors_of(problem, sequence, work.head * schedule.fold // problem.group)
    return Job(work, sequence, factors, done, own_terms, gl.load(anchored) != 0)


@gluon.jit
def _all_steps(
    count: gl.tensor,
    job: Job,
    pipes: Streams,
    exchange: Ring,
    terms: Terms,
    problem: Problem,
    schedule: Schedule,
    survey: Survey,
    GROUP: gl.constexpr,
    cfg: gl.constexpr,
) -> Tally:
    dtype: gl.constexpr = pipes.qk.pieces[0].dtype
    sums = products.zeros(cfg.widths, dtype) if cfg.makes_gradient else ()
    v_sums = products.zeros(cfg.v_widths, dtype) if cfg.makes_dv else ()
    tally, released = Tally(count, sums, v_sums, -1, 0, early_terms(pipes, count, False, cfg)), False
    for member in range(_members(schedule, cfg)):
        head = job.work.head * schedule.fold + member
        walk = walk_of(job.work, head, job.sequence, problem, survey, cfg)
        first_terms = early_terms(pipes, tally.count, walk.steps > 0, cfg)
        tally = Tally(tally.count, tally.sums, tally.v_sums, tally.last_head, tally.last_start, first_terms)
        for index in range(walk.steps):
            start, partial = tile_at(walk, index, survey, cfg)
            ends_head = index == walk.steps - 1
            step = Step(head, start, partial, ends_head, ends_head & (member == _members(schedule, cfg) - 1))
            tally = take_step(tally, step, job, pipes, exchange, terms, problem, GROUP, cfg)
        released = walk.steps > 0
    release_owned(pipes, job, not released, cfg)  # a mask can leave the last head with no step
    return tally


@gluon.jit
def _consume(
    pipes: Streams,
    mailbox: Ring,
    exchange: Ring,
    terms: Terms,
    anchored: gl.tensor,
    gradient: Source | View,
    dv: Source | View,
    boxes: gl.tuple,
    problem: Problem,
    schedule: Schedule,
    survey: Survey,
    cfg: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    if cfg.adds_dq:
        turns.begin(GROUP)
    count, done = 0, 0
    work = jobs.take(mailbox, done)
    while work.tile >= 0:
        job = _begin(work, done, pipes, terms, anchored, problem, schedule, GROUP, cfg)
        tally = _all_steps(count, job, pipes, exchange, terms, problem, schedule, survey, GROUP, cfg)
        if cfg.adds_dq:
            finish_dq(tally, job, pipes, exchange, terms, problem, GROUP, cfg)
        place = Place(job.sequence, work.head, work.tile * cfg.own + GROUP * ROWS)
        if cfg.makes_dv:
            outlets.deliver(scaled(tally.v_sums, job.factors.out), dv, boxes, place, cfg.v_dim, GROUP, cfg)
        if cfg.makes_gradient:
            outlets.deliver(scaled(tally.sums, problem.scoring.scale), gradient, boxes, place, cfg.dim, GROUP, cfg)
        count, done = tally.count, done + 1
        work = jobs.take(mailbox, done)
    if cfg.adds_dq:
        turns.end(GROUP)
    tma.store_wait(0)


@gluon.jit
def hopper_backward(
    sources: Streams,
    terms: Terms,
    anchored: gl.tensor,
    gradient: Source | View,
    dv: Source | View,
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
    exchange = query_gradient.exchange_for(sources.qk.maps[0].dtype, cfg) if cfg.adds_dq else ()
    boxes, mailbox = outlets.boxes_for(gradient, cfg), jobs.mailbox(cfg.groups)
    fence_async_shared()
    pdl_wait_and_launch()
    warp_specialize(
        _produce,
        (sources, pipes, mailbox, counter, problem, schedule, survey, cfg),
        _consume,
        (pipes, mailbox, exchange, terms, anchored, gradient, dv, boxes, problem, schedule, survey, cfg),
        cfg.groups,
    )
