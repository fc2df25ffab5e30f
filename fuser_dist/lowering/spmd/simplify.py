"""Drops the markers that only differentiation reads, and shares equal nodes."""

from collections.abc import Sequence

from fuser_dist.ir.fusion import Fusion, current_builder, rewrite
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.ops.pointwise import Marker


def simplify(fusion: Fusion, kept: tuple[type[Marker], ...] = ()) -> Fusion:
    """Markers of the `kept` kinds stay, for a later pass to read and drop."""
    seen: dict[object, Sequence[Tensor]] = {}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if isinstance(node.op, Marker) and not isinstance(node.op, kept):
            return inputs[: len(node.outputs)]
        if not inputs and node.outputs[0].shape:
            return None  # each use of a constant tensor may want another sharding
        key = (node.op, node.scope.region if inputs else 0, *inputs)
        outputs = seen.get(key)
        if outputs is None:
            outputs = seen[key] = current_builder().copy(node, inputs)
        return outputs

    return rewrite(fusion, visit)
