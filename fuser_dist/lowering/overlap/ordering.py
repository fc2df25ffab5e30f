"""Orders the program so that collectives start early, and other work fills the wait for them.

It plays the tasks through on the `Simulator`. They keep the user's order until one would have
to wait. What then runs ahead of its turn may hold only so many bytes.
"""

import bisect
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Kind, Node
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.overlap.chunks import Chunk, Stack
from fuser_dist.lowering.overlap.tasks import Task, phases
from fuser_dist.plan.simulator import Simulator

_BACKLOG = 2  # weight gradients that may be kept back for a later wait
_CONSIDERED = 24  # of the tasks that are ready, the earliest
# What runs ahead may hold this many times the most that one task of the phase writes unchunked,
_LARGEST_AHEAD = 1.5
_BYTES_AHEAD = 1 << 25  # or this much, if it is more
_DEFERRED_AHEAD = 4 / 3  # times either, where sums are deferred, since all else passes them
_FARTHEST = 24  # library calls, past which a kernel runs ahead only if it frees what it takes
_MOST_BUSY = 0.75  # of the time. A link that is busy for more leaves sums no choice of when
_LEAST_USE = 0.6  # of the multiprocessors' time that a call gives up for a deferred transfer


class Ordered(NamedTuple):
    fusion: Fusion
    seconds: float
    stalls: dict[Node, float]  # the wait for each collective that chunks might save


def order(fusion: Fusion, rates: Rates) -> Ordered:
    nodes: list[Node] = []
    seconds, stalls = 0.0, dict[Node, float]()
    for own, tasks in phases(fusion, rates):
        roles = _Roles(own, tasks)
        backlogs = [0, _BACKLOG][: 1 + (roles.communicates and bool(roles.fillers))]
        policies = itertools.product(backlogs, (False, True)[: 1 + roles.has_chunks])
        best = min(
            (_Run(tasks, roles, rates, *policy) for policy in policies), key=lambda run: run.now
        )
        sending = sum(task.seconds for task in tasks if task.kind is Kind.COLLECTIVE)
        if roles.unhurried and sending < _MOST_BUSY * best.now:
            # Deferred sums take the place of weight gradients that are kept back.
            deferring = _Run(tasks, roles, rates, 0, best.holds, defers=True)
            best = deferring if deferring.now < best.now - rates.link_seconds else best
        nodes += with_free_nodes(own, best.order) if roles.communicates else own
        seconds += best.now
        # Chunks can only win the time in which the link is idle.
        idle = best.now - sending
        share = min(1.0, idle / (sum(best.stalls.values()) or 1))
        for task, stall in best.stalls.items():
            stalls[task.nodes[0]] = min(stall, task.seconds) * share
    return Ordered(Fusion(fusion.inputs, tuple(nodes), fusion.outputs), seconds, stalls)


