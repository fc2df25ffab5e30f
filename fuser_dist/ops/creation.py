"""Ops that make a tensor from nothing, or from positions."""

import math
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fuser_dist import ops
from fuser_dist.errors import ShapeError
from fuser_dist.ir import dtypes
from fuser_dist.ir.dtypes import FLOAT32, INT64, DType, as_dtype
from fuser_dist.ir.factors import Rule, Shape, dims
from fuser_dist.ir.fusion import emit
from fuser_dist.ir.index import Index, dot
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Kind, Node, Op, Reader, Shard, Tensor, Type
from fuser_dist.mesh.cuts import positions
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.spec import SpecLike
from fuser_dist.ops.arguments import as_int, as_shape, shown
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view, is_number


def _free_rule(shape: Shape) -> Rule:
    return Rule((), (dims(*range(len(shape))),), dict(enumerate(shape)))


@dataclass(frozen=True)
class Full(Op):
    shape: Shape
    dtype: DType
    value: bool | int | float = field(compare=False)
    # Tells 0.0 from -0.0, and makes NaN equal to itself.
    spelling: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "spelling", repr(self.value))

    @property
    def cost(self) -> int:
        return 0

    @property
    def structure(self) -> Hashable:
        return self.shape, self.dtype

    @property
    def fill(self) -> bool | int | float:
        return self.value

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self.shape, self.dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        return _free_rule(self.shape)

    def numpy(self, *arrays: np.ndarray) -> Any:
        return np.broadcast_to(np.array(self.value).astype(self.dtype), self.shape)

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        return reader.constant(node)

    def local(self, shard: Shard, *inputs: Tensor) -> Op:
        return Full(shard.shape, self.dtype, self.value) if self.shape else self


@dataclass(frozen=True)
class Iota(Op):
    """`offset + sum(global position * strides)`: all that depends on position starts here."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def cost(self) -> int:
        return 0

    @property
    def ramp(self) -> Layout:
        return Layout(self.shape, self.strides, self.offset)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self.shape, INT64)]

    def rule(self, *shapes: Shape) -> Rule:
        return _free_rule(self.shape)

    def numpy(self, *arrays: np.ndarray) -> Any:
        grids = np.indices(self.shape, np.int64, sparse=True)
        steps = (grid * stride for grid, stride in zip(grids, self.strides, strict=True))
        return np.broadcast_to(sum(steps, np.int64(self.offset)), self.shape)

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        return reader.integer(dot(index, self.strides) + self.offset)

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        strides, offset, tables = list(self.strides), self.offset, []
        for axis, stride in enumerate(self.strides):
            blocks = shard.result_blocks(axis)
            if len(blocks) == 1:
                offset += int(blocks[0, 0]) * stride
            else:
                strides[axis] = 0
                tables.append(table(positions(blocks) * stride, axis, len(self.shape)))
        result = apply(replace(self, shape=shard.shape, strides=tuple(strides), offset=offset))
        return [sum(tables, result).tensor]


@dataclass(frozen=True)
class Table(Op):
    """int64 values that a rank's plan carries."""

    kind = Kind.CONSTANT
    shape: Shape
    data: bytes = field(repr=False)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self.shape, INT64)]

    def numpy(self, *arrays: np.ndarray) -> Any:
        return np.frombuffer(self.data, np.int64).reshape(self.shape)


def table(values: np.ndarray, axis: int = 0, ndim: int = 1) -> TensorView:
    """A `Table` of `values` along `axis`, in a rank's local program."""
    shape = tuple(len(values) if i == axis else 1 for i in range(ndim))
    return TensorView(emit(Table(shape, values.astype(np.int64).tobytes())))


def constant(value: Any, dtype: DType, shape: Shape = ()) -> TensorView:
    if dtype not in dtypes.FLOATS and isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ShapeError(f"{shown(value)} does not fit int64")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ShapeError(f"{shown(value)} does not fit float64")
    with np.errstate(all="ignore"):
        given = np.array(float(value) if dtype in dtypes.FLOATS else value)
        exact = (
            ops.pointwise.Cast(dtype).numpy(given) if dtype.kind in "iu" else given.astype(dtype)
        ).item()
    return apply(Full(shape, dtype, exact))


def scalar(value: Any) -> TensorView:
    """A Python number, which is weakly typed, or a NumPy scalar, which is not."""
    view = constant(value, number_dtype(value))
    view.weak = is_number(value)
    return view


def number_dtype(value: Any) -> DType:
    if isinstance(value, np.generic):
        return as_dtype(value.dtype, "the dtype of a scalar")
    return (
        dtypes.BOOL
        if isinstance(value, bool)
        else INT64
        if isinstance(value, int)
        else dtypes.FLOAT64
    )


