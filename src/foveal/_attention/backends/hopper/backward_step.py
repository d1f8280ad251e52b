"""One step of the backward kernel: a warpgroup's owned rows meet a streamed tile."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from ...._runtime.gluon import warpgroup_barrier
from ...kernels.records import Problem, Terms
from ...kernels.scores import Factors, biased, capped, dropped, recomputed, through_cap, through_softmax
from ...kernels.sequence import Sequence, Work
from ...kernels.visibility import Positions, hide
from . import products, query_gradient, rings, turns
from .products import ROWS
from .rings import Ring

ANCHOR, SHIFT, DELTA, WORDS = map(gl.constexpr, range(4))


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
    own_count: gl.tensor  # where its tiles are in their rings
    terms: gl.tuple  # of the owned rows, if they are queries
    anchored: gl.tensor  # whether any anchor is not zero, where they are zero as a rule


class Step(NamedTuple):
    head: gl.tensor
    start: gl.tensor
    partial: gl.tensor
    ends_head: gl.tensor
    ends_job: gl.tensor


class Tally(NamedTuple):
    """What a consumer carries from step to step."""

    count: gl.tensor  # of the steps taken, in all jobs
    sums: gl.tuple  # of dQ or dK
    v_sums: gl.tuple
    last_head: gl.tensor  # of the last step, or negative before a job's first
    last_start: gl.tensor
    early_terms: gl.tuple  # of the next step, from its shift on


@gluon.jit
def owned_positions(work: Work, dtype: gl.constexpr, GROUP: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    return products.rows_from(work.tile * cfg.own + GROUP * ROWS, products.sum_layout(cfg.step, dtype))[:, None]


@gluon.jit
def _own_rows(ring: Ring, job: Job, GROUP: gl.constexpr) -> gl.tuple:
    return [piece.slice(GROUP * ROWS, ROWS) for piece in rings.tile(ring, job.own_count)]


@gluon.jit
def _staged(pipes: Streams, count: gl.tensor, PLANE: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(0, products.sum_layout(cfg.step, pipes.qk.pieces[0].dtype))
    return rings.tile(pipes.terms, count)[PLANE].load(layout)[None, :]


@gluon.jit
def early_terms(pipes: Streams, count: gl.tensor, when: gl.tensor, cfg: gl.constexpr) -> gl.tuple:
    """Products of two tiles in shared memory leave it no time for loads, so these are read during the other kind."""
    terms: gl.tuple = ()
    if cfg.early_terms > 0:
        rings.receive(pipes.terms, count, when)
        for i in gl.static_range(cfg.early_terms):
            terms += (_staged(pipes, count, SHIFT + i, cfg),)
    return terms


@gluon.jit
def _term(tally: Tally, job: Job, pipes: Streams, WHICH: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    if not cfg.by_keys:
        return job.terms[WHICH]
    elif WHICH != ANCHOR and cfg.early_terms > WHICH - SHIFT:
        return tally.early_terms[WHICH - SHIFT]
    else:
        return _staged(pipes, tally.count, WHICH, cfg)


@gluon.jit
def _probabilities(
    tanh: gl.tensor,
    at: Positions,
    partial: gl.tensor,
    tally: Tally,
    job: Job,
    pipes: Streams,
    problem: Problem,
    cfg: gl.constexpr,
) -> gl.tensor:
    scores = biased(tanh, None, at, job.sequence, job.factors, problem)
    if partial | job.anchored:  # so that the usual step has one branch
        scores = hide(scores, at, job.sequence, problem, cfg)
        if cfg.fused_exp and job.anchored:
            scores -= _term(tally, job, pipes, ANCHOR, cfg)
    if not cfg.fused_exp:
        scores -= _term(tally, job, pipes, ANCHOR, cfg)
    return recomputed(scores, _term(tally, job, pipes, SHIFT, cfg), job.factors, cfg)


@gluon.jit
def _dropped(
    p: gl.tensor, at: Positions, count: gl.tensor, job: Job, pipes: Streams, problem: Problem, cfg: gl.constexpr
) -> gl.tensor:
    words: gl.tuple = ()
    if cfg.by_keys and problem.dropout is not None:
        for i in gl.static_range(2):
            words += (_staged(pipes, count, WORDS + i, cfg).to(gl.int32, bitcast=True),)
    return dropped(p, words, at, job.sequence, problem, cfg)


@gluon.jit
def _issue_dq(
    tally: Tally, job: Job, pipes: Streams, exchange: Ring, GROUP: gl.constexpr, cfg: gl.constexpr
) -> gl.tensor:
    """For the step before. If the job has had none, the product is of whatever is there, and is not used."""
    keys = rings.tile(pipes.own_qk, job.own_count)
    return query_gradient.issue_half(exchange, tally.count - 1, tally.last_head >= 0, keys, GROUP, cfg)


@gluon.jit
def _add_to_dq(
    half: gl.tensor, tally: Tally, job: Job, terms: Terms, problem: Problem, GROUP: gl.constexpr, cfg: gl.constexpr
) -> None:
    if tally.last_head >= 0:
        query_gradient.add_half(half, terms, tally.last_head, tally.last_start, job.sequence, problem, GROUP, cfg)


@gluon.jit
def release_owned(pipes: Streams, job: Job, when: gl.tensor, cfg: gl.constexpr) -> None:
    if not cfg.adds_dq:
        rings.release(pipes.own_qk, job.own_count, when)
    if cfg.makes_gradient:
        rings.release(pipes.own_ov, job.own_count, when)


@gluon.jit
def _through_scores(
    tally: Tally,
    step: Step,
    qk: gl.tuple,
    job: Job,
    pipes: Streams,
    problem: Problem,
    GROUP: gl.constexpr,
    cfg: gl.constexpr,
) -> gl.tuple:
    """The weights that met V, the scores' gradient, and the streamed tile of dO or V."""
    dtype: gl.constexpr = qk[0].dtype
    pending_dots = products.issue_dots(_own_rows(pipes.own_qk, job, GROUP), qk)
    ov = rings.receive(pipes.ov, tally.count)
    if cfg.makes_gradient:
        pending_dp = products.issue_dots(_own_rows(pipes.own_ov, job, GROUP), ov)
    if cfg.by_keys and cfg.early_terms == 0:
        rings.receive(pipes.terms, tally.count)
    dots = warpgroup_mma_wait(1 if cfg.makes_gradient else 0, deps=[pending_dots])

    own = owned_positions(job.work, dtype, GROUP, cfg)
    other = products.columns_from(step.start, dots)[None, :]
    at = Positions(other if cfg.by_keys else own, own if cfg.by_keys else other, step.head)
    tanh = capped(dots, job.factors, problem, cfg)
    p = _probabilities(tanh, at, step.partial, tally, job, pipes, problem, cfg)
    if cfg.makes_gradient:
        dp = warpgroup_mma_wait(0, deps=[pending_dp])
    weights, ds = _dropped(p, at, tally.count, job, pipes, problem, cfg), ()  # before the wait, its words would spill
    if cfg.makes_gradient:
        ds = through_softmax(p, weights, dp, _term(tally, job, pipes, DELTA, cfg), problem)
        ds = products.as_weights(through_cap(ds, tanh, problem), cfg.widths[0], dtype)
    return weights, ds, ov


