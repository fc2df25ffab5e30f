"""Chooses the cuts of each group of inputs.

It starts from one family of ways on each mesh axis. It then prices single changes, and an integer
program picks those that together save most time within the memory. Effort is counted in plans and
never in seconds, and all runs in a fixed order, so that every rank gets the same answer.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from fuser_dist.lowering.search.pricing import Price
from fuser_dist.lowering.search.ways import AxisCut, Way, families
from fuser_dist.mesh.cuts import plain_cut
from fuser_dist.mesh.device_mesh import AXES, DeviceMesh
from fuser_dist.mesh.sharding import Sharding

# What each mesh axis cuts of each group, as sorted ((group, mesh axis), cut) pairs.
Choice = tuple[tuple[tuple[int, str], AxisCut], ...]
Change = Mapping[tuple[int, str], AxisCut | None]

_BEAM = 3  # starts that are carried from one mesh axis to the next
_STARTS = 4  # that get a plan; up to three times as many while none fits
_SLOWER = 1.1  # what a sketch finds this much slower gets no plan, unless memory is short
_SLACK_SECONDS = 30e-6  # a sketch does not count launches, which decide in a small program
_GAIN = 1e-3  # of the time or the bytes, that a change must save
_SMALL = 1e-3  # a group with less than this share of the bytes is never `Stored`


@dataclass(frozen=True)
class Free:
    """Inputs that get one spec."""

    mesh: DeviceMesh
    shape: tuple[int, ...]
    nbytes: int  # of all of them

    def sharding(self, group: int, choice: Choice) -> Sharding:
        own = [cut for (number, _), cut in choice if number == group]
        result = Sharding.replicated(self.mesh, self.shape)
        for axis, cut in sorted(own, key=lambda c: (c.cut.stored, -AXES.index(c.cut.axis))):
            result = result.with_cuts(axis, (*result.cuts[axis], cut))
        return result

    def ranks(self, mesh_axis: str) -> int:
        return self.mesh.extent(mesh_axis) if mesh_axis in self.mesh.axes else 1


def _changed(choice: Choice, *changes: Change) -> Choice:
    cuts: dict[tuple[int, str], AxisCut | None] = dict(choice)
    for change in changes:
        cuts.update(change)
    return tuple(sorted((key, cut) for key, cut in cuts.items() if cut is not None))


def _close(seconds: float, best: float) -> bool:
    return seconds < _SLOWER * best + _SLACK_SECONDS


class Search:
    def __init__(
        self,
        groups: Sequence[Free],
        ways: Sequence[Way],
        sketch: Callable[[Choice], Price],
        estimate: Callable[[Choice], Price],
        plans: int,
    ) -> None:
        """`estimate` is asked about `plans` times in one `best`. A price may be infinite."""
        self.groups, self.ways, self.plans = groups, ways, plans
        self.sketch, self.estimate = cache(sketch), cache(estimate)
        self.axes = [a for a in AXES[::-1] if any(group.ranks(a) > 1 for group in groups)]
        least = _SMALL * sum(group.nbytes for group in groups)
        self.large = [g for g, group in enumerate(groups) if group.nbytes >= least]

    def best(self, limit: float) -> Choice:
        """The fastest that it finds within `limit` bytes, or else the smallest.

        `start` is then the best of the choices from which it set out.
        """
        self.limit, self.budget = limit, self.plans
        self.tried: dict[Choice, Price] = {}
        for choice in self._all_if_few():
            self._price(choice)
        if self.tried:
            self.start = self._leader()
            return self.start
        for start in self._starts()[: 3 * _STARTS]:
            fitting = [self.sketch(c).seconds for c in self.tried if self._fits(c)]
            slow = fitting and not _close(self.sketch(start).seconds, 1.3 * min(fitting))
            if slow or (fitting and len(self.tried) >= _STARTS):
                break
            self._price(start)
        self.start, *others = sorted(self.tried, key=self._score)
        self._improve(self.start)
        for start in sorted(others, key=lambda choice: self.tried[choice].seconds):
            if _close(self.tried[start].seconds, self.tried[self._leader()].seconds):
                self._improve(start)
        return self._leader()

    def adjusted(self, limit: float) -> Choice:
        """Goes on from the last `best`, whose limit was a little off."""
        self.limit, self.budget = limit, len(self.tried) + self.plans // 4
        if not self._fits(self._leader()):
            self._improve(self._leader())
        return self._leader()

    def _leader(self) -> Choice:
        return min(self.tried, key=self._score)

    def _price(self, choice: Choice) -> Price:
        return self.tried.setdefault(choice, self.estimate(choice))

    def _fits(self, choice: Choice) -> bool:
        return self._price(choice).nbytes <= self.limit

    def _score(self, choice: Choice) -> tuple[float, float]:
        seconds, nbytes = self._price(choice)
        return math.inf if seconds == math.inf else max(nbytes - self.limit, 0), seconds

    def _along(self, way: Way, mesh_axis: str) -> Change:
        return {
            (g, mesh_axis): AxisCut(axis, cut._replace(axis=mesh_axis, size=ranks))
            for g, (axis, cut) in way.cuts.items()
            if (ranks := self.groups[g].ranks(mesh_axis)) > 1
        }

    def _storing(self, choice: Choice, g: int, mesh_axis: str) -> Change:
        """Stores a group along its outermost axis that divides evenly, if it has one."""
        group = self.groups[g]
        ranks, sharding = group.ranks(mesh_axis), group.sharding(g, choice)
        shape, used = sharding.largest_shape(), sharding.in_use().cuts
        axes = [i for i, extent in enumerate(shape) if extent > 1 and ranks > 1]
        if not axes:
            return {}
        axis = min(axes, key=lambda i: (-shape[i] % ranks / shape[i], bool(used[i])))
        cut = plain_cut(mesh_axis, ranks, group.shape[axis])._replace(stored=True)
        return {(g, mesh_axis): AxisCut(axis, cut)}

    def _all_if_few(self) -> list[Choice]:
        """Every choice, if there are plans enough for them all."""
        options = []
        for g, mesh_axis in itertools.product(range(len(self.groups)), self.axes):
            changes = [self._along(way, mesh_axis) for way in self.ways]
            cuts = (own.get((g, mesh_axis)) for own in (*changes, self._storing((), g, mesh_axis)))
            options.append([{(g, mesh_axis): cut} for cut in dict.fromkeys((None, *cuts))])
        if math.prod(map(len, options)) > self.plans:
            return []
        return [_changed((), *changes) for changes in itertools.product(*options)]

    def _starts(self) -> list[Choice]:
        """A family on each mesh axis, with all that it leaves whole `Stored`, or none of it."""
        beam: list[Choice] = [()]
        for mesh_axis in self.axes:
            grown = (
                _changed(choice, *(self._along(way, mesh_axis) for way in family))
                for choice in beam[:_BEAM]
                for family in ([], *families(self.ways))
            )
            beam = self._ranked(grown, math.inf)
        storing = [self.axes[:i] for i in range(len(self.axes) + 1)] + [self.axes[-1:]]
        starts = (self._with_stored(bare, axes) for bare in beam[: 2 * _BEAM] for axes in storing)
        return self._ranked(starts, self.limit)

    def _with_stored(self, choice: Choice, mesh_axes: Sequence[str]) -> Choice:
        for mesh_axis in mesh_axes:
            whole = [g for g in self.large if (g, mesh_axis) not in dict(choice)]
            choice = _changed(choice, *(self._storing(choice, g, mesh_axis) for g in whole))
        return choice

    def _ranked(self, choices: Iterable[Choice], limit: float) -> list[Choice]:
        """The fastest first. Where the arguments alone are too large, they are all that counts."""

        def key(choice: Choice) -> tuple[int, float]:
            seconds, nbytes = self.sketch(choice)
            # Arguments of nearly one size tie, and the faster tends to have smaller temporaries.
            return 0 if nbytes <= limit else 1 + round(4 * math.log2(nbytes + 1)), seconds

        return sorted(dict.fromkeys(choices), key=key)

    def _changes(self, choice: Choice) -> Iterator[Change]:
        now = dict(choice)
        for mesh_axis in self.axes:
            for way in self.ways:
                change = self._along(way, mesh_axis)
                in_place = all(now.get(key) == cut for key, cut in change.items())
                yield dict.fromkeys(change) if in_place else change
                yield from ({key: cut} for key, cut in change.items() if key[0] in self.large)
            for g in self.large:
                without = {(g, mesh_axis): None}
                yield without
                yield self._storing(_changed(choice, without), g, mesh_axis)

    def _improve(self, choice: Choice) -> None:
        while (left := self.budget - len(self.tried)) > 0:
            changes = {_changed(choice, change): change for change in self._changes(choice)}
            changes.pop(choice, None)
            near = self._promising(choice, changes)[: min(left, self.plans // 3)]
            near = [other for other in near if self._price(other).seconds < math.inf]
            if not near:
                return
            taken = self._knapsack(choice, {other: changes[other] for other in near})
            better = min([_changed(choice, *taken), *near], key=self._score)
            (excess, seconds), (old_excess, old_seconds) = map(self._score, (better, choice))
            if excess >= old_excess and (excess > 0 or seconds > (1 - _GAIN) * old_seconds):
                return
            choice = better

    def _promising(self, choice: Choice, others: Iterable[Choice]) -> list[Choice]:
        """Those that are worth a plan, the likeliest first."""
        seconds, nbytes = self.sketch(choice)
        if not self._fits(choice):
            return sorted(others, key=lambda c: (self.sketch(c).nbytes > nbytes, self.sketch(c)))
        near = [other for other in others if _close(self.sketch(other).seconds, seconds)]
        return sorted(
            near,
            key=lambda c: (abs(self.sketch(c).seconds - seconds) < _GAIN * seconds, self.sketch(c)),
        )

    def _knapsack(self, choice: Choice, changes: Mapping[Choice, Change]) -> list[Change]:
        """The best set of changes, if their effects add up. No two may touch the same group."""
        from scipy import optimize  # slow to import, and most programs never search

        base = self._price(choice)
        scale = np.array([base.seconds or 1, base.nbytes or 1], float)
        seconds, nbytes = ((np.array([*map(self._price, changes)], float) - base) / scale).T
        room = (min(self.limit, 1e3 * scale[1]) - base.nbytes) / scale[1]
        touched = [{g for g, _ in change} for change in changes.values()]
        rows = [[g in own for own in touched] + [0] for g in range(len(self.groups))]
        # The last variable is the excess over the limit, which outweighs any time.
        found = optimize.milp(
            [*(seconds + _GAIN / 10), 1e5],
            integrality=[1] * len(changes) + [0],
            bounds=optimize.Bounds(0, [1] * len(changes) + [np.inf]),
            constraints=optimize.LinearConstraint(
                [*rows, [*nbytes, -1]], ub=[1] * len(rows) + [room]
            ),
        )
        picks = found.x if found.success else ()
        return [change for change, x in zip(changes.values(), picks, strict=False) if x > 0.5]
