"""Factor rules: how an op's axes correspond, and the one algorithm that carries cuts over them."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fuser_dist.mesh.cuts import (
    Cuts,
    block_cuts,
    join_cuts,
    merge_cuts,
    part_cuts,
    plain_cut,
    same_owners,
    split_cuts,
)
from fuser_dist.mesh.device_mesh import DeviceMesh
from fuser_dist.mesh.sharding import Sharding

Shape = tuple[int, ...]
Factor = Hashable
Assignment = Mapping[Factor, Cuts]


class Dim(NamedTuple):
    """One tensor axis: the product of its factors, or, if `joined`, the factors end to end.

    With a `block`, it has one entry for each that many positions of its one factor, as FP8's scales
    do. It follows cuts that keep the blocks whole. Under other cuts every rank has all of it.
    """

    factors: tuple[Factor, ...]
    joined: bool = False
    block: int = 1


Dims = tuple[Dim, ...]


def dims(*factors: Factor) -> Dims:
    """Axes of one factor each. None stands for an axis of extent 1 that no factor follows."""
    return tuple(Dim(() if factor is None else (factor,)) for factor in factors)


def broadcast_dims(shape: Shape, result: Shape) -> Dims:
    """The axes of an operand that broadcasts to `result`, whose factors are 0, 1, 2, ..."""
    first = len(result) - len(shape)
    return dims(*(i if n == result[i] else None for i, n in enumerate(shape, first)))


@dataclass(frozen=True, eq=False)
class Rule:
    """An einsum-like statement of an op.

    A rank may compute the op on any part of each factor that is not `whole`. Cutting a factor in
    `combined` leaves the results that lack it pending. `priority` orders the operands whose cuts
    are taken; `kept_first` takes cuts of other factors before those of combined ones; a `rigid`
    op takes no cuts from its consumers.
    """

    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    extents: Mapping[Factor, int]
    whole: frozenset[Factor] = frozenset()
    combined: frozenset[Factor] = frozenset()
    combine: str = "sum"
    priority: tuple[int, ...] | None = None
    kept_first: bool = False
    rigid: bool = False
    # Factors that share a joined axis, and so are cut over the same mesh axes.
    families: dict[Factor, tuple[Factor, ...]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for axes in self.operands + self.results:
            for dim in axes:
                if dim.joined:
                    self.families.update(dict.fromkeys(dim.factors, dim.factors))

    def read(self, axes: Dims, sharding: Sharding) -> dict[Factor, Cuts]:
        """The cuts that `sharding` gives each factor, less those the op cannot follow."""
        found: dict[Factor, Cuts] = {}
        for dim, cuts in zip(axes, sharding.cuts, strict=True):
            if dim.block > 1:
                count, rest = divmod(self.extents[dim.factors[0]], dim.block)
                found[dim.factors[0]] = () if rest else merge_cuts((count, dim.block), (cuts, ()))
            elif cuts and dim.factors:
                extents = tuple(self.extents[factor] for factor in dim.factors)
                parts = (part_cuts if dim.joined else split_cuts)(extents, cuts)
                found.update(zip(dim.factors, parts, strict=True))
        return {f: cuts for f, cuts in found.items() if cuts and f not in self.whole}

    def extend(self, assignment: Assignment, offer: Assignment) -> dict[Factor, Cuts]:
        """`assignment` with the offered cuts that continue it on mesh axes not yet in use."""
        result = dict(assignment)
        for factor, offered in offer.items():
            have = result.get(factor, ())
            if not same_owners(self.extents[factor], have, offered[: len(have)]):
                continue
            for level in range(len(have), len(offered)):
                cut, needed = offered[level], self.cuts(factor, result)[level:]
                if needed and needed[0].axis == cut.axis:
                    cut = cut._replace(stored=needed[0].stored)
                elif needed or any(cut.axis == c.axis for cuts in result.values() for c in cuts):
                    break
                result[factor] = (*result.get(factor, ()), cut)
        return result

    def cuts(self, factor: Factor, assignment: Assignment) -> Cuts:
        """The factor's own cuts, then a plain one for each further cut of its family."""
        own = assignment.get(factor, ())
        for member in self.families.get(factor, ()):
            for cut in assignment.get(member, ())[len(own) :]:
                plain = plain_cut(cut.axis, cut.size, self.extents[factor])
                own += (plain._replace(stored=cut.stored),)
        return own

    def sharding(self, axes: Dims, assignment: Assignment, mesh: DeviceMesh | None) -> Sharding:
        """The sharding of a tensor with these axes when the factors are cut as assigned."""
        shape, cuts = [], []
        for dim in axes:
            extents = [self.extents[factor] for factor in dim.factors]
            parts = [self.cuts(factor, assignment) for factor in dim.factors]
            if dim.block > 1:
                shape.append(-(-extents[0] // dim.block))
                cuts.append(block_cuts(extents[0], parts[0], dim.block) or ())
                continue
            shape.append(sum(extents) if dim.joined else math.prod(extents))
            cuts.append(join_cuts(parts) if dim.joined else merge_cuts(extents, parts))
        return Sharding(mesh, tuple(shape), tuple(cuts))

    def result_sharding(self, i: int, assignment: Assignment, mesh: DeviceMesh | None) -> Sharding:
        """As `sharding`, with what is left pending."""
        sharding = self.sharding(self.results[i], assignment, mesh)
        combined = {cut.axis for factor in self.combined for cut in assignment.get(factor, ())}
        pending = sorted(combined.difference(sharding.cut_axes))
        return sharding._replace(combine=self.combine).with_pending(tuple(pending))


def factors_of(axes: Dims) -> list[Factor]:
    return [factor for dim in axes for factor in dim.factors]


def reshape_factors(
    source: Sequence[int], target: Sequence[int]
) -> tuple[Dims, Dims, dict[Factor, int], frozenset[Factor]]:
    """The gcd walk: both shapes as products of factors, their extents, and the unshared ones."""
    sides: tuple[list[list[Factor]], ...] = ([[] for _ in source], [[] for _ in target])
    left = (list(source), list(target))
    at = [0, 0]
    extents: dict[Factor, int] = {}
    unshared: set[Factor] = set()

    def take(extent: int, *which: int) -> None:
        factor = len(extents)
        extents[factor] = extent
        if len(which) == 1:
            unshared.add(factor)
        for side in which:
            sides[side][at[side]].append(factor)
            left[side][at[side]] //= max(extent, 1)
            at[side] += left[side][at[side]] <= 1

    empty = 0 in source
    while at[0] < len(source) or at[1] < len(target):
        a, b = (left[s][at[s]] if at[s] < len(left[s]) else None for s in (0, 1))
        if a is not None and a == b:
            take(a, 0, 1)
        elif a == 1 or b == 1:
            at[b == 1] += 1
        elif empty or a is None or b is None:
            take(left[a is None][at[a is None]], int(a is None))
        elif math.gcd(a, b) > 1:
            take(math.gcd(a, b), 0, 1)
        else:
            # The shapes interleave here; they meet again where their products are equal.
            products = [1, 1]
            while products[0] != products[1] or products[0] == 1:
                side = int(products[1] < products[0])
                products[side] *= left[side][at[side]]
                take(left[side][at[side]], side)
    operand, result = (tuple(Dim(tuple(factors)) for factors in side) for side in sides)
    return operand, result, extents, frozenset(unshared)
