"""`experts`: a function that is written for one expert, run for all on their routed rows.

The function is traced once. Its weights are stand-ins, and each op that meets one is replaced as it
is traced: by the same op on all experts' weights, by a grouped product, or by a look-up.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fuser_dist.errors import ShapeError, TraceError
from fuser_dist.ir import trees
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.factors import Rule, Shape
from fuser_dist.ir.nodes import Op, Tensor, Type
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops import reduction
from fuser_dist.ops.creation import iota
from fuser_dist.ops.elementwise import where
from fuser_dist.ops.indexing import as_index, checked
from fuser_dist.ops.placement import Reshard, follow
from fuser_dist.ops.pointwise import Broadcasting, Cast, Identity, Marker, astype
from fuser_dist.ops.routing import Placement, Routing
from fuser_dist.ops.scaled_product import grouped_in_fp8, uses_tf32
from fuser_dist.ops.shape import Permute, Reshape, permute_dims, reshape
from fuser_dist.ops.slicing import Slice, pad, stack
from fuser_dist.ops.tensor_view import Operand, TensorView, apply, apply_all, as_view
from fuser_dist.ops.trace import current_trace

_WHAT_WORKS = "rows can meet their expert's weights in elementwise ops and in matrix products"


@dataclass(frozen=True)
class OneExpert(Op):
    """Stands for each expert's part of its operand. Nothing may read it once tracing is over."""

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(inputs[0].shape[1:], inputs[0].dtype)]

    def rule(self, *shapes: Shape) -> Rule:
        raise TraceError("experts: a weight escaped from f, or is read by a gradient of your own")


class _Body:
    """Sees each op of the function before the trace does."""

    def __init__(self, routing: Routing, count: int, rows: TensorView) -> None:
        self.routing, self.count, self.mesh = routing, count, rows.mesh
        self.rows, self.length = {rows.tensor}, rows.shape[0]  # all that derives from the rows

    def _stacked(self, tensor: Tensor) -> TensorView | None:
        is_stand_in = tensor.node and isinstance(tensor.op, OneExpert)
        return TensorView(tensor.node.inputs[0], self.mesh) if tensor.node and is_stand_in else None

    def emit(self, op: Op, inputs: Sequence[Tensor]) -> Sequence[TensorView]:
        views, stacked = (
            [TensorView(t, self.mesh) for t in inputs],
            list(map(self._stacked, inputs)),
        )
        if (
            isinstance(op, Marker)
            and op.rule_of_gradient
            and any(own is not None for own in stacked[1:])
        ):
            raise TraceError(f"experts: a gradient of your own cannot take a weight; {_WHAT_WORKS}")
        if all(own is None for own in stacked):
            results = apply_all(op, *views)
        elif self.rows.isdisjoint(inputs):
            return [apply(OneExpert(), own) for own in self._for_all(op, views, stacked)]
        else:
            results = apply_all(op, *self._beside_rows(op, views, stacked))
        if not self.rows.isdisjoint(inputs):
            self.rows.update(result.tensor for result in results)
        return results

    def _for_all(
        self, op: Op, views: Sequence[TensorView], stacked: Sequence[TensorView | None]
    ) -> Sequence[TensorView]:
        """An op on weights alone, with the experts' axis in front."""
        first = stacked[0]
        if first is not None and isinstance(op, Permute):
            return [permute_dims(first, [0, *(axis + 1 for axis in op.order)])]
        if first is not None and isinstance(op, Reshape):
            return [reshape(first, (self.count, *op.shape))]
        if first is not None and isinstance(op, Slice):
            return [apply(replace(op, axis=op.axis + 1), first)]
        if isinstance(op, Broadcasting) and not op.sets_sharding:
            rank = max(view.ndim for view in views)
            operands = [
                view
                if own is None
                else reshape(own, (self.count, *[1] * (rank - view.ndim), *view.shape))
                for view, own in zip(views, stacked, strict=True)
            ]
            return apply_all(op, *operands)
        each = [
            apply_all(
                op, *(v if own is None else own[i] for v, own in zip(views, stacked, strict=True))
            )
            for i in range(self.count)
        ]
        return [stack(results) for results in zip(*each, strict=True)]

    def _beside_rows(
        self, op: Op, views: Sequence[TensorView], stacked: Sequence[TensorView | None]
    ) -> list[TensorView]:
        """The operands of an elementwise op, with each row's own weights."""
        rank, operands = max(view.ndim for view in views), []
        lead = [view.shape[:1] for view in views if view.tensor in self.rows and view.ndim == rank]
        for view, own in zip(views, stacked, strict=True):
            shape = (*[1] * (rank - view.ndim), *view.shape)
            fits = isinstance(op, Broadcasting) and (self.length,) in lead and shape[:1] == (1,)
            if own is not None and not fits:
                raise TraceError(f"experts: f applies {op.name} to a weight, but {_WHAT_WORKS}")
            operands.append(
                view
                if own is None
                else self.routing.for_rows(reshape(own, (self.count, *shape[1:])))
            )
        return operands

    def product(
        self,
        a: TensorView,
        b: TensorView,
        labels: Sequence[str],
        dtype: DType,
        precision: str | None,
    ) -> TensorView | None:
        """None unless one operand has rows and the other is a weight."""
        of_rows, of_weight, wanted = labels
        if self._stacked(a.tensor) is not None:
            a, b, of_rows, of_weight = b, a, of_weight, of_rows
        stacked = self._stacked(b.tensor)
        if stacked is None or a.tensor not in self.rows:
            return None
        summed = [label for label in of_rows if label in of_weight]
        outer, inner = ([x for x in own if x not in summed] for own in (of_rows, of_weight))
        extents = dict(zip(of_rows + of_weight, a.shape + b.shape, strict=True))
        if set(summed) & set(wanted) or not outer or extents[outer[0]] % self.length:
            raise TraceError(
                "experts: a product in f must keep the rows first, and have no batch axis"
            )
        k = math.prod(extents[label] for label in summed)
        x = reshape(permute_dims(a, [of_rows.index(x) for x in outer + summed]), (-1, k))
        order = [0, *(1 + of_weight.index(label) for label in summed + inner)]
        w = reshape(permute_dims(stacked, order), (self.count, k, -1))
        if precision == "fp8":
            y = grouped_in_fp8(x, w, self.routing.multiply)
        else:
            y = self.routing.multiply(
                astype(x, dtype), astype(w, dtype), uses_tf32(precision, a.dtype)
            )
        y = reshape(astype(y, dtype), [extents[label] for label in outer + inner])
        y = permute_dims(y, [(outer + inner).index(label) for label in wanted])
        self.rows.add(y.tensor)
        return y


