"""Parts a kernel that would go through memory in two orders at once.

A sort or a normalization has no tile in which to turn its rows. In `softmax(x.T, 1)` it would use
one element of each memory sector that it reads, which costs far more than another pass does.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fuser_dist.codegen.schedulers import scan
from fuser_dist.codegen.schedulers.row_program import SHORT_CROSSED
from fuser_dist.codegen.segment import Level, Segment
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.fusion import Fusion, current_builder, emit, rewrite
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Target
from fuser_dist.lowering.local.layouts import BARRIERS, Arrangement
from fuser_dist.lowering.local.roots import has_axes_of
from fuser_dist.ops.boundary import KernelEnd
from fuser_dist.plan.buffers import Place

_LEAST_SIZE = 7936  # elements for each multiprocessor
_SHORTEST_SORTED = 64  # a warp that has several shorter rows uses its sectors well enough
_SHORTEST_AXIS = 4
_SHORTEST_LINE = 1024  # blocks that run at once cover the whole of a shorter one
_CACHED = 128 << 10  # bytes for each multiprocessor that stay in the L2 cache in any order

Places = Mapping[Tensor, Place]


@dataclass(frozen=True)
class Turned(KernelEnd):
    """Its operand, stored with `axis` contiguous."""

    axis: int

    def layout(self, shape: Shape) -> Layout | None:
        return Layout.dense(shape, sorted(range(len(shape)), key=lambda i: i == self.axis))


def end_look_ups(
    arrangement: Arrangement, work: Sequence[Segment | Node], target: Target
) -> Fusion | None:
    """The program that was arranged, with a kernel of its own for each look-up within lines of
    memory whose reader would not keep those lines in the cache. None if it has none."""
    ended = {
        node.outputs[0]
        for segment in _with_rows(work, target)
        for node in _scattered_look_ups(segment, arrangement.places, target)
    }
    return _parted(arrangement, ended, {})


def turn_operands(
    arrangement: Arrangement, work: Sequence[Segment | Node], target: Target
) -> Fusion | None:
    """The program that was arranged, with a transposing kernel beside each one that would read in
    another order than it writes. None if it needs none. A lone scan turns its own tiles."""
    ended: set[Tensor] = set()
    turned: dict[tuple[Node | None, Tensor], int] = {}
    for segment in _with_rows(work, target):
        shortest = _SHORTEST_SORTED if segment.scheduler == "greedy" else SHORT_CROSSED + 1
        first = next((t for t in segment.outputs if t.size == segment.frame.size), None)
        if first is None or segment.frame.columns < shortest or scan.takes(segment):
            continue
        crossed = {
            (node, tensor): axis
            for node, tensor, axis in _reads(segment, first, _fastest(first, arrangement.places))
            if tensor in segment.inputs and _fastest(tensor, arrangement.places) not in (None, axis)
        }
        if crossed and (last := _last_before_turning(segment, first)):
            ended.add(last)
        else:
            turned.update(crossed.items())
    return _parted(arrangement, ended, turned)


def _last_before_turning(segment: Segment, first: Tensor) -> Tensor | None:
    """Where the kernel can end, so that a part which it needs anyway does the transposing."""
    if segment.scheduler == "reduction":
        return first
    levels = segment.frame.levels
    if segment.scheduler == "normalization" and set(levels[:-1]) == {Level.ROW}:
        return segment.roots[-2].outputs[0] if levels[-1] is Level.ELEMENT else None
    return None


def _parted(
    arrangement: Arrangement,
    ended: Collection[Tensor],
    turned: Mapping[tuple[Node | None, Tensor], int],
) -> Fusion | None:
    """`turned` has the contiguous axis with which a node should find an operand."""
    if not ended and not turned:
        return None
    copies: dict[tuple[Tensor, int], Tensor] = {}

    def copy_of(tensor: Tensor, axis: int) -> Tensor:
        if (tensor, axis) not in copies:
            # The copy must not join the kernel that makes its operand, or that would write across.
            is_generated = tensor.node is not None and tensor.node.op.kind not in BARRIERS
            stored = emit(KernelEnd(), tensor) if is_generated else tensor
            copies[tensor, axis] = emit(Turned(axis), stored)
        return copies[tensor, axis]

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        reader = arrangement.new[node.outputs[0]].node if node.outputs else None
        axes = [turned.get((reader, arrangement.new[tensor])) for tensor in node.inputs]
        pairs = zip(inputs, axes, strict=True)
        operands = [tensor if axis is None else copy_of(tensor, axis) for tensor, axis in pairs]
        results = zip(node.outputs, current_builder().copy(node, operands), strict=True)
        return [emit(KernelEnd(), t) if arrangement.new[old] in ended else t for old, t in results]

    return rewrite(arrangement.old, visit)


def _with_rows(work: Sequence[Segment | Node], target: Target) -> Iterator[Segment]:
    for segment in work:
        if (
            isinstance(segment, Segment)
            and segment.scheduler in ("greedy", "normalization", "reduction")
            and segment.frame.size >= _LEAST_SIZE * target.multiprocessors
            and not any(node.op.hand_schedule or node.op.scatters for node in segment.roots)
        ):
            yield segment


def _fastest(tensor: Tensor, places: Places) -> int | None:
    """The contiguous axis, if it is long enough to matter."""
    layout = places[tensor].layout if tensor in places else Layout.dense(tensor.shape)
    axis = layout.contiguous_axis
    return axis if axis is not None and layout.shape[axis] >= _SHORTEST_AXIS else None


def _reads(segment: Segment, start: Tensor, axis: int | None) -> Iterator[tuple[Node, Tensor, int]]:
    """Follows an axis of `start` back through the segment. It gives the nodes on the way, each
    with an operand that is about as large as its result, and with that operand's axis."""
    axes = {start: axis}
    for node in reversed(segment.nodes):
        axis = next((axes[tensor] for tensor in node.outputs if tensor in axes), None)
        if axis is None:
            continue
        axis = order[axis] if (order := node.op.permutation) else axis
        for tensor in node.inputs:
            if has_axes_of(node, tensor):
                axes.setdefault(tensor, axis)
                yield node, tensor, axis


def _scattered_look_ups(segment: Segment, places: Places, target: Target) -> Iterator[Node]:
    """In `sum(x[:, ids], 0)`, a block would take a few elements of each line of `x`, and the rest
    of their sectors would have left the cache before other blocks come for it. A walk along the
    lines fares no better if the lines that all blocks work on at once do not fit in the cache.
    A normalization spreads a long line over many blocks, so it works on few at once."""
    cached = _CACHED * target.multiprocessors
    longest = math.inf if segment.scheduler == "normalization" else _CACHED
    for root in segment.roots:
        along = root.op.iteration(root)[1]
        if root.op.kind is Kind.POINTWISE or len(along) != 1:
            continue
        for node, table, axis in _reads(segment, root.inputs[0], along[0]):
            line = node.op.indexed_axis
            if line is None or table is not node.inputs[0]:
                continue
            if axis == line and table.shape[line] * table.dtype.itemsize <= longest:
                continue
            sources = [(table, line), *((t, own) for _, t, own in _reads(segment, table, line))]
            if min(t.shape[line] for t in node.inputs) >= _SHORTEST_LINE and any(
                t in segment.inputs and t.nbytes > cached and _fastest(t, places) == own
                for t, own in sources
            ):
                yield node
