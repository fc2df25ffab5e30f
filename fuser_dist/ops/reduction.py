"""Reductions and statistics."""

import builtins
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir import dtypes
from fuser_dist.ir.dtypes import BOOL, FLOATS, INT64, DType, as_dtype, compute_dtype
from fuser_dist.ir.factors import Rule, Shape, dims
from fuser_dist.ir.nodes import Kind, Node, Op, Shard, Tensor, Type
from fuser_dist.ops.arguments import Axes, as_axes, as_axis, as_float
from fuser_dist.ops.creation import Iota
from fuser_dist.ops.elementwise import equal, isinf, isnan, sign, sqrt, square, where
from fuser_dist.ops.pointwise import Elementwise, Marker, astype, float_dtype, widened
from fuser_dist.ops.shape import broadcast_to, reshape
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view
from fuser_dist.ops.trace import is_tracing

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@dataclass(frozen=True)
class Attains(Elementwise):
    """Where a tensor equals its own maximum or minimum.

    It must see the values that were reduced: computed again, they may round differently.
    """

    needs_same_bits = True


@dataclass(frozen=True)
class Reduce(Op):
    """Keeps the reduced axes, with extent 1."""

    kind = Kind.REDUCTION
    combine: str
    axes: tuple[int, ...]

    @property
    def is_total(self) -> bool:
        return self.combine == "sum"

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        shape = tuple(1 if i in self.axes else n for i, n in enumerate(inputs[0].shape))
        return [(shape, inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        axes = range(len(shapes[0]))
        return Rule(
            (dims(*axes),),
            (dims(*(None if i in self.axes else i for i in axes)),),
            dict(enumerate(shapes[0])),
            combined=frozenset(self.axes),
            combine=self.combine,
        )

    def linear_in(self, node: Node) -> tuple[int, ...]:
        return (0,) if self.combine == "sum" else ()

    def iteration(self, node: Node) -> tuple[Shape, tuple[int, ...]]:
        return node.inputs[0].shape, self.axes

    def numpy(self, *arrays: np.ndarray) -> Any:
        (x,) = arrays
        # NumPy adds along an outer axis one by one, which float32 does not survive for long.
        wide = np.float64 if x.dtype.kind == "f" and self.combine == "sum" else x.dtype
        start = dtypes.identity(self.combine, x.dtype)
        return UFUNCS[self.combine].reduce(x, self.axes, wide, keepdims=True, initial=start)

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        (g,), (x,), (y,) = cotangents, inputs, outputs
        if self.combine == "sum":
            return [broadcast_to(g, x.shape)]
        if self.combine == "prod":
            # Neither zeros nor infinities can be divided out again, so both are counted.
            safe = where(x == 0, 1, where(isinf(x), sign(x), x))
            others = sum(x == 0, self.axes, keepdims=True) - (x == 0)
            rest = g * prod(safe, self.axes, keepdims=True) / safe
            infinite = sum(isinf(x), self.axes, keepdims=True) - isinf(x)
            rest = rest * where((infinite > 0) & (rest != 0), math.inf, 1.0)
            # Beside one other zero the gradient is 0, but it varies with that element.
            zeros = where(x == 0, x, 0)
            lone = rest * (sum(zeros, self.axes, keepdims=True) - zeros)
            return [where(others == 0, rest, where((others == 1) & ~isnan(lone), lone, 0))]
        hits = apply(Attains(equal, BOOL), x, y)
        ties = astype(sum(hits, self.axes, keepdims=True), compute_dtype(x.dtype))
        return [where(hits, g / ties, 0)]

    def local(self, shard: Shard, *inputs: Tensor) -> Op | Sequence[Tensor]:
        return inputs if inputs[0].shape == shard.shape else self

    def on_chunk(self, shape: Shape) -> Op:
        return self


def _reduce(x: TensorView, combine: str, axes: tuple[int, ...]) -> TensorView:
    idle = not axes or (not is_tracing() and builtins.all(x.shape[i] == 1 for i in axes))
    return x if idle else apply(Reduce(combine, tuple(sorted(axes))), x)


def _finish(
    result: TensorView, dtype: DType, x: TensorView, axes: tuple[int, ...], keepdims: bool
) -> TensorView:
    result = astype(result, dtype)
    if keepdims:
        return result
    result = apply(Marker(), reshape(result, [n for i, n in enumerate(x.shape) if i not in axes]))
    result.reduced = tuple((axis, x.shape[axis]) for axis in sorted(axes))
    return result


def accumulated_dtype(x: TensorView, dtype: Any) -> DType:
    return as_dtype(dtype) if dtype is not None else x.dtype if x.dtype in FLOATS else INT64


def _accumulate(x: Operand, combine: str, axis: Axes, dtype: Any, keepdims: bool) -> TensorView:
    x = as_view(x)
    axes, dtype = as_axes(axis, x.ndim, combine), accumulated_dtype(x, dtype)
    wide = astype(astype(x, dtype), compute_dtype(dtype) if dtype in FLOATS else INT64)
    return _finish(_reduce(wide, combine, axes), dtype, x, axes, keepdims)


def sum(x: Operand, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> TensorView:
    return _accumulate(x, "sum", axis, dtype, keepdims)


def prod(x: Operand, axis: Axes = None, dtype: Any = None, keepdims: bool = False) -> TensorView:
    return _accumulate(x, "prod", axis, dtype, keepdims)


def _extreme(x: Operand, combine: str, axis: Axes, keepdims: bool, what: str) -> TensorView:
    x = as_view(x)
    axes = as_axes(axis, x.ndim, what)
    if what not in ("any", "all") and 0 in [x.shape[i] for i in axes]:
        raise ShapeError(f"{what}: axis {axis} of x with shape {x.shape} is empty")
    return _finish(_reduce(x, combine, axes), x.dtype, x, axes, keepdims)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> TensorView:
    return _extreme(x, "max", axis, keepdims, "max")


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> TensorView:
    return _extreme(x, "min", axis, keepdims, "min")


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> TensorView:
    return _extreme(astype(x, BOOL), "max", axis, keepdims, "any")


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> TensorView:
    return _extreme(astype(x, BOOL), "min", axis, keepdims, "all")


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> TensorView:
    x = as_view(x)
    axes = as_axes(axis, x.ndim, "mean")
    result = _reduce(widened(x), "sum", axes) / math.prod(x.shape[i] for i in axes)
    return _finish(result, float_dtype(x), x, axes, keepdims)


def _variance(x: TensorView, axes: tuple[int, ...], correction: float) -> TensorView:
    wide = widened(x)
    squares = _reduce(square(wide - mean(wide, axes, keepdims=True)), "sum", axes)
    return squares / builtins.max(
        math.prod(x.shape[i] for i in axes) - as_float(correction, "correction"), 0.0
    )


def var(x: Operand, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> TensorView:
    x = as_view(x)
    axes = as_axes(axis, x.ndim, "var")
    return _finish(_variance(x, axes, correction), float_dtype(x), x, axes, keepdims)


def std(x: Operand, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> TensorView:
    x = as_view(x)
    axes = as_axes(axis, x.ndim, "std")
    variance = _variance(x, axes, correction)
    # Equal elements are a minimum, so their gradient is 0, though that of the root is infinite.
    root = where(variance == 0, 0, sqrt(where(variance == 0, 1, variance)))
    return _finish(root, float_dtype(x), x, axes, keepdims)


def _position_of(x: Operand, combine: str, axis: int | None, keepdims: bool) -> TensorView:
    x, what = as_view(x), "arg" + combine
    axes = tuple(range(x.ndim)) if axis is None else (as_axis(axis, x.ndim, what),)
    strides = [math.prod(x.shape[j] for j in axes if j > i) * (i in axes) for i in range(x.ndim)]
    best = apply(Attains(equal, BOOL), x, _extreme(x, combine, axes, True, what)) | isnan(x)
    found = where(best, apply(Iota(x.shape, tuple(strides))), x.size)
    return _finish(_reduce(found, "min", axes), INT64, x, axes, keepdims)


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> TensorView:
    return _position_of(x, "max", axis, keepdims)


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> TensorView:
    return _position_of(x, "min", axis, keepdims)
