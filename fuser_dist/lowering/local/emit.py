"""Turns segments and barrier nodes into steps."""

from collections.abc import Sequence
from dataclasses import replace

from fuser_dist.codegen.generate import generate, scheduler_name
from fuser_dist.codegen.job import Job
from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.dtypes import FLOAT32
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.ir.target import Target
from fuser_dist.lowering.local.gemm import Gemm
from fuser_dist.lowering.local.layouts import Arrangement
from fuser_dist.ops.attending import AttentionBackward
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.steps import Kernel, Start, Step, Wait
from fuser_dist.plan.transfer import Transfer

_MOST_FLYING = 8  # a transfer keeps its buffers until it is waited for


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
            steps.append(
                Kernel("matmul" if isinstance(item.op, Gemm) else "attention", item, reads, writes)
            )
    return steps


def schedule_kernels(steps: Sequence[Kernel | Start], target: Target) -> list[Kernel | Start]:
    """Gives each segment its launches. A reduction across blocks takes two."""
    scheduled: list[Kernel | Start] = []
    for step in steps:
        if isinstance(step, Kernel) and target.backend != "cpu":
            step = _with_workspace(step)
        if not isinstance(step, Kernel) or not isinstance(step.work, Segment):
            scheduled.append(step)
            continue
        layouts = tuple(place.layout for place in step.places)
        if target.backend == "cpu":
            scheduled.append(replace(step, scheduler=scheduler_name(step.work, layouts)))
            continue
        both = {p.buffer for p in step.writes} & {p.buffer for p in step.reads}
        in_place = tuple(i for i, place in enumerate(step.places) if place.buffer in both)
        renewed = tuple(i for i, place in enumerate(step.reads) if place in step.writes[:1])
        code = generate(Job(step.work, layouts, target, in_place, renewed))
        scratch = tuple(Place.new(Layout.dense((n,)), dtype) for n, dtype in code.scratch)
        scheduled += [
            replace(step, scheduler=launch.scheduler, launch=launch, scratch=scratch)
            for launch in code.launches
        ]
    return scheduled


def _with_workspace(step: Kernel) -> Kernel:
    """cuDNN's backward sums the queries' gradient in float32, and keeps two numbers for each row.

    Planned like this, that memory is shared with other steps. A library that needs more gets it
    from the executor.
    """
    if not isinstance(step.nodes[0].op, AttentionBackward):
        return step
    *rows, size = step.reads[0].layout.shape
    return replace(step, scratch=(Place.new(Layout.dense((*rows, size + 4)), FLOAT32),))


def insert_waits(steps: Sequence[Kernel | Start], overlap: bool) -> list[Step]:
    """Waits for each transfer as late as its buffers allow, or at once without `overlap`."""
    result: list[Step] = []
    flying: list[Start] = []
    for step in steps:
        clashing = [
            count
            for count, start in enumerate(flying, 1)
            if _touch(step.places, start.writes) or _touch(step.writes, start.reads)
        ]
        # Transfers end in order, so the earlier ones are waited for too.
        count = max([len(flying) - (_MOST_FLYING if overlap else 0), 0, *clashing])
        result += [*map(Wait, flying[:count]), step]
        flying = flying[count:] + ([step] if isinstance(step, Start) else [])
    return result + [Wait(start) for start in flying]


def _touch(some: Sequence[Place], others: Sequence[Place]) -> bool:
    return any(
        a.buffer is b.buffer
        and max(a.layout.span[0], b.layout.span[0]) < min(a.layout.span[1], b.layout.span[1])
        for a in some
        for b in others
    )
