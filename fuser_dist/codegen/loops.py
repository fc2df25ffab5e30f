"""`Loops`: the one lowering of a loop domain, to indices, guards and loops.

A leaf's value comes from the hardware or from a loop. Undoing the splits and merges gives every
other axis its value, and a split that does not divide gives a guard. For 1000 elements scheduled as
[BIDx, TIDx{64}, Vectorize{4}], the index is `item * 4 + lane`, where `item` is declared as
`blockIdx.x * 64 + threadIdx.x` and guarded by `item < 250`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

from fuser_dist.codegen.acceptance import Refusal
from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.loop_nest import BLOCKS, SEQUENTIAL, THREADS, Limit, LoopNest
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.values import LANE
from fuser_dist.ir.domains import IterDomain, Merge, Split
from fuser_dist.ir.index import ZERO, Atom, Digit, Index, Var, flatten
from fuser_dist.mesh.parallel_type import ParallelType as P

_HARDWARE = {P.BIDx: "blockIdx.x", P.BIDy: "blockIdx.y", P.TIDx: "threadIdx.x"}
_HARDWARE[P.TIDy] = "threadIdx.y"


def text(index: Index) -> str:
    """An index as a CUDA expression."""

    def spelt(atom: Atom) -> str:
        if not isinstance(atom, Digit):
            return atom.key
        steps = f" / {atom.divisor}u" * (atom.divisor > 1)
        steps += f" % {atom.modulus}u" * (atom.modulus > 0)
        return f"index_t(uindex_t({text(atom.base)}){steps})"

    terms = [spelt(atom) + f" * {c}" * (c != 1) for atom, c in index.terms.items()]
    return " + ".join(terms + [str(index.constant)] * bool(index.constant or not terms))


class Loops:
    """Ask for all indices first, and then open the loops, which declare what those need."""

    def __init__(self, nest: LoopNest, indexer: Indexer, prefix: str = "") -> None:
        """`prefix` keeps the names of these loops apart from those of another nest's."""
        self.nest, self.indexer, self._prefix = nest, indexer, prefix
        indexer.gathers_lanes |= nest.gathers_lanes
        self.limits: dict[IterDomain, Limit] = {}  # that a kernel knows only as it runs
        self._variables: dict[IterDomain, Var] = {}
        self._names: Counter[str] = Counter()
        self._numbers: dict[IterDomain, str] = {}
        self._vector = next(iter(nest.leaves(P.Vectorize)), None)
        self._with_lanes = self._vector.lineage() if self._vector else set()
        self._lanes = Index.of(Var(LANE, nest.width)) if nest.width > 1 else ZERO

    def _name(self, stem: str) -> str:
        self._names[stem] += 1
        return stem if self._names[stem] == 1 else f"{stem}_{self._names[stem]}"

    def index(self, axis: IterDomain, given: Mapping[IterDomain, Index] | None = None) -> Index:
        """An axis's index, for the indexer. It shows the lanes and how logical axes are merged,
        which decides what is contiguous. All else hides in variables that are known to be in range.
        """
        use, has_lanes = axis.use, axis in self._with_lanes
        if given and axis in given:
            return given[axis]
        if axis is self._vector:
            return self._lanes
        if isinstance(use, Split) and has_lanes:
            return self.index(use.outer, given) * use.inner.extent + self.index(use.inner, given)
        if isinstance(use, Merge) and (has_lanes or _is_unsplit(use.result)):
            merged, extent = self.index(use.result, given), use.inner.extent
            return merged // extent if axis is use.outer else merged % extent
        if axis not in self._variables:
            roles = self.nest.roles_of(axis)
            self._variables[axis] = Var(self._name(min(roles)), self._count(axis), loops=roles)
        return Index.of(self._variables[axis])

    def flat_index(self, role: str) -> Index:
        """The row-major index over the logical axes of one role."""
        axes = [axis for axis in self.nest.axes if self.nest.roles[axis] == role]
        return flatten([self.index(axis) for axis in axes], [axis.extent for axis in axes])

    def _count(self, axis: IterDomain) -> int:
        """Its extent, but that a last vector which is not full is left to `tail`."""
        made = axis.origin
        if isinstance(made, Split) and made.inner is self._vector and axis is made.outer:
            return made.source.extent // made.inner.extent
        return axis.extent

    def _is_workers(self, axis: IterDomain) -> bool:
        """Whether the launch may shrink this axis to the blocks that fit the device at once."""
        return self.nest.persistent and axis is self.nest.leaves(P.BIDx)[0]

    def _varies(self, axis: IterDomain) -> bool:
        return self.nest.is_open(axis) or self._is_workers(axis)

    def extent(self, axis: IterDomain) -> str:
        """As the kernel knows it."""
        if self._is_workers(axis):
            return f"index_t(gridDim.x / {self.nest.extent(P.BIDx) // axis.extent})"
        if not self.nest.is_open(axis):
            return str(self._count(axis))
        if axis not in self._numbers:
            self._numbers[axis] = self.indexer.number(self._count(axis))
        return self._numbers[axis]

    @cached_property
    def _counters(self) -> dict[IterDomain, tuple[IterDomain, Var]]:
        """For each loop: the axis that it counts, and its variable.

        A Serial axis over blocks or threads counts what they were split from, in steps of their
        number. In a loop with barriers, a block's threads must take equally many steps.
        """
        counters = {}
        for leaf in self.nest.sequential():
            axis, stem = leaf, "i" if leaf.parallel_type is P.Group else "step"
            if stem == "step" and isinstance(leaf.origin, Split) and leaf is leaf.origin.outer:
                allowed = BLOCKS + THREADS * self.nest.roles_of(leaf).isdisjoint(
                    self.nest.with_barriers
                )
                if all(piece.parallel_type in allowed for piece in leaf.origin.inner.pieces()):
                    axis, stem = leaf.origin.source, "first" if leaf.is_reduction else stem
            counters[leaf] = axis, Var(self._name(self._prefix + stem), axis.extent)
        return counters

    def value(self, axis: IterDomain) -> Index:
        """An axis in terms of the hardware and of the loops. It may be past the axis's end."""
        for counted, variable in self._counters.values():
            if counted is axis:
                return Index.of(variable)
        use, kind = axis.use, axis.parallel_type
        if isinstance(use, Split):
            return self.value(use.outer) * use.inner.extent + self.value(use.inner)
        if isinstance(use, Merge):
            return self._divide(self.value(use.result), use.inner)[axis is use.inner]
        if kind not in _HARDWARE or (axis.extent == 1 and not self._varies(axis)):
            return self._lanes if axis is self._vector else ZERO
        rest = Index.of(Var(f"index_t({_HARDWARE[kind]})", self.nest.extent(kind), loops=()))
        for leaf in self.nest.leaves(kind)[:0:-1]:
            rest, digit = self._divide(rest, leaf)
            if leaf is axis:
                return digit
        return rest

    def _divide(self, number: Index, axis: IterDomain) -> tuple[Index, Index]:
        """The quotient and the remainder by an axis's extent."""
        if not self.nest.is_open(axis):
            return number // axis.extent, number % axis.extent
        quotient, remainder = (
            Var(
                f"index_t(uindex_t({text(number)}) {sign} {self.extent(axis)})",
                n,
                loops=number.loops,
            )
            for sign, n in (("/", number.high // axis.extent + 1), ("%", axis.extent))
        )
        return Index.of(quotient), Index.of(remainder)

    def number(self, leaves: Sequence[IterDomain]) -> Index:
        """Counts the combinations of these loop axes, as for a slot in an array."""
        return flatten([self.value(leaf) for leaf in leaves], [leaf.extent for leaf in leaves])

    def _guards(self, roles: Sequence[str]) -> dict[IterDomain, Limit]:
        """The axes of these roles whose values can pass their ends."""
        nest, counted = self.nest, {axis for axis, _ in self._counters.values()}
        guards: dict[IterDomain, Limit] = {}

        def visit(axis: IterDomain, is_covered: bool) -> None:
            """An axis `is_covered` if it is the outer piece of one that has a guard."""
            use, is_open, count = axis.use, nest.is_open(axis), self._count(axis)
            overshoots = count < axis.extent
            if isinstance(use, Split) and use.inner is not self._vector and axis not in counted:
                overshoots |= use.outer.extent * use.inner.extent > count
                overshoots |= is_open and use.inner.extent > 1
            wanted = nest.roles_of(axis) <= set(roles)
            if wanted and axis in self.limits:
                guards[axis] = self.limits[axis]
            elif wanted and overshoots and not is_covered:
                guards[axis] = Limit(self.extent(axis), 0 if is_open else count)
            if isinstance(use, Split):
                visit(use.outer, use.inner is not self._vector and (is_covered or axis in guards))
                visit(use.inner, False)
            elif isinstance(use, Merge) and axis is use.inner:
                visit(use.result, False)

        for axis in nest.axes:
            visit(axis, False)
        return guards

    def _first_lane(self, axis: IterDomain) -> Index:
        """A guard serves a whole vector, so no vector may cross the end of its axis."""
        value, width = self.value(axis), self.nest.width
        if LANE in value.loops:
            value -= self._lanes
            if LANE in value.loops or any(n % width for n in (axis.extent, *value.terms.values())):
                raise Refusal(f"vectors of {width} would cross the end of the axis {axis}")
        self.indexer.make_room(value)
        return value

    def _at_most(self, axis: IterDomain, is_known: Callable[[Atom], bool]) -> Index:
        """The largest value of an axis, in terms of those atoms that are known."""
        value = self._first_lane(axis)
        known = Index([(atom, c) for atom, c in value.terms.items() if is_known(atom)])
        return known + (value - known).high

    def surely_below(self, axis: IterDomain, bound: int) -> str:
        """A test that the compiler can decide once it has unrolled, and that all threads pass."""
        groups = {v.key for leaf, (_, v) in self._counters.items() if leaf.parallel_type is P.Group}
        most = self._at_most(axis, lambda atom: bool(atom.loops) and atom.loops <= groups)
        return f"{text(most)} < {bound}" if most.low < bound else "false"

    def is_whole(self, *roles: str) -> str:
        """Whether the guards of these roles hold for all of this block's threads and loops."""
        inner = {self._counters[leaf][1].key for leaf in self.nest.sequential(*roles)}

        def is_known(atom: Atom) -> bool:
            return "threadIdx" not in atom.key and inner.isdisjoint(atom.loops)

        guards = self._guards(roles).items()
        tests = [f"{text(self._at_most(axis, is_known))} < {limit.text}" for axis, limit in guards]
        return " && ".join(tests) or "true"

    def _tests(self, roles: Sequence[str]) -> list[str]:
        tests = []
        for axis, limit in self._guards(roles).items():
            test = f"{text(self._first_lane(axis))} < {limit.text}"
            sure = self.surely_below(axis, limit.least)
            tests.append(test if sure == "false" else f"({sure} || {test})")
        return tests

    def _definitions(self, roles: Sequence[str]) -> dict[str, str]:
        own = [(axis, v) for axis, v in self._variables.items() if v.loops <= set(roles)]
        return {variable.key: text(self._first_lane(axis)) for axis, variable in own}

    def _steps(self, leaf: IterDomain) -> tuple[str, str, str, str]:
        """A loop's variable, start, end and step."""
        axis, variable = self._counters[leaf]
        if axis is leaf:
            return variable.key, "0", self.extent(leaf), "1"
        assert isinstance(axis.use, Split)
        inner = axis.use.inner
        return variable.key, text(self.value(inner)), self.extent(axis), self.extent(inner)

    @contextmanager
    def repeat(self, out: Printer, leaves: Sequence[IterDomain]) -> Iterator[None]:
        """Opens a loop for each of these Serial and Group axes."""
        with ExitStack() as stack:
            for leaf in leaves:
                assert leaf.parallel_type in SEQUENTIAL
                name, start, end, step = self._steps(leaf)
                loop = f"for (index_t {name} = {start}; {name} < {end}; {name} += {step})"
                is_group, copies = leaf.parallel_type is P.Group, 1
                if is_group and self.nest.unrolls:
                    loop, copies = f"#pragma unroll\n{loop}", leaf.extent
                elif is_group:
                    loop = f"#pragma unroll 1\n{loop}"
                stack.enter_context(out.scope(loop, [name], copies))
            yield

    @contextmanager
    def ahead(self, out: Printer, leaf: IterDomain, inside: bool) -> Iterator[None]:
        """A loop's first step, or from `inside` it the next one. It is skipped if there is none."""
        name, start, end, step = self._steps(leaf)
        with out.scope():
            out.line(f"const index_t coming = {f'{name} + {step}' if inside else start};")
            with out.scope(f"if (coming < {end})", [name]):
                out.line(f"const index_t {name} = coming;")
                yield

    @contextmanager
    def within(
        self, out: Printer, *roles: str, guarded: bool = True, only: str = ""
    ) -> Iterator[None]:
        """A scope in which the indices of these roles have their values. It is skipped past their
        ends, and unless `only` holds. Their loops must be open."""
        tests = [only] * bool(only) + (self._tests(roles) if guarded else [])
        with out.scope(f"if ({' && '.join(tests)})" if tests else "", roles):
            out.line(*(f"const index_t {k} = {v};" for k, v in self._definitions(roles).items()))
            yield

    @contextmanager
    def clamped(self, out: Printer, role: str) -> Iterator[None]:
        """As `within`, for work with barriers: past the end, threads are not `live`, and take 0."""
        with out.scope("", [role]):
            out.line(f"const bool live = {' && '.join(self._tests([role])) or 'true'};")
            for name, value in self._definitions([role]).items():
                out.line(f"const index_t {name} = live ? {value} : 0;")
            yield

    @contextmanager
    def items(
        self, out: Printer, *roles: str, guarded: bool = True, only: str = ""
    ) -> Iterator[None]:
        """The loops of these roles that are right of the inline position, and their indices."""
        with (
            self.repeat(out, self.nest.sequential(*roles, inlined=False)),
            self.within(out, *roles, guarded=guarded, only=only),
        ):
            yield

    @property
    def has_tail(self) -> bool:
        made = self._vector and self._vector.origin
        if not isinstance(made, Split) or made.inner is not self._vector:
            return False
        return self._count(made.outer) < made.outer.extent

    @contextmanager
    def tail(self, out: Printer) -> Iterator[list[Index]]:
        """The first block's loop over the elements that fill no vector, with their indices."""
        assert self._vector is not None and isinstance(self._vector.origin, Split)
        nest, split = self.nest, self._vector.origin
        if not _is_unsplit(split.source) or set(split.source.roots()) != set(nest.axes):
            raise Refusal(f"vectors of {nest.width} do not divide the axis {split.source}")
        thread = text(self.number(nest.leaves(*THREADS)))
        start = f"index_t({self.extent(split.outer)}) * {nest.width} + {thread}"
        steps = f"tail < {self.extent(split.source)}; tail += {nest.extent(*THREADS)}"
        given = {split.source: Index.of(Var("tail", split.source.extent))}
        with (
            out.scope("if (blockIdx.x == 0 && blockIdx.y == 0)"),
            out.scope(f"#pragma unroll 1\nfor (index_t tail = {start}; {steps})", ["tail"]),
        ):
            yield [self.index(axis, given) for axis in nest.axes]


def _is_unsplit(axis: IterDomain) -> bool:
    return not any(isinstance(own.origin, Split) for own in axis.lineage())
