"""When each step of a plan runs, by the cost model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.codegen.peers import ONE_SHOT, ROUTED
from fuser_dist.ir.nodes import Kind
from fuser_dist.ir.target import Rates
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.cost import (
    arithmetic_seconds,
    bus_share,
    kernel_seconds,
    link_seconds,
    meeting_seconds,
)
from fuser_dist.plan.simulator import Simulator
from fuser_dist.plan.steps import Kernel, Meeting, Start, Step
from fuser_dist.plan.transfer import Transfer


class Span(NamedTuple):
    """Seconds from the start of the plan. A `Wait` spans the time that compute stands still."""

    step: Step
    start: float
    end: float


def moved_bytes(places: Sequence[Place]) -> int:
    """A broadcast counts as what it stretches."""
    return sum(
        min(math.prod(p.layout.shape), p.layout.span[1] - p.layout.span[0]) * p.dtype.itemsize
        for p in places
    )


def transfer_bytes(start: Start) -> int:
    return max(moved_bytes(start.reads), moved_bytes(start.writes))


def sent_bytes(start: Start, rank: int) -> int:
    """What leaves `rank`. A group's routine counts as on a ring, and a rooted one as on a chain."""
    routine, group = start.transfer.routine, start.transfer.group
    if routine == "exchange":
        return moved_bytes(start.reads)
    if routine in ("broadcast", "reduce"):
        return transfer_bytes(start) * (rank != group[-1 if routine == "broadcast" else 0])
    return round(transfer_bytes(start) * start.transfer.share * bus_share(routine, len(group)))


def transfer_seconds(transfer: Transfer, nbytes: int, rates: Rates) -> float:
    ranks = transfer.group or transfer.sends + transfer.receives
    return link_seconds(transfer.routine, ranks, nbytes, rates)


def step_seconds(kernel: Kernel, rates: Rates, previous: Step | None = None) -> float:
    share = kernel.launch.share if kernel.launch else None
    if share is None and isinstance(previous, Kernel) and previous.work is kernel.work:
        return kernel_seconds(moved_bytes(kernel.scratch), rates)  # it finishes a reduction
    shapes = [place.layout.shape for place in kernel.reads]
    arithmetic = arithmetic_seconds(kernel.nodes[0], shapes, rates)
    # A kernel may read only a slice of a large operand.
    working = [node for node in kernel.nodes if node.op.kind is not Kind.VIEW]
    largest = max((t.size for node in kernel.nodes for t in node.outputs), default=0)
    if working and all(node.op.kind is Kind.POINTWISE for node in working):
        largest = max(t.size for node in (*working, kernel.nodes[-1]) for t in node.outputs)
    read = sum(
        moved_bytes([p]) if kernel.call else min(moved_bytes([p]), largest * p.dtype.itemsize)
        for p in kernel.reads
    )
    share = 1 if share is None else share
    return kernel_seconds(
        int((read + moved_bytes(kernel.writes)) * share), rates, arithmetic * share
    )


def _with_meeting(kernel: Kernel, meeting: Meeting, seconds: float, rates: Rates) -> float:
    nbytes = round(meeting.transfer.whole_bytes * meeting.transfer.share)
    link = transfer_seconds(meeting.transfer, nbytes, rates)
    if meeting.transfer.meeting == ONE_SHOT:
        return link + seconds
    if meeting.transfer.meeting == ROUTED:
        seconds = 0.0  # it touches few of its buffers' rows
    node = kernel.nodes[0]
    extents = (*node.outputs[0].shape, node.inputs[0].shape[2]) if kernel.call else ()
    return meeting_seconds(meeting.order, extents, seconds, link, rates)


def timeline(steps: Sequence[Step], rates: Rates, links: bool = True) -> list[Span]:
    """Without `links`, transfers take no time."""
    spans: list[Span] = []
    ends: dict[Step, float] = {}
    clock, previous = Simulator(rates), None
    made = {step.meeting.transfer for step in steps if isinstance(step, Kernel) and step.meeting}
    for step in steps:
        start = clock.now
        if isinstance(step, Start):
            seconds = transfer_seconds(step.transfer, transfer_bytes(step), rates)
            if step.transfer not in made:
                start, end = clock.transfer(seconds * links)
                ends[step] = end
            else:  # it lies within the kernel next to it
                start -= seconds * links * (step.transfer.meeting == "after")
                end, ends[step] = start + seconds * links, 0.0
        elif isinstance(step, Kernel):
            seconds = step_seconds(step, rates, previous)
            if step.meeting and links:
                seconds = _with_meeting(step, step.meeting, seconds, rates)
            end, previous = clock.compute(seconds), step
        else:
            clock.wait(ends[step.start])
            end = clock.now
        spans.append(Span(step, start, end))
    return spans
