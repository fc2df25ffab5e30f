"""`RowKernel`: the source of a `RowProgram`, on whatever loop domain it was given."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from fuser_dist.codegen.launch import Launch, Workers
from fuser_dist.codegen.loop_nest import BLOCKS, THREADS, Hold, Limit, LoopNest
from fuser_dist.codegen.loops import text
from fuser_dist.codegen.patterns import Pattern, size_of
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.schedulers.row_program import RowProgram
from fuser_dist.codegen.schedulers.totals import Combiner, Total
from fuser_dist.codegen.sweep import (
    Statement,
    Work,
    do_lanes,
    load_ahead,
    require_vectors,
    sweep,
    vector_loads,
)
from fuser_dist.codegen.values import LANE, Packed, Value
from fuser_dist.ir.dtypes import FLOAT32
from fuser_dist.ir.nodes import Node
from fuser_dist.mesh.parallel_type import ParallelType as P

_MOST_FLOAT_TERMS = 512  # that one thread adds up in float32


class RowKernel:
    def __init__(
        self,
        problem: Problem,
        space: Pattern,
        nest: LoopNest,
        partials: Mapping[Node, int],
        after_workers: bool = False,
    ) -> None:
        """`after_workers` says that there is a column for each worker of the launch before."""
        program = self.program = RowProgram(problem, space, nest, partials)
        indexer, loops = self.indexer, self.loops = program.indexer, program.loops
        self.problem, self.nest, self.out = problem, nest, Printer(indexer)
        self.length = size_of(space, False)
        require_vectors(indexer, size_of(space) * self.length)
        self._combine = Combiner(self.out, loops)
        self.part = loops.number(nest.leaves(*BLOCKS, role="column"))
        parts, workers = (nest.extent(*BLOCKS, role=role) for role in ("column", "row"))
        self.is_split = parts > nest.cluster
        self.unfinished = program.totals if self.is_split else program.sums
        self.partial_shape = (parts, size_of(space)) if self.is_split else (workers, self.length)
        # The whole row stays on chip if its producers are computed left of all its loops.
        left = nest.domains.loop[: nest.inline_position]
        self.holds_row = not set(nest.leaves(role="column")) & set(left)
        self._only = "live" * bool(problem.in_place)  # so that a row is written only once
        reads_only = len(program.sweeps) == 1 and not program.sweeps[0].stores
        indexer.reads_once = reads_only and not partials and not problem.in_place
        if program.inside:
            assert nest.axes[-1].use is not None
            self._vectors = nest.axes[-1].use.outer
            vectors = f"(skew + {self.length + nest.width - 1}) / {nest.width}"
            loops.limits[self._vectors] = Limit(vectors, self.length // nest.width)
        elif after_workers:
            loops.limits[nest.axes[-1]] = Limit(indexer.parameter("int", Workers()).form)

    def launch(self, scheduler: str) -> Launch:
        out, nest, loops, program = self.out, self.nest, self.loops, self.program
        out.line(
            "int turn = 0;",
            *["bool has_met = false;", "announce_to_cluster();"] * (nest.cluster > 1),
        )
        for total in program.sums:
            out.line(*total.start(nest.extent(P.Group, role="column"), nest.width))
        fetched = {
            load: self._slots(load.packed, nest.stages)
            for load in program.loads
            if load.packed and self.holds_row and nest.hold is Hold.SHARED
        }
        steps = nest.sequential("row")
        if nest.stages > 1:
            # A row's own numbers, such as its mean, also come a step ahead, in registers.
            coming = {load: out.fresh("coming") for load in program.of_the_row}
            out.line(*(f"{load.packed} {name} = {{}};" for load, name in coming.items()))
            self._fetch_ahead(fetched, coming, inside=False)
        with loops.repeat(out, steps), loops.clamped(out, "row"):
            self._declare_skew()
            if nest.stages > 1:
                own = {load: out.fresh("own") for load in coming}
                out.line(*(f"const auto {own[load]} = {name};" for load, name in coming.items()))
                self._fetch_ahead(fetched, coming, inside=True)
                out.stand_ins |= {v: self.indexer.named(name, v.loops) for v, name in own.items()}
            elif fetched:
                self._fetch(fetched, "0")
                out.line("close_copies();")
            self._row(fetched)
            out.line(*["turn ^= 1;"] * bool(steps))
        self._write_sums()
        return out.launch(scheduler, nest)

    def _declare_skew(self) -> None:
        if self.program.inside:
            self.out.line(f"const index_t skew = ({text(self.program.start)}) % {self.nest.width};")

    def _slots(self, packed: Packed, stages: int = 1) -> str:
        """An array for one value of each item; `{0}` stands for the stage."""
        nest, item = self.nest, self.program.item
        items, threads = nest.extent(P.Group, role="column"), nest.extent(*THREADS)
        if nest.hold is Hold.REGISTERS:
            name = self.out.fresh("held")
            self.out.line(f"{packed} {name}[{items}];")
            return f"{name}[{item}]"
        # Each thread reads only what it wrote, so these need no barrier.
        name = self.out.shared(str(packed), stages * items * threads * packed.nbytes)
        thread = text(self.loops.number(nest.leaves(P.TIDy) + nest.leaves(P.TIDx)))
        return f"{name}[int((({{0}}) * {items} + {item}) * {threads} + {thread})]"

    def _fetch(self, slots: Mapping[Value, str], stage: str) -> None:
        out = self.out
        with self.loops.items(out, "column", only=self._only):
            for load, slot in slots.items():
                if len(load.operands) > 1:  # it has a guard or a stride
                    out.line(f"{slot.format(stage)} = {out.name(load)};")
                else:
                    out.line(f"fetch({slot.format(stage)}, {out.name(load.operands[0])});")

    def _fetch_ahead(
        self, slots: Mapping[Value, str], variables: Mapping[Value, str], inside: bool
    ) -> None:
        """Starts to fetch this block's first row, or from `inside` the loop its next one."""
        out, (step,) = self.out, self.nest.sequential("row")
        with self.loops.ahead(out, step, inside), self.loops.clamped(out, "row"):
            self._declare_skew()
            for load, name in variables.items():
                out.line(f"{name} = {out.name(load)};")
            self._fetch(slots, "turn ^ 1" if inside else "0")
        out.line("close_copies();")

    def _row(self, fetched: Mapping[Value, str]) -> None:
        out, indexer, nest, program = self.out, self.indexer, self.nest, self.program
        if self.holds_row and nest.hold is Hold.REGISTERS:
            load_ahead(out, self.loops, program.loads, "column", only=self._only)
        for value in program.of_the_row:
            out.name(value)
        if nest.cluster > 1:
            out.line("if (!has_met) meet_cluster();", "has_met = true;")
        if fetched:
            out.line(f"wait_for_copies<{nest.stages - 1}>();")
        current = {
            v: slot.format("turn" if nest.stages > 1 else "0") for v, slot in fetched.items()
        }
        for load, slot in current.items():
            out.stand_ins[load] = indexer.make(slot, load.ctype, loops=program.moving)
        taken = {v: current[load] for v, load in program.successors.items() if load in current}
        for stage, work in enumerate(program.sweeps):
            for total in program.totals_of(stage):
                out.line(*total.start(*[nest.width] * program.outer))
            kept = program.kept[stage] if self.holds_row else {}
            slots = [(v, p, taken.get(v) or self._slots(p).format(0)) for v, p in kept.items()]
            with self._in_two_levels(program.totals_of(stage)) as folds:
                self._sweep(Work(work.stores, [*folds, *work.statements]), slots)
            self._combine(program.totals_of(stage), "column", "" if program.outer else None)
        self._write_row()

    @contextmanager
    def _in_two_levels(self, totals: Sequence[Total]) -> Iterator[list[Statement]]:
        """A float32 sum of many terms drifts. So at each step of a long sweep, a thread moves what
        it has into a float64 sum. This gives the statements that do so."""
        out, nest, outer = self.out, self.nest, self.program.outer
        terms = nest.extent(P.Serial, P.Group, P.Vectorize, role="column")
        drifting = [t for t in totals if (t.operator, t.dtype) == ("Sum", FLOAT32)]
        drifting *= terms > _MOST_FLOAT_TERMS
        lanes, at = (nest.width, f"[{LANE}]") if outer else (1, "")
        starts, folds = f"{self.program.item} == 0" + f" && {LANE} == 0" * (not outer), []
        for name, _, operand in drifting:
            out.line(f"double wide_{name}{f'[{lanes}]' * outer} = {{}};")
            form = f"if ({starts}) wide_{name}{at} += {name}{at}, {name}{at} = 0;"
            folds.append(Statement(form, operand))
        yield folds
        for name, *_ in drifting:
            with out.unrolled(LANE, lanes):
                out.line(f"{name}{at} = wide_{name}{at} + {name}{at};")

    def _sweep(self, work: Work, slots: Sequence[tuple[Value, Packed, str]]) -> None:
        """One pass over the row. What it keeps in `slots` serves the later ones."""
        out, indexer = self.out, self.indexer
        loads = [] if self.holds_row else vector_loads(work.values, self.program.moving)
        with sweep(out, self.loops, loads, "column", only=self._only):
            self._do_vector(work, slots)
        for value, packed, slot in slots:
            held = indexer.make(slot, str(packed), loops=self.program.moving)
            out.stand_ins[value] = indexer.unpack(held, packed)

    def _do_vector(self, work: Work, slots: Sequence[tuple[Value, Packed, str]]) -> None:
        """In a skewed row, the first and the last vector go lane by lane."""
        out, inside, width = self.out, self.program.inside, self.nest.width
        if inside is None:
            do_lanes(out, work, slots)
            return
        sure = self.loops.surely_below(self._vectors, self.length // width)
        start = f"{text(self.loops.index(self._vectors) * width)} - skew"
        fits = f"uindex_t({start}) <= {self.length - width}"
        out.line(f"const bool whole = ({self.program.item} > 0 && {sure}) || {fits};")
        for test, only in (("whole", None), ("!whole", inside)):
            with out.scope(f"if ({test})", ["column"]):
                do_lanes(out, work, slots, only)

    def _write_row(self) -> None:
        """One thread of each row stores its results, or its part's totals."""
        out, indexer, nest, program = self.out, self.indexer, self.nest, self.program
        stores = program.row_stores
        if self.is_split:
            at = self.part * self.partial_shape[1] + program.row
            stores = [
                indexer.store(place, total.dtype, at, 0, program.result_of(total))
                for place, total in enumerate(program.totals, self.problem.first_scratch)
            ]
        sharing = nest.leaves(*THREADS, *BLOCKS * (not self.is_split), role="column")
        with out.scope(f"if (live && {text(self.loops.number(sharing))} == 0)", ["row"]):
            indexer.width = nest.width if program.outer else 1
            do_lanes(out, Work(stores))
            indexer.width = nest.width

    def _write_sums(self) -> None:
        """Each worker leaves its sums over the rows that it walked."""
        out, indexer, nest, loops, program = (
            self.out,
            self.indexer,
            self.nest,
            self.loops,
            self.program,
        )
        if not program.sums:
            return
        at = loops.number(nest.leaves(*BLOCKS, role="row")) * self.length + program.column
        groups, stores = nest.sequential("column"), []
        for place, total in enumerate(program.sums, self.problem.first_scratch):
            with loops.repeat(out, groups):
                self._combine([total], "row", f"[{program.item}]")
            value = indexer.named(f"{total.name}[{program.item}][{LANE}]", ["column", LANE])
            stores.append(indexer.store(place, total.dtype, at, 0, value))
        leads = f"{text(loops.number(nest.leaves(*THREADS, role='row')))} == 0"
        with loops.repeat(out, groups), loops.within(out, "column", only=leads):
            do_lanes(out, Work(stores))