def with_free_nodes(nodes: Sequence[Node], tasks: Sequence[Task]) -> list[Node]:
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
    no library call waits for, and `unhurried` the collectives of those. `depth` counts the library
    calls before each task."""

    def __init__(self, nodes: Sequence[Node], tasks: Sequence[Task]) -> None:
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
        self.unhurried = {
            user for task in self.fillers for user in task.users if user.kind is Kind.COLLECTIVE
        }
        counts = itertools.accumulate((task.kind is Kind.LIBRARY for task in tasks), initial=0)
        self.depth = dict(zip(tasks, counts, strict=False))
        self.latest = _latest_depths(tasks, self.depth)
        wholes = [_whole_bytes(node) for node in nodes if type(node.op) in (Chunk, Stack)]
        self.has_chunks = bool(wholes)
        largest = max([0, *wholes, *[task.nbytes for task in tasks]])
        self.budget = max(_LARGEST_AHEAD * largest, _BYTES_AHEAD)


def _latest_depths(tasks: Sequence[Task], depth: Mapping[Task, int]) -> dict[Task, int]:
    """For each task, the library call beside which it must start so that its transfer, and each
    later one, ends in time. A gather that outlasts three calls must start three ahead."""
    calls = [task.seconds for task in tasks if task.kind is Kind.LIBRARY]
    starts, latest, least = [0.0, *itertools.accumulate(calls)], {}, len(calls)
    for task in reversed(tasks):
        if not task.needs:
            sent = sum(t.seconds for t in (task, *task.users) if t.kind is Kind.COLLECTIVE)
            least = min(least, bisect.bisect(starts, starts[depth[task]] - sent) - 1)
        latest[task] = least
    return latest


def _whole_bytes(node: Node) -> int:
    """Of the tensor whose chunks a node sends or puts together."""
    return node.outputs[0].shard_bytes * (node.op.chunks if isinstance(node.op, Chunk) else 1)


def _ancestors(tasks: Sequence[Task], kind: Kind, through: tuple[Kind, ...]) -> set[Task]:
    found: set[Task] = set()
    stack = [task for task in tasks if task.kind is kind]
    while stack:
        added = [need for need in stack.pop().needs if need.kind in through and need not in found]
        found.update(added)
        stack += added
    return found


class _Lead:
    """The bytes that tasks hold because they ran ahead of their turn."""

    def __init__(self, tasks: Sequence[Task], roles: _Roles, budget: float) -> None:
        self.tasks, self.roles, self.budget = tasks, roles, budget
        # The turn does not stop at a task that has run, or that may be kept back.
        self.passed = [*[task in roles.fillers for task in tasks], False]
        self.turn = self.nbytes = 0  # the position of the first task that is due
        self.unread: dict[Task, int] = {}  # for the tasks ahead, how many users have yet to run
        self.done: set[Task] = set()

    def allowed(self, tasks: Sequence[Task]) -> list[Task]:
        """Those that are due, or fit, or free as much as they take. A collective leaves the room
        to an earlier one that waits for it."""
        room, found, is_taken = self.budget - self.nbytes, [], False
        for task in tasks:
            sends = task.kind is Kind.COLLECTIVE
            fits = task.nbytes <= room and not (sends and is_taken) and not self._is_far(task)
            if task.position <= self.turn or fits or self._pays(task):
                found.append(task)
            else:
                is_taken |= sends
        return found

    def _is_far(self, task: Task) -> bool:
        """Such as an optimizer's work. Room that it took would be lost to all layers between."""
        roles = self.roles
        is_prefetch = task in roles.feeders and not task.needs
        if task.kind is not Kind.POINTWISE or is_prefetch or self.turn >= task.position:
            return False
        return roles.depth[task] - roles.depth[self.tasks[self.turn]] > _FARTHEST

    def _pays(self, task: Task) -> bool:
        if self._is_far(task):
            last = (n for n in task.needs if all(u is task or u in self.done for u in n.users))
            return task.nbytes <= sum([need.nbytes for need in last])
        return task.nbytes <= sum([n.nbytes for n in task.needs if self.unread.get(n) == 1])

    def note(self, task: Task) -> None:
        """The task has run."""
        unread = self.unread
        self.passed[task.position] = True
        self.done.add(task)
        if task.position > self.turn and not self._is_far(task):
            unread[task] = len(task.users) or 1  # without users, it is for a later phase
            self.nbytes += task.nbytes
        for need in task.needs:
            if need in unread:
                unread[need] -= 1
                if not unread[need]:
                    self._release(need)
        while self.passed[self.turn]:
            if self.tasks[self.turn] in unread:
                self._release(self.tasks[self.turn])
            self.turn += 1

    def _release(self, task: Task) -> None:
        del self.unread[task]
        self.nbytes -= task.nbytes


