"""Keeps in float32 the partial sums that half precision would spoil.

There are two kinds. A float16 part can overflow where the whole does not: 300 * 300 - 300 * 299
fits, but neither term does. And the gradient of a float32 argument would be rounded again for
each rank that adds to it. Other bfloat16 sums, such as those of activations, travel as they are.
"""

from collections.abc import Sequence

from fuser_dist.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, HALVES
from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.lowering.spmd.moves import Move, is_cast
from fuser_dist.ops.pointwise import Cast

_MOVING = (Kind.VIEW, Kind.COLLECTIVE)


def widen_sums(fusion: Fusion) -> Fusion:
    """It runs after `reshard`, when each tensor says whether it is a pending sum."""
    partial = [t for node in fusion.nodes for t in node.outputs if _is_partial(t)]
    gradients = _argument_gradients(fusion) if partial else set()
    starts = {t for t in partial if (t.dtype == FLOAT16 or t in gradients) and _rounds(t)}
    if not starts:
        return fusion
    widener = _Widener(fusion, starts)
    return widener.run(widener.widened)


def _is_partial(tensor: Tensor) -> bool:
    return tensor.dtype in HALVES and bool(tensor.placed.pending) and tensor.placed.combine == "sum"


def _rounds(tensor: Tensor) -> bool:
    """Whether its op computes the parts, and the user has not asked for narrow ones."""
    node = tensor.node
    assert node is not None
    return not (node.op.kind in _MOVING or node.op.looks_up or node.scope.narrow_sums)


def _argument_gradients(fusion: Fusion) -> set[Tensor]:
    """The tensors that become part of a float32 or float64 gradient.

    Any may reach it through casts, views and sums. A weight's gradient may also pass other
    elementwise ops, as in `astype(weight * mask, bfloat16)`.
    """
    handed = [t for node in fusion.nodes if not node.scope.derived for t in node.inputs]
    near = {t for t in (*handed, *fusion.outputs) if t.dtype in (FLOAT32, FLOAT64)}
    far = set(near)
    for node in reversed(fusion.nodes):
        if not node.scope.derived or far.isdisjoint(node.outputs):
            continue
        if isinstance(node.op, LibraryOp) and node.op.is_weight_gradient:
            near.update(node.outputs)
        elif node.op.kind in (*_MOVING, Kind.POINTWISE):
            far.update(node.inputs)
            moves = node.op.kind in _MOVING or isinstance(node.op, Move)
            plain = moves or is_cast(node) or node.op.linear_in(node)
            if plain and node.outputs[0] in near:
                near.update(node.inputs)
    return near


class _Widener(Rewriter):
    """Every tensor keeps its dtype. A widened one is a cast of its float32 twin in `wide`, and
    that cast is dropped again if all its readers take the twin."""

    def __init__(self, fusion: Fusion, starts: set[Tensor]) -> None:
        super().__init__(fusion)
        self.starts = starts
        self.wide: dict[Tensor, Tensor] = {}

    def widened(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        result = node.outputs[0]
        if node.scope.derived and is_cast(node) and node.inputs[0] in self.wide:
            if result.dtype == FLOAT32:  # a gradient need not be rounded on its way
                return [self.wide[node.inputs[0]]]
        carries = any(t in self.wide and t.placed.pending for t in node.inputs)
        if not carries and self.starts.isdisjoint(node.outputs):
            return None
        if any(t.placed.pending for t in node.inputs):  # a linear op, or the collective itself
            pairs = zip(node.inputs, inputs, strict=True)
            inputs = [self.wide.get(old) or self._to_float32(new) for old, new in pairs]
        made = self.emit(node.op.in_float32(), *inputs, shardings=[t.placed for t in node.outputs])
        results: list[Tensor] = []
        for old, new in zip(node.outputs, made, strict=True):
            if carries or old in self.starts:
                self.wide[old] = self._to_float32(new)
            rounds = new.dtype != old.dtype
            results += self.emit(Cast(old.dtype), new, shardings=[new.placed]) if rounds else [new]
        return results

    def _to_float32(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in HALVES:
            return tensor
        return self.emit(Cast(FLOAT32), tensor, shardings=[tensor.placed])[0]
