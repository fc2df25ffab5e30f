"""The ways to cut a program, found by following one cut through the factor rules.

A way is what people call a kind of parallelism: the batch, the heads, the inner width of the MLPs.
It says which axis of each input to cut, and in which runs and units, so that the ops can follow.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fuser_dist.ir.factors import Dims, Factor
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.mesh.cuts import Cut, plain_cut, with_runs
from fuser_dist.mesh.sharding import Sharding


class AxisCut(NamedTuple):
    axis: int
    cut: Cut


class Way(NamedTuple):
    cuts: dict[int, AxisCut]  # for each group of inputs that it cuts
    factors: dict[Node, Factor]  # that it cuts, of the main ops

    @property
    def work(self) -> int:
        return sum(math.prod(node.rule.extents.values()) for node in self.factors)

    def clashes(self, other: "Way") -> bool:
        """Whether both cut the same input or op, and so need different mesh axes."""
        return bool(self.cuts.keys() & other.cuts or self.factors.keys() & other.factors)

    def lies_in(self, other: "Way") -> bool:
        """Whether it is `other`, stopped short where an op could not follow it."""
        axes = {(group, own.axis) for group, own in other.cuts.items()}
        return self.factors.items() <= other.factors.items() and all(
            (group, own.axis) in axes for group, own in self.cuts.items()
        )


def _seed(extent: int) -> Cut:
    """A cut over one rank passes every reshape, and learns on the way which units must be whole."""
    return plain_cut("x", 1, extent)


def _finer(a: Cut, b: Cut) -> Cut:
    """The cut with the run boundaries and whole units of both, or `a` if there is none."""
    if a == b:
        return a
    repeat = math.gcd(a.repeat, b.repeat)
    ends = [np.cumsum(cut.runs * (cut.repeat // repeat)) for cut in (a, b)]
    edges = np.union1d(*ends)
    units = [
        np.array(cut.units)[np.searchsorted(own, edges) % len(cut.units)]
        for cut, own in zip((a, b), ends, strict=True)
    ]
    runs, whole = np.diff(edges, prepend=0), np.lcm(*units)
    return a if (runs % whole).any() else with_runs(a, runs.tolist(), whole.tolist(), repeat)


def _is_main(node: Node) -> bool:
    """A product, attention, or a look-up, which is a product with rows of one 1."""
    kind = node.op.kind
    return kind is Kind.LIBRARY or (kind is not Kind.REDUCTION and bool(node.rule.combined))


def _sides(node: Node) -> Iterator[tuple[Tensor, Dims]]:
    return zip(node.inputs + node.outputs, node.rule.operands + node.rule.results, strict=True)


class _Flood:
    """Carries one cut in both directions. A tensor or a main op keeps the first that it gets."""

    def __init__(self, users: Mapping[Tensor, list[Node]], groups: Mapping[Tensor, int]) -> None:
        self.users, self.groups = users, groups
        self.cuts: dict[Tensor, AxisCut] = {}
        self.factors: dict[Node, Factor] = {}
        self.waiting: deque[Tensor] = deque()

    def reach(self, tensor: Tensor, axis: int, cut: Cut) -> None:
        old = self.cuts.get(tensor)
        if old is None or (old.axis == axis and (cut := _finer(old.cut, cut)) != old.cut):
            self.cuts[tensor] = AxisCut(axis, cut)
            self.waiting.append(tensor)

    def cross(self, node: Node, assignment: Mapping[Factor, tuple[Cut, ...]]) -> None:
        if _is_main(node):
            factor = next(iter(assignment))
            if self.factors.setdefault(node, factor) != factor:
                return
        for tensor, axes in _sides(node):
            for axis, cuts in enumerate(node.rule.sharding(axes, assignment, None).cuts):
                if cuts:
                    self.reach(tensor, axis, cuts[0])

    def way(self) -> Way:
        while self.waiting:
            tensor = self.waiting.popleft()
            axis, cut = self.cuts[tensor]
            sharding = Sharding.replicated(None, tensor.shape).with_cuts(axis, (cut,))
            for node in filter(None, (tensor.node, *self.users[tensor])):
                for own, axes in _sides(node):
                    if own is tensor and (assignment := node.rule.read(axes, sharding)):
                        self.cross(node, assignment)
            if tensor in self.groups:
                for other, group in self.groups.items():
                    if group == self.groups[tensor]:
                        self.reach(other, axis, cut)
        cuts = {group: self.cuts[t] for t, group in self.groups.items() if t in self.cuts}
        return Way(cuts, self.factors)


def find_ways(fusion: Fusion, groups: Mapping[Tensor, int]) -> list[Way]:
    """The ways that cut any of the inputs in `groups`. Those that share most work come first."""
    users = fusion.consumers()
    ways: list[Way] = []
    for node in fusion.nodes:
        for factor, extent in node.rule.extents.items() if node.op.kind is Kind.LIBRARY else ():
            known = any(way.factors.get(node) == factor for way in ways)
            if extent > 1 and factor not in node.rule.whole and not known:
                flood = _Flood(users, groups)
                flood.cross(node, {factor: (_seed(extent),)})
                ways.append(flood.way())
    for tensor, group in groups.items():
        for axis, extent in enumerate(tensor.shape):
            known = any(group in way.cuts and way.cuts[group].axis == axis for way in ways)
            if extent > 1 and not known:
                flood = _Flood(users, groups)
                flood.reach(tensor, axis, _seed(extent))
                ways.append(flood.way())
    # A later way never lies in an earlier one, which would have reached its seed.
    useful = [way for i, way in enumerate(ways) if not any(map(way.lies_in, ways[i + 1 :]))]
    return sorted((way for way in useful if way.cuts), key=lambda way: -way.work)


def families(ways: Sequence[Way]) -> list[list[Way]]:
    """Sets of ways that can share a mesh axis, as the heads, the MLPs and the vocabulary can."""
    found: list[list[Way]] = []
    for first in ways:
        if first not in itertools.chain(*found):
            found.append([first])
            for way in ways:
                if not any(map(way.clashes, found[-1])):
                    found[-1].append(way)
    return found
