"""How a Stream axis is cut into chunks, and the ops that take tensors apart and put them together.

Each rank gives a part of its shard to every chunk, so the rows of a gathered chunk are no
neighbours in the whole tensor. Between GEMMs they need not be: there a tensor stays *stacked*,
with one chunk's rows after the other's, and a chunk is a plain slice of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fuser_dist import ops
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.nodes import Kind, Node, Op, Shard, Tensor, Type
from fuser_dist.lowering.local.joins import join
from fuser_dist.lowering.spmd.moves import Collective
from fuser_dist.lowering.spmd.packing import take
from fuser_dist.mesh.cuts import largest_extent, plain_cut, same_owners, with_runs
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.pointwise import Copy
from fuser_dist.ops.slicing import narrow
from fuser_dist.ops.tensor_view import TensorView, apply


def width(sharding: Sharding, axis: int) -> int:
    """The most that one rank has of an axis."""
    return largest_extent(sharding.shape[axis], sharding.cuts[axis])


@lru_cache(maxsize=1024)
def repeats(sharding: Sharding, axis: int, period: int) -> bool:
    """Whether each rank owns one block of the axis, which starts at a multiple of `period`."""
    extent, cuts = sharding.shape[axis], sharding.cuts[axis]
    if not same_owners(extent, cuts, tuple(plain_cut(c.axis, c.size, extent) for c in cuts)):
        return False
    even = extent % (period * math.prod(cut.size for cut in cuts)) == 0
    return even or not cuts or (len(cuts) == 1 and width(sharding, axis) == period)


class Chunking(NamedTuple):
    """Cuts every `period` positions of an axis into that many `chunks`."""

    period: int
    chunks: int

    def before(self, chunk: int, extent: int) -> int:
        """How many of the first `extent` positions belong to earlier chunks."""
        edge = self.period * chunk // self.chunks
        return extent // self.period * edge + min(extent % self.period, edge)

    def size(self, chunk: int, extent: int) -> int:
        return self.before(chunk + 1, extent) - self.before(chunk, extent)

    def stacking(self, extent: int) -> np.ndarray:
        """The positions, in the order of a stacked tensor."""
        edges = self.period * np.arange(self.chunks) // self.chunks
        return np.argsort(
            np.searchsorted(edges, np.arange(extent) % self.period, "right"), stable=True
        )


@lru_cache(maxsize=1024)
def chunk_sharding(whole: Sharding, axis: int, chunking: Chunking, chunk: int) -> Sharding:
    extent, unit = (chunking.size(chunk, n) for n in (whole.shape[axis], chunking.period))
    cuts = tuple(with_runs(cut, [extent], [unit]) for cut in whole.cuts[axis])
    return whole._replace(shape=replaced(whole.shape, axis, extent)).with_cuts(axis, cuts)


@dataclass(frozen=True)
class Chunk(Collective):
    """One chunk of the collective `whole`."""

    whole: Node = field(kw_only=True, repr=False)
    index: int = field(kw_only=True)
    chunks: int = field(kw_only=True)

    def __str__(self) -> str:
        return f"{super().__str__()}[{self.index} of {self.chunks}]"


@dataclass(frozen=True)
class Part(Op):
    """One chunk of a stacked tensor."""

    kind = Kind.VIEW
    fills_empty = True
    axis: int
    chunking: Chunking
    index: int

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        shape = inputs[0].shape
        extent = self.chunking.size(self.index, shape[self.axis])
        return [(replaced(shape, self.axis, extent), inputs[0].dtype)]

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        x = TensorView(inputs[0])
        if 0 in shard.shape:
            return [ops.zeros(shard.shape, x.dtype).tensor]
        start = self.chunking.before(self.index, x.shape[self.axis])
        return [narrow(x, self.axis, start, start + shard.shape[self.axis]).tensor]


@dataclass(frozen=True)
class Stack(Op):
    """The stacked tensor of these chunks, which are written straight into it."""

    kind = Kind.LIBRARY
    fills_empty = True
    axis: int
    original: Tensor = field(repr=False)  # in the program without chunks

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self.original.shape, self.original.dtype)]

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        if 0 in shard.shape:
            return [ops.zeros(shard.shape, self.original.dtype).tensor]
        parts = [ops.moveaxis(TensorView(tensor), self.axis, 0) for tensor in inputs]
        return [ops.moveaxis(join(parts), 0, self.axis).tensor]


@dataclass(frozen=True)
class Reorder(Op):
    """Copies a tensor into the stacked order, or out of it."""

    fills_empty = True
    axis: int
    chunking: Chunking
    stacks: bool
    original: Tensor = field(repr=False)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        x, axis, (period, count) = TensorView(inputs[0]), self.axis, self.chunking
        extent = x.shape[axis]
        if not x.size or extent <= period:
            return inputs
        if extent % period or period % count:
            order = self.chunking.stacking(extent)
            x = take(x, axis, order if self.stacks else np.argsort(order))
        else:
            outer: Shape = (extent // period, count) if self.stacks else (count, extent // period)
            grid = ops.reshape(x, (*x.shape[:axis], *outer, -1, *x.shape[axis + 1 :]))
            x = ops.reshape(ops.moveaxis(grid, axis, axis + 1), x.shape)
        if not self.stacks:
            return [apply(Copy(), x).tensor]
        return [ops.moveaxis(apply(Copy(), ops.moveaxis(x, axis, 0)), 0, axis).tensor]


def unchunked(tensor: Tensor) -> Tensor:
    """The tensor as it was computed before it was cut into chunks."""
    while isinstance(tensor.op, Stack | Reorder):
        tensor = tensor.op.original
    return tensor
