"""Patterns: which stretches of a row-major iteration space a tensor runs along."""

import math
from collections.abc import Iterable
from functools import lru_cache

from fuser_dist.ir.factors import Rule, factors_of

# (extent, present) runs, outermost first. The tensor is read in its own row-major order along
# the present runs, and is the same along the others.
Pattern = tuple[tuple[int, bool], ...]


def coalesce(runs: Iterable[tuple[int, bool]]) -> Pattern:
    result: list[tuple[int, bool]] = []
    for extent, present in runs:
        if extent != 1 and result and result[-1][1] == present:
            result[-1] = (result[-1][0] * extent, present)
        elif extent != 1:
            result.append((extent, present))
    return tuple(result)


def everywhere(size: int) -> Pattern:
    return coalesce([(size, True)])


def complement(pattern: Pattern) -> Pattern:
    return tuple((extent, not present) for extent, present in pattern)


def size_of(pattern: Pattern, present: bool = True) -> int:
    return math.prod(extent for extent, flag in pattern if flag == present)


@lru_cache(maxsize=8192)
def operand_patterns(rule: Rule) -> tuple[Pattern | None, ...]:
    """Each operand's pattern over the first result; None if it is permuted, sliced or looked up."""
    result = factors_of(rule.results[0])
    patterns: list[Pattern | None] = []
    for axes in rule.operands:
        own = [factor for factor in factors_of(axes) if rule.extents[factor] != 1]
        in_step = own == [factor for factor in result if factor in own] and not rule.families
        runs = ((rule.extents[factor], factor in own) for factor in result)
        patterns.append(coalesce(runs) if in_step else None)
    return tuple(patterns)


@lru_cache(maxsize=8192)
def compose(outer: Pattern | None, inner: Pattern | None) -> Pattern | None:
    """The pattern of a tensor that has pattern `inner` over one that has pattern `outer`."""
    if outer is None or inner is None:
        return None
    left, runs = list(inner), []
    for extent, present in outer:
        while present and extent > 1:
            size, flag = left.pop(0)
            step = min(size, extent)
            if max(size, extent) % step:
                return None
            if size > step:
                left.insert(0, (size // step, flag))
            runs.append((step, flag))
            extent //= step
        runs.append((extent, False))
    return coalesce(runs)
