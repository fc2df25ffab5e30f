"""`Join`: tensors laid end to end for free, because their producers write them there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fuser_dist.ir.nodes import Kind, Node, Op, Tensor, Type
from fuser_dist.lowering.memory.donation import copy_kernel
from fuser_dist.ops.tensor_view import TensorView, apply
from fuser_dist.plan.buffers import Buffer, Place, Role
from fuser_dist.plan.steps import Kernel, Start

_ALIGNMENT = 16  # bytes, which libraries may count on


@dataclass(frozen=True)
class Join(Op):
    """Concatenates along the first axis. As for a library call, all parts lie in memory."""

    kind = Kind.LIBRARY

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        first = inputs[0]
        return [((sum(part.shape[0] for part in inputs), *first.shape[1:]), first.dtype)]


def join(parts: Sequence[TensorView]) -> TensorView:
    kept = [part for part in parts if part.shape[0]] or parts[:1]
    return apply(Join(), *kept) if kept[1:] else kept[0]


def dissolve_joins(steps: Sequence[Kernel | Start]) -> list[Kernel | Start]:
    """Moves each part's buffer into the whole. A part that cannot move is copied."""
    of_libraries = {
        place.buffer
        for step in steps
        if isinstance(step, Kernel) and isinstance(step.work, Node) and not _is_join(step)
        for place in step.places
    }
    hosts: dict[Buffer, tuple[Buffer, int]] = {}  # and the element at which the guest starts
    result: list[Kernel | Start] = []
    for step in steps:
        if not _is_join(step):
            result.append(step)
            continue
        (whole,), row = step.writes, 0
        for part in step.reads:
            slot = whole._replace(layout=whole.layout.narrow(0, row, part.layout.shape[0]))
            row += part.layout.shape[0]
            buffer, size = part.buffer, part.dtype.itemsize
            fills = part.layout.span == (0, buffer.nbytes // size)
            aligned = buffer not in of_libraries or slot.layout.offset * size % _ALIGNMENT == 0
            if buffer.role is Role.TEMPORARY and fills and aligned and buffer not in hosts:
                hosts[buffer] = whole.buffer, slot.layout.offset
                if buffer in of_libraries:
                    of_libraries.add(whole.buffer)
            else:
                result.append(copy_kernel(part, slot, step.line))

    def moved(place: Place) -> Place:
        while place.buffer in hosts:
            host, offset = hosts[place.buffer]
            layout = place.layout._replace(offset=place.layout.offset + offset)
            place = Place(host, layout, place.dtype)
        return place

    if not hosts:
        return result
    return [
        replace(step, reads=tuple(map(moved, step.reads)), writes=tuple(map(moved, step.writes)))
        for step in result
    ]


def _is_join(step: Kernel | Start) -> bool:
    return isinstance(step, Kernel) and isinstance(step.nodes[0].op, Join)
