"""`Gpu`: one rank's device, with its memory, its streams and its libraries."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import cupy
import numpy as np
from cupy.cuda import nvtx, runtime

from fuser_dist.collectives.communicator import Communicator
from fuser_dist.errors import BackendError, FuserError
from fuser_dist.ir.dtypes import FLOAT8S, UINT8
from fuser_dist.ir.target import Target
from fuser_dist.plan.steps import Kernel, Step, step_name
from fuser_dist.runtime.backend import Block, PeerLinks
from fuser_dist.runtime.cpu import array_at
from fuser_dist.runtime.cuda.driver import call
from fuser_dist.runtime.cuda.kernels import Functions
from fuser_dist.runtime.cuda.libraries import Libraries
from fuser_dist.runtime.cuda.peer_memory import PeerMemory
from fuser_dist.runtime.cuda.reports import Reports
from fuser_dist.runtime.cuda.stopwatch import Occupier
from fuser_dist.runtime.cuda.streams import Streams, current_stream, is_capturing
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
        self.peer_links = PeerLinks()
        self.recording: list[tuple[Step, Any, Any]] | None = None

        self.reports, self.streams = Reports(world.size), Streams()
        self.peers = PeerMemory(world, arch)

    @cached_property
    def is_shared(self) -> bool:
        """Every rank must ask for this at the same point, the first time."""
        # CuPy's own UUID ends at its first zero byte, and hosts have the same PCI addresses.
        uuid = bytes(call("cuDeviceGetUuid", call("cuDeviceGet", self.device)).bytes)
        place = [self._facts[name] for name in ("pciDomainID", "pciBusID", "pciDeviceID")]
        gpus = self.world.network.allgather((uuid, *place))
        return len(set(gpus)) < len(gpus)

    def open_peers(self, node_ranks: int) -> str | None:
        return self.peers.open(node_ranks)

    def peer_words(self, group: Sequence[int]) -> list[int]:
        return self.peers.words(group, self.peer_links)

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

    def allocate(self, nbytes: int, take: Callable[[int], Any] = _alloc) -> tuple[Any, int]:
        if not nbytes:
            return None, 0
        try:
            memory = take(nbytes)
        except MemoryError:
            free, total = runtime.memGetInfo()
            raise BackendError(
                f"out of GPU memory: {nbytes} bytes are needed, and {free} of {total} are free"
            ) from None
        return memory, memory.ptr

    def upload(self, array: np.ndarray) -> Block:
        dense = np.array(array, order="C")  # never pinned, so the copy below takes it at once
        stream = current_stream()
        if dense.nbytes and is_capturing(stream):  # a replay would copy from freed memory
            raise BackendError("inside your own CUDA graph, arrays must already be on the GPU")
        owner, address = self.allocate(dense.nbytes)
        copy(address, dense.ctypes.data, dense.nbytes, stream.ptr)
        block = Block.at(owner, address, dense.shape, dense.strides, dense.dtype)
        assert block is not None
        return block._replace(stream=stream)

    def read(self, block: Block) -> np.ndarray:
        """A dense copy on the host, after the current stream's work so far."""
        low, high = block.layout.span
        held, size = np.empty(high - low, block.dtype), block.dtype.itemsize
        copy(held.ctypes.data, block.base + low * size, held.nbytes, current_stream().ptr)
        if block.layout.is_dense:
            return held.reshape(block.layout.shape)
        spread = array_at(held.ctypes.data - low * size, block.layout, block.dtype)
        return np.array(spread, order="C")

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

    def wait(self, for_all: bool = True) -> None:
        """For the current stream, and `for_all` that calls have run on."""
        try:
            with self.world.waiting("the GPU"):
                current_stream().synchronize()
                if for_all:
                    self.streams.wait_for_all()
                    self.transfer_stream.synchronize()
                    self.handover_stream.synchronize()
        except runtime.CUDARuntimeError as error:
            raise BackendError(
                f"a step on the GPU failed: {error}; set CUDA_LAUNCH_BLOCKING=1 to learn which"
            ) from error
        self.streams.release()

    def take_fault(self) -> FuserError | None:
        self.wait()
        return self.reports.take()

    def synchronize(self) -> None:
        if fault := self.take_fault():
            raise fault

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
