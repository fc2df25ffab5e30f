"""Lets a weight gradient's GEMM add straight into its accumulator, as `D = alpha AB + C`.

That saves writing the product and reading it again, for every weight and every microbatch.
"""

from collections.abc import Sequence
from functools import partial

from fuser_dist import ops
from fuser_dist.ir.dtypes import compute_dtype
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.lowering.local.gemm import Gemm, emit_gemm, offer_gemm
from fuser_dist.lowering.local.offers import Offer, Surroundings
from fuser_dist.lowering.microbatches.marks import Accumulate
from fuser_dist.ops.contraction import Contract
from fuser_dist.ops.tensor_view import TensorView


def offer_accumulating_gemm(node: Node, around: Surroundings) -> Offer | None:
    op, chain = node.op, [node]
    if not isinstance(op, Contract):
        return None
    while len(chain) == 1 or chain[-1].op.casts:
        value = chain[-1].outputs[0]
        if value in around.results or len(around.users[value]) != 1:
            return None
        chain += around.users[value]
    update, wide = chain[-1], compute_dtype(node.inputs[0].dtype)
    if not isinstance(update.op, Accumulate) or update.outputs[0].dtype != wide:
        return None
    is_matrix = sorted((x in op.a, x in op.b) for x in op.result) == [(False, True), (True, False)]
    narrows = any(cast.outputs[0].dtype.itemsize < op.dtype.itemsize for cast in chain[1:-1])
    plain = offer_gemm(node, around)
    if not is_matrix or narrows or not isinstance(plain, Offer):
        return None
    gemm = Gemm(wide, tf32=op.tf32, adds=update.op.scale)
    operands = (*node.inputs, update.inputs[0])
    return Offer(gemm, tuple(chain), operands, update.outputs, partial(_emit, op))


def _emit(op: Contract, gemm: LibraryOp, operands: Sequence[Tensor]) -> list[Tensor]:
    total = TensorView(operands[2])
    total = total if op.result[0] in op.a else total.T  # the GEMM's rows are those of `a`
    return emit_gemm(op, (), gemm, [*operands[:2], ops.expand_dims(total, 0).tensor])
