"""Generated kernels: compiled side by side, loaded once, and launched on a run's addresses."""

import ctypes
import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from weakref import WeakValueDictionary

from fuser_dist.codegen.launch import Launch
from fuser_dist.ir.nodes import Node
from fuser_dist.ir.target import Target
from fuser_dist.plan.steps import Kernel
from fuser_dist.runtime.cuda.driver import Function, Launcher
from fuser_dist.runtime.cuda.tensor_maps import EncodedMap
from fuser_dist.runtime.kernel_arguments import bind
from fuser_dist.runtime.nvrtc import compile_source


@cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), "nvrtc")


class Functions:
    """The loaded kernels of one device."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._loaded: WeakValueDictionary[tuple[str, int], Function] = WeakValueDictionary()

    def request(self, launches: Iterable[Launch]) -> Callable[[Launch], Function]:
        """Starts to compile what is missing, and gives what waits for each."""
        found: dict[tuple[str, int], Function | Future[bytes]] = {}
        for launch in launches:
            key = launch.source, launch.shared_bytes
            if key not in found:
                found[key] = self._loaded.get(key) or _compilers().submit(
                    compile_source, launch.source, self.target.arch
                )

        def function(launch: Launch) -> Function:
            key = launch.source, launch.shared_bytes
            if isinstance(own := found[key], Future):
                own = Function(own.result(), launch.name, launch.shared_bytes)
                found[key] = self._loaded[key] = own
            return own

        return function


class GeneratedCall:
    workspace_bytes = 0

    def __init__(
        self,
        kernel: Kernel,
        function: Function,
        target: Target,
        workers_before: int,
        report: Callable[[Node], list[int]],
        peers: Callable[[Sequence[int]], list[int]],
    ) -> None:
        launch = kernel.launch
        assert launch is not None
        self.workers = launch.grid[0] // launch.cluster
        if launch.persistent:
            fitting = function.resident_workers(
                launch.block, launch.cluster, target.multiprocessors
            )
            fitting -= math.ceil(fitting * kernel.spare_multiprocessors / target.multiprocessors)
            self.workers = max(1, min(self.workers, fitting))
        arguments, pointers, maps = bind(kernel, workers_before, report, peers)
        grid = self.workers * launch.cluster, launch.grid[1]
        self._launcher = Launcher(function, grid, launch.block, arguments)
        buffers = [place.buffer for place in kernel.places]
        self._pointers = [
            (word, buffers[place].slot, buffers[place].start + offset)
            for word, (place, offset) in pointers
        ]
        self._maps = []
        for word, described in maps:
            encoded = EncodedMap(described, ctypes.addressof(self._launcher.words) + 8 * word)
            place, offset = described.start
            self._maps.append((encoded, buffers[place].slot, buffers[place].start + offset))

    def __call__(self, slots: Sequence[int], workspace: int, stream: int) -> None:
        words = self._launcher.words
        for word, slot, offset in self._pointers:
            words[word] = slots[slot] + offset
        for encoded, slot, offset in self._maps:
            encoded.point_at(slots[slot] + offset)
        self._launcher(stream)
