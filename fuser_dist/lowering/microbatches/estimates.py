"""How long each section takes.

All ranks order a pipeline's turns by the same figures, which come from the global program. The time
that a plan reports goes by real steps, which know what a GEMM has taken in.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from fuser_dist.ir.target import Rates
from fuser_dist.lowering.microbatches.remade import mesh_of
from fuser_dist.lowering.microbatches.sections import Section, Sectioned
from fuser_dist.lowering.overlap.ordering import order
from fuser_dist.lowering.overlap.tasks import phases
from fuser_dist.plan.loops import Loop, Steps
from fuser_dist.plan.timeline import timeline


def with_estimates(program: Sectioned, rates: Rates, overlap: bool) -> Sectioned:
    """Without a pipeline there is no order to choose."""
    if not any(own.stages for own in program.rounds):
        return program

    def timed(section: Section) -> Section:
        by_mesh: dict[object, float] = defaultdict(float)
        for _, tasks in phases(section.fusion, rates):
            for task in tasks:
                by_mesh[mesh_of(task.nodes[0])] += task.seconds
        # Before and after the loop the stages work side by side, and all do what is on no mesh.
        seconds = by_mesh.pop(None, 0.0) + max(by_mesh.values(), default=0.0)
        if overlap and len(by_mesh) == 1:
            seconds = order(section.fusion, rates).seconds
        return section._replace(job=section.job._replace(seconds=seconds))

    return program.with_sections(timed)


def priced(
    loops: Sequence[Loop], loops_of_rank: Callable[[int], Sequence[Loop]], rates: Rates
) -> list[Loop]:
    """A pipeline is priced by the steps of each stage's first rank, planned when first needed."""
    ranks = sorted({stage[0] for loop in loops for stage in loop.stages})
    plans = cache(lambda: [loops_of_rank(rank) for rank in ranks] or [loops])

    def seconds(steps: Steps) -> float:
        return max((span.end for span in timeline(steps, rates)), default=0.0)

    def price(i: int) -> list[float]:
        return [
            job.seconds if job.is_handover else max(seconds(own[i].steps[j]) for own in plans())
            for j, job in enumerate(loops[i].jobs)
        ]

    return [replace(loop, price=partial(price, i)) for i, loop in enumerate(loops)]
