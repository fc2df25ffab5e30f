"""`IterDomain`s, the splits and merges between them, and a tensor's three domains."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fuser_dist.errors import ShardingError
from fuser_dist.ir.layout import Layout
from fuser_dist.mesh.parallel_type import ParallelType


class IterDomain:
    """One axis of a domain. `origin` made it, and `use` turned it into others."""

    def __init__(
        self,
        extent: int,
        is_reduction: bool = False,
        origin: "Split | Merge | None" = None,
        parallel_type: ParallelType = ParallelType.Serial,
    ) -> None:
        self.extent = extent
        self.is_reduction = is_reduction
        self.origin = origin
        self.parallel_type = parallel_type
        self.use: Split | Merge | None = None

    def parallelize(self, parallel_type: ParallelType) -> None:
        if not isinstance(parallel_type, ParallelType):
            raise ShardingError(f"parallelize takes a ParallelType, got {parallel_type!r}")
        if self.use is not None:
            raise ShardingError(
                f"{self} was split or merged: parallelize an axis of the loop domain"
            )
        self.parallel_type = parallel_type

    @property
    def is_device(self) -> bool:
        return self.parallel_type.mesh_axis is not None

    def roots(self) -> list["IterDomain"]:
        """The logical axes that this one derives from; a logical axis derives from itself."""
        if self.origin is None:
            return [self]
        if isinstance(self.origin, Split):
            return self.origin.source.roots()
        return list(dict.fromkeys(self.origin.outer.roots() + self.origin.inner.roots()))

    def sources(self) -> list["IterDomain"]:
        """The axes that this one was split from or merged of."""
        if isinstance(self.origin, Merge):
            return [self.origin.outer, self.origin.inner]
        return [self.origin.source] if self.origin else []

    def lineage(self) -> set["IterDomain"]:
        """This axis, and all that it derives from."""
        return {self}.union(*(source.lineage() for source in self.sources()))

    def pieces(self) -> list["IterDomain"]:
        """What splits have made of this axis, outermost first."""
        if isinstance(self.use, Split):
            return self.use.outer.pieces() + self.use.inner.pieces()
        return [self]

    def __repr__(self) -> str:
        kind = "S" if self.parallel_type is ParallelType.Serial else self.parallel_type.value
        return f"{'r' if self.is_reduction else 'i'}{kind}{{{self.extent}}}"


class Split:
    """Cuts `source` in two. The piece on the side of `factor` has that extent."""

    def __init__(self, source: IterDomain, factor: int, inner: bool = True) -> None:
        self.source, self.factor, self.by_inner = source, factor, inner
        rest = -(-source.extent // factor)
        self.outer = IterDomain(rest if inner else factor, source.is_reduction, self)
        self.inner = IterDomain(factor if inner else rest, source.is_reduction, self)
        source.use = self


class Merge:
    def __init__(self, outer: IterDomain, inner: IterDomain) -> None:
        self.outer, self.inner = outer, inner
        self.result = IterDomain(outer.extent * inner.extent, outer.is_reduction, self)
        outer.use = inner.use = self


@dataclass(eq=False)
class Domains:
    """A tensor's logical and loop domains, and its memory order if one was chosen."""

    logical: list[IterDomain]
    loop: list[IterDomain]
    chosen_allocation: list[IterDomain] | None = None

    @staticmethod
    def of(logical: Iterable[IterDomain]) -> "Domains":
        axes = list(logical)
        return Domains(axes, axes.copy())

    @property
    def allocation(self) -> list[IterDomain]:
        """The pieces of the logical axes, slowest in memory first."""
        axes = self.logical if self.chosen_allocation is None else self.chosen_allocation
        return [piece for axis in axes for piece in axis.pieces()]

    @property
    def memory_order(self) -> list[IterDomain]:
        """The logical axes that take memory, slowest first. An array has one stride for each, so
        an axis lies where its innermost piece does, device pieces aside."""
        allocation = self.allocation

        def place(axis: IterDomain) -> int:
            return allocation.index(max(axis.pieces()[::-1], key=lambda p: not p.is_device))

        return sorted((axis for axis in self.logical if not axis.is_reduction), key=place)

    def layout(self, shape: tuple[int, ...]) -> Layout:
        """The strides of a rank's part, of that `shape`. Each axis is padded to hold its pieces."""
        axes = [axis for axis in self.logical if not axis.is_reduction]
        padded = [math.prod(p.extent for p in axis.pieces() if not p.is_device) for axis in axes]
        order = [axes.index(axis) for axis in self.memory_order]
        return Layout(shape, Layout.dense(tuple(padded), order).strides)

    def position(self, axis: int) -> int:
        count = len(self.loop)
        if not hasattr(axis, "__index__") or not -count <= axis < count:
            raise ShardingError(f"axis {axis!r} is out of range for the loop domain {self.loop}")
        return operator.index(axis) % count

    def _serial(self, axis: int, verb: str) -> int:
        at = self.position(axis)
        if self.loop[at].parallel_type is not ParallelType.Serial:
            raise ShardingError(f"cannot {verb} the parallelized axis {self.loop[at]}")
        return at

    def split(self, axis: int, factor: int, inner: bool = True) -> None:
        at = self._serial(axis, "split")
        if not hasattr(factor, "__index__") or factor < 1:
            raise ShardingError(f"the factor of a split must be a positive integer, got {factor!r}")
        split = Split(self.loop[at], operator.index(factor), inner)
        self.loop[at : at + 1] = split.outer, split.inner

    def merge(self, outer: int, inner: int) -> None:
        first, second = self._serial(outer, "merge"), self._serial(inner, "merge")
        if first == second or self.loop[first].is_reduction != self.loop[second].is_reduction:
            raise ShardingError(f"cannot merge axis {outer} with axis {inner} of {self.loop}")
        self.loop[min(first, second)] = Merge(self.loop[first], self.loop[second]).result
        del self.loop[max(first, second)]

    def reorder(self, old_to_new: Mapping[int, int] | Sequence[int]) -> None:
        """Moves the listed axes; the others fill the gaps in their order."""
        pairs = old_to_new.items() if isinstance(old_to_new, Mapping) else enumerate(old_to_new)
        moves = {self.position(new): self.loop[self.position(old)] for old, new in pairs}
        if len(set(moves.values())) < len(old_to_new):
            raise ShardingError(f"reorder {old_to_new} names an axis or a position twice")
        rest = (axis for axis in self.loop if axis not in moves.values())
        self.loop = [moves[i] if i in moves else next(rest) for i in range(len(self.loop))]

    def set_allocation(self, axes: Iterable[IterDomain]) -> None:
        chosen = [piece for axis in axes for piece in _unmerged(axis)]
        given = [piece for axis in chosen for piece in axis.pieces() if not piece.is_reduction]
        needed = [p for axis in self.logical for p in axis.pieces() if not p.is_reduction]
        if len(given) != len(needed) or set(given) != set(needed):
            raise ShardingError(f"the allocation domain {chosen} must hold each of {needed} once")
        self.chosen_allocation = chosen

    def sharded_axis(self, parallel_type: ParallelType) -> int | None:
        """Which axis of the tensor lies on this device type. Reduction axes do not count."""
        kept = [axis for axis in self.logical if not axis.is_reduction]
        for axis in self.loop:
            if axis.parallel_type is parallel_type and not axis.is_reduction:
                return kept.index(self.logical_origin(axis))
        return None

    def logical_origin(self, axis: IterDomain) -> IterDomain:
        roots = axis.roots()
        if len(roots) != 1 or roots[0] not in self.logical or axis not in roots[0].pieces():
            raise ShardingError(
                f"the axis {axis} derives from no single logical axis of {self.logical}"
            )
        return roots[0]


def _unmerged(axis: IterDomain) -> list[IterDomain]:
    if not isinstance(axis, IterDomain):
        raise ShardingError(f"an allocation domain is a list of IterDomains, got {axis!r}")
    if isinstance(axis.origin, Merge):
        return _unmerged(axis.origin.outer) + _unmerged(axis.origin.inner)
    return [axis]


def count_leading_parallel(loop: Sequence[IterDomain]) -> int:
    """Where a scheduler starts: after the parallel axes that lead `loop`, of whatever type.

    Serial reduction axes are ignored. Any other serial axis ends the lead, and a parallel axis
    after it is an error.
    """
    count, serial = 0, None
    for position, axis in enumerate(loop, 1):
        if axis.parallel_type is not ParallelType.Serial:
            if serial is not None and not axis.is_reduction:
                raise ShardingError(
                    f"the parallel axis {axis} follows the serial {serial} in {loop}"
                )
            count = position if serial is None else count
        elif not axis.is_reduction:
            serial = axis
    return count
