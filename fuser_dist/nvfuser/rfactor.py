"""`rfactor`: a reduction in two stages.

The tensor itself is still traced as one reduction, spread as the stages say. The first stage is
traced only if the program reads it.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

from fuser_dist import ops
from fuser_dist.errors import ShardingError
from fuser_dist.ir import domains
from fuser_dist.ir.dtypes import identity
from fuser_dist.nvfuser.axes import Axis
from fuser_dist.nvfuser.tensor_view import IterDomain, TensorView
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.creation import iota


def rfactor(tensor: TensorView, positions: Sequence[int]) -> TensorView:
    own, reduction = tensor.domains, tensor.reduction
    listed = [own.loop[own.position(i)] for i in positions]
    if reduction is None or reduction.combine is None or tensor.twins:
        raise ShardingError(f"rfactor takes a reduction or a matrix product once, got {tensor}")
    if not listed or not all(axis.is_reduction for axis in listed):
        raise ShardingError(f"rfactor: the positions {positions} of {tensor} must be reductions")

    logical = [p for a in own.logical for p in (tensor.loop_axes_of(a) if a.is_reduction else [a])]
    extents = {axis: IterDomain(tensor, axis).extent() for axis in logical}
    kept = [axis for axis in logical if axis not in listed]
    later = [axis for axis in kept if axis.is_reduction]
    operands = tensor.operands[: len(tensor.operands) - reduction.addends]

    def partial_results(views: Sequence[Any], sizes: Sequence[int]) -> Any:
        assert tensor.compute is not None and reduction.combine is not None
        x, size_of = views[reduction.operand], dict(zip(logical, sizes, strict=True))
        whole = {own.logical[i]: axis for i, axis in reduction.axes.items()}
        places = [_place(axis, whole, x.shape) for axis in later]
        parts = []
        for index in itertools.product(*(range(size_of[axis]) for axis in later)):
            part = x
            for place, i in zip(places, index, strict=True):
                rest = ops.full((), identity(reduction.combine, x.dtype), x.dtype)
                part = ops.where(place == i, part, rest)
            parts.append(tensor.compute(*replaced(views, reduction.operand, part)))
        stacked = ops.reshape(ops.stack(parts), [*map(size_of.get, later), *parts[0].shape])
        return ops.moveaxis(stacked, range(len(later)), [kept.index(axis) for axis in later])

    ordinary = iter(tensor.axes)
    axes = [Axis(extents[a].constant) if a.is_reduction else next(ordinary) for a in kept]
    sizes = list(extents.values())
    producer = TensorView(tensor.fusion, tensor.type, axes, partial_results, [operands, sizes])
    producer.mesh, tensor.first_stage = tensor.mesh, producer
    producer.domains = domains.Domains(*copy.deepcopy((logical, own.loop)))
    for i, (axis, twin) in enumerate(zip(logical, producer.domains.logical, strict=True)):
        if axis.is_reduction:
            twin.origin, twin.is_reduction = None, axis in listed
            tensor.twins[axis], producer.reduced_extents[i] = twin, extents[axis]
    own.loop = [axis for axis in own.loop if axis not in listed]
    return producer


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
