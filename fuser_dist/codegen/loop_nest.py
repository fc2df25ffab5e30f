"""`LoopNest`: the loop domain that a scheduler splits and parallelizes. It sizes the launch."""

import math
from collections.abc import Sequence

from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.domains import Domains, IterDomain, count_leading_parallel
from fuser_dist.mesh.parallel_type import ParallelType

Piece = tuple[int, ParallelType]


def device_axes(segment: Segment) -> tuple[Piece, ...]:
    """Over which the segment's largest sharded tensor lies."""
    tensors = [t for node in segment.nodes for t in (*node.inputs, *node.outputs) if t.sharding]
    largest = max(tensors, key=lambda tensor: tensor.size, default=None)
    cuts = [cut for own in largest.placed.cuts for cut in own] if largest else []
    cuts.sort(key=lambda cut: cut.axis, reverse=True)
    return tuple((cut.size, ParallelType.of_mesh_axis(cut.axis)) for cut in cuts)


class LoopNest:
    def __init__(
        self, segment: Segment, extents: Sequence[int], reduced: int | None = None
    ) -> None:
        """`extents` are local, and follow the device axes. `reduced` numbers one of them."""
        devices = [IterDomain(size, parallel_type=kind) for size, kind in device_axes(segment)]
        self.axes = [IterDomain(extent, i == reduced) for i, extent in enumerate(extents)]
        self.domains = Domains.of(devices + self.axes)
        self.start = count_leading_parallel(self.domains.loop)
        self.uninlinable: list[IterDomain] = []

    def tile(self, axis: int, rest: ParallelType, *pieces: Piece) -> None:
        """Splits `pieces`, listed from outer to inner, off an axis. What is left runs as `rest`."""
        at = self.domains.loop.index(self.axes[axis], self.start)
        for factor, kind in reversed(pieces):
            self.domains.split(at, factor)
            self.domains.loop[at + 1].parallelize(kind)
        self.domains.loop[at].parallelize(rest)

    def extent(self, kind: ParallelType) -> int:
        own = self.domains.loop[self.start :]
        return math.prod(axis.extent for axis in own if axis.parallel_type is kind)

    @property
    def inline_position(self) -> int:
        """Producers are computed to the left of all that derives from an uninlinable axis."""
        loop = self.domains.loop
        held = (i for i, axis in enumerate(loop) if set(axis.roots()) & set(self.uninlinable))
        return next(held, len(loop))
