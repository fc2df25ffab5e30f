"""Turns segments and barrier nodes into steps."""

from collections.abc import Sequence
from dataclasses import replace

from fuser_dist.codegen.generate import generate, scheduler_name
from fuser_dist.codegen.generated_op import GeneratedOp
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.meeting import alone
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.ir.target import Target
from fuser_dist.lowering.local.layouts import Arrangement
from fuser_dist.lowering.overlap.chunks import Chunk
from fuser_dist.plan.buffers import Place, Role
from fuser_dist.plan.steps import Kernel, Start, Step, Wait
from fuser_dist.plan.timeline import timeline
from fuser_dist.plan.transfer import Transfer

# A transfer keeps its buffers until it is waited for. So only this many fly at once,
_MOST_FLYING = 8
_BYTES_FLYING = 1 << 26  # and of those that keep operands, all but two keep no more bytes


def make_steps(work: Sequence[Segment | Node], arrangement: Arrangement) -> list[Kernel | Start]:
    def place(tensor: Tensor) -> Place:
        return arrangement.place_of(tensor) or arrangement.ensure_place(tensor)

    steps: list[Kernel | Start] = []
    for item in work:
        reads, writes = tuple(map(place, item.inputs)), tuple(map(place, item.outputs))
        if isinstance(item, Segment):
            steps.append(Kernel(item.scheduler, item, reads, writes))
        elif isinstance(item.op, Transfer):
            steps.append(Start(item.op, reads, writes, item.line))
        else:
            name = item.op.scheduler if isinstance(item.op, LibraryOp) else item.op.name
            steps.append(Kernel(name, item, reads, writes))
    return steps


def schedule_kernels(steps: Sequence[Kernel | Start], target: Target) -> list[Kernel | Start]:
    """Gives kernels their launches and their scratch. A reduction across blocks takes two steps."""
    scheduled: list[Kernel | Start] = []
    for step in steps:
        if isinstance(step, Start):
            scheduled.append(step)
        elif isinstance(step.work, Segment):
            scheduled += _schedule_segment(step, step.work, target)
        elif step.meeting:
            masks = [place.layout.offset for place in step.reads[1:]]
            scheduled.append(replace(step, launch=alone(step.meeting.errand, target, *masks)))
        else:
            scheduled += _schedule_call(step, step.work, target)
    return scheduled


def _schedule_segment(step: Kernel, segment: Segment, target: Target) -> list[Kernel]:
    if target.backend == "cpu":
        layouts = tuple(place.layout for place in step.places)
        return [replace(step, scheduler=scheduler_name(segment, layouts))]
    return _with_code(step, generate(problem_of(step, segment, target)))


def problem_of(step: Kernel, segment: Segment, target: Target) -> Problem:
    places, meeting = step.reads + step.writes, step.meeting
    layouts = tuple(place.layout for place in places)
    both = {p.buffer for p in step.writes} & {p.buffer for p in step.reads}
    both |= {meeting.source.buffer} if meeting else set()
    in_place = tuple(i for i, place in enumerate(places) if place.buffer in both)
    renewed = tuple(i for i, place in enumerate(step.reads) if place in step.writes[:1])
    errand = meeting.errand if meeting else None
    return Problem(segment, layouts, target, in_place, renewed, errand)


def _schedule_call(step: Kernel, node: Node, target: Target) -> list[Kernel]:
    op, layouts = node.op, [place.layout for place in step.places]
    assert isinstance(op, LibraryOp)
    if target.backend == "cpu":
        return [step]
    if workspace := op.workspace(*node.inputs):
        scratch = tuple(Place.new(Layout.dense(shape), dtype) for shape, dtype in workspace)
        step = replace(step, scratch=scratch)
    return (
        _with_code(step, op.code(node, layouts, target)) if isinstance(op, GeneratedOp) else [step]
    )


def _with_code(step: Kernel, code: Code) -> list[Kernel]:
    scratch = step.scratch + tuple(
        Place.new(Layout.dense((n,)), dtype) for n, dtype in code.scratch
    )
    first, *others = (
        replace(step, scheduler=launch.scheduler, launch=launch, scratch=scratch)
        for launch in code.launches
    )
    return [first, *(replace(other, meeting=None) for other in others)]


def insert_waits(steps: Sequence[Kernel | Start], overlap: bool) -> list[Step]:
    """Waits for each transfer as late as its buffers allow, or at once without `overlap`.

    None flies beside a meeting. Each of the two could hold the multiprocessors that the other needs
    on some rank, and both would wait for ever.
    """
    result: list[Step] = []
    flying: list[Start] = []
    for step in steps:
        clashing = [
            count
            for count, start in enumerate(flying, 1)
            if touch(step.places, start.writes) or touch(step.writes, start.reads)
        ]
        # Transfers end in order, so the earlier ones are waited for too.
        count = max([len(flying) - (_MOST_FLYING if overlap else 0), 0, *clashing])
        if step.transfer.meeting if isinstance(step, Start) else step.meeting:
            count = len(flying)
        keeping = [i for i, start in enumerate(flying) if _bytes_kept(start)][:-2]
        while sum(_bytes_kept(flying[i]) for i in keeping if i >= count) > _BYTES_FLYING:
            count += 1
        result += [*map(Wait, flying[:count]), step]
        flying = flying[count:] + ([step] if isinstance(step, Start) else [])
    return result + [Wait(start) for start in flying]


def _bytes_kept(start: Start) -> int:
    """Of the temporaries that a transfer reads. An all-reduce works in place, a gather reads only a
    shard, and the chunks of a pipeline together keep no more than their whole would."""
    origin = start.transfer.origin
    is_chunk = origin is not None and isinstance(origin.op, Chunk)
    reads = () if is_chunk or start.transfer.routine in ("allreduce", "allgather") else start.reads
    return sum(place.nbytes for place in reads if place.buffer.role is Role.TEMPORARY)


def touch(some: Sequence[Place], others: Sequence[Place]) -> bool:
    return any(
        a.buffer is b.buffer
        and max(a.layout.span[0], b.layout.span[0]) < min(a.layout.span[1], b.layout.span[1])
        for a in some
        for b in others
    )


def leave_room_for_transfers(steps: Sequence[Step], target: Target) -> list[Step]:
    """Tells a GEMM to do without a transfer's multiprocessors, where waiting for them takes longer.

    That may change a library's rounding, and ranks may judge differently. So it is left alone
    where several ranks compute the result, since they must agree bit for bit.
    """
    if not any(isinstance(step, Start) for step in steps):
        return list(steps)
    share, link = target.rates.transfer_share, 0.0
    result = []
    for step, start, end in timeline(steps, target.rates):
        if isinstance(step, Start):
            link = link if step.transfer.meeting else end
        elif isinstance(step, Kernel) and (op := step.call) and op.can_spare:
            is_safe = step.launch is not None or not op.replicated
            if is_safe and link - start > (end - start) * share * 1.001:
                step = replace(step, spare_multiprocessors=round(share * target.multiprocessors))
        result.append(step)
    return result
