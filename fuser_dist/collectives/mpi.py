"""Ranks as processes under MPI's launcher."""

import io
import pickle
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fuser_dist.collectives.launcher import Job
from fuser_dist.collectives.network import Message
from fuser_dist.collectives.processes import ProcessNetwork
from fuser_dist.collectives.watchdog import ARRIVAL

LONGEST_MESSAGE = 1 << 30  # MPI before version 4 counts in 32 bits
_TAGS = 1 << 15  # what every MPI has


class MpiNetwork(ProcessNetwork):
    def __init__(self, mpi: Any) -> None:
        self._mpi, rank = mpi, mpi.COMM_WORLD.rank
        super().__init__(rank, mpi.COMM_WORLD.size, Job(rank, self._abort))
        self._control, request = mpi.COMM_WORLD.Idup()
        self._waiter([request], ARRIVAL)()
        self._data = self._control.Dup()
        post = _MpiPost(self._control.Dup())
        if mpi.Query_thread() == mpi.THREAD_MULTIPLE:  # or the watchdog's thread may not use MPI
            self.watchdog.connect(post)
        host = self._control.Split_type(mpi.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank, self.local_size = host.rank, host.size
        host.Free()

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], None]:
        tag = self.watchdog.calls % _TAGS  # what a broken-off call sent never serves a later one
        requests = [
            post([data[start : start + LONGEST_MESSAGE], self._mpi.BYTE], peer, tag)
            for post, messages in ((self._data.Irecv, receives), (self._data.Isend, sends))
            for peer, data in messages
            for start in range(0, len(data), LONGEST_MESSAGE)
        ]
        return self._waiter(requests, "a transfer")

    def maximum(self, values: Sequence[int], call: str) -> Callable[[], Sequence[int]]:
        mpi, buffer = self._mpi, array("q", values)
        self.watchdog.begin(call)
        request = self._control.Iallreduce(mpi.IN_PLACE, [buffer, mpi.INT64_T], mpi.MAX)
        return self._waiter([request], ARRIVAL, buffer)

    def allgather(self, value: Any) -> list[Any]:
        mpi, mine = self._mpi, pickle.dumps(value)
        sizes = array("q", [0] * self.size)
        self._waiter([self._control.Iallgather(array("q", [len(mine)]), sizes)], ARRIVAL)()
        whole = bytearray(sum(sizes))
        self._waiter([self._control.Iallgatherv(mine, [whole, list(sizes), mpi.BYTE])], ARRIVAL)()
        stream = io.BytesIO(whole)
        return [pickle.load(stream) for _ in sizes]

    def before_finalize(self, callback: Callable[[], None]) -> None:
        """For a program that ends MPI itself, which begins by freeing these attributes."""
        key = self._mpi.Comm.Create_keyval(delete_fn=lambda *_: callback())
        self._mpi.COMM_SELF.Set_attr(key, None)

    def finalize(self) -> None:
        self._mpi.Finalize()

    def _abort(self, status: int) -> None:
        if not self._mpi.Is_finalized():
            self._mpi.COMM_WORLD.Abort(status)

    def _complete(self, requests: list[Any], what: str) -> None:
        if not self._mpi.Request.Testall(requests):
            self._poll(lambda: self._mpi.Request.Testall(requests), what)


class _MpiPost:
    def __init__(self, comm: Any) -> None:
        self._comm, self._sent = comm, list[Any]()

    def send(self, value: Any, rank: int, tag: int) -> None:
        self._sent.append(self._comm.isend(value, rank, tag))

    def received(self, tag: int) -> Iterator[Any]:
        self._sent = [request for request in self._sent if not request.Test()]
        while message := self._comm.improbe(tag=tag):
            yield message.recv()
