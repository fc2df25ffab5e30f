"""A scan of a cut axis: each rank scans its own part, and only the parts' totals travel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fuser_dist import ops
from fuser_dist.ir import dtypes
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.fusion import emit_local
from fuser_dist.ir.nodes import Kind, Op, Running, Shard, Tensor, Type
from fuser_dist.mesh.cuts import plain_cut
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.reduction import Reduce
from fuser_dist.ops.slicing import narrow
from fuser_dist.ops.tensor_view import TensorView, apply

_MOST_GATHERED = 1 << 12  # bytes of totals. Beyond, the ranks share out their columns.
_COMBINE = {"sum": ops.add, "prod": ops.multiply, "max": ops.maximum, "min": ops.minimum}


def in_order(sharding: Sharding, axis: int) -> Sharding:
    """`sharding`, changed if need be so that each rank has one block, after the previous rank's."""
    cuts, extent = sharding.cuts[axis], sharding.shape[axis]
    if all(cut.repeat == len(cut.runs) == 1 for cut in cuts):
        return sharding
    return sharding.with_cuts(axis, tuple(plain_cut(c.axis, c.size, extent) for c in cuts))


def totals_shardings(sharding: Sharding, axis: int, dtype: DType) -> tuple[Sharding, Sharding]:
    """How the totals lie where they are made, one on each rank, and where they are scanned."""
    cuts = sharding.cuts[axis]
    ranks = math.prod(cut.size for cut in cuts)
    whole = sharding._replace(shape=replaced(sharding.shape, axis, ranks)).with_cuts(axis, ())
    made = whole.with_cuts(axis, tuple(plain_cut(cut.axis, cut.size, ranks) for cut in cuts))
    local = whole.largest_shape()
    widest = max(range(len(local)), key=lambda i: local[i] * (i != axis))
    if widest == axis or not 4 <= ranks <= local[widest]:
        return made, whole
    if math.prod(local) * dtype.itemsize <= _MOST_GATHERED:
        return made, whole
    added = tuple(plain_cut(cut.axis, cut.size, whole.shape[widest]) for cut in cuts)
    return made, whole.with_cuts(widest, whole.cuts[widest] + added)


def _identity(shape: Shape, combine: str, dtype: DType) -> TensorView:
    is_float_sum = combine == "sum" and dtype in dtypes.FLOATS
    return ops.full(shape, -0.0 if is_float_sum else dtypes.identity(combine, dtype), dtype)


@dataclass(frozen=True)
class Totals(Op):
    """Each of `ranks` ranks' part of the axis, combined."""

    kind = Kind.REDUCTION
    fills_empty = True
    scan: Running
    ranks: int

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(replaced(inputs[0].shape, self.scan.axis, self.ranks), inputs[0].dtype)]

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        x, (axis, combine, _) = TensorView(inputs[0]), self.scan
        if not x.size:
            return [_identity(shard.shape, combine, x.dtype).tensor]
        return [(apply(Reduce(combine, (axis,)), x) if x.shape[axis] > 1 else x).tensor]


@dataclass(frozen=True)
class Preceding(Op):
    """The scan `op` of a whole axis, with each element itself left out."""

    kind = Kind.CONSTRAINED
    fills_empty = True
    op: Op
    scan: Running

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        x, (axis, combine, reverse) = TensorView(inputs[0]), self.scan
        if not x.size:
            return inputs
        start = _identity(replaced(x.shape, axis, 1), combine, x.dtype)
        others = narrow(x, axis, int(reverse), x.shape[axis] - (not reverse))
        shifted = ops.concat([others, start] if reverse else [start, others], axis)
        return emit_local(self.op, shard, shifted.tensor)


@dataclass(frozen=True)
class Continued(Preceding):
    """The scan of each rank's part, which goes on from the second operand."""

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        if not inputs[0].size:
            return inputs[:1]
        (own,) = emit_local(self.op, shard, inputs[0])
        return [_COMBINE[self.scan.combine](TensorView(inputs[1]), TensorView(own)).tensor]
