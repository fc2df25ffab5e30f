"""`PeerMemory`: device memory that the ranks of a node open in each other, through CUDA IPC."""

import ctypes
import socket
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from cupy.cuda import runtime

from fuser_dist.codegen.peers import ARENA_BYTES, MOST_SEATS, WINDOW, PeerWords
from fuser_dist.codegen.tile_instructions import TILE_ARCH
from fuser_dist.collectives.communicator import Communicator
from fuser_dist.errors import BackendError
from fuser_dist.runtime.backend import PeerLinks
from fuser_dist.runtime.cuda.driver import call
from fuser_dist.runtime.cuda.releases import capturing, owned
from fuser_dist.runtime.cuda.streams import is_capturing
from fuser_dist.runtime.cuda.transports import copy


class PeerMemory:
    """Each rank has one arena of a fixed size, for all plans. It never moves, so graphs replay.

    A rank that runs alone has only its own, which stands for those of the others too.
    """

    def __init__(self, world: Communicator, arch: int) -> None:
        self._world, self._arch = world, arch
        self.base = 0  # of this rank's arena
        self._bases: dict[int, int] = {}  # by rank, as this rank addresses them
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._last_user: Any = None  # a stream
        # Waiting kernels look at this word of the host now and then, and give up once it is set.
        self._pinned = cupy.cuda.alloc_pinned_memory(ctypes.sizeof(ctypes.c_int32))
        self._abort = ctypes.c_int32.from_address(self._pinned.ptr)
        self._abort.value = 0
        world.before_failing(self.break_waits)

    def break_waits(self) -> None:
        self._abort.value = 1

    def open(self, node_ranks: int) -> str | None:
        """Gives the reason if it cannot. All ranks call it together, and get the same answer."""
        world = self._world
        if not (world.alone or world.network.has_processes):
            return "ranks that are threads cannot wait for each other on one GPU"
        if min(node_ranks, world.size) > MOST_SEATS:
            return f"it serves at most {MOST_SEATS} ranks on a node, not {node_ranks}"
        first = world.rank // node_ranks * node_ranks
        node = range(first, min(first + node_ranks, world.size))
        try:
            self._together(self._check_device)
            if not world.alone:
                self._check_hosts(node_ranks)
                gpus = world.network.allgather(runtime.deviceGetPCIBusId(runtime.getDevice()))
                self._together(lambda: self._check_links(node, gpus))
            handles = self._together(self._make_own)
            if not world.alone:
                self._together(lambda: self._open_others(node, handles))
                self._try_out(node)
        except BackendError as error:
            return error.message
        return None

    def words(self, group: Sequence[int], links: PeerLinks) -> list[int]:
        """What a kernel is told of its group. A rank alone may emulate `links`."""
        world = self._world
        if not self.base or not (world.alone or set(group) <= self._bases.keys()):
            raise BackendError(f"the ranks {tuple(group)} have not opened each other's memory")
        return PeerWords(
            [self._bases.get(rank, self.base) for rank in group],
            range(len(group)) if world.alone else [rank % MOST_SEATS for rank in group],
            group.index(world.rank),
            self._pinned.ptr,
            world.alone,
            *links,
        ).words()

    def take_turn(self, stream: Any) -> None:
        """Orders a call that communicates after the one before it, whatever their streams.

        Two meetings would share the arena. And a meeting beside NCCL could hold the multiprocessors
        that NCCL needs on one rank, while NCCL holds those that it needs on another.
        """
        last = self._last_user
        if last is stream or is_capturing(stream):  # a graph can wait for nothing outside it
            return
        if last is not None and last.ptr != stream.ptr and not is_capturing(last):
            stream.wait_event(last.record())
        self._last_user = stream

    def _make_own(self) -> bytes | None:
        """Gives the handle by which others open it."""
        if not self.base:
            with capturing:
                try:
                    base: int = runtime.malloc(ARENA_BYTES)
                except runtime.CUDARuntimeError:
                    cupy.get_default_memory_pool().free_all_blocks()
                    base = runtime.malloc(ARENA_BYTES)
            if self._world.alone:  # otherwise it lasts as long as the process
                owned(self, base, runtime.free)
            runtime.memsetAsync(base, 0, ARENA_BYTES, self._stream.ptr)
            self._stream.synchronize()
            self.base = self._bases[self._world.rank] = base
        return None if self._world.alone else bytes(runtime.ipcGetMemHandle(self.base))

    def _open_others(self, node: range, handles: Sequence[bytes]) -> None:
        for rank in set(node) - self._bases.keys():
            try:
                self._bases[rank] = runtime.ipcOpenMemHandle(handles[rank])
            except runtime.CUDARuntimeError as error:
                raise BackendError(f"cannot open the memory of rank {rank} ({error})") from None

    def _together(self, step: Callable[[], bytes | None]) -> list[bytes]:
        """What `step` gives on each rank. If it fails on any, all raise the same error."""
        result, fault = None, None
        try:
            with self._world.waiting("the GPU"):
                result = step()
        except (BackendError, runtime.CUDARuntimeError) as error:
            fault = f"rank {self._world.rank}: {getattr(error, 'message', error)}"
        results, faults = zip(*self._world.network.allgather((result, fault)), strict=True)
        if any(faults):
            raise BackendError(next(filter(None, faults)))
        return list(results)

    def _check_device(self) -> None:
        if self._arch != TILE_ARCH:
            raise BackendError(
                f"the kernels are for sm_{TILE_ARCH}, and its GPU is sm_{self._arch}"
            )

    def _check_hosts(self, node_ranks: int) -> None:
        hosts = self._world.network.allgather(socket.gethostname())
        for rank, host in enumerate(hosts):
            first = rank // node_ranks * node_ranks
            if host != hosts[first]:
                raise BackendError(
                    f"rank {first} and rank {rank} are on different hosts, but the target has "
                    f"{node_ranks} ranks to a node; fuser-dist calibrate writes the true number"
                )

    def _check_links(self, node: range, gpus: Sequence[str]) -> None:
        """CUDA's memory model covers flags between GPUs only where their link has atomics."""
        kind = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
        for rank in (rank for rank in node if gpus[rank] != gpus[self._world.rank]):
            try:
                pair = [runtime.deviceGetByPCIBusId(gpus[own]) for own in (self._world.rank, rank)]
            except runtime.CUDARuntimeError:
                raise BackendError(
                    f"it cannot see the GPU of rank {rank}; let each rank see all GPUs of its node"
                ) from None
            if not call("cuDeviceGetP2PAttribute", kind, *pair):
                raise BackendError(f"its GPU has no link with atomics (NVLink) to rank {rank}'s")

    def _try_out(self, node: range) -> None:
        """Some machines open a peer's memory and then drop what is written to it."""
        me, stream = self._world.rank, self._stream

        def write() -> None:
            mark = np.array([me + 1], np.int64)
            for rank in node:
                at = self._bases[rank] + WINDOW.start + mark.nbytes * node.index(me)
                copy(at, mark.ctypes.data, mark.nbytes, stream.ptr)
            stream.synchronize()

        def read() -> None:
            marks = np.empty(len(node), np.int64)
            copy(marks.ctypes.data, self.base + WINDOW.start, marks.nbytes, stream.ptr)
            stream.synchronize()
            for rank, mark in zip(node, marks, strict=True):
                if mark != rank + 1:
                    raise BackendError(f"what rank {rank} wrote did not arrive; check PCIe's ACS")

        self._together(runtime.deviceSynchronize)  # earlier calls may still use the arena
        self._together(write)
        self._together(read)
