"""Reads a `Formula` off the ops that computed a mask, so that the mask itself is never stored."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser_dist.ir.dtypes import BOOL, FLOATS, INT64, DType
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.nodes import Node, Op, Tensor
from fuser_dist.ops import elementwise, reduction
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.creation import Full, Iota
from fuser_dist.ops.formula import Formula, LookUp, Step
from fuser_dist.ops.indexing import CheckIndex, Gather
from fuser_dist.ops.pointwise import Cast, Elementwise, Function, Marker, stop_gradient
from fuser_dist.ops.shape import Broadcast, Permute, Reshape, broadcast_to, permute_dims, reshape
from fuser_dist.ops.slicing import Slice, narrow
from fuser_dist.ops.tensor_view import TensorView, apply

_DEEPEST = 100  # ops in a row. What lies further back is stored.
_DEEPEST_SMALL = 4  # how far a tensor of one row or column is searched for positions


class _Along(NamedTuple):
    """A tensor's axis is read at `start`, plus the position on an `axis` of the scores."""

    axis: int | None = None
    start: int = 0


_Axes = tuple[_Along, ...]


def inlined(mask: TensorView, scores: Shape, dtype: DType) -> tuple[Formula, list[TensorView]]:
    """The formula and its leaves, which have their batch axes as one. A bias becomes `dtype`."""
    reader = _Reader(mask, scores)
    every = tuple(_Along(axis) for axis in range(len(scores)))
    value = reader.read(mask.tensor, _aligned(every, mask.shape), False, 0)
    keep, bias = (value, None) if mask.dtype == BOOL else reader.separated(value)
    if bias is not None and mask.dtype != dtype:
        bias = reader.step(Cast(dtype), dtype, bias)
    return reader.finish(keep, bias)


def _aligned(axes: _Axes, shape: Shape) -> _Axes:
    """Of an operand that broadcasts to a tensor with these axes."""
    pairs = zip(axes[len(axes) - len(shape) :], shape, strict=True)
    return tuple(along if extent > 1 else _Along() for along, extent in pairs)


def _viewed(node: Node, axes: _Axes) -> _Axes | None:
    """Of the operand of a view, unless that merges or splits axes."""
    op, shape = node.op, node.inputs[0].shape if node.inputs else ()
    if isinstance(op, Broadcast):
        return _aligned(axes, shape)
    if isinstance(op, Permute):
        return tuple(axes[i] for i in op.inverse)
    if isinstance(op, Slice):
        return replaced(axes, op.axis, axes[op.axis]._replace(start=axes[op.axis].start + op.start))
    if isinstance(op, Reshape) and [n for n in shape if n > 1] == [n for n in op.shape if n > 1]:
        kept = (along for along, extent in zip(axes, op.shape, strict=True) if extent > 1)
        return tuple(next(kept) if extent > 1 else _Along() for extent in shape)
    return None


def _counts(tensor: Tensor, depth: int = _DEEPEST_SMALL) -> bool:
    """Whether it is positions, or a little integer arithmetic on them."""
    node = tensor.node
    if node is None or not depth or isinstance(node.op, Iota):
        return isinstance(tensor.op, Iota)
    if isinstance(node.op, Broadcast | Permute | Reshape | Slice | Marker):
        return _counts(node.inputs[0], depth)
    whole = (own for own in node.inputs if own.dtype not in FLOATS)
    return isinstance(node.op, Elementwise | Cast) and any(_counts(t, depth - 1) for t in whole)


def _is_cheap(node: Node) -> bool:
    """Whether a small tensor is better computed again for each tile than by a kernel of its own."""
    varied = [own for own in node.inputs if not isinstance(own.op, Full)]
    is_simple = len(varied) == 1 and node.op.cost <= 1 and varied[0].dtype not in FLOATS
    return is_simple or _counts(node.outputs[0])


