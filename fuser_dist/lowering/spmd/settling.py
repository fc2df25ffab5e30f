"""Keeps how a program's results lie apart from how its ops run.

Programs rely on their results' specs. So those follow fixed rules, whichever way is quickest:

- Causal attention counts as needing whole sequences.
- Attention with a mask or a traced number counts as two products, and so does its gradient.
  The mask counts as computed whole, by the ops that the program wrote.
- A pending sum is completed with the cuts that all its other uses want.
- A top-k that exchanges candidates leaves its operand's other axes as they are.
"""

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
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.ops.attention_blocks import Views
from fuser_dist.ops.attention_op import Attention, AttentionBackward, MaskedBy, OperandGradient
from fuser_dist.ops.contraction import Contract
from fuser_dist.ops.placement import Reshard, follow
from fuser_dist.ops.pointwise import widened
from fuser_dist.ops.tensor_view import TensorView, apply


def with_settled_results(traced: Fusion) -> tuple[Fusion, Propagation]:
    """The fusion, with a `Reshard` on each result that would lie otherwise, and its placements."""
    fusion, attentions = _without_masks(traced)
    plan = propagate(fusion)
    model, modelled = fusion, plan
    if affected := {node for node, own in attentions.items() if _may_differ(own, plan)}:
        model = rewrite(traced, _StandIns(affected).visit)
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


def _without_masks(traced: Fusion) -> tuple[Fusion, dict[Node, Node]]:
    """The fusion that runs, and what each forward attention has become in it."""
    attentions = {node: node for node in traced.nodes if type(node.op) is Attention}
    if not any(isinstance(node.op, MaskedBy) for node in traced.nodes):
        return traced, attentions
    rewriter = Rewriter(traced)
    fusion = rewriter.run(_unmasked)
    live = set(fusion.nodes)
    made = {node: rewriter.new[node.outputs[0]].node for node in attentions}
    return fusion, {node: own for node, own in made.items() if own and own in live}


def _unmasked(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
    return inputs[:1] if isinstance(node.op, MaskedBy) else None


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
            lying[tensor] = common(plan.shardings[tensor], needs[tensor]) if ends else own
    return [lying[tensor] for tensor in fusion.outputs]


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
    assert isinstance(op, Attention)
    if op.is_plain:
        return op.causal and bool(placement.operands[0].cuts[2])
    return placement.mesh is not None and placement.mesh.size > 1


@dataclass(frozen=True)
class _OnWholeSequences(Attention):
    def rule(self, *shapes: Shape) -> Rule:
        rule = super().rule(*shapes)
        return replace(rule, whole=rule.whole | {"s"})


class _Products:
    """An attention as two products. Only the shapes and the cuts of it are right.

    The key heads are an axis of their own, which holds a cut even if there is one head.
    """

    def __init__(self, op: Attention, inputs: Sequence[Tensor], mask: Tensor | None) -> None:
        p = op.parts(list(map(TensorView, inputs)))
        self.k, self.v, self.q = p.k, p.v, Views().grouped(p.q, p.k)
        self.first = Contract("bhgsd", "bhtd", "bhgst", p.k.dtype)
        self.second = Contract("bhgst", "bhte", "bhgse", p.k.dtype)
        self.shape = (*p.q.shape[:3], p.k.shape[2])
        scores = apply(self.first, self.q, p.k)
        # The search for specs prices programs that have only the formula.
        for own in [TensorView(mask)] if mask else op.formula.apply(p.leaves):
            if own is not None:
                own = Views().grouped(ops.broadcast_to(own, self.shape), p.k)
                scores = ops.where(own, scores, 0) if own.dtype == BOOL else scores + own
        top = ops.max(scores, -1, keepdims=True)
        self.weights = ops.astype(scores - top, p.k.dtype)
        (shape, _), (log_shape, dtype) = op.infer(*inputs)
        self.result = apply(self.second, self.weights, p.v).reshape(shape)
        top = ops.astype(top, dtype).reshape((*shape[:3], 1))
        self.log_total = ops.broadcast_to(top, log_shape)

    def gradients(self, cotangent: TensorView) -> Sequence[TensorView]:
        grouped = Views().grouped(cotangent, self.k)
        dw, dv = self.second.gradient([grouped], [self.weights, self.v], None)
        ds = follow(dw, self.weights) * self.weights
        dq, dk = self.first.gradient([ds], [self.q, self.k], None)
        return follow(dq, self.q).reshape((*self.shape[:3], self.q.shape[4])), dk, dv


class _StandIns:
    """Replaces the `affected` attentions, and their gradients, by what they count as."""

    def __init__(self, affected: set[Node]) -> None:
        self.affected = affected
        self.products: dict[Tensor, _Products] = {}  # each by its log of totals
        self.masks: dict[Tensor, Tensor] = {}  # each by the queries that it marks

    def visit(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if isinstance(node.op, MaskedBy):
            self.masks[node.outputs[0]] = inputs[1]
        if not isinstance(op := node.op, Attention):
            return _unmasked(node, inputs)
        if node in self.affected:
            if op.is_plain:
                return current_builder().emit(op.related(_OnWholeSequences), *inputs)
            mask = self.masks.get(node.inputs[0])
            own = self.products[node.outputs[1]] = _Products(op, inputs, mask)
            return own.result.tensor, own.log_total.tensor
        if not isinstance(op, AttentionBackward) or node.inputs[-2] not in self.products:
            return None
        if isinstance(op, OperandGradient):
            return [widened(TensorView(inputs[op.operand])).tensor]
        grads = self.products[node.inputs[-2]].gradients(TensorView(inputs[-1]))
        return [grad.tensor for grad in grads]
