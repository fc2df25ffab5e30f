"""`Recipe`: the splits and merges of a loop domain, written down so that they can be done again."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.ir.domains import Domains, IterDomain, Merge, Split
from fuser_dist.mesh.parallel_type import ParallelType


class _Split(NamedTuple):
    source: int
    factor: int
    by_inner: bool


class _Merge(NamedTuple):
    outer: int
    inner: int


class Recipe(NamedTuple):
    """What one kernel sees of a loop domain: device and Stream pieces are left out.

    Axes are numbered as they come: first the logical ones, then two for each split and one for
    each merge. A recipe holds no extent but the factors, so it fits any rank's part of a tensor.
    """

    reductions: tuple[bool, ...]  # for each logical axis
    steps: tuple[_Split | _Merge, ...]
    loop: tuple[tuple[int, ParallelType], ...]
    memory_order: tuple[int, ...]  # the logical axes, slowest first

    @staticmethod
    def of(domains: Domains) -> "Recipe":
        fresh = itertools.count()
        number: dict[IterDomain, int | None] = {axis: next(fresh) for axis in domains.logical}
        steps: list[_Split | _Merge] = []

        def visit(axis: IterDomain) -> int | None:
            if axis in number:
                return number[axis]
            if isinstance(made := axis.origin, Merge):
                outer, inner = visit(made.outer), visit(made.inner)
                assert outer is not None and inner is not None
                steps.append(_Merge(outer, inner))
                return number.setdefault(axis, next(fresh))
            assert made is not None
            source = visit(made.source)
            if source is None or _is_outside(made.outer):
                number[made.outer], number[made.inner] = None, source
            elif _is_outside(made.inner):
                number[made.outer], number[made.inner] = source, None
            else:
                steps.append(_Split(source, _own_factor(made), made.by_inner))
                number[made.outer], number[made.inner] = next(fresh), next(fresh)
            return number[axis]

        loop = [
            (
                at,
                ParallelType.Serial if axis.parallel_type.is_outside_kernel else axis.parallel_type,
            )
            for axis in domains.loop
            if (at := visit(axis)) is not None
        ]
        return Recipe(
            tuple(axis.is_reduction for axis in domains.logical),
            tuple(steps),
            tuple(loop),
            tuple(map(domains.logical.index, domains.memory_order)),
        )

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return tuple(i for i, is_reduction in enumerate(self.reductions) if is_reduction)

    @property
    def is_parallel(self) -> bool:
        """Whether it says anything about blocks, threads, unrolling or vectors."""
        return any(kind is not ParallelType.Serial for _, kind in self.loop)

    def replay(self, extents: Sequence[int]) -> Domains:
        """The domains that it makes of logical axes with these extents."""
        logical = [IterDomain(*own) for own in zip(extents, self.reductions, strict=True)]
        axes = logical.copy()
        for step in self.steps:
            if isinstance(step, _Merge):
                axes.append(Merge(axes[step.outer], axes[step.inner]).result)
            else:
                split = Split(axes[step.source], step.factor, step.by_inner)
                axes += split.outer, split.inner
        for at, kind in self.loop:
            axes[at].parallelize(kind)
        loop = [axes[at] for at, _ in self.loop]
        return Domains(logical, loop, [logical[i] for i in self.memory_order])


def _is_outside(axis: IterDomain) -> bool:
    return all(piece.parallel_type.is_outside_kernel for piece in axis.pieces())


def _own_factor(split: Split) -> int:
    """The factor, less the ranks and chunks that share it."""
    pieces = (split.inner if split.by_inner else split.outer).pieces()
    return -(-split.factor // math.prod(p.extent for p in pieces if _is_outside(p)))
