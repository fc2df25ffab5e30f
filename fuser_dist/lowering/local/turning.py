"""Transposes an operand ahead of a kernel that would read it across memory.

A scan, a sort or a normalization has no tile in which to turn its rows. In `cumsum(x.T, 1)` it
would use one element of each memory sector that it reads, which costs far more than a copy does.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fuser_dist.codegen.patterns import everywhere, operand_patterns
from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.fusion import Fusion, current_builder, emit, rewrite
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.lowering.local.layouts import BARRIERS, Arrangement
from fuser_dist.ops.boundary import KernelEnd
from fuser_dist.plan.buffers import Place

_LEAST_SIZE = 1 << 20  # elements
_SHORTEST_ROW = 64  # a warp that has several shorter rows uses its sectors well enough
_SHORTEST_AXIS = 8


@dataclass(frozen=True)
class Turned(KernelEnd):
    """Its operand, stored with `axis` contiguous."""

    axis: int

    def layout(self, shape: Shape) -> Layout | None:
        return Layout.dense(shape, sorted(range(len(shape)), key=lambda i: i == self.axis))


def turn_operands(arrangement: Arrangement, work: Sequence[Segment | Node]) -> Fusion | None:
    """The program that was arranged, with those copies. None if it needs none."""
    wanted: dict[tuple[Node | None, Tensor], int] = {
        (node, tensor): axis
        for segment in work
        if isinstance(segment, Segment) and _holds_rows(segment)
        for node, tensor, axis in _crossed_reads(segment, arrangement.places)
    }
    if not wanted:
        return None
    copies: dict[tuple[Tensor, int], Tensor] = {}

    def turned(tensor: Tensor, axis: int) -> Tensor:
        if (tensor, axis) not in copies:
            # The copy must not join the kernel that makes its operand, or that would write across.
            is_generated = tensor.node is not None and tensor.node.op.kind not in BARRIERS
            stored = emit(KernelEnd(), tensor) if is_generated else tensor
            copies[tensor, axis] = emit(Turned(axis), stored)
        return copies[tensor, axis]

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        reader = arrangement.new[node.outputs[0]].node if node.outputs else None
        axes = [wanted.get((reader, arrangement.new[tensor])) for tensor in node.inputs]
        pairs = zip(inputs, axes, strict=True)
        operands = [tensor if axis is None else turned(tensor, axis) for tensor, axis in pairs]
        return current_builder().copy(node, operands)

    return rewrite(arrangement.old, visit)


def _holds_rows(segment: Segment) -> bool:
    return (
        segment.scheduler in ("greedy", "normalization")
        and segment.frame.size >= _LEAST_SIZE
        and segment.frame.columns >= _SHORTEST_ROW
        and not any(node.op.hand_schedule for node in segment.roots)
    )


def _fastest(tensor: Tensor, places: Mapping[Tensor, Place]) -> int | None:
    """The contiguous axis, if it is long enough to matter."""
    layout = places[tensor].layout if tensor in places else Layout.dense(tensor.shape)
    axes = enumerate(zip(layout.shape, layout.strides, strict=True))
    return next((i for i, (n, step) in axes if abs(step) == 1 and n >= _SHORTEST_AXIS), None)


def _crossed_reads(
    segment: Segment, places: Mapping[Tensor, Place]
) -> Iterator[tuple[Node, Tensor, int]]:
    """Follows the first output's contiguous axis back to the inputs that have another. It gives
    each with a node that reads it, and with that axis."""
    first = next((t for t in segment.outputs if t.size == segment.frame.size), None)
    if first is None or (start := _fastest(first, places)) is None:
        return
    axes = {first: start}
    for node in reversed(segment.nodes):
        axis = next((axes[tensor] for tensor in node.outputs if tensor in axes), None)
        if axis is None:
            continue
        if order := node.op.permutation:
            operands, axis = list(node.inputs), order[axis]
        else:
            operands = _in_step(node)
        for tensor in operands:
            axes.setdefault(tensor, axis)
            if tensor in segment.inputs and _fastest(tensor, places) not in (None, axis):
                yield node, tensor, axis


def _in_step(node: Node) -> list[Tensor]:
    """The operands that have the result's axes."""
    result = node.outputs[0]
    has_rows = node.op.kind is Kind.CONSTRAINED and not node.op.scatters
    pairs = zip(node.inputs, operand_patterns(node.rule), strict=True)
    full = everywhere(result.size)
    return [t for t, own in pairs if t.shape == result.shape and (has_rows or own == full)]
