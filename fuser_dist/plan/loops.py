"""`Loop`: steps that are planned once, and run for each microbatch."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from fuser_dist.plan.steps import Step, Wait
from fuser_dist.plan.turns import Job, Turn, finish_time, leads, take_turns

Steps = tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Loop:
    """What a plan does before or after its microbatches is a loop of one job, with a count of 1."""

    count: int
    stages: tuple[tuple[int, ...], ...]  # the ranks of each, if this is a pipeline
    jobs: tuple[Job, ...]
    steps: tuple[Steps, ...]  # this rank's, for each job
    # The seconds of each job by its stage's own steps. Those in `jobs` only decide the order.
    price: Callable[[], Sequence[float]] | None = None

    @property
    def runs_once(self) -> bool:
        """Whether its steps simply run as they are listed."""
        return self.count == 1 and not self.stages

    @cached_property
    def turns(self) -> list[Turn]:
        """Of all stages. They are worked out when first needed, which is not while planning."""
        return take_turns(self.jobs, self.count)

    @cached_property
    def job_seconds(self) -> Sequence[float]:
        return self.price() if self.price else [job.seconds for job in self.jobs]

    @cached_property
    def seconds(self) -> float:
        return finish_time(self.jobs, self.turns, self.job_seconds)

    def order(self) -> Iterator[tuple[Steps, int]]:
        """This rank's steps as they run, with their microbatch.

        A handover is started in its turn. It is waited for only when its data is read, or its
        memory is needed again.
        """
        readers = leads(self.jobs)
        flying: deque[tuple[int, int, Steps]] = deque()

        def landed(job: int, microbatch: int) -> Iterator[tuple[Steps, int]]:
            while any(j == job and i <= microbatch for j, i, _ in flying):
                _, i, rest = flying.popleft()  # transfers end in order
                yield rest, i

        for job, microbatch, _, _ in self.turns:
            own = self.steps[job]
            if not own:
                continue
            for need in self.jobs[job].needs:
                yield from landed(need, microbatch)
            for reader, lead in readers[job].items():
                yield from landed(reader, microbatch - lead)
            if self.jobs[job].is_handover:
                yield from landed(job, microbatch - max(readers[job].values(), default=1))
                wait = next((i for i, step in enumerate(own) if isinstance(step, Wait)), len(own))
                flying.append((job, microbatch, own[wait:]))
                own = own[:wait]
            yield own, microbatch
        yield from ((rest, microbatch) for _, microbatch, rest in flying)
