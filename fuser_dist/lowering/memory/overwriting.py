"""When a kernel may write a result over an operand. Donation and reuse both go by this rule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fuser_dist.codegen.segment import Segment
from fuser_dist.plan.buffers import Buffer, Place
from fuser_dist.plan.steps import Kernel, Start

Work = Kernel | Start


def may_overwrite(step: Work, old: Buffer, new: Buffer) -> bool:
    """Whether `step` still works if `old`, which it reads, and `new`, which it writes, are one.

    It does if each element is read only by the iteration that then writes the same address, as in
    `x + 1` and `softmax(x)`, but not in `x + x.T`. A greedy kernel never qualifies: a sort or a
    scatter writes elsewhere than it reads. The caller makes sure that no later step needs `old`.
    """
    if isinstance(step, Kernel) and step.call and (operand := step.call.overwrites) is not None:
        read, write = step.reads[operand], step.writes[0]
        only = [p for p in step.places if p.buffer in (old, new)] == [read, write]
        return only and _same_addresses(read, write)
    work = step.work if isinstance(step, Kernel) else None
    if not isinstance(work, Segment) or work.scheduler == "greedy":
        return False
    reads = [(t, p) for t, p in zip(work.inputs, step.reads, strict=True) if p.buffer is old]
    writes = [place for place in step.writes if place.buffer is new]
    if len(reads) != 1 or len(writes) != 1:
        return False
    (tensor, read), write = reads[0], writes[0]
    one_for_each_iteration = tensor.size == math.prod(write.layout.shape) == work.frame.size
    return one_for_each_iteration and tensor in work.in_step and _same_addresses(read, write)


def _same_addresses(a: Place, b: Place) -> bool:
    """Whether their elements, counted in row-major order, lie at the same bytes of a buffer."""
    if a.dtype.itemsize != b.dtype.itemsize or a.layout.offset != b.layout.offset:
        return False
    reshaped = b.layout.reshape(a.layout.shape)
    return reshaped is not None and reshaped.walks_like(a.layout)


def with_buffers(steps: Sequence[Work], moved: Mapping[Buffer, Buffer]) -> list[Work]:
    """The steps, with each buffer in `moved` replaced by the one that it maps to."""

    def move(places: Sequence[Place]) -> tuple[Place, ...]:
        return tuple(
            [p._replace(buffer=moved[p.buffer]) if p.buffer in moved else p for p in places]
        )

    return [replace(step, reads=move(step.reads), writes=move(step.writes)) for step in steps]
