"""Times each step of a function on all ranks."""

import json
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fuser_dist.errors import FuserError, public
from fuser_dist.frontend.session import current_session
from fuser_dist.plan.steps import Kernel, Start, Step
from fuser_dist.plan.timeline import transfer_bytes

TRACE_VERSION = 1
STREAMS = ("compute", "communication")
_LAG = 1.2  # times the median of the other ranks
_NOISE_MS = 0.02


class MeasuredStep(NamedTuple):
    stream: str
    name: str
    what: str
    line: str
    start_ms: float
    end_ms: float


@dataclass(frozen=True)
class Profile:
    """The kernels and transfers of each rank's quickest run. Times count from a barrier."""

    steps_by_rank: dict[int, list[MeasuredStep]]

    @property
    def compute_ms_by_rank(self) -> dict[int, float]:
        return {rank: _compute_ms(steps) for rank, steps in self.steps_by_rank.items()}

    @property
    def lagging_rank(self) -> int | None:
        """The rank whose kernels take clearly longer than the others'.

        Total times cannot tell: collectives make all ranks wait for it.
        """
        times = {rank: ms for rank, ms in self.compute_ms_by_rank.items() if ms}
        if len(times) < 2:
            return None
        slowest = max(times, key=times.__getitem__)
        usual = statistics.median(ms for rank, ms in times.items() if rank != slowest)
        return slowest if times[slowest] > _LAG * usual + _NOISE_MS else None

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the Trace Event JSON that Perfetto opens: a process for each rank."""
        events: list[dict[str, Any]] = []
        for rank, steps in self.steps_by_rank.items():
            named = {"ph": "M", "pid": rank}
            events.append(named | {"name": "process_name", "args": {"name": f"rank {rank}"}})
            events += [
                named | {"name": "thread_name", "tid": tid, "args": {"name": stream}}
                for tid, stream in enumerate(STREAMS, 1)
            ]
            events += [
                {
                    "ph": "X",
                    "pid": rank,
                    "tid": STREAMS.index(step.stream) + 1,
                    "name": step.name,
                    "ts": step.start_ms * 1e3,
                    "dur": (step.end_ms - step.start_ms) * 1e3,
                    "args": {"what": step.what, "line": step.line},
                }
                for step in steps
            ]
        trace = {"traceEvents": events, "metadata": {"version": TRACE_VERSION}}
        Path(path).write_text(json.dumps(trace) + "\n")


@public
def profile(run: Callable[[], Any], runs: int = 3, warmup: int = 1) -> Profile:
    """Times the steps of the plans that `run()` runs. Every rank calls it and gets all of them."""
    if runs < 1:
        raise FuserError(f"runs must be 1 or more, got {runs}")
    session, recorded = current_session(), []
    for _ in range(warmup + runs):
        session.backend.synchronize()
        session.world.barrier()
        with session.backend.record_steps() as steps:
            run()
        recorded.append(_measured(steps))
    own = session.world.rank, min(recorded[warmup:], key=_compute_ms)
    return Profile(dict(session.world.allgather(own)))


def _measured(steps: list[tuple[Step, float, float]]) -> list[MeasuredStep]:
    """Transfers that MPI runs side by side are shown one after the other, as they end."""
    found, link = [], 0.0
    for step, start, end in steps:
        if isinstance(step, Kernel):
            found.append(
                MeasuredStep(STREAMS[0], step.scheduler, step.label, step.line, start, end)
            )
        elif isinstance(step, Start):
            routine, what = step.transfer.routine, f"{transfer_bytes(step)} bytes"
            start, link = max(start, link), max(end, link)
            found.append(MeasuredStep(STREAMS[1], routine, what, step.line, start, link))
    return found


def _compute_ms(steps: list[MeasuredStep]) -> float:
    return sum(step.end_ms - step.start_ms for step in steps if step.stream == STREAMS[0])
