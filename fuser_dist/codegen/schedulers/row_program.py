"""`RowProgram`: a segment that reduces rows, as sweeps over a row with reductions between them."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cache, partial

from fuser_dist.codegen.indexer import Access, Indexer, Store
from fuser_dist.codegen.loop_nest import LoopNest, device_axes
from fuser_dist.codegen.loops import Loops, text
from fuser_dist.codegen.patterns import Pattern, size_of
from fuser_dist.codegen.problem import Problem, element_at
from fuser_dist.codegen.schedulers.totals import Total
from fuser_dist.codegen.segment import Level
from fuser_dist.codegen.sweep import Work, is_early_load, reads_other_way, runs_across_rows, widest
from fuser_dist.codegen.values import LANE, Packed, Value, reachable
from fuser_dist.ir.domains import Domains, IterDomain
from fuser_dist.ir.dtypes import FLOAT32, FLOAT64, DType, compute_dtype
from fuser_dist.ir.index import Index, unflatten
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.ir.nodes import Kind, Node
from fuser_dist.mesh.parallel_type import ParallelType as P

SHORT_CROSSED = 32  # rows of up to this length may be read in another order than they are written
_WORTH_KEEPING = 20  # instructions: later sweeps do not spend more on computing a value again
_KEPT_TYPES = {"float": FLOAT32, "double": FLOAT64}
_NARROWEST_ACCESS = 4  # bytes
_SHORTEST_SKEWED = 2048


def row_nest(problem: Problem, rows: int, columns: int, outer: bool, width: int) -> LoopNest:
    """Rows by columns, with only the vectors split off: across the rows if `outer`.

    Rows that are no whole vectors get room for one more, which starts before the row does.
    """
    if not outer and columns % width:
        columns = (columns + 2 * width - 2) // width * width
    own = Domains.of([IterDomain(rows), IterDomain(columns, is_reduction=True)])
    nest = LoopNest(own, ["row", "column"], device_axes(problem.segment))
    nest.peel(nest.axes[0 if outer else 1], width, P.Vectorize)
    return nest


def _row_step(problem: Problem, length: int, width: int) -> int:
    """How far apart rows lie. Those of a padded product have gaps up to the next whole vector."""
    padded = length + -length % width
    return padded if any(padded in layout.strides for layout in problem.layouts) else length


class RowProgram:
    """With `partials`, it only finishes: those reductions read the scratch arrays at these places,
    a row of `space` for each part, and only the roots of their level are computed."""

    def __init__(
        self, problem: Problem, space: Pattern, nest: LoopNest, partials: Mapping[Node, int]
    ) -> None:
        indexer = self.indexer = problem.indexer(nest.width)
        self.nest, self.loops = nest, Loops(nest, indexer)
        self.outer = bool(nest.leaves(P.Vectorize, role="row"))  # whether the lanes are rows
        rows, columns = size_of(space), size_of(space, False)
        row, column = self.loops.flat_index("row"), self.loops.flat_index("column")
        # The loops that the elements of a full tensor change with.
        self.moving = {"row", "column"} if rows > 1 else {"column"}
        self.inside: Value | None = None
        self.start = row * _row_step(problem, columns, nest.width)  # in memory
        if math.prod(axis.extent for axis in nest.axes) > rows * columns:
            column = self._skewed(column, columns)
        self.row, self.column = row, column
        self.totals: list[Total] = []
        self.sums: list[Total] = []  # over the rows
        self.row_stores: list[Store] = []
        self._stores: list[Store] = []
        self._elements: dict[Value, DType] = {}

        levels = dict(zip(problem.segment.roots, problem.segment.frame.levels, strict=True))
        finished = {levels[node] for node in partials}
        for node, level in levels.items():
            result = node.outputs[0]
            if partials and level not in finished:
                continue
            level, value = Level.ROW if partials else level, None
            if node.op.kind is Kind.REDUCTION:
                if partials:
                    dtype, at = compute_dtype(result.dtype), column * rows + row
                    operand = indexer.load(partials[node], dtype, at, rows * columns)
                else:
                    operand = indexer.read(
                        node.inputs[0], element_at(space, row, column, node.inputs[0].shape)
                    )
                total = Total(f"total{len(self.totals) + len(self.sums)}", node, operand)
                (self.totals if level is Level.ROW else self.sums).append(total)
                value = self.result_of(total)
            if level is Level.ROW:
                self.row_stores += indexer.define(result, unflatten(row, result.shape), value)
            elif level is Level.ELEMENT:
                self._stores += indexer.define(result, element_at(space, row, column, result.shape))
                own = indexer.roots[result] = indexer.rounded(indexer.roots[result], result.dtype)
                self._elements[own] = result.dtype
        stages = [t.operand.stage for t in self.totals + self.sums] + [
            s.value.stage for s in self._stores
        ]
        # A later sweep may read again what a store overwrites.
        self._first_store = max(stages) if problem.in_place else 0
        self.sweeps = [self._work(stage) for stage in range(max(stages) + 1)]
        self._choose_elements()
        self._find_held()
        self._find_successors()

    def _skewed(self, place: Index, length: int) -> Index:
        """The column, in rows that are no whole vectors. A row's first vector starts `skew`
        elements early, on a boundary; `inside` tells the lanes that belong to the row."""
        indexer, width = self.indexer, self.indexer.width
        value = indexer.make(
            "{0} - {1}", "index_t", indexer.position(place), indexer.named("skew", ["row"])
        )
        self.inside = indexer.make(f"uindex_t({{0}}) < {length}", "bool", value)
        column = indexer.as_index(value, length)
        indexer.realigned = self.start + column, self.start // width * width + place
        return column

    def result_of(self, total: Total) -> Value:
        """A total once its sweep is over. Where the lanes are rows, each has its own."""
        name, loops = (
            (f"{total.name}[{LANE}]", ["row", LANE]) if self.outer else (total.name, ["row"])
        )
        return self.indexer.named(name, loops, total.operand.stage + 1)

    def totals_of(self, stage: int) -> list[Total]:
        return [total for total in self.totals if total.operand.stage == stage]

    def _work(self, stage: int) -> Work:
        additions = [total.add(f"[{LANE}]" * self.outer) for total in self.totals_of(stage)]
        additions += [
            total.add(f"[{self.item}][{LANE}]", "if (live) ")
            for total in self.sums
            if total.operand.stage == stage
        ]
        stores = [s for s in self._stores if max(s.value.stage, self._first_store) == stage]
        return Work(stores, additions)

    @property
    def item(self) -> str:
        """Which of its vectors of the row a thread is at."""
        return text(self.loops.number(self.nest.leaves(P.Group, role="column")))

    def _choose_elements(self) -> None:
        """Which values a later sweep takes from an earlier one. In `softmax(tanh(x))` the tanh is
        worth keeping, and the exponential is not, as it follows cheaply from the tanh."""
        # For each value, the sweeps that need it.
        uses = Counter(v for work in self.sweeps for v in reachable(work.values, lambda _: False))
        bases = {own: None for v in uses for own in v.operands if own.stage < v.stage}
        for base in sorted(bases, key=lambda value: value.stage):
            dtype = self._elements.pop(base, None)
            steps = [
                v for v in reachable([base], self._elements.__contains__) if "column" in v.loops
            ]
            cost = sum(v.cost for v in steps if v not in self._elements)
            own = _KEPT_TYPES.get(base.ctype) if base.exact_in is None else base.exact_in
            if own and any(v.packed and v.packed.dtype == own for v in steps):
                cost *= max(uses[base] - 1, 1)  # it needs no more room than its operand does
            is_dear = cost >= _WORTH_KEEPING
            if dtype is None and is_dear:
                dtype = own
            needs_more = any(
                v.packed or (v in self._elements and v.stage == base.stage) for v in steps
            )
            if dtype is not None and (is_dear or needs_more):
                self._elements[base] = dtype

    def _find_successors(self) -> None:
        """A kept value takes the place of a load of its type that no later sweep reads."""
        self.successors: dict[Value, Value] = {}  # each with that load
        for stage, kept in enumerate(self.kept):
            held = {value for own in self.kept[: stage + 1] for value in own}
            later = [value for work in self.sweeps[stage + 1 :] for value in work.values]
            busy = {*reachable(later, held.__contains__), *self.successors.values()}
            for value, packed in kept.items():
                free = [load for load in self.loads if load.packed == packed and load not in busy]
                if free:
                    self.successors[value] = free[0]
                    busy.add(free[0])

    def _find_held(self) -> None:
        """`loads` and `kept`, by the sweep that makes each, are what an on-chip row consists of."""
        made: dict[Value, int] = {}
        self.loads: list[Value] = []
        self.kept: list[dict[Value, Packed]] = [{} for _ in self.sweeps]
        self.of_the_row: list[Value] = []  # loads that can start as soon as the row is known
        varies = self.moving | ({LANE} if self.indexer.width > 1 else set())

        for stage, work in enumerate(self.sweeps):
            earlier = set(made)
            stops = lambda v, earlier=earlier: v in earlier or is_early_load(v, self.moving)  # noqa: E731
            fresh = [v for v in self._elements if v.unrounded in work.values]
            for value in reachable(fresh + work.values, stops):
                if value in earlier:
                    self.kept[made[value]][value] = Packed(
                        self._elements[value], self.indexer.width
                    )
                elif value in self._elements and varies <= value.loops:
                    made[value] = stage
                elif is_early_load(value, self.moving) and value not in self.loads:
                    self.loads.append(value)
                elif is_early_load(value, {"row"}) and "column" not in value.loops:
                    self.of_the_row.append(value)


def _probe(
    problem: Problem,
    space: Pattern,
    outer: bool,
    width: int,
    partials: Mapping[Node, int],
    gathers_lanes: bool = False,
) -> RowProgram:
    nest = row_nest(problem, size_of(space), size_of(space, False), outer, width)
    nest.gathers_lanes = gathers_lanes
    return RowProgram(problem, space, nest, partials)


def choose_program(
    problem: Problem, space: Pattern, partials: Mapping[Node, int], after_workers: bool
) -> RowProgram:
    """Picks the direction of the vectors and their width."""
    probe = cache(partial(_probe, problem, space, partials=partials))
    size = size_of(space) * size_of(space, False)
    sums_columns = Level.COLUMN in problem.segment.frame.levels and not partials
    is_short = size_of(space, False) <= SHORT_CROSSED and not partials
    outer = (
        size_of(space) != 1
        and not sums_columns
        and runs_across_rows(probe(False, 1).indexer, size, space[-1][1], is_short)
    )
    fixed = after_workers and not outer  # the number of columns is known only at launch
    is_crossed = is_short and not outer and reads_other_way(probe(False, 1).indexer, size, False)

    def attempt(width: int) -> tuple[Indexer, RowProgram]:
        program = probe(outer, width, gathers_lanes=True) if is_crossed else probe(outer, width)
        return program.indexer, program

    _, program = widest(attempt, size, lambda w: size_of(space, outer) % w == 0 and not fixed)
    return program if outer or partials else _skewed(problem, space, program)


def _skewed(problem: Problem, space: Pattern, plain: RowProgram) -> RowProgram:
    """Where long rows of odd length would move two bytes at a time, vectors may straddle them."""
    length = size_of(space, False)
    smallest = min((load.packed.dtype.itemsize for load in plain.loads if load.packed), default=8)
    width = min(VECTOR_BYTES // smallest, 8)
    narrow = plain.indexer.width * smallest < _NARROWEST_ACCESS and length >= _SHORTEST_SKEWED
    if not narrow or plain.sums or length % width == 0:
        return plain
    program = _probe(problem, space, False, width, {})
    past = -(program.start.high + length) % width  # elements that the last vector has too many

    def is_unfit(access: Access) -> bool:
        """No load may leave its tensor. A guarded one holds only some of the rows, so it could."""
        if "column" not in access.address.loops:
            return access.lane_by_lane
        is_load = access.place < len(problem.segment.inputs)
        leaves = is_load and access.address.high + past >= problem.layouts[access.place].span[1]
        return access.lane_by_lane or access.guarded or leaves

    return plain if any(map(is_unfit, program.indexer.accesses)) else program
