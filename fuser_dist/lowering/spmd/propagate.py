"""Infers how every op is cut, from the few shardings that the user gave.

A forward sweep lets each op take its operands' cuts, by its fixed priority. A backward sweep adds
the cuts that *all* consumers of a result want, so it only ever saves work. Cuts are only added,
so the sweeps reach a fixed point.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fuser_dist.errors import ShardingError
from fuser_dist.ir.factors import Assignment, Factor, Rule
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.mesh.cuts import Cuts, same_owners
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding

Cutting = tuple[tuple[Factor, Cuts], ...]


class Placement(NamedTuple):
    """How an op runs: its factors' cuts, what it needs of each operand, and what it gives."""

    mesh: DeviceMesh | None
    cutting: Cutting
    operands: tuple[Sharding, ...]
    results: tuple[Sharding, ...]


class Propagation(NamedTuple):
    placements: dict[Node, Placement]
    shardings: dict[Tensor, Sharding]  # never pending


@lru_cache(maxsize=8192)
def place(rule: Rule, mesh: DeviceMesh | None, cutting: Cutting) -> Placement:
    assignment = dict(cutting)
    return Placement(
        mesh,
        cutting,
        tuple(rule.sharding(axes, assignment, mesh) for axes in rule.operands),
        tuple(rule.result_sharding(i, assignment, mesh) for i in range(len(rule.results))),
    )


def propagate(fusion: Fusion) -> Propagation:
    """An input without a sharding gets the one that its consumers want."""
    shardings = {t: t.sharding or Sharding.replicated(None, t.shape) for t in fusion.inputs}
    placements: dict[Node, Placement] = {}
    rules = {node: node.rule for node in fusion.nodes if not node.op.sets_sharding}

    def settle(node: Node, placement: Placement) -> bool:
        if placements.get(node) == placement:
            return False
        placements[node] = placement
        for tensor, sharding in zip(node.outputs, placement.results, strict=True):
            shardings[tensor] = sharding.with_pending(()) if sharding.pending else sharding
        return True

    refined = True
    while refined:
        for node in fusion.nodes:
            operands = tuple([shardings[tensor] for tensor in node.inputs])
            settle(node, _forward(node, rules.get(node), operands, placements.get(node)))
        refined = False
        wanted: dict[Tensor, Sharding] = {}
        for node in reversed(fusion.nodes):
            rule, placement = rules.get(node), placements[node]
            if rule is not None and not rule.rigid:
                placement = _backward(rule, placement, tuple([wanted.get(t) for t in node.outputs]))
                refined |= settle(node, placement)
            for tensor, need in zip(node.inputs, placement.operands, strict=False):
                wanted[tensor] = agreed(wanted[tensor], need) if tensor in wanted else need
    for tensor in fusion.inputs:
        if tensor.sharding is None and tensor in wanted:
            shardings[tensor] = wanted[tensor]
    return Propagation(placements, shardings)


def _forward(
    node: Node, rule: Rule | None, operands: tuple[Sharding, ...], before: Placement | None
) -> Placement:
    if rule is None:
        target = node.op.target_sharding(*operands)
        if target.mesh is None:
            target = target._replace(mesh=operands[0].mesh)
        return Placement(target.mesh, (), (target,), (target,))
    mesh, *others = dict.fromkeys([s.mesh for s in operands if s.mesh is not None]) or [None]
    if others and not node.scope.derived:
        raise ShardingError(
            f"{node.op.name}: its operands lie on {mesh} and on {others[0]}; "
            "move one with ops.reshard(x, spec, mesh)",
            node.line,
        )
    if others:  # a tensor on no mesh was used on several, and its gradients meet on the first
        operands = tuple(
            s if s.mesh == mesh else Sharding.replicated(None, s.shape) for s in operands
        )
    if before is not None and mesh in (None, before.mesh):
        return take_cuts(rule, node.op.kind, before.mesh, before.cutting, operands)
    return take_cuts(rule, node.op.kind, mesh, (), operands)


@lru_cache(maxsize=8192)
def take_cuts(
    rule: Rule,
    kind: Kind,
    mesh: DeviceMesh | None,
    cutting: Cutting,
    operands: tuple[Sharding, ...],
) -> Placement:
    order = range(len(operands)) if rule.priority is None else rule.priority
    as_given = [operands[i] if rule.rigid else operands[i].in_use() for i in order]
    offers = [rule.read(rule.operands[i], s) for i, s in zip(order, as_given, strict=True)]
    if rule.kept_first:
        offers = [{f: c for f, c in o.items() if f not in rule.combined} for o in offers] + offers
    if _works_in_storage(rule, kind, operands):
        offers += [rule.read(rule.operands[i], operands[i]) for i in order]
    return place(rule, mesh, extended(rule, cutting, offers))


def _works_in_storage(rule: Rule, kind: Kind, operands: Sequence[Sharding]) -> bool:
    """Whether the op can work on `Stored` shards as they lie, with no gather.

    A cast, an optimizer step or a gradient's norm can. An op that also reads an ordinary tensor
    as large as the stored ones gathers them.
    """
    if kind is not Kind.REDUCTION and (kind not in (Kind.VIEW, Kind.POINTWISE) or rule.combined):
        return False
    largest = max((math.prod(s.shape) for s in operands if s.has_stored), default=0)
    return all(s.has_stored or math.prod(s.shape) < largest for s in operands)


@lru_cache(maxsize=8192)
def _backward(rule: Rule, now: Placement, wanted: tuple[Sharding | None, ...]) -> Placement:
    mesh, offers = now.mesh, []
    for axes, need in zip(rule.results, wanted, strict=True):
        if need is not None and need.mesh is not None and mesh in (None, need.mesh):
            mesh = need.mesh
            offers.append(rule.read(axes, need))
    if now.mesh is None and any(need is not None and need.mesh != mesh for need in wanted):
        return now
    return place(rule, mesh, extended(rule, now.cutting, offers))


def extended(rule: Rule, cutting: Cutting, offers: Sequence[Assignment]) -> Cutting:
    assignment = dict(cutting)
    for offer in offers:
        assignment = rule.extend(assignment, offer)
    return tuple(assignment.items())


def agreed(a: Sharding, b: Sharding) -> Sharding:
    """The finest sharding from which both can be had without communication."""
    if a == b:
        return a
    if a.mesh != b.mesh:
        return Sharding.replicated(None, a.shape)
    cuts = []
    for extent, left, right in zip(a.shape, a.cuts, b.cuts, strict=True):
        count = min(len(left), len(right))
        while not all(same_owners(extent, left[:n], right[:n]) for n in range(1, count + 1)):
            count -= 1
        cuts.append(left[:count])
    return a._replace(cuts=tuple(cuts))
