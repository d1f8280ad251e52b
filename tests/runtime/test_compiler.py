"""Kernels are compiled side by side, and each once. Triton's compiler is replaced by one that only keeps time."""

import threading
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")

import triton

import foveal
from foveal._attention import dispatch
from foveal._attention.api import normalised
from foveal._runtime import KernelCompileError, Plan, assembler, compiler, signature, triton_version
from foveal._runtime.plan import Launch
from tests.compile.attention import integers, plans_of
from tests.compile.cards import CARDS, meta

BINARY = SimpleNamespace(metadata=SimpleNamespace(shared=0))


@pytest.fixture
def compiling(monkeypatch):
    """Call it with what is to stand in for a compilation."""

    def replace(function):
        monkeypatch.setattr(compiler, "_compile", lambda kernel, *_: function(kernel.fn) or BINARY)

    monkeypatch.setattr(compiler, "_entries", {})
    monkeypatch.setattr(signature, "signature_of", lambda launch: (repr(launch.arguments.get("cfg")), None))
    return replace


def launches(*names):
    return [Launch(SimpleNamespace(fn=name), (1, 1, 1), {}, {}) for name in names]


def test_kernels_and_other_work_overlap(compiling):
    all_started, compiled = threading.Barrier(3, timeout=30), []

    def compile_one(name):
        all_started.wait()
        compiled.append(name)

    compiling(compile_one)
    assert compiler.compile_launches(launches("a", "b", "a"), CARDS[90], lambda: compile_one("c")) == [BINARY] * 3
    assert sorted(compiled) == ["a", "b", "c"]
    compiler.compile_launches(launches("b", "a"), CARDS[90], lambda: compiled.append("nothing to wait for"))
    assert len(compiled) == 3


def test_only_a_kernel_that_is_needed_raises(compiling):
    def fail_on_b(name):
        if name == "b":
            raise KernelCompileError(name)

    compiling(fail_on_b)
    assert compiler.compile_launches(launches("a"), CARDS[90], lambda: fail_on_b("b")) == [BINARY]
    with pytest.raises(KernelCompileError, match="b"):
        compiler.compile_launches(launches("c", "b"), CARDS[90])
    assert not any(thread.name == "foveal-compiler" for thread in threading.enumerate())


def test_without_threads_kernels_are_compiled_in_turn(compiling, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    compiled = []
    compiling(compiled.append)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    compiler.compile_launches(launches("a", "b"), CARDS[90])
    assert compiled == ["a", "b"]


@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize("training", [False, True])
def test_the_backward_pass_is_compiled_with_a_forward_pass_that_trains(compiling, monkeypatch, backend, training):
    compiling(lambda _: None)
    monkeypatch.setattr(dispatch, "device_of", lambda _: CARDS[90])
    monkeypatch.setattr(dispatch, "_plan", dispatch._plan.__wrapped__)
    monkeypatch.setattr(Plan, "load", Plan.compile)
    q, options = meta(4096, 8, 128), {"causal": True, "sequences": foveal.Packed(integers(3))}
    dispatch.forward_plan(*normalised(q, q, q, backend=backend, **options), training)
    before = compiler.compilations()
    for _, plan in plans_of(backend, CARDS[90], q, q, q, **options):
        plan.compile()
    assert (compiler.compilations() == before) == training


@pytest.mark.skipif(triton_version() > (3, 7), reason="later Tritons have one ptxas for Hopper")
def test_overlapping_compilations_each_get_their_ptxas():
    usual, later, seen = triton.knobs.nvidia.ptxas.path, triton.knobs.nvidia.ptxas_blackwell.path, set()

    def work(unpipelined):
        for _ in range(20):
            with assembler.assembler_for(90, unpipelined):
                threading.Event().wait(1e-3)
                seen.add((unpipelined, triton.knobs.nvidia.ptxas.path))

    threads = [threading.Thread(target=work, args=(n % 2 == 1,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {(False, usual), (True, later)} and triton.knobs.nvidia.ptxas.path == usual
