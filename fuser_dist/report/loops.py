"""What a plan says about its microbatches, and about all the stages of a pipeline."""

from collections.abc import Iterator

from fuser_dist.plan.loops import Loop
from fuser_dist.plan.plan import RankPlan
from fuser_dist.plan.steps import Step
from fuser_dist.report.facts import duration, listed

_LETTERS = {"forward": "F", "backward": "B", "forward and backward": "FB", "weight gradients": "W"}
_KINDS = {*_LETTERS, "handover"}
_MOST_TURNS = 24  # that are shown of one stage


def loop_lines(plan: RankPlan) -> Iterator[str]:
    for loop in plan.loops:
        if not loop.runs_once:
            where = f" on {len(loop.stages)} stages" if loop.stages else ""
            yield f"{loop.count} microbatches{where} take {duration(loop.seconds)}"
            for stage in range(len(loop.stages)):
                yield from _stage_lines(loop, stage)


def _stage_lines(loop: Loop, stage: int) -> Iterator[str]:
    own = {i: job for i, job in enumerate(loop.jobs) if job.stages == (stage,)}
    idle = loop.seconds - loop.count * sum(loop.job_seconds[i] for i in own)
    times = ", ".join(f"{job.name} {duration(loop.job_seconds[i])}" for i, job in own.items())
    ranks = listed(loop.stages[stage])
    yield f"  stage {stage}, ranks {ranks}: {times}; idle {duration(max(idle, 0))}"
    # Where a stage has several sections of one kind, as when it is interleaved, primes count them.
    names = [job.name for job in own.values()]
    marks = {i: "'" * names[:k].count(job.name) for k, (i, job) in enumerate(own.items())}
    turns = [f"{_LETTERS[own[i].name]}{marks[i]}{n}" for i, n, _, _ in loop.turns if i in own]
    yield "      " + " ".join(turns[:_MOST_TURNS]) + " ..." * (len(turns) > _MOST_TURNS)


def headings(plan: RankPlan) -> dict[Step, str]:
    """What stands above the first step of each section."""
    found = {}
    for loop in plan.loops:
        for job, steps in zip(loop.jobs, loop.steps, strict=True):
            where = " to ".join(f"stage {stage}" for stage in job.stages)
            where = f", {where}" if loop.stages else ""
            often = f"{job.name}{where}, {loop.count} times"
            if steps:
                found[steps[0]] = often if job.name in _KINDS else f"{job.name} the microbatches"
    return found
