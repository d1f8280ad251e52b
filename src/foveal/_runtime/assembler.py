"""Which ptxas assembles a kernel.

Where a loop's products are not pipelined, their operands take turns in one place in shared memory. If they differ in
swizzling, ptxas 12.8 can use a descriptor before it has worked it out. Triton 3.6 and 3.7 ship 12.9 too.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from .device import triton_version


class _Choice:
    """Triton's setting is global, so compilations overlap only while they want the same ptxas."""

    def __init__(self) -> None:
        self._idle = threading.Condition()
        self._users, self._later = 0, False
        self._setting = contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self, later: bool) -> Iterator[None]:
        with self._idle:
            self._idle.wait_for(lambda: not self._users or self._later == later)
            if later and not self._users:
                self._choose_later()
            self._users, self._later = self._users + 1, later
        try:
            yield
        finally:
            with self._idle:
                self._users -= 1
                if not self._users:
                    self._setting.close()
                    self._idle.notify_all()

    def _choose_later(self) -> None:
        triton.compiler.make_backend(GPUTarget("cuda", 90, 32)).hash()  # which is cached, and must name the usual one
        self._setting.enter_context(triton.knobs.nvidia.scope())
        triton.knobs.nvidia.ptxas = triton.knobs.nvidia.ptxas_blackwell.path


_choice = _Choice()


@contextlib.contextmanager
def assembler_for(capability: int, unpipelined: bool) -> Iterator[dict[str, Any]]:
    """Within this, Triton uses the right ptxas, if it is also given the options that this yields."""
    later = unpipelined and capability == 90 and triton_version() in ((3, 6), (3, 7))
    with _choice.held(later):
        yield {"ptx_version": 87} if later else {}
