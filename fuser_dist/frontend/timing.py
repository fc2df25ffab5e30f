"""Times a function on all ranks."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fuser_dist.errors import FuserError, public
from fuser_dist.frontend.session import current_session
from fuser_dist.ir.target import current_rates
from fuser_dist.plan.timeline import transfer_seconds
from fuser_dist.runtime.backend import PeerLinks


@dataclass(frozen=True)
class Timing:
    """The milliseconds of each run, for each rank."""

    ms_by_rank: list[list[float]]

    @property
    def min_ms_by_rank(self) -> list[float]:
        return [min(times) for times in self.ms_by_rank]

    @property
    def median_ms_by_rank(self) -> list[float]:
        return [statistics.median(times) for times in self.ms_by_rank]

    @property
    def max_of_min_ms(self) -> float:
        return max(self.min_ms_by_rank)


@public
def benchmark(run: Callable[[], Any], runs: int = 20, warmup: int = 3) -> Timing:
    """Times `run()`, with a barrier before each run. Every rank calls it and gets all times.

    On a GPU it uses events, flushes the L2 cache first, and leaves the launch time out.
    """
    if runs < 1:
        raise FuserError(f"runs must be 1 or more, got {runs}")
    session = current_session()
    times = [session.backend.measure(run, session.world.barrier) for _ in range(warmup + runs)]
    return Timing(session.world.allgather(times[warmup:]))


def emulate_links(late: float = 0.0) -> None:
    """Under `testing.as_rank`, gives each transfer of the functions compiled from now on the time
    that the cost model gives it. On a GPU it is a kernel that holds 16 multiprocessors.

    Kernels that use peer memory hold back each piece instead, one other rank's by `late` seconds
    more.
    """
    session = current_session()
    if not session.world.alone:
        raise FuserError("links can be emulated only for a rank that runs alone")
    rates = current_rates()
    session.backend.link_seconds = partial(transfer_seconds, rates=rates)
    numbers = rates.link_seconds * 1e9, rates.link_bytes / 1e6, late * 1e9
    session.backend.peer_links = PeerLinks(*map(round, numbers))


def synchronize() -> None:
    """Waits until this rank's device has done all its work."""
    current_session().backend.synchronize()
