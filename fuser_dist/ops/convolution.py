"""Convolutions in any number of dimensions, as a matrix product over sliding windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.dtypes import BOOL
from fuser_dist.ir.factors import Factor, Rule, Shape, dims
from fuser_dist.ir.index import Index
from fuser_dist.ir.nodes import Tensor, Type
from fuser_dist.ops import reduction
from fuser_dist.ops.arguments import as_int, as_ints
from fuser_dist.ops.contraction import contract
from fuser_dist.ops.creation import iota
from fuser_dist.ops.elementwise import where
from fuser_dist.ops.indexing import gather
from fuser_dist.ops.pointwise import astype, promoted
from fuser_dist.ops.shape import View, moveaxis, reshape
from fuser_dist.ops.slicing import narrow, pad_axis
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view

_TAPS, _PLACES = "abcdef", "ABCDEF"  # the labels of each spatial axis, in a kernel and in a result


def _spliced(values: Sequence[Any], start: int, count: int, *new: Any) -> tuple[Any, ...]:
    return (*values[:start], *new, *values[start + count :])


def _reach(size: int, dilation: int) -> int:
    """How many elements lie between a window's first and last, ends included."""
    return (size - 1) * dilation + 1


@dataclass(frozen=True)
class Windows(View):
    """One axis as two: tap `j` of window `i` is the element `i * stride + j * dilation`."""

    axis: int
    size: int
    stride: int
    dilation: int

    def _count(self, shape: Shape) -> int:
        return (shape[self.axis] - _reach(self.size, self.dilation)) // self.stride + 1

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        shape = inputs[0].shape
        return [(_spliced(shape, self.axis, 1, self.size, self._count(shape)), inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        (shape,) = shapes
        extents: dict[Factor, int] = {"tap": self.size, "window": self._count(shape)}
        extents.update(enumerate(shape))
        axes = range(len(shape))
        result = dims(*_spliced(axes, self.axis, 1, "tap", "window"))
        return Rule((dims(*axes),), (result,), extents, frozenset(("tap", "window", self.axis)))

    def numpy(self, *arrays: np.ndarray) -> Any:
        taps, starts = np.ogrid[: self.size, : self._count(arrays[0].shape)]
        return arrays[0].take(starts * self.stride + taps * self.dilation, self.axis)

    def source(self, index: Sequence[Index], shape: Shape) -> Sequence[Index]:
        tap, window = index[self.axis : self.axis + 2]
        return _spliced(index, self.axis, 2, window * self.stride + tap * self.dilation)

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        extent = inputs[0].shape[self.axis]
        return [_overlap_add(cotangents[0], self.axis, extent, self.stride, self.dilation)]


def windows(x: TensorView, axis: int, size: int, stride: int, dilation: int = 1) -> TensorView:
    """`x` with `axis` replaced by the taps of a window and the windows that fit."""
    if size == stride and _reach(size, dilation) == size:  # they tile the axis, so cuts can stay
        count = x.shape[axis] // size
        tiles = reshape(narrow(x, axis, 0, count * size), _spliced(x.shape, axis, 1, count, size))
        return moveaxis(tiles, axis, axis + 1)
    return apply(Windows(axis, size, stride, dilation), x)


def _overlap_add(x: TensorView, axis: int, extent: int, stride: int, dilation: int) -> TensorView:
    """The transpose of `windows`. Each element collects its own terms, so nothing is scattered."""
    size, count = x.shape[axis : axis + 2]
    if size == stride and _reach(size, dilation) == size:
        tiles = reshape(moveaxis(x, axis, axis + 1), _spliced(x.shape, axis, 2, count * size))
        return pad_axis(tiles, axis, 0, extent - count * size)
    shape = _spliced(x.shape, axis + 1, 1, extent)
    start = iota(shape, axis + 1) - iota(shape, axis) * dilation
    window = start if stride == 1 else where(start % stride == 0, start // stride, -1)
    return reduction.sum(gather(x, window, axis + 1), axis, x.dtype)


def _for_each_axis(value: Any, count: int, least: int, what: str) -> tuple[int, ...]:
    values = as_ints(value, what)
    if len(values) not in (1, count) or min(values) < least:
        raise ShapeError(f"{what} must be 1 or {count} integers of {least} or more, got {value}")
    if max(values) >= 2**63:
        raise ShapeError(f"{what} is {value}, which does not fit int64")
    return values * (count // len(values))


def _padding(padding: Any, count: int, what: str) -> list[tuple[int, ...]]:
    """Before and after each spatial axis."""
    entries = list(padding) if isinstance(padding, tuple | list) else [padding]
    if len(entries) not in (1, count):
        raise ShapeError(f"{what}: padding must have 1 or {count} entries, got {padding}")
    return [_for_each_axis(e, 2, 0, f"{what}: padding") for e in entries] * (count // len(entries))


def _operands(x: Operand, weight: Operand, groups: Any, what: str) -> list[TensorView]:
    x, weight = promoted(x, weight)
    if x.dtype == BOOL:
        raise ShapeError(f"{what} is not defined for bool")
    if x.ndim != weight.ndim or not 1 <= x.ndim - 2 <= len(_TAPS) or 0 in weight.shape[2:]:
        raise ShapeError(
            f"{what}: x of shape {x.shape} and weight of shape {weight.shape} must both have "
            f"2 axes and then 1 to {len(_TAPS)} spatial ones, of which the weight's are not empty"
        )
    if as_int(groups, f"{what}: groups") < 1 or weight.shape[0] % groups:
        raise ShapeError(f"{what}: {groups} groups do not divide weight of shape {weight.shape}")
    return [x, weight]


def _with_bias(y: TensorView, bias: Operand, axis: int, what: str) -> TensorView:
    if bias is None:
        return y
    if as_view(bias).shape != (y.shape[axis],):
        raise ShapeError(f"{what}: bias must have the shape ({y.shape[axis]},), got {bias.shape}")
    return y + reshape(bias, (y.shape[axis], *[1] * (y.ndim - 1 - axis)))


def _grouped(x: TensorView, axis: int, groups: int) -> TensorView:
    """One group needs no axis of its own, and then a GEMM can add the bias."""
    parts = (groups, x.shape[axis] // groups) if groups > 1 else (x.shape[axis],)
    return reshape(x, _spliced(x.shape, axis, 1, *parts))


def conv(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> TensorView:
    """`[batch, in, ...]` by `[out, in / groups, ...]`, as PyTorch's `conv1d` to `conv3d`."""
    x, weight = _operands(x, weight, groups, "conv")
    count, given = x.ndim - 2, x.shape
    if x.shape[1] != weight.shape[1] * groups:
        raise ShapeError(
            f"conv: x of shape {given} needs {weight.shape[1] * groups} channels "
            f"for weight of shape {weight.shape} in {groups} groups"
        )
    strides = _for_each_axis(stride, count, 1, "conv: stride")
    dilations = _for_each_axis(dilation, count, 1, "conv: dilation")
    for i, (before, after) in enumerate(_padding(padding, count, "conv")):
        x = pad_axis(x, 2 + i, before, after)
        if x.shape[2 + i] < _reach(weight.shape[2 + i], dilations[i]):
            raise ShapeError(
                f"conv: weight of shape {weight.shape} reaches past x of shape {given}"
            )
    for i in reversed(range(count)):
        x = windows(x, 2 + i, weight.shape[2 + i], strides[i], dilations[i])
    places = x.shape[3::2]

    if weight.shape[1] == 1 < groups:  # depthwise: too little arithmetic for a GEMM
        taps = [n for size in weight.shape[2:] for n in (size, 1)]
        wide = np.float32 if x.dtype.itemsize == 2 else x.dtype
        terms = reshape(astype(x, wide), _spliced(x.shape, 2, 0, 1)) * reshape(
            astype(weight, wide), (groups, weight.shape[0] // groups, *taps)
        )
        y = reduction.sum(terms, range(3, terms.ndim, 2), wide)
        y = astype(reshape(y, (given[0], weight.shape[0], *places)), x.dtype)
        return _with_bias(y, bias, 1, "conv")

    g = "g" * (groups > 1)
    spatial = "".join(tap + place for tap, place in zip(_TAPS[:count], _PLACES, strict=False))
    labels = f"n{g}k{spatial}", f"{g}ok{_TAPS[:count]}", f"n{_PLACES[:count]}{g}o"
    y = contract(_grouped(x, 1, groups), _grouped(weight, 0, groups), labels, None)
    y = reshape(y, (given[0], *places, weight.shape[0]))
    return moveaxis(_with_bias(y, bias, y.ndim - 1, "conv"), -1, 1)


def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> TensorView:
    """`[batch, in, ...]` by `[in, out / groups, ...]`: the transpose of `conv` in its `x`."""
    what = "conv_transpose"
    x, weight = _operands(x, weight, groups, what)
    count = x.ndim - 2
    if x.shape[1] != weight.shape[0] or 0 in x.shape[2:]:
        raise ShapeError(
            f"{what}: x of shape {x.shape} does not fit weight of shape {weight.shape}"
        )
    strides = _for_each_axis(stride, count, 1, f"{what}: stride")
    dilations = _for_each_axis(dilation, count, 1, f"{what}: dilation")
    extra = _for_each_axis(output_padding, count, 0, f"{what}: output_padding")

    g = "g" * (groups > 1)
    spatial = "".join(tap + place for tap, place in zip(_TAPS[:count], _PLACES, strict=False))
    labels = f"n{g}k{_PLACES[:count]}", f"{g}ko{_TAPS[:count]}", f"n{g}o{spatial}"
    y = contract(_grouped(x, 1, groups), _grouped(weight, 0, groups), labels, None)
    y = reshape(y, (x.shape[0], groups * weight.shape[1], *y.shape[-2 * count :]))
    for i, (before, after) in enumerate(_padding(padding, count, what)):
        axis = 2 + i
        reach = _reach(weight.shape[axis], dilations[i])
        extent = (x.shape[axis] - 1) * strides[i] + reach + extra[i]
        if before + after > extent:
            raise ShapeError(f"{what}: padding {padding} leaves nothing of x of shape {x.shape}")
        y = _overlap_add(y, axis, extent, strides[i], dilations[i])
        y = narrow(y, axis, before, extent - after)
    return _with_bias(y, bias, 1, what)
