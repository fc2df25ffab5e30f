"""`Gemm`: a contraction in the form that a BLAS takes, and the epilogues that it can absorb."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fuser_dist import ops
from fuser_dist.codegen.product_op import ProductOp
from fuser_dist.ir.dtypes import FLOATS, HALVES, DType, in_tf32
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.index import Index
from fuser_dist.ir.layout import VECTOR_BYTES, Layout
from fuser_dist.ir.library import LibraryOp, product_seconds
from fuser_dist.ir.nodes import Kind, Node, Reader, Tensor, Type
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.local.offers import Offer, Surroundings
from fuser_dist.ops.contraction import Contract
from fuser_dist.ops.neural import TanhGelu
from fuser_dist.ops.tensor_view import TensorView, apply_all
from fuser_dist.plan.buffers import Place


@dataclass(frozen=True)
class Gemm(ProductOp):
    """[b,m,k] by [b,k,n], plus a bias [n], then GELU. `keeps_input` also gives GELU's input."""

    library = "cublaslt"
    can_spare = True
    bias: bool = False
    gelu: bool = False
    keeps_input: bool = False
    tf32: bool = False
    adds: float | None = None  # if so, the result is a third operand plus that times the product

    @property
    def overwrites(self) -> int | None:
        return None if self.adds is None else 2

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        shape = (*inputs[0].shape[:2], inputs[1].shape[2])
        return [(shape, self.dtype)] * (1 + self.keeps_input)

    def numpy(self, *arrays: np.ndarray) -> Any:
        a, b = map(in_tf32, arrays[:2]) if self.tf32 else arrays[:2]
        product = a @ b if self.adds is None else arrays[2] + a @ b * self.adds
        product = product + arrays[2] if self.bias else product
        result = TanhGelu().numpy(product) if self.gelu else product
        return (result, product) if self.keeps_input else result

    def results(
        self, reader: Reader, node: Node, index: Sequence[Index], product: Any
    ) -> Sequence[Any]:
        if self.adds is not None:
            total = reader.read(node.inputs[2], index)
            return [reader.compute(f"{{0}} + {{1}} * {self.adds!r}f", self.dtype, total, product)]
        if self.bias:
            bias = reader.read(node.inputs[2], index[2:])
            product = reader.compute("{0} + {1}", self.dtype, product, bias)
        if not self.gelu:
            return [product]
        result = reader.compute(TanhGelu.CUDA, self.dtype, reader.rounded(product, self.dtype))
        return [result, product][: 1 + self.keeps_input]

    def arithmetic_seconds(self, shapes: Sequence[Shape], dtype: DType, rates: Rates) -> float:
        return product_seconds(math.prod(shapes[0]) * shapes[1][2], dtype, rates, self.tf32)

    def accepts(self, layout: Layout, dtype: DType, result: int | None) -> bool:
        if self.bias or self.gelu:
            if layout.boundary(dtype.itemsize) < VECTOR_BYTES:
                return False
            if len(layout.shape) == 1 or result is not None:
                return layout.is_dense
        return layout.strides[0] >= 0 and leading_dimension(layout) is not None

    def __str__(self) -> str:
        after = "+bias" * self.bias + "+gelu" * self.gelu + "+total" * (self.adds is not None)
        return "gemm" + " tf32" * self.tf32 + after


def leading_dimension(layout: Layout) -> tuple[bool, int] | None:
    """Whether the matrices are row-major, and their leading dimension; None if no BLAS has one."""
    for row_major, (outer, inner) in ((True, (1, 2)), (False, (2, 1))):
        length = layout.shape[inner]
        step = layout.strides[outer] if layout.shape[outer] > 1 else length
        if (length == 1 or layout.strides[inner] == 1) and step >= length:
            return row_major, step
    return None


def storage(place: Place) -> tuple[bool, int]:
    """The `leading_dimension` of a place that a product has accepted."""
    found = leading_dimension(place.layout)
    assert found is not None
    return found


