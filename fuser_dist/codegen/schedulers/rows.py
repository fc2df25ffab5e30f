"""Reduction and normalization: threads sweep over a row, and combine their totals between sweeps.

Totals that span blocks which are no cluster go to scratch memory, and a second kernel finishes
them. So every sum has a fixed order.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from fuser_dist.codegen.job import Job
from fuser_dist.codegen.launch import Code, Launch, Workers
from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.patterns import Pattern, size_of
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.schedulers.row_program import MOVING, choose_program
from fuser_dist.codegen.schedulers.row_shape import Hold, Rows, choose_shape
from fuser_dist.codegen.schedulers.totals import OverY, Total, combine_along_x
from fuser_dist.codegen.sweep import (
    Work,
    ceil_div,
    do_lanes,
    load_ahead,
    vector_loads,
)
from fuser_dist.codegen.values import LANE, Packed, Value
from fuser_dist.ir.nodes import Node
from fuser_dist.mesh.parallel_type import ParallelType as P

_MOST_SQUEEZED = 64  # nodes: a longer program gets all the registers it wants


def schedule(job: Job) -> Code:
    frame = job.segment.frame
    first = _Kernel(job, frame.space, {})
    launch = first.launch(job.segment.scheduler)
    if not first.unfinished:
        return Code((launch,))
    count, length = first.partial_shape
    partials = {total.node: job.first_scratch + i for i, total in enumerate(first.unfinished)}
    second = _Kernel(job, ((count, False), (length, True)), partials, first.persistent)
    scratch = tuple((count * length, total.dtype) for total in first.unfinished)
    return Code((launch, second.launch("reduction")), scratch)


class _Kernel:
    def __init__(
        self, job: Job, space: Pattern, partials: Mapping[Node, int], after_workers: bool = False
    ) -> None:
        program = choose_program(job, space, partials, after_workers)
        indexer, outer = program.indexer, program.outer
        self.job, self.indexer, self.program, self.out = job, indexer, program, Printer(indexer)
        loaded = [load.packed.nbytes for load in program.loads if load.packed]
        held = loaded + [packed.nbytes for kept in program.kept for packed in kept.values()]
        problem = Rows(
            *(program.rows, program.columns, indexer.width, outer, len(program.sweeps)),
            *(sum(loaded), sum(held), sum(ceil_div(n, 4) for n in held), len(program.sums)),
            may_split=len(program.sweeps) == 1 and not partials,
            only_reads=not any(work.stores for work in program.sweeps),
        )
        shape = self.shape = choose_shape(problem, job.target)
        self.cluster = shape.parts if shape.clustered else 1
        self.persistent = bool(program.sums)
        self.groups = ceil_div(program.rows, shape.across)
        if self.persistent:
            at_once = shape.resident * job.target.multiprocessors // self.cluster
            self.groups = min(self.groups, max(at_once, 1))
        self.split = shape.parts > self.cluster
        self.unfinished = program.totals if self.split else program.sums
        self.partial_shape = (
            (shape.parts, size_of(space)) if self.split else (self.groups, size_of(space, False))
        )
        self.along, self.across = ("y", "x") if outer else ("x", "y")
        self._over_y = OverY(self.out)
        self.rows = indexer.number(program.rows)
        self.length = size_of(space, False)
        indexer.reads_once = problem.only_reads and problem.may_split and not job.in_place
        if program.inside:
            self.columns = "vectors"
        elif after_workers:
            self.columns = indexer.parameter("int", Workers()).form
        else:
            self.columns = (
                indexer.number(program.columns) if shape.streams else str(program.columns)
            )

    def launch(self, scheduler: str) -> Launch:
        out, shape, program = self.out, self.shape, self.program
        part = "blockIdx.y" if self.split else f"blockIdx.x % {self.cluster}"
        out.line(
            f"const int part = {part}, thread = threadIdx.y * blockDim.x + threadIdx.x;",
            f"const index_t worker = blockIdx.x / {self.cluster};",
            *(["announce_to_cluster();"] if self.cluster > 1 else []),
        )
        for total in program.sums:
            out.line(*total.start(shape.items, self.indexer.width))
        fetched = {
            load: self._slots(load.packed, shape.stages)
            for load in program.loads
            if load.packed and shape.hold is Hold.SHARED
        }
        if shape.stages > 1:
            self._fetch(fetched, "worker", "0")
        step, groups = (
            f"gridDim.x / {self.cluster}",
            f"({self.rows} + {shape.across - 1}) / {shape.across}",
        )
        walk = (
            f"for (index_t group = worker, turn = 0; group < {groups}; group += {step}, turn ^= 1)"
        )
        with out.scope(walk if self.persistent else "", ["row"]):
            if not self.persistent:
                out.line("const index_t group = worker, turn = 0;")
            self._declare_row("group")
            if shape.stages > 1:
                self._fetch(fetched, f"group + {step}", "turn ^ 1", groups)
            elif fetched:
                self._fetch(fetched, "group", "0")
            self._row(fetched)
        self._write_sums()
        resident = shape.resident * (len(self.job.segment.nodes) <= _MOST_SQUEEZED)
        return out.launch(scheduler, self._nest(), self.cluster, self.persistent, resident)

    def _nest(self) -> LoopNest:
        shape, program, width = self.shape, self.program, self.indexer.width
        lanes = [(width, P.Vectorize)]
        of_rows, of_columns = (lanes, []) if program.outer else ([], lanes)
        extents = [
            n * (width if own else 1)
            for n, own in ((program.rows, of_rows), (program.columns, of_columns))
        ]
        nest = LoopNest(self.job.segment, extents, reduced=1)
        across, along = P("TID" + self.across), P("TID" + self.along)
        nest.tile(0, P.Serial, (self.groups, P.BIDx), (shape.across, across), *of_rows)
        parts = (shape.parts, P.BIDy if self.split else P.BIDx)
        nest.tile(1, P.Serial, parts, (shape.items, P.Group), (shape.along, along), *of_columns)
        return nest

    def _declare_row(self, group: str) -> None:
        """Threads past the last row repeat it, so that all take part in every barrier."""
        count = self.shape.across
        self.out.line(
            f"const index_t wanted = ({group}) * {count} + int(threadIdx.{self.across});",
            f"const bool live = {'true' if count == 1 else f'wanted < {self.rows}'};",
            f"const index_t row = live ? wanted : {self.rows} - 1;",
        )
        if self.program.inside:
            width = self.indexer.width
            self.out.line(
                f"const index_t skew = row * {self.length} % {width};",
                f"const index_t vectors = (skew + {self.length + width - 1}) / {width};",
            )

    @property
    def _sure_items(self) -> int:
        """How many items of every thread are whole vectors within the row."""
        shape, whole = self.shape, self.length // (1 if self.program.outer else self.indexer.width)
        return 0 if shape.streams else whole // shape.along - (shape.parts - 1) * shape.items

    @contextmanager
    def _items(self, of_a_row: bool = True) -> Iterator[None]:
        shape, out = self.shape, self.out
        guard = "live && " * (of_a_row and bool(self.job.in_place))  # a row is written only once
        first = "first" if shape.streams else f"part * {shape.items * shape.along}"
        with out.unrolled("i", shape.items):
            out.line(
                f"const index_t column = {first} + i * {shape.along} + int(threadIdx.{self.along});"
            )
            inside = f"i < {self._sure_items} || column < {self.columns}"
            with out.scope(f"if ({guard}({inside}))", ["column"]):
                yield

    def _slots(self, packed: Packed, stages: int = 1) -> str:
        """An array for one value of each item; `{0}` stands for the stage."""
        shape, threads = self.shape, self.shape.along * self.shape.across
        if shape.hold is Hold.REGISTERS:
            name = self.out.fresh("held")
            self.out.line(f"{packed} {name}[{shape.items}];")
            return f"{name}[i]"
        # Each thread reads only what it wrote, so these need no barrier.
        name = self.out.shared(str(packed), stages * shape.items * threads * packed.nbytes)
        return f"{name}[(({{0}}) * {shape.items} + i) * {threads} + thread]"

    def _fetch(self, slots: Mapping[Value, str], group: str, stage: str, groups: str = "") -> None:
        out = self.out
        with out.scope(f"if ({group} < {groups})" if groups else "", ["row"]):
            self._declare_row(group)
            with self._items():
                for load, slot in slots.items():
                    if len(load.operands) > 1:
                        out.line(f"{slot.format(stage)} = {out.name(load)};")
                    else:
                        out.line(f"fetch({slot.format(stage)}, {out.name(load.operands[0])});")
        out.line("close_copies();")

    def _row(self, fetched: Mapping[Value, str]) -> None:
        out, indexer, shape, program = self.out, self.indexer, self.shape, self.program
        if shape.hold is Hold.REGISTERS:
            load_ahead(out, program.loads, shape.items, self._items)
        for value in program.of_the_row:
            out.name(value)
        if self.cluster > 1:
            out.line("if (group == worker) meet_cluster();")
        if fetched:
            out.line(f"wait_for_copies<{shape.stages - 1}>();")
        for load, slot in fetched.items():
            form = slot.format("turn" if shape.stages > 1 else "0")
            out.stand_ins[load] = indexer.make(form, load.ctype, loops=MOVING)
        for stage, work in enumerate(program.sweeps):
            for total in program.totals_of(stage):
                out.line(*total.start(*[indexer.width] * program.outer))
            self._sweep(work, program.kept[stage] if shape.hold is not Hold.NOWHERE else {})
            self._combine(program.totals_of(stage))

        stores = program.row_stores
        if self.split:
            at = indexer.variable("part", shape.parts) * self.partial_shape[1] + program.row
            stores = [
                indexer.store(place, total.dtype, at, 0, program.result_of(total))
                for place, total in enumerate(program.totals, self.job.first_scratch)
            ]
        leads = f"threadIdx.{self.along} == 0" + " && part == 0" * (self.cluster > 1)
        with out.scope(f"if (live && {leads})", ["row"]):
            width, indexer.width = indexer.width, indexer.width if program.outer else 1
            do_lanes(out, Work(stores))
            indexer.width = width

    def _sweep(self, work: Work, kept: Mapping[Value, Packed]) -> None:
        out, indexer, shape = self.out, self.indexer, self.shape
        slots = [(value, packed, self._slots(packed).format(0)) for value, packed in kept.items()]
        taken, parts = shape.items * shape.along, "gridDim.y" if self.split else "1"
        start, step = f"index_t(part) * {taken}", f"{parts} * {taken}"
        walk = f"for (index_t first = {start}; first < {self.columns}; first += {step})"
        with out.scope(walk) if shape.streams else nullcontext():
            if shape.streams:
                load_ahead(out, vector_loads(work.values, MOVING), shape.items, self._items)
            with self._items():
                self._do_vector(work, slots)
        for value, packed, slot in slots:
            out.stand_ins[value] = indexer.unpack(
                indexer.make(slot, str(packed), loops=MOVING), packed
            )

    def _do_vector(self, work: Work, slots: Sequence[tuple[Value, Packed, str]]) -> None:
        out, inside = self.out, self.program.inside
        if inside is None:
            do_lanes(out, work, slots)
            return
        start, last = f"column * {self.indexer.width} - skew", self.length - self.indexer.width
        out.line(
            f"const bool whole = (i > 0 && i < {self._sure_items}) || uindex_t({start}) <= {last};"
        )
        for test, only in (("whole", None), ("!whole", inside)):
            with out.scope(f"if ({test})", ["column"]):
                do_lanes(out, work, slots, only)

    def _combine(self, totals: Sequence[Total]) -> None:
        out, shape = self.out, self.shape
        if self.program.outer:
            for total in totals if shape.along > 1 else ():
                self._over_y(total, total.name, shape.across, shape.along)
            return
        out.line(*combine_along_x(out, totals, shape.along, shape.across, self.cluster))

    def _write_sums(self) -> None:
        out, indexer, shape, program = self.out, self.indexer, self.shape, self.program
        at = indexer.variable("worker", self.groups) * self.partial_shape[1] + program.column
        stores = []
        for place, total in enumerate(program.sums, self.job.first_scratch):
            if shape.across > 1:
                with out.unrolled("i", shape.items):
                    self._over_y(total, f"{total.name}[i]", shape.along, shape.across)
            value = indexer.named(f"{total.name}[i][{LANE}]", ["column", LANE])
            stores.append(indexer.store(place, total.dtype, at, 0, value))
        if stores:
            with out.scope("if (threadIdx.y == 0)"), self._items(of_a_row=False):
                do_lanes(out, Work(stores))
