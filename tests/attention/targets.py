"""The backends under test, and the devices that they run on here."""

import contextlib
import importlib.util
import os
from typing import NamedTuple

import pytest
import torch

import foveal
from foveal._runtime import device_of
from foveal.testing import assert_attention_accurate, random_qkv

FULL = os.environ.get("FOVEAL_TEST_FULL") == "1"
HAS_GPU = torch.cuda.is_available()
CAPABILITY = device_of(torch.device("cuda")).capability if HAS_GPU else 90  # FOVEAL_CARD changes it
FP8 = torch.float8_e4m3fn


def _suits_hopper(tensor):
    """This is judged apart from the backend's own reasons, so that a wrong one fails a test and does not skip it."""
    steps = tensor.storage_offset(), *tensor.stride()[:-1], tensor.shape[-1]
    return tensor.itemsize <= 2 and tensor.stride(-1) == 1 and all(n * tensor.itemsize % 16 == 0 for n in steps)


def _suits_ampere(k, v, options):
    fits = max(k.shape[-1], v.shape[-1]) * k.itemsize <= 512 and k.itemsize in (2, 4)
    serves = isinstance(options.get("sequences"), foveal.Paged) or options.get("batch_invariant")
    return fits and not serves and all(factor is None for factor in options.get("descale") or ())


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def interpreted(self):
        return self.backend != "torch" and self.device == "cpu"

    @property
    def half(self):
        """Sixteen bits. Triton's interpreter multiplies bf16 wrongly."""
        return torch.float16 if self.interpreted else torch.bfloat16

    @property
    def name(self):
        if self.interpreted:
            return "interpreter" if self.backend == "triton" else f"{self.backend}_interpreter"
        return f"{self.backend}_{self.device}"

    @property
    def marks(self):
        marks = [pytest.mark.gpu] if self.device == "cuda" else []
        if self.backend not in ("torch", "sdpa") and importlib.util.find_spec("triton") is None:
            marks.append(pytest.mark.skip(reason="needs Triton"))
        if self.backend == "hopper" and CAPABILITY != 90:
            marks.append(pytest.mark.skip(reason="needs a Hopper GPU"))
        if self.interpreted and HAS_GPU:
            marks.append(pytest.mark.skip(reason="the interpreter is off where there is a GPU"))
        return marks

    def attention(self, q, k, v, **options):
        """`foveal.attention` on this backend. A Gluon backend may decline only what it is known to."""
        if self.backend == "ampere" and not _suits_ampere(k, v, options):
            pytest.skip(f"ampere {foveal.explain(q, k, v, **options).reasons['ampere'][0]}")
        if self == TRITON and q.dtype == FP8 and CAPABILITY < 89:
            pytest.skip("needs a GPU with fp8")
        if self.backend == "hopper" and not all(map(_suits_hopper, (q, k, v))):
            if reasons := foveal.explain(q, k, v, **options).reasons["hopper"]:
                pytest.skip(f"hopper {reasons[0]}")
        return foveal.attention(q, k, v, backend=self.backend, **options)

    def check(self, q, k, v, **options):
        with poisoned_allocations():
            assert_attention_accurate(self.attention, q, k, v, **{"deterministic": False, **options})

    def qkv(self, batch, queries, keys, heads, dim=64, *, dtype=None, **shape):
        return random_qkv(batch, queries, keys, heads, dim, dtype=dtype or self.half, device=self.device, **shape)

    def integers(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


CPU, INTERPRETER = Target("torch", "cpu"), Target("triton", "cpu")
TORCH, TRITON, HOPPER = Target("torch", "cuda"), Target("triton", "cuda"), Target("hopper", "cuda")
AMPERE, AMPERE_INTERPRETER = Target("ampere", "cuda"), Target("ampere", "cpu")
SHORT, SHORT_INTERPRETER = Target("short", "cuda"), Target("short", "cpu")
GLUON = HOPPER if CAPABILITY == 90 else AMPERE  # the card's own
KERNELS = (TRITON, GLUON)
SERVING = (TRITON, HOPPER)  # those that take pages and fp8
EVERY = (CPU, INTERPRETER, TORCH, *KERNELS)

alone = pytest.mark.xdist_group("gigabytes")  # Such tests would together exhaust the GPU's memory.


def on(*targets):
    """Run a test with each of these as its argument `target`."""
    return pytest.mark.parametrize("target", [pytest.param(t, id=t.name, marks=t.marks) for t in targets])


@contextlib.contextmanager
def poisoned_allocations():
    """Within, `torch.empty` holds NaN, or the largest integer. PyTorch offers that as part of determinism."""
    before, warned = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function would import the compiler
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before, warn_only=warned)


def same_bits(a, b):
    """As `torch.equal`, but NaN equals NaN."""
    a_bytes, b_bytes = (t.detach().flatten().clone(memory_format=torch.contiguous_format) for t in (a, b))
    return a.shape == b.shape and torch.equal(a_bytes.view(torch.uint8), b_bytes.view(torch.uint8))


def with_gradients(function, *inputs, dout=None, **options):
    """The output, followed by the gradient of each input."""
    leaves = [t.detach().requires_grad_() for t in inputs]
    out = function(*leaves, **options)
    if dout is None:
        dout = torch.arange(out.numel(), device=out.device).sin().view(out.shape).to(out.dtype)
    return out.detach(), *torch.autograd.grad(out, leaves, dout)
