"""Matmul: a product on Hopper's tensor cores, and the pointwise work that follows it.

Blocks are persistent, and have four warp groups. One thread of the first loads the operands, the
second runs the epilogue, and the last two multiply. `Pipeline` of product.cuh joins them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fuser_dist.codegen.launch import Code, Launch
from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.loops import Loops, text
from fuser_dist.codegen.printer import Printer, header
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.schedulers import rows as row_scheduler
from fuser_dist.codegen.schedulers.matmul_epilogue import Epilogue, of_tile
from fuser_dist.codegen.schedulers.matmul_form import EpilogueIndexer, Form, Operand
from fuser_dist.codegen.schedulers.matmul_order import TileOrder, order_of
from fuser_dist.codegen.schedulers.matmul_tiles import STEP_TERMS, Tiling
from fuser_dist.codegen.sweep import (
    ceil_div,
    power_of_two,
)
from fuser_dist.codegen.tile_instructions import (
    SLAB_ALIGNMENT,
    SLAB_ROW_BYTES,
    WARP_GROUP,
    tensor_map,
    use_tiles,
)
from fuser_dist.codegen.values import stored_type
from fuser_dist.ir.index import ZERO
from fuser_dist.ir.nodes import Kind
from fuser_dist.mesh.parallel_type import ParallelType as P

_CHUNK = 64  # the columns that the epilogue's threads cover at once
_MOST_HELD_BYTES = 192  # that one thread of the epilogue has in flight
_MOST_ITEMS = 8
_SPARE_REGISTERS = 24  # that a multiplying thread needs for its addresses and counts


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
    items = min(
        _MOST_ITEMS, tiling.rows // 2 // down, power_of_two(_MOST_HELD_BYTES // held // 2 + 1)
    )
    nest.tile(columns, P.Serial, (along, P.TIDx), (form.width, P.Vectorize))
    eights, in_eight = nest.split(rows, 8)
    sixteens, rounds = nest.split(eights, 2)
    nest.tile(nest.merge(sixteens, in_eight), P.Serial, (items, P.Group), (down, P.TIDx))
    inside = [axis for axis in nest.leaves(role="row") if axis is not rounds]
    nest.move_last(rounds, *nest.leaves(P.Serial, role="column"), *inside)
    nest.move_last(*nest.leaves(P.TIDx, P.Vectorize, role="column"))
    nest.uninlinable.update(nest.leaves(P.Group))
    return nest


def lower(kernel: "MatmulKernel") -> Code:
    problem, launch, totals = kernel.problem, kernel.launch(), kernel.epilogue.totals
    if not totals:
        return Code((launch,))
    nodes = list(dict.fromkeys(total.node for total in totals))
    count, length = kernel.epilogue.partial_shape
    partials = {node: problem.first_scratch + i for i, node in enumerate(nodes)}
    scratch = tuple((count * length, total.dtype) for total in totals[: len(nodes)])
    return Code((launch, row_scheduler.finish(problem, count, length, partials)), scratch)


class MatmulKernel:
    """Prints the kernel. In each warp group's loop, `tile` is the block's `Tile` of product.cuh.

    A subclass can add to the loop through the empty methods, give the loader's three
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
        # A warp group starts with 128 each, so this is at least one step more.
        multiplying = max(ceil_div(tiling.registers(form), 8) * 8 + _SPARE_REGISTERS, 136)
        self.registers = Registers(40, 512 - 40 - 2 * multiplying, multiplying)
        self.epilogue = Epilogue(self.indexer, self.loops, tiling)
        self._dtype = problem.segment.inputs[form.a.place].dtype
        self._panel = tiling.columns // form.panels
        self._member = self.loops.value(nest.axes[1])

    def prepare(self) -> None:
        """In all threads, before the block first synchronizes."""

    def before_loading(self) -> None:
        """In the loader's one thread, before it loads the 64 terms from `term` on."""

    def after_loading(self) -> None:
        """In the loader's whole warp, after the last tile."""

    def after_storing(self) -> None:
        """In all threads of the epilogue, once each has stored its own part of the tile."""

    def after_epilogues(self) -> None:
        """In the same threads, after the last tile."""

    def spare_warps(self) -> None:
        """In the warps 1 to 3 of the first warp group, for the whole kernel."""

    def launch(self) -> Launch:
        out, form, tiling = self.out, self.form, self.tiling
        use_tiles(out, self._dtype, tiling.instruction_columns)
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
        self.prepare()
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
            with self._tiles():
                self.epilogue.print(out)
                self.after_storing()
            self.after_epilogues()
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
        with out.scope("if (warp == 0)"):
            self.after_loading()
        with out.scope("else"):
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
                own = of_tile(f"tile.{corner}") + (panel * form.columns + at)
                x, y = (own, of_tile("term")) if operand.transposed else (of_tile("term"), own)
                place = f"{text(x)}, {text(y + share)}, {batch}"
                lines.append(f"{load}(stage.slabs + {text(slab)}, {name}, stage.barrier, {place});")
        return name, lines
