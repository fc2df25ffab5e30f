"""A backward program without the share of the results that were not used.

Their cotangents are zeros. Leaving out what follows from those alone saves that work, and keeps an
infinite slope on such a path from turning a gradient into NaN.
"""

from collections.abc import Mapping, Sequence

from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.ops.creation import Full


def without_unused(backward: Fusion, cotangents: Mapping[Tensor, bool]) -> Fusion:
    """`cotangents` says of each such input whether its result was used."""
    rewriter = Rewriter(backward)
    # For each tensor that follows from cotangents, whether a used one is among them.
    matters = dict(cotangents)

    def value(old: Tensor) -> Tensor:
        if matters.get(old, True):
            return rewriter.new[old]
        return rewriter.emit(Full(old.shape, old.dtype, 0), shardings=[old.sharding])[0]

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        sources = [matters.get(tensor) for tensor in node.inputs]
        if True in sources or False in sources:
            matters.update(dict.fromkeys(node.outputs, True in sources))
        if True not in sources or False not in sources:
            return None
        kept, result = inputs[sources.index(True)], node.outputs[0]
        adds = node.op.is_addition
        if adds and (kept.dtype, kept.sharding) == (result.dtype, result.sharding):
            return [kept]
        return rewriter.copy(node, [value(tensor) for tensor in node.inputs])

    with rewriter:
        for node in backward.nodes:
            rewriter.visit(node, visit)
        return rewriter.result([value(tensor) for tensor in backward.outputs])
