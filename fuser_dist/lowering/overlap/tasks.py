"""The global program as tasks: library calls, collectives, and the kernels between them.

A task is what the overlap pass moves as one piece. So it follows from the data flow alone, whatever
the order, and the providers of `libraries.py` say what a call absorbs. Each rank's segmenter makes
the kernels afterwards, in the order that was chosen.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Rates, Target
from fuser_dist.lowering.local.layouts import BARRIERS
from fuser_dist.lowering.local.libraries import expected_offer
from fuser_dist.lowering.local.offers import Surroundings
from fuser_dist.lowering.overlap.chunks import Stack
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.plan.cost import arithmetic_seconds, kernel_seconds, link_seconds


@dataclass(eq=False)
class Task:
    """`kind` is POINTWISE for all generated kernels. `position` is its place in the program."""

    kind: Kind
    nodes: list[Node] = field(default_factory=list)
    position: int = 0
    seconds: float = 0.0
    needs: list["Task"] = field(default_factory=list)
    users: list["Task"] = field(default_factory=list)


def is_free(node: Node) -> bool:
    """Whether a node is no work of its own, so that it belongs to no task."""
    return node.op.kind is Kind.VIEW or not node.inputs or isinstance(node.op, Stack)


def phases(fusion: Fusion, rates: Rates) -> list[tuple[list[Node], list[Task]]]:
    """The nodes and the tasks of forward and of each backward, which are ordered apart."""
    users, results = fusion.consumers_in_phase(), set(fusion.outputs)
    for node in fusion.nodes:
        results.update(t for t in node.inputs if t.node and t.node.scope.phase != node.scope.phase)
    runs = [list(run) for _, run in itertools.groupby(fusion.nodes, lambda node: node.scope.phase)]
    around = Surroundings(Target(rates=rates), users, results)
    return [(nodes, _tasks(nodes, around)) for nodes in runs]


def _tasks(nodes: Sequence[Node], around: Surroundings) -> list[Task]:
    sources: dict[Node | None, list[Node]] = {}  # the working nodes that each of them reads
    behind: dict[Node | None, list[Node]] = {}  # the working nodes that any node stands for
    working = []
    for node in nodes:
        found = list(
            dict.fromkeys([s for t in node.inputs if t.node in behind for s in behind[t.node]])
        )
        if is_free(node):
            behind[node] = found
        else:
            sources[node], behind[node] = found, [node]
            working.append(node)
    task_of = _grouped(working, sources, around)

    for position, node in enumerate(working):
        task = task_of[node]
        task.nodes.append(node)
        task.position = position
        task.needs += [task_of[source] for source in sources[node] if task_of[source] is not task]
    tasks = sorted(dict.fromkeys(task_of.values()), key=lambda task: task.position)
    for task in tasks:
        task.needs = list(dict.fromkeys(task.needs))
        for need in task.needs:
            need.users.append(task)
        task.seconds = _seconds(task, around)
    return tasks


def _grouped(
    nodes: Sequence[Node],
    sources: Mapping[Node | None, list[Node]],
    around: Surroundings,
) -> dict[Node, Task]:
    """Generated nodes share a task if they are connected and follow the same barrier."""
    order = {node: i for i, node in enumerate(nodes)}
    task_of: dict[Node, Task] = {}
    after: dict[Node, int] = {}  # the last barrier that a node needs, or is
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        if node.op.kind in BARRIERS:
            offer = expected_offer(node, around)
            call, at = (offer.nodes, offer.at) if offer else ((node,), node)
            task_of |= dict.fromkeys(call, Task(node.op.kind))
            after |= dict.fromkeys(call, order[at])
        elif node not in after:
            after[node] = max((after[source] for source in sources[node]), default=-1)
        for source in sources[node]:
            readers[source].append(node)

    generated = [node for node in nodes if node not in task_of]
    for node in reversed(generated):  # what is inlined runs with its first reader
        inlined = node.op.kind is Kind.POINTWISE and around.results.isdisjoint(node.outputs)
        if inlined and readers[node] and not any(reader in task_of for reader in readers[node]):
            after[node] = min(after[reader] for reader in readers[node])
    for first in generated:
        stack, task = [first], Task(Kind.POINTWISE)
        while stack:
            node = stack.pop()
            if node not in task_of and after[node] == after[first]:
                task_of[node] = task
                stack += sources[node] + readers[node]
    return task_of


def _bytes(tensor: Tensor) -> int:
    own, node = tensor.shard_bytes, tensor.node
    if node is None or not is_free(node):
        return own
    return min(own, sum(map(_bytes, node.inputs)))


def _seconds(task: Task, around: Surroundings) -> float:
    first, rates, users, results = task.nodes[0], around.target.rates, around.users, around.results
    if isinstance(op := first.op, Communicating):
        assert op.source.mesh is not None
        ranks = op.group(op.source.mesh.last_rank)
        return link_seconds(op.routine, ranks, op.nbytes(first.inputs[0].dtype), rates)

    own = set(task.nodes)

    def is_made(tensor: Tensor) -> bool:
        node = tensor.node
        return node in own or bool(node and is_free(node) and any(map(is_made, node.inputs)))

    def leaves(tensor: Tensor) -> bool:
        return tensor in results or any(
            leaves(user.outputs[0]) if is_free(user) else user not in own for user in users[tensor]
        )

    moved = {t for node in task.nodes for t in node.inputs if not is_made(t)}
    moved.update(t for node in task.nodes for t in node.outputs if leaves(t))
    shapes = [tensor.placed.largest_shape() for tensor in first.inputs]
    return kernel_seconds(sum(map(_bytes, moved)), rates, arithmetic_seconds(first, shapes, rates))
