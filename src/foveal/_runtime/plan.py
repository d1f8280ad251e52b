"""Launch plans: the allocations and launches of a call, worked out once for each problem and then replayed.

Host code that fills in a plan sees shapes and strides but no addresses, and may be as leisurely as it likes.
A replay only allocates, patches addresses into argument lists and launches.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .arguments import Buffer, Description, contiguous_strides, describe
from .device import Device, device_of

if TYPE_CHECKING:
    from .compiler import Binary
    from .signature import Signature

PLANS_KEPT = 1024
_GUARDS: Any = torch._C._dynamo.guards


class KernelCompileError(RuntimeError):
    """The installed Triton could not compile a kernel, or the kernel does not fit the device."""


class KernelTooLargeError(KernelCompileError):
    """A kernel needs more shared memory than the device has."""


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, int, int]
    arguments: dict[str, Any]  # in the order of the kernel's parameters
    options: dict[str, Any]  # num_warps and the like, and `unpipelined`: see assembler.py

    @functools.cached_property
    def bound(self) -> tuple["Signature", list[tuple[str, Any]]]:
        """Its `signature_of`, which both the compiler and the launcher need."""
        from .signature import signature_of

        return signature_of(self)


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Plan:
    def __init__(self, device: Device, meanwhile: Callable[[], object] | None = None) -> None:
        """`meanwhile` may compile what will be needed next, while this plan waits for its own kernels."""
        self.device = device
        self._meanwhile = meanwhile
        self.launches: list[Launch] = []
        self._inputs = 0
        self._allocations: list[Allocation] = []
        self._gpu = device.torch_device.index
        self._pick_results = _picker(None)
        self._launchers: list[Callable[[list[int], int], None]] | None = None

    def input(self, description: Description) -> Buffer:
        """Stand in for the next tensor that a run is given. Inputs come before allocations."""
        shape, strides, dtype, aligned = description
        self._inputs += 1
        return Buffer(self._inputs - 1, tuple(shape), strides, dtype, aligned)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        allocation = Allocation(tuple(shape), contiguous_strides(tuple(shape)), dtype)
        self._allocations.append(allocation)
        return Buffer(self._inputs + len(self._allocations) - 1, *allocation)

    def launch(self, kernel: Any, grid: Sequence[int], *args: Any, **named: Any) -> None:
        """As `kernel[grid](*args, **named)`. An empty grid launches nothing."""
        x, y, z = (*grid, 1, 1)[:3]
        if x and y and z:
            by_name = kernel.arg_names[len(args) :]
            arguments = dict(zip(kernel.arg_names, (*args, *(named.pop(name) for name in by_name)), strict=True))
            self.launches.append(Launch(kernel, (x, y, z), arguments, named))

    def returns(self, results: Buffer | Sequence[Buffer | None] | None) -> "Plan":
        """Name what a run returns: whole inputs or allocations, not views of them."""
        self._pick_results = _picker(results)
        return self

    def compile(self, first: int = 0) -> list["Binary"]:
        """Compile every kernel. This needs no GPU."""
        from .compiler import compile_launches

        return compile_launches(self.launches[first:], self.device, self._meanwhile)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Compile what is planned within, and take it out again if that raises."""
        launches, allocations = len(self.launches), len(self._allocations)
        try:
            yield
            if not self.device.interpreted:
                self.compile(launches)
        except KernelCompileError:
            del self.launches[launches:], self._allocations[allocations:]
            raise

    def load(self) -> None:
        """Make the kernels ready to launch, or raise KernelCompileError."""
        if self._launchers is None and not self.device.interpreted:
            from .launcher import Launcher

            compiled = zip(self.launches, self.compile(), strict=True)
            with torch.cuda.device(self.device.torch_device):
                self._launchers = [Launcher(launch, binary, self._gpu).launch for launch, binary in compiled]

    def run(self, inputs: Sequence[torch.Tensor]) -> Any:
        """For a small problem this is most of a call's time, so the usual case calls little else."""
        if self._launchers is None or torch._C._cuda_getDevice() != self._gpu:
            return self._interpret(inputs) if self.device.interpreted else self._run_on_its_gpu(inputs)
        # Inductor's allocator takes a third of the time, but does not fill new memory as determinism asks.
        empty = self._empty_strided if torch._C._get_deterministic_algorithms() else _GUARDS._empty_strided_cuda
        tensors = [*inputs, *itertools.starmap(empty, self._allocations)]
        addresses = [*map(torch.Tensor.data_ptr, tensors)]
        stream = torch._C._cuda_getCurrentRawStream(self._gpu)
        for launch in self._launchers:
            launch(addresses, stream)
        return self._pick_results([*tensors, None])

    def _run_on_its_gpu(self, inputs: Sequence[torch.Tensor]) -> Any:
        self.load()
        with torch.cuda.device(self._gpu):
            return self.run(inputs)

    def _interpret(self, inputs: Sequence[torch.Tensor]) -> Any:
        from .launcher import interpret

        tensors = [*inputs, *itertools.starmap(self._empty_strided, self._allocations)]
        for launch in self.launches:
            interpret(launch, tensors)
        return self._pick_results([*tensors, None])

    def _empty_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device.torch_device)


def _picker(results: Buffer | Sequence[Buffer | None] | None) -> Callable[[list[Any]], Any]:
    """Of the results from a run's tensors, which end with None."""
    if results is None or isinstance(results, Buffer):
        return operator.itemgetter(-1 if results is None else results.slot)
    slots = [-1 if result is None else result.slot for result in results]
    return operator.itemgetter(*slots) if len(slots) > 1 else lambda tensors: tuple(tensors[slot] for slot in slots)


class _Described(NamedTuple):
    description: Description


class planned:
    """Turn `fill(plan, *args) -> buffers` into a function of tensors, with one plan kept for each problem.

    Tensors, also inside tuples and lists, reach `fill` as buffers. Other arguments must be hashable.
    """

    def __init__(self, fill: Callable[..., Any]) -> None:
        self._fill = fill
        self._kept = functools.lru_cache(PLANS_KEPT)(lambda place, key: self._make(device_of(place), key))

    def __call__(self, *args: Any) -> Any:
        tensors: list[torch.Tensor] = []
        key = _describe_all(args, tensors)
        return self._kept(tensors[0].device, key).run(tensors)

    def plan(self, device: Device, *args: Any) -> Plan:
        """The plan that these arguments, which may be meta tensors, would get on `device`."""
        return self._make(device, _describe_all(args, []))

    def _make(self, device: Device, key: tuple[Any, ...]) -> Plan:
        plan = Plan(device)
        return plan.returns(self._fill(plan, *_buffers(plan, key)))


def rebuilt(like: Sequence[Any], items: Iterator[Any] | list[Any]) -> tuple[Any, ...]:
    return like._make(items) if hasattr(like, "_make") else tuple(items)


def _describe_all(args: Sequence[Any], tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    key: list[Any] = []
    for arg in args:
        if isinstance(arg, torch.Tensor):
            tensors.append(arg)
            key.append(_Described(describe(arg)))
        else:
            key.append(_describe_all(arg, tensors) if isinstance(arg, (tuple, list)) else arg)
    return rebuilt(args, key)


def _buffers(plan: Plan, key: Any) -> Any:
    if isinstance(key, _Described):
        return plan.input(key.description)
    return rebuilt(key, (_buffers(plan, item) for item in key)) if isinstance(key, tuple) else key
