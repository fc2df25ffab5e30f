"""Ops that rearrange, select and repeat elements."""

import builtins
import functools
import math
from collections.abc import Sequence
from typing import Any

from fuser_dist import ops
from fuser_dist.errors import ShapeError
from fuser_dist.nvfuser.axes import ONE, Axis, first_of, joint_axes, sized, unexpanded
from fuser_dist.nvfuser.enums import stored_as
from fuser_dist.nvfuser.ops.pointwise import promoted_type, set
from fuser_dist.nvfuser.tensor_view import TensorView, as_tensor, record
from fuser_dist.nvfuser.values import Val, known, static, whole
from fuser_dist.ops.arguments import as_axes, as_axis, as_ints, replaced


def size(arg: TensorView, dim: int) -> Val:
    return as_tensor(arg, "size").size(dim)


def shape(arg: TensorView) -> list[Val]:
    return as_tensor(arg, "shape").shape()


def broadcast(arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
    new = [i for i, flag in enumerate(is_broadcast_dim) if flag]
    if len(is_broadcast_dim) - len(new) != as_tensor(arg, "broadcast").ndim:
        raise ShapeError(f"broadcast: {is_broadcast_dim} needs one False for each axis of {arg}")
    own = iter(arg.axes)
    axes = [ONE if flag else next(own) for flag in is_broadcast_dim]
    return record(lambda x: ops.expand_dims(x, new), [arg], arg.type, axes)


def _expanded(arg: TensorView, shape: Any, places: Sequence[int], what: str) -> TensorView:
    """`arg` with its axes at `places` of a result of `shape`, where -1 keeps a size."""
    sizes, given = whole(shape, f"{what}: shape"), [ONE] * len(shape)
    for place, axis in zip(places, arg.axes, strict=True):
        given[place] = axis
    axes = []
    for axis, wanted in zip(given, map(known, sizes), strict=True):
        if wanted == -1 or axis.is_broadcast is False:
            axes.append(axis)
        else:
            axes.append(Axis(wanted, axis.is_broadcast))

    def compute(x: Any, sizes: Sequence[int]) -> Any:
        x = ops.expand_dims(x, [i for i in range(len(sizes)) if i not in places])
        extents = [n if wanted == -1 else wanted for n, wanted in zip(x.shape, sizes, strict=True)]
        again = [
            i for i, axis in enumerate(given) if axis.is_broadcast and x.shape[i] != extents[i]
        ]
        return ops.broadcast_to(first_of(x, again), extents)

    return record(compute, [arg, sizes], arg.type, axes)


def broadcast_in_dim(arg: TensorView, shape: Any, broadcast_dims: Sequence[int]) -> TensorView:
    places = as_axes(broadcast_dims, len(shape), "broadcast_in_dim")
    if len(places) != as_tensor(arg, "broadcast_in_dim").ndim or list(places) != sorted(places):
        raise ShapeError(
            f"broadcast_in_dim: broadcast_dims {broadcast_dims} must rise, "
            f"with one entry for each axis of {arg}"
        )
    return _expanded(arg, shape, places, "broadcast_in_dim")


def expand(arg: TensorView, shape: Any) -> TensorView:
    if len(shape) < as_tensor(arg, "expand").ndim:
        raise ShapeError(f"expand: the shape {shape} has fewer axes than {arg}")
    return _expanded(arg, shape, range(len(shape) - arg.ndim, len(shape)), "expand")


def reshape(arg: TensorView, new_shape: Any) -> TensorView:
    sizes = whole(new_shape, "reshape: new_shape")
    old, new = [axis.size for axis in as_tensor(arg, "reshape").axes], list(map(known, sizes))
    if new.count(-1) == 1 and all(old + new):
        new[new.index(-1)] = math.prod(filter(None, old)) // -math.prod(new)
    return record(ops.reshape, [arg, sizes], arg.type, list(map(sized, new)), copies_mesh=False)


def _permutation(arg: TensorView, dims: Sequence[int], what: str) -> tuple[int, ...]:
    order = as_axes(dims, as_tensor(arg, what).ndim, what)
    if len(order) != arg.ndim:
        raise ShapeError(f"{what}: {dims} needs one entry for each axis of {arg}")
    return order


def permute(arg: TensorView, dims: Sequence[int]) -> TensorView:
    order = _permutation(arg, dims, "permute")
    result = record(
        lambda x: ops.permute_dims(x, order), [arg], arg.type, [arg.axes[i] for i in order]
    )
    result.layout, result.is_view = lambda: [order.index(i) for i in arg.memory_order()], True
    return result


def slowest_first(stride_order: Sequence[int]) -> list[int]:
    return sorted(range(len(stride_order)), key=lambda i: -stride_order[i])


def stride_order(arg: TensorView, stride_order: Sequence[int]) -> TensorView:
    result: TensorView = set(arg)
    if len(stride_order):
        order = slowest_first(_permutation(arg, stride_order, "stride_order"))
        result.layout = lambda: order
    return result


def squeeze(arg: TensorView, dims: Sequence[int], squeeze_expanded: bool = False) -> TensorView:
    gone = as_axes(dims, as_tensor(arg, "squeeze").ndim, "squeeze")
    expanded = [i for i in gone if squeeze_expanded and arg.axes[i].is_broadcast]
    axes = [axis for i, axis in enumerate(arg.axes) if i not in gone]
    return record(lambda x: ops.squeeze(first_of(x, expanded), gone), [arg], arg.type, axes)


def slice(
    arg: TensorView,
    start_indices: Any,
    end_indices: Any,
    strides: Any = None,
    manual_normalization: bool = False,
) -> TensorView:
    steps = [1] * as_tensor(arg, "slice").ndim if strides is None else strides
    if not len(start_indices) == len(end_indices) == len(steps) == arg.ndim:
        raise ShapeError(f"slice: starts, ends and strides need one entry for each axis of {arg}")
    ranges = whole(list(zip(start_indices, end_indices, steps, strict=True)), "slice: an index")
    axes = []
    for axis, given in zip(arg.axes, ranges, strict=True):
        ends = list(map(known, given))
        if axis.size is None or None in ends or not ends[2]:
            axes.append(sized(None))
        else:
            count = len(range(axis.size)[builtins.slice(*ends)])
            axes.append(axis if count == axis.size else sized(count))

    def compute(x: Any, ranges: Sequence[Sequence[int]]) -> Any:
        return x[tuple(builtins.slice(*ends) for ends in ranges)]

    return record(compute, [arg, ranges], arg.type, axes, copies_mesh=False)


def cat(tensors: Sequence[TensorView], dim: int = 0, manual_padding: bool = False) -> TensorView:
    """With `manual_padding` each tensor is already padded with zeros to the whole length."""
    parts = [as_tensor(tensor, "cat") for tensor in tensors]
    if len({part.ndim for part in parts}) != 1:
        raise ShapeError(f"cat takes one or more tensors of the same ndim, got {parts}")
    axis, dtype = as_axis(dim, parts[0].ndim, "cat"), promoted_type(parts, "cat")
    lengths = [part.axes[axis].size for part in (parts[:1] if manual_padding else parts)]
    others = joint_axes([replaced(part.axes, axis, ONE) for part in parts], "cat")
    length = sized(None if None in lengths else sum(filter(None, lengths)))

    def compute(views: Sequence[Any]) -> Any:
        return functools.reduce(ops.add, views) if manual_padding else ops.concat(views, axis)

    return record(compute, [parts], dtype, replaced(unexpanded(others), axis, length))


def pad(arg: TensorView, pad_widths: Any, value: Any = None) -> TensorView:
    """A negative width crops."""
    widths = whole(pad_widths, "pad: pad_widths")
    if len(widths) % 2 or len(widths) > 2 * as_tensor(arg, "pad").ndim:
        raise ShapeError(
            f"pad: pad_widths {pad_widths} must be at most one pair for each axis of {arg}"
        )
    widths += [0] * (2 * arg.ndim - len(widths))
    pairs = [widths[i : i + 2] for i in range(0, len(widths), 2)][::-1]
    axes = []
    for axis, pair in zip(arg.axes, pairs, strict=True):
        terms = [axis.size, *map(known, pair)]
        axes.append(axis if terms[1:] == [0, 0] else sized(None if None in terms else sum(terms)))

    def compute(x: Any, pairs: Sequence[Sequence[int]], fill: Any) -> Any:
        ends = [as_ints(pair, "pad: pad_widths") for pair in pairs]
        if any(n + left + right < 0 for n, (left, right) in zip(x.shape, ends, strict=True)):
            raise ShapeError(f"pad: the widths {ends} crop more than the shape {x.shape}")
        grown = [(max(left, 0), max(right, 0)) for left, right in ends]
        x = ops.pad(x, grown, ops.astype(fill, stored_as(arg.type))) if x.ndim else x
        return x[
            tuple(builtins.slice(max(-left, 0), min(right, 0) or None) for left, right in ends)
        ]

    operands = [arg, pairs, 0 if value is None else value]
    return record(compute, operands, arg.type, axes, copies_mesh=False)


def triu(arg: TensorView, diagonal: Any = 0) -> TensorView:
    operands = [as_tensor(arg, "triu"), static(diagonal, "triu: diagonal")]
    return record(ops.triu, operands, arg.type, unexpanded(arg.axes))
