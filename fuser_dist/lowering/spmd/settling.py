"""Keeps how a program's results lie apart from how its ops run.

Programs rely on their results' specs. So those follow fixed rules, whichever way is quickest:

- Causal attention counts as needing whole sequences.
- Attention with a mask or a traced number counts as two products and a softmax, and so does its
  gradient. The mask counts as computed whole, by the ops that the program wrote.
- A pending sum is completed with the cuts that all its other uses want.
- A top-k that exchanges candidates leaves its operand's other axes as they are.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from fuser_dist import ops
from fuser_dist.ir.dtypes import BOOL
from fuser_dist.ir.factors import Rule, Shape
from fuser_dist.ir.fusion import Fusion, Rewriter, current_builder, rewrite
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.lowering.spmd.options import left_pending, shortlist
from fuser_dist.lowering.spmd.propagate import Propagation, agreed, propagate
from fuser_dist.lowering.spmd.simplify import simplify
from fuser_dist.mesh.cuts import same_owners
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.attention_blocks import Views
from fuser_dist.ops.attention_op import Attention, MaskedBy, OperandGradient
from fuser_dist.ops.autodiff import plain_cotangent
from fuser_dist.ops.contraction import Contract
from fuser_dist.ops.creation import iota
from fuser_dist.ops.placement import Follow, Reshard, follow
from fuser_dist.ops.pointwise import astype, stop_gradient
from fuser_dist.ops.reduction import Reduce
from fuser_dist.ops.tensor_view import TensorView, apply


def with_settled_results(traced: Fusion) -> tuple[Fusion, Propagation]:
    """The fusion, with a `Reshard` on each result that would lie otherwise, and its placements."""
    has_masks = any(isinstance(node.op, MaskedBy) for node in traced.nodes)
    fusion = simplify(traced) if has_masks else traced
    plan = propagate(fusion)
    model, modelled = fusion, plan
    if any(_may_differ(node, plan) for node in fusion.nodes):
        model = simplify(rewrite(traced, _StandIns(traced).visit))
        modelled = propagate(model)
    wanted = dict(enumerate(_returned(model, modelled)))
    # A pin is one more use of its tensor, and so may change how another result lies.
    while astray := [i for i, own in wanted.items() if own != plan.shardings[fusion.outputs[i]]]:
        fusion = _pinned(fusion, {i: wanted.pop(i) for i in astray})
        plan = propagate(fusion)
    return fusion, plan


def common(planned: Sharding, needs: Sequence[Sharding]) -> Sharding:
    """Where a pending tensor with several uses is combined, once for all of them."""
    shared = reduce(agreed, needs) if needs else planned
    finer = shared.mesh == planned.mesh and agreed(shared, planned).same_owners(planned)
    return shared if finer else planned


def _returned(fusion: Fusion, plan: Propagation) -> list[Sharding]:
    """How the results would lie if every op ran as it is placed."""
    needs: dict[Tensor, list[Sharding]] = {tensor: [] for tensor in fusion.outputs}
    results, lying = set(needs), dict(plan.shardings)
    for node in fusion.nodes:
        for tensor, need in zip(node.inputs, plan.placements[node].operands, strict=False):
            needs.setdefault(tensor, []).append(need)
    for node in fusion.nodes:
        given, placement = [lying[tensor] for tensor in node.inputs], plan.placements[node]
        made = placement.results
        if given and (stages := shortlist(node, given[0])):
            whole = given[0].with_pending(()).with_cuts(stages[0], ())
            made = tuple(whole._replace(shape=tensor.shape) for tensor in node.outputs)
        elif not node.op.sets_sharding and any(own.pending for own in given):
            made = (left_pending(node, placement, given) or placement).results
        for tensor, own in zip(node.outputs, made, strict=True):
            ends = own.pending and (tensor in results or len(needs.get(tensor, ())) > 1)
            lying[tensor] = own
            if ends:
                lying[tensor] = _spelt_as(own, common(plan.shardings[tensor], needs[tensor]))
    return [lying[tensor] for tensor in fusion.outputs]


def _spelt_as(source: Sharding, target: Sharding) -> Sharding:
    """An axis that a move leaves as it is keeps its units, and stays `Stored` or not."""
    for axis, (extent, cuts) in enumerate(zip(source.shape, source.cuts, strict=True)):
        if same_owners(extent, cuts, target.cuts[axis]):
            target = target.with_cuts(axis, cuts)
    return target


def _pinned(fusion: Fusion, pins: Mapping[int, Sharding]) -> Fusion:
    """`pins` are for the results at these positions."""
    places: dict[Node | None, list[int]] = {}
    for i in pins:
        places.setdefault(fusion.outputs[i].node, []).append(i)
    pinned = {}
    with Rewriter(fusion) as rewriter:
        for node in (None, *fusion.nodes):
            if node:
                rewriter.visit(node)
            for i in places.get(node, ()):
                (pinned[i],) = rewriter.emit(Reshard(pins[i]), rewriter.new[fusion.outputs[i]])
    return rewriter.result(pinned.get(i) or rewriter.new[t] for i, t in enumerate(fusion.outputs))


def _may_differ(node: Node, plan: Propagation) -> bool:
    op, placement = node.op, plan.placements[node]
    if type(op) is not Attention:
        return False
    if op.is_plain:
        return op.causal and bool(placement.operands[0].cuts[2])
    return placement.mesh is not None and placement.mesh.size > 1


@dataclass(frozen=True)
class _OnWholeSequences(Attention):
    def rule(self, *shapes: Shape) -> Rule:
        rule = super().rule(*shapes)
        return replace(rule, whole=rule.whole | {"s"})


class _Products:
    """An attention as two products and a softmax. Only the shapes and the cuts of it are right.

    Each step counts, since a tensor takes a cut only if all its uses want it. The key heads are an
    axis of their own, which holds a cut even if there is one head.
    """

    def __init__(self, op: Attention, inputs: Sequence[Tensor], mask: Tensor | None) -> None:
        p, nodes = op.parts(list(map(TensorView, inputs))), current_builder().nodes
        (shape, _), (log_shape, wide) = op.infer(*inputs)
        self.k, self.v, self.shape = p.k, p.v, (*shape[:3], p.k.shape[2])
        self.q, start = self._grouped(p.q), len(nodes)
        self.first = Contract("bhgsd", "bhtd", "bhgst", wide)
        self.second = Contract("bhgst", "bhte", "bhgse", p.k.dtype)
        self.products = apply(self.first, self.q, p.k)
        scores = self.products * p.scale
        if op.causal:
            scores = ops.where(iota(scores.shape, 4) <= iota(scores.shape, 3), scores, -math.inf)
        # The search for specs prices programs that have only the formula.
        for own in [TensorView(mask)] if mask else op.formula.apply(p.leaves):
            if own is not None:
                own = self._grouped(ops.broadcast_to(own, self.shape))
                is_bias = own.dtype != BOOL
                scores = scores + astype(own, wide) if is_bias else ops.where(own, scores, 0)
        top = stop_gradient(apply(Reduce("max", (4,)), scores))  # `ops.max` would skip one key
        top = ops.where(top == -math.inf, 0, top)
        powers = ops.exp(scores - top)
        total = apply(Reduce("sum", (4,)), powers)
        total = ops.where(total == 0, 1, total)
        weights = powers * (1 / total)
        if p.noise:
            positions = self._grouped(p.noise[2]) + iota(weights.shape, 4)
            weights = Views().dropped(weights, p.dropout_p, p.noise[0], p.noise[1], positions)
        self.scores, self.weights = scores, astype(weights, p.k.dtype)
        self.nodes = nodes[start:]
        self.result = apply(self.second, self.weights, p.v).reshape(shape)
        log_total = (top + ops.log(total)).reshape((*shape[:3], 1))
        self.log_total = ops.broadcast_to(log_total, log_shape)

    def _grouped(self, x: TensorView) -> TensorView:
        grouped: TensorView = Views().grouped(x, self.k)
        return grouped

    def gradients(self, cotangent: TensorView) -> Sequence[TensorView]:
        """Of the queries, the keys, the values and the scores."""
        dw, dv = self.second.gradient([self._grouped(cotangent)], [self.weights, self.v], None)
        ds = plain_cotangent(self.nodes, self.scores, self.weights, follow(dw, self.weights))
        dp = plain_cotangent(self.nodes, self.products, self.scores, ds)
        dq, dk = self.first.gradient([dp], [self.q, self.k], None)
        dq = follow(dq, self.q).reshape((*self.shape[:3], self.q.shape[4]))
        return dq, dk, dv, ds.reshape(self.shape)


def _summed_to(ds: TensorView, like: Tensor) -> TensorView:
    """For the gradient of a number or a leaf. A table's has one more axis than the scores."""
    shape = like.shape[:4] or (1,) * 4
    total = ops.sum(ds, [i for i in range(4) if shape[i] != ds.shape[i]], keepdims=True)
    total = total.reshape([n if i < 4 else 1 for i, n in enumerate(like.shape)])
    return ops.broadcast_to(ops.astype(total, like.dtype), like.shape)


