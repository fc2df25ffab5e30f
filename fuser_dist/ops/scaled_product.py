"""Matrix products in FP8, and their gradients. `docs/precision.md` has the recipe."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fuser_dist import ops
from fuser_dist.errors import ShapeError
from fuser_dist.ir.dtypes import BFLOAT16, FLOAT32, FLOATS, HALVES, DType
from fuser_dist.ir.factors import Factor, Rule, Shape, dims
from fuser_dist.ir.library import LibraryOp, product_seconds
from fuser_dist.ir.nodes import Kind, Op, Shard, Tensor, Type
from fuser_dist.ir.target import Rates
from fuser_dist.ops.creation import iota, table
from fuser_dist.ops.indexing import gather
from fuser_dist.ops.pointwise import Marker, astype, stop_gradient, with_gradient
from fuser_dist.ops.quantizing import (
    BLOCK,
    Dequantize,
    block_numbers,
    in_whole_blocks,
    quantize,
    scale_dims,
    shares_blocks,
    spread,
)
from fuser_dist.ops.shape import broadcast_to, matrix_transpose, permute_dims, reshape
from fuser_dist.ops.tensor_view import TensorView, apply

PRECISIONS = (None, "tf32", "fp8")


def check_precision(precision: Any, dtype: DType) -> None:
    if not isinstance(precision, str | None) or precision not in PRECISIONS:
        raise ShapeError(f"precision must be None, 'tf32' or 'fp8', got {precision!r}")
    if precision and dtype not in FLOATS:
        raise ShapeError(f"precision={precision!r} needs floating operands, got {dtype.name}")


def uses_tf32(precision: str | None, dtype: DType) -> bool:
    """It changes only float32: half precision has no more bits, and float64 has no such mode."""
    return precision == "tf32" and dtype == FLOAT32


@dataclass(frozen=True)
class ScaledProduct(LibraryOp):
    """[..., m, k] by [..., n, k], both in e4m3. Their scales are the third and fourth operands.

    It is cut as `Contract` is. `square` says that `b` has the square blocks of a weight.
    """

    dtype: DType
    square: bool
    gives_weight: bool = False

    @property
    def sides(self) -> tuple[Shape, Shape]:
        """Of a block of each operand."""
        return (1, BLOCK), (BLOCK if self.square else 1, BLOCK)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [((*inputs[0].shape[:-1], inputs[1].shape[-2]), self.dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        batch = range(len(shapes[0]) - 2)
        a: tuple[Factor, ...] = (*batch, "m", "k")
        b: tuple[Factor, ...] = (*batch, "n", "k")
        return Rule(
            (dims(*a), dims(*b), *map(scale_dims, (a, b), self.sides)),
            (dims(*batch, "m", "n"),),
            dict(zip(a + b, shapes[0] + shapes[1], strict=True)),
            combined=frozenset("k"),
            priority=(1, 0),
            kept_first=self.gives_weight,
        )

    def in_float32(self) -> Op:
        return replace(self, dtype=FLOAT32)

    def numpy(self, *arrays: np.ndarray) -> Any:
        a, b = (x * spread(arrays[2 + i], self.sides[i], x.shape) for i, x in enumerate(arrays[:2]))
        return a @ b.swapaxes(-1, -2)

    def composite(self, *inputs: Tensor) -> Sequence[Tensor]:
        """An ordinary product of the rounded values, for GPUs without these block scales."""

        def values(i: int) -> TensorView:
            codes, scales = TensorView(inputs[i]), TensorView(inputs[2 + i])
            for axis, side in enumerate(self.sides[i], codes.ndim - 2):
                scales = gather(scales, iota(codes.shape, axis) // side, axis)
            return astype(codes * scales, BFLOAT16 if self.dtype in HALVES else FLOAT32)

        return [ops.matmul(values(0), matrix_transpose(values(1)), out_dtype=self.dtype).tensor]

    @property
    def is_weight_gradient(self) -> bool:
        return self.gives_weight

    def arithmetic_seconds(self, shapes: Sequence[Shape], dtype: DType, rates: Rates) -> float:
        return product_seconds(math.prod(shapes[0]) * shapes[1][-2], dtype, rates)

    def local(self, shard: Shard, *inputs: Tensor) -> Op | Sequence[Tensor]:
        """Where ranks share blocks, it brings this rank's parts in line with its scales."""
        a, b, of_a, of_b = map(TensorView, inputs)
        op, rows, summed = self, a.ndim - 2, a.ndim - 1
        if self.square and shares_blocks(shard, 1, rows):
            op, of_b = (
                replace(self, square=False),
                gather(of_b, block_numbers(shard, 1, rows), rows),
            )
        if shares_blocks(shard, 0, summed):
            owned = shard.operand_blocks(0, summed)
            (a, touched), (b, _) = (in_whole_blocks(x, summed, owned) for x in (a, b))
            of_a, of_b = (gather(x, table(touched, summed, a.ndim), summed) for x in (of_a, of_b))
        return [apply(op, a, b, of_a, of_b).tensor]


