"""`CudaBackend`: the `cuda` backend, which moves arrays to and from a GPU and loads plans."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import cupy
import numpy as np

from fuser_dist.collectives.communicator import Intent
from fuser_dist.errors import BackendError
from fuser_dist.ir.dtypes import as_dtype
from fuser_dist.plan.plan import RankPlan
from fuser_dist.plan.steps import Step
from fuser_dist.runtime.backend import Block, Executable
from fuser_dist.runtime.cpu import array_at
from fuser_dist.runtime.cuda.executable import CudaExecutable
from fuser_dist.runtime.cuda.gpu import Gpu
from fuser_dist.runtime.cuda.stopwatch import Stopwatch
from fuser_dist.runtime.cuda.transports import copy
from fuser_dist.runtime.foreign import as_bits, detached, is_on_gpu, on_host


class CudaBackend(Gpu):
    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self._occupier, self.synchronize)

    def adopt(self, array: Any) -> Block:
        meant = None
        if not isinstance(array, cupy.ndarray):
            if not is_on_gpu(array):
                return self.upload(on_host(array))
            bits, meant = as_bits(detached(array))
            array = cupy.from_dlpack(bits)
        dtype = as_dtype(array.dtype if meant is None else meant, "the dtype of the array")
        if array.size and array.device.id != self.device:
            raise BackendError(
                f"the array is on GPU {array.device.id}, but this rank uses GPU {self.device}"
            )
        return Block.at(array, array.data.ptr, array.shape, array.strides, dtype) or self.upload(
            array.get()
        )

    def view(self, block: Block) -> Any:
        if self.unchecked:
            self.synchronize()
        return self.array(block)

    def download(self, block: Block) -> np.ndarray:
        self.synchronize()
        low, high = block.layout.span
        held, size = np.empty(high - low, block.dtype), block.dtype.itemsize
        copy(
            held.ctypes.data,
            block.base + low * size,
            held.nbytes,
            cupy.cuda.get_current_stream().ptr,
        )
        if block.layout.is_dense:
            return held.reshape(block.layout.shape)
        return np.array(
            array_at(held.ctypes.data - low * size, block.layout, block.dtype), order="C"
        )

    def load(self, plan: RankPlan, intent: Intent, number_inputs: Sequence[int]) -> Executable:
        return CudaExecutable(self, plan, intent, number_inputs)

    def measure(self, run: Callable[[], Any], ready: Callable[[], Any]) -> float:
        return self._stopwatch.measure(run, ready)

    @contextmanager
    def record_steps(self) -> Iterator[list[tuple[Step, float, float]]]:
        """On exit the list has each step run inside, with its start and end in milliseconds."""
        spans: list[tuple[Step, float, float]] = []
        origin, stream = cupy.cuda.Event(), cupy.cuda.get_current_stream()
        self._occupier(stream.ptr, 2, 0.01)  # so that launching runs ahead of the device
        origin.record(stream)
        recorded = self.recording = []
        try:
            yield spans
        finally:
            self.recording = None
        self.synchronize()
        since = cupy.cuda.get_elapsed_time
        spans += [(step, since(origin, start), since(origin, end)) for step, start, end in recorded]
