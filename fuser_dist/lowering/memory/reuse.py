"""Saves memory: steps that free some go first, and results overwrite dead operands."""

from collections import Counter
from collections.abc import Sequence

from fuser_dist.lowering.memory.overwriting import Work, may_overwrite, with_buffers
from fuser_dist.plan.buffers import Buffer, Place, Role
from fuser_dist.plan.steps import Start


def save_memory(steps: Sequence[Work]) -> list[Work]:
    return _overwrite_dead(_free_first(steps))


def _buffers(places: Sequence[Place]) -> set[Buffer]:
    return {place.buffer for place in places}


def _free_first(given: Sequence[Work]) -> list[Work]:
    """Of two independent kernels, one that frees a temporary goes before one that needs one."""
    steps = list(given)
    last_use = {place.buffer: step for step in steps for place in step.places}
    for i in range(1, len(steps)):
        first, second = steps[i - 1 : i + 1]
        if isinstance(first, Start) or isinstance(second, Start):
            continue
        ours, theirs = _buffers(first.places), _buffers(second.places)
        independent = not (_buffers(first.writes) & theirs or _buffers(second.writes) & ours)
        takes = [any(p.buffer.role is Role.TEMPORARY for p in s.writes) for s in (first, second)]
        frees = any(b.role is Role.TEMPORARY and last_use[b] is second for b in theirs - ours)
        if independent and frees and takes == [True, False]:
            steps[i - 1 : i + 1] = second, first
    return steps


def _overwrite_dead(steps: Sequence[Work]) -> list[Work]:
    """Gives a temporary the buffer of a result of the kernel that reads it last."""
    last_use = {place.buffer: step for step in steps for place in step.places}
    writers = Counter(place.buffer for step in steps for place in step.writes)
    # To overwrite what a transfer reads, a kernel would have to wait for it, and lose the overlap.
    # The result of any transfer but an all-reduce also keeps its buffer.
    travelling = {
        place.buffer
        for step in steps
        if isinstance(step, Start)
        for place in (step.reads if step.transfer.routine == "allreduce" else step.places)
    }
    moved: dict[Buffer, Buffer] = {}
    for step in reversed(steps):
        dead = [
            buffer
            for buffer in dict.fromkeys(place.buffer for place in step.reads)
            if buffer.role is Role.TEMPORARY and last_use[buffer] is step
            if buffer not in travelling and buffer not in _buffers(step.writes)
        ]
        for new in (place.buffer for place in step.writes):
            if new.role is Role.INPUT or writers[new] > 1:
                continue
            for old in dead:
                if old.nbytes == new.nbytes and may_overwrite(step, old, new):
                    dead.remove(old)
                    moved[old] = moved.get(new, new)
                    break
    return with_buffers(steps, moved)
