"""Matrix products in which each row meets the weights of its own group."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8S,
    FLOAT32,
    INT32,
    DType,
    compute_dtype,
    in_tf32,
)
from fuser_dist.ir.factors import Factor, Rule, Shape, dims
from fuser_dist.ir.library import LibraryOp, product_seconds
from fuser_dist.ir.nodes import Op, Shard, Tensor, Type
from fuser_dist.ir.target import Rates
from fuser_dist.ops import reduction
from fuser_dist.ops.contraction import Contract
from fuser_dist.ops.creation import iota, table
from fuser_dist.ops.elementwise import maximum, minimum, where
from fuser_dist.ops.indexing import Scatter, as_index, gather, scatter_sum
from fuser_dist.ops.pointwise import astype, promoted
from fuser_dist.ops.scaled_product import check_precision, grouped_in_fp8, uses_tf32
from fuser_dist.ops.shape import reshape
from fuser_dist.ops.sorting import cumulative_sum
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view

_WEIGHTS = "ekn"  # the other two tensors are "tk" and "tn", with a row for each "t"


@dataclass(frozen=True)
class GroupedContract(LibraryOp):
    """`einsum(a, b -> result)` over only those pairs of "t" and "e" where the row is in the group.

    Its operands are `a`, `b`, and the row at which each group ends. A rank that has only some of
    the groups also gets the rows at which they start.
    """

    a: str
    b: str
    result: str
    wide: bool = False  # whether half-precision operands give float32
    tf32: bool = False

    @property
    def _labels(self) -> tuple[str, str, str]:
        return self.a, self.b, self.result

    def extents(self, *shapes: Shape) -> dict[Factor, int]:
        return dict(zip(self.a + self.b, shapes[0] + shapes[1], strict=True)) | (
            {"e": shapes[2][0]} if self.is_weight_gradient else {}
        )

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        extents = self.extents(*(tensor.shape for tensor in inputs))
        dtype = FLOAT32 if self.wide else inputs[0].dtype
        return [(tuple(extents[label] for label in self.result), dtype)]

    def in_float32(self) -> Op:
        return replace(self, wide=True)

    def rule(self, *shapes: Shape) -> Rule:
        return Rule(
            (dims(*self.a), dims(*self.b), *[dims("edges")] * len(shapes[2:])),
            (dims(*self.result),),
            self.extents(*shapes) | {"edges": shapes[2][0]},
            whole=frozenset(["edges"]),
            combined=frozenset("tekn") - frozenset(self.result),
            priority=(1, 0),
            kept_first=self.is_weight_gradient,
        )

    def numpy(self, *arrays: np.ndarray) -> Any:
        a, b, ends, *starts = arrays
        a, b = map(in_tf32, (a, b)) if self.tf32 else (a, b)
        extents = self.extents(a.shape, b.shape, ends.shape)
        result = np.zeros([extents[label] for label in self.result], a.dtype)
        ends = np.maximum.accumulate(np.maximum(ends, 0))
        equation = f"{self.a},{self.b}->{self.result}".replace("e", "")
        for group, rows in enumerate(map(slice, starts[0] if starts else [0, *ends], ends)):
            first, second, own = (group if x == _WEIGHTS else rows for x in self._labels)
            result[own] = np.einsum(equation, a[first], b[second], optimize=True)
        return result

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        a, b, ends = inputs

        def towards(labels: str, other: TensorView, own: str) -> TensorView:
            op = GroupedContract(self.result, own, labels, tf32=self.tf32)
            return apply(op, cotangents[0], other, ends)

        return [towards(self.a, b, self.b), towards(self.b, a, self.a), None]

    @property
    def is_weight_gradient(self) -> bool:
        return self.result == _WEIGHTS

    def arithmetic_seconds(self, shapes: Sequence[Shape], dtype: DType, rates: Rates) -> float:
        extents = self.extents(*shapes)
        return product_seconds(math.prod(extents[x] for x in "tkn"), dtype, rates, self.tf32)

    def local(self, shard: Shard, *inputs: Tensor) -> Op | Sequence[Tensor]:
        """The edges of this rank's groups, counted in this rank's rows."""
        a, b, ends = map(TensorView, inputs)
        first = int(self.a == _WEIGHTS)  # the first operand that has rows
        rows = shard.operand_blocks(first, 0)
        if self.is_weight_gradient:
            groups = shard.result_blocks(0)
        else:
            groups = shard.operand_blocks(1 - first, 0)
        own = np.concatenate([np.arange(*block) for block in groups])
        has_all_groups = len(own) == ends.shape[0]
        if has_all_groups and inputs[first].shape[0] == shard.node.inputs[first].shape[0]:
            return self
        numbers, every = table(own, 0, 2), iota(ends.shape, 0)
        lows, highs = table(rows[:, 0]), table(rows[:, 1])

        def edges(counts: TensorView) -> TensorView:
            edge = reduction.max(where(counts, ends, 0), 1, keepdims=True)
            return reduction.sum(minimum(maximum(edge, lows), highs) - lows, 1)

        starts = [] if has_all_groups else [edges(every < numbers)]
        return [apply(self, a, b, edges(every <= numbers), *starts).tensor]

    def composite(self, *inputs: Tensor) -> Sequence[Tensor]:
        """One batched product over tiles of rows. Each group is padded to whole tiles, whose
        height is that of an average group, so the work is under twice the least possible."""
        a, b, *edges = map(TensorView, inputs)
        extents = self.extents(*(tensor.shape for tensor in inputs))
        rows, count = extents["t"], extents["e"]
        height = -(-rows // count)
        tiles = min(rows, (rows + count * (height - 1)) // height)

        row, group = iota((1, rows), 1), iota((count, 1), 0)
        is_before, *has_begun = (
            compare(row, reshape(own, (count, 1)))
            for compare, own in zip((operator.lt, operator.ge), edges, strict=False)
        )
        member = group == reduction.min(where(is_before, group, count), 0, keepdims=True)
        member = member & has_begun[0] if has_begun else member
        needed = (reduction.sum(member, 1, keepdims=True) + (height - 1)) // height
        ends = cumulative_sum(needed, 0)
        slots = where(member, (ends - needed) * height + cumulative_sum(member, 1), 0)
        slot_of_row = reshape(reduction.max(slots, 0) - 1, (rows, 1))
        row_of_slot = apply(Scatter(0, (tiles * height, 1), "max"), slot_of_row, iota((rows, 1), 0))
        group_of_tile = reshape(reduction.sum(iota((tiles,), 0) >= ends, 0), (tiles, 1, 1))

        def tiled(x: TensorView, labels: str) -> TensorView:
            if labels == _WEIGHTS:
                return gather(x, group_of_tile, 0)
            return reshape(gather(x, row_of_slot, 0), (tiles, height, x.shape[1]))

        left, right, result = ("e" + own[-2:] for own in (self.a, self.b, self.result))
        dtype = compute_dtype(a.dtype) if self.result == _WEIGHTS or self.wide else a.dtype
        product = apply(
            Contract(left, right, result, dtype, tf32=self.tf32), tiled(a, self.a), tiled(b, self.b)
        )
        if self.result == _WEIGHTS:
            total = scatter_sum(group_of_tile, product, 0, self.infer(*inputs)[0][0])
            return [(total if self.wide else astype(total, a.dtype)).tensor]
        return [gather(reshape(product, (tiles * height, -1)), slot_of_row, 0).tensor]


def grouped_mm(
    x: Operand, weights: Operand, offsets: Operand, *, precision: str | None = None
) -> TensorView:
    """Rows past the last offset give zeros."""
    (x, weights), ends = promoted(x, weights), as_view(offsets)
    ends = ends if ends.dtype == INT32 else as_index(ends, "grouped_mm")
    if (x.ndim, weights.ndim) != (2, 3) or (*ends.shape, x.shape[1]) != weights.shape[:2]:
        raise ShapeError(
            f"grouped_mm takes [T,K], [E,K,N] and [E], got x of shape {x.shape}, "
            f"weights of shape {weights.shape} and offsets of shape {ends.shape}"
        )
    if x.dtype == BOOL:
        raise ShapeError("grouped_mm is not defined for bool")
    check_precision(precision, x.dtype)
    if x.dtype in FLOAT8S:  # bfloat16 holds them exactly
        wide = astype(x, BFLOAT16), astype(weights, BFLOAT16)
        return astype(grouped_mm(*wide, ends, precision=precision), x.dtype)
    if precision == "fp8":
        return grouped_in_fp8(x, weights, partial(grouped_mm, offsets=ends))
    op = GroupedContract("tk", _WEIGHTS, "tn", tf32=uses_tf32(precision, x.dtype))
    return apply(op, x, weights, ends)