def iota(shape: Shape, axis: int) -> TensorView:
    """Positions along `axis` of `shape`, with extent 1 on the other axes."""
    axis %= len(shape)
    extents = tuple(extent if i == axis else 1 for i, extent in enumerate(shape))
    return apply(Iota(extents, tuple(int(i == axis) for i in range(len(shape)))))


def flat_positions(shape: Shape) -> TensorView:
    """Each element's row-major position."""
    return apply(Iota(shape, Layout.dense(shape).strides))


def placed(x: TensorView, mesh: DeviceMesh | None, spec: SpecLike) -> TensorView:
    return x if mesh is None and spec is None else ops.reshard(x, spec, mesh)


def full(
    shape: Any,
    fill_value: Operand,
    dtype: Any = None,
    *,
    mesh: DeviceMesh | None = None,
    spec: SpecLike = None,
) -> TensorView:
    value = as_view(fill_value)
    if dtype is None:
        dtype = FLOAT32 if value.weak and value.dtype in dtypes.FLOATS else value.dtype
    value = ops.ranges.fitting(value, as_dtype(dtype))
    return placed(ops.broadcast_to(ops.astype(value, dtype), as_shape(shape)), mesh, spec)


def zeros(
    shape: Any, dtype: Any = None, *, mesh: DeviceMesh | None = None, spec: SpecLike = None
) -> TensorView:
    return full(shape, 0.0, dtype, mesh=mesh, spec=spec)


def ones(
    shape: Any, dtype: Any = None, *, mesh: DeviceMesh | None = None, spec: SpecLike = None
) -> TensorView:
    return full(shape, 1.0, dtype, mesh=mesh, spec=spec)


def full_like(
    x: Operand,
    fill_value: Operand,
    dtype: Any = None,
    *,
    mesh: DeviceMesh | None = None,
    spec: SpecLike = None,
) -> TensorView:
    """Lies like `x`, unless a mesh or a spec is given."""
    x = as_view(x)
    result = full(x.shape, fill_value, x.dtype if dtype is None else dtype)
    if mesh is None and spec is None:
        return ops.placement.follow(result, x)
    return ops.reshard(result, spec, mesh or x.mesh)


def zeros_like(
    x: Operand, dtype: Any = None, *, mesh: DeviceMesh | None = None, spec: SpecLike = None
) -> TensorView:
    return full_like(x, 0, dtype, mesh=mesh, spec=spec)


def ones_like(
    x: Operand, dtype: Any = None, *, mesh: DeviceMesh | None = None, spec: SpecLike = None
) -> TensorView:
    return full_like(x, 1, dtype, mesh=mesh, spec=spec)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    mesh: DeviceMesh | None = None,
    spec: SpecLike = None,
) -> TensorView:
    start, stop = (0, start) if stop is None else (start, stop)
    for name, value in (("start", start), ("stop", stop), ("step", step)):
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ShapeError(f"arange: {name} is {shown(value)}, which does not fit int64")
        if not hasattr(value, "__float__") or not math.isfinite(value):
            raise ShapeError(f"arange: {name} must be a finite number, got {value!r}")
    if float(step) == 0:
        raise ShapeError("arange: step must not be 0")
    if all(isinstance(value, int | np.integer) for value in (start, stop, step)):
        count = max(-((int(start) - int(stop)) // int(step)), 0)
        kind: type = int
        result = apply(Iota((count,), (int(step),), int(start)))
    else:
        count = math.ceil(min(max((float(stop) - float(start)) / float(step), 0), 2.0**63))
        result = ops.astype(iota((count,), 0), dtypes.FLOAT64) * float(step) + float(start)
        kind, dtype = float, FLOAT32 if dtype is None else dtype
    if count and dtype is not None:
        for end in (0, count - 1):
            ops.ranges.fitting(int(kind(start) + end * kind(step)), as_dtype(dtype))
    return placed(result if dtype is None else ops.astype(result, dtype), mesh, spec)


def _diagonals(x: TensorView, what: str) -> TensorView:
    if x.ndim < 2:
        raise ShapeError(f"{what}: x must have at least 2 axes, got the shape {x.shape}")
    return apply(Iota(x.shape[-2:], (-1, 1)))


def tril(x: Operand, k: int = 0) -> TensorView:
    x = as_view(x)
    return ops.where(_diagonals(x, "tril") <= as_int(k, "tril: k"), x, constant(0, x.dtype))


def triu(x: Operand, k: int = 0) -> TensorView:
    x = as_view(x)
    return ops.where(_diagonals(x, "triu") >= as_int(k, "triu: k"), x, constant(0, x.dtype))
