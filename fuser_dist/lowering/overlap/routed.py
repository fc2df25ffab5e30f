"""Finds the collectives that `RoutedRows` marks, and lets them skip rows where that is faster."""

import math
from collections.abc import Sequence

from fuser_dist.ir.fusion import Fusion, Rewriter, current_builder, rewrite
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.microbatches.marks import has_loops
from fuser_dist.lowering.overlap.meetings import can_meet
from fuser_dist.lowering.overlap.ordering import order
from fuser_dist.lowering.spmd.moves import Collective, Narrow
from fuser_dist.lowering.spmd.routed import RoutedCollective
from fuser_dist.ops.routing import RoutedRows
from fuser_dist.plan.cost import link_seconds, meeting_seconds


def find_routed(fusion: Fusion, rates: Rates) -> Fusion:
    """It runs once the collectives are there, and drops all marks."""
    marks = {node: node.op for node in fusion.nodes if isinstance(node.op, RoutedRows)}
    if not marks:
        return fusion
    rewriter, users = Rewriter(fusion), fusion.consumers()
    may_meet = rates.peer and not has_loops(fusion)

    def routed(collective: Node, mark: Node) -> Tensor | None:
        op, said, x = collective.op, marks[mark], collective.inputs[0]
        if not (isinstance(op, Collective) and may_meet):
            return None
        if op.mesh_axes != (said.axis,) or not can_meet(collective, rates):
            return None
        made = RoutedCollective.of(op, x, mark.inputs[1], said.share)
        operands, sharding = (rewriter.new[x], rewriter.new[mark.inputs[1]]), op.target
        return rewriter.emit(made, *operands, shardings=[sharding])[0] if made else None

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node in marks:  # the gather moves down here, where its mask is known
            *views, first = _back_from(node.inputs[0])
            is_private = all(
                len(users[t]) == 1 and t not in fusion.outputs for t in (*views, first)
            )
            gather = first.node if first.node and first.node.op.name == "allgather" else None
            if not (gather and is_private and (rows := routed(gather, node))):
                return inputs[:1]
            for view in reversed(views):
                assert view.node is not None
                (rows,) = rewriter.copy(view.node, [rows])
            return [rows]
        if node.op.name == "reduce_scatter":
            total = _back_from(node.inputs[0])[-1].node
            if total and total.op.kind is Kind.REDUCTION:
                mark = _back_from(total.inputs[0])[-1].node
                if mark in marks and (rows := routed(node, mark)):
                    return [rows]
        return None

    return rewriter.run(visit)


def _back_from(tensor: Tensor) -> list[Tensor]:
    """It, and those from which it follows element by element and in the same order."""
    chain = [tensor]
    while (node := chain[-1].node) and (node.op.keeps_order or isinstance(node.op, Narrow)):
        shapes = [own.placed.largest_shape() for own in (*node.inputs, *node.outputs)]
        if len(node.inputs) > 1 or len(set(map(math.prod, shapes))) > 1:
            break
        chain.append(node.inputs[0])
    return chain


def keep_routed_that_gain(fusion: Fusion, rates: Rates) -> Fusion:
    """Compute waits for all of a routed transfer, while NCCL may hide a dense one."""
    routed = [node for node in fusion.nodes if isinstance(node.op, RoutedCollective)]
    if not routed or rates.forces_peer:
        return fusion
    stalls = order(fusion, rates).stalls

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(op := node.op, RoutedCollective):
            return None
        group, nbytes = op.last_group, op.nbytes(inputs[0].dtype)
        dense, sparse = (
            link_seconds(op.routine, group, n, rates) for n in (nbytes, int(nbytes * op.share))
        )
        exposed = stalls.get(node, 0.0)
        cost = exposed + (dense - exposed) * rates.transfer_share
        if meeting_seconds("beside", (), 0.0, sparse, rates) < cost:
            return None
        return current_builder().emit(op.dense, inputs[0], shardings=[op.target])

    return rewrite(fusion, visit)
