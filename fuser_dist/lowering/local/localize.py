"""Turns the sharded program into one rank's own, on local shapes."""

from collections.abc import Sequence
from dataclasses import replace

from fuser_dist import ops
from fuser_dist.ir import dtypes
from fuser_dist.ir.fusion import Builder, Fusion, emit_local
from fuser_dist.ir.nodes import Node, Shard, Tensor
from fuser_dist.lowering.spmd.moves import Move, absent
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.plan.transfer import Transfer


def localize(fusion: Fusion, rank: int) -> Fusion:
    """A tensor outside this rank's meshes becomes an empty one. Results keep their sharding."""
    new = {t: Tensor(local_shape(t.placed, rank), t.dtype, t.sharding) for t in fusion.inputs}
    inputs = list(new.values())
    with Builder() as builder:
        for node in fusion.nodes:
            builder.stand_at(node)
            first = len(builder.nodes)
            results = _local(node, rank, [new[tensor] for tensor in node.inputs])
            for made in builder.nodes[first:]:
                if isinstance(made.op, Transfer):
                    made.op = replace(made.op, origin=node)
            for tensor, result in zip(node.outputs, results, strict=True):
                result.sharding = result.sharding or tensor.sharding
                new[tensor] = result
    return builder.finish(inputs, [new[tensor] for tensor in fusion.outputs])


def local_shape(sharding: Sharding, rank: int) -> tuple[int, ...]:
    return sharding.local_shape(rank) if sharding.holds(rank) else (0,)


def _local(node: Node, rank: int, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(node.op, Move) and not node.outputs[0].placed.holds(rank):
        return [absent(tensor.dtype) for tensor in node.outputs]
    if not node.op.fills_empty:
        shapes = [tensor.placed.local_shape(rank) for tensor in node.outputs]
        if any(0 in t.shape for t in inputs) or all(0 in shape for shape in shapes):
            # A look-up that finds nothing gives zeros, which for bool is the identity of "max".
            return [
                ops.full(shape, dtypes.identity(node.rule.combine, t.dtype), t.dtype).tensor
                for shape, t in zip(shapes, node.outputs, strict=True)
            ]
    return emit_local(node.op, Shard(node, rank), *inputs)
