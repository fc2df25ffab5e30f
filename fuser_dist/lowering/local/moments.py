"""Finds a variance in one pass over its operand, where two would be dear.

`sum((x - m)**2)` must wait for the mean `m`. But it equals `sum(x*x) + m * (n*m - 2 * sum(x))`, and
those sums need nothing. In float64, their cancellation costs no more than rounding `m` to float32.
"""

from collections.abc import Iterator, Sequence

from fuser_dist import ops
from fuser_dist.codegen.acceptance import LONG_ROW, LONG_STRIDED_ROW
from fuser_dist.codegen.segment import Level, Segment
from fuser_dist.ir.dtypes import FLOAT32, FLOAT64
from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.nodes import Node, Op, Tensor
from fuser_dist.ir.target import Target
from fuser_dist.lowering.local.layouts import Arrangement
from fuser_dist.ops.tensor_view import TensorView, apply

_LEAST_SIZE = 1 << 15  # elements for each multiprocessor, in a kernel that has both sums already
_LONGEST_IN_REGISTERS = 8192
_LONGEST_STRIDED = 64


def take_moments_at_once(
    arrangement: Arrangement, work: Sequence[Segment | Node], target: Target
) -> Fusion | None:
    """The program that was arranged, with those sums. None if it has no such variance."""
    if not target.has_fast_float64:
        return None
    homes: dict[Node | None, Segment] = {
        node: segment
        for segment in work
        if isinstance(segment, Segment) and segment.scheduler in ("reduction", "normalization")
        if not any(node.op.hand_schedule for node in segment.roots)
        for node, level in zip(segment.roots, segment.frame.levels, strict=True)
        if level is Level.ROW
    }
    chosen: dict[Node, tuple[Node, Tensor]] = {}
    for total, squares, mean in _variances(arrangement.old):
        first, second = (homes.get(arrangement.new[n.outputs[0]].node) for n in (total, squares))
        if first and second and (first is not second or _is_dear_to_hold(first, target)):
            chosen[squares] = total, mean
    if not chosen:
        return None
    rewriter, totals = Rewriter(arrangement.old), {total for total, _ in chosen.values()}
    moments: dict[Node, list[TensorView]] = {}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node in totals:
            wide = ops.astype(TensorView(inputs[0]), FLOAT64)
            moments[node] = [apply(node.op, terms) for terms in (wide, ops.square(wide))]
            return [ops.astype(moments[node][0], FLOAT32).tensor]
        if node not in chosen:
            return None
        total, mean = chosen[node]
        (first, second), count = moments[total], inputs[0].size // mean.size
        m = ops.astype(TensorView(rewriter.new[mean]), FLOAT64)
        return [ops.astype(ops.maximum(second + m * (count * m - 2 * first), 0), FLOAT32).tensor]

    return rewriter.run(visit)


def _variances(fusion: Fusion) -> Iterator[tuple[Node, Node, Tensor]]:
    """The float32 sum of some `x`, a later one of `(x - m)**2` over the same axes, and that `m`."""
    sums: dict[tuple[Tensor, Op], Node] = {}
    for node in fusion.nodes:
        if not node.op.is_total:
            continue
        (terms,), (result,) = node.inputs, node.outputs
        sums[terms, node.op] = node
        if result.dtype == FLOAT32 and (squared := _operands(terms, "square")):
            x, mean = _operands(squared[0], "subtract") or (terms, terms)
            if mean.shape == result.shape != x.shape == terms.shape and (x, node.op) in sums:
                yield sums[x, node.op], node, mean


def _operands(tensor: Tensor, name: str) -> tuple[Tensor, ...]:
    return tensor.node.inputs if tensor.node and tensor.node.op.name == name else ()


def _is_dear_to_hold(segment: Segment, target: Target) -> bool:
    """A kernel that only reduces is faster if it streams its rows than if it waits with them in
    shared memory. One that stores them too gains only if they do not fit."""
    frame = segment.frame
    is_strided = frame.space[-1][1]
    if any(tensor.size == frame.size for tensor in segment.outputs):
        return frame.columns > (
            LONG_STRIDED_ROW * target.largest_cluster if is_strided else LONG_ROW
        )
    longest = _LONGEST_STRIDED if is_strided else _LONGEST_IN_REGISTERS
    return frame.size >= _LEAST_SIZE * target.multiprocessors and frame.columns > longest
