"""Proves that a plan's events order all conflicting accesses of its two streams.

It trusts nothing of the planner but the final addresses. Steps on one stream are ordered, and a
transfer comes after all compute before its `Start`. So the only pairs left are a transfer and the
steps between its `Start` and its `Wait`. Transfers count among those: MPI runs them side by side.

Through peer memory, a kernel makes the transfer. tests/races proves that other ranks then use this
rank's window only while that kernel runs. What is left to check is that nothing else needs it then.
"""

from fuser_dist.plan.buffers import Role
from fuser_dist.plan.steps import Kernel, Start, Wait


def extent(place):
    """The slot, and the bytes in it that a place may touch."""
    low, high = (place.buffer.start + n * place.dtype.itemsize for n in place.layout.span)
    return place.buffer.slot, low, high


def accesses(step):
    """(reads, writes)."""
    written = step.writes + (step.scratch if isinstance(step, Kernel) else ())
    reads, writes = [list(map(extent, places)) for places in (step.reads, written)]
    if isinstance(step, Start) and step.transfer.routine == "allgather":
        # In place, it leaves the rank's own part alone.
        (slot, low, high), (other, first, last) = reads[0], writes[0]
        if slot == other and first <= low and high <= last:
            writes = [(slot, first, low), (slot, high, last)]
    return reads, writes


def meet(some, others):
    return any(a[0] == b[0] and max(a[1], b[1]) < min(a[2], b[2]) for a in some for b in others)


def hazards(steps):
    """A sentence for each pair of accesses that nothing orders."""
    found, flying = [], {}
    for i, step in enumerate(steps):
        if isinstance(step, Wait):
            if step.start is not next(iter(flying), None):
                found.append(f"step {i} waits for a transfer that is not the oldest in flight")
            flying.pop(step.start, None)
            continue
        if not flying and isinstance(step, Kernel):
            continue
        reads, writes = accesses(step)
        for started, sent, received in flying.values():
            if meet(received, reads + writes) or meet(sent, writes):
                found.append(f"step {i} races with the transfer of step {started}")
        if isinstance(step, Start):
            flying[step] = i, reads, writes
    found += [f"nothing waits for the transfer of step {i}" for i, *_ in flying.values()]
    return found + _in_meetings(steps) + _in_the_window(steps)


def _in_meetings(steps):
    found, flying = [], set()
    for i, step in enumerate(steps):
        if isinstance(step, Wait):
            flying.discard(step.start)
        elif isinstance(step, Start):
            flying.add(step)
        elif step.meeting:
            transfer, source, result, window, order = step.meeting
            reads, writes = accesses(step) if step.call else ([], [])
            sums_in_window = transfer.routine == "allreduce" or window is not source
            if flying:
                found.append(f"step {i} waits for other ranks while a transfer is in flight")
            if order != "after" and meet(writes, [extent(source), extent(window)]):
                found.append(f"step {i} writes what other ranks are reading")
            if sums_in_window and meet(reads, [extent(window)]):
                found.append(f"step {i} reads the window that its meeting writes")
            if meet(writes + reads * (order != "before"), [extent(result)]):
                found.append(f"step {i} uses the result of its meeting before it is there")

    # A GPU skips the `Start` of such a transfer, so the kernel next to it must make it.
    work = [step for step in steps if not isinstance(step, Wait)]
    if any(isinstance(step, Kernel) and step.launch for step in work):
        marked = [i for i, s in enumerate(work) if isinstance(s, Start) and s.transfer.meeting]
        meetings = [(i, s.meeting) for i, s in enumerate(work) if getattr(s, "meeting", None)]
        made = [(i + (1 if own.order == "after" else -1), own[:3]) for i, own in meetings]
        if made != [(i, (work[i].transfer, work[i].reads[0], *work[i].writes)) for i in marked]:
            found.append("not each transfer through peer memory has its kernel")
    return found


def _in_the_window(steps):
    """All buffers there start at the same byte, so only the one that was written last is whole."""
    found, whole = [], None
    for i, step in enumerate(steps):
        if not isinstance(step, Kernel):
            continue
        meeting, reads, writes = step.meeting, step.reads, step.writes
        if meeting:
            reads += (meeting.source,) * (meeting.order != "after")
            writes += (meeting.window,)
        if any(p.buffer.role is Role.PEER and p.buffer is not whole for p in reads):
            found.append(f"step {i} reads a part of the window that has been written over")
        written = {p.buffer for p in writes if p.buffer.role is Role.PEER}
        if len(written | {p.buffer for p in reads if p.buffer.role is Role.PEER}) > 1:
            found.append(f"step {i} uses the window for two buffers")
        whole = next(iter(written), whole)
        if meeting and meeting.transfer.routine == "allreduce" and meeting.window.buffer is whole:
            whole = None
    return found


def across_ranks(plans):
    """Two ranks count their meetings, so they must have the same ones with each other, in order."""

    def shared(plan, other):
        starts = (step.transfer for step in plan.steps if isinstance(step, Start))
        marks = [(own, own.meeting) for own in starts if other.rank in own.group]
        kernels = (step.meeting for step in plan.kernels if step.meeting)
        cuts = [own.errand[:5] for own in kernels if other.rank in own.transfer.group]
        return marks, cuts

    return [
        f"ranks {a.rank} and {b.rank} meet in different ways"
        for a in plans
        for b in plans
        if a.rank < b.rank and shared(a, b) != shared(b, a)
    ]
