"""Ranks as processes under a launcher."""

import io
import os
import pickle
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from fuser_dist.collectives.launcher import Job
from fuser_dist.collectives.network import Message
from fuser_dist.collectives.watchdog import ARRIVAL, Watchdog

LONGEST_MESSAGE = 1 << 30  # MPI before version 4 counts in 32 bits
_TAGS = 1 << 15  # what every MPI has
_SPIN_SECONDS = 0.02


class MpiNetwork:
    has_processes = True

    def __init__(self, mpi: Any) -> None:
        self._mpi, self.job = mpi, Job(mpi)
        self.rank, self.size = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
        self.watchdog = Watchdog(mpi, self.job)
        # Requests keep their buffers alive, and MPI uses these until they are done, even if an
        # error has made the caller go away.
        self._flying: dict[int, list[Any]] = {}
        self._control, request = mpi.COMM_WORLD.Idup()
        self._waiter([request], ARRIVAL)()
        self._data = self._control.Dup()
        self.watchdog.connect(self._control.Dup())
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
        mpi, watchdog, buffer = self._mpi, self.watchdog, array("q", values)
        watchdog.calls += 1
        watchdog.call = call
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

    def _waiter(self, requests: list[Any], what: str, result: Any = None) -> Callable[[], Any]:
        self._flying[id(requests)] = requests

        def wait() -> Any:
            if not self._mpi.Request.Testall(requests):
                self._block(requests, what)
            self._flying.pop(id(requests), None)
            return result

        return wait

    def _block(self, requests: list[Any], what: str) -> None:
        """Polls, so that signals and the watchdog get their turn. A transfer moves only while it
        is polled, but a rank that is merely early soon leaves its core to the others."""
        watchdog, done, start = self.watchdog, self._mpi.Request.Testall, time.monotonic()
        outer, watchdog.wait = watchdog.wait, (what, start, threading.get_ident())
        try:
            while not done(requests):
                if what is ARRIVAL and (waited := time.monotonic() - start) > _SPIN_SECONDS:
                    time.sleep(min(waited / 200, 0.005))
                else:
                    os.sched_yield()
        finally:
            watchdog.wait = outer
