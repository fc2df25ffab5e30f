"""The global program as tasks: library calls, collectives, and the kernels between them.

A task is what the overlap pass moves as one piece: one step of the `Forecast`, with its cost.
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field

from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Rates, Target
from fuser_dist.lowering.fusing import Forecast, bytes_in_memory
from fuser_dist.lowering.local.layouts import BARRIERS
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.plan.cost import arithmetic_seconds, kernel_seconds, link_seconds


@dataclass(eq=False)
class Task:
    """`kind` is POINTWISE for all generated kernels. `position` is its place in its phase."""

    kind: Kind
    nodes: list[Node] = field(default_factory=list)
    position: int = 0
    seconds: float = 0.0
    nbytes: int = 0  # of the temporaries that it writes
    needs: list["Task"] = field(default_factory=list)
    users: list["Task"] = field(default_factory=list)


def phases(fusion: Fusion, rates: Rates) -> list[tuple[list[Node], list[Task]]]:
    """The nodes and the tasks of forward and of each backward, which are ordered apart."""
    forecast = Forecast(fusion, Target(rates=rates))
    lasting = _lasting(forecast)
    return [(nodes, _tasks(nodes, forecast, lasting)) for nodes in forecast.phases]


def _lasting(forecast: Forecast) -> set[Tensor]:
    """The results, and what forward saves. Making them sooner does not raise the peak."""
    saved = (t for t in forecast.around.results if t.node and not t.node.scope.phase)
    found, stack = set(), [*forecast.fusion.outputs, *saved]
    while stack:
        if (tensor := stack.pop()) not in found:
            found.add(tensor)
            stack += tensor.node.inputs if tensor.node and tensor.node not in forecast.step else ()
    return found


def _tasks(nodes: Sequence[Node], forecast: Forecast, lasting: Set[Tensor]) -> list[Task]:
    step, task_of = forecast.step, dict[Node, Task]()
    for node in nodes:
        if first := step.get(node):
            kind = first.op.kind if first.op.kind in BARRIERS else Kind.POINTWISE
            task_of[first] = task = task_of.pop(first, None) or Task(kind)  # by its last node
            task.nodes.append(node)
    for first, task in task_of.items():
        needed = dict.fromkeys([step[s] for node in task.nodes for s in forecast.sources[node]])
        task.needs = [task_of[own] for own in needed if own is not first]
        for need in task.needs:
            need.users.append(task)
        written = _written(task, forecast)
        task.nbytes = sum([tensor.shard_bytes for tensor in written if tensor not in lasting])
        task.seconds = _seconds(task, written, forecast)
    return _numbered(task_of.values())


def _numbered(tasks: Iterable[Task]) -> list[Task]:
    """In their order, but none after one that needs it. A kernel's last node may come late."""
    positions: dict[Task, int] = {}
    for task in tasks:
        stack = [task]
        while stack:
            if missing := next((need for need in stack[-1].needs if need not in positions), None):
                stack.append(missing)
            else:
                done = stack.pop()
                done.position = positions.setdefault(done, len(positions))
    return list(positions)


def _written(task: Task, forecast: Forecast) -> list[Tensor]:
    step, around, first = forecast.step, forecast.around, forecast.step[task.nodes[0]]

    def leaves(tensor: Tensor) -> bool:
        return tensor in around.results or any(
            step[user] is not first if user in step else leaves(user.outputs[0])
            for user in around.users[tensor]
        )

    return [tensor for node in task.nodes for tensor in node.outputs if leaves(tensor)]


def _seconds(task: Task, written: Sequence[Tensor], forecast: Forecast) -> float:
    first, rates = task.nodes[0], forecast.around.target.rates
    if isinstance(op := first.op, Communicating):
        ranks = op.last_group
        return link_seconds(op.routine, ranks, op.nbytes(first.inputs[0].dtype), rates)

    own = set(task.nodes)

    def is_made(tensor: Tensor) -> bool:
        node = tensor.node
        if node is None or node in forecast.step:
            return node in own
        return any(map(is_made, node.inputs))

    moved = {t: bytes_in_memory(t) for t in written}
    for node in task.nodes:
        for tensor in (t for t in node.inputs if not is_made(t)):
            nbytes = bytes_in_memory(tensor)
            if node.op.looks_up and tensor is node.inputs[0]:  # it reads only part of a table
                nbytes = min(nbytes, node.outputs[0].shard_bytes)
            moved[tensor] = max(moved.get(tensor, 0), nbytes)
    shapes = [tensor.placed.largest_shape() for tensor in first.inputs]
    arithmetic = arithmetic_seconds(first, shapes, rates)
    return kernel_seconds(sum(moved.values()), rates, arithmetic)
