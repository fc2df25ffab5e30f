"""The ways in which an op could run, besides the one that propagation planned."""

import math
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from fuser_dist.ir.dtypes import BOOL
from fuser_dist.ir.factors import Rule, factors_of
from fuser_dist.ir.nodes import Kind, Node, Op, Stretches
from fuser_dist.lowering.spmd.propagate import Placement, extended, place
from fuser_dist.lowering.spmd.scans import in_order
from fuser_dist.lowering.spmd.splices import fitted
from fuser_dist.mesh.cuts import plain_cut
from fuser_dist.mesh.sharding import Sharding


class Way(Enum):
    AS_IS = "as is"  # each rank applies the op to its parts
    SPLICE = "splice"  # see `splices.py`
    LOOK_UP = "look up"  # each rank gives what it owns of a slice, and the parts are summed
    SCAN = "scan"  # see `scans.py`


class Option(NamedTuple):
    """What the op then needs of each operand, and gives.

    One that `overrules` drops a cut that was planned. The others only add cuts, or keep them.
    """

    operands: tuple[Sharding, ...]
    results: tuple[Sharding, ...]
    way: Way = Way.AS_IS
    overrules: bool = False


def options(
    node: Node, planned: Placement, given: Sequence[Sharding], wanted: Sharding | None = None
) -> Iterator[Option]:
    """For operands that lie as `given`, and a first result that some user has `wanted`."""
    mesh = planned.mesh
    if mesh is None or any(own.mesh not in (None, mesh) for own in given):
        return
    if any(cut.stored for _, cuts in planned.cutting for cut in cuts):
        return
    settled = tuple([own.in_use().with_pending(()) for own in given])
    wanted = wanted.in_use() if wanted is not None and wanted.mesh == mesh else None
    yield from _other_cuts(node.rule, planned, settled, wanted)
    if any(own.has_stored for own in given):
        return
    if stretches := node.op.stretches(node):
        yield from _spliced(node, stretches, planned.results[0], settled)
    elif running := node.op.running:
        # A replicated operand, such as a broadcast cotangent, is cut first if the result will be.
        if cut := next((s for s in (settled[0], wanted) if s and s.cuts[running.axis]), None):
            ordered = (in_order(cut, running.axis),)
            yield Option(ordered, ordered, Way.SCAN)
    elif node.op.kind is Kind.CONSTRAINED and node.rule.whole:
        yield from _cut_elsewhere(node.rule, planned, settled[0])


@lru_cache(maxsize=4096)
def _other_cuts(
    rule: Rule, planned: Placement, given: tuple[Sharding, ...], wanted: Sharding | None
) -> list[Option]:
    """The planned cuts with any that the operands add; then with each tensor's own cuts first."""
    order = range(len(given)) if rule.priority is None else rule.priority
    offers = [rule.read(rule.operands[i], given[i]) for i in order]
    firsts = [*offers, *([rule.read(rule.results[0], wanted)] if wanted else [])]
    cuttings = [extended(rule, planned.cutting, offers)]
    cuttings += [extended(rule, (), [first, *offers, dict(planned.cutting)]) for first in firsts]
    found = {(planned.operands, planned.results): False}
    for i, cutting in enumerate(cuttings):
        placement = place(rule, planned.mesh, cutting)
        found.setdefault((placement.operands, placement.results), i > 0)
    return [Option(*key, overrules=overrules) for key, overrules in found.items()][1:]


def _cut_elsewhere(rule: Rule, planned: Placement, given: Sharding) -> Iterator[Option]:
    """The cuts of an axis that must be whole go to the longest other one: to sort the columns of a
    matrix that is cut by rows, each rank takes some columns."""
    cutting, kept = dict(planned.cutting), planned.operands[0].cut_axes
    lost = [cut for cuts in given.cuts for cut in cuts if cut.axis not in kept]
    free = [f for f in factors_of(rule.operands[0]) if f not in rule.whole | rule.combined]
    if lost and free:
        factor = max(free, key=rule.extents.__getitem__)
        added = [plain_cut(cut.axis, cut.size, rule.extents[factor]) for cut in lost]
        cutting[factor] = (*cutting.get(factor, ()), *added)
        placement = place(rule, planned.mesh, tuple(cutting.items()))
        yield Option(placement.operands, placement.results, overrules=True)


def _spliced(
    node: Node, stretches: Stretches, planned: Sharding, given: Sequence[Sharding]
) -> Iterator[Option]:
    axis, extent = stretches.axis, planned.shape[stretches.axis]
    leader = max(given, key=lambda own: bool(own.cuts[axis]) * own.shape[axis])
    axes = {cut.axis for cut in leader.cuts[axis]}
    if not axes:
        return
    uncut = leader._replace(shape=planned.shape).with_cuts(axis, ())
    targets = []
    if axes <= {cut.axis for cut in planned.cuts[axis]}:
        targets.append(planned)
    if extent >= math.prod(cut.size for cut in leader.cuts[axis]):
        cuts = tuple(plain_cut(cut.axis, cut.size, extent) for cut in leader.cuts[axis])
        targets.append(uncut.with_cuts(axis, cuts))
    for target in dict.fromkeys(targets):
        yield Option(tuple(fitted(own, target, axis) for own in given), (target,), Way.SPLICE)
    if len(given) == 1:
        combine = "max" if node.outputs[0].dtype == BOOL else "sum"
        parts = uncut._replace(pending=tuple(sorted(axes)), combine=combine)
        yield Option((leader,), (parts,), Way.LOOK_UP)


def shortlist(node: Node, given: Sharding) -> tuple[int, Op, Op] | None:
    """The op's `shortlist`, if the axis that it needs whole is cut."""
    if node.op.kind is not Kind.CONSTRAINED:
        return None
    stages = node.op.shortlist(node, [math.prod(cut.size for cut in cuts) for cuts in given.cuts])
    return stages if stages and given.cuts[stages[0]] else None


def left_pending(node: Node, planned: Placement, given: Sequence[Sharding]) -> Option | None:
    """How a linear op works on partial sums and leaves them pending.

    None if it cannot, or if its result is larger than they are and so dearer to combine.
    """
    linear = node.op.linear_in(node)
    partial = [given[i] for i in linear]
    pending = partial[0].pending if partial else ()
    # A view lets a maximum or a product pass as well.
    combine = given[0].combine if node.op.kind is Kind.VIEW else "sum"
    if not pending or any((s.pending, s.combine) != (pending, combine) for s in partial):
        return None
    if node.outputs[0].nbytes > sum(node.inputs[i].nbytes for i in linear):
        return None
    rule, cutting = node.rule, []
    for factor, cuts in planned.cutting:
        kept = next((i for i, cut in enumerate(cuts) if cut.axis in pending), len(cuts))
        cutting += [(factor, cuts[:kept])] if kept else []
    offers = [rule.read(rule.operands[i], given[i]) for i in linear]
    placement = place(rule, planned.mesh, extended(rule, tuple(cutting), offers))
    operands = list(placement.operands)
    for i in linear:
        operands[i] = operands[i]._replace(pending=pending, combine=combine)
        if not operands[i].same_owners(given[i]):
            return None
    if any(own.pending and own.combine != combine for own in placement.results):
        return None
    results = [
        s._replace(pending=tuple(sorted(s.pending + pending)), combine=combine)
        for s in placement.results
    ]
    return Option(tuple(operands), tuple(results))
