"""Lets results overwrite the donated arguments that they match."""

from collections.abc import Mapping, Sequence

from fuser_dist.codegen.patterns import everywhere
from fuser_dist.codegen.segment import Frame, Level, Segment
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Node, Scope, Tensor
from fuser_dist.lowering.memory.overwriting import may_overwrite, with_buffers
from fuser_dist.ops.pointwise import Copy
from fuser_dist.plan.buffers import Buffer, Place, Role
from fuser_dist.plan.steps import Kernel, Start


def has_own_addresses(layout: Layout) -> bool:
    """Whether no two elements share an address and no stride is negative, as a result needs."""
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
        # A transfer may write at any time after its start, so it too must follow the last read.
        in_place = read == written and may_overwrite(writer, argument.buffer, result.buffer)
        if read < written or in_place:
            moved[result.buffer] = argument.buffer
        else:
            result.buffer.role = Role.TEMPORARY
            copies.append(_copy_kernel(result, argument, writer.line))
    return [*with_buffers(steps, moved), *copies]


def _copy_kernel(source: Place, target: Place, line: str) -> Kernel:
    tensor = Tensor(source.layout.shape, source.dtype)
    node = Node(Copy(), (tensor,), line, Scope(), [(tensor.shape, tensor.dtype)])
    frame = Frame(everywhere(tensor.size), (Level.ELEMENT,))
    segment = Segment(
        "pointwise", frame, (node,), (node,), (tensor,), node.outputs, frozenset(), ()
    )
    return Kernel("pointwise", segment, (source,), (target,))
