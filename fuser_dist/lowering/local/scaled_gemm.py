"""`ScaledGemm`: an FP8 product in the form that cuBLASLt takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fuser_dist import ops
from fuser_dist.errors import BackendError
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.layout import VECTOR_BYTES, Layout
from fuser_dist.ir.library import LibraryOp, product_seconds
from fuser_dist.ir.nodes import Node, Tensor, Type
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.local.gemm import leading_dimension
from fuser_dist.lowering.local.offers import Offer, Surroundings
from fuser_dist.ops.quantizing import BLOCK, padded, trimmed
from fuser_dist.ops.scaled_product import ScaledProduct
from fuser_dist.ops.tensor_view import TensorView, apply

_FIRST_WITH_FP8, _HOPPER = 89, 90
_SCALES_IN_LINE = 4  # a line of a weight's scales holds a multiple of this many


@dataclass(frozen=True)
class ScaledGemm(LibraryOp):
    """[b,m,k] by [b,n,k], and their scales. Hopper needs both operands contiguous along k.

    The scales of runs are [b, k/128, m] or [b, k/128, n]. Those of `square` blocks are
    [b, n/128, k/128], with lines that may be longer.
    """

    library = "cublaslt_fp8"
    can_spare = True
    dtype: DType
    square: bool

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [((*inputs[0].shape[:2], inputs[1].shape[1]), self.dtype)]

    def numpy(self, *arrays: np.ndarray) -> Any:
        a, b, of_a, of_b = arrays
        of_b = of_b if self.square else of_b.swapaxes(1, 2)
        return ScaledProduct(self.dtype, self.square).numpy(a, b, of_a.swapaxes(1, 2), of_b)

    @property
    def scheduler(self) -> str:
        return "matmul"

    def arithmetic_seconds(self, shapes: Sequence[Shape], dtype: DType, rates: Rates) -> float:
        return product_seconds(math.prod(shapes[0]) * shapes[1][1], dtype, rates)

    def accepts(self, layout: Layout, dtype: DType, result: int | None) -> bool:
        if layout.boundary(dtype.itemsize) < VECTOR_BYTES:
            return False
        if result is None:
            return layout.is_dense
        return layout.strides[0] >= 0 and leading_dimension(layout) is not None

    def __str__(self) -> str:
        return "gemm fp8"


def offer_scaled_gemm(node: Node, around: Surroundings) -> Offer | str | None:
    op, target = node.op, around.target
    if not isinstance(op, ScaledProduct):
        return None
    if target.backend != "cpu" and target.arch < _FIRST_WITH_FP8:
        raise BackendError(
            f"precision='fp8' needs a GPU with FP8, which is sm_{_FIRST_WITH_FP8} or later, "
            f"but this one is sm_{target.arch}",
            node.line,
        )
    if target.backend != "cpu" and target.arch != _HOPPER:
        return f"cuBLASLt has scales for runs of {BLOCK} only on sm_{_HOPPER}"
    blocks = f", and for each {BLOCK} x {BLOCK} block of the weight" * op.square
    note = f"cuBLASLt in e4m3, with a scale for each run of {BLOCK}{blocks}"
    gemm = ScaledGemm(op.dtype, op.square, notes=(note,))
    return Offer(
        gemm, (node,), node.inputs, node.outputs, partial(_emit, op, node.outputs[0].shape)
    )


def _emit(
    op: ScaledProduct, shape: Shape, gemm: LibraryOp, operands: Sequence[Tensor]
) -> list[Tensor]:
    """Extents that cuBLASLt refuses are padded with zeros, which costs a copy."""
    a, b, of_a, of_b = (ops.reshape(TensorView(t), (-1, *t.shape[-2:])) for t in operands)

    def of_runs(scales: TensorView) -> TensorView:
        return padded(ops.matrix_transpose(scales), VECTOR_BYTES)

    of_b = padded(of_b, _SCALES_IN_LINE) if op.square else of_runs(of_b)
    codes = (padded(x, VECTOR_BYTES, VECTOR_BYTES) for x in (a, b))
    result = apply(gemm, *codes, of_runs(of_a), of_b)
    return [ops.reshape(trimmed(result, (a.shape[0], *shape[-2:])), shape).tensor]
