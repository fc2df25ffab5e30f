"""`LoopNest`: all that a scheduler decides. `Loops` turns it into indices, guards and loops."""

import functools
import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.domains import Domains, IterDomain, Split, count_leading_parallel
from fuser_dist.mesh.parallel_type import ParallelType

Piece = tuple[int, ParallelType]
BLOCKS = (ParallelType.BIDx, ParallelType.BIDy)
THREADS = (ParallelType.TIDx, ParallelType.TIDy)
SEQUENTIAL = (ParallelType.Serial, ParallelType.Group)


class Hold(Enum):
    """Where a producer's values stay while the loops right of the inline position run."""

    REGISTERS = "registers"
    SHARED = "shared"


class Limit(NamedTuple):
    """Where an axis ends, if that is before its extent."""

    text: str  # a CUDA expression
    least: int = 0  # what it is known to reach


def device_axes(segment: Segment) -> tuple[Piece, ...]:
    """Over which the segment's largest sharded tensor lies."""
    tensors = [t for node in segment.nodes for t in (*node.inputs, *node.outputs) if t.sharding]
    largest = max(tensors, key=lambda tensor: tensor.size, default=None)
    cuts = [cut for own in largest.placed.cuts for cut in own] if largest else []
    cuts.sort(key=lambda cut: cut.axis, reverse=True)
    return tuple((cut.size, ParallelType.of_mesh_axis(cut.axis)) for cut in cuts)


class LoopNest:
    """A kernel's loop domain. It starts with the device axes, which the kernel does not see.

    Each logical axis has a *role*, such as "row" or "column". Pieces take the roles of what they
    were made from, and a kernel's values say which roles they change with.
    """

    def __init__(self, own: Domains, roles: Sequence[str], devices: Sequence[Piece] = ()) -> None:
        """`own` has local extents, and `roles` names each of its logical axes."""
        leading = [IterDomain(size, parallel_type=kind) for size, kind in devices]
        self.axes = own.logical
        self.domains = Domains(leading + own.logical, leading + own.loop)
        self.start = count_leading_parallel(leading)
        self.roles = dict(zip(self.axes, roles, strict=True))
        # The extents of these are arguments, so that another size needs no other source.
        self.open: set[IterDomain] = set()
        # Producers are computed left of all that derives from these, and held.
        self.uninlinable: set[IterDomain] = set()
        self.with_barriers = {"row"}  # the roles whose loops have barriers inside
        self.hold = Hold.REGISTERS
        self.unrolls = True  # its Group axes, as it must where they index registers
        self.gathers_lanes = False  # whether loads may go lane by lane, so that stores need not
        self.stages = 1  # with 2, the next step's operands are fetched during this one
        self.cluster = 1  # how many neighbouring blocks share their shared memory
        self.persistent = False  # a Serial axis makes up for a grid that is launched smaller
        self.resident = 0  # blocks that must fit one multiprocessor's registers

    @staticmethod
    def over(segment: Segment | None, **extents: int) -> "LoopNest":
        """One logical axis for each role, not yet scheduled."""
        own = Domains.of(map(IterDomain, extents.values()))
        return LoopNest(own, list(extents), device_axes(segment) if segment else ())

    def split(self, axis: IterDomain, factor: int) -> tuple[IterDomain, IterDomain]:
        """The outer piece, and the inner one of extent `factor`."""
        at = self.domains.loop.index(axis, self.start)
        self.domains.split(at, factor)
        return self.domains.loop[at], self.domains.loop[at + 1]

    def merge(self, *axes: IterDomain) -> IterDomain:
        """One axis for all, which are listed from outer to inner."""

        def pair(outer: IterDomain, inner: IterDomain) -> IterDomain:
            first, second = (self.domains.loop.index(a, self.start) for a in (outer, inner))
            self.domains.merge(first, second)
            return self.domains.loop[min(first, second)]

        return functools.reduce(pair, axes)

    def move_last(self, *axes: IterDomain) -> None:
        self.domains.loop = [axis for axis in self.domains.loop if axis not in axes] + list(axes)

    def peel(self, axis: IterDomain, factor: int, kind: ParallelType) -> IterDomain:
        """Splits an inner piece off that runs as `kind`, and gives what is left."""
        rest, piece = self.split(axis, factor)
        piece.parallelize(kind)
        return rest

    def tile(self, axis: IterDomain, rest: ParallelType, *pieces: Piece) -> None:
        """Peels `pieces`, listed from outer to inner, off an axis. What is left runs as `rest`."""
        for piece in reversed(pieces):
            axis = self.peel(axis, *piece)
        axis.parallelize(rest)

    def leaves(self, *kinds: ParallelType, role: str | None = None) -> list[IterDomain]:
        """The kernel's loop axes, or those of them that have these types and that role."""
        return [
            axis
            for axis in self.domains.loop[self.start :]
            if (not kinds or axis.parallel_type in kinds)
            and (role is None or role in self.roles_of(axis))
        ]

    def extent(self, *kinds: ParallelType, role: str | None = None) -> int:
        return math.prod(axis.extent for axis in self.leaves(*kinds, role=role))

    @property
    def width(self) -> int:
        """The lanes of a vector."""
        return self.extent(ParallelType.Vectorize)

    def roles_of(self, axis: IterDomain) -> frozenset[str]:
        while axis not in self.roles and isinstance(axis.origin, Split):
            axis = axis.origin.source
        if axis in self.roles:
            return frozenset([self.roles[axis]])
        return frozenset[str]().union(*map(self.roles_of, axis.sources()))

    def is_open(self, axis: IterDomain) -> bool:
        made = axis.origin
        is_factor = isinstance(made, Split) and (axis is made.inner) == made.by_inner
        return axis in self.open or (not is_factor and any(map(self.is_open, axis.sources())))

    @property
    def inline_position(self) -> int:
        """Producers are computed inside this many axes of the loop domain."""
        loop = self.domains.loop
        held = (i for i, axis in enumerate(loop) if axis.lineage() & self.uninlinable)
        return next(held, len(loop))

    def sequential(self, *roles: str, inlined: bool | None = None) -> list[IterDomain]:
        """The loops that a thread runs over these roles, or over all. `inlined` picks those left
        of the inline position, or if False those right of it."""
        left = self.domains.loop[: self.inline_position]
        return [
            axis
            for axis in self.leaves(*SEQUENTIAL)
            if (not roles or self.roles_of(axis) <= set(roles))
            and inlined in (None, axis in left)
            and (axis.extent > 1 or self.is_open(axis))
        ]

    def hold_last_groups(self) -> None:
        """Loads what the innermost unrolled loops need before them, so it is in flight at once."""
        for axis in reversed(self.leaves(*SEQUENTIAL)):
            if axis.parallel_type is ParallelType.Group:
                self.uninlinable.add(axis)
            elif axis.extent > 1 or self.is_open(axis):
                break