class _StandIns:
    """Replaces all attentions and their gradients, since one may change how the next is cut."""

    def __init__(self, fusion: Fusion) -> None:
        self.users = fusion.consumers()
        self.leaves: set[Tensor] = set()  # made for formulas alone, so without a say
        self.products: dict[Tensor, _Products] = {}  # each by its log of totals
        self.gradients: dict[tuple[Tensor, ...], Sequence[TensorView]] = {}  # and its cotangent
        self.masks: dict[Tensor, Tensor] = {}  # each by the queries that it marks

    def visit(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if isinstance(node.op, MaskedBy):
            self.masks[node.outputs[0]] = inputs[1]
        if isinstance(node.op, Follow) and node.inputs[1] in self.leaves:
            return inputs[:1]
        if not isinstance(op := node.op, Attention):
            return None
        if not op.is_backward:
            if op.is_plain:
                whole = op.related(_OnWholeSequences) if op.causal else op
                return current_builder().emit(whole, *inputs)
            for leaf in op.parts(node.inputs).leaves:
                if leaf.node and all(
                    isinstance(n.op, Attention | Follow) for n in self.users[leaf]
                ):
                    self.leaves.add(leaf)
            mask = self.masks.get(node.inputs[0])
            own = self.products[node.outputs[1]] = _Products(op, inputs, mask)
            return own.result.tensor, own.log_total.tensor
        if node.inputs[-2] not in self.products:
            return None
        if node.inputs[-2:] not in self.gradients:
            products = self.products[node.inputs[-2]]
            self.gradients[node.inputs[-2:]] = products.gradients(TensorView(inputs[-1]))
        *grads, ds = self.gradients[node.inputs[-2:]]
        if isinstance(op, OperandGradient):
            grads = [_summed_to(ds, node.outputs[0])]
        return [grad.tensor for grad in grads]
