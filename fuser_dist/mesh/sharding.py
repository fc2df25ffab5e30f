"""`Sharding`: the one truth about where a tensor's elements lie."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fuser_dist.mesh.cuts import Cuts, largest_extent, owned_blocks, owned_extent, same_owners
from fuser_dist.mesh.device_mesh import DeviceMesh


class Sharding(NamedTuple):
    """A global shape, the cuts of each axis, and the mesh axes that still have to `combine`.

    Without a mesh, every rank of the job has the whole tensor. Mesh axes of one rank never
    appear. `==` compares spelling, which keeps cached decisions equal on all ranks;
    `same_owners` compares who owns what.
    """

    mesh: DeviceMesh | None
    shape: tuple[int, ...]
    cuts: tuple[Cuts, ...]
    pending: tuple[str, ...] = ()
    combine: str = "sum"

    @staticmethod
    def replicated(mesh: DeviceMesh | None, shape: tuple[int, ...]) -> "Sharding":
        return Sharding(mesh, shape, ((),) * len(shape))

    @property
    def cut_axes(self) -> tuple[str, ...]:
        """The mesh axes that cut the tensor."""
        return tuple(cut.axis for cuts in self.cuts for cut in cuts)

    @property
    def has_stored(self) -> bool:
        return any(cut.stored for cuts in self.cuts for cut in cuts)

    def with_cuts(self, axis: int, cuts: Cuts) -> "Sharding":
        return self._replace(cuts=(*self.cuts[:axis], cuts, *self.cuts[axis + 1 :]))

    def with_pending(self, pending: tuple[str, ...]) -> "Sharding":
        return self._replace(pending=pending, combine=self.combine if pending else "sum")

    def in_use(self) -> "Sharding":
        """Without the cuts that are only for storage."""
        return self._replace(cuts=tuple(tuple(c for c in cs if not c.stored) for cs in self.cuts))

    def same_owners(self, other: "Sharding") -> bool:
        return (
            self.mesh == other.mesh
            and self.pending == other.pending
            and all(map(same_owners, self.shape, self.cuts, other.cuts))
        )

    def holds(self, rank: int) -> bool:
        return self.mesh is None or rank in self.mesh

    def coordinates(self, rank: int) -> dict[str, int]:
        return {} if self.mesh is None else self.mesh.coordinates(rank)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        if not any(self.cuts):
            return self.shape
        at = self.coordinates(rank)
        return tuple(owned_extent(n, c, at) for n, c in zip(self.shape, self.cuts, strict=True))

    def largest_shape(self) -> tuple[int, ...]:
        """The shape that every shard fits in."""
        return _largest_shape(self.shape, self.cuts) if any(self.cuts) else self.shape

    def blocks(self, axis: int, rank: int) -> np.ndarray:
        """The (start, stop) rows of `axis` that `rank` owns. It stores them packed, in order."""
        return owned_blocks(self.shape[axis], self.cuts[axis], self.coordinates(rank))


@lru_cache(maxsize=4096)
def _largest_shape(shape: tuple[int, ...], cuts: tuple[Cuts, ...]) -> tuple[int, ...]:
    return tuple(map(largest_extent, shape, cuts))
