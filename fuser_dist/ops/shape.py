"""Ops that rename elements: reshapes, permutations and broadcasts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.factors import Rule, Shape, broadcast_dims, dims, reshape_factors
from fuser_dist.ir.index import Index, reindex
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Kind, Node, Op, Reader, Shard, Tensor, Type
from fuser_dist.ops.arguments import Axes, as_axes, as_ints, as_shape
from fuser_dist.ops.creation import Full
from fuser_dist.ops.pointwise import broadcast_index
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view


@dataclass(frozen=True)
class View(Op):
    """A view of one operand: `source` says which of its elements each result element is."""

    kind = Kind.VIEW

    def source(self, index: Sequence[Index], shape: Shape) -> Sequence[Index]:
        raise NotImplementedError

    def linear_in(self, node: Node) -> tuple[int, ...]:
        return (0,)

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        return reader.read(node.inputs[0], self.source(index, node.inputs[0].shape))


@dataclass(frozen=True)
class Reshape(View):
    keeps_order = True
    shape: Shape

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self.shape, inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        operand, result, extents, unshared = reshape_factors(shapes[0], self.shape)
        return Rule((operand,), (result,), extents, whole=unshared)

    def numpy(self, *arrays: np.ndarray) -> Any:
        return arrays[0].reshape(self.shape)

    def source(self, index: Sequence[Index], shape: Shape) -> Sequence[Index]:
        return reindex(index, self.shape, shape)

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return [reshape(cotangents[0], inputs[0].shape)]

    def local(self, shard: Shard, *inputs: Tensor) -> Op:
        return Reshape(shard.shape)

    def on_chunk(self, shape: Shape) -> Op:
        return Reshape(shape)

    def view(self, layout: Layout) -> Layout | None:
        return layout.reshape(self.shape)

    def unview(self, layout: Layout, shape: Shape) -> Layout | None:
        return layout.reshape(shape)


@dataclass(frozen=True)
class Permute(View):
    order: tuple[int, ...]

    @property
    def permutation(self) -> tuple[int, ...]:
        return self.order

    @property
    def inverse(self) -> list[int]:
        return sorted(range(len(self.order)), key=self.order.__getitem__)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(tuple(inputs[0].shape[i] for i in self.order), inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        operand = dims(*range(len(self.order)))
        return Rule((operand,), (dims(*self.order),), dict(enumerate(shapes[0])))

    def numpy(self, *arrays: np.ndarray) -> Any:
        return arrays[0].transpose(self.order)

    def source(self, index: Sequence[Index], shape: Shape) -> Sequence[Index]:
        return [index[i] for i in self.inverse]

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return [permute_dims(cotangents[0], self.inverse)]

    def on_chunk(self, shape: Shape) -> Op:
        return self

    def view(self, layout: Layout) -> Layout | None:
        return layout.permute(self.order)

    def unview(self, layout: Layout, shape: Shape) -> Layout | None:
        return layout.permute(self.inverse)


@dataclass(frozen=True)
class Broadcast(View):
    shape: Shape

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self.shape, inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        result = dims(*range(len(self.shape)))
        return Rule(
            (broadcast_dims(shapes[0], self.shape),), (result,), dict(enumerate(self.shape))
        )

    def numpy(self, *arrays: np.ndarray) -> Any:
        return np.broadcast_to(arrays[0], self.shape)

    def source(self, index: Sequence[Index], shape: Shape) -> Sequence[Index]:
        return broadcast_index(index, shape)

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return cotangents

    def local(self, shard: Shard, *inputs: Tensor) -> Op:
        return Broadcast(shard.shape)

    def on_chunk(self, shape: Shape) -> Op:
        return Broadcast(shape)

    def view(self, layout: Layout) -> Layout | None:
        kept = [s if n > 1 else 0 for n, s in zip(layout.shape, layout.strides, strict=True)]
        return Layout(self.shape, (*[0] * (len(self.shape) - len(kept)), *kept), layout.offset)


def reshape(x: Operand, shape: Any, *, copy: bool | None = None) -> TensorView:
    x, wanted = as_view(x), as_ints(shape, "reshape: shape")
    known = -math.prod(wanted)
    extents = wanted
    if wanted.count(-1) == 1 and known > 0:
        extents = tuple(x.size // known if extent == -1 else extent for extent in wanted)
    if min(extents, default=0) < 0 or math.prod(extents) != x.size:
        raise ShapeError(f"reshape: x of shape {x.shape} cannot take the shape {wanted}")
    return x if extents == x.shape else apply(Reshape(extents), x)


def permute_dims(x: Operand, axes: Sequence[int]) -> TensorView:
    x = as_view(x)
    order = as_axes(axes, x.ndim, "permute_dims")
    if len(order) != x.ndim:
        raise ShapeError(f"permute_dims: axes {order} do not cover x of shape {x.shape}")
    return x if order == tuple(range(x.ndim)) else apply(Permute(order), x)


def moveaxis(x: Operand, source: Axes, destination: Axes) -> TensorView:
    x = as_view(x)
    old, new = (as_axes(axes, x.ndim, "moveaxis") for axes in (source, destination))
    if len(old) != len(new):
        raise ShapeError(
            f"moveaxis: source {source} and destination {destination} differ in length"
        )
    rest = (axis for axis in range(x.ndim) if axis not in old)
    return permute_dims(x, [old[new.index(i)] if i in new else next(rest) for i in range(x.ndim)])


def matrix_transpose(x: Operand) -> TensorView:
    return moveaxis(x, -1, -2)


def expand_dims(x: Operand, axis: int | Sequence[int] = 0) -> TensorView:
    x = as_view(x)
    ndim = x.ndim + len(as_ints(axis, "expand_dims: axis"))
    new, extents = as_axes(axis, ndim, "expand_dims"), iter(x.shape)
    return reshape(x, [1 if i in new else next(extents) for i in range(ndim)])


def squeeze(x: Operand, axis: Axes = None) -> TensorView:
    x = as_view(x)
    ones = [i for i, extent in enumerate(x.shape) if extent == 1]
    gone = as_axes(ones if axis is None else axis, x.ndim, "squeeze")
    if not set(gone) <= set(ones):
        raise ShapeError(f"squeeze: axis {axis} of x with shape {x.shape} does not have extent 1")
    return reshape(x, [extent for i, extent in enumerate(x.shape) if i not in gone])


def broadcast_to(x: Operand, shape: Any) -> TensorView:
    x, extents = as_view(x), as_shape(shape, "broadcast_to: shape")
    pairs = zip(x.shape[::-1], extents[::-1], strict=False)
    if x.ndim > len(extents) or any(old not in (1, new) for old, new in pairs):
        raise ShapeError(f"broadcast_to: x of shape {x.shape} does not broadcast to {extents}")
    if extents == x.shape:
        return as_view(x)
    if isinstance(x.tensor.op, Full):
        return apply(Full(extents, x.dtype, x.tensor.op.value))
    return apply(Broadcast(extents), x)
