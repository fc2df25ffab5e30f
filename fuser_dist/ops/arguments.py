"""Checks and normal forms for the static arguments of ops."""

import math
import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from fuser_dist.errors import ShapeError
from fuser_dist.ir.factors import Shape

Axes = int | Sequence[int] | None
MOST_AXES = 32


def as_int(value: Any, what: str) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise ShapeError(f"{what} must be an integer, got {value!r}") from None
    if whole.bit_length() > 128:
        raise ShapeError(f"{what} is {shown(whole)}, which does not fit int64")
    return whole


def as_float(value: Any, what: str) -> float:
    if hasattr(value, "__float__"):  # which a string, unlike a number, has not
        with suppress(OverflowError, TypeError):
            return float(value)
    raise ShapeError(f"{what} must be a number that fits float64, got {shown(value)}")


def as_list(values: Any, what: str) -> list[Any]:
    if not isinstance(values, Iterable):
        raise ShapeError(f"{what} must be a sequence, got {shown(values)}")
    return list(values)


def as_ints(values: Any, what: str) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    many = isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0
    return tuple(as_int(value, what) for value in (values if many else [values]))


def as_shape(shape: Any, what: str = "shape") -> Shape:
    extents = as_ints(shape, what)
    if any(extent < 0 for extent in extents):
        raise ShapeError(f"{what} {extents} has a negative extent")
    check_size(extents, what)
    return extents


def check_size(shape: Shape, what: str) -> None:
    if len(shape) > MOST_AXES:
        raise ShapeError(f"{what}: a tensor has at most {MOST_AXES} axes, got {len(shape)}")
    if math.prod(filter(None, shape)) >= 2**63:
        raise ShapeError(f"{what}: a tensor has at most 2**63 - 1 elements, got the shape {shape}")


def as_axis(axis: Any, ndim: int, what: str) -> int:
    position = as_int(axis, f"{what}: axis")
    if not -ndim <= position < ndim:
        raise ShapeError(f"{what}: axis {position} is out of range for {ndim} axes")
    return position % ndim


def as_axes(axes: Axes, ndim: int, what: str) -> tuple[int, ...]:
    """Distinct axes in the order given; None stands for all."""
    given = range(ndim) if axes is None else as_ints(axes, f"{what}: axis")
    positions = tuple(as_axis(axis, ndim, what) for axis in given)
    if len(set(positions)) < len(positions):
        raise ShapeError(f"{what}: axis {axes} names an axis twice")
    return positions


def broadcast_shapes(shapes: Sequence[Shape], what: str) -> Shape:
    if shapes.count(shapes[0]) == len(shapes):
        return tuple(shapes[0])
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for i, extent in enumerate(shape, len(result) - len(shape)):
            if result[i] == 1:
                result[i] = extent
            elif extent not in (1, result[i]):
                listed = " and ".join(map(str, shapes))
                raise ShapeError(f"{what}: the shapes {listed} do not broadcast")
    return tuple(result)


def replaced(values: Sequence[Any], position: int, value: Any) -> tuple[Any, ...]:
    return (*values[:position], value, *values[position + 1 :])


def shown(number: Any) -> str:
    """For a message. Python refuses to print an integer of thousands of digits."""
    is_huge = isinstance(number, int) and number.bit_length() > 128
    return f"an integer of {number.bit_length()} bits" if is_huge else str(number)
