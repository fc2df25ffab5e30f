"""`Gpu`: one rank's device, with its memory, its streams and its libraries."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import cupy
import numpy as np
from cupy.cuda import nvtx, runtime

from fuser_dist.collectives.communicator import Communicator
from fuser_dist.errors import BackendError
from fuser_dist.ir.dtypes import FLOAT8S, UINT8
from fuser_dist.ir.nodes import Node
from fuser_dist.ir.target import Target
from fuser_dist.plan.steps import Kernel, Step, step_name
from fuser_dist.runtime.backend import Block
from fuser_dist.runtime.cuda.driver import call
from fuser_dist.runtime.cuda.kernels import Functions
from fuser_dist.runtime.cuda.libraries import Libraries
from fuser_dist.runtime.cuda.stopwatch import Occupier
from fuser_dist.runtime.cuda.transports import (
    LeftOut,
    LinkSeconds,
    Nccl,
    ThroughHost,
    Transport,
    copy,
)

_alloc = cupy.cuda.alloc


class Gpu:
    """What all plans on one GPU share."""

    def __init__(self, world: Communicator) -> None:
        self.world = world
        if not int(call("cuCtxGetCurrent")):
            runtime.setDevice(world.local_rank % runtime.getDeviceCount())
        self.device = runtime.getDevice()
        runtime.setDevice(self.device)  # which makes its context
        facts = self._facts = runtime.getDeviceProperties(self.device)
        arch = 10 * facts["major"] + facts["minor"]
        self.target = Target(
            "cuda", arch, facts["multiProcessorCount"], facts["sharedMemPerBlockOptin"]
        )
        world.before_exit.append(runtime.deviceSynchronize)  # whichever streams the caller used
        self.functions, self.libraries = Functions(self.target), Libraries(self.target)
        self.transfer_stream = cupy.cuda.Stream(non_blocking=True, priority=-100)
        self.handover_stream = cupy.cuda.Stream(non_blocking=True, priority=-100)
        self.capture_stream = cupy.cuda.Stream(non_blocking=True)
        self.launching = threading.Lock()  # plans share streams, handles and descriptors
        self.link_seconds: LinkSeconds | None = None
        self.recording: list[tuple[Step, Any, Any]] | None = None

        # Kernels write a check's number and the bad index here, straight into host memory.
        self._pinned = cupy.cuda.alloc_pinned_memory(16)
        self.bad_index = (ctypes.c_int64 * 2).from_address(self._pinned.ptr)
        self.bad_index[0] = 0
        self.unchecked = False  # whether such a kernel may still be running
        self._checks: dict[tuple[Any, str], int] = {}

    @cached_property
    def is_shared(self) -> bool:
        """Every rank must ask for this at the same point, the first time."""
        identity = [
            self._facts[name] for name in ("uuid", "pciDomainID", "pciBusID", "pciDeviceID")
        ]
        gpus = self.world.network.allgather(tuple(identity))
        return len(set(gpus)) < len(gpus)

    @cached_property
    def _occupier(self) -> Occupier:
        return Occupier(self.target)

    @cached_property
    def _transport(self) -> Transport:
        world = self.world
        return Nccl(world, self.is_shared) if world.network.has_processes else ThroughHost(world)

    def connected(self, groups: Sequence[tuple[int, ...]], links: LinkSeconds | None) -> Transport:
        if self.world.alone:
            return LeftOut(self._occupier, links)
        try:
            self._transport.connect(groups)
        except (RuntimeError, ImportError) as error:
            if hasattr(error, "line"):
                raise
            raise BackendError(f"NCCL failed to start: {error}") from error
        return self._transport

    def report(self, node: Node) -> list[int]:
        number = self._checks.setdefault((node.op, node.line), len(self._checks) + 1)
        return [self._pinned.ptr, number]

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        if not nbytes:
            return None, 0
        try:
            memory = _alloc(nbytes)
        except MemoryError:
            free, total = runtime.memGetInfo()
            raise BackendError(
                f"out of GPU memory: {nbytes} bytes are needed, and {free} of {total} are free"
            ) from None
        return memory, memory.ptr

    def upload(self, array: np.ndarray) -> Block:
        dense = np.array(array, order="C")  # never pinned, so the copy below takes it at once
        owner, address = self.allocate(dense.nbytes)
        copy(address, dense.ctypes.data, dense.nbytes, cupy.cuda.get_current_stream().ptr)
        block = Block.at(owner, address, dense.shape, dense.strides, dense.dtype)
        assert block is not None
        return block

    def array(self, block: Block) -> Any:
        """A CuPy array on the same memory. CuPy has no 8-bit floats, so it gets their bytes."""
        layout, size = block.layout, block.dtype.itemsize
        dtype = UINT8 if block.dtype in FLOAT8S else block.dtype
        if 0 in layout.shape:
            return cupy.empty(layout.shape, dtype)
        low, high = layout.span
        memory = cupy.cuda.UnownedMemory(
            block.base + low * size, (high - low) * size, block.owner, self.device
        )
        first = cupy.cuda.MemoryPointer(memory, (layout.offset - low) * size)
        return cupy.ndarray(layout.shape, dtype, first, tuple(s * size for s in layout.strides))

    def synchronize(self) -> None:
        try:
            with self.world.waiting("the GPU"):
                # Not the whole device: that would break a capture on another thread.
                cupy.cuda.get_current_stream().synchronize()
                self.transfer_stream.synchronize()
                self.handover_stream.synchronize()
        except runtime.CUDARuntimeError as error:
            raise BackendError(
                f"a step on the GPU failed: {error}; set CUDA_LAUNCH_BLOCKING=1 to learn which"
            ) from error
        self.unchecked = False
        number, value = self.bad_index
        if number:
            self.bad_index[0] = 0
            op, line = list(self._checks)[number - 1]
            raise op.error(value, line)

    @contextmanager
    def spanning(self, step: Step, stream: Any) -> Iterator[None]:
        """An NVTX range around a step's launch, and events if steps are recorded."""
        events = [] if self.recording is None else [cupy.cuda.Event(), cupy.cuda.Event()]
        nvtx.RangePush(
            f"{step.label if isinstance(step, Kernel) else step_name(step)} at {step.line}"
        )
        try:
            if events:
                events[0].record(stream)
            yield
        finally:
            nvtx.RangePop()
        if self.recording is not None:
            events[1].record(stream)
            self.recording.append((step, events[0], events[1]))
