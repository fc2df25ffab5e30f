"""Collectives that move only the rows which `ops.experts` has routed, through peer memory.

They take a mask of [homes, rows]. A gather fetches the rows that its own home is marked for, and
leaves the others as they were. A sum reads each of its rows only from the homes marked for it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fuser_dist import ops
from fuser_dist.codegen.meeting import LONGEST_ROW
from fuser_dist.codegen.peers import ROUTED
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.ir.nodes import Shard, Tensor
from fuser_dist.lowering.spmd.moves import Collective, Communicating, absent
from fuser_dist.ops.tensor_view import TensorView, apply
from fuser_dist.plan.transfer import Transfer


@dataclass(frozen=True)
class RoutedCollective(Communicating):
    dense: Collective = field(repr=False)  # what it is without the mask
    share: float  # of the rows, that are expected to travel
    meeting = ROUTED

    @staticmethod
    def of(dense: Collective, x: Tensor, mask: Tensor, share: float) -> "RoutedCollective | None":
        """None unless each rank's buffers are the mask's rows, dealt out evenly and in order."""
        gathers = dense.routine == "allgather"
        axis = dense.gathered if gathers else dense.scattered
        coarse, fine = (dense.target, dense.source) if gathers else (dense.source, dense.target)
        if axis is None or dense.routine == "alltoall" or fine.mesh is None:
            return None
        shape, (blocks, homes, rows) = coarse.largest_shape(), mask.placed.largest_shape()
        row_bytes = math.prod(shape[axis + 1 :]) * x.dtype.itemsize
        fits = (
            math.prod(shape[:axis]) == blocks == 1
            and shape[axis] == rows
            and mask.placed.mesh == fine.mesh
            and row_bytes % VECTOR_BYTES == 0
            and 0 < row_bytes <= LONGEST_ROW
            and all(
                coarse.local_shape(rank) == shape
                and [(end - start) * homes for start, end in fine.blocks(axis, rank)] == [rows]
                for rank in fine.mesh.ranks.ravel().tolist()
            )
        )
        ends = dense.source, dense.target, dense.routine, dense.mesh_axes
        return RoutedCollective(*ends, dense, share, cause=dense.cause) if fits else None

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        (x, mask), group = map(TensorView, inputs), self.group(shard.rank)
        if not group:
            return [absent(x.dtype)]
        _, homes, rows = mask.shape
        part = rows // homes, max(math.prod(x.shape), math.prod(shard.shape)) // rows
        shape = (homes, *part) if self.routine == "allgather" else part
        op = Transfer(self.routine, (shape,), x.dtype, group, meeting=ROUTED, share=self.share)
        moved = apply(op, ops.reshape(x, (-1, part[1])), mask)
        return [ops.reshape(moved, shard.shape).tensor]
