"""Turns the sharded program into one rank's own, on local shapes."""

from collections.abc import Sequence
from dataclasses import replace

from fuser_dist import ops
from fuser_dist.ir import dtypes
from fuser_dist.ir.fusion import Builder, Fusion, current_builder, rewrite
from fuser_dist.ir.nodes import Node, Op, Shard, Tensor
from fuser_dist.lowering.spmd.moves import Move, absent
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.plan.transfer import Transfer


def localize(fusion: Fusion, rank: int) -> Fusion:
    """A tensor outside this rank's meshes becomes an empty one. Results keep their sharding."""
    own = [node for node in fusion.nodes if not _is_elsewhere(node, rank)]
    read = {*fusion.outputs, *(t for node in own for t in node.inputs + node.outputs)}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        if node.outputs and read.isdisjoint(node.outputs):  # most of a pipeline is other stages'
            return node.outputs
        with Builder() as draft:
            local = _local(node, rank, inputs)
        if isinstance(local, Op):
            return current_builder().emit(
                local, *inputs, shardings=[tensor.sharding for tensor in node.outputs]
            )
        return _adopt(draft.nodes, local, node)

    inputs = [Tensor(local_shape(t.placed, rank), t.dtype, t.sharding) for t in fusion.inputs]
    return rewrite(fusion, visit, inputs)


def _adopt(draft: Sequence[Node], results: Sequence[Tensor], origin: Node) -> list[Tensor]:
    """Emits the nodes that stand for `origin` on this rank, with what they did not know of it.

    Their `results` get its shardings, and their transfers name it as their origin.
    """
    shardings = {own: whole.sharding for own, whole in zip(results, origin.outputs, strict=True)}
    emit, made = current_builder().emit, dict[Tensor, Tensor]()
    for node in draft:
        op = replace(node.op, origin=origin) if isinstance(node.op, Transfer) else node.op
        inputs = [made.get(tensor, tensor) for tensor in node.inputs]
        outputs = emit(op, *inputs, shardings=[shardings.get(t) for t in node.outputs])
        made.update(zip(node.outputs, outputs, strict=True))
    return [made.get(tensor, tensor) for tensor in results]


def local_shape(sharding: Sharding, rank: int) -> tuple[int, ...]:
    return sharding.local_shape(rank) if sharding.holds(rank) else (0,)


def _is_elsewhere(node: Node, rank: int) -> bool:
    if isinstance(node.op, Move):
        return not any(tensor.placed.holds(rank) for tensor in node.inputs + node.outputs)
    return not node.outputs[0].placed.holds(rank)


def _local(node: Node, rank: int, inputs: Sequence[Tensor]) -> Op | Sequence[Tensor]:
    """As `Op.local`, and also for a rank whose parts are empty."""
    if _is_elsewhere(node, rank):
        return [absent(tensor.dtype) for tensor in node.outputs]
    if not node.op.fills_empty:
        shapes = [tensor.placed.local_shape(rank) for tensor in node.outputs]
        if any(0 in t.shape for t in inputs) or all(0 in shape for shape in shapes):
            # Combining no elements gives the identity: 0 for a sum, and False for a bool's "max".
            return [
                ops.full(shape, dtypes.identity(node.rule.combine, t.dtype), t.dtype).tensor
                for shape, t in zip(shapes, node.outputs, strict=True)
            ]
    return node.op.local(Shard(node, rank), *inputs)
