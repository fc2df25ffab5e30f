"""What ranks that are processes share, whichever launcher started them."""

import os
import time
from collections.abc import Callable
from typing import Any

from fuser_dist.collectives.launcher import Job
from fuser_dist.collectives.watchdog import ARRIVAL, Watchdog

_SPIN_SECONDS = 0.02


class ProcessNetwork:
    has_processes = True
    local_rank: int
    local_size: int

    def __init__(self, rank: int, size: int, job: Job) -> None:
        self.rank, self.size, self.job = rank, size, job
        self.watchdog = Watchdog(rank, size, job)
        # Requests keep their buffers alive, and the library uses these until they are done, even
        # if an error has made the caller go away.
        self._flying: dict[int, list[Any]] = {}

    def before_finalize(self, callback: Callable[[], None]) -> None:
        """For a program that ends the library itself."""

    def finalize(self) -> None:
        """Ends the library, for a process that will skip its exit hooks."""

    def _complete(self, requests: list[Any], what: str) -> None:
        """Returns when they are all done."""
        raise NotImplementedError

    def _waiter(self, requests: list[Any], what: str, result: Any = None) -> Callable[[], Any]:
        self._flying[id(requests)] = requests

        def wait() -> Any:
            self._complete(requests, what)
            self._flying.pop(id(requests), None)
            return result

        return wait

    def _poll(self, done: Callable[[], bool], what: str) -> None:
        """Polls, so that signals and the watchdog get their turn. A transfer moves only while it
        is polled, but a rank that is merely early soon leaves its core to the others."""
        start = time.monotonic()
        with self.watchdog.waiting(what):
            while not done():
                if what is ARRIVAL and (waited := time.monotonic() - start) > _SPIN_SECONDS:
                    time.sleep(min(waited / 200, 0.005))
                else:
                    os.sched_yield()
