"""`x[key]` and `x.at[key]`, with NumPy's meaning."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError, public
from fuser_dist.ir.dtypes import BOOL
from fuser_dist.ir.factors import Shape
from fuser_dist.ops.arguments import as_int, broadcast_shapes, replaced
from fuser_dist.ops.creation import iota
from fuser_dist.ops.elementwise import where
from fuser_dist.ops.grids import asarray
from fuser_dist.ops.indexing import Scatter, checked, gather, scatter_sum, take_checked
from fuser_dist.ops.pointwise import astype
from fuser_dist.ops.ranges import fitting
from fuser_dist.ops.searching import unknown_shape
from fuser_dist.ops.shape import broadcast_to, moveaxis, reshape
from fuser_dist.ops.slicing import pick_range, spread_range
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view


def _entries(entry: Any) -> list[Any]:
    """One entry of a key, with its arrays as views. A mask of known values gives its positions."""
    if isinstance(entry, list | tuple | range):
        if any(isinstance(item, TensorView) for item in entry):
            return [asarray(entry)]
        entry = np.array(entry, None if len(entry) else np.int64)
    if isinstance(entry, np.ndarray) and entry.dtype == BOOL and entry.ndim:
        return [_Known(as_view(at), n) for at, n in zip(entry.nonzero(), entry.shape, strict=True)]
    is_array = hasattr(entry, "shape") and not isinstance(entry, np.generic)
    return [as_view(entry) if is_array else entry]


@dataclass(frozen=True, eq=False)
class _Known:
    """Where a NumPy mask is true along one of its axes."""

    positions: TensorView
    extent: int


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, TensorView) and entry.dtype == BOOL


def _parse(key: Any) -> list[Any]:
    return [one for entry in (key if isinstance(key, tuple) else [key]) for one in _entries(entry)]


def _without_ellipsis(entries: list[Any], shape: Shape) -> list[Any]:
    named = sum(e.ndim if _is_mask(e) else e is not None and e is not ... for e in entries)
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    if named > len(shape) or len(dots) > 1:
        raise ShapeError(f"too many indices, {tuple(entries)}, for a tensor of shape {shape}")
    at = dots[0] if dots else len(entries)
    return [*entries[:at], *[slice(None)] * (len(shape) - named), *entries[at + 1 :]]


def _range(entry: Any, axis: int, extent: int) -> range:
    if isinstance(entry, slice):
        given = (entry.start, entry.stop, entry.step)
        ends = [None if n is None else as_int(n, "a slice") for n in given]
        if ends[2] == 0:
            raise ShapeError("the step of a slice must not be 0")
        return range(extent)[slice(*ends)]
    position = as_int(entry, "an index")
    if isinstance(entry, bool) or not -extent <= position < extent:
        raise ShapeError(f"index {entry} is out of range for axis {axis} of extent {extent}")
    return range(position % extent, position % extent + 1)


class _Selection:
    """What a key selects: a range of each axis, and then a look-up on the axes that tensors index.

    Those axes are merged into one, so that several index tensors become a single flat index.
    """

    def __init__(self, shape: Shape, entries: list[Any]) -> None:
        self.ranges: list[range] = []
        self.indexed: list[int] = []
        self.shape: list[int] = []  # of the result
        indices, place = [], None
        for entry in _without_ellipsis(entries, shape):
            if entry is None:
                self.shape.append(1)
                continue
            if _is_mask(entry):
                raise unknown_shape("indexing with a traced mask", "use ops.where")
            axis = len(self.ranges)
            if isinstance(entry, _Known):
                if entry.extent != shape[axis]:
                    raise ShapeError(f"a mask of extent {entry.extent} does not fit {shape}")
                entry = entry.positions
            if isinstance(entry, TensorView):
                indices.append(checked(entry, shape[axis], "take", wrap=True))
                self.indexed.append(axis)
                entry = slice(None)
                place = len(self.shape) if place is None else place
            elif isinstance(entry, slice):
                self.shape.append(len(_range(entry, axis, shape[axis])))
            self.ranges.append(_range(entry, axis, shape[axis]))
        if place is None:
            return
        picks = broadcast_shapes([index.shape for index in indices], "the index tensors")
        self.index = indices[0]
        for axis, index in zip(self.indexed[1:], indices[1:], strict=True):
            self.index = self.index * shape[axis] + index
        # NumPy puts the indices' axes first if a slice stands between two of them.
        picking = [not (e is None or e is ... or isinstance(e, slice)) for e in entries]
        apart = sum(run for run, _ in itertools.groupby(picking)) > 1 and bool(picks)
        place, self.axis = (0, 0) if apart else (place, self.indexed[0])
        self.shape[place:place] = picks
        self.together = range(self.axis, self.axis + len(self.indexed))
        self.extents = [shape[axis] for axis in self.indexed]

    def _around(self, *middle: int) -> Shape:
        """The extents of the other axes, with `middle` in place of the indexed ones."""
        rest = [len(own) for axis, own in enumerate(self.ranges) if axis not in self.indexed]
        return (*rest[: self.axis], *middle, *rest[self.axis :])

    def _unmerged(self, x: TensorView) -> TensorView:
        split = reshape(x, (*x.shape[: self.axis], *self.extents, *x.shape[self.axis + 1 :]))
        return moveaxis(split, self.together, self.indexed)

    def read(self, x: TensorView) -> TensorView:
        for axis, own in enumerate(self.ranges):
            x = pick_range(x, axis, own)
        if self.indexed:
            x = moveaxis(x, self.indexed, self.together)
            merged = reshape(x, self._around(math.prod(self.extents)))
            x = take_checked(merged, self.index, self.axis)
        return reshape(x, self.shape)

    def write(self, x: TensorView, values: Operand, adds: bool) -> TensorView:
        update, inside = broadcast_to(astype(values, x.dtype), self.shape), as_view(True)
        if not update.size:
            return x
        if self.indexed:
            update, inside = self._scatter(update, adds)
        else:
            update = reshape(update, [len(own) for own in self.ranges])
        for axis, own in enumerate(self.ranges):
            if len(own) > 1:  # a single position is broadcast, so that the result lies as `x`
                update = spread_range(update, axis, own, x.shape[axis])
            if len(own) < x.shape[axis]:
                at = iota(x.shape, axis) - min(own[0], own[-1])
                inside = inside & (at >= 0) & (at <= abs(own[-1] - own[0]))
                inside = inside & (at % own.step == 0) if abs(own.step) > 1 else inside
        return where(inside, x + update if adds else update, x)

    def _scatter(self, values: TensorView, adds: bool) -> tuple[TensorView, TensorView]:
        """The values at the places that the index names, and which places those are."""
        count, axis = self.index.size, self.axis
        values, target = reshape(values, self._around(count)), self._around(math.prod(self.extents))
        line = (1,) * values.ndim
        index = reshape(self.index, replaced(line, axis, count))
        if count == 1:
            hit = iota(target, axis) == index
            return self._unmerged(broadcast_to(values, target)), self._unmerged(hit)
        if adds:
            return self._unmerged(scatter_sum(index, values, axis, target)), as_view(True)
        last = Scatter(axis, replaced(line, axis, target[axis]), "max")
        winner = apply(last, index, iota(index.shape, axis))
        return self._unmerged(gather(values, winner, axis)), self._unmerged(winner >= 0)


def getitem(x: Operand, key: Any) -> TensorView:
    x = as_view(x)
    return _Selection(x.shape, _parse(key)).read(x)


def _write_masked(x: TensorView, entries: list[Any], values: Operand, adds: bool) -> TensorView:
    """The number of true elements is unknown, so all of them get the same values."""
    entries = _without_ellipsis(entries, x.shape)
    at = next(i for i, entry in enumerate(entries) if _is_mask(entry))
    mask, after, update = entries.pop(at), len(entries) - at, astype(values, x.dtype)
    if update.ndim > after or not all(isinstance(e, slice) and e == slice(None) for e in entries):
        advice = (
            "give the mask alone, with values that are the same for all of it, or use ops.where"
        )
        raise unknown_shape("this use of a traced mask", advice)
    if mask.shape != x.shape[at : at + mask.ndim]:
        raise ShapeError(f"a mask of shape {mask.shape} does not fit {x.shape} from axis {at}")
    update = broadcast_to(update, x.shape)
    return where(reshape(mask, (*mask.shape, *[1] * after)), x + update if adds else update, x)


@dataclass(frozen=True, eq=False)
class At:
    """`x.at[key]`: as in JAX, its methods leave `x` as it is and give a new tensor."""

    x: TensorView
    key: Any = ()

    def __getitem__(self, key: Any) -> "At":
        return At(self.x, key)

    @public
    def get(self) -> TensorView:
        return getitem(self.x, self.key)

    @public
    def set(self, values: Operand) -> TensorView:
        """Of several equal indices the last wins."""
        return self._write(values, adds=False)

    @public
    def add(self, values: Operand) -> TensorView:
        """Equal indices all count."""
        return self._write(values, adds=True)

    def _write(self, values: Operand, adds: bool) -> TensorView:
        x, entries = as_view(self.x), _parse(self.key)
        values = values if adds else fitting(values, x.dtype)  # a sum wraps
        if any(map(_is_mask, entries)):
            return _write_masked(x, entries, values, adds)
        return _Selection(x.shape, entries).write(x, values, adds)
