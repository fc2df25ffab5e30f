"""Saves memory: steps that free some go first, and results overwrite dead operands."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fuser_dist.codegen.segment import Segment
from fuser_dist.plan.buffers import Buffer, Place, Role
from fuser_dist.plan.steps import Kernel, Start

Work = Kernel | Start


def save_memory(steps: Sequence[Work]) -> list[Work]:
    return _overwrite_dead(_free_first(steps))


def _buffers(places: Sequence[Place]) -> set[Buffer]:
    return {place.buffer for place in places}


def _free_first(given: Sequence[Work]) -> list[Work]:
    """Swaps neighbours where the first takes a temporary and the second only gives some up."""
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
    last_use = {place.buffer: step for step in steps for place in step.places}
    writers = Counter(place.buffer for step in steps for place in step.writes)
    # Waiting for a transfer to let go of its operand would undo the overlap.
    travelling = {
        place.buffer
        for step in steps
        if isinstance(step, Start)
        for place in (step.reads if step.transfer.routine == "allreduce" else step.places)
    }
    moved: dict[Buffer, Buffer] = {}
    for step in reversed(steps):
        work = step.work if isinstance(step, Kernel) else None
        if not isinstance(work, Segment) or work.scheduler == "greedy":
            continue
        size, reads = work.frame.size, Counter(p.buffer for p in step.reads)
        dead = [
            place
            for tensor, place in zip(work.inputs, step.reads, strict=True)
            if place.buffer.role is Role.TEMPORARY and last_use[place.buffer] is step
            if tensor in work.in_step and reads[place.buffer] == 1 and _fills(place, size)
            if place.buffer not in travelling and place.buffer not in _buffers(step.writes)
        ]
        for new in step.writes:
            if new.buffer.role is not Role.INPUT and writers[new.buffer] == 1 and _fills(new, size):
                old = next((p for p in dead if p.buffer.nbytes == new.buffer.nbytes), None)
                if old is not None:
                    dead.remove(old)
                    moved[old.buffer] = moved.get(new.buffer, new.buffer)
    return with_buffers(steps, moved)


def _fills(place: Place, size: int) -> bool:
    """Whether it has an element for each iteration, in their order, and the buffer to itself."""
    whole = place.buffer.nbytes == size * place.dtype.itemsize
    return whole and place.layout.is_dense and place.layout.span == (0, size)


def with_buffers(steps: Sequence[Work], moved: dict[Buffer, Buffer]) -> list[Work]:
    def move(places: Sequence[Place]) -> tuple[Place, ...]:
        return tuple(
            [p._replace(buffer=moved[p.buffer]) if p.buffer in moved else p for p in places]
        )

    return [replace(step, reads=move(step.reads), writes=move(step.writes)) for step in steps]
