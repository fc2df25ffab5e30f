"""Ranks as processes under a launcher."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser_dist.collectives.network import Message
from fuser_dist.errors import BackendError

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LONGEST_MESSAGE = 1 << 30  # MPI before version 4 counts in 32 bits


def launched_size() -> int:
    """How many ranks the launcher says that it started."""
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), 1)


class MpiNetwork:
    has_processes = True

    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._data, self._control = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._data.rank, self._data.size
        if self.size != launched_size():
            raise BackendError(
                f"the launcher started {launched_size()} ranks, but MPI joined {self.size}: "
                f"launch with the mpiexec of {MPI.get_vendor()[0]}, which mpi4py uses"
            )
        host = self._control.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank, self.local_size = host.rank, host.size

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], None]:
        requests = [
            post([data[start : start + _LONGEST_MESSAGE], self._mpi.BYTE], peer)
            for post, messages in ((self._data.Irecv, receives), (self._data.Isend, sends))
            for peer, data in messages
            for start in range(0, len(data), _LONGEST_MESSAGE)
        ]
        return lambda: self._wait(requests)

    def maximum(self, values: Sequence[int]) -> Callable[[], list[int]]:
        buffer = np.array(values, np.int64)
        request = self._control.Iallreduce(self._mpi.IN_PLACE, buffer, self._mpi.MAX)

        def wait() -> list[int]:
            self._wait([request])
            return list(buffer.tolist())

        return wait

    def allgather(self, value: Any) -> list[Any]:
        return self._control.allgather(value)

    def _wait(self, requests: list[Any]) -> None:
        while not self._mpi.Request.Testall(requests):
            os.sched_yield()


def end_job_on_exception() -> None:
    """An uncaught exception on one rank would leave the others waiting for ever."""
    previous = sys.excepthook

    def hook(*error: Any) -> None:
        previous(*error)
        sys.stderr.flush()
        from mpi4py import MPI

        MPI.COMM_WORLD.Abort(1)

    sys.excepthook = hook
