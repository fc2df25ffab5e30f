"""Picks the collectives that go through peer memory, and for each the product that makes it.

A collective is tried "before" the product that reads its rows, "after" the one whose result it
sums, and "beside" any product that can run meanwhile. The `Simulator` plays each against NCCL.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from fuser_dist.codegen.peers import MOST_PEERS, WINDOW
from fuser_dist.codegen.schedulers.matmul_form import WIDEST
from fuser_dist.ir.dtypes import FLOAT32, HALVES
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.fusion import Fusion, current_builder, rewrite
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.local.gemm import gemm_extents
from fuser_dist.lowering.local.libraries import may_have_replicas
from fuser_dist.lowering.overlap.ordering import Ordered, with_free_nodes
from fuser_dist.lowering.overlap.streams import node_axes
from fuser_dist.lowering.overlap.tasks import Task, phases
from fuser_dist.lowering.spmd.moves import Collective
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.ops.contraction import Contract
from fuser_dist.plan.cost import arithmetic_seconds, meeting_seconds
from fuser_dist.plan.simulator import Simulator

_REACH = 24  # tasks, from a collective to a product that may make it
_MARGIN = 8  # tasks before and after those two, that are played as well
_LEAST_ARITHMETIC = 0.85  # of a product's time. The library has better kernels for thin ones.


class _Choice(NamedTuple):
    order: str
    product: Task | None  # without one, the collective is a kernel of its own


Choices = Mapping[Task, _Choice]


def with_meetings(fusion: Fusion, rates: Rates) -> Ordered:
    """`fusion` is in its order already, and only the collectives that are picked move."""
    nodes: list[Node] = []
    seconds, orders = 0.0, dict[Node, str]()
    for own, tasks in phases(fusion, rates):
        chosen = _choose(tasks, rates)
        arranged = _arranged(tasks, chosen)
        nodes += with_free_nodes(own, arranged) if chosen else own
        clock = _played(arranged, chosen, rates)
        seconds += max(clock.now, clock.link)
        orders |= {task.nodes[0]: choice.order for task, choice in chosen.items()}

    def mark(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node not in orders or not isinstance(node.op, Collective):
            return None
        op = replace(node.op, meeting=orders[node])
        return current_builder().emit(op, *inputs, shardings=[node.outputs[0].sharding])

    marked = (
        rewrite(Fusion(fusion.inputs, tuple(nodes), fusion.outputs), mark) if orders else fusion
    )
    return Ordered(marked, seconds, {})


def can_meet(node: Node, rates: Rates) -> bool:
    """Whether a collective stays within nodes, and the kernels of meeting.cuh can make it."""
    op = node.op
    if type(op) is not Collective or op.meeting or op.source.mesh != op.target.mesh:
        return False
    assert op.source.mesh is not None
    dtype = node.inputs[0].dtype
    sums = op.source.combine == "sum" and (dtype in HALVES or dtype == FLOAT32)
    if op.routine != "allgather" and not (op.routine in ("reduce_scatter", "allreduce") and sums):
        return False
    fits = op.nbytes(dtype) <= WINDOW.nbytes
    return fits and are_peers(op.source.mesh, op.mesh_axes, rates.node_ranks)


@lru_cache(maxsize=64)
def are_peers(mesh: DeviceMesh, axes: tuple[str, ...], node_ranks: int) -> bool:
    """Whether each group along these axes is small, and lies within one node."""
    groups = {mesh.group(rank, axes) for rank in mesh.ranks.ravel().tolist()}
    return all(
        1 < len(group) <= MOST_PEERS and len({rank // node_ranks for rank in group}) == 1
        for group in groups
    )


def _choose(tasks: Sequence[Task], rates: Rates) -> Choices:
    """One collective after the other takes its best option, judged by the tasks around it."""
    chosen: dict[Task, _Choice] = {}
    taken: set[Task | None] = set()
    for task in tasks:
        if task.kind is not Kind.COLLECTIVE or not can_meet(task.nodes[0], rates):
            continue
        options = [own for own in _options(task, tasks, rates) if own.product not in taken]
        if not options:
            chosen |= {task: _Choice("beside", None)} if rates.forces_peer else {}
            continue
        reached = [task.position, *(own.product.position for own in options if own.product)]
        around = tasks[max(min(reached) - _MARGIN, 0) : max(reached) + _MARGIN + 1]
        inside = {own: chosen[own] for own in around if own in chosen}
        trials = [inside | {task: option} for option in options] + [inside] * (
            not rates.forces_peer
        )
        times = [_seconds(around, own, rates, around[-1] is tasks[-1]) for own in trials]
        if best := trials[times.index(min(times))].get(task):
            chosen[task] = best
            taken.add(best.product)
    return chosen


def _options(task: Task, tasks: Sequence[Task], rates: Rates) -> Iterator[_Choice]:
    (node,) = task.nodes
    made = max((need.position for need in task.needs), default=-1)
    wanted = min((user.position for user in task.users), default=len(tasks))
    for other in tasks[
        max(made, task.position - _REACH, 0) : min(wanted, task.position + _REACH) + 1
    ]:
        if not _can_carry(other, rates):
            continue
        if made < other.position < wanted:
            yield _Choice("beside", other)
        elif other.position == wanted and _gathers_rows(node, other.nodes[0]):
            yield _Choice("before", other)
        elif other.position == made and _sums_rows(node, other.nodes[0]):
            yield _Choice("after", other)


def _can_carry(task: Task, rates: Rates) -> bool:
    node = task.nodes[0]
    if not isinstance(node.op, Contract) or any(t.dtype not in HALVES for t in node.inputs):
        return False
    if may_have_replicas(node.outputs[0]):  # a rank that kept the library's could round otherwise
        return False
    shapes = [tensor.placed.largest_shape() for tensor in node.inputs + node.outputs]
    is_aligned = all(shape and shape[-1] % WIDEST == 0 for shape in shapes)
    is_thick = arithmetic_seconds(node, shapes[:2], rates) > _LEAST_ARITHMETIC * task.seconds
    return rates.forces_peer or (is_aligned and is_thick)


def _back_through_views(tensor: Tensor, axis: int | None) -> tuple[Tensor, int | None]:
    """What a tensor is a view of, and where one of its axes is there."""
    while axis is not None and tensor.node and tensor.node.op.kind is Kind.VIEW:
        axes = node_axes(tensor.node, tensor, axis)
        tensor, axis = tensor.node.inputs[0], axes[0] if axes else None
    return tensor, axis


def _factors(product: Node, tensor: Tensor) -> list[tuple[int | None, ...]]:
    """For each axis of an operand or the result, where its factor is in all three."""
    return [node_axes(product, tensor, axis) or (None,) * 3 for axis in range(len(tensor.shape))]


def _gathers_rows(gather: Node, product: Node) -> bool:
    """Whether it gathers a factor that only the first operand and the result have, and the product
    sums over its last axis."""
    assert isinstance(gather.op, Collective)
    whole, operand = gather.outputs[0], product.inputs[0]
    roles = {
        _back_through_views(operand, axis): (second is None, result is None)
        for axis, (_, second, result) in enumerate(_factors(product, operand))
    }
    rows, terms = (whole, gather.op.gathered), (whole, len(whole.shape) - 1)
    return roles.get(rows) == (True, False) and roles.get(terms) == (False, True)


def _sums_rows(collective: Node, product: Node) -> bool:
    """Whether its last axis is a factor of the second operand alone, and it scatters none but the
    first operand's."""
    assert isinstance(collective.op, Collective)
    (partial,), (result,) = collective.inputs, product.outputs
    factors = _factors(product, result)

    def comes_from(operand: int, axis: int) -> bool:
        tensor, there = _back_through_views(partial, axis)
        return tensor is result and there is not None and factors[there][1 - operand] is None

    scattered, last = collective.op.scattered, len(partial.shape) - 1
    if collective.op.routine == "allgather" or last < 0:
        return False
    return comes_from(1, last) and (scattered is None or comes_from(0, scattered))