@gluon.jit
def take_step(
    tally: Tally,
    step: Step,
    job: Job,
    pipes: Streams,
    exchange: Ring,
    terms: Terms,
    problem: Problem,
    GROUP: gl.constexpr,
    cfg: gl.constexpr,
) -> Tally:
    count, sums, v_sums = tally.count, tally.sums, tally.v_sums
    qk = rings.receive(pipes.qk, count)
    if cfg.adds_dq:
        turns.take(GROUP)
    weights, ds, ov = _through_scores(tally, step, qk, job, pipes, problem, GROUP, cfg)
    if cfg.adds_dq:
        turns.pass_on(GROUP)
    release_owned(pipes, job, step.ends_job, cfg)
    if cfg.makes_dv:
        weights = products.as_weights(weights, cfg.v_widths[0], qk[0].dtype)
    else:
        rings.release(pipes.ov, count)

    if cfg.adds_dq:
        pending_dq = _issue_dq(tally, job, pipes, exchange, GROUP, cfg)
    if cfg.makes_dv:
        pending_v_sums = products.issue_sums(v_sums, weights, ov)
    if cfg.makes_gradient:
        pending_sums = products.issue_sums(sums, ds, qk)
    if cfg.adds_dq:
        query_gradient.leave_ds(exchange, count, ds, GROUP)
        half = warpgroup_mma_wait(len(sums) + len(v_sums), deps=[pending_dq])
        fence_async_shared()  # before the additions, or it would wait for them
        _add_to_dq(half, tally, job, terms, problem, GROUP, cfg)
        warpgroup_barrier()
        rings.publish(exchange, count)
    next_terms = early_terms(pipes, count + 1, not step.ends_head, cfg)

    if cfg.by_keys:
        if cfg.early_terms > 0 or not cfg.adds_dq:
            warpgroup_barrier()
        rings.release(pipes.terms, count)
    if cfg.makes_dv:
        v_sums = products.finished(pending_v_sums, len(sums))
        rings.release(pipes.ov, count)
    if cfg.makes_gradient:
        sums = products.finished(pending_sums)
    rings.release(pipes.qk, count)
    return Tally(count + 1, sums, v_sums, step.head, step.start, next_terms)


@gluon.jit
def finish_dq(
    tally: Tally,
    job: Job,
    pipes: Streams,
    exchange: Ring,
    terms: Terms,
    problem: Problem,
    GROUP: gl.constexpr,
    cfg: gl.constexpr,
) -> None:
    """That of a job's last step. Only then are its keys free."""
    half = warpgroup_mma_wait(0, deps=[_issue_dq(tally, job, pipes, exchange, GROUP, cfg)])
    rings.release(pipes.own_qk, job.own_count)
    _add_to_dq(half, tally, job, terms, problem, GROUP, cfg)
