"""How one rank computes a scatter. These ops exist only in its own program.

For many values it sorts the indices, combines each run of equal ones, and looks the runs up. That
costs about the same whether the indices are all different or all equal, and its order is fixed.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser_dist.ir import dtypes
from fuser_dist.ir.dtypes import BOOL, INT32, INT64, UINT8
from fuser_dist.ir.factors import Dim, Factor, Rule, Shape, broadcast_dims, dims
from fuser_dist.ir.index import ZERO, Index
from fuser_dist.ir.nodes import Kind, Node, Op, Reader, Tensor, Type
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.boundary import end_kernel
from fuser_dist.ops.elementwise import where
from fuser_dist.ops.indexing import Scatter, gather
from fuser_dist.ops.pointwise import Broadcasting, astype, broadcast_index
from fuser_dist.ops.reduction import UFUNCS
from fuser_dist.ops.shape import Broadcast, broadcast_to, permute_dims, reshape
from fuser_dist.ops.slicing import narrow, pad_axis
from fuser_dist.ops.sorting import Scan, Sort
from fuser_dist.ops.tensor_view import TensorView, apply, apply_all

_DEEPEST = 6  # ops between a scatter and the broadcast that made its index
_MOST_COMPARED = 32  # indices, by one element of a `ShortScatter`
_MOST_PAIRS = 2048  # of an index and an element, in one line
_WARPS = 8192  # that a GPU runs at once


@dataclass(frozen=True)
class RunTotals(Scan):
    """Combines runs of neighbours. Its other operands say where runs start and where they end.

    The last element of each run gets the run's total. The others are unspecified.
    """

    ends_kernel = True

    def rule(self, *shapes: Shape) -> Rule:
        operands = tuple(broadcast_dims(shape, shapes[0]) for shape in shapes)
        return Rule(operands, operands[:1], dict(enumerate(shapes[0])), frozenset([self.axis]))

    def numpy(self, *arrays: np.ndarray) -> Any:
        x, starts = (np.moveaxis(a, self.axis, -1) for a in np.broadcast_arrays(*arrays[:2]))
        firsts, wide = np.flatnonzero(starts), np.float64 if x.dtype.kind == "f" else x.dtype
        totals = UFUNCS[self.combine].reduceat(x.ravel(), firsts, dtype=wide).astype(x.dtype)
        spread = np.repeat(totals, np.diff(firsts, append=x.size))
        return np.moveaxis(spread.reshape(x.shape), -1, self.axis)


@dataclass(frozen=True)
class LastPositions(Op):
    """For each row of sorted keys, and each key below `count`: where it comes last, or -1."""

    count: int

    @property
    def cost(self) -> int:
        return 100

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [((inputs[0].shape[0], self.count), INT32)]

    def rule(self, *shapes: Shape) -> Rule:
        extents: dict[Factor, int] = {0: shapes[0][0], 1: shapes[0][1], "key": self.count}
        result = replaced(dims(0, 1), 1, Dim(("key",)))
        return Rule((dims(0, 1),), (result,), extents, frozenset((1, "key")))

    def numpy(self, *arrays: np.ndarray) -> Any:
        (keys,) = arrays
        is_last = (np.diff(keys, append=self.count) != 0) & (keys < self.count)
        rows, places = np.nonzero(is_last)
        result = np.full((len(keys), self.count), -1, INT32)
        result[rows, keys[rows, places]] = places
        return result

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        """A binary search for the last key that is at most the wanted one."""
        (keys,), wanted = node.inputs, reader.integer(index[1])
        wanted = reader.compute("{0}", keys.dtype, wanted)
        length = left = keys.shape[1]

        def key_at(position: Any) -> Any:
            return reader.read(keys, (index[0], reader.as_index(position, length)))

        found = reader.compute("0", INT32)
        while left > 1:
            middle = reader.compute(f"{{0}} + {left // 2}", INT32, found)
            form = "{0} <= {1} ? {2} : {3}"
            found = reader.compute(form, INT32, key_at(middle), wanted, middle, found)
            left -= left // 2
        is_there = reader.compute("{0} == {1}", BOOL, key_at(found), wanted)
        return reader.compute("{0} ? {1} : -1", INT32, is_there, found)


@dataclass(frozen=True)
class ShortScatter(Scatter):
    """Each element of the result goes through the few `sources` of its line, and takes its own."""

    kind = Kind.POINTWISE
    scatters, rereads = False, True
    sources: int

    @property
    def cost(self) -> int:
        return 8 * self.sources

    def iteration(self, node: Node) -> tuple[Shape, tuple[int, ...]]:
        return self.shape, ()

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        (picks, values), own = node.inputs, reader.integer(index[self.axis])
        places = [
            [ZERO + at for at in range(n)] if i == self.axis or self.shape[i] == 1 else [index[i]]
            for i, n in enumerate(values.shape)
        ]
        start = int(dtypes.identity(self.combine, values.dtype))
        total = reader.compute(f"{start + 1}ll - 1" if start < 0 else str(start), values.dtype)
        form = f"{{0}} == {{1}} ? {self.combine.capitalize()}::of({{2}}, {{3}}) : {{2}}"
        for at in itertools.product(*places):
            pick = reader.read(picks, broadcast_index(at, picks.shape))
            total = reader.compute(form, values.dtype, pick, own, total, reader.read(values, at))
        return total


def scatter_here(op: Scatter, index: TensorView, values: TensorView) -> TensorView:
    """A `Scatter` kernel gives each tile of the result a warp, which takes the values that fall
    into it one by one, each in most of a microsecond. Sorting costs about five kernels more."""
    targets, last = op.shape[op.axis], op.shape[-1]
    sources = values.size * targets // math.prod(op.shape)  # for one line of the result
    shares_index = op.axis < values.ndim - 1 and -1 not in _varying_axes(index.tensor)
    is_short = sources <= _MOST_COMPARED and sources * targets <= _MOST_PAIRS
    # Short lines leave a warp's lanes idle, unless it can take many of them side by side.
    if is_short and values.size > sources * _WARPS and not (shares_index and last >= 32):
        return apply(ShortScatter(op.axis, op.shape, op.combine, sources), index, values)
    is_crowded = sources > 24 and targets < 8 * sources and values.size >= 1 << 16
    if sources > 128 or is_crowded:
        return _by_sorting(op, index, values)
    return apply(op, index, values)


def _varying_axes(tensor: Tensor, depth: int = 0) -> set[int]:
    """Those along which it may change, counted from the end."""
    node = tensor.node
    if node and depth < _DEEPEST and isinstance(node.op, Broadcasting | Broadcast):
        return set[int]().union(*(_varying_axes(own, depth + 1) for own in node.inputs))
    return {axis for axis in range(-len(tensor.shape), 0) if tensor.shape[axis] > 1}


def _by_sorting(op: Scatter, index: TensorView, values: TensorView) -> TensorView:
    """It works on [rows, before, sources, after]: each row has its own indices, which the axes
    before and after share. So an embedding's gradient sorts its ids once."""
    axes, targets = range(values.ndim), op.shape[op.axis]
    varying = {axis % values.ndim for axis in _varying_axes(index.tensor)}
    sources = [i for i in axes if i == op.axis or op.shape[i] == 1]
    rows = [i for i in axes if i in varying and i not in sources]
    shared = [i for i in axes if i not in rows + sources]
    groups = rows, [i for i in shared if i < op.axis], sources, [i for i in shared if i > op.axis]
    order = [i for group in groups for i in group]
    shape = [math.prod(values.shape[i] for i in group) for group in groups]
    count, length = shape[0], shape[2]

    def spread(x: TensorView) -> TensorView:
        return reshape(x, (count, 1, x.shape[1], 1))

    index = broadcast_to(index, values.shape)
    for axis in shared:
        index = narrow(index, axis, 0, 1)
    index = reshape(permute_dims(index, order), (count, length))
    narrowest = next(own for own in (UINT8, INT32, INT64) if targets <= np.iinfo(own).max)
    keys = astype(where((index >= 0) & (index < targets), index, targets), narrowest)
    keys, picks = apply_all(Sort(1, False, length), keys)

    edges = pad_axis(narrow(keys, 1, 1, length) != narrow(keys, 1, 0, length - 1), 1, 1, 1, True)
    if count * length < values.size:  # the scan would hold four keys in registers for each value
        edges = end_kernel(edges)
    starts, ends = (spread(narrow(edges, 1, first, first + length)) for first in (0, 1))
    in_order = gather(reshape(permute_dims(values, order), shape), spread(picks), 2)
    totals = apply(RunTotals(2, op.combine), in_order, starts, ends)
    last = spread(apply(LastPositions(targets), keys))
    result = gather(totals, last, 2)
    if untouched := dtypes.identity(op.combine, values.dtype):
        result = where(last >= 0, result, untouched)
    result = reshape(result, [op.shape[i] for i in order])
    return permute_dims(result, [order.index(i) for i in axes])