def _known_sharding(tensor: Tensor) -> Sharding | None:
    """Of an argument or a reshard, seen through casts."""
    while tensor.node and isinstance(tensor.op, Cast | Identity):
        if isinstance(tensor.op, Reshard):
            return tensor.op.target
        tensor = tensor.node.inputs[0]
    return tensor.sharding


def _placement(leaves: Sequence[TensorView]) -> Placement:
    """The mesh axes that no weight is cut over for its use are left for the tokens."""
    known = [own.in_use() for leaf in leaves if (own := _known_sharding(leaf.tensor)) and own.mesh]
    if not known or not (mesh := known[0].mesh):
        return Placement()
    homes = max((tuple(cut.axis for cut in own.cuts[0]) for own in known), key=len)
    used = {axis for own in known for axis in own.cut_axes}
    return Placement(mesh, tuple(axis for axis in mesh.axes if axis not in used), homes)


def _without_repeats(ids: TensorView, gates: TensorView) -> tuple[TensorView, TensorView]:
    """Of [tokens, k]: where a token names an expert again, the first time takes both gates."""
    k = ids.shape[1]
    same = ids[:, :, None] == ids[:, None, :]
    is_repeat = reduction.any(same & (iota((1, 1, k), 2) < iota((1, k, 1), 1)), -1)
    return where(is_repeat, -1, ids), reduction.sum(where(same, gates[:, None, :], 0), -1)


def experts(
    f: Callable[[TensorView, Any], Operand], x: Operand, ids: Operand, gates: Operand, weights: Any
) -> TensorView:
    x, ids, gates, trace = as_view(x), as_index(ids, "experts"), as_view(gates), current_trace()
    weights = trees.tree_map(lambda leaf: leaf if leaf is None else as_view(leaf), weights)
    leaves = [leaf for leaf in trees.leaves(weights) if leaf is not None]
    if not x.ndim or not ids.ndim or ids.shape != gates.shape or ids.shape[:-1] != x.shape[:-1]:
        raise ShapeError(
            f"experts takes x of [..., D], and ids and gates of [..., k]; "
            f"got {x.shape}, {ids.shape} and {gates.shape}"
        )
    counts = {leaf.shape[:1] for leaf in leaves}
    if len(counts) != 1 or counts <= {(), (0,)}:
        shapes = [leaf.shape for leaf in leaves]
        raise ShapeError(f"experts: the weights must all lead with the experts' axis, got {shapes}")
    if trace.expert_body is not None:
        raise TraceError("experts: f cannot call experts itself")
    count, flat = leaves[0].shape[0], (math.prod(x.shape[:-1]), ids.shape[-1])
    ids = where(ids == -1, -1, checked(where(ids == -1, 0, ids), count, "experts"))
    # With no token or no choice, one pair that goes nowhere stands in.
    least = [(0, int(not n)) for n in flat]
    ids, gates = pad(reshape(ids, flat) + 1, least) - 1, pad(reshape(gates, flat), least)
    ids, gates = _without_repeats(ids, gates)

    routing = Routing(ids, count, _placement(leaves))
    rows = routing.dispatch(pad(reshape(x, (flat[0], x.shape[-1])), [least[0], (0, 0)]))
    own = trees.tree_map(lambda leaf: leaf if leaf is None else apply(OneExpert(), leaf), weights)
    with trace.inside_expert(_Body(routing, count, rows)):
        results = as_view(f(rows, own))
    if results.ndim != 2 or results.shape[0] != rows.shape[0]:
        raise ShapeError(f"experts: f must give a row for each of its rows, got {results.shape}")
    y = reshape(routing.combine(results, gates)[: flat[0]], (*x.shape[:-1], results.shape[1]))
    return follow(y, x) if y.shape == x.shape else y
