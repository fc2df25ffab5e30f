"""Static slices, concatenation and padding."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fuser_dist import ops
from fuser_dist.errors import ShapeError
from fuser_dist.ir.factors import Dim, Dims, Factor, Rule, Shape, dims
from fuser_dist.ir.index import Index
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Node, Op, Reader, Shard, Stretches, Tensor, Type
from fuser_dist.mesh.cuts import count_before
from fuser_dist.ops.arguments import as_axis, as_list, replaced
from fuser_dist.ops.pointwise import promoted
from fuser_dist.ops.shape import View, expand_dims, reshape
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view

_MOST_PARTS = 16  # of one Concat node, which keeps a kernel's arguments and branches few


def _with_axis(ndim: int, axis: int, *factors: Factor) -> Dims:
    return replaced(dims(*range(ndim)), axis, Dim(factors, joined=len(factors) > 1))


class Patch(NamedTuple):
    """A cotangent that is zero outside one stretch of an axis."""

    value: TensorView
    axis: int
    start: int


@dataclass(frozen=True)
class Slice(View):
    axis: int
    start: int
    stop: int

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(replaced(inputs[0].shape, self.axis, self.stop - self.start), inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        (shape,) = shapes
        parts: dict[Factor, int] = {
            "before": self.start,
            "kept": self.stop - self.start,
            "after": shape[self.axis] - self.stop,
        }
        operand = _with_axis(len(shape), self.axis, *parts)
        result = _with_axis(len(shape), self.axis, "kept")
        return Rule((operand,), (result,), {**parts, **dict(enumerate(shape))})

    def numpy(self, *arrays: np.ndarray) -> Any:
        return arrays[0][(slice(None),) * self.axis + (slice(self.start, self.stop),)]

    def source(self, index: Sequence[Index], shape: Shape) -> Sequence[Index]:
        return replaced(index, self.axis, index[self.axis] + self.start)

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        return [Patch(cotangents[0], self.axis, self.start)]

    def local(self, shard: Shard, *inputs: Tensor) -> Op:
        ends = count_before(shard.operand_blocks(0, self.axis), np.array([self.start, self.stop]))
        return Slice(self.axis, *ends.tolist())

    def stretches(self, node: Node) -> Stretches:
        return Stretches(self.axis, ((0, range(self.start, self.stop)),))

    def view(self, layout: Layout) -> Layout | None:
        return layout.narrow(self.axis, self.start, self.stop - self.start)


@dataclass(frozen=True)
class Subsample(View):
    """`[::step]` on one axis."""

    axis: int
    step: int

    def _picked(self, shape: Shape) -> range:
        return range(shape[self.axis])[:: self.step]

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        shape = inputs[0].shape
        return [(replaced(shape, self.axis, len(self._picked(shape))), inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        (shape,) = shapes
        extents: dict[Factor, int] = {"picked": len(self._picked(shape))}
        extents.update(enumerate(shape))
        result = _with_axis(len(shape), self.axis, "picked")
        return Rule(
            (dims(*range(len(shape))),), (result,), extents, frozenset(("picked", self.axis))
        )

    def numpy(self, *arrays: np.ndarray) -> Any:
        return arrays[0][(slice(None),) * self.axis + (slice(None, None, self.step),)]

    def source(self, index: Sequence[Index], shape: Shape) -> Sequence[Index]:
        return replaced(index, self.axis, index[self.axis] * self.step + self._picked(shape).start)

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        shape = inputs[0].shape
        return [spread_range(cotangents[0], self.axis, self._picked(shape), shape[self.axis])]

    def stretches(self, node: Node) -> Stretches:
        return Stretches(self.axis, ((0, self._picked(node.inputs[0].shape)),))

    def view(self, layout: Layout) -> Layout | None:
        picked = self._picked(layout.shape)
        return layout.narrow(self.axis, picked.start, len(picked), self.step)


@dataclass(frozen=True)
class Concat(Op):
    fills_empty = branches = True
    axis: int

    def starts(self, parts: Sequence[Any]) -> list[int]:
        """Where each part starts, and where the last one ends."""
        return [0, *itertools.accumulate(part.shape[self.axis] for part in parts)]

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(replaced(inputs[0].shape, self.axis, self.starts(inputs)[-1]), inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        ndim = len(shapes[0])
        parts: dict[Factor, int] = {f"part{i}": shape[self.axis] for i, shape in enumerate(shapes)}
        operands = tuple(_with_axis(ndim, self.axis, part) for part in parts)
        result = _with_axis(ndim, self.axis, *parts)
        return Rule(operands, (result,), {**parts, **dict(enumerate(shapes[0]))})

    def linear_in(self, node: Node) -> tuple[int, ...]:
        return tuple(range(len(node.inputs)))

    def numpy(self, *arrays: np.ndarray) -> Any:
        return np.concatenate(arrays, self.axis)

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        starts, at = self.starts(node.inputs), index[self.axis]

        def up_to(i: int) -> Any:
            def part() -> Any:
                return reader.read(node.inputs[i], replaced(index, self.axis, at - starts[i]))

            return reader.choose(at - starts[i], part, lambda: up_to(i - 1)) if i else part()

        return up_to(len(node.inputs) - 1)

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        stretches = itertools.pairwise(self.starts(inputs))
        return [narrow(cotangents[0], self.axis, start, stop) for start, stop in stretches]

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        return [concat([TensorView(tensor) for tensor in inputs], self.axis).tensor]

    def stretches(self, node: Node) -> Stretches:
        wholes = (range(tensor.shape[self.axis]) for tensor in node.inputs)
        return Stretches(self.axis, tuple(enumerate(wholes)))

    def slots(self, node: Node, layout: Layout) -> Sequence[Layout]:
        stretches = itertools.pairwise(self.starts(node.inputs))
        return [layout.narrow(self.axis, start, stop - start) for start, stop in stretches]


@dataclass(frozen=True)
class Inset(Concat):
    """A `Concat` whose result does not take its parts' cuts along the axis, but its users'."""

    def rule(self, *shapes: Shape) -> Rule:
        rule = super().rule(*shapes)
        return replace(rule, whole=frozenset(rule.families))


def inset(x: TensorView, axis: int, start: int, extent: int) -> TensorView:
    """`x` from `start` on, in an axis of `extent` zeros."""
    widths = start, extent - start - x.shape[axis]
    before, after = (ops.zeros(replaced(x.shape, axis, n), x.dtype) for n in widths)
    return apply(Inset(axis), *(part for part in (before, x, after) if part.shape[axis]))


def narrow(x: TensorView, axis: int, start: int, stop: int) -> TensorView:
    return x if stop - start == x.shape[axis] else apply(Slice(axis, start, stop), x)


def pick_range(x: TensorView, axis: int, picked: range) -> TensorView:
    if not picked:
        return narrow(x, axis, 0, 0)
    low, high = sorted((picked[0], picked[-1]))
    x = narrow(x, axis, low, high + 1)
    return x if picked.step == 1 or low == high else apply(Subsample(axis, picked.step), x)


def spread_range(x: TensorView, axis: int, picked: range, extent: int) -> TensorView:
    """Undoes `pick_range`, with zeros in the places that were not picked."""
    if not picked:
        return pad_axis(x, axis, 0, extent)
    low, high = sorted((picked[0], picked[-1]))
    if picked.step < 0 and low < high:
        x = apply(Subsample(axis, -1), x)
    if (step := abs(picked.step)) > 1 and low < high:
        gapped = pad_axis(expand_dims(x, axis + 1), axis + 1, 0, step - 1)
        x = reshape(gapped, replaced(x.shape, axis, len(picked) * step))
        x = narrow(x, axis, 0, high + 1 - low)
    return pad_axis(x, axis, low, extent - high - 1)


def concat(arrays: Sequence[Operand], axis: int | None = 0) -> TensorView:
    arrays = as_list(arrays, "concat: arrays")
    if not arrays:
        raise ShapeError("concat: arrays is empty")
    parts = promoted(*arrays)
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    axis = as_axis(axis, parts[0].ndim, "concat")
    for part in parts:
        if part.ndim != parts[0].ndim or replaced(part.shape, axis, 0) != replaced(
            parts[0].shape, axis, 0
        ):
            raise ShapeError(
                f"concat: the shapes {parts[0].shape} and {part.shape} differ off axis {axis}"
            )
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    while len(parts) > 1:
        groups = [parts[i : i + _MOST_PARTS] for i in range(0, len(parts), _MOST_PARTS)]
        parts = [apply(Concat(axis), *group) if group[1:] else group[0] for group in groups]
    return parts[0]


def stack(arrays: Sequence[Operand], axis: int = 0) -> TensorView:
    parts = [as_view(array) for array in as_list(arrays, "stack: arrays")]
    for part in parts:
        if part.shape != parts[0].shape:
            raise ShapeError(f"stack: the shapes {parts[0].shape} and {part.shape} differ")
    return concat([expand_dims(part, axis) for part in parts], axis)


def pad_axis(x: TensorView, axis: int, before: int, after: int, value: Operand = 0) -> TensorView:
    if not before and not after:
        return x
    ends = [ops.full(replaced(x.shape, axis, n), value, x.dtype) for n in (before, after)]
    return concat([ends[0], x, ends[1]], axis)


def pad(x: Operand, widths: Any, value: Operand = 0) -> TensorView:
    x = as_view(x)
    try:
        pairs = np.broadcast_to(widths, (x.ndim, 2))
    except ValueError:
        raise ShapeError(f"pad: widths {widths} do not fit x of shape {x.shape}") from None
    if pairs.size and (pairs.dtype.kind not in "iu" or pairs.min() < 0):
        raise ShapeError(f"pad: widths must be integers of 0 or more, got {widths}")
    padded = as_view(x)
    for axis, (before, after) in enumerate(pairs.tolist()):
        padded = pad_axis(padded, axis, before, after, value)
    return padded


def sum_patches(patches: Sequence[Patch], shape: Shape) -> list[TensorView]:
    """Whole tensors that add up to the patches. Patches that do not overlap share one."""
    layers: list[list[Patch]] = []
    for patch in sorted(patches, key=lambda p: (p.axis, p.start)):
        for layer in layers:
            last = layer[-1]
            if last.axis == patch.axis and last.start + last.value.shape[last.axis] <= patch.start:
                layer.append(patch)
                break
        else:
            layers.append([patch])
    wholes = []
    for layer in layers:
        axis, dtype = layer[0].axis, layer[0].value.dtype
        parts, done = [], 0
        for patch in layer:
            parts += [ops.zeros(replaced(shape, axis, patch.start - done), dtype), patch.value]
            done = patch.start + patch.value.shape[axis]
        parts.append(ops.zeros(replaced(shape, axis, shape[axis] - done), dtype))
        wholes.append(concat(parts, axis))
    return wholes