@dataclass(frozen=True)
class _Entry(Marker):
    """Marks an operand as a library's, so that its summed cotangent comes to lie as it does."""

    kind = Kind.LIBRARY


class _Operand(NamedTuple):
    """Matrices, with their codes and scales for a sum along their last axis and along the other.

    Forward needs one pair and backward the other. Both are traced together, so that one kernel
    makes them, and backward keeps one byte for each element. An unused pair is dropped.
    """

    values: TensorView
    along: Sequence[TensorView]
    across: Sequence[TensorView]
    is_weight: bool

    @staticmethod
    def of(x: TensorView, is_weight: bool = False) -> "_Operand":
        return _Operand(x, quantize(x, -1, is_weight), quantize(x, -2, is_weight), is_weight)

    def transposed(self) -> "_Operand":
        along, across = ([*map(matrix_transpose, pair)] for pair in (self.across, self.along))
        return _Operand(matrix_transpose(self.values), along, across, self.is_weight)


def _product(a: _Operand, b: _Operand, dtype: DType, gives_weight: bool = False) -> TensorView:
    """`a @ b.T`."""
    op = ScaledProduct(dtype if dtype in HALVES else FLOAT32, b.is_weight, gives_weight)
    result = astype(apply(op, a.along[0], b.along[0], a.along[1], b.along[1]), dtype)

    def gradient(cotangent: TensorView) -> list[TensorView]:
        g = _Operand.of(cotangent)
        return [
            _product(g, b.transposed(), a.values.dtype),
            _product(g.transposed(), a.transposed(), b.values.dtype, gives_weight=True),
        ]

    return with_gradient(result, [a.values, b.values], gradient)


def contract_in_fp8(
    a: TensorView, b: TensorView, labels: tuple[str, str, str], dtype: DType
) -> TensorView:
    """The contraction over "k". `b` is the weight: its labels are "k", "n" and those of a batch.

    The other axes of `a` merge into the rows, along which the weight's gradient has its runs.
    """
    extents = dict(zip(labels[0] + labels[1], a.shape + b.shape, strict=True))
    batch = "".join(label for label in labels[1] if label not in "kn")
    rows = "".join(label for label in labels[0] if label not in labels[1])
    columns = "n" * ("n" in labels[1])

    def operand(x: TensorView, own: str, *groups: str, is_weight: bool = False) -> _Operand:
        order = batch + "".join(groups)
        x = permute_dims(apply(_Entry(), x), [own.index(label) for label in order if label in own])
        x = reshape(x, [extents[label] if label in own else 1 for label in order])
        x = broadcast_to(x, [extents[label] for label in order])
        sides = [math.prod(extents[label] for label in group) for group in groups]
        return _Operand.of(reshape(x, (*x.shape[: len(batch)], *sides)), is_weight)

    left = operand(a, labels[0], rows, "k")
    right = operand(b, labels[1], columns, "k", is_weight=True)
    order = batch + rows + columns
    result = reshape(_product(left, right, dtype), [extents[label] for label in order])
    return permute_dims(result, [order.index(label) for label in labels[2]])


def grouped_in_fp8(
    x: TensorView, weights: TensorView, multiply: Callable[[TensorView, TensorView], TensorView]
) -> TensorView:
    """`multiply`, a grouped product in the operands' own dtype, on their values after rounding.

    The weights' gradient is not rounded, since its runs would cross the ends of the groups.
    """

    def rounded(y: TensorView, summed: int, square: bool) -> TensorView:
        return apply(Dequantize(summed, square, x.dtype), *quantize(y, summed, square))

    def gradient(g: TensorView) -> list[TensorView]:
        return [grouped_in_fp8(g, matrix_transpose(weights), multiply), g]

    result = multiply(rounded(x, -1, False), rounded(weights, -2, True))
    # The second operand is never computed. It only leads a cotangent to the weights.
    return with_gradient(
        result, [apply(_Entry(), x), multiply(stop_gradient(x), weights)], gradient
    )
