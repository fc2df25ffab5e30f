"""Matrix products, as one contraction over labelled axes."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fuser_dist.errors import ShapeError
from fuser_dist.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8S,
    FLOAT32,
    FLOATS,
    DType,
    as_dtype,
    compute_dtype,
)
from fuser_dist.ir.factors import Factor, Rule, Shape, dims
from fuser_dist.ir.library import LibraryOp, product_seconds
from fuser_dist.ir.nodes import Op, Tensor, Type
from fuser_dist.ir.target import Rates
from fuser_dist.ops import reduction
from fuser_dist.ops.arguments import broadcast_shapes
from fuser_dist.ops.pointwise import Marker, astype, promoted
from fuser_dist.ops.scaled_product import check_precision, contract_in_fp8, uses_tf32
from fuser_dist.ops.shape import permute_dims, reshape
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, as_view
from fuser_dist.ops.trace import current_trace, is_tracing

_LABELS = string.ascii_uppercase + "abcdefgh"  # of leading axes; "m", "n" and "k" are the last ones


@dataclass(frozen=True)
class Contract(LibraryOp):
    """`einsum(a, b -> result)`, where each label stands in at least two of the three.

    `b` is the weight, and its cuts come first. In the gradient of a weight it is the result, so
    there the cuts of the result's axes come first.
    """

    a: str
    b: str
    result: str
    dtype: DType
    gives_weight: bool = False
    tf32: bool = False  # whether tensor cores may round its float32 operands

    def extents(self, a: Shape, b: Shape) -> dict[Factor, int]:
        return dict(zip(self.a + self.b, a + b, strict=True))

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        extents = self.extents(inputs[0].shape, inputs[1].shape)
        return [(tuple(extents[label] for label in self.result), self.dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        return Rule(
            (dims(*self.a), dims(*self.b)),
            (dims(*self.result),),
            self.extents(*shapes),
            combined=frozenset(self.a) - frozenset(self.result),
            priority=(1, 0),
            kept_first=self.gives_weight,
        )

    def in_float32(self) -> Op:
        return replace(self, dtype=FLOAT32)

    def numpy(self, *arrays: np.ndarray) -> Any:
        return np.einsum(f"{self.a},{self.b}->{self.result}", *arrays, optimize=True)

    def composite(self, *inputs: Tensor) -> Sequence[Tensor]:
        labels = self.result + "".join(label for label in self.a if label not in self.result)
        extents = self.extents(inputs[0].shape, inputs[1].shape)
        a, b = (
            reshape(
                permute_dims(TensorView(tensor), [own.index(x) for x in labels if x in own]),
                [extents[x] if x in own else 1 for x in labels],
            )
            for tensor, own in zip(inputs, (self.a, self.b), strict=True)
        )
        wide = compute_dtype(self.dtype)
        summed = range(len(self.result), len(labels))
        return [astype(reduction.sum(astype(a, wide) * astype(b, wide), summed), self.dtype).tensor]

    def gradient(self, cotangents: Sequence[Any], inputs: Any, outputs: Any) -> Sequence[Any]:
        a, b = inputs
        g = astype(cotangents[0], a.dtype)
        return [
            apply(Contract(self.result, self.b, self.a, a.dtype, False, self.tf32), g, b),
            apply(Contract(self.result, self.a, self.b, b.dtype, True, self.tf32), g, a),
        ]

    def on_chunk(self, shape: Shape) -> Op:
        return self

    @property
    def is_weight_gradient(self) -> bool:
        return self.gives_weight

    def arithmetic_seconds(self, shapes: Sequence[Shape], dtype: DType, rates: Rates) -> float:
        return product_seconds(math.prod(self.extents(*shapes).values()), dtype, rates, self.tf32)

    def __str__(self) -> str:
        return f"contract<{self.a},{self.b}->{self.result}>"


def product(
    a: TensorView, b: TensorView, labels: tuple[str, str, str], dtype: DType, precision: str | None
) -> TensorView:
    """Of operands of one dtype. Inside `ops.experts`, rows by their expert's weight are grouped."""
    if is_tracing() and (body := current_trace().expert_body):
        with current_trace().inside_expert(None):
            grouped: TensorView | None = body.product(a, b, labels, dtype, precision)
        if grouped is not None:
            return grouped
    if precision == "fp8":
        return contract_in_fp8(a, b, labels, dtype)
    return apply(Contract(*labels, dtype, tf32=uses_tf32(precision, a.dtype)), a, b)


