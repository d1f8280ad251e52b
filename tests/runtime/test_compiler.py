"""Kernels are compiled side by side, and each once. Triton's compiler is replaced by one that only keeps time."""

import gc
import itertools
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")

import triton

from foveal._runtime import KernelCompileError, compiler, triton_internals
from foveal._runtime.arguments import Launch
from foveal._runtime.signature import BoundLaunch
from tests.compile.cards import CARDS

BINARY = SimpleNamespace(metadata=SimpleNamespace(shared=0))


@pytest.fixture
def compiling(monkeypatch):
    """Call it with what is to stand in for a compilation."""

    def replace(function):
        monkeypatch.setattr(compiler, "_compile", lambda kernel, *_: function(kernel.fn) or BINARY)

    monkeypatch.setattr(compiler, "_entries", {})
    return replace


def launches(*names):
    return [BoundLaunch(Launch(SimpleNamespace(fn=name), (1, 1, 1), {}, {}), None, []) for name in names]


def kernel(name, needs_another_ptxas):
    function = SimpleNamespace(fn=name, __name__=name, is_gluon=lambda: needs_another_ptxas)
    return BoundLaunch(Launch(function, (1, 1, 1), {}, {"unpipelined": needs_another_ptxas}), None, [])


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


def test_a_cache_that_cannot_be_written_is_named_and_tried_again(monkeypatch):
    def refuse(*_, **__):
        raise OSError(28, "No space left on device")

    launch = [kernel("a", False)]
    monkeypatch.setattr(compiler, "_entries", {})
    monkeypatch.setattr(triton_internals, "source_of", lambda *_: SimpleNamespace(make_ir=None))
    monkeypatch.setattr(triton, "compile", refuse)
    with pytest.raises(OSError, match=r"No space left on device.*TRITON_CACHE_DIR"):
        compiler.compile_launches(launch, CARDS[80])
    monkeypatch.setattr(triton, "compile", lambda *_, **__: BINARY)
    assert compiler.compile_launches(launch, CARDS[80]) == [BINARY]


def test_overlapping_compilations_each_get_their_ptxas_and_no_other_thread_sees_it(monkeypatch):
    from triton.backends.nvidia import compiler as nvidia

    usual, environment, seen = nvidia.get_ptxas(90).version, dict(os.environ), {}
    all_started = threading.Barrier(3, timeout=30)

    def look(name, options=()):
        all_started.wait()
        seen[name] = nvidia.get_ptxas(90).version, "ptx_version" in options, dict(os.environ) == environment
        all_started.wait()
        return BINARY

    monkeypatch.setattr(compiler, "_entries", {})
    monkeypatch.setattr(triton_internals, "source_of", lambda kernel, _: SimpleNamespace(name=kernel.fn, make_ir=str))
    monkeypatch.setattr(
        triton, "compile", lambda source, target, options: source.make_ir() or look(source.name, options)
    )
    compiler.compile_launches([kernel("plain", False), kernel("special", True)], CARDS[90], lambda: look("other"))
    swapped = usual != "12.9"  # Then the option gives the kernel a key of its own in Triton's cache.
    assert seen == {"plain": (usual, False, True), "other": (usual, False, True), "special": ("12.9", swapped, True)}


@pytest.mark.parametrize(
    ("shipped", "first_card_of_the_second", "unpipelined", "warp_specialised"),
    [
        (("12.8", "12.9"), 100, ("12.9", 87), ("12.8", None)),  # Triton 3.6
        (("12.9", "13.4"), 90, ("13.4", None), ("12.9", 88)),  # Triton 3.9
        (("12.10", "13.5"), 90, ("13.5", None), ("12.10", 89)),
        (("13.1", "14.0"), 90, ("14.0", None), ("14.0", None)),
    ],
)
def test_ptxas_is_chosen_by_its_version(shipped, first_card_of_the_second, unpipelined, warp_specialised, monkeypatch):
    def get_ptxas(capability):
        return SimpleNamespace(version=shipped[capability >= first_card_of_the_second])

    find = triton_internals.find
    monkeypatch.setattr(triton_internals, "find", lambda path: get_ptxas if path.endswith("get_ptxas") else find(path))
    chosen = triton_internals.ptxas_for(90, unpipelined=True), triton_internals.ptxas_for(90, warp_specialised=True)
    assert [(ptxas.tool.version, ptxas.ptx_version) for ptxas in chosen] == [unpipelined, warp_specialised]
    assert triton_internals.ptxas_for(80, unpipelined=True) == (get_ptxas(80), None)


def test_every_kernel_has_a_key_in_tritons_cache():
    """If working out a key raises, Triton keeps a placeholder, under which a second attempt finds stale code."""
    code = """
import importlib, pkgutil, foveal, triton
names = [module.name for module in pkgutil.walk_packages(foveal.__path__, "foveal.")
         if module.name.split(".")[1] in ("_attention", "_merge", "_softmax", "sparse")]
found = [value for name in names for value in vars(importlib.import_module(name)).values()]
print(len({kernel.cache_key for kernel in found if isinstance(kernel, triton.JITFunction)}))
"""
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert int(done.stdout) > 200


class _Interrupter:
    """Raises KeyboardInterrupt in this thread at the runtime's nth line, as Ctrl-C may."""

    def __init__(self, line):
        self.lines_left = line

    def __call__(self, frame, event, _):
        if not any(part in frame.f_code.co_filename for part in ("_runtime", "contextlib")):
            return None
        self.lines_left -= event == "line"
        if self.lines_left < 0:
            raise KeyboardInterrupt
        return self


def test_ctrl_c_at_any_moment_leaves_the_next_compilation_free_to_run(monkeypatch):
    monkeypatch.setattr(triton_internals, "source_of", lambda *_: SimpleNamespace(make_ir=lambda: BINARY))
    monkeypatch.setattr(triton, "compile", lambda source, **_: source.make_ir())
    wanted, interrupts = [kernel("a", True), kernel("b", False)], []
    for line in itertools.count():
        monkeypatch.setattr(compiler, "_entries", {})
        tracer = sys.gettrace()
        try:
            sys.settrace(_Interrupter(line))
            compiler.compile_launches(wanted[:1], CARDS[90])
            break
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)  # A prompt keeps it too, and with it every frame.
        finally:
            sys.settrace(tracer)
        again = threading.Thread(target=compiler.compile_launches, args=(wanted, CARDS[90]), daemon=True)
        again.start()
        again.join(20)
        assert not again.is_alive(), f"it hangs after an interrupt at line {line}"
        assert all(entry.binary is BINARY for entry in compiler._entries.values()) and gc.isenabled()
    assert len(interrupts) > 10


def test_a_key_in_the_cache_does_not_depend_on_the_kernels_before_it():
    program = """if True:
        import sys
        from foveal._attention.backends.triton import backward, forward
        from foveal._runtime.triton_internals import _hash_callees_first
        for kernel in [backward.attention_backward, forward.attention_forward][int(sys.argv[1]):]:
            _hash_callees_first(kernel)
            key = kernel.cache_key
        print(key)"""
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    after_another, alone = (subprocess.check_output([sys.executable, "-c", program, n], env=env) for n in "01")
    assert after_another == alone
