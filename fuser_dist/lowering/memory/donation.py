"""Lets results overwrite the donated arguments that they match."""

from collections.abc import Mapping, Sequence

from fuser_dist.codegen.patterns import everywhere
from fuser_dist.codegen.segment import Frame, Level, Segment
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Node, Scope, Tensor
from fuser_dist.lowering.memory.reuse import with_buffers
from fuser_dist.ops.pointwise import Copy
from fuser_dist.plan.buffers import Buffer, Place, Role
from fuser_dist.plan.steps import Kernel, Start


def can_overwrite(layout: Layout) -> bool:
    """Whether every element has an address of its own, above the first one's."""
    reach = 1
    for stride, extent in sorted(zip(layout.strides, layout.shape, strict=True)):
        if extent > 1 and stride < reach:
            return False
        reach += (extent - 1) * stride
    return 0 not in layout.shape


def overwrite_donated(
    steps: Sequence[Kernel | Start], pairs: Mapping[Place, Place]
) -> list[Kernel | Start]:
    """`pairs` maps results to arguments of the same layout. A result is written straight into its
    argument if the old values are dead by then, and is copied there at the end if not."""
    first_write: dict[Buffer, int] = {}
    last_read: dict[Buffer, int] = {}
    for i, step in enumerate(steps):
        last_read.update(dict.fromkeys((place.buffer for place in step.reads), i))
        for place in step.writes:
            first_write.setdefault(place.buffer, i)

    moved: dict[Buffer, Buffer] = {}
    copies = []
    for result, argument in pairs.items():
        written, read = first_write[result.buffer], last_read.get(argument.buffer, -1)
        writer = steps[written]
        # A transfer writes at any time after its start, which is safe for all that came before.
        if read < written or (read == written and _reads_in_step(writer, argument, result)):
            moved[result.buffer] = argument.buffer
        else:
            result.buffer.role = Role.TEMPORARY
            copies.append(copy_kernel(result, argument, writer.line))
    return [*with_buffers(steps, moved), *copies]


def _reads_in_step(step: Kernel | Start, argument: Place, result: Place) -> bool:
    """Whether each thread reads just the elements that it then overwrites."""
    work = step.work if isinstance(step, Kernel) else None
    if not isinstance(work, Segment) or work.scheduler != "pointwise":
        return False
    reads = [t for t, p in zip(work.inputs, step.reads, strict=True) if p.buffer is argument.buffer]
    writes = [place.layout for place in step.writes if place.buffer is result.buffer]
    flat = [
        layout.reshape(argument.layout.shape)
        for layout in writes
        if layout.span == argument.layout.span
    ]
    same = (
        len(flat) == len(writes) == 1
        and flat[0] is not None
        and flat[0].walks_like(argument.layout)
    )
    return same and work.in_step.issuperset(reads)


def copy_kernel(source: Place, target: Place, line: str) -> Kernel:
    tensor = Tensor(source.layout.shape, source.dtype)
    node = Node(Copy(), (tensor,), line, Scope(), [(tensor.shape, tensor.dtype)])
    frame = Frame(everywhere(tensor.size), (Level.ELEMENT,))
    segment = Segment(
        "pointwise", frame, (node,), (node,), (tensor,), node.outputs, frozenset(), ()
    )
    return Kernel("pointwise", segment, (source,), (target,))