def contract(
    a: Operand,
    b: Operand,
    labels: tuple[str, str, str],
    out_dtype: Any,
    bias: Operand = None,
    precision: str | None = None,
) -> TensorView:
    """The contraction over "k", in the operands' common dtype or in `out_dtype`."""
    a, b = promoted(a, b)
    if a.dtype == BOOL:
        raise ShapeError("a matrix product is not defined for bool")
    check_precision(precision, a.dtype)
    if a.dtype in FLOAT8S:  # bfloat16 holds them exactly, and has a GEMM
        out_dtype = a.dtype if out_dtype is None else out_dtype
        a, b = astype(a, BFLOAT16), astype(b, BFLOAT16)
    dtype = a.dtype if out_dtype is None else as_dtype(out_dtype, "out_dtype")
    # Accumulate in the wider of the two; GEMMs widen from half precision to float32 themselves.
    widens = (dtype in FLOATS, dtype.itemsize) > (a.dtype in FLOATS, a.dtype.itemsize)
    if widens and dtype != compute_dtype(a.dtype):
        a, b = astype(a, dtype), astype(b, dtype)
    inner = dtype if widens else a.dtype if dtype == a.dtype else compute_dtype(a.dtype)
    result = product(a, b, labels, inner, precision)
    if bias is not None:
        result = result + (bias if out_dtype is None else astype(bias, inner))
    result = apply(Marker(), result if out_dtype is None else astype(result, dtype))
    result.reduced = ((result.ndim, a.shape[labels[0].index("k")]),)
    return result


def matmul(
    x1: Operand, x2: Operand, *, out_dtype: Any = None, precision: str | None = None
) -> TensorView:
    a, b = as_view(x1), as_view(x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(f"matmul: x1 of shape {a.shape} cannot multiply x2 of shape {b.shape}")
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]], f"matmul of {a.shape} and {b.shape}")

    def labelled(x: TensorView, last: str) -> tuple[TensorView, str]:
        """`x` without the batch axes that would be stretched, and its labels."""
        own = enumerate(x.shape[:-2], len(batch) - len(x.shape[:-2]))
        kept = [i for i, extent in own if extent == batch[i]]
        shape = [batch[i] for i in kept] + list(x.shape[-2:])
        return reshape(x, shape), "".join(_LABELS[i] for i in kept) + (last if x.ndim > 1 else "k")

    result = _LABELS[: len(batch)] + "m" * (a.ndim > 1) + "n" * (b.ndim > 1)
    (a, of_a), (b, of_b) = labelled(a, "mk"), labelled(b, "kn")
    return contract(a, b, (of_a, of_b, result), out_dtype, None, precision)


def linear(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    *,
    out_dtype: Any = None,
    precision: str | None = None,
) -> TensorView:
    x, weight = as_view(x), as_view(weight)
    if not x.ndim or weight.ndim not in (1, 2) or x.shape[-1] != weight.shape[-1]:
        raise ShapeError(
            f"linear: x of shape {x.shape} and weight of shape {weight.shape} "
            "must end in the same extent, and weight must have 1 or 2 axes"
        )
    bias = None if bias is None else as_view(bias)
    if bias is not None and bias.shape not in ((), (1,), weight.shape[:-1]):
        raise ShapeError(
            f"linear: bias of shape {bias.shape} does not fit weight of shape {weight.shape}"
        )
    rows, columns = _LABELS[: x.ndim - 1], "n" * (weight.ndim - 1)
    labels = rows + "k", columns + "k", rows + columns
    return contract(x, weight, labels, out_dtype, bias, precision)
