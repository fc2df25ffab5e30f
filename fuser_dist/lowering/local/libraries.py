"""Picks the call that computes each library op, and writes out the ops that no call serves."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fuser_dist.errors import BackendError
from fuser_dist.ir.fusion import Fusion, Rewriter, current_builder, rewrite
from fuser_dist.ir.library import LibraryOp
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.ir.target import Target
from fuser_dist.lowering.local.accumulating import offer_accumulating_gemm
from fuser_dist.lowering.local.attention import offer_attention
from fuser_dist.lowering.local.gemm import offer_gemm
from fuser_dist.lowering.local.grouped_gemm import offer_grouped_gemm
from fuser_dist.lowering.local.offers import Offer, Provider, Surroundings
from fuser_dist.lowering.local.scaled_gemm import offer_scaled_gemm

# Asked in this order, and before the op's own launch. The first offer wins.
PROVIDERS: list[Provider] = [
    offer_scaled_gemm,
    offer_accumulating_gemm,
    offer_gemm,
    offer_grouped_gemm,
    offer_attention,
]


def choose_libraries(fusion: Fusion, target: Target) -> Fusion:
    while True:
        around = Surroundings(target, fusion.consumers(), set(fusion.outputs))
        answers = {n: best_offer(n, around) for n in fusion.nodes if isinstance(n.op, LibraryOp)}
        refusals = {node: answer for node, answer in answers.items() if isinstance(answer, str)}
        if not refusals:
            return _with_calls(fusion, [own for own in answers.values() if isinstance(own, Offer)])
        fusion = rewrite(fusion, partial(_write_out, refusals))  # which may add library ops


def best_offer(node: Node, around: Surroundings) -> Offer | str:
    """The call for a library op, with the earlier refusals as notes; or why there is none."""
    refusals: list[str] = []
    for provider in (*PROVIDERS, _own_offer):
        answer = provider(node, around)
        if isinstance(answer, Offer):
            notes = (*refusals, *answer.op.notes)
            return answer._replace(op=replace(answer.op, notes=notes)) if refusals else answer
        refusals += [answer] if answer else []
    return "; ".join(refusals)


def expected_offer(node: Node, around: Surroundings) -> Offer | None:
    """For the global stage, which asks on global shapes what a call will absorb.

    It must give all ranks the same answer, so it asks about the default target.
    """
    answer = best_offer(node, around) if isinstance(node.op, LibraryOp) else None
    return answer if isinstance(answer, Offer) else None


def _own_offer(node: Node, around: Surroundings) -> Offer | str:
    assert isinstance(node.op, LibraryOp)
    on_gpu = around.target.backend != "cpu"
    if node.op.library in around.target.missing:
        return f"{node.op.library} failed to start"
    if on_gpu and (refusal := node.op.refusal(around.target, *node.inputs)):
        return refusal

    def emit(op: LibraryOp, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if on_gpu:
            op, operands = op.for_gpu(*operands)
        return current_builder().emit(op, *operands, shardings=[t.sharding for t in node.outputs])

    return Offer(node.op, (node,), node.inputs, node.outputs, emit)


def _write_out(
    refusals: dict[Node, str], node: Node, inputs: list[Tensor]
) -> Sequence[Tensor] | None:
    if node not in refusals:
        return None
    results = node.op.composite(*inputs)
    if results is None:
        raise BackendError(f"{node.op.name} cannot run on 'cuda': {refusals[node]}", node.line)
    return results


def _with_calls(fusion: Fusion, offers: Sequence[Offer]) -> Fusion:
    """An op that stayed whole only so that a call might absorb it becomes its composite here."""
    calls = {offer.at: offer for offer in offers}
    absorbed = {node for offer in offers for node in offer.nodes}
    assert len(absorbed) == sum(len(offer.nodes) for offer in offers), "two calls share a node"
    with Rewriter(fusion) as rewriter:
        for node in fusion.nodes:
            if offer := calls.get(node):
                rewriter.stand_at(offer.nodes[0])
                op = replace(
                    offer.op, replicated=any(map(may_have_replicas, offer.nodes[0].outputs))
                )
                made = offer.emit(op, [rewriter.new[tensor] for tensor in offer.operands])
                rewriter.define(offer.results, made)
            elif node not in absorbed:
                rewriter.visit(node, lambda own, inputs: own.op.composite(*inputs))
    return rewriter.result()


def may_have_replicas(tensor: Tensor) -> bool:
    """A tensor inside a composite has no sharding to go by, so it may."""
    sharding = tensor.sharding
    if sharding is None or not sharding.mesh:
        return True
    mesh = sharding.mesh
    return math.prod(map(mesh.extent, sharding.cut_axes + sharding.pending)) < mesh.size
