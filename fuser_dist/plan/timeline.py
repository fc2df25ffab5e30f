"""When each step of a plan runs, by the cost model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind
from fuser_dist.ir.target import Rates, Target
from fuser_dist.lowering.overlap.chunks import Stack
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.cost import arithmetic_seconds, delay, kernel_seconds, link_seconds
from fuser_dist.plan.steps import Kernel, Start, Step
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


def transfer_seconds(transfer: Transfer, nbytes: int, rates: Rates) -> float:
    ranks = transfer.group or transfer.sends + transfer.receives
    return link_seconds(transfer.routine, ranks, nbytes, rates)


def _seconds(kernel: Kernel, previous: Step | None, rates: Rates) -> float:
    if isinstance(previous, Kernel) and previous.work is kernel.work:
        return kernel_seconds(moved_bytes(kernel.scratch), rates)  # it finishes a reduction
    shapes = [place.layout.shape for place in kernel.reads]
    arithmetic = arithmetic_seconds(kernel.nodes[-1], shapes, rates)
    # A kernel may read only a slice of a large operand.
    largest = max((t.size for node in kernel.nodes for t in node.outputs), default=0)
    read = sum(
        moved_bytes([p]) if kernel.is_library else min(moved_bytes([p]), largest * p.dtype.itemsize)
        for p in kernel.reads
    )
    return kernel_seconds(read + moved_bytes(kernel.writes), rates, arithmetic)


def timeline(steps: Sequence[Step], rates: Rates, links: bool = True) -> list[Span]:
    """Without `links`, transfers take no time."""
    spans: list[Span] = []
    ends: dict[Step, float] = {}
    now = link = 0.0
    for step in steps:
        if isinstance(step, Start):
            start = max(now, link)
            seconds = transfer_seconds(step.transfer, transfer_bytes(step), rates)
            link = ends[step] = start + seconds * links
            spans.append(Span(step, start, link))
            continue
        if isinstance(step, Kernel):
            seconds = _seconds(step, spans[-1].step if spans else None, rates)
            end = now + seconds + delay(seconds, link - now, rates)
        else:
            end = max(now, ends[step.start])
        spans.append(Span(step, now, end))
        now = end
    return spans


def leave_room_for_transfers(steps: Sequence[Step], program: Fusion, target: Target) -> None:
    """Tells a GEMM to do without a transfer's multiprocessors, where waiting takes longer.

    That may change its rounding, and ranks may judge differently. So it skips the source lines
    with a result that several ranks compute, since those must agree bit for bit.
    """
    if not any(isinstance(step, Start) for step in steps):
        return
    libraries = (
        node
        for node in program.nodes
        if node.op.kind is Kind.LIBRARY and not isinstance(node.op, Stack)
    )
    replicated = {node.line for node in libraries if _has_replicas(node.outputs[0].placed)}
    share, link = target.rates.transfer_share, 0.0
    for step, start, end in timeline(steps, target.rates):
        if isinstance(step, Start):
            link = end
        elif isinstance(step, Kernel) and step.scheduler == "matmul":
            if link - start > (end - start) * share * 1.001 and step.line not in replicated:
                step.spare_multiprocessors = round(share * target.multiprocessors)


def _has_replicas(sharding: Sharding) -> bool:
    mesh = sharding.mesh
    return not mesh or math.prod(map(mesh.extent, sharding.cut_axes + sharding.pending)) < mesh.size
