"""Which backend runs a problem, and why not the others."""

import math
from dataclasses import dataclass

from .._runtime import Device
from .backends.hopper import support as hopper
from .backends.triton import support as triton
from .problem import Operands, Options, decoding_rows


@dataclass(frozen=True)
class Explanation:
    """What `foveal.explain` returns.

    Attributes:
        backend: The backend that would run, or None if the one that was named cannot.
        reasons: For each backend, why it cannot run the call. Empty if it can.
    """

    backend: str | None
    reasons: dict[str, tuple[str, ...]]

    def __str__(self) -> str:
        return "\n".join(f"{name}: {self._verdict(name)}" for name in self.reasons)

    def _verdict(self, name: str) -> str:
        if name == self.backend:
            return "runs this call"
        return "; ".join(self.reasons[name]) or f"could run it, but {self.backend or 'another'} is preferred"


def choose(operands: Operands, options: Options, device: Device) -> Explanation:
    """A pure function of the operands' buffers and of the device, which need not be present."""
    reasons = {
        "hopper": tuple(hopper.objections(operands, options, device)),
        "triton": tuple(triton.objections(operands, options, device)),
        "torch": (),
    }
    candidates = [options.backend] if options.backend else _fastest_first(operands, options, device)
    return Explanation(next((name for name in candidates if not reasons[name]), None), reasons)


def required_backend(choice: Explanation, options: Options) -> str:
    """Raises if the backend that was named cannot run."""
    if choice.backend is None:
        reasons = ", and ".join(choice.reasons[options.backend])
        raise ValueError(f"backend {options.backend!r} cannot run this call: it {reasons}")
    return choice.backend


def has_no_scores(operands: Operands) -> bool:
    return 0 in (math.prod(operands.q.shape), math.prod(operands.v.shape), operands.sequences, operands.key_positions)


def _fastest_first(operands: Operands, options: Options, device: Device) -> list[str]:
    if device.torch_device.type != "cuda" or has_no_scores(operands):
        return ["torch"]
    if decoding_rows(operands, options):
        return ["triton", "torch"]
    return ["hopper", "triton", "torch"]
