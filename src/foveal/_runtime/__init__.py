"""What every operator family stands on: device facts, launch plans and operator registration.

Nothing here imports Triton until a kernel is launched.
"""

from .arguments import Buffer, Divisible, Int64, Stride, TensorMap, cdiv, dense, describe, next_power_of_2
from .device import Device, device_of, triton_unsupported_reasons, triton_version
from .operator import Operator, autocast_inputs, is_transformed, needs_dispatcher, recogniser, tf32_allowed
from .plan import PLANS_KEPT, KernelCompileError, KernelTooLargeError, Plan, planned

__all__ = [
    "PLANS_KEPT",
    "Buffer",
    "Device",
    "Divisible",
    "Int64",
    "KernelCompileError",
    "KernelTooLargeError",
    "Operator",
    "Plan",
    "Stride",
    "TensorMap",
    "autocast_inputs",
    "cdiv",
    "dense",
    "describe",
    "device_of",
    "is_transformed",
    "needs_dispatcher",
    "next_power_of_2",
    "planned",
    "recogniser",
    "tf32_allowed",
    "triton_unsupported_reasons",
    "triton_version",
]
