"""The values of the first stage of a reduction that `TensorView.rfactor` has split in two."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fuser_dist import ops
from fuser_dist.ir import domains
from fuser_dist.ir.dtypes import identity
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.creation import iota


@dataclass(frozen=True, eq=False)
class FirstStage:
    """It reduces the `listed` axes of `logical`, and leaves the other reduction axes for later."""

    compute: Callable[..., Any]  # the whole reduction
    operand: int  # the one that is reduced
    combine: str
    whole: dict[domains.IterDomain, int]  # that operand's axis for each reduced one, before splits
    logical: Sequence[domains.IterDomain]
    listed: Sequence[domains.IterDomain]

    @property
    def kept(self) -> list[domains.IterDomain]:
        return [axis for axis in self.logical if axis not in self.listed]

    def __call__(self, views: Sequence[Any], sizes: Sequence[int]) -> Any:
        """Each partial result is the whole reduction, with all other elements masked out."""
        x, size_of = views[self.operand], dict(zip(self.logical, sizes, strict=True))
        kept = self.kept
        later = [axis for axis in kept if axis.is_reduction]
        places = [_place(axis, self.whole, x.shape) for axis in later]
        parts = []
        for index in itertools.product(*(range(size_of[axis]) for axis in later)):
            part = x
            for place, i in zip(places, index, strict=True):
                rest = ops.full((), identity(self.combine, x.dtype), x.dtype)
                part = ops.where(place == i, part, rest)
            parts.append(self.compute(*replaced(views, self.operand, part)))
        stacked = ops.reshape(ops.stack(parts), [*map(size_of.get, later), *parts[0].shape])
        return ops.moveaxis(stacked, range(len(later)), [kept.index(axis) for axis in later])


def _extent(axis: domains.IterDomain, whole: dict[domains.IterDomain, int], shape: Any) -> int:
    origin = axis.origin
    if origin is None:
        return int(shape[whole[axis]])
    if isinstance(origin, domains.Merge):
        return _extent(origin.outer, whole, shape) * _extent(origin.inner, whole, shape)
    if axis is (origin.inner if origin.by_inner else origin.outer):
        return origin.factor
    return -(-_extent(origin.source, whole, shape) // origin.factor)


def _place(axis: domains.IterDomain, whole: dict[domains.IterDomain, int], shape: Any) -> Any:
    """The index on a loop axis of each element of the reduced operand."""
    origin = axis.origin
    if origin is None:
        return iota(shape, whole[axis])
    step = _extent(origin.inner, whole, shape)
    if isinstance(origin, domains.Merge):
        return _place(origin.outer, whole, shape) * step + _place(origin.inner, whole, shape)
    source = _place(origin.source, whole, shape)
    return source // step if axis is origin.outer else source % step
