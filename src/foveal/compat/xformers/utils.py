"""Timing without the host's share."""

import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .._registry import refuse_others

__getattr__ = refuse_others(__name__)

_REPLAYS = 10


def do_bench_cudagraph(
    fn: Callable[[], object], rep: float = 20, grad_to_none: Iterable[Tensor] | None = None
) -> float:
    """The milliseconds that a call of `fn` takes, in a CUDA graph of about `rep` milliseconds of them.

    The gradients of `grad_to_none` are dropped before each call. To time a backward pass, call this on the side
    stream that ran the forward pass. With no GPU, the calls are timed as they are.
    """
    leaves = list(grad_to_none) if grad_to_none is not None else []

    def calls(count: int) -> None:
        for _ in range(count):
            for leaf in leaves:
                leaf.grad = None
            fn()

    timed = _timed_in_graph if torch.cuda.is_available() else _timed_on_host
    calls(1)
    count = max(int(rep / timed(lambda: calls(1), 1)), 1)
    return timed(lambda: calls(count), _REPLAYS) / count


def _timed_in_graph(work: Callable[[], None], replays: int) -> float:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    with torch.cuda.graph(graph, stream=None if stream == torch.cuda.default_stream() else stream):
        work()
    graph.replay()  # the first replay also uploads the graph
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(replays):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / replays


def _timed_on_host(work: Callable[[], None], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) * 1e3 / repeats
