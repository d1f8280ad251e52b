"""Every private name of Triton's compiler that foveal uses: to give it a kernel's source, and to choose its ptxas.

Triton ships two releases of ptxas, and the one that it would use does not suit every kernel:

| ptxas | Fault |
|---|---|
| Before 12.9, for sm_90 | In a loop that is not pipelined, it can use an MMA's descriptor before it has worked it out |
| From 13.0 on | It spills in the main loops of the warp-specialised kernels |
"""

import ast
import contextlib
import contextvars
import functools
import gc
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import triton

from .private import find, required, warn_of_missing
from .signature import Path, Signature, as_constant

_NVIDIA = "triton.backends.nvidia.compiler"
_USUAL_PTXAS = "Triton's usual ptxas assembles every kernel, and some may be slower"
_OLDEST_PTXAS = (12, 8)

_chosen_tool: contextvars.ContextVar[Any] = contextvars.ContextVar("ptxas", default=None)
# Triton's front end holds the GIL. Taking turns lets the first kernel reach its native stages sooner.
_front_end = threading.Lock()
_hashed: set[Any] = set()


class Ptxas(NamedTuple):
    tool: Any  # Triton's record of its path and its version
    ptx_version: int | None = None  # unless it is Triton's own choice; it also sets the key in Triton's cache apart

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, self.tool.version.split(".")))


def compile_kernel(kernel: Any, signature: Signature, options: dict[str, Any], capability: int) -> Any:
    """Return Triton's compiled kernel, with one more attribute: the `ptxas` that assembled it, or None if unknown."""
    options = dict(options)
    ptxas = ptxas_for(capability, options.pop("unpipelined", False), kernel.is_gluon())
    source = source_of(kernel, signature)
    target = required("triton.backends.compiler:GPUTarget")("cuda", capability, 32)
    with _assembling_with(ptxas, target) as more, _in_turn(source):
        _hash_callees_first(kernel)
        binary = triton.compile(source, target=target, options=options | more)
    binary.ptxas = ptxas
    return binary


def ptxas_for(capability: int, unpipelined: bool = False, warp_specialised: bool = False) -> Ptxas | None:
    """Choose Triton's usual ptxas, unless only its other one suits the kernel. Return None if Triton does not tell."""

    def suits(ptxas: Ptxas) -> bool:
        miscompiles = unpipelined and capability == 90 and ptxas.version < (12, 9)
        return ptxas.version >= _OLDEST_PTXAS and not miscompiles and not (warp_specialised and ptxas.version >= (13,))

    for name in "get_ptxas", "ptx_get_version":
        if find(f"{_NVIDIA}:{name}") is None:
            warn_of_missing(f"{_NVIDIA}:{name}", _USUAL_PTXAS)
            return None
    usual_for, ptx_version_of = find(f"{_NVIDIA}:get_ptxas"), find(f"{_NVIDIA}:ptx_get_version")
    usual = Ptxas(usual_for(capability))
    if not suits(usual):
        for tool in map(usual_for, (80, 100)):  # Triton has one for the oldest cards, and one for the newest.
            if suits(other := Ptxas(tool, min(ptx_version_of(one.version) for one in (tool, usual.tool)))):
                return other
    return usual


@contextlib.contextmanager
def _assembling_with(ptxas: Ptxas | None, target: Any) -> Iterator[dict[str, Any]]:
    """Have this thread's compilation use a ptxas, if it is also given the options that this yields."""
    if ptxas is None or ptxas.ptx_version is None:
        yield {}
        return
    required("triton.compiler:make_backend")(target).hash()  # This is cached, and must name the usual ptxas.
    _let_threads_choose()
    token = _chosen_tool.set(ptxas.tool)
    try:
        yield {"ptx_version": ptxas.ptx_version}
    finally:
        _chosen_tool.reset(token)


@functools.cache
def _let_threads_choose() -> None:
    """Wrap Triton's look-up of ptxas. Its own setting holds for all threads, and goes into the environment."""
    usual_for = find(f"{_NVIDIA}:get_ptxas")
    find(_NVIDIA).get_ptxas = lambda *args, **kwargs: _chosen_tool.get() or usual_for(*args, **kwargs)


def _hash_callees_first(function: Any) -> None:
    """Make a kernel's key in Triton's cache the same in every process.

    Triton 3.6 counts a callee's constants only if it has hashed that callee before. So the key would depend on the
    kernels that the process compiled earlier, and a warm cache would miss.
    """
    if not hasattr(function, "parse") or function.fn in _hashed:
        return
    _hashed.add(function.fn)
    for node in ast.walk(function.parse()):
        owner = node.value if isinstance(node, ast.Attribute) else node
        found = function.fn.__globals__.get(owner.id) if isinstance(owner, ast.Name) else None
        is_member = isinstance(node, ast.Attribute) and isinstance(found, ModuleType)
        _hash_callees_first(getattr(found, node.attr, None) if is_member else found)  # type: ignore[attr-defined]
    hash(function)


@contextlib.contextmanager
def _in_turn(source: Any) -> Iterator[None]:
    """Hold the front end until the source has become IR, or, if Triton does not say when that is, to the end."""
    with contextlib.ExitStack() as turn:
        if make_ir := getattr(source, "make_ir", None):

            def make_ir_and_leave(*args: Any, **kwargs: Any) -> Any:
                with turn:
                    return make_ir(*args, **kwargs)

            source.make_ir = make_ir_and_leave
        turn.enter_context(_front_end)
        if gc.isenabled():  # The front end's many objects would set off full collections.
            gc.disable()
            turn.callback(gc.enable)
        yield


class _Constants(dict[Path, Any]):
    """The constants of a source, which deny that a nested path is among them.

    Triton 3.6 fills in what it knows to be constant last, when the tuples around it already have their types. It asks
    only there whether a path is a constant, so the denial has nested constants filled in at their turn.
    """

    def __contains__(self, path: Any) -> bool:
        return len(path) == 1 and super().__contains__(path)


def source_of(kernel: Any, signature: Signature) -> Any:
    path = "triton.experimental.gluon._runtime:GluonASTSource" if kernel.is_gluon() else "triton.compiler:ASTSource"
    source = required(path)(
        kernel,
        dict(zip(kernel.arg_names, signature.types, strict=True)),
        {path: as_constant(value) for path, value in signature.constants},
        {path: [["tt.divisibility", divisor]] for path, divisor in signature.divisors},
    )
    source.constants = _Constants(source.constants)
    return source