class _Run(Simulator):
    """One play-through. With `holds`, a collective gives way to an earlier one whose operand is
    only a kernel away: that lets the first chunk of a pipeline overtake the later ones.

    A GEMM gives up multiprocessors for its whole length, even to a short transfer. With `defers`,
    the sum of a weight's gradient waits for a call that it fills, or that gives them up anyway.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        roles: _Roles,
        rates: Rates,
        backlog: int,
        holds: bool,
        defers: bool = False,
    ) -> None:
        super().__init__(rates)
        self.tasks, self.roles, self.backlog, self.holds = tasks, roles, backlog, holds
        self.deferred = roles.unhurried if defers else set()
        self.sums_end = deque([0.0, 0.0], maxlen=2)  # when the last two of those do
        self.order: list[Task] = []
        self.stalls: dict[Task, float] = defaultdict(float)
        self.ends: dict[Task, float] = {}
        self.missing = {task: len(task.needs) for task in tasks}
        self.lead = _Lead(tasks, roles, roles.budget * (_DEFERRED_AHEAD if defers else 1))
        self.ready: dict[Task, float] = {}  # all they need is under way, and arrives at that time
        self.queue: list[int] = []  # their positions, in order
        # Gathers of inputs could all start at once, but stay only one library call ahead, or as
        # many as a long one needs if the link is idle.
        prefetches: deque[Task] = deque()
        for task in tasks:
            if not task.needs and (task.kind is Kind.COLLECTIVE or task in roles.feeders):
                prefetches.append(task)
            elif not task.needs:
                self._offer(task, 0.0)

        depth = 0
        last = None
        while self.ready or prefetches:
            while prefetches and (
                roles.depth[prefetches[0]] <= depth + 1
                or (roles.latest[prefetches[0]] <= depth and 0 < self.link <= self.now)
                or prefetches[0].position <= self.lead.turn
                or not self.ready
            ):
                self._offer(prefetches.popleft(), 0.0)
            task = self._next()
            self._run(task)
            if task.kind is Kind.LIBRARY:
                depth += 1
            last = task if task.kind is Kind.COLLECTIVE else last
        if last and (stall := self.wait(self.link)):
            self.stalls[last] += stall

    def _offer(self, task: Task, time: float) -> None:
        self.ready[task] = time
        bisect.insort(self.queue, task.position)

    def _next(self) -> Task:
        if len(self.queue) == 1:
            return self.tasks[self.queue[0]]
        earliest = [self.tasks[i] for i in self.queue[:_CONSIDERED]]
        allowed = self.lead.allowed(earliest) or earliest[:1]
        task = self._most_urgent(allowed)
        if task in self.deferred and (others := [t for t in allowed if t not in self.deferred]):
            other = self._most_urgent(others)
            if self.ready[other] <= self.now and not self._starts_beside(task, other):
                return other
        return task

    def _starts_beside(self, collective: Task, other: Task) -> bool:
        """Whether `other` is a library call that would lose little more than the transfer takes.

        A third large sum in flight would make compute wait for the first; see `insert_waits`.
        """
        if other.kind is not Kind.LIBRARY or self.sums_end[0] > self.now:
            return False
        busy = max(self.link - self.now, 0.0)
        alone, beside = (self.delay(other.seconds, busy + own) for own in (0, collective.seconds))
        return (beside - alone) * _LEAST_USE <= collective.seconds * self.share

    def _most_urgent(self, allowed: Sequence[Task]) -> Task:
        roles = self.roles
        overdue = len(roles.fillers.intersection(allowed)) > self.backlog
        best, least = allowed[0], (math.inf, 0)
        held = False  # whether an earlier collective's operand is only a kernel away
        for task in allowed:
            if task.kind is Kind.COLLECTIVE:
                if held:
                    continue
                rank = 0
            elif task in roles.feeders:
                rank, held = 1, held or (self.holds and bool(task.needs))
            else:
                rank = 3 if task in roles.fillers and not overdue else 2
            wait = self.ready[task] - self.now
            if (priority := (wait if wait > 0 else 0.0, rank)) < least:
                best, least = task, priority
        return best

    def _run(self, task: Task) -> None:
        self.queue.remove(task.position)
        if stall := self.wait(self.ready.pop(task)):
            self.stalls[max(task.needs, key=self.ends.__getitem__)] += stall
        if task.kind is Kind.COLLECTIVE:
            _, self.ends[task] = self.transfer(task.seconds)
            if task in self.deferred:
                self.sums_end.append(self.link)
        else:
            self.ends[task] = self.compute(task.seconds)
        self.order.append(task)
        self.lead.note(task)
        for user in task.users:
            self.missing[user] -= 1
            if not self.missing[user]:
                self._offer(user, max(self.ends[need] for need in user.needs))
