"""Keeps how a program's results lie apart from how its attention runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fuser_dist import ops
from fuser_dist.ir.factors import Rule, Shape
from fuser_dist.ir.fusion import Fusion, Rewriter, current_builder, rewrite
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.lowering.spmd.propagate import Propagation, propagate
from fuser_dist.ops.attention_blocks import Views
from fuser_dist.ops.attention_op import Attention
from fuser_dist.ops.placement import Reshard
from fuser_dist.ops.tensor_view import TensorView


@dataclass(frozen=True)
class _OnWholeSequences(Attention):
    def rule(self, *shapes: Shape) -> Rule:
        rule = super().rule(*shapes)
        return replace(rule, whole=rule.whole | {"s"})


def with_settled_results(fusion: Fusion, plan: Propagation) -> Fusion:
    """Results lie as if causal attention needed whole sequences, and as if any with a mask were
    two products. The fusion stays the same object if they do already."""
    affected = {node for node in fusion.nodes if _may_differ(node, plan)}
    if not affected:
        return fusion

    def stand_in(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node not in affected or not isinstance(op := node.op, Attention):
            return None
        if op.is_plain:
            return current_builder().emit(op.related(_OnWholeSequences), *inputs)
        return _as_products(op, inputs)

    other = rewrite(fusion, stand_in)
    settled = propagate(other).shardings
    wanted = [settled[tensor] for tensor in other.outputs]
    if wanted == [plan.shardings[tensor] for tensor in fusion.outputs]:
        return fusion
    with Rewriter(fusion) as rewriter:
        pins = {
            t: own
            for t, own in zip(fusion.outputs, wanted, strict=True)
            if own != plan.shardings[t]
        }
        pinned = {}
        for node in fusion.nodes:
            rewriter.visit(node)
            for tensor in pins.keys() & node.outputs:
                (pinned[tensor],) = rewriter.emit(Reshard(pins[tensor]), rewriter.new[tensor])
    return rewriter.result([pinned.get(t) or rewriter.new[t] for t in fusion.outputs])


def _may_differ(node: Node, plan: Propagation) -> bool:
    op = node.op
    if type(op) is not Attention:
        return False
    needs = plan.placements[node].operands
    if op.is_plain:
        return op.causal and bool(needs[0].cuts[2])
    given = (plan.shardings[tensor].in_use() for tensor in node.inputs)
    return any(
        own and own != need
        for has, wants in zip(given, needs, strict=True)
        for own, need in zip(has.cuts, wants.cuts, strict=True)
    )


def _as_products(op: Attention, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Only the shapes and the cuts of this are right."""
    on, p = Views(), op.parts(list(map(TensorView, inputs)))
    scores, (keep, bias) = on.scores(p.q, p.k), op.formula.apply(p.leaves)
    if bias is not None:
        bias = bias if keep is None else ops.where(keep, bias, 0)
        scores = scores + ops.broadcast_to(bias, scores.shape)
    elif keep is not None:
        scores = ops.where(ops.broadcast_to(keep, scores.shape), scores, 0)
    log_total = ops.broadcast_to(ops.max(scores, -1, keepdims=True), op.infer(*inputs)[1][0])
    return on.by_query(scores, p.v).tensor, log_total.tensor
