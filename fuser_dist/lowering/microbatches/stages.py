"""Deals the nodes of a loop out to the stages of a pipeline, as sections.

A stage is a mesh, together with any meshes that share ranks with it. A section is what a stage
does between two handovers, or one handover. Without a handover the loop is one section.
"""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.lowering.microbatches.remade import changes_mesh, mesh_of
from fuser_dist.mesh.device_mesh import DeviceMesh


class Slot(NamedTuple):
    """The section of a node. Sorted, each comes after those whose results it reads."""

    can_wait: bool
    level: int  # how many handovers a microbatch has passed before it
    handover: int  # 0, or which handover it is
    stages: tuple[int, ...]


def find_stages(nodes: Sequence[Node]) -> list[tuple[int, ...]]:
    """The ranks of each stage, in the order in which the nodes first use them."""
    meshes = [mesh_of(node) for node in nodes]
    meshes += [node.outputs[0].placed.mesh for node in nodes]
    stages: list[set[int]] = []
    for mesh in filter(None, dict.fromkeys(meshes)):
        ranks = set(mesh.ranks.ravel().tolist())
        met = [stage for stage in stages if stage & ranks]
        stages = [stage for stage in stages if stage not in met[1:]] if met else [*stages, ranks]
        for stage in met[:1]:
            stage.update(ranks, *met)
    return [tuple(sorted(stage)) for stage in stages]


def deal(
    nodes: Sequence[Node], stages: Sequence[Sequence[int]], sources: Mapping[Node, Set[Node]]
) -> dict[Node, Slot]:
    """`sources` has the nodes of the loop that each one reads.

    A stage keeps the order of the program, so what backward recomputes stays in backward.
    """
    stage_of_rank = {rank: i for i, ranks in enumerate(stages) for rank in ranks}

    def stage_of(mesh: DeviceMesh | None) -> int:
        # All ranks go through all sections, so what spans the stages may be in any.
        return stage_of_rank.get(mesh.last_rank, 0) if mesh else 0

    slots: dict[Node, Slot] = {}
    levels = [0] * max(len(stages), 1)
    for position, node in enumerate(nodes, 1):
        here, there = stage_of(mesh_of(node)), stage_of(node.outputs[0].placed.mesh)
        earliest = (slots[s].level + (slots[s].stages != (here,)) for s in sources[node])
        level = levels[here] = max(levels[here], *earliest, 0)
        if changes_mesh(node) and here != there:
            slots[node] = Slot(False, level, position, (here, there))
            levels[there] = max(levels[there], level + 1)
        else:
            slots[node] = Slot(False, level, 0, (here,))
    for node in _weight_gradients(slots, sources):
        slots[node] = slots[node]._replace(can_wait=True)
    return slots


def _weight_gradients(slots: Mapping[Node, Slot], sources: Mapping[Node, Set[Node]]) -> set[Node]:
    """The weight gradients that keep another stage waiting, and the nodes that follow them."""
    sending = {
        slot._replace(handover=0, stages=slot.stages[:1])
        for slot in slots.values()
        if slot.handover
    }
    needed: set[Node] = set()  # by other sections
    for node, slot in reversed(list(slots.items())):
        needed.update(s for s in sources[node] if node in needed or slots[s] != slot)
    found: set[Node] = set()
    for node, slot in slots.items():
        starts = isinstance(node.op, LibraryOp) and node.op.is_weight_gradient
        starts = starts and slot in sending and node not in needed
        # Inside a checkpoint it would keep alive all that the checkpoint is there to free.
        if (starts and any(_is_saved(t, node) for t in node.inputs)) or found & sources[node]:
            found.add(node)
    return found


def _is_saved(tensor: Tensor, reader: Node) -> bool:
    while tensor.node and tensor.node.op.kind is Kind.VIEW:
        tensor = tensor.node.inputs[0]
    return tensor.node is not None and tensor.node.scope.phase < reader.scope.phase


def lead(writer: Slot, reader: Slot, stages: int, first: int) -> int:
    """How many microbatches `writer` may be ahead of `reader`, and so how often its results exist.

    While a microbatch goes on and comes back, forward starts one more for each stage that it has
    still to pass: with 4 stages the first has 4 in flight and the last 1. Weight gradients may
    wait until their stage has as many in flight as the first, whose forward is at level `first`.
    """
    if reader.handover:
        return 2  # one is being sent while the next is made
    arrives = int(writer.handover != 0)  # the next one comes early

    def in_flight(level: int) -> int:
        return min((reader.level - level) // 2 + 1, 2 * stages)

    spare = max(stages - in_flight(first), 0) if reader.can_wait else 0
    return in_flight(writer.level + arrives) + arrives + spare
