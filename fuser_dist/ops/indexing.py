"""Ops that read or write at positions known only at run time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fuser_dist import ops
from fuser_dist.errors import ShapeError
from fuser_dist.ir import dtypes
from fuser_dist.ir.dtypes import BOOL, INT32, INT64, DType, compute_dtype
from fuser_dist.ir.factors import Dim, Factor, Rule, Shape, broadcast_dims, dims
from fuser_dist.ir.index import Index
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.ir.nodes import Kind, Node, Op, Reader, Shard, Tensor, Type
from fuser_dist.mesh.cuts import positions
from fuser_dist.ops.arguments import as_axis, as_list, as_shape, broadcast_shapes, replaced
from fuser_dist.ops.boundary import end_kernel
from fuser_dist.ops.creation import Iota, full, iota, table
from fuser_dist.ops.elementwise import add, clip, where
from fuser_dist.ops.pointwise import Broadcasting, astype, broadcast_index
from fuser_dist.ops.ranges import fitting
from fuser_dist.ops.reduction import UFUNCS
from fuser_dist.ops.shape import broadcast_to, reshape
from fuser_dist.ops.slicing import inset, narrow, pad
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view

_MANY_LOOK_UPS = 1 << 22  # so many pay for a kernel that prepares their indices


@dataclass(frozen=True)
class CheckIndex(Broadcasting):
    """Reports an index outside its axis. With `wrap`, negative ones count from the end."""

    can_fail = True
    what: str
    extent: int
    wrap: bool

    def error(self, value: int, line: str | None = None) -> ShapeError:
        message = f"{self.what}: index {value} is out of range for an axis of extent {self.extent}"
        return ShapeError(message, line)

    def numpy(self, *arrays: np.ndarray) -> Any:
        (index,) = arrays
        bad = (index < -self.extent * self.wrap) | (index >= self.extent)
        if bad.any():
            raise self.error(index[bad].flat[0])
        return np.where(index < 0, index + self.extent, index)

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        (value,) = self.operands(reader, node, index)
        value = reader.checked(value, -self.extent * self.wrap, self.extent, node)
        return reader.compute(f"{{0}} < 0 ? {{0}} + {self.extent} : {{0}}", INT64, value)


def _local_index(index: Tensor, blocks: np.ndarray, extent: int) -> Tensor:
    """Global positions as positions in this rank's `blocks`; out of range where it has none."""
    view = TensorView(index)
    if len(blocks) == 1:
        return index if blocks[0, 1] - blocks[0, 0] == extent else (view - int(blocks[0, 0])).tensor
    lengths, periods = set(np.diff(blocks).flat), set(np.diff(blocks[:, 0]).flat)
    if len(lengths) == len(periods) == 1:
        # Merged axes give many evenly spaced blocks, for which a table would be huge.
        length, period, at = int(lengths.pop()), int(periods.pop()), view - int(blocks[0, 0])
        return where(at % period < length, at // period * length + at % period, -1).tensor
    owned = positions(blocks)
    lookup = np.zeros(extent, np.int64)
    lookup[owned] = np.arange(len(owned)) + 1
    return (apply(Gather(0), table(lookup, 0, view.ndim), view) - 1).tensor


@dataclass(frozen=True)
class Gather(Op):
    """`take_along_axis` with the other axes broadcast. An index out of range gives zero."""

    looks_up = fills_empty = True
    axis: int
    combine: str = "sum"  # what joins the look-ups of ranks that each hold part of the axis
    # For one rank's part of the axis, that zero is -0.0: adding 0.0 would change a -0.0.
    partial: bool = field(default=False, repr=False)

    @property
    def cost(self) -> int:
        return 4

    @property
    def indexed_axis(self) -> int:
        return self.axis

    def _shape(self, x: Shape, index: Shape) -> Shape:
        return broadcast_shapes([replaced(x, self.axis, 1), index], "take_along_axis")

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self._shape(inputs[0].shape, inputs[1].shape), inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        x, index = shapes
        result = self._shape(x, index)
        extents: dict[Factor, int] = {"source": x[self.axis]}
        extents.update(enumerate(result))
        source = replaced(broadcast_dims(x, result), self.axis, Dim(("source",)))
        return Rule(
            (source, broadcast_dims(index, result)),
            (dims(*range(len(result))),),
            extents,
            combined=frozenset(["source"]),
            combine=self.combine,
        )

    def numpy(self, *arrays: np.ndarray) -> Any:
        x, index = arrays
        inside = (index >= 0) & (index < x.shape[self.axis])
        taken = np.take_along_axis(x, np.where(inside, index, 0), self.axis)
        return np.where(inside, taken, np.array(-0.0 if self.partial else 0).astype(x.dtype))

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        x, picks = node.inputs
        extent = x.shape[self.axis]
        pick = reader.read(picks, broadcast_index(index, picks.shape))
        inside = reader.compute(f"{{0}} >= 0 && {{0}} < {extent}", BOOL, pick)
        safe = reader.as_index(reader.compute("{0} ? {1} : 0", INT64, inside, pick), extent)
        value = reader.read(x, replaced(broadcast_index(index, x.shape), self.axis, safe))
        zero = "-0.0f" if self.partial and x.dtype in dtypes.FLOATS else "0"
        return reader.compute("{0} ? {1} : " + zero, x.dtype, inside, value)

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return [scatter_sum(inputs[1], cotangents[0], self.axis, inputs[0].shape), None]

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        whole = shard.node.inputs[0]
        op = replace(self, partial=bool(whole.placed.cuts[self.axis]))
        if not inputs[0].size or not inputs[1].size:
            return [full(shard.shape, -0.0 if op.partial else 0, whole.dtype).tensor]
        index = _local_index(inputs[1], shard.operand_blocks(0, self.axis), whole.shape[self.axis])
        x, picks = TensorView(inputs[0]), TensorView(index)
        # A thread that moves less than 16 bytes for each index would spend longer on checking
        # it than the memory does on the move. Those indices are checked once, beforehand.
        is_shared = math.prod(shard.shape) >= max(_MANY_LOOK_UPS, 16 * picks.size)
        is_narrow = picks.shape[-1] > 1 or shard.shape[-1] * whole.dtype.itemsize % VECTOR_BYTES
        if is_shared and is_narrow and x.shape[self.axis] < 2**31:
            picks = end_kernel(astype(clip(picks, -1, x.shape[self.axis]), INT32))
        return [apply(op, x, picks).tensor]


@dataclass(frozen=True)
class Scatter(Op):
    """The transpose of `Gather`: combines `values` at `index` along `axis`, in a fixed order.

    `index` broadcasts to `values`. Axes on which `shape` is 1 are combined too. An index out of
    range is dropped, and an element that nothing reaches holds the identity of `combine`.
    """

    kind = Kind.CONSTRAINED
    scatters = True
    axis: int
    shape: Shape
    combine: str

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self.shape, inputs[1].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        index, values = shapes
        extents: dict[Factor, int] = {"target": self.shape[self.axis]}
        extents.update(enumerate(values))
        result = replaced(broadcast_dims(self.shape, values), self.axis, Dim(("target",)))
        return Rule(
            (broadcast_dims(index, values), dims(*range(len(values)))),
            (result,),
            extents,
            combined=frozenset(i for i, dim in enumerate(result) if dim.factors != (i,)),
            combine=self.combine,
            priority=(1, 0),
        )

    def iteration(self, node: Node) -> tuple[Shape, tuple[int, ...]]:
        return self.shape, (self.axis,)

    def numpy(self, *arrays: np.ndarray) -> Any:
        index, values = np.broadcast_arrays(*arrays)
        inside = (index >= 0) & (index < self.shape[self.axis])
        places = [at * (n > 1) for at, n in zip(np.nonzero(inside), self.shape, strict=True)]
        places[self.axis] = index[inside]
        result = np.full(self.shape, dtypes.identity(self.combine, values.dtype), values.dtype)
        UFUNCS[self.combine].at(result, tuple(places), values[inside])
        return result

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return [None, broadcast_to(gather(cotangents[0], inputs[0], self.axis), inputs[1].shape)]

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        index = _local_index(inputs[0], shard.result_blocks(self.axis), self.shape[self.axis])
        op = replace(self, shape=shard.shape)
        return [ops.runs.scatter_here(op, TensorView(index), TensorView(inputs[1])).tensor]


def _summing(dtype: DType) -> str:
    return "max" if dtype == BOOL else "sum"


def gather(x: TensorView, index: TensorView, axis: int) -> TensorView:
    return apply(Gather(axis, _summing(x.dtype)), x, index)


def scatter_sum(index: TensorView, values: TensorView, axis: int, shape: Shape) -> TensorView:
    wide = astype(values, compute_dtype(values.dtype))
    return astype(apply(Scatter(axis, shape, _summing(values.dtype)), index, wide), values.dtype)


def as_index(index: Operand, what: str) -> TensorView:
    view = as_view(index)
    if view.dtype.kind not in "iu":
        raise ShapeError(f"{what}: indices must be integers, got {view.dtype.name}")
    return astype(view, INT64)


def checked(index: Operand, extent: int, what: str, wrap: bool = False) -> TensorView:
    return apply(CheckIndex(what, extent, wrap), as_index(index, what))


def take_checked(x: TensorView, index: TensorView, axis: int) -> TensorView:
    """`x` with `axis` replaced by the axes of `index`."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    picks = index.shape or (1,)
    source = reshape(x, (*before, *[1] * (len(picks) - 1), x.shape[axis], *after))
    spread = reshape(index, (*[1] * len(before), *picks, *[1] * len(after)))
    return reshape(gather(source, spread, axis + len(picks) - 1), (*before, *index.shape, *after))


def take(x: Operand, indices: Operand, axis: int | None = None) -> TensorView:
    x = as_view(x) if axis is not None else reshape(x, -1)
    axis = as_axis(0 if axis is None else axis, x.ndim, "take")
    return take_checked(x, checked(indices, x.shape[axis], "take", wrap=True), axis)


def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> TensorView:
    x, indices = as_view(x), as_view(indices)
    if indices.ndim != x.ndim:
        raise ShapeError(
            f"take_along_axis: x of shape {x.shape} and indices of shape {indices.shape} "
            "must have the same number of axes"
        )
    axis = as_axis(axis, x.ndim, "take_along_axis")
    return gather(x, checked(indices, x.shape[axis], "take_along_axis", wrap=True), axis)


def embedding(ids: Operand, table: Operand) -> TensorView:
    rows = as_view(table)
    if rows.ndim != 2:
        raise ShapeError(f"embedding: table must have 2 axes, got the shape {rows.shape}")
    return take_checked(rows, checked(ids, rows.shape[0], "embedding"), 0)


def _scatter_operands(
    x: TensorView, index: Operand, src: Operand, axis: int, what: str
) -> tuple[TensorView, TensorView]:
    """The index and the values, both with the extents of `x` off `axis`."""
    index, src = as_view(index), astype(fitting(src, x.dtype), x.dtype)
    if src.ndim == 0:
        src = broadcast_to(src, index.shape)
    limits = replaced(x.shape, axis, index.shape[axis]) if index.ndim == x.ndim else ()
    if not index.ndim == src.ndim == x.ndim or any(
        n > min(a, b) for n, a, b in zip(index.shape, src.shape, limits, strict=True)
    ):
        raise ShapeError(
            f"{what}: index of shape {index.shape} does not fit x of shape {x.shape} "
            f"and src of shape {src.shape}"
        )
    for i, extent in enumerate(index.shape):
        src = narrow(src, i, 0, extent)
    widths = [(0, limit - extent) for extent, limit in zip(index.shape, limits, strict=True)]
    return pad(checked(index, x.shape[axis], what), widths, -1), pad(src, widths)


def scatter(x: Operand, index: Operand, src: Operand, axis: int) -> TensorView:
    """Of several equal indices the last wins, on every rank."""
    x = as_view(x)
    axis = as_axis(axis, x.ndim, "scatter")
    index, src = _scatter_operands(x, index, src, axis, "scatter")
    order = apply(Iota(index.shape, tuple(int(i == axis) for i in range(x.ndim))))
    winner = apply(Scatter(axis, x.shape, "max"), index, order)
    return where(winner >= 0, gather(src, winner, axis), x)


def scatter_add(x: Operand, index: Operand, src: Operand, axis: int) -> TensorView:
    x = as_view(x)
    axis = as_axis(axis, x.ndim, "scatter_add")
    index, src = _scatter_operands(x, index, src, axis, "scatter_add")
    return add(x, scatter_sum(index, src, axis, x.shape))


def _starts(x: TensorView, starts: Any, sizes: Shape, what: str) -> list[Any]:
    """As in JAX, a negative start counts from the end, and the window is moved inside `x`."""
    starts = as_list(starts, f"{what}: starts")
    fits = len(sizes) == x.ndim and all(n <= m for n, m in zip(sizes, x.shape, strict=True))
    if len(starts) != x.ndim or not fits:
        raise ShapeError(
            f"{what}: a window of shape {sizes} with {len(starts)} starts "
            f"does not fit x of shape {x.shape}"
        )
    result: list[Any] = []
    for start, size, extent in zip(starts, sizes, x.shape, strict=True):
        if isinstance(start, int | np.integer):
            result.append(min(max(int(start) + extent * int(start < 0), 0), extent - size))
            continue
        start = as_index(start, what)
        if start.ndim:
            raise ShapeError(f"{what}: each start must be a scalar, got the shape {start.shape}")
        result.append(clip(where(start < 0, start + extent, start), 0, extent - size))
    return result


def dynamic_slice(x: Operand, starts: Any, sizes: Sequence[int]) -> TensorView:
    view, window = as_view(x), as_shape(sizes, "dynamic_slice: sizes")
    for axis, start in enumerate(_starts(view, starts, window, "dynamic_slice")):
        if isinstance(start, int):
            view = narrow(view, axis, start, start + window[axis])
        elif window[axis] < view.shape[axis]:
            view = gather(view, iota(window, axis) + start, axis)
    return view


def dynamic_update_slice(x: Operand, update: Operand, starts: Any) -> TensorView:
    x = as_view(x)
    spread = astype(fitting(update, x.dtype), x.dtype)
    window, inside = spread.shape, as_view(True)
    for axis, start in enumerate(_starts(x, starts, window, "dynamic_update_slice")):
        if window[axis] < x.shape[axis]:
            at = iota(x.shape, axis) - start
            inside = inside & (at >= 0) & (at < window[axis])
            if window[axis] != 1 and isinstance(start, int):
                spread = inset(spread, axis, start, x.shape[axis])
            elif window[axis] != 1:
                spread = gather(spread, at, axis)
    return where(inside, spread, x)
