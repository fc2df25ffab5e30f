"""What carries a transfer between GPUs: NCCL, the host, or nothing when one rank runs alone."""

import ctypes
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import cupy
import numpy as np

from fuser_dist.collectives.communicator import Communicator
from fuser_dist.collectives.host import start_on_host
from fuser_dist.errors import BackendError
from fuser_dist.ir import dtypes
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.steps import Start
from fuser_dist.plan.transfer import Transfer
from fuser_dist.runtime.cuda.stopwatch import Occupier
from fuser_dist.runtime.cuda_libraries import load_nccl

Span = tuple[int, int]  # an address and a number of bytes
LinkSeconds = Callable[[Transfer, int], float]

_BYTE = 1
_NCCL_TYPES = {
    dtypes.INT8: 0,
    dtypes.UINT8: _BYTE,
    dtypes.BOOL: _BYTE,
    **dict.fromkeys(dtypes.FLOAT8S, _BYTE),  # they are widened for a reduction
    dtypes.INT32: 2,
    dtypes.INT64: 4,
    dtypes.FLOAT16: 6,
    dtypes.FLOAT32: 7,
    dtypes.FLOAT64: 8,
    dtypes.BFLOAT16: 9,
}
_NCCL_OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3}
EMULATED_MULTIPROCESSORS = 16


class Transport(Protocol):
    can_capture: bool

    def connect(self, groups: Sequence[tuple[int, ...]]) -> None:
        """Gets ready for transfers in these groups. Every rank calls it, with its own groups."""

    def start(
        self, transfer: Transfer, sources: list[Span], results: list[Span], stream: Any
    ) -> Callable[[], None] | None:
        """Enqueues a transfer. If the host must finish it, the result does that."""


def spans(places: Sequence[Place], slots: Sequence[int]) -> list[Span]:
    return [(slots[p.buffer.slot] + p.start, p.nbytes) for p in places]


def groups_of(starts: Sequence[Start], exchanges: bool, size: int) -> list[tuple[int, ...]]:
    """In the order of first use. Sends and receives go through the group of all ranks."""
    own = [start.transfer.group for start in starts if start.transfer.routine != "exchange"]
    return list(dict.fromkeys([tuple(range(size))] * exchanges + own))


class Nccl:
    can_capture = True

    def __init__(self, world: Communicator, is_shared: bool) -> None:
        self.world = world
        if is_shared:
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"rank-{world.rank}"
            if len(set(world.network.allgather(socket.gethostname()))) == 1:
                os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        # Its default clusters of four blocks would find no room beside a GEMM's pairs.
        os.environ.setdefault("NCCL_CGA_CLUSTER_SIZE", "2")
        # A graph outlives its buffers, and replays on new memory at the same addresses. NCCL
        # would still send from the pages that it registered, or hang.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        self._nccl = load_nccl()
        self._communicators: dict[tuple[int, ...], Any] = {}
        world.watch(self._poll)

    def connect(self, groups: Sequence[tuple[int, ...]]) -> None:
        network, me = self.world.network, self.world.rank
        for group in groups:
            if group in self._communicators:
                continue
            name = np.empty(128, np.uint8)
            if me == group[0]:
                name[:] = np.frombuffer(self._nccl.get_unique_id(), np.uint8)
                network.exchange([(peer, name) for peer in group[1:]], [])()
            else:
                network.exchange([], [(group[0], name)])()
            with self.world.waiting("NCCL to start"):
                made = self._nccl.NcclCommunicator(len(group), name.tobytes(), group.index(me))
            # It is never destroyed: that would wait for the other ranks, and for its graphs.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
            self._communicators[group] = made

    def _poll(self) -> None:
        for group, communicator in list(self._communicators.items()):
            try:
                communicator.check_async_error()
            except self._nccl.NcclError as error:
                raise BackendError(f"NCCL failed among the ranks {group}: {error}") from None

    def start(
        self, transfer: Transfer, sources: list[Span], results: list[Span], stream: Any
    ) -> None:
        routine, ranks = transfer.routine, len(transfer.group)
        comm = self._communicators[transfer.group or tuple(range(self.world.size))]
        if routine in ("exchange", "alltoall"):
            peers: Sequence[Sequence[int]] = transfer.sends, transfer.receives
            if routine == "alltoall":
                peers, part = [range(ranks)] * 2, sources[0][1] // ranks
                sources, results = (
                    [(own[0][0] + i * part, part) for i in range(ranks)]
                    for own in (sources, results)
                )
            self._nccl.groupStart()
            for post, own, others in zip(
                (comm.send, comm.recv), (sources, results), peers, strict=True
            ):
                for (address, nbytes), peer in zip(own, others, strict=True):
                    post(address, nbytes, _BYTE, peer, stream.ptr)
            self._nccl.groupEnd()
            return
        (source, sent), (result, received) = (sources or results)[0], results[0]
        count, dtype = received // transfer.dtype.itemsize, _NCCL_TYPES[transfer.dtype]
        combined = source, result, count, dtype, _NCCL_OPS[transfer.combine]
        if routine == "allgather":
            comm.allGather(source, result, sent, _BYTE, stream.ptr)
        elif routine == "broadcast":
            comm.broadcast(source, result, received, _BYTE, 0, stream.ptr)
        elif routine == "reduce":
            comm.reduce(*combined, 0, stream.ptr)
        else:
            (comm.allReduce if routine == "allreduce" else comm.reduceScatter)(
                *combined, stream.ptr
            )


