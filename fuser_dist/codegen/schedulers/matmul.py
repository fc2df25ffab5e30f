"""Matmul: a product on Hopper's tensor cores, and the pointwise work that follows it.

Blocks are persistent, and have four warp groups. One thread of the first loads the operands, the
second runs the epilogue, and the last two multiply. `Pipeline` of product.cuh joins them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fuser_dist.codegen.launch import Code, Launch
from fuser_dist.codegen.loop_nest import Limit, LoopNest
from fuser_dist.codegen.loops import Loops, text
from fuser_dist.codegen.printer import Printer, header
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.schedulers import rows as row_scheduler
from fuser_dist.codegen.schedulers.matmul_form import EpilogueIndexer, Form, Operand
from fuser_dist.codegen.schedulers.matmul_order import TileOrder, order_of
from fuser_dist.codegen.schedulers.matmul_tiles import STEP_TERMS, Tiling
from fuser_dist.codegen.schedulers.totals import Total
from fuser_dist.codegen.sweep import (
    Work,
    ceil_div,
    do_lanes,
    load_ahead,
    power_of_two,
    vector_loads,
)
from fuser_dist.codegen.tile_instructions import (
    SLAB_ALIGNMENT,
    SLAB_ROW_BYTES,
    WARP_GROUP,
    tensor_map,
    use_tiles,
)
from fuser_dist.codegen.values import LANE, Packed, Value, stored_type
from fuser_dist.ir.index import ZERO, Index, Var
from fuser_dist.ir.nodes import Kind
from fuser_dist.mesh.parallel_type import ParallelType as P

_CHUNK = 64  # the columns that the epilogue's threads cover at once
_MOST_HELD_BYTES = 192  # that one thread of the epilogue has in flight
_MOST_ITEMS = 8


class Registers(NamedTuple):
    """Of each thread. The four warp groups have 512 between them."""

    loading: int
    epilogue: int
    multiplying: int


def schedule(problem: Problem, form: Form, tiling: Tiling) -> LoopNest:
    """Tiles become [Serial, BIDx], and warp groups TIDy. Within a tile, the epilogue's columns
    become [Serial, TIDx, Vectorize], and its rows two rounds of [Serial, Group, TIDx].
    """
    count = order_of(form, tiling, problem.target).most_tiles
    extents = {"tile": count, "member": tiling.cluster, "team": 4, "row": tiling.rows}
    # A thread that sums over rows stays with its columns. Otherwise few threads should be idle.
    chunk = power_of_two(panel := tiling.columns // form.panels)
    if chunk > panel and not any(node.op.kind is Kind.REDUCTION for node in problem.segment.roots):
        chunk = _CHUNK
    nest = LoopNest.over(problem.segment, **extents, column=ceil_div(panel, chunk) * chunk)
    tiles, members, teams, rows, columns = nest.axes
    nest.open.add(tiles)
    nest.persistent, nest.resident = True, 1
    nest.cluster, nest.stages = tiling.cluster, tiling.stages
    nest.peel(tiles, min(count, problem.target.multiprocessors // tiling.cluster), P.BIDx)
    members.parallelize(P.BIDx)
    teams.parallelize(P.TIDy)

    along = chunk // form.width
    down = WARP_GROUP // along
    held = (form.loaded_bytes or form.panels * form.dtype.itemsize) * form.width
    items = min(_MOST_ITEMS, tiling.rows // 2 // down, max(_MOST_HELD_BYTES // held, 1))
    nest.tile(columns, P.Serial, (along, P.TIDx), (form.width, P.Vectorize))
    eights, in_eight = nest.split(rows, 8)
    sixteens, rounds = nest.split(eights, 2)
    nest.tile(
        nest.merge(sixteens, in_eight),
        P.Serial,
        (1 << items.bit_length() - 1, P.Group),
        (down, P.TIDx),
    )
    inside = [axis for axis in nest.leaves(role="row") if axis is not rounds]
    nest.move_last(rounds, *nest.leaves(P.Serial, role="column"), *inside)
    nest.move_last(*nest.leaves(P.TIDx, P.Vectorize, role="column"))
    nest.uninlinable.update(nest.leaves(P.Group))
    return nest


def lower(problem: Problem, form: Form, tiling: Tiling, nest: LoopNest) -> Code:
    kernel = MatmulKernel(problem, form, tiling, nest)
    launch = kernel.launch()
    if not kernel.totals:
        return Code((launch,))
    nodes = list(dict.fromkeys(total.node for total in kernel.totals))
    count, length = kernel.partial_shape
    partials = {node: problem.first_scratch + i for i, node in enumerate(nodes)}
    scratch = tuple((count * length, total.dtype) for total in kernel.totals[: len(nodes)])
    return Code((launch, row_scheduler.finish(problem, count, length, partials)), scratch)


class MatmulKernel:
    """Prints the kernel. In each warp group's loop, `tile` is the block's `Tile` of product.cuh.

    A subclass can add to the loop at `before_loading` and `after_storing`, give the loader's three
    neighbouring warps a job in `spare_warps`, and pass another `order`.
    """

    def __init__(
        self,
        problem: Problem,
        form: Form,
        tiling: Tiling,
        nest: LoopNest,
        order: TileOrder | None = None,
    ) -> None:
        self.problem, self.form, self.tiling, self.nest = problem, form, tiling, nest
        self.order = order or order_of(form, tiling, problem.target)
        self.indexer = EpilogueIndexer(problem, form)
        self.loops, self.out = Loops(nest, self.indexer), Printer(self.indexer)
        multiplying = max(ceil_div(tiling.registers(form), 8) * 8 + 24, 136)
        self.registers = Registers(40, 512 - 40 - 2 * multiplying, multiplying)
        self.totals: list[Total] = []
        self._dtype = problem.segment.inputs[form.a.place].dtype
        self._panel = tiling.columns // form.panels
        self._member = self.loops.value(nest.axes[1])

    def before_loading(self) -> None:
        """In the loader's one thread, before it loads the 64 terms from `term` on."""

    def after_storing(self) -> None:
        """In all threads of the epilogue, once each has stored its own part of the tile."""

    def spare_warps(self) -> None:
        """In the warps 1 to 3 of the first warp group, for the whole kernel."""

    def launch(self) -> Launch:
        out, form, tiling = self.out, self.form, self.tiling
        use_tiles(out, self._dtype, tiling.columns // (1 + (tiling.columns > 192)))  # `PIECE`
        out.include(header("product"))
        arrays = [
            out.shared("char", tiling.stages * tiling.stage_bytes, SLAB_ALIGNMENT),
            out.shared(stored_type(form.dtype), tiling.result_bytes(form)),
            out.shared("Barrier", 8 * (2 * tiling.stages + 2)),
        ]
        types = stored_type(self._dtype), stored_type(form.dtype)
        sizes = tiling.rows, tiling.columns, tiling.stages, tiling.cluster
        out.line(
            f"Pipeline<{', '.join(map(str, types + sizes))}> pipeline = {{{', '.join(arrays)}}};",
            "const int team = uniform(threadIdx.y), warp = uniform(threadIdx.x / 32);",
        )
        maps, loads = zip(*map(self._loads, "ab"), strict=True)
        with out.scope("if (team == 0 && warp == 1 && elected())"):
            out.line(*(f"prefetch_map({name});" for name in maps))
        self.order.prepare(out)
        out.line("pipeline.start();")
        with out.scope():  # values that no loop changes are printed before it, not between branches
            self._teams([line for own in loads for line in own])
        out.line("pipeline.finish();")
        return out.launch("matmul", self.nest)

    def _teams(self, loads: list[str]) -> None:
        out, form, registers = self.out, self.form, self.registers
        with out.scope("if (team == 0)"):
            out.line(f"lower_registers<{registers.loading}>();")
            self._load(loads)
        with out.scope("else if (team == 1)"):
            change = "raise" if registers.epilogue > 128 else "lower"
            out.line(f"{change}_registers<{registers.epilogue}>();")
            self._epilogue()
        with out.scope("else"):
            out.line(f"raise_registers<{registers.multiplying}>();")
            flags = ", ".join(str(own.transposed).lower() for own in (form.a, form.b))
            out.line("decltype(pipeline)::Round kept;")
            with self._tiles():
                out.line(f"pipeline.multiply_tile<{flags}>(team - 2, uniform(tile.steps), kept);")
            out.line("if (kept.waits) pipeline.write(team - 2, kept);")

    @contextmanager
    def _tiles(self) -> Iterator[None]:
        out, tiling, member = self.out, self.tiling, text(self._member)
        with self.loops.repeat(out, self.nest.sequential("tile")), out.scope("", ["tile"]):
            self.order.place(out, text(self.loops.value(self.nest.axes[0])))
            if tiling.down > 1:
                out.line(f"tile.row += {member} * {tiling.rows};")
            if tiling.across > 1:
                out.line(f"tile.column += {member} * {self._panel};")
            yield

    def _load(self, loads: list[str]) -> None:
        out = self.out
        steps = f"left > 0; --left, term += {STEP_TERMS}"
        with (
            out.scope("if (warp == 0 && elected())"),
            self._tiles(),
            out.scope(f"for (int left = tile.steps, term = tile.first_term; {steps})"),
        ):
            self.before_loading()
            out.line("const auto stage = pipeline.claim();", *loads)
        with out.scope("if (warp > 0)"):
            self.spare_warps()

    def _loads(self, side: str) -> tuple[str, list[str]]:
        """An operand's tensor map, and the statements that load one stage of it.

        Where the blocks of a cluster need the same slabs, each loads its share of their rows.
        """
        form, tiling = self.form, self.tiling
        operand: Operand = getattr(form, side)
        if side == "a":
            corner, first, extent, panels, sharers = "row", 0, tiling.rows, 1, tiling.across
        else:
            corner, first, extent = "column", tiling.rows, self._panel
            panels, sharers = form.panels, tiling.down
        box_rows = (STEP_TERMS if operand.transposed else extent) // sharers
        layout = self.order.mapped(operand)
        name = tensor_map(self.indexer, operand.place, self._dtype, layout, (box_rows, 64))
        share = self._member * box_rows if sharers > 1 else ZERO
        load = f"load_box_for_all<{sharers}>" if sharers > 1 else "load_box"
        batch = f"tile.{side}_batch" if layout.shape[0] > 1 else "0"
        lines = []
        for panel in range(panels):
            for at in range(0, extent, 64 if operand.transposed else extent):
                slab = (share + (first + panel * extent + at)) * SLAB_ROW_BYTES
                own = _variable(f"tile.{corner}") + (panel * form.columns + at)
                x, y = (own, _variable("term")) if operand.transposed else (_variable("term"), own)
                place = f"{text(x)}, {text(y + share)}, {batch}"
                lines.append(f"{load}(stage.slabs + {text(slab)}, {name}, stage.barrier, {place});")
        return name, lines

    def _position(self) -> tuple[Index, Index, Index]:
        """The batch, row and column of the form that a thread of the epilogue is at."""
        form, indexer, lanes = self.form, self.indexer, self.indexer.lanes()
        row, column = map(self.loops.index, self.nest.axes[3:])

        def whole(corner: str, inside: Index, extent: int) -> Index:
            value = indexer.position(_variable(corner) + inside)
            return indexer.as_index(value, extent) if extent > 1 else ZERO

        vectors = (column - lanes) // form.width, form.columns // form.width
        return (
            whole("tile.batch", ZERO, form.batch),
            whole("tile.row", row, form.rows),
            whole(f"(tile.column / {form.width})", *vectors) * form.width + lanes,
        )

    def _epilogue(self) -> None:
        out, loops, nest, indexer, form = self.out, self.loops, self.nest, self.indexer, self.form
        rows, columns = nest.axes[3:]
        loops.limits[rows] = Limit("tile.row_end - tile.row")
        loops.limits[columns] = Limit("own_columns")
        rounds, *steps = nest.sequential("row", inlined=True)
        # The round's own rows, which are those of `result`.
        (thread,) = nest.leaves(P.TIDx, role="row")
        row, column = loops.index(thread.sources()[0]), loops.index(columns) - indexer.lanes()
        packed, staged = Packed(form.dtype, form.width), []

        def panel(number: int) -> Value:
            where = indexer.position(row), indexer.position(column + number * self._panel)
            load = f"load<{form.width}>(pipeline.result_at({{0}}, {{1}}))"
            staged.append(indexer.make(load, str(packed), *where))
            return indexer.unpack(staged[-1], packed)

        position = self._position()
        work, self.totals = indexer.evaluate(position, panel)
        loads = vector_loads(work.values, {"row"})
        if not loads:  # nothing slower than the tile itself is waited for
            for load in (loads := staged):
                load.packed = packed
        partials = self._partials(position)
        with self._tiles():
            left = f"{form.columns} - tile.column"
            out.line(f"const int own_columns = Min::of({left}, {self._panel});")
            out.line(*(line for total in self.totals for line in total.start(form.width)))
            with loops.repeat(out, [rounds]):
                out.line("pipeline.wait_for_result();")
                with (
                    loops.repeat(out, nest.sequential("column")),
                    loops.within(out, "column"),
                    loops.repeat(out, steps),
                ):
                    if nest.sequential("row", inlined=False):
                        load_ahead(out, loops, loads, "row")
                    with loops.items(out, "row"):
                        do_lanes(out, work)
                out.line("pipeline.free_result();")
            if self.totals:
                self._store_partials(partials)
            self.after_storing()

    @property
    def _summing(self) -> int:
        """How many threads put their sums over rows together: a warp, or a whole row's."""
        return max(self.nest.extent(P.TIDx, role="column"), 32)

    @property
    def partial_shape(self) -> tuple[int, int]:
        """Each tile gives a few rows of sums, and a second kernel adds them up."""
        form, tiling = self.form, self.tiling
        tiles = form.batch * tiling.counts(form)[0] * tiling.down
        return tiles * WARP_GROUP // self._summing, form.spans * form.columns

    def _partials(self, position: tuple[Index, Index, Index]) -> Work:
        indexer, form, (count, length) = self.indexer, self.form, self.partial_shape
        if not self.totals:
            return Work()
        thread = f"tile.row / {self.tiling.rows} * {WARP_GROUP} + int(threadIdx.x)"
        each = indexer.number(count // form.batch)
        part = f"(tile.batch * {each} + ({thread}) / {self._summing})"
        first, stores = _variable(part, count) * length + position[2], []
        for i, total in enumerate(self.totals):
            span, root = divmod(i, len(self.totals) // form.spans)
            value = indexer.named(f"{total.name}[{LANE}]", [LANE])
            place, at = self.problem.first_scratch + root, first + span * form.columns
            stores.append(indexer.store(place, total.dtype, at, count * length, value))
        return Work(stores)

    def _store_partials(self, partials: Work) -> None:
        out, along = self.out, self.nest.extent(P.TIDx, role="column")
        with out.unrolled(LANE, self.form.width):
            for total in self.totals:
                own = f"{total.name}[{LANE}]"
                out.line(f"{own} = over_lanes<{total.operator}, {along}, 32>({own});")
        with self.loops.within(out, "column", only=f"threadIdx.x % 32 < {along}"):
            do_lanes(out, partials)


def _variable(name: str, extent: int = 2) -> Index:
    """One of the kernel's own `int`s that changes from tile to tile."""
    return Index.of(Var(name, extent, loops=["tile"]))
