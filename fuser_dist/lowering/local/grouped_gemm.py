"""`GroupedGemm`: a grouped product in the form that the `matmul` scheduler takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from fuser_dist import ops
from fuser_dist.codegen.product_op import ProductOp
from fuser_dist.codegen.schedulers.matmul_form import WIDEST, Operand, tensor_core_refusal
from fuser_dist.codegen.tile_instructions import can_map
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.library import LibraryOp, product_seconds
from fuser_dist.ir.nodes import Node, Tensor, Type
from fuser_dist.ir.target import Rates, Target
from fuser_dist.lowering.local.offers import Offer, Surroundings
from fuser_dist.lowering.local.products import product_setting
from fuser_dist.ops.grouped import GroupedContract
from fuser_dist.ops.tensor_view import TensorView, apply

_MOST_GROUPS = 1024  # each block keeps a table of them in shared memory


@dataclass(frozen=True)
class GroupedGemm(ProductOp):
    """No library serves it, so it is always generated."""

    can_spare = True
    axis: str

    @property
    def grouped_axis(self) -> str:
        return self.axis

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        batch = inputs[2].size if self.axis == "k" else 1
        return [((batch, inputs[0].shape[1 + (self.axis == "k")], inputs[1].shape[2]), self.dtype)]

    def refusal(self, target: Target, *inputs: Tensor) -> str | None:
        return None

    def arithmetic_seconds(self, shapes: Sequence[Shape], dtype: DType, rates: Rates) -> float:
        return product_seconds(math.prod(shapes[0]) * shapes[1][2], dtype, rates)

    def accepts(self, layout: Layout, dtype: DType, result: int | None) -> bool:
        return _fits(layout, dtype, has_groups=self.axis == "k")

    def accepts_operand(self, operand: int, layout: Layout, dtype: DType) -> bool:
        return operand > 1 or _fits(layout, dtype, has_groups=(operand, self.axis) == (1, "m"))

    def __str__(self) -> str:
        return "grouped gemm"


def _fits(layout: Layout, dtype: DType, has_groups: bool) -> bool:
    """A group may start at any row, so a tensor without a matrix for each must be row-major."""
    if has_groups:
        return can_map(Operand(0, layout).stored, dtype)
    return layout.strides[2] == 1 and can_map(layout, dtype)


def offer_grouped_gemm(node: Node, around: Surroundings) -> Offer | str | None:
    op = node.op
    if not isinstance(op, GroupedContract) or around.target.backend == "cpu":
        return None
    if product_setting() == "library":
        return "FUSER_DIST_PRODUCTS asks for libraries"
    if refusal := tensor_core_refusal(node, around.target):
        return refusal
    extents = op.extents(*(tensor.shape for tensor in node.inputs))
    if extents["k"] % WIDEST or extents["n"] % WIDEST or extents["e"] > _MOST_GROUPS:
        return f"it takes up to {_MOST_GROUPS} groups, and extents that are multiples of {WIDEST}"
    gemm = GroupedGemm(node.outputs[0].dtype, "k" if op.is_weight_gradient else "m")
    return Offer(gemm, (node,), node.inputs, node.outputs, partial(_emit, op))


def _emit(op: GroupedContract, gemm: LibraryOp, operands: Sequence[Tensor]) -> list[Tensor]:
    a, b, *edges = map(TensorView, operands)
    named = {op.a: a, op.b: b}
    if op.is_weight_gradient:
        return [apply(gemm, named["tk"][None], named["tn"][None], *edges).tensor]
    weights = named.pop("ekn")
    (rows,) = named.values()
    product = apply(gemm, rows[None], weights if op.result == "tn" else weights.mT, *edges)
    return [ops.reshape(product, product.shape[1:]).tensor]
