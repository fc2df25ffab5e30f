"""Rounds a tensor to e4m3 in blocks, each with a scale from its largest magnitude.

Blocks lie at global positions, so the result is the same on any mesh. Where every rank owns whole
blocks, one kernel finds the scales and rounds. Where a block is shared, its owners first agree on
its largest magnitude, and that is all that they exchange.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser_dist import ops
from fuser_dist.ir.dtypes import E4M3, FLOAT32, HALVES, LARGEST_E4M3, DType
from fuser_dist.ir.factors import Dim, Dims, Factor, Rule, Shape, dims
from fuser_dist.ir.nodes import Kind, Node, Op, Shard, Tensor, Type
from fuser_dist.mesh.cuts import block_cuts, positions
from fuser_dist.ops.creation import iota, table
from fuser_dist.ops.indexing import gather
from fuser_dist.ops.slicing import narrow, pad_axis
from fuser_dist.ops.tensor_view import TensorView, apply, apply_all

BLOCK = 128
LANES = 8  # the kernel takes matrices whose sides are multiples of this
# scales.cuh has the same two numbers. The least scale keeps its reciprocal finite.
_PER_STEP, _LEAST_SCALE = np.float32(1) / np.float32(LARGEST_E4M3), 2.0**-126


def scale_dims(factors: Sequence[Factor], sides: Shape) -> Dims:
    """The axes of the scales of a tensor with these factors, whose last ones come in blocks."""
    blocks = (1,) * (len(factors) - len(sides)) + sides
    return tuple(Dim((factor,), block=n) for factor, n in zip(factors, blocks, strict=True))


def spread(scales: np.ndarray, sides: Shape, shape: Shape) -> np.ndarray:
    """Each element's entry of an array that has one for each block."""
    rows, columns = (np.arange(n) // side for n, side in zip(shape[-2:], sides, strict=True))
    return scales[..., rows[:, None], columns]


@dataclass(frozen=True)
class Blockwise(Op):
    """An op on matrices, for a product that sums over their axis `summed`, which is -1 or -2.

    A block is a run along that axis, or if `square` it is as long on the other axis too.
    """

    summed: int
    square: bool

    @property
    def sides(self) -> Shape:
        return tuple(BLOCK if self.square or axis == self.summed else 1 for axis in (-2, -1))

    def counts(self, shape: Shape) -> Shape:
        """The shape of the scales."""
        return (*shape[:-2], *(-(-n // s) for n, s in zip(shape[-2:], self.sides, strict=True)))

    def axes(self, shape: Shape) -> tuple[Dims, Dims]:
        """Those of the matrices and of their scales, for a rule."""
        return dims(*range(len(shape))), scale_dims(range(len(shape)), self.sides)

    def blocked_axes(self, ndim: int) -> list[int]:
        return [axis for axis, side in enumerate(self.sides, ndim - 2) if side > 1]

    def for_elements(self, shard: Shard, scales: TensorView) -> TensorView:
        """The scale of each element that this rank has of the first operand."""
        for axis in self.blocked_axes(scales.ndim):
            scales = gather(scales, block_numbers(shard, 0, axis), axis)
        return scales


def shares_blocks(shard: Shard, operand: int, axis: int) -> bool:
    """Whether some block has several owners. If so, each rank has the scales of the whole axis."""
    placed = shard.node.inputs[operand].placed
    return block_cuts(placed.shape[axis], placed.cuts[axis], BLOCK) is None


def block_numbers(shard: Shard, operand: int, axis: int) -> TensorView:
    """For each position that this rank owns of an axis, which of its scales belongs to it."""
    placed = shard.node.inputs[operand].placed
    if shares_blocks(shard, operand, axis):
        owned = positions(shard.operand_blocks(operand, axis))
        return table(owned // BLOCK, axis, len(placed.shape))
    return iota(placed.local_shape(shard.rank), axis) // BLOCK


def in_whole_blocks(x: TensorView, axis: int, owned: np.ndarray) -> tuple[TensorView, np.ndarray]:
    """`x`, the `owned` part of an axis, filled up to whole blocks; and their numbers."""
    places = positions(owned)
    touched, which = np.unique(places // BLOCK, return_inverse=True)
    if len(owned) == 1:
        return pad_axis(x, axis, int(owned[0, 0] % BLOCK), int(-owned[0, 1] % BLOCK)), touched
    slots = np.full(len(touched) * BLOCK, -1)
    slots[which * BLOCK + places % BLOCK] = np.arange(len(places))
    return gather(x, table(slots, axis, x.ndim), axis), touched


def padded(x: TensorView, *multiples: int) -> TensorView:
    """With zeros after its last axes, up to these multiples."""
    for axis, multiple in enumerate(multiples, x.ndim - len(multiples)):
        x = pad_axis(x, axis, 0, -x.shape[axis] % multiple)
    return x


def trimmed(x: TensorView, shape: Shape) -> TensorView:
    for axis, extent in enumerate(shape):
        x = narrow(x, axis, 0, extent)
    return x


@dataclass(frozen=True)
class BlockMaxima(Blockwise):
    """The largest magnitude in each block."""

    kind = Kind.REDUCTION

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(self.counts(inputs[0].shape), FLOAT32)]

    def rule(self, *shapes: Shape) -> Rule:
        (shape,), (elements, blocks) = shapes, self.axes(shapes[0])
        combined = frozenset[Factor](self.blocked_axes(len(shape)))
        return Rule(
            (elements,), (blocks,), dict(enumerate(shape)), combined=combined, combine="max"
        )

    def numpy(self, *arrays: np.ndarray) -> Any:
        sizes = np.abs(arrays[0])
        for axis in self.blocked_axes(sizes.ndim):
            sizes = np.maximum.reduceat(sizes, np.arange(0, sizes.shape[axis], BLOCK), axis)
        return sizes

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        sizes = ops.abs(ops.astype(TensorView(inputs[0]), FLOAT32))
        for axis in self.blocked_axes(sizes.ndim)[::-1]:
            sizes, touched = in_whole_blocks(sizes, axis, shard.operand_blocks(0, axis))
            shape = sizes.shape
            sizes = ops.reshape(sizes, (*shape[:axis], len(touched), BLOCK, *shape[axis + 1 :]))
            sizes = ops.max(sizes, axis + 1)
            if shares_blocks(shard, 0, axis):
                slots = np.full(shard.shape[axis], -1)
                slots[touched] = np.arange(len(touched))
                sizes = gather(sizes, table(slots, axis, sizes.ndim), axis)
        return [sizes.tensor]


@dataclass(frozen=True)
class Quantize(Blockwise):
    """Matrices in e4m3, and the float32 scale by which each block is to be multiplied.

    The second operand has the blocks' maxima. A rank with whole blocks drops it, and the op then
    goes to the `quantize` scheduler.
    """

    kind = Kind.REDUCTION
    fills_empty = True

    @property
    def exact(self) -> bool:
        return True

    @property
    def scaled_block(self) -> Shape:
        return self.sides

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(inputs[0].shape, E4M3), (self.counts(inputs[0].shape), FLOAT32)]

    def rule(self, *shapes: Shape) -> Rule:
        both = self.axes(shapes[0])
        return Rule(both[: len(shapes)], both, dict(enumerate(shapes[0])), priority=(0,))

    def iteration(self, node: Node) -> tuple[Shape, tuple[int, ...]]:
        shape = node.inputs[0].shape
        return shape, tuple(self.blocked_axes(len(shape)))

    def numpy(self, *arrays: np.ndarray) -> Any:
        x, *given = arrays
        maxima = given[0] if given else BlockMaxima(self.summed, self.square).numpy(x)
        scales = np.maximum(maxima * _PER_STEP, np.float32(_LEAST_SCALE))
        steps = x * spread(1 / scales, self.sides, x.shape)
        return steps.astype(E4M3), scales

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        x, maxima = map(TensorView, inputs)
        if x.size and not any(shares_blocks(shard, 0, a) for a in self.blocked_axes(x.ndim)):
            codes, scales = apply_all(self, padded(x, LANES, LANES))
            return [trimmed(codes, x.shape).tensor, trimmed(scales, maxima.shape).tensor]
        scales = ops.maximum(maxima * float(_PER_STEP), _LEAST_SCALE)
        if not x.size:
            return [ops.zeros(x.shape, E4M3).tensor, scales.tensor]
        steps = ops.astype(x, FLOAT32) * self.for_elements(shard, 1 / scales)
        return [ops.astype(steps, E4M3).tensor, scales.tensor]


@dataclass(frozen=True)
class Dequantize(Blockwise):
    """The values that the results of `Quantize` stand for.

    As a constrained op it never works on `Stored` shards, which are thus gathered in 8 bits.
    """

    kind = Kind.CONSTRAINED
    dtype: DType

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(inputs[0].shape, self.dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        both = self.axes(shapes[0])
        return Rule(both, both[:1], dict(enumerate(shapes[0])), priority=(0,))

    def numpy(self, *arrays: np.ndarray) -> Any:
        return arrays[0] * spread(arrays[1], self.sides, arrays[0].shape)

    def local(self, shard: Shard, *inputs: Tensor) -> Sequence[Tensor]:
        codes, scales = map(TensorView, inputs)
        return [ops.astype(codes * self.for_elements(shard, scales), self.dtype).tensor]


def quantize(x: TensorView, summed: int, square: bool) -> Sequence[TensorView]:
    """The codes and the scales of matrices that a product sums along the axis `summed`."""
    x = x if x.dtype in HALVES else ops.astype(x, FLOAT32)
    return apply_all(Quantize(summed, square), x, apply(BlockMaxima(summed, square), x))
