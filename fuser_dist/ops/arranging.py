"""Ops that split, repeat and reorder elements. All are compositions."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.factors import Shape
from fuser_dist.ops import arguments
from fuser_dist.ops.arguments import Axes, as_axes, as_axis, as_int, as_ints, as_shape, replaced
from fuser_dist.ops.creation import arange
from fuser_dist.ops.indexing import take
from fuser_dist.ops.searching import unknown_shape
from fuser_dist.ops.shape import broadcast_to, expand_dims, moveaxis, permute_dims, reshape, squeeze
from fuser_dist.ops.slicing import concat, narrow, pick_range
from fuser_dist.ops.tensor_view import Operand, TensorView, as_view


def split(x: Operand, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[TensorView]:
    """Into that many equal parts, or before each of the given positions."""
    x = as_view(x)
    axis = as_axis(axis, x.ndim, "split")
    extent, edges = x.shape[axis], as_ints(indices_or_sections, "split: indices_or_sections")
    if isinstance(indices_or_sections, int | np.integer):
        (count,) = edges
        if count < 1 or extent % count:
            raise ShapeError(
                f"split: axis {axis} of extent {extent} has no {count} equal parts; "
                "give the positions to split at"
            )
        edges = tuple(i * extent // count for i in range(1, count))
    stretches = itertools.pairwise([0, *edges, extent])
    return [pick_range(x, axis, range(extent)[start:stop]) for start, stop in stretches]


def unstack(x: Operand, axis: int = 0) -> tuple[TensorView, ...]:
    x = as_view(x)
    axis = as_axis(axis, x.ndim, "unstack")
    return tuple(squeeze(narrow(x, axis, i, i + 1), axis) for i in range(x.shape[axis]))


def swapaxes(x: Operand, axis1: int, axis2: int) -> TensorView:
    x = as_view(x)
    a, b = (as_axis(axis, x.ndim, "swapaxes") for axis in (axis1, axis2))
    return permute_dims(x, [{a: b, b: a}.get(i, i) for i in range(x.ndim)])


def flip(x: Operand, axis: Axes = None) -> TensorView:
    result = as_view(x)
    for i in as_axes(axis, result.ndim, "flip"):
        result = pick_range(result, i, range(result.shape[i])[::-1])
    return result


def roll(x: Operand, shift: int | Sequence[int], axis: Axes = None) -> TensorView:
    result = as_view(x)
    if axis is None:
        return reshape(roll(reshape(result, result.size), shift, 0), result.shape)
    shifts, axes = as_ints(shift, "roll: shift"), as_ints(axis, "roll: axis")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll: shift {shift} and axis {axis} differ in length")
    for by, given in np.broadcast(shifts, axes):
        i = as_axis(given, result.ndim, "roll")
        if result.size and (edge := -int(by) % result.shape[i]):
            result = concat(split(result, [edge], i)[::-1], i)
    return result


def _stretch(x: TensorView, axis: int, times: int, whole: bool) -> TensorView:
    """Repeats the `whole` axis, or each of its elements."""
    if times == 1:
        return x
    new = axis if whole else axis + 1
    spread = expand_dims(x, new)
    spread = broadcast_to(spread, replaced(spread.shape, new, times))
    return reshape(spread, replaced(x.shape, axis, x.shape[axis] * times))


def tile(x: Operand, repetitions: int | Sequence[int]) -> TensorView:
    x, counts = as_view(x), as_shape(repetitions, "tile: repetitions")
    result = expand_dims(x, range(len(counts) - x.ndim))
    for axis, times in enumerate(counts, result.ndim - len(counts)):
        result = _stretch(result, axis, times, whole=True)
    return result


def repeat(x: Operand, repeats: Any, axis: int | None = None) -> TensorView:
    x = as_view(x) if axis is not None else reshape(x, as_view(x).size)
    axis = as_axis(0 if axis is None else axis, x.ndim, "repeat")
    if isinstance(repeats, TensorView):
        raise unknown_shape("repeat by traced counts", "give Python integers or a NumPy array")
    counts = as_ints(repeats, "repeat: repeats")
    if len(counts) not in (1, x.shape[axis]) or min(counts, default=0) < 0:
        raise ShapeError(
            f"repeat: repeats must be one count of 0 or more, or {x.shape[axis]}, got {repeats}"
        )
    if len(set(counts)) > 1:
        as_shape(sum(counts), "repeat: repeats")
        return take(x, np.repeat(np.arange(len(counts)), counts), axis)
    return _stretch(x, axis, max(counts, default=1), whole=False)


def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> TensorView:
    x, offset = moveaxis(x, (axis1, axis2), (-2, -1)), as_int(offset, "diagonal: offset")
    row, column = max(-offset, 0), max(offset, 0)
    steps = arange(max(min(x.shape[-2] - row, x.shape[-1] - column), 0))
    result: TensorView = x[..., steps + row, steps + column]
    return result


def broadcast_shapes(*shapes: Any) -> Shape:
    return arguments.broadcast_shapes([(), *map(as_shape, shapes)], "broadcast_shapes")


def broadcast_arrays(*arrays: Operand) -> tuple[TensorView, ...]:
    views = [as_view(array) for array in arrays]
    shape = broadcast_shapes(*(view.shape for view in views))
    return tuple(broadcast_to(view, shape) for view in views)
