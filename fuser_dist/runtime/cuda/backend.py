"""`CudaBackend`: the `cuda` backend, which moves arrays to and from a GPU and loads plans."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import cupy
import numpy as np

from fuser_dist.collectives.communicator import Intent
from fuser_dist.errors import BackendError, warn
from fuser_dist.ir.dtypes import as_dtype
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.plan.plan import RankPlan
from fuser_dist.plan.steps import Step
from fuser_dist.runtime.backend import Block, Executable, Lent
from fuser_dist.runtime.cuda.captures import capture_on
from fuser_dist.runtime.cuda.executable import CudaExecutable
from fuser_dist.runtime.cuda.gpu import Gpu
from fuser_dist.runtime.cuda.libraries import OPTIONAL
from fuser_dist.runtime.cuda.stopwatch import Stopwatch
from fuser_dist.runtime.cuda.streams import current_stream, is_capturing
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
        block = Block.at(array, array.data.ptr, array.shape, array.strides, dtype)
        return block._replace(stream=self.streams.foreign()) if block else self.upload(array.get())

    def copy(self, block: Block) -> Block:
        low, high = (n * block.dtype.itemsize for n in block.layout.span)
        start, stream = low - low % VECTOR_BYTES, current_stream()
        take = capture_on(stream).allocate if is_capturing(stream) else cupy.cuda.alloc
        owner, address = self.allocate(high - start, take)
        copy(address + low - start, block.base + low, high - low, stream.ptr)
        if stream.ptr and not is_capturing(stream):
            self.hold([block.owner])
        return Block(owner, address - start, block.layout, block.dtype, stream=stream)

    current_stream = staticmethod(current_stream)

    def claim(self, read: Iterable[Lent], written: Iterable[Lent] = ()) -> list[Any]:
        return self.streams.claim(read, written)

    def hold(self, owners: Sequence[Any]) -> None:
        self.streams.hold(owners)

    def agree(self, intent: Intent) -> None:
        self.wait()
        self.world.agree(intent, 0, self.reports.has_any(), self.take_fault)()

    def finish_checks(self) -> None:
        if self.reports.are_due and not is_capturing(current_stream()):
            self.synchronize()

    view = Gpu.array

    def download(self, block: Block) -> np.ndarray:
        self.wait(for_all=False)
        if self.reports.are_due or self.reports.words[0]:  # a user's graph may have run a check
            self.synchronize()
        return self.read(block)

    def open_libraries(self, plan: RankPlan) -> bool:
        for kernel in plan.kernels:
            if kernel.call and kernel.call.library in OPTIONAL:
                name = kernel.call.library
                try:
                    self.libraries.open(name)
                except Exception as error:  # a broken library may raise anything
                    cause = getattr(error, "message", error)
                    warn(f"{name} cannot start, so slower kernels stand in: {cause}", kernel.line)
                    self.target = replace(self.target, missing=self.target.missing | {name})
                    return False
        return True

    def load(self, plan: RankPlan, intent: Intent, number_inputs: Sequence[int]) -> Executable:
        return CudaExecutable(self, plan, intent, number_inputs)

    def stall(self, seconds: float) -> None:
        self._occupier(current_stream().ptr, 2, seconds)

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
