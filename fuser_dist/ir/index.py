"""Symbolic integer indices: sums of variables and of their digits, simplified by known ranges.

A vector's lane is an ordinary variable, so whether an access is contiguous and aligned can be
read off its simplified address.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any


class Atom:
    """A non-negative integer of at most `high`. Atoms are equal if their `key`s are."""

    __slots__ = ("high", "key", "loops")
    key: str
    high: int
    loops: frozenset[str]  # the loop variables that its value depends on

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class Var(Atom):
    """A variable that is only used where it is below `extent`.

    It changes with `loops`. By default it is a loop's own variable, or a name for `meaning`.
    """

    __slots__ = ("meaning",)

    def __init__(
        self, name: str, extent: int, meaning: Any = None, loops: Iterable[str] | None = None
    ) -> None:
        self.key, self.high, self.meaning = name, extent - 1, meaning
        usual = [name] if meaning is None else meaning.loops
        self.loops = frozenset(usual if loops is None else loops)


class Digit(Atom):
    """`base // divisor % modulus`; a modulus of 0 stands for none."""

    __slots__ = ("base", "divisor", "modulus")

    def __init__(self, base: "Index", divisor: int, modulus: int) -> None:
        self.base, self.divisor, self.modulus = base, divisor, modulus
        self.key = f"({base.key})/{divisor}%{modulus}"
        self.high = modulus - 1 if modulus else max(base.high // divisor, 0)
        self.loops = base.loops


class Index:
    """`constant + sum(coefficient * atom)`. Only non-negative values are ever divided."""

    __slots__ = ("constant", "high", "key", "loops", "low", "terms")

    def __init__(self, terms: Iterable[tuple[Atom, int]] = (), constant: int = 0) -> None:
        atoms: dict[str, Atom] = {}
        summed: dict[str, int] = {}
        for atom, coefficient in terms:
            atoms.setdefault(atom.key, atom)
            summed[atom.key] = summed.get(atom.key, 0) + coefficient
        self.terms: dict[Atom, int] = {}
        self.constant = self.low = self.high = constant
        self.loops: frozenset[str] = frozenset()
        text = ""
        for key, coefficient in sorted(summed.items()):
            if coefficient:
                atom = atoms[key]
                self.terms[atom] = coefficient
                self.loops |= atom.loops
                text += f"{coefficient}*{key}+"
                if coefficient > 0:
                    self.high += coefficient * atom.high
                else:
                    self.low += coefficient * atom.high
        self.key = f"{text}{constant}"

    @staticmethod
    def of(atom: Atom) -> "Index":
        return Index([(atom, 1)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms.items(), self.constant + other) if other else self
        if self is ZERO or other is ZERO:
            return (other if self is ZERO else self)._rejoined()
        terms = [*self.terms.items(), *other.terms.items()]
        return Index(terms, self.constant + other.constant)._rejoined()

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, factor: int) -> "Index":
        if factor == 1 or self is ZERO:
            return self
        return Index([(a, c * factor) for a, c in self.terms.items()], self.constant * factor)

    def __floordiv__(self, divisor: int) -> "Index":
        return self._divide(divisor)[0]

    def __mod__(self, modulus: int) -> "Index":
        return self._divide(modulus)[1]

    def separate(self, divisor: int) -> tuple["Index", "Index"]:
        """`q` and `r` with `self == q * divisor + r`; `r` has the terms that do not divide."""
        whole = [(a, c // divisor) for a, c in self.terms.items() if c % divisor == 0]
        rest = [(a, c) for a, c in self.terms.items() if c % divisor]
        return Index(whole, self.constant // divisor), Index(rest, self.constant % divisor)

    def _divide(self, divisor: int) -> tuple["Index", "Index"]:
        if divisor == 1:
            return self, ZERO
        quotient, rest = self.separate(divisor)
        if rest.low < 0:
            quotient, rest = ZERO, self
        elif rest.high < divisor:
            return quotient, rest
        # Low terms that never carry into a common factor pass straight to the remainder.
        for common in sorted({math.gcd(c, divisor) for c in rest.terms.values()}, reverse=True):
            upper, lower = rest.separate(common)
            if 1 < common < divisor and lower.low >= 0 and lower.high < common:
                high, low = upper._divide(divisor // common)
                return quotient + high, low * common + lower
        return quotient + _digit(rest, divisor, 0), _digit(rest, 1, divisor)

    def _rejoined(self) -> "Index":
        """With neighbouring digits of one number put back together."""
        digits = [(a, c) for a, c in self.terms.items() if isinstance(a, Digit)]
        for low, weight in digits:
            for high, other in digits:
                if (
                    high.divisor == low.divisor * low.modulus
                    and other == weight * low.modulus
                    and high.base == low.base
                ):
                    rest = [(a, c) for a, c in self.terms.items() if a not in (low, high)]
                    joined = _digit(low.base, low.divisor, low.modulus * high.modulus)
                    return Index(rest, self.constant) + joined * weight
        return self


ZERO = Index()


def _digit(base: Index, divisor: int, modulus: int) -> Index:
    if modulus and base.low >= 0 and base.high // divisor < modulus:
        modulus = 0
    if divisor == 1 and not modulus:
        return base
    if not base.constant and list(base.terms.values()) == [1]:
        (inner,) = base.terms
        if isinstance(inner, Digit) and inner.modulus % (divisor * (modulus or 1)) == 0:
            return _digit(inner.base, inner.divisor * divisor, modulus or inner.modulus // divisor)
    return Index.of(Digit(base, divisor, modulus))


def dot(index: Sequence[Index], strides: Sequence[int]) -> Index:
    total = ZERO
    for value, stride in zip(reversed(index), reversed(strides), strict=True):
        total = total + value * stride
    return total


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    return dot(index, [math.prod(shape[i + 1 :]) for i in range(len(shape))])


def unflatten(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    index = [ZERO] * len(shape)
    axes = [i for i, extent in enumerate(shape) if extent > 1]
    for axis in reversed(axes[1:]):
        flat, index[axis] = flat._divide(shape[axis])
    if axes:
        index[axes[0]] = flat
    return tuple(index)


def reindex(
    index: Sequence[Index], shape: Sequence[int], other: Sequence[int]
) -> tuple[Index, ...]:
    """The index of the same element after reshaping `shape` to `other`."""
    result: list[Index] = []
    start = 0
    for stop in range(1, len(shape) + 1):
        # Convert each stretch of axes apart, so that axes which the reshape keeps pass unchanged.
        size, done = math.prod(shape[start:stop]), len(result)
        ends = [n for n in range(done, len(other) + 1) if math.prod(other[done:n]) == size]
        if ends:
            result += unflatten(
                flatten(index[start:stop], shape[start:stop]), other[done : ends[0]]
            )
            start = stop
    return (*result, *[ZERO] * (len(other) - len(result)))
