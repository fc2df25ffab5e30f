"""Orders the program so that collectives start early, and other work fills the wait for them.

It plays the tasks through on the `Simulator`. They keep the user's order until one would have
to wait.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Kind, Node
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.overlap.tasks import Task, phases
from fuser_dist.plan.simulator import Simulator

_BACKLOG = 2  # weight gradients that may be kept back for a later wait


class Ordered(NamedTuple):
    fusion: Fusion
    seconds: float
    stalls: dict[Node, float]  # the wait for each collective that chunks might save


def order(fusion: Fusion, rates: Rates) -> Ordered:
    nodes: list[Node] = []
    seconds, stalls = 0.0, dict[Node, float]()
    for own, tasks in phases(fusion, rates):
        roles = _Roles(tasks)
        policies = itertools.product([0, _BACKLOG][: 1 + bool(roles.fillers)], (False, True))
        best = min(
            (_Run(tasks, roles, rates, *policy) for policy in policies), key=lambda run: run.now
        )
        nodes += _with_free_nodes(own, best.order) if roles.communicates else own
        seconds += best.now
        # Chunks can only win the time in which the link is idle.
        idle = best.now - sum(task.seconds for task in tasks if task.kind is Kind.COLLECTIVE)
        share = min(1.0, idle / (sum(best.stalls.values()) or 1))
        for task, stall in best.stalls.items():
            stalls[task.nodes[0]] = min(stall, task.seconds) * share
    return Ordered(Fusion(fusion.inputs, tuple(nodes), fusion.outputs), seconds, stalls)


def _with_free_nodes(nodes: Sequence[Node], tasks: Sequence[Task]) -> list[Node]:
    """Each free node comes just before its first use."""
    left = set(nodes)
    ordered = []
    for wanted in itertools.chain(*(task.nodes for task in tasks), nodes):
        stack = [wanted] if wanted in left else []
        while stack:
            missing = next((t.node for t in stack[-1].inputs if t.node in left), None)
            if missing:
                stack.append(missing)
            else:
                left.remove(stack[-1])
                ordered.append(stack.pop())
    return ordered


class _Roles:
    """`feeders` are the kernels that a collective waits for, `fillers` the weight gradients that
    no library call waits for, and `depth` counts the library calls before each task."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.communicates = any(task.kind is Kind.COLLECTIVE for task in tasks)
        self.feeders = _ancestors(tasks, Kind.COLLECTIVE, (Kind.POINTWISE,))
        needed = _ancestors(tasks, Kind.LIBRARY, tuple(Kind))
        self.fillers = {
            task
            for task in tasks
            if isinstance(op := task.nodes[0].op, LibraryOp)
            and op.is_weight_gradient
            and task not in needed
        }
        counts = itertools.accumulate((task.kind is Kind.LIBRARY for task in tasks), initial=0)
        self.depth = dict(zip(tasks, counts, strict=False))


def _ancestors(tasks: Sequence[Task], kind: Kind, through: tuple[Kind, ...]) -> set[Task]:
    found: set[Task] = set()
    stack = [task for task in tasks if task.kind is kind]
    while stack:
        added = [need for need in stack.pop().needs if need.kind in through and need not in found]
        found.update(added)
        stack += added
    return found


class _Run(Simulator):
    """One play-through. With `holds`, a collective gives way to an earlier one whose operand is
    only a kernel away: that lets the first chunk of a pipeline overtake the later ones."""

    def __init__(
        self, tasks: Sequence[Task], roles: _Roles, rates: Rates, backlog: int, holds: bool
    ) -> None:
        super().__init__(rates)
        self.roles, self.backlog, self.holds = roles, backlog, holds
        self.order: list[Task] = []
        self.stalls: dict[Task, float] = defaultdict(float)
        self.ends: dict[Task, float] = {}
        self.missing = {task: len(task.needs) for task in tasks}
        self.ready: dict[Task, float] = {}  # all they need is under way, and arrives at that time
        # Gathers of inputs could all start at once, but stay only one library call ahead.
        self.prefetches: deque[Task] = deque()
        for task in tasks:
            if not task.needs and (task.kind is Kind.COLLECTIVE or task in roles.feeders):
                self.prefetches.append(task)
            elif not task.needs:
                self.ready[task] = 0.0

        depth = 0
        last = None
        while self.ready or self.prefetches:
            while self.prefetches and (
                roles.depth[self.prefetches[0]] <= depth + 1 or not self.ready
            ):
                self.ready[self.prefetches.popleft()] = 0.0
            task = self._next()
            self._run(task)
            if task.kind is Kind.LIBRARY:
                depth += 1
            last = task if task.kind is Kind.COLLECTIVE else last
        if last and (stall := self.wait(self.link)):
            self.stalls[last] += stall

    def _next(self) -> Task:
        roles = self.roles
        overdue = sum(task in roles.fillers for task in self.ready) > self.backlog
        feeders = [task.position for task in self.ready if task in roles.feeders and task.needs]
        held_after = min(feeders) if feeders and self.holds else None

        def priority(task: Task) -> tuple[float, int, int]:
            if task.kind is Kind.COLLECTIVE:
                rank = 0 if held_after is None or task.position < held_after else 4
            else:
                rank = (
                    1
                    if task in roles.feeders
                    else 3
                    if task in roles.fillers and not overdue
                    else 2
                )
            wait = max(self.ready[task] - self.now, 0.0)
            return float("inf") if rank == 4 else wait, rank, task.position

        return min(self.ready, key=priority)

    def _run(self, task: Task) -> None:
        if stall := self.wait(self.ready.pop(task)):
            self.stalls[max(task.needs, key=self.ends.__getitem__)] += stall
        if task.kind is Kind.COLLECTIVE:
            _, self.ends[task] = self.transfer(task.seconds)
        else:
            self.ends[task] = self.compute(task.seconds)
        self.order.append(task)
        for user in task.users:
            self.missing[user] -= 1
            if not self.missing[user]:
                self.ready[user] = max(self.ends[need] for need in user.needs)
