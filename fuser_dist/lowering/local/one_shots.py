"""Gives each one-shot all-reduce to the kernel that uses it first, or else a kernel of its own."""

from collections.abc import Sequence
from dataclasses import replace

from fuser_dist.codegen.generate import generate
from fuser_dist.codegen.one_shot import OneShot
from fuser_dist.codegen.peers import ONE_SHOT
from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.ir.target import Target
from fuser_dist.lowering.local.emit import problem_of
from fuser_dist.lowering.memory.overwriting import Work
from fuser_dist.plan.steps import Kernel, Meeting, Start

_SCHEDULERS = ("pointwise", "reduction", "normalization")


def place_one_shots(given: Sequence[Work], target: Target) -> list[Work]:
    """The steps have their launches. A `Start` moves down to its kernel, but past no other
    transfer, so all ranks wait for each other in the same order."""
    if target.backend == "cpu":
        return list(given)
    steps: list[Work] = []
    start: Start | None = None  # that still lacks its kernel
    for step in given:
        if start is not None and not _commute(start, step):
            joined = _joined(start, step, target) if isinstance(step, Kernel) else None
            steps += [start] if joined else [start, _alone(start)]
            start, step = None, joined or step
        if isinstance(step, Start) and step.transfer.meeting == ONE_SHOT:
            start = step
        else:
            steps.append(step)
    return steps + ([start, _alone(start)] if start else [])


def _commute(start: Start, step: Work) -> bool:
    if isinstance(step, Start) or step.meeting:
        return False
    source, result = (place.buffer for place in start.places)
    touches = any(place.buffer is result for place in step.places)
    return not touches and all(place.buffer is not source for place in step.writes)


def _parts(start: Start) -> tuple[OneShot, Meeting]:
    transfer, (source, result) = start.transfer, start.places
    shot = OneShot(transfer.dtype, transfer.combine, len(transfer.group), result.nbytes)
    return shot, Meeting(transfer, source, result, source, "before")


def _alone(start: Start) -> Kernel:
    (shot, meeting), origin = _parts(start), start.transfer.origin
    assert origin is not None
    term = Tensor(meeting.source.layout.shape, shot.dtype, None)
    node = Node(start.transfer, (term,), start.line, origin.scope, start.transfer.infer(term))
    launch = shot.alone(meeting.source.layout.offset, meeting.result.layout.offset)
    return Kernel(launch.scheduler, node, (), (), launch, meeting=meeting)


def _joined(start: Start, user: Kernel, target: Target) -> Kernel | None:
    """`user` with the all-reduce at its start, if it can have that."""
    shot, meeting = _parts(start)
    source, result = meeting.source, meeting.result
    sums = {i for i, place in enumerate(user.reads) if place.buffer is result.buffer}
    if (
        not (sums and isinstance(user.work, Segment) and user.scheduler in _SCHEDULERS)
        or user.meeting
        or user.scratch
        or any(place.buffer is source.buffer for place in user.places)
        or any(node.op.hand_schedule for node in user.work.roots)
    ):
        return None
    # A place that is written in the kernel must not be read as a constant.
    problem = problem_of(user, user.work, target)
    in_place = tuple(sorted({*problem.in_place, *sums}))
    prologue = shot.prologue(source.layout.offset, result.layout.offset)
    launch, *more = generate(problem._replace(in_place=in_place, prologue=prologue)).launches
    fits = not more and shot.suits(launch)
    return replace(user, launch=launch, meeting=meeting) if fits else None
