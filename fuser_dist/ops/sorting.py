"""Sorts, top-k and scans: ops that need a whole axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir import dtypes
from fuser_dist.ir.dtypes import FLOATS, INT64, compute_dtype
from fuser_dist.ir.factors import Dim, Factor, Rule, Shape, dims
from fuser_dist.ir.fusion import emit_local
from fuser_dist.ir.nodes import Kind, Node, Op, Running, Shard, Tensor, Type
from fuser_dist.mesh.cuts import positions
from fuser_dist.ops.arguments import as_axis, as_int, replaced
from fuser_dist.ops.creation import full, table
from fuser_dist.ops.indexing import gather, scatter_sum
from fuser_dist.ops.pointwise import astype
from fuser_dist.ops.reduction import UFUNCS, accumulated_dtype
from fuser_dist.ops.shape import reshape
from fuser_dist.ops.slicing import pad_axis
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, apply_all, as_view

LONGEST_HELD = 8192  # values of a row that one block of a GPU sorts or scans on chip
_CHUNK = 4096  # a top-k of a longer row first finds that of each chunk


@dataclass(frozen=True)
class Sort(Op):
    """The first `count` values in order, and their indices. It is stable, and NaN is largest."""

    kind = Kind.CONSTRAINED
    axis: int
    descending: bool
    count: int

    @property
    def exact(self) -> bool:
        return True

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        shape = replaced(inputs[0].shape, self.axis, self.count)
        return [(shape, inputs[0].dtype), (shape, INT64)]

    def rule(self, *shapes: Shape) -> Rule:
        operand = dims(*range(len(shapes[0])))
        result = replaced(operand, self.axis, Dim(("sorted",)))
        extents: dict[Factor, int] = {"sorted": self.count}
        extents.update(enumerate(shapes[0]))
        return Rule((operand,), (result, result), extents, frozenset(("sorted", self.axis)))

    def iteration(self, node: Node) -> tuple[Shape, tuple[int, ...]]:
        return node.inputs[0].shape, (self.axis,)

    def numpy(self, *arrays: np.ndarray) -> Any:
        (x,) = arrays
        if self.descending:
            reverse = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(reverse, self.axis)
        else:
            order = np.argsort(x, self.axis, kind="stable")
        order = order[(slice(None),) * self.axis + (slice(self.count),)]
        return np.take_along_axis(x, order, self.axis), order

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return [scatter_sum(outputs[1], cotangents[0], self.axis, inputs[0].shape)]

    def local(self, shard: Shard, *inputs: Tensor) -> Op | Sequence[Tensor]:
        length = inputs[0].shape[self.axis]
        if self.descending and length > LONGEST_HELD and 4 * self.count <= _CHUNK:
            return self._by_chunks(shard, TensorView(inputs[0]))
        return self if length > 1 else [inputs[0], full(inputs[0].shape, 0, INT64).tensor]

    def _by_chunks(self, shard: Shard, x: TensorView) -> Sequence[Tensor]:
        """The top of the chunks' tops. Those stay in order, so ties still go to the lower index."""
        axis, count, length = self.axis, self.count, x.shape[self.axis]
        chunks = -(-length // _CHUNK)
        size = -(-length // chunks)
        padded = pad_axis(x, axis, 0, chunks * size - length, dtypes.identity("max", x.dtype))
        parts = reshape(padded, (*x.shape[:axis], chunks, size, *x.shape[axis + 1 :]))
        tops, places = (
            reshape(own, replaced(x.shape, axis, chunks * count))
            for own in apply_all(Sort(axis + 1, True, count), parts)
        )
        top, chosen = map(TensorView, emit_local(Sort(axis, True, count), shard, tops.tensor))
        return [top.tensor, (chosen // count * size + gather(places, chosen, axis)).tensor]

    def shortlist(self, node: Node, ranks: Sequence[int]) -> tuple[int, Op, Op] | None:
        listed = ranks[self.axis] * self.count
        if not self.descending or not 0 < listed < node.inputs[0].shape[self.axis]:
            return None
        return (
            self.axis,
            Candidates(self.axis, self.count, ranks[self.axis]),
            BestCandidates(self.axis, True, self.count),
        )


@dataclass(frozen=True)
class Candidates(Op):
    """Each rank's largest `count` values and their global indices, padded where it has fewer."""

    kind = Kind.CONSTRAINED
    fills_empty = True
    axis: int
    count: int
    ranks: int

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return Sort(self.axis, True, self.count * self.ranks).infer(*inputs)

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        x, axis = TensorView(inputs[0]), self.axis
        found = min(self.count, x.shape[axis])
        fills = dtypes.identity("max", x.dtype), dtypes.identity("min", INT64)
        if not found:
            types = zip(fills, (x.dtype, INT64), strict=True)
            return [full(shard.shape, fill, dtype).tensor for fill, dtype in types]
        values, order = map(TensorView, emit_local(Sort(axis, True, found), shard, x.tensor))
        indices = gather(table(positions(shard.operand_blocks(0, axis)), axis, x.ndim), order, axis)
        return [
            pad_axis(part, axis, 0, self.count - found, fill).tensor
            for part, fill in zip((values, indices), fills, strict=True)
        ]


@dataclass(frozen=True)
class BestCandidates(Sort):
    """The top of gathered candidates, with ties to the lower global index."""

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        values, indices = map(TensorView, inputs)
        indices, order = apply_all(Sort(self.axis, False, indices.shape[self.axis]), indices)
        top, chosen = apply_all(Sort(self.axis, True, self.count), gather(values, order, self.axis))
        return [top.tensor, gather(indices, chosen, self.axis).tensor]


@dataclass(frozen=True)
class Scan(Op):
    """The running "sum", "prod", "max" or "min", each element included."""

    kind = Kind.CONSTRAINED
    scans = True
    axis: int
    combine: str = "sum"
    reverse: bool = False

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        axes = dims(*range(len(shapes[0])))
        return Rule((axes,), (axes,), dict(enumerate(shapes[0])), frozenset([self.axis]))

    @property
    def running(self) -> Running:
        return Running(self.axis, self.combine, self.reverse)

    def linear_in(self, node: Node) -> tuple[int, ...]:
        return (0,) if self.combine == "sum" else ()

    def iteration(self, node: Node) -> tuple[Shape, tuple[int, ...]]:
        return node.inputs[0].shape, (self.axis,)

    def numpy(self, *arrays: np.ndarray) -> Any:
        x = np.flip(arrays[0], self.axis) if self.reverse else arrays[0]
        wide = np.float64 if x.dtype.kind == "f" else x.dtype
        result = UFUNCS[self.combine].accumulate(x, self.axis, wide)
        return np.flip(result, self.axis) if self.reverse else result

    def gradient(
        self, cotangents: Sequence[Any], inputs: Any, outputs: Any
    ) -> Sequence[Any] | None:
        if self.combine != "sum":
            return super().gradient(cotangents, inputs, outputs)
        return [apply(replace(self, reverse=not self.reverse), cotangents[0])]

    def local(self, shard: Shard, *inputs: Tensor) -> Op | Sequence[Tensor]:
        return self if inputs[0].shape[self.axis] > 1 else inputs


def _sorted(x: Operand, axis: int, descending: bool, what: str) -> list[TensorView]:
    x = as_view(x)
    axis = as_axis(axis, x.ndim, what)
    return apply_all(Sort(axis, bool(descending), x.shape[axis]), x)


def sort(x: Operand, axis: int = -1, descending: bool = False, stable: bool = True) -> TensorView:
    return _sorted(x, axis, descending, "sort")[0]


def argsort(
    x: Operand, axis: int = -1, descending: bool = False, stable: bool = True
) -> TensorView:
    return _sorted(x, axis, descending, "argsort")[1]


def topk(x: Operand, k: int, axis: int = -1) -> tuple[TensorView, TensorView]:
    x, k = as_view(x), as_int(k, "topk: k")
    axis = as_axis(axis, x.ndim, "topk")
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"topk: k is {k}, but axis {axis} has extent {x.shape[axis]}")
    values, indices = apply_all(Sort(axis, True, k), x)
    return values, indices


def cumulative_sum(
    x: Operand, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> TensorView:
    x = as_view(x)
    if axis is None and x.ndim != 1:
        raise ShapeError(f"cumulative_sum: x of shape {x.shape} needs an axis")
    axis = as_axis(0 if axis is None else axis, x.ndim, "cumulative_sum")
    result = accumulated_dtype(x, dtype)
    wide = astype(astype(x, result), compute_dtype(result) if result in FLOATS else INT64)
    sums = apply(Scan(axis), wide) if x.shape[axis] > 1 else wide
    return pad_axis(astype(sums, result), axis, int(include_initial), 0)
