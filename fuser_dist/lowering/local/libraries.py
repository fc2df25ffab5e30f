"""Picks library calls for one rank's program, and writes out the ops that no library serves."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fuser_dist.ir.dtypes import FLOATS, HALVES
from fuser_dist.ir.fusion import Builder, Fusion, current_builder, emit, rewrite
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.ir.target import Target
from fuser_dist.lowering.local.gemm import Gemm, emit_gemm, epilogue
from fuser_dist.ops.attending import Attention
from fuser_dist.ops.contraction import Contract
from fuser_dist.ops.creation import Table


def choose_libraries(fusion: Fusion, target: Target) -> Fusion:
    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(node.op, Attention):
            return None
        if not _has_attention(target, inputs):
            return node.op.composite(*inputs)
        return _with_own_draws(node.op, inputs) if node.op.dropout_p else None

    if target.backend != "cpu" and any(isinstance(node.op, Attention) for node in fusion.nodes):
        fusion = rewrite(fusion, visit)
    return _with_gemms(fusion, target)


def _has_attention(target: Target, inputs: Sequence[Tensor]) -> bool:
    """The limits of cuDNN. Forward and backward must get the same answer."""
    q, k, v = inputs[:3]
    sizes_fit = all(size % 8 == 0 and size <= 128 for size in (q.shape[3], v.shape[3]))
    return target.arch >= 80 and q.dtype in HALVES and sizes_fit and min(q.shape[2], k.shape[2]) > 1


def _has_gemm(target: Target, node: Node) -> bool:
    """A matrix times a vector is bound by memory, and as a generated reduction it also fuses."""
    result, (a, b) = node.outputs[0], node.inputs
    by_vector = min(a.size, b.size) * result.size == max(a.size, b.size)
    return target.backend == "cpu" or (result.dtype in FLOATS and not by_vector)


def _with_own_draws(op: Attention, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """cuDNN numbers its random draws itself, from an offset that follows the seed.

    The offset tells streams and shards apart, in place of the operands that do so for us.
    """
    offset = int.from_bytes(hashlib.blake2b(repr(op.salt).encode(), digest_size=7).digest()) * 4
    table = emit(Table((), np.int64(offset).tobytes()))
    return current_builder().emit(replace(op, salt=()), *inputs[:4], table, *inputs[6:])


def _with_gemms(fusion: Fusion, target: Target) -> Fusion:
    users, results = fusion.consumers(), set(fusion.outputs)
    new = {tensor: tensor for tensor in fusion.inputs}
    # A contraction is emitted where its bias is added, since only there the bias is known.
    waiting: dict[Node, tuple[Node, Node | None]] = {}

    def emit_call(node: Node, bias: Node | None, gelu: Node | None) -> None:
        assert isinstance(node.op, Contract)
        value = (bias or node).outputs[0]
        keeps = gelu is not None and (value in results or len(users[value]) > 1)
        operands = [new[t] for t in (*node.inputs, *(bias.inputs[1:] if bias else ()))]
        gemm = Gemm(node.op.dtype, bias is not None, gelu is not None, keeps)
        builder.stand_at(node)
        made = emit_gemm(node.op, gemm, operands, users[value])
        new.update(zip([*(gelu.outputs if gelu else ()), value], made, strict=False))

    with Builder() as builder:
        for node in fusion.nodes:
            builder.stand_at(node)
            if node in waiting:
                emit_call(waiting[node][0], node, waiting[node][1])
            elif isinstance(node.op, Contract) and _has_gemm(target, node):
                bias, gelu = epilogue(node, users, results)
                if bias:
                    waiting[bias] = node, gelu
                else:
                    emit_call(node, None, gelu)
            elif not node.outputs or node.outputs[0] not in new:
                inputs = [new[tensor] for tensor in node.inputs]
                made = None if isinstance(node.op, Attention) else node.op.composite(*inputs)
                new.update(zip(node.outputs, made or builder.copy(node, inputs), strict=True))
    return builder.finish(fusion.inputs, [new[tensor] for tensor in fusion.outputs])
