"""Carries a Stream axis that was set by hand to the pass that cuts the program into chunks."""

from dataclasses import dataclass

from fuser_dist.ir.domains import Domains
from fuser_dist.mesh.parallel_type import ParallelType
from fuser_dist.ops.pointwise import Identity


@dataclass(frozen=True)
class Streamed(Identity):
    """Its operand, which should be made in `chunks` pieces of `axis`."""

    axis: int
    chunks: int


def streamed(domains: Domains) -> Streamed | None:
    """The first Stream axis of a loop domain. One that the op reduces cuts nothing."""
    kept = [axis for axis in domains.logical if not axis.is_reduction]
    for axis in domains.loop:
        if axis.parallel_type is ParallelType.Stream and not axis.is_reduction:
            return Streamed(kept.index(axis.roots()[0]), axis.extent)
    return None
