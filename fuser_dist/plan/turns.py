"""The order in which the sections of a loop take their turns on the microbatches.

There is no table of pipeline schedules here. Each stage simply runs its most urgent section that
is ready, and no section may get more than its lead ahead of a reader. The leads that
`lowering/microbatches/stages.py` sets turn that into one forward, one backward.
"""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Job(NamedTuple):
    """A section of a loop, as all ranks see it."""

    name: str
    stages: tuple[int, ...]  # where it computes; or, for a handover, its sender and its receiver
    # The earlier jobs whose results it reads, each with its lead: that job may start microbatch
    # i + lead only when this one has finished microbatch i.
    needs: Mapping[int, int]
    level: int = 0  # how many handovers a microbatch has passed before it
    can_wait: bool = False  # no other stage needs it, so it fills time that would be idle
    seconds: float = 0.0

    @property
    def is_handover(self) -> bool:
        return len(self.stages) > 1


class Turn(NamedTuple):
    job: int
    microbatch: int
    start: float
    end: float


def leads(jobs: Sequence[Job]) -> list[dict[int, int]]:
    """For each job, its readers, and how far it may get ahead of each."""
    found: list[dict[int, int]] = [{} for _ in jobs]
    for reader, job in enumerate(jobs):
        for need, lead in job.needs.items():
            found[need][reader] = lead
    return found


def take_turns(jobs: Sequence[Job], count: int) -> list[Turn]:
    """Every job on each of `count` microbatches, in the one order that all ranks follow.

    Since they share it, the first unfinished turn never waits for a later one, so no rank hangs
    even where a send blocks until it is received. Computing counts from its end and a handover
    from its start: a receiver thus posts the receive before the work that runs beside it.
    """
    readers = leads(jobs)
    # A stage computes one thing at a time, and beside that sends or receives one thing.
    uses = [{(stage, job.is_handover) for stage in job.stages} for job in jobs]
    affected = [
        {*job.needs, *readers[i], *(j for j, other in enumerate(uses) if other & uses[i])}
        for i, job in enumerate(jobs)
    ]
    done, busy = [0] * len(jobs), set[tuple[int, bool]]()
    width = 1 + max(stage for job in jobs for stage in job.stages)
    length = 1 + max(job.level for job in jobs) // 2

    def priority(i: int) -> tuple[bool, int, int]:
        # Microbatches travel in waves of one for each stage, and a wave follows when the one
        # before has had time for all of forward. That interleaves the stages of one mesh.
        wave, place = divmod(done[i], width)
        return jobs[i].can_wait, wave * length + place + jobs[i].level, i

    def is_ready(i: int) -> bool:
        return (
            done[i] < count
            and busy.isdisjoint(uses[i])
            and all(done[need] > done[i] for need in jobs[i].needs)
            and all(done[i] - done[reader] < lead for reader, lead in readers[i].items())
        )

    turns: list[Turn] = []
    running: list[tuple[float, int]] = []
    now, candidates = 0.0, set(range(len(jobs)))
    while candidates:
        for i in sorted(candidates, key=priority):
            if is_ready(i):
                busy |= uses[i]
                turns.append(Turn(i, done[i], now, now + jobs[i].seconds))
                heapq.heappush(running, (turns[-1].end, i))
        candidates = set()
        while running and (not candidates or running[0][0] == now):
            now, i = heapq.heappop(running)
            done[i] += 1
            busy -= uses[i]
            candidates |= affected[i]
    return sorted(turns, key=lambda turn: turn.start if jobs[turn.job].is_handover else turn.end)


def finish_time(jobs: Sequence[Job], turns: Sequence[Turn], seconds: Sequence[float]) -> float:
    """When these turns end, in their order, if each job takes so many `seconds`."""
    readers = leads(jobs)
    ends: dict[tuple[int, int], float] = {}
    free: dict[tuple[int, bool], float] = {}
    for i, microbatch, _, _ in turns:
        uses = [(stage, jobs[i].is_handover) for stage in jobs[i].stages]
        after = [ends[need, microbatch] for need in jobs[i].needs]
        after += [ends.get((reader, microbatch - lead), 0.0) for reader, lead in readers[i].items()]
        ends[i, microbatch] = max([*after, *(free.get(use, 0.0) for use in uses)]) + seconds[i]
        free.update(dict.fromkeys(uses, ends[i, microbatch]))
    return max(ends.values())