def offer_gemm(node: Node, around: Surroundings) -> Offer | str | None:
    """A contraction as a `Gemm`, with the bias and the GELU that follow it."""
    op, product = node.op, node.outputs[0]
    if not isinstance(op, Contract):
        return None
    if around.target.backend != "cpu":
        sizes = [tensor.size for tensor in node.inputs]
        if product.dtype not in FLOATS:
            return f"cuBLASLt does not multiply {product.dtype.name}"
        if min(sizes) * product.size == max(sizes):
            return "a matrix times a vector is bound by memory, and fuses as a generated reduction"

    bias, gelu = _epilogue(op, node, around)
    value = (bias or node).outputs[0]
    users = around.users[value]
    keeps = gelu is not None and (value in around.results or len(users) > 1)
    return Offer(
        Gemm(op.dtype, bias is not None, gelu is not None, keeps, op.tf32),
        tuple(filter(None, (node, bias, gelu))),
        node.inputs + (bias.inputs[1:] if bias else ()),
        (*gelu.outputs, *[value] * keeps) if gelu else (value,),
        partial(emit_gemm, op, users),
    )


def _epilogue(op: Contract, node: Node, around: Surroundings) -> tuple[Node | None, Node | None]:
    """The bias add and the GELU after a contraction that it should absorb."""
    value, users = node.outputs[0], around.users
    batch, _, columns, summed = _roles(op)
    extents = op.extents(*(tensor.shape for tensor in node.inputs))
    if (
        batch
        or columns != op.result[-1:]
        or len(summed) != 1
        or value.dtype != node.inputs[0].dtype
    ):
        return None, None
    if (
        any(extents[label] % 8 for label in columns + summed)
        or not columns
        or value.dtype not in HALVES
    ):
        return None, None

    bias = None
    if value not in around.results and len(users[value]) == 1:
        (user,) = users[value]
        if user.op.is_addition and user.inputs[0] is value:
            if user.inputs[1].shape == value.shape[-1:] and user.inputs[1].dtype == value.dtype:
                bias, value = user, user.outputs[0]
    gelu = next((user for user in users[value] if isinstance(user.op, TanhGelu)), None)
    # If a generated kernel reads the product anyway, the bias costs it nothing, unless it would
    # then have to store the sum.
    is_stored = value in around.results or _stays_in_memory(value, users)
    return (bias, gelu) if gelu or is_stored else (None, None)


def _stays_in_memory(tensor: Tensor, users: Mapping[Tensor, list[Node]]) -> bool:
    waiting = list(users[tensor])
    while waiting:
        user = waiting.pop()
        if user.op.kind is Kind.VIEW:
            waiting += users[user.outputs[0]]
        elif user.op.kind not in (Kind.LIBRARY, Kind.COLLECTIVE):
            return False
    return True


def _roles(op: Contract) -> list[str]:
    """The labels of the batch, the rows, the columns and the sum."""
    return [
        "".join(x for x in op.result if x in op.a and x in op.b),
        "".join(x for x in op.result if x not in op.b),
        "".join(x for x in op.result if x not in op.a),
        "".join(x for x in op.a if x not in op.result),
    ]


def gemm_extents(op: Contract, a: Shape, b: Shape) -> Shape:
    """The batch, the rows, the columns and the terms, on operands of these shapes."""
    extents = op.extents(a, b)
    return tuple(math.prod(extents[label] for label in group) for group in _roles(op))


def emit_gemm(
    op: Contract, users: Sequence[Node], gemm: LibraryOp, operands: Sequence[Tensor]
) -> list[Tensor]:
    """`op` as `gemm` between views.

    Axes merge in the order in which they lie in memory, as far as a permutation before or after
    the product shows it. Then no copy is needed.
    """
    extents = op.extents(operands[0].shape, operands[1].shape)
    hints = [
        "".join(labels[order.index(i)] for i in range(len(order)))
        for tensor, labels in zip(operands, (op.a, op.b), strict=False)
        if tensor.op and (order := tensor.op.permutation)
    ]
    hints += ["".join(op.result[i] for i in p) for u in users if (p := u.op.permutation)]

    def ordered(labels: str) -> str:
        hint = next((hint for hint in hints if set(labels) <= set(hint)), labels)
        return "".join(sorted(labels, key=hint.index))

    batch, rows, columns, summed = map(ordered, _roles(op))

    def matrices(tensor: Tensor, labels: str, *groups: str) -> TensorView:
        x = ops.permute_dims(TensorView(tensor), [labels.index(x) for x in "".join(groups)])
        return ops.reshape(x, [math.prod(extents[x] for x in group) for group in groups])

    a = matrices(operands[0], op.a, batch, rows, summed)
    b = matrices(operands[1], op.b, batch, summed, columns)
    labels = batch + rows + columns
    return [
        ops.permute_dims(
            ops.reshape(result, [extents[x] for x in labels]), [labels.index(x) for x in op.result]
        ).tensor
        for result in apply_all(gemm, a, b, *map(TensorView, operands[2:]))
    ]
