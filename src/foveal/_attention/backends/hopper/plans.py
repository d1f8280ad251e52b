"""The launches of the Hopper backend."""

from typing import Any

from ...._runtime import Buffer, Device, Plan
from ...._runtime.gluon import REGISTERS
from ...kernels import describe
from ...kernels.bias_gradient import plan_bias_gradient
from ...kernels.outside import plan_clearing
from ...kernels.records import Config, Problem, Terms
from ...kernels.survey import plan_survey
from ...kernels.terms import plan_terms
from ...problem import FP8, UNBOUNDED, Gradients, Incoming, Operands, Options, Result
from . import backward as backward_kernel
from . import forward as forward_kernel
from . import query_gradient, tuning
from .jobs import plan_counters
from .maps import by_sequence, whole
from .outlets import box_bytes, outlet_of
from .support import is_mappable
from .transpose import plan_transpose
from .tuning import Pipeline


def forward(plan: Plan, operands: Operands, options: Options, keep_stats: bool, tf32: bool) -> Result:
    problem, base = describe.problem_of(operands, options), describe.config_of(operands, options, plan.device, 64)
    result, outputs = describe.allocate_result(plan, operands, keep_stats)
    plan_clearing(plan, problem, result.out, outputs=outputs)
    cfg = tuning.forward_pipeline(base, operands, options, plan.device, _can_stage_bias(operands))
    sources = _forward_sources(plan, operands, problem, base, cfg)
    cfg = _forward_fitted(cfg, sources, plan.device)
    out = outlet_of(result.out, cfg.v_widths, cfg.boxed)
    _launch(plan, forward_kernel.hopper_forward, (sources, out, outputs), operands, options, problem, cfg)
    return result


def backward(
    plan: Plan, operands: Operands, options: Options, incoming: Incoming, bias_grad: bool, tf32: bool
) -> Gradients:
    problem = describe.problem_of(operands, options, backward=True)
    base = describe.config_of(operands, options, plan.device, 64)
    passes = tuning.backward_passes(base, operands, options)
    sums_dq = passes[0].adds_dq
    anchored, *counters = plan_counters(plan)
    terms, dsink = plan_terms(plan, operands, incoming, problem, base, sums_dq, anchored if base.fused_exp else None)
    fold = describe.key_fold(operands, plan.device, passes[-1])
    dq = plan.empty(operands.q.shape, operands.q.dtype)
    dk, dv = describe.allocate_key_gradients(plan, operands, fold)
    plan_clearing(plan, problem, dq)
    plan_clearing(plan, problem, dk, dv, keys=True)
    for cfg, counter in zip(passes, counters, strict=False):
        sources = _backward_sources(operands, incoming.dout, terms, cfg)
        cfg = _backward_fitted(cfg, sources, plan.device)
        gradient = outlet_of(dk if cfg.by_keys else dq, cfg.widths, cfg.boxed)
        arguments = (sources, terms, anchored, gradient, outlet_of(dv, cfg.v_widths, cfg.boxed) if cfg.makes_dv else ())
        _launch(plan, backward_kernel.hopper_backward, arguments, operands, options, problem, cfg, fold, counter)
    if sums_dq:
        query_gradient.plan_rounding(plan, operands, terms, dq, problem, base)
    dbias = plan_bias_gradient(plan, operands, incoming, terms, problem, base) if bias_grad else None
    return Gradients(dq, dk, dv, dbias, dsink)


def _launch(
    plan: Plan,
    kernel: Any,
    arguments: tuple[Any, ...],
    operands: Operands,
    options: Options,
    problem: Problem,
    cfg: Pipeline,
    fold: int = 1,
    counter: Buffer | None = None,
) -> None:
    schedule = describe.tuned_schedule(operands, options, plan.device, cfg, fold if cfg.by_keys else 1)
    survey = plan_survey(plan, operands, problem, schedule, cfg)
    blocks = min(schedule.total, plan.device.multiprocessors)
    if counter is None and schedule.total > blocks and _jobs_differ(operands, options):
        counter = plan_counters(plan)[0]
    plan.launch(
        kernel, (blocks,), *arguments, counter, problem, schedule, survey, cfg,
        num_warps=4, maxnreg=REGISTERS[cfg.groups].at_launch, launch_pdl=True,
    )  # fmt: skip


def _jobs_differ(operands: Operands, options: Options) -> bool:
    bounded = options.left != UNBOUNDED or options.right != UNBOUNDED or options.chunk > 0
    return bounded or operands.ragged or operands.mask is not None


def _can_stage_bias(operands: Operands) -> bool:
    """A tile must start on a multiple of 16 bytes, which it may not where a sequence starts anywhere."""
    bias = operands.bias
    if bias is None or operands.k_start is not None or operands.cu_seqlens_k is not None:
        return False
    return is_mappable(bias) and bias.shape[2] > 1 and bias.dtype.itemsize <= 4


def _forward_sources(
    plan: Plan, operands: Operands, problem: Problem, base: Config, cfg: Pipeline
) -> forward_kernel.Streams:
    if operands.v.dtype == FP8:
        transposed = plan_transpose(plan, operands, problem.layout, base)
        values = whole(transposed, *((width, cfg.step) for width in cfg.v_widths))
    else:
        values = by_sequence(operands.v, cfg.step, cfg.v_widths)
    return forward_kernel.Streams(
        by_sequence(operands.q, 64, cfg.widths),
        by_sequence(operands.k, cfg.step, cfg.widths),
        values,
        whole(operands.bias, *[(64, cfg.step)] * cfg.groups) if cfg.staged_bias else (),
    )


def _forward_fitted(cfg: Pipeline, sources: forward_kernel.Streams, device: Device) -> Pipeline:
    q, k, v, bias = range(4)
    sizes = [tuning.bytes_of(source) for source in sources]
    sizes[q] *= cfg.groups
    wishes = [bias, q, k, v, bias, k, v]
    return tuning.fitted(cfg, sizes, (1, 2, 2, 1), wishes, box_bytes(cfg.v_widths), device.shared_memory)


def _backward_sources(operands: Operands, dout: Buffer, terms: Terms, cfg: Pipeline) -> backward_kernel.Streams:
    query_side, key_side = (operands.q, dout), (operands.k, operands.v)
    owned, streamed = (key_side, query_side) if cfg.by_keys else (query_side, key_side)
    return backward_kernel.Streams(
        by_sequence(owned[0], cfg.own, cfg.widths),
        by_sequence(owned[1], cfg.own, cfg.v_widths) if cfg.makes_gradient else (),
        by_sequence(streamed[0], cfg.step, cfg.widths),
        by_sequence(streamed[1], cfg.step, cfg.v_widths),
        whole(terms.base, *[(cfg.step,)] * terms.base.shape[0], swizzled=False) if cfg.by_keys else (),
    )


def _backward_fitted(cfg: Pipeline, sources: backward_kernel.Streams, device: Device) -> Pipeline:
    own_qk, own_ov, qk, ov, terms = range(5)
    sizes = [tuning.bytes_of(source) for source in sources]
    room = device.shared_memory - (query_gradient.exchange_bytes(cfg) if cfg.adds_dq else 0)
    return tuning.fitted(cfg, sizes, (1, 1, 2, 1, 2), [ov, own_qk, own_ov, qk, ov, terms], box_bytes(cfg.widths), room)