class _Reader:
    """Its values are leaves and steps, numbered in the order in which they were found."""

    def __init__(self, mask: TensorView, scores: Shape) -> None:
        self.mesh, self.scores = mask.mesh, scores
        self.values: list[TensorView | Step] = []
        self.known: dict[object, int] = {}

    def _value(self, key: object, value: TensorView | Step) -> int:
        if key not in self.known:
            self.known[key] = len(self.values)
            self.values.append(value)
        return self.known[key]

    def step(self, op: Op, dtype: DType, *operands: int) -> int:
        step = Step(op, operands, dtype)
        return self._value(step, step)

    def _call(self, function: Function, dtype: DType, *operands: int) -> int:
        return self.step(Elementwise(function, dtype), dtype, *operands)

    def _integer(self, value: int) -> int:
        return self.step(Full((), INT64, value), INT64)

    def read(self, tensor: Tensor, axes: _Axes, frozen: bool, depth: int) -> int:
        """No gradient reaches a `frozen` tensor this way."""
        frozen |= tensor.dtype not in FLOATS
        key = (tensor, axes, frozen)
        if key not in self.known:
            node = tensor.node if depth < _DEEPEST else None
            found = self._through(node, axes, frozen, depth + 1) if node else None
            self.known[key] = self._leaf(tensor, axes, frozen) if found is None else found
        return self.known[key]

    def _through(self, node: Node, axes: _Axes, frozen: bool, depth: int) -> int | None:
        op, result = node.op, node.outputs[0]

        def operand(own: Tensor) -> int:
            return self.read(own, _aligned(axes, own.shape), frozen, depth)

        if isinstance(op, Full):
            return self.step(replace(op, shape=()), result.dtype)
        if isinstance(op, Iota):
            return self._positions(op, axes)
        if (inner := _viewed(node, axes)) is not None:
            return self.read(node.inputs[0], inner, frozen, depth)
        if type(op) is Marker:  # any but `stop_gradient` may be where a gradient is asked for
            stops = op.rule_of_gradient is not None and len(node.inputs) == 1
            return self.read(node.inputs[0], axes, True, depth) if frozen or stops else None
        is_large = self._is_large(axes)
        if isinstance(op, Elementwise | Cast) and (is_large or _is_cheap(node)):
            return self.step(op, result.dtype, *map(operand, node.inputs))
        if isinstance(op, CheckIndex) and is_large and self.scores[-2] > 1:
            return self._checked(op, operand(node.inputs[0]), result)
        if isinstance(op, Gather) and is_large:
            table, index = node.inputs
            source = replaced(_aligned(axes, table.shape), op.axis, _Along(len(self.scores)))
            if not self._is_large(source) and table.size:
                leaf = self._leaf(table, source, frozen)
                return self.step(LookUp(), result.dtype, leaf, operand(index))
        return None

    def _is_large(self, axes: _Axes) -> bool:
        """Whether it has a value for each query and each key."""
        found, last = {along.axis for along in axes}, len(self.scores) - 1
        return last in found and (last - 1 in found or self.scores[-2] == 1)

    def _checked(self, op: CheckIndex, index: int, checked: Tensor) -> int:
        """A formula cannot fail. So a reduction checks the indices, and the formula reads its
        result, the least of them, in a way that changes none."""
        if op.wrap:
            index = self._call(elementwise.remainder, INT64, index, self._integer(op.extent))
        least = reduction.min(TensorView(checked, self.mesh)).tensor
        return self._call(elementwise.maximum, INT64, index, self._leaf(least, (), True))

    def _positions(self, op: Iota, axes: _Axes) -> int:
        pairs = list(zip(axes, op.strides, strict=True))
        offset, total = op.offset + sum(along.start * stride for along, stride in pairs), None
        for (axis, _), stride in pairs:
            if axis is not None and stride:
                ones, zeros = (1,) * len(self.scores), (0,) * len(self.scores)
                shape = replaced(ones, axis, self.scores[axis])
                own = Iota(shape, replaced(zeros, axis, stride), offset)
                term = self._value(own, self._merged(apply(own)))
                total = term if total is None else self._call(elementwise.add, INT64, total, term)
                offset = 0
        return self._integer(offset) if total is None else total

    def _leaf(self, tensor: Tensor, axes: _Axes, frozen: bool) -> int:
        """A table's entries lie along one more axis than the scores have."""
        x, count = TensorView(tensor, self.mesh), len(self.scores)
        x = stop_gradient(x) if frozen and x.dtype in FLOATS else x
        for i, (axis, start) in enumerate(axes):
            if axis != count:
                x = narrow(x, i, start, start + (1 if axis is None else self.scores[axis]))
        order = sorted(range(x.ndim), key=lambda i: axes[i].axis or 0)
        extents = {along.axis: extent for along, extent in zip(axes, x.shape, strict=True)}
        shape = [extents.get(axis, 1) for axis in range(count + (count in extents))]
        x = reshape(permute_dims(x, order), shape)
        return self._value(("leaf", tensor, axes, frozen), self._merged(x))

    def _merged(self, x: TensorView) -> TensorView:
        batch = self.scores[:-3]
        rest = x.shape[len(batch) :]
        if math.prod(x.shape[: len(batch)]) != 1:
            x = broadcast_to(x, (*batch, *rest))
        return reshape(x, (math.prod(x.shape[: len(batch)]), *rest))

    def _constant(self, number: int) -> object:
        value = self.values[number]
        return value.op.value if isinstance(value, Step) and isinstance(value.op, Full) else None

    def separated(self, bias: int) -> tuple[int | None, int | None]:
        """`where(keep, x, -inf)` as `keep` and `x`, so that kernels can skip what it hides."""
        step = self.values[bias]
        if self._constant(bias) == 0:
            return None, None
        if not isinstance(step, Step):
            return None, bias
        parts: Sequence[tuple[int | None, int | None]]
        if isinstance(step.op, Cast) and self._dtype(step.operands[0]) in FLOATS:
            parts = [self.separated(step.operands[0])]
        elif step.op.name == "add":
            parts = [self.separated(own) for own in step.operands]
        elif step.op.name == "where" and -math.inf in map(self._constant, step.operands[1:]):
            test, yes, no = step.operands
            if self._constant(no) != -math.inf:
                test, yes = self._call(elementwise.logical_not, BOOL, test), no
            parts = [(test, None), self.separated(yes)]
        else:
            return None, bias
        keeps, terms = (
            [own for own in side if own is not None] for side in zip(*parts, strict=True)
        )
        if not keeps:
            return None, bias
        keep = self._call(elementwise.bitwise_and, BOOL, *keeps) if keeps[1:] else keeps[0]
        if terms[1:] or (terms and self._dtype(terms[0]) != step.dtype):
            return keep, self.step(step.op if terms[1:] else Cast(step.dtype), step.dtype, *terms)
        return keep, terms[0] if terms else None

    def _dtype(self, number: int) -> DType:
        return self.values[number].dtype

    def finish(self, keep: int | None, bias: int | None) -> tuple[Formula, list[TensorView]]:
        """Drops the values that nothing reads, and numbers the leaves first."""
        used = {number for number in (keep, bias) if number is not None}
        for number, value in reversed(list(enumerate(self.values))):
            if number in used and isinstance(value, Step):
                used.update(value.operands)
        order = sorted(used, key=lambda number: (isinstance(self.values[number], Step), number))
        new, values = {old: i for i, old in enumerate(order)}, [self.values[i] for i in order]
        leaves = [own for own in values if isinstance(own, TensorView)]
        steps = tuple(
            own._replace(operands=tuple(new[i] for i in own.operands))
            for own in values
            if isinstance(own, Step)
        )
        ends = (None if number is None else new[number] for number in (keep, bias))
        return Formula(len(leaves), steps, *ends), leaves
