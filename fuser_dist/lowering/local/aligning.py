"""Pads a product's matrices with zeros, so that their lines start and end on 16-byte boundaries.

For any other line, as with a vocabulary of 50257, cuBLASLt takes kernels that are up to eight
times slower. Gaps between the lines are not enough: it goes by their length too.
"""

import math
from collections.abc import Collection, Sequence

from fuser_dist import ops
from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.dtypes import HALVES
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.fusion import Fusion, rewrite
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.ir.library import product_seconds
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Rates, Target
from fuser_dist.lowering.local.gemm import Gemm, storage
from fuser_dist.lowering.local.joins import Join
from fuser_dist.lowering.local.layouts import Arrangement
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.quantizing import trimmed
from fuser_dist.ops.tensor_view import TensorView, apply
from fuser_dist.plan.buffers import Buffer, Place, Role

# The slow kernels work on whole tiles, and take another launch's time to start. Their arithmetic
# and their traffic take so many times longer, on boundaries of 2 bytes and on wider ones.
_SLOW_TILE = 64
_SLOWDOWNS = (10.0, 3.0), (4.0, 1.7)
# Passes over a matrix that padding costs: a copy, or else narrower vectors in the kernel beside it.
_COPY_PASSES, _TEMPORARY_PASSES = 2.4, 0.6
_LEAST_GAIN = 1.1


def align_products(
    arrangement: Arrangement, work: Sequence[Segment | Node], target: Target
) -> Fusion | None:
    """The program that was arranged, with padding for the products that gain by it, if any do."""
    calls = [node for node in work if isinstance(node, Node)]
    unaligned = {node: own for node in calls if (own := _unaligned(node, arrangement))}
    if not unaligned:
        return None
    transfers = [node for node in calls if node.op.kind is Kind.COLLECTIVE]
    places = (arrangement.place_of(t) for node in transfers for t in node.inputs + node.outputs)
    travelling = {place.buffer for place in places if place}
    chosen = {
        node.outputs[0]: matrices
        for node, matrices in unaligned.items()
        if _gains(matrices, travelling, target.rates)
    }
    stored: dict[tuple[Place, Shape], TensorView] = {}  # so that products share a padded matrix

    def operand(x: TensorView, place: Place, shape: Shape) -> TensorView:
        if not _must_move(place, shape):
            return x
        if not _is_row_major(place):
            turned = place._replace(layout=place.layout.permute((0, 2, 1)))
            return operand(x.mT, turned, (shape[0], shape[2], shape[1])).mT
        whole = *shape[:2], _rounded(shape[2])
        # Reshaping gives an axis of extent 1 the same stride in every view.
        key = place._replace(layout=place.layout.reshape(x.shape) or place.layout), whole
        if key not in stored:
            stored[key] = _with_zeros(x, whole)
        return trimmed(stored[key], shape)

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        matrices = isinstance(node.op, Gemm) and chosen.get(arrangement.new[node.outputs[0]])
        if not matrices:
            return None
        a, b = map(operand, map(TensorView, inputs[:2]), matrices, _padded_shapes(*matrices))
        product = apply(node.op, a, b, *map(TensorView, inputs[2:]))
        return [trimmed(product, node.outputs[0].shape).tensor]

    return rewrite(arrangement.old, visit) if chosen else None


def _unaligned(node: Node, arrangement: Arrangement) -> list[Place] | None:
    """Where both operands and the result lie, if some are unaligned and padding would mend it."""
    op = node.op
    if not isinstance(op, Gemm) or op.bias or op.gelu or node.inputs[0].dtype not in HALVES:
        return None
    tensors = *node.inputs[:2], node.outputs[0]
    a, b, result = (arrangement.place_of(t) or arrangement.ensure_place(t) for t in tensors)
    if min(map(_boundary, (a, b, result))) == VECTOR_BYTES:
        return None
    # A result stays where it is unless it grows, and a total that is added to cannot grow.
    can_move = op.adds is None and _padded_shapes(a, b, result)[2] != result.layout.shape
    return [a, b, result] if can_move or _boundary(result) == VECTOR_BYTES else None


def _padded_shapes(a: Place, b: Place, result: Place) -> list[Shape]:
    """Of the three, as the product sees them. A result that is padded lies row by row."""
    batch, rows, terms = a.layout.shape
    columns = b.layout.shape[2]
    if _is_row_major(a) or not _is_row_major(b):
        terms = _rounded(terms)
    if _boundary(result) < VECTOR_BYTES:
        rows, columns = rows if _is_row_major(result) else _rounded(rows), _rounded(columns)
    return [(batch, rows, terms), (batch, terms, columns), (batch, rows, columns)]


def _gains(places: Sequence[Place], travelling: Collection[Buffer], rates: Rates) -> bool:
    a, b, result = places
    batch, *extents = *a.layout.shape, b.layout.shape[2]
    memory = sum(place.nbytes for place in places) / rates.memory_bytes

    def arithmetic(tile: int) -> float:
        count = batch * math.prod(_rounded(extent, tile) for extent in extents)
        return product_seconds(count, a.dtype, rates)

    padded = max(arithmetic(1), memory)
    for place, shape in zip(places, _padded_shapes(*places), strict=True):
        if _must_move(place, shape):
            is_copied = place.buffer.role is not Role.TEMPORARY or place.buffer in travelling
            passes = _COPY_PASSES if is_copied else _TEMPORARY_PASSES
            launches = is_copied + (place is not result)  # an operand's zeros take one
            padded += passes * place.nbytes / rates.memory_bytes + launches * rates.kernel_seconds
    of_arithmetic, of_memory = _SLOWDOWNS[min(map(_boundary, places)) > 2]
    slow = max(of_arithmetic * arithmetic(_SLOW_TILE), of_memory * memory)
    return _LEAST_GAIN * padded < slow + rates.kernel_seconds


def _must_move(place: Place, shape: Shape) -> bool:
    return _boundary(place) < VECTOR_BYTES or shape != place.layout.shape


def _with_zeros(x: TensorView, shape: Shape) -> TensorView:
    """In memory of that shape. The kernel that makes `x` writes it there, if there is one."""
    for axis in (2, 1) if shape[1] > x.shape[1] else (2,):
        zeros = ops.zeros(replaced(x.shape, axis, shape[axis] - x.shape[axis]), x.dtype)
        x = apply(Join(axis), x, *[zeros] * bool(zeros.size))
    return x


def _is_row_major(place: Place) -> bool:
    return storage(place)[0]


def _boundary(place: Place) -> int:
    """In bytes, on which all its lines start and end."""
    layout, itemsize = place.layout, place.dtype.itemsize
    length = layout.shape[2 if _is_row_major(place) else 1]
    return math.gcd(layout.boundary(itemsize), length * itemsize)


def _rounded(extent: int, multiple: int = VECTOR_BYTES // 2) -> int:
    return extent + -extent % multiple
