"""Lets small all-reduces of gradients share one call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fuser_dist import ops
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.nodes import Kind, Node, Shard, Tensor, Type
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.local.joins import join
from fuser_dist.lowering.spmd.moves import Collective, Communicating, absent
from fuser_dist.ops.slicing import narrow
from fuser_dist.ops.tensor_view import TensorView, apply
from fuser_dist.plan.transfer import Transfer

_FULL = 8  # times the size of the largest member


@dataclass(frozen=True)
class Bucket(Communicating):
    """The all-reduces `members`, on one buffer that the operands' producers write.

    Each has room for its largest shard. NCCL orders a sum by its place in the buffer and by the
    buffer's length, so if those differed between groups, replicas would differ in their last bits.
    """

    members: tuple[Collective, ...] = field(repr=False)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(tensor.shape, tensor.dtype) for tensor in inputs]

    def nbytes(self, dtype: DType) -> int:
        return sum(member.nbytes(dtype) for member in self.members)

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        mesh = self.source.mesh
        assert mesh is not None
        if shard.rank not in mesh:
            return [absent(tensor.dtype) for tensor in inputs]
        rooms = [math.prod(member.source.largest_shape()) for member in self.members]
        parts = []
        for tensor, room in zip(inputs, rooms, strict=True):
            parts.append(ops.reshape(TensorView(tensor), (tensor.size,)))
            parts += [ops.zeros(room - tensor.size, tensor.dtype)] if room > tensor.size else []
        whole = join(parts)
        group = mesh.group(shard.rank, self.mesh_axes)
        if whole.size:
            whole = apply(Transfer(self.routine, (whole.shape,), whole.dtype, group), whole)
        results, start = [], 0
        for tensor, room in zip(inputs, rooms, strict=True):
            part = narrow(whole, 0, start, start + tensor.size)
            part = (
                ops.reshape(part, tensor.shape)
                if part.size
                else ops.zeros(tensor.shape, part.dtype)
            )
            results.append(part.tensor)
            start += room
        return results


def bucket(fusion: Fusion, rates: Rates) -> Fusion:
    """An all-reduce is small if its bytes take less time than starting it does."""
    small = rates.link_seconds * rates.link_bytes / 2
    urgent: set[Node | None] = set()  # what a library call of its phase waits for
    for node in reversed(fusion.nodes):
        if node.op.kind is Kind.LIBRARY or node in urgent:
            urgent.update(
                t.node for t in node.inputs if t.node and t.node.scope.phase == node.scope.phase
            )
    members = {
        node: op
        for node in fusion.nodes
        if isinstance(op := node.op, Collective)
        and (op.routine, op.source.combine) == ("allreduce", "sum")
        and node.scope.phase
        and node not in urgent
        and op.nbytes(node.inputs[0].dtype) <= small
    }
    if len(members) < 2:
        return fusion

    buckets: dict[object, list[Node]] = {}
    held: list[Node] = []  # what reads the results of open buckets

    def close() -> None:
        for nodes in buckets.values():
            if len(nodes) == 1:
                rewriter.visit(nodes[0])
                continue
            rewriter.stand_at(nodes[-1])
            first = members[nodes[0]]
            op = Bucket(
                *(first.source, first.target, first.routine, first.mesh_axes),
                tuple(members[node] for node in nodes),
                cause=f"a bucket of {len(nodes)} small gradients",
            )
            results = [node.outputs[0] for node in nodes]
            operands = [rewriter.new[node.inputs[0]] for node in nodes]
            made = rewriter.emit(op, *operands, shardings=[tensor.sharding for tensor in results])
            rewriter.define(results, made)
        for node in held:
            rewriter.visit(node)
        buckets.clear()
        held.clear()

    with Rewriter(fusion) as rewriter:
        phase = nbytes = 0
        for node in fusion.nodes:
            waits = any(tensor not in rewriter.new for tensor in node.inputs)
            if (
                node.scope.phase != phase
                or nbytes > _FULL * small
                or (waits and node.op.kind is Kind.COLLECTIVE)
            ):
                close()
                phase, nbytes, waits = node.scope.phase, 0, False
            if node in members:
                own, dtype = members[node], node.inputs[0].dtype
                buckets.setdefault((own.source.mesh, own.mesh_axes, dtype), []).append(node)
                nbytes += own.nbytes(dtype)
            elif waits:
                held.append(node)
            else:
                rewriter.visit(node)
        close()
    return rewriter.result()
