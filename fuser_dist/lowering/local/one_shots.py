"""Gives each one-shot all-reduce to the kernel that uses it first, or else a kernel of its own."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fuser_dist.codegen.generate import generate
from fuser_dist.codegen.launch import Launch
from fuser_dist.codegen.one_shot import OneShot
from fuser_dist.codegen.peers import ONE_SHOT
from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.ir.target import Rates, Target
from fuser_dist.lowering.local.emit import problem_of
from fuser_dist.lowering.memory.overwriting import Work
from fuser_dist.plan.buffers import Place, Role
from fuser_dist.plan.steps import Kernel, Meeting, Start

_SCHEDULERS = ("pointwise", "reduction", "normalization")
_REACH = 16  # steps, whose operands may be prefetched
_PREFETCH_SHARE = 0.85  # of the links' latency, that the memory may spend on it
_LEAST_PREFETCHED, _MOST_PREFETCHED = 1 << 20, 24 << 20  # bytes; the L2 cache must keep them
_MOST_SPANS = 3


def place_one_shots(given: Sequence[Work], target: Target) -> list[Work]:
    """The steps have their launches. A `Start` moves down to its kernel, but past no other
    transfer, so all ranks wait for each other in the same order."""
    if target.backend == "cpu":
        return list(given)
    steps = list(given)
    starts = [s for s in given if isinstance(s, Start) and s.transfer.meeting == ONE_SHOT]
    at = 0
    for start in starts:
        at = steps.index(start, at)
        while at + 1 < len(steps) and _commute(start, steps[at + 1]):
            steps[at : at + 2] = steps[at + 1], start
            at += 1
        kernel = _with_one_shot(start, steps[at + 1 : at + 1 + _REACH], target)
        steps[at + 1 : at + 1 + isinstance(kernel.work, Segment)] = [kernel]
    return steps


def _commute(start: Start, step: Work) -> bool:
    if isinstance(step, Start) or step.meeting:
        return False
    source, result = (place.buffer for place in start.places)
    touches = any(place.buffer is result for place in step.places)
    return not touches and all(place.buffer is not source for place in step.writes)


def _soon_read(later: Iterable[Work], rates: Rates) -> dict[Place, range]:
    """The first bytes of the large arguments that kernels read whole, up to the next transfer."""
    found: dict[Place, range] = {}
    left = min(int(_PREFETCH_SHARE * rates.link_seconds * rates.memory_bytes), _MOST_PREFETCHED)
    for step in later:
        if isinstance(step, Start) or step.meeting:
            break
        most = step.work.frame.size if isinstance(step.work, Segment) else math.inf
        for place in step.reads:
            low, high = (n * place.dtype.itemsize for n in place.layout.span)
            is_whole = high - low == place.nbytes and (
                step.call or math.prod(place.layout.shape) <= most
            )
            start, end = low + -low % VECTOR_BYTES, min(high, low + left)
            span = range(start, end - end % VECTOR_BYTES)
            is_new = place.buffer.role is Role.INPUT and place not in found
            if is_new and is_whole and len(span) >= _LEAST_PREFETCHED and len(found) < _MOST_SPANS:
                found[place], left = span, left - len(span)
    return found


def _with_one_shot(start: Start, later: Sequence[Work], target: Target) -> Kernel:
    """The first of the `later` steps with the all-reduce at its start, or else a new kernel."""
    transfer, (source, result) = start.transfer, start.places
    meeting, ahead = (
        Meeting(transfer, source, result, source, "before"),
        _soon_read(later, target.rates),
    )
    offsets = (
        source.layout.offset * source.dtype.itemsize,
        result.layout.offset * result.dtype.itemsize,
    )
    sizes = len(transfer.group), result.nbytes, offsets, tuple(ahead.values())
    shot = OneShot(transfer.dtype, transfer.combine, *sizes)
    user = later[0] if later else None
    if isinstance(user, Kernel) and (launch := _joined(shot, meeting, user, target)):
        return replace(user, launch=launch, meeting=meeting, prefetched=tuple(ahead))
    node = start.as_node()
    return Kernel("one_shot", node, (), (), shot.alone(), meeting=meeting, prefetched=tuple(ahead))


def _joined(shot: OneShot, meeting: Meeting, user: Kernel, target: Target) -> Launch | None:
    sums = {i for i, place in enumerate(user.reads) if place.buffer is meeting.result.buffer}
    if (
        not (sums and isinstance(user.work, Segment) and user.scheduler in _SCHEDULERS)
        or user.meeting
        or user.scratch
        or any(place.buffer is meeting.source.buffer for place in user.places)
        or any(node.op.hand_schedule for node in user.work.roots)
    ):
        return None
    # A place that is written in the kernel must not be read as a constant.
    problem = problem_of(user, user.work, target)
    in_place = tuple(sorted({*problem.in_place, *sums}))
    launch, *more = generate(problem._replace(in_place=in_place, prologue=shot.prologue())).launches
    return None if more else shot.completed(launch)