class ThroughHost:
    """For ranks that are threads, which NCCL cannot tell apart on one GPU."""

    can_capture = False

    def __init__(self, world: Communicator) -> None:
        self.network = world.network

    def connect(self, groups: Sequence[tuple[int, ...]]) -> None:
        pass

    def start(
        self, transfer: Transfer, sources: list[Span], results: list[Span], stream: Any
    ) -> Callable[[], None]:
        sent, received = (
            [np.empty(nbytes, np.uint8).view(transfer.dtype) for _, nbytes in own]
            for own in (sources, results)
        )
        for array, (address, nbytes) in zip(sent, sources, strict=True):
            copy(array.ctypes.data, address, nbytes, stream.ptr)
        stream.synchronize()
        wait = start_on_host(self.network, transfer, sent, received)

        def finish() -> None:
            wait()
            for array, (address, nbytes) in zip(received, results, strict=True):
                copy(address, array.ctypes.data, nbytes, stream.ptr)

        return finish


class LeftOut:
    """For one rank alone. With `link_seconds`, a kernel stands in for each transfer.

    Without, results are filled with the rank's own data, but not in a graph: it replays at
    addresses that a run before has filled.
    """

    can_capture = True

    def __init__(self, occupy: Occupier, link_seconds: LinkSeconds | None) -> None:
        self._occupy, self._link_seconds = occupy, link_seconds

    def connect(self, groups: Sequence[tuple[int, ...]]) -> None:
        pass

    def start(
        self, transfer: Transfer, sources: list[Span], results: list[Span], stream: Any
    ) -> None:
        if self._link_seconds is None and stream.is_capturing():
            return
        nbytes = max(sum(n for _, n in own) for own in (sources, results))
        seconds = self._link_seconds(transfer, nbytes) if self._link_seconds else 0.0
        count = max(len(sources), len(results))
        for i in range(count):
            pair = (own[i] if i < len(own) else (0, 0) for own in (sources, results))
            self._occupy(stream.ptr, EMULATED_MULTIPROCESSORS, seconds / count, *pair)


def copy(to: int, source: int, nbytes: int, stream: int) -> None:
    """In stream order. Host memory that is not pinned may be reused as soon as this returns."""
    if nbytes:
        cupy.cuda.runtime.memcpyAsync(to, source, nbytes, cupy.cuda.runtime.memcpyDefault, stream)
