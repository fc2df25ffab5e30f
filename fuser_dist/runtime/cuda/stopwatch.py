"""Times work on the device, and keeps the device busy for a given time."""

import time
from collections.abc import Callable
from importlib import resources
from typing import Any

import cupy

from fuser_dist.ir.target import Target
from fuser_dist.runtime.cuda.driver import Function, Launcher
from fuser_dist.runtime.nvrtc import compile_source

_FLUSHED_BYTES = 256 << 20  # several times any L2 cache
_SHORTEST_SLEEP, _LONGEST_SLEEP = 3e-4, 5e-2


class Occupier:
    """A kernel that holds whole multiprocessors, moves bytes, and lasts a given time."""

    def __init__(self, target: Target) -> None:
        source = (resources.files(__package__) / "utilities.cuh").read_text()
        # With more than half the shared memory, each block takes a multiprocessor of its own.
        shared = target.shared_bytes // 2 + 4096
        self._function = Function(compile_source(source, target.arch), "occupy", shared)

    def __call__(
        self,
        stream: int,
        multiprocessors: int,
        seconds: float,
        source: tuple[int, int] = (0, 0),
        result: tuple[int, int] = (0, 0),
    ) -> None:
        """`source` and `result` are an address and a number of bytes."""
        arguments = [[word] for word in (*source, *result, int(seconds * 1e9))]
        Launcher(self._function, (multiprocessors, 1), (1024, 1), arguments)(stream)


class Stopwatch:
    def __init__(self, occupy: Occupier, synchronize: Callable[[], None]) -> None:
        self._occupy, self._synchronize = occupy, synchronize
        self._launch_seconds = 0.0

    def measure(self, run: Callable[[], Any], ready: Callable[[], Any]) -> float:
        """The run is queued behind a sleep that outlasts its launch, with the L2 cache flushed."""
        stream, start, end = cupy.cuda.get_current_stream(), cupy.cuda.Event(), cupy.cuda.Event()
        cupy.cuda.alloc(_FLUSHED_BYTES).memset_async(0, _FLUSHED_BYTES, stream)
        self._synchronize()
        ready()
        sleep = min(_SHORTEST_SLEEP + 2 * self._launch_seconds, _LONGEST_SLEEP)
        self._occupy(stream.ptr, 2, sleep)
        began = time.perf_counter()
        start.record(stream)
        run()
        end.record(stream)
        self._launch_seconds = time.perf_counter() - began
        self._synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end))
