"""How long each section of a pipeline takes. All ranks order their turns by the same figures."""

from collections import defaultdict

from fuser_dist.ir.target import Rates
from fuser_dist.lowering.microbatches.remade import mesh_of
from fuser_dist.lowering.microbatches.sections import Section, Sectioned
from fuser_dist.lowering.overlap.ordering import order
from fuser_dist.lowering.overlap.tasks import phases


def with_estimates(program: Sectioned, rates: Rates, overlap: bool) -> Sectioned:
    """Without a pipeline there is no order to choose, and each rank goes by its own steps."""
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
