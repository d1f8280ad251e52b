"""The launches of the portable backend."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ...._runtime import Buffer, Device, KernelTooLargeError, Plan
from ...._runtime.pdl import supports_pdl
from ...kernels import describe
from ...kernels.bias_gradient import plan_bias_gradient
from ...kernels.describe import view
from ...kernels.outside import plan_clearing
from ...kernels.records import Config
from ...kernels.survey import plan_survey
from ...kernels.terms import plan_terms
from ...problem import FP8, Gradients, Incoming, Operands, Options, Result, decoding_rows
from . import decoding, tuning
from .backward import attention_backward
from .forward import attention_forward
from .tuning import Tiling


def forward(plan: Plan, operands: Operands, options: Options, keep_stats: bool, tf32: bool) -> Result:
    device, problem = plan.device, describe.problem_of(operands, options)
    base = _config(operands, options, device, tf32)
    result, outputs = describe.allocate_result(plan, operands, keep_stats)
    plan_clearing(plan, problem, result.out, outputs=outputs)
    rows = decoding_rows(operands, options)
    if rows:
        base = replace(base, pack=problem.group, fused_exp=False)

    def launch(tiling: Tiling) -> None:
        cfg = replace(base, own=tiling.own, step=tiling.step)
        schedule = describe.tuned_schedule(operands, options, device, cfg, cfg.pack)
        survey = plan_survey(plan, operands, problem, schedule, cfg)
        partials = decoding.allocate_partials(plan, operands, options, schedule.total, cfg) if rows else None
        overlap = rows > 0 and supports_pdl(device)
        inputs, results = map(view, operands[:3]), (view(result.out), outputs)
        plan.launch(
            attention_forward, (schedule.total, partials.splits if partials else 1), *inputs, *results, partials,
            problem, schedule, survey, cfg, overlap,
            launch_pdl=overlap, **_options(tiling, *operands[:3]),
        )  # fmt: skip
        if partials is not None:
            decoding.plan_combining(plan, partials, *results, problem, schedule, cfg)

    best = decoding.tiling_of(operands, base, rows) if rows else tuning.from_table(tuning.FORWARD, operands, base)
    _launch_fitting(plan, launch, best, 32 if operands.q.dtype == FP8 else 16)
    return result


def backward(
    plan: Plan, operands: Operands, options: Options, incoming: Incoming, bias_grad: bool, tf32: bool
) -> Gradients:
    device, problem = plan.device, describe.problem_of(operands, options, backward=True)
    base = _config(operands, options, device, tf32)
    terms, dsink = plan_terms(plan, operands, incoming, problem, base)
    key_tiling = tuning.from_table(tuning.BY_KEYS, operands, base)
    fold = describe.key_fold(operands, device, replace(base, own=key_tiling.own, by_keys=True))
    dq = plan.empty(operands.q.shape, operands.q.dtype)
    dk, dv = describe.allocate_key_gradients(plan, operands, fold)
    plan_clearing(plan, problem, dq)
    plan_clearing(plan, problem, dk, dv, keys=True)
    query_side, key_side = (view(operands.q), view(incoming.dout)), (view(operands.k), view(operands.v))

    def run_pass(best: Tiling, by_keys: bool, gradient: Buffer | None, dv: Buffer | None) -> None:
        def launch(tiling: Tiling) -> None:
            cfg = replace(base, own=tiling.own, step=tiling.step, by_keys=by_keys)
            schedule = describe.tuned_schedule(operands, options, device, cfg, fold if by_keys else 1)
            survey = plan_survey(plan, operands, problem, schedule, cfg)
            sides = (key_side, query_side) if by_keys else (query_side, key_side)
            plan.launch(
                attention_backward, (schedule.total,), *sides, terms, gradient and view(gradient), dv and view(dv),
                problem, schedule, survey, cfg, **_options(tiling, *operands[:3], incoming.dout),
            )  # fmt: skip

        _launch_fitting(plan, launch, best, 16)

    run_pass(tuning.from_table(tuning.BY_QUERIES, operands, base), False, dq, None)
    if base.widest * operands.q.dtype.itemsize <= 256:
        run_pass(key_tiling, True, dk, dv)
    else:  # the two sums do not fit in the registers together
        run_pass(key_tiling, True, dk, None)
        run_pass(tuning.from_table(tuning.FORWARD, operands, base), True, None, dv)
    dbias = plan_bias_gradient(plan, operands, incoming, terms, problem, base) if bias_grad else None
    return Gradients(dq, dk, dv, dbias, dsink)


def _config(operands: Operands, options: Options, device: Device, tf32: bool) -> Config:
    split_products = operands.q.dtype == torch.float32 and not device.interpreted
    precision = ("tf32" if tf32 else tuning.FP32_PRODUCTS) if split_products else "ieee"
    return describe.config_of(operands, options, device, 32, precision)


def _options(tiling: Tiling, *tensors: Buffer) -> dict[str, int]:
    """Only 16-bit tiles that can be copied asynchronously go straight to the tensor cores."""
    direct = tiling.stages > 1 and all(t.dtype.itemsize == 2 and t.has_aligned_rows for t in tensors)
    return {"num_warps": tiling.warps, "num_stages": tiling.stages, "unpipelined": not direct}


def _launch_fitting(plan: Plan, launch: Callable[[Tiling], None], tiling: Tiling, least_step: int) -> None:
    """Only the compiler knows how much shared memory a kernel takes, so shrink the tiles until it accepts."""
    while True:
        try:
            with plan.attempt():
                return launch(tiling)
        except KernelTooLargeError:
            if (next_tiling := tuning.smaller(tiling, least_step)) is None:
                raise
            tiling = next_tiling
