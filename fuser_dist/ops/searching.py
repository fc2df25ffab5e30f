"""Searches, and the standard's functions that a plan cannot hold."""

from collections.abc import Callable
from typing import Any, NoReturn

from fuser_dist.errors import ShapeError, TraceError
from fuser_dist.ir.dtypes import BOOL, INT64
from fuser_dist.ops.creation import full, zeros_like
from fuser_dist.ops.elementwise import isnan, where
from fuser_dist.ops.indexing import gather, take
from fuser_dist.ops.placement import reshard
from fuser_dist.ops.shape import reshape
from fuser_dist.ops.sorting import sort
from fuser_dist.ops.tensor_view import Operand, TensorView, as_view


def _before(a: TensorView, b: TensorView) -> TensorView:
    """In the order of `sort`, where NaN is largest."""
    return (a < b) | (isnan(b) & ~isnan(a))


def _look_up(line: TensorView, index: TensorView) -> TensorView:
    """`line[index]`, and zero out of range."""
    spread = reshape(index, index.shape or 1)
    source = reshape(line, (*[1] * (spread.ndim - 1), line.size))
    return reshape(gather(source, spread, spread.ndim - 1), index.shape)


def searchsorted(
    x1: Operand, x2: Operand, side: str = "left", sorter: Operand = None
) -> TensorView:
    line, values = as_view(x1), as_view(x2)
    if line.ndim != 1:
        raise ShapeError(f"searchsorted: x1 must have 1 axis, got the shape {line.shape}")
    if side not in ("left", "right"):
        raise ShapeError(f"searchsorted: side must be 'left' or 'right', got {side!r}")
    if sorter is not None and as_view(sorter).shape != line.shape:
        raise ShapeError(f"searchsorted: sorter must have the shape of x1, {line.shape}")
    # One gather of the line, instead of a sum over the ranks at each step of the bisection.
    line = reshard(line if sorter is None else take(line, sorter), None)
    count = zeros_like(values, INT64)
    for bit in reversed(range(line.size.bit_length())):
        more = count + (1 << bit)
        last = _look_up(line, more - 1)
        passed = _before(last, values) if side == "left" else ~_before(values, last)
        count = where(passed & (more <= line.size), more, count)
    return count


def isin(x1: Operand, x2: Operand, invert: bool = False) -> TensorView:
    values, members = as_view(x1), as_view(x2)
    if not members.size:
        return full(values.shape, bool(invert), BOOL)
    if members.ndim:
        line = sort(reshape(members, -1))
        at = searchsorted(line, values)
        found = (_look_up(line, at) == values) & (at < line.size)
    else:
        found = values == members
    return ~found if invert else found


def unknown_shape(what: str, advice: str) -> TraceError:
    return TraceError(
        f"{what}: the shape of the result depends on the data, but a plan fixes every shape "
        f"before it runs; {advice}"
    )


def _refused(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise unknown_shape(name, f"{advice}, or use NumPy on .gather() outside jit")

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


nonzero = _refused("nonzero", "keep the mask and use ops.where")
unique_all = _refused("unique_all", "use ops.sort")
unique_counts = _refused("unique_counts", "count with zeros(n).at[x].add(1)")
unique_inverse = _refused("unique_inverse", "use ops.sort")
unique_values = _refused("unique_values", "use ops.sort")
