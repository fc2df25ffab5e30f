"""Which nodes each section makes again for itself, in place of reading their results."""

from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.lowering.microbatches.marks import Inside, leaves_loop, varies
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.mesh.device_mesh import DeviceMesh


def mesh_of(node: Node) -> DeviceMesh | None:
    """Where a node works. For a handover, that is where its operand lies."""
    op = node.op
    return op.source.mesh if isinstance(op, Communicating) else node.outputs[0].placed.mesh


def changes_mesh(node: Node) -> bool:
    return isinstance(op := node.op, Communicating) and op.source.mesh != op.target.mesh


def remade_nodes(fusion: Fusion, inside: Inside) -> set[Node]:
    """These are:

    - views;
    - what is the same for all microbatches, but larger than what it is made from: a causal mask,
      or the gather of a `Stored` weight and what is made of that. A cast to bfloat16 is not, so
      it is made once;
    - what is the same for all microbatches, and lies in a `checkpoint` of the loop;
    - what is made from the batch on a mesh that spans the stages of a pipeline.
    """
    regions = {node.scope.region for node in fusion.nodes if node in inside} - {0}
    # Backward's copy of a node keeps its op, but not its region.
    checkpointed = {id(node.op) for node in fusion.nodes if node.scope.region in regions}
    compared = {node.inputs[0].node for node in fusion.nodes if node.op.needs_same_bits}
    for node in reversed(fusion.nodes):
        if node in compared and node.op.kind is Kind.VIEW:
            compared.add(node.inputs[0].node)
    spanning = _spanning({mesh_of(node) for node in fusion.nodes if node in inside})

    remade: set[Node] = set()
    sources: dict[Tensor, set[Tensor]] = {}  # what a remade tensor is made from
    gathered: set[Node | None] = set()  # a whole `Stored` weight, or something as large made of it
    from_batch: set[Node | None] = set()
    for node in fusion.nodes:
        op, kind = node.op, node.op.kind
        read = set[Tensor]().union(*(sources.get(t, {t}) for t in node.inputs))
        if node in inside:
            local = kind is not Kind.COLLECTIVE and not leaves_loop(node)
            if local and all(t.node in from_batch for t in node.inputs if varies(t, inside)):
                from_batch.update([node] if mesh_of(node) in spanning or not node.inputs else [])
            again = node in from_batch
        else:
            fuses = kind is Kind.POINTWISE and node not in compared
            gathers = isinstance(op, Communicating) and op.source.has_stored
            gathers = gathers or any(t.node in gathered for t in node.inputs)
            grows = sum(t.shard_bytes for t in node.outputs) > sum(t.shard_bytes for t in read)
            again = ((fuses or gathers) and grows) or id(op) in checkpointed
            gathered.update([node] if gathers and (grows or kind is Kind.VIEW) else [])
        if (again or kind is Kind.VIEW) and not changes_mesh(node):
            remade.add(node)
            sources.update(dict.fromkeys(node.outputs, read))
    return remade


def _spanning(meshes: set[DeviceMesh | None]) -> set[DeviceMesh | None]:
    """Those that hold two meshes which share no rank. None stands for all ranks."""
    ranks = {mesh: set(mesh.ranks.flat) for mesh in meshes if mesh}
    apart = [a | b for a in ranks.values() for b in ranks.values() if a.isdisjoint(b)]
    return {m for m in meshes if any(m is None or both <= ranks[m] for both in apart)}