def _arranged(tasks: Sequence[Task], chosen: Choices) -> list[Task]:
    """Each chosen collective stands right beside its product."""

    def place(task: Task) -> tuple[int, int]:
        order, product = chosen.get(task, ("", None))
        return (product.position, 1 if order == "after" else -1) if product else (task.position, 0)

    return sorted(tasks, key=place)


def _seconds(tasks: Sequence[Task], chosen: Choices, rates: Rates, is_end: bool) -> float:
    """If more tasks follow, a transfer that is still in flight only slows them."""
    clock = _played(_arranged(tasks, chosen), chosen, rates)
    flying = max(clock.link - clock.now, 0.0)
    return clock.now + flying * (1 if is_end else rates.transfer_share)


def _extents(product: Node) -> Shape:
    assert isinstance(product.op, Contract)
    return gemm_extents(product.op, *(tensor.placed.largest_shape() for tensor in product.inputs))


def _played(tasks: Sequence[Task], chosen: Choices, rates: Rates) -> Simulator:
    clock, ends = Simulator(rates), dict[Task, float]()
    carried = {choice.product or task: (task, choice) for task, choice in chosen.items()}
    for task in tasks:
        clock.wait(max((ends.get(need, 0.0) for need in task.needs), default=0.0))
        if task in carried:
            collective, (order, product) = carried[task]
            own = (_extents(task.nodes[0]), task.seconds) if product else ((), 0.0)
            clock.wait(clock.link)
            clock.compute(meeting_seconds(order, *own, collective.seconds, rates))
        elif task.kind is not Kind.COLLECTIVE:
            clock.compute(task.seconds)
        elif task not in chosen:
            ends[task] = clock.transfer(task.seconds)[1]
    return clock
