"""Proves that a plan's events order all conflicting accesses of its two streams.

It trusts nothing of the planner but the final addresses. Steps on one stream are ordered, and a
transfer comes after all compute before its `Start`. So the only pairs left are a transfer and the
steps between its `Start` and its `Wait`. Transfers count among those: MPI runs them side by side.
"""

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
    return found + [f"nothing waits for the transfer of step {i}" for i, *_ in flying.values()]
