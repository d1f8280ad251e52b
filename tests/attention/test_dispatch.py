"""Which backend runs, what is said of the others, and how seldom kernels are compiled."""

import subprocess
import sys
import warnings

import pytest
import torch

import foveal
from foveal._attention import dispatch
from foveal._attention.options import normalise
from foveal._runtime import KernelCompileError
from foveal.testing import assert_attention_accurate

from .targets import CPU, HOPPER, INTERPRETER, KERNELS, TRITON, on, with_gradients

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, foveal
q = torch.randn(1, 5, 2, 8, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
foveal.attention(q, q, q, causal=True).sum().backward()
assert "torch._dynamo" not in sys.modules
print(foveal.explain(q, q, q))
"""


def test_without_triton():
    done = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "triton: needs Triton" in done.stdout and "torch: runs this call" in done.stdout


def test_a_named_backend_runs_or_raises_what_explain_says():
    inputs = CPU.qkv(1, 5, 7, 2)
    assert foveal.explain(*inputs, causal=True, return_lse=True).backend == "torch"
    explanation = foveal.explain(*inputs, backend="hopper")
    assert explanation.backend is None and not explanation.reasons["torch"]
    with pytest.raises(ValueError, match="backend 'hopper' cannot run") as refusal:
        foveal.attention(*inputs, backend="hopper")
    assert all(reason in str(refusal.value) for reason in explanation.reasons["hopper"])


def test_explain_checks_its_arguments():
    inputs = CPU.qkv(1, 5, 7, 2)
    with pytest.raises(ValueError, match="chunk must be at least 1"):
        foveal.explain(*inputs, chunk=0)
    with pytest.raises(TypeError, match="casual"):
        foveal.explain(*inputs, casual=True)


@on(HOPPER)
@pytest.mark.parametrize(
    ("queries", "dim", "dtype", "backend"),
    [
        (512, 128, torch.bfloat16, "hopper"),
        (1, 128, torch.bfloat16, "triton"),
        (512, 111, torch.float16, "triton"),
        (512, 512, torch.float16, "hopper"),
        (512, 576, torch.float16, "triton"),
        (512, 128, torch.float32, "triton"),
        (512, 640, torch.float16, "sdpa"),
        (512, 128, torch.float64, "torch"),
    ],
)
def test_the_fastest_backend_that_can_is_chosen(target, queries, dim, dtype, backend):
    assert foveal.explain(*target.qkv(2, queries, 512, 4, dim, dtype=dtype)).backend == backend


@on(HOPPER)
@pytest.mark.parametrize("option", ["mask", "bias"])
def test_wide_fp32_heads_with_a_square_mask_or_bias_run_on_mma_sync(target, option):
    q, k, v = target.qkv(2, 301, 301, 4, 128, dtype=torch.float32)
    grid = torch.randn(1, 4, 301, 301, device=q.device)
    options = {option: grid if option == "bias" else grid > -1}
    assert foveal.explain(q, k, v, **options).backend == "ampere"
    assert_attention_accurate(foveal.attention, q, k, v + 1, **options)


@on(HOPPER)
def test_dense_decoding_takes_a_work_table_only_where_a_wave_would_be_part_empty(target):
    wave = torch.cuda.get_device_properties(target.device).multi_processor_count // 2
    for batch, backend in (wave // 3, "triton"), (wave, "triton"), (wave + 1, "hopper"), (2 * wave - 1, "triton"):
        q, k, v = target.qkv(batch, 2, 700, 8, 128, kv_heads=2)
        assert foveal.explain(q, k, v).backend == backend
        assert_attention_accurate(foveal.attention, q, k, v + 1, causal=True)


def test_deterministic_follows_pytorch_unless_given(monkeypatch):
    inputs = CPU.qkv(1, 5, 7, 2)
    assert not normalise(*inputs)[1].deterministic
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert normalise(*inputs)[1].deterministic
    assert not normalise(*inputs, deterministic=False)[1].deterministic


@on(HOPPER)
def test_if_the_hopper_kernels_do_not_compile_the_portable_ones_run(target, monkeypatch):
    from foveal._attention.backends.hopper import plans

    def fail(*_):
        raise KernelCompileError("this Triton is too new")

    monkeypatch.setattr(plans, "forward", fail)
    monkeypatch.setattr(plans, "backward", fail)
    dispatch._warn_of_fallback.cache_clear()
    inputs = target.qkv(3, 211, 223, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = with_gradients(foveal.attention, *inputs, causal=True)
    assert sum("hopper kernels" in str(warning.message) for warning in caught) == 1
    assert all(map(torch.equal, found, with_gradients(TRITON.attention, *inputs, causal=True)))
    with pytest.raises(KernelCompileError, match="too new"):
        foveal.attention(*inputs, backend="hopper")


@on(INTERPRETER, TRITON)
@pytest.mark.parametrize("broken", ["forward", "backward"])
def test_a_pass_that_does_not_compile_goes_to_the_fallback(target, broken, monkeypatch):
    """The other pass stays, so the two backends must agree on the row statistics."""
    from foveal._attention.backends.triton import plans

    def fail(*_):
        raise KernelCompileError("too large for this card")

    monkeypatch.setattr(plans, broken, fail)
    monkeypatch.setattr(dispatch, "_named_backend", lambda *_: "triton")
    dispatch._warn_of_fallback.cache_clear()
    with pytest.warns(RuntimeWarning, match="cannot compile foveal's triton kernels"):
        assert_attention_accurate(foveal.attention, *target.qkv(1, 70, 50, 2), causal=True, softcap=20.0)


@on(*KERNELS)
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_new_lengths_compile_nothing_new(target, packed):
    from foveal._runtime.compiler import compilations

    # Every dim shares the kernel that resets the counters, so an earlier test may or may not have compiled it.
    with_gradients(target.attention, *target.qkv(1, 700, 700, 2, 32), causal=True)
    counts = []
    for n in range(200):
        q, k, v = target.qkv(1 if packed else 1 + n % 3, 400 + 7 * n, 65 + 11 * n, 2)
        if packed:
            layout = foveal.Packed(*(target.integers(*range(n % 5 + 1), t.shape[1]) for t in (q, k)))
            with_gradients(target.attention, q[0], k[0], v[0], causal=True, sequences=layout)
        else:
            with_gradients(target.attention, q, k, v, causal=True)
        counts.append(compilations())
    assert counts[-1] - counts[0] <= 5  # two more shapes of the forward kernel, and the three that sum dQ by keys


@on(TRITON)
def test_a_growing_cache_compiles_nothing_new(target):
    from foveal._runtime.compiler import compilations

    q, k, v = target.qkv(2, 1, 20_000, 4, kv_heads=2)
    before = compilations()
    for length in range(5, 20_000, 99):
        target.attention(q, k[:, :length], v[:, :length])
    assert compilations() - before <= 6
