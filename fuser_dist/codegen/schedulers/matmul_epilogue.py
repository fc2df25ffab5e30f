"""The work of a `matmul` kernel's epilogue on one tile, which it reads from shared memory."""

from fuser_dist.codegen.loop_nest import Limit
from fuser_dist.codegen.loops import Loops
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.schedulers.matmul_form import EpilogueIndexer
from fuser_dist.codegen.schedulers.matmul_tiles import Tiling
from fuser_dist.codegen.sweep import (
    Work,
    do_lanes,
    load_ahead,
    vector_loads,
)
from fuser_dist.codegen.tile_instructions import (
    WARP_GROUP,
)
from fuser_dist.codegen.values import LANE, Packed, Value
from fuser_dist.ir.index import ZERO, Index, Var
from fuser_dist.mesh.parallel_type import ParallelType as P


def of_tile(name: str, extent: int = 2) -> Index:
    """One of the kernel's own `int`s that changes from tile to tile."""
    return Index.of(Var(name, extent, loops=["tile"]))


class Epilogue:
    """Making one states the work, and `print` puts it inside the loop over tiles."""

    def __init__(self, indexer: EpilogueIndexer, loops: Loops, tiling: Tiling) -> None:
        self.indexer, self.loops, self.tiling = indexer, loops, tiling
        self.form, self.nest = indexer.form, loops.nest
        self._panel = tiling.columns // self.form.panels
        self._staged: list[Value] = []  # the loads from the tile
        rows, columns = self.nest.axes[3:]
        loops.limits[rows] = Limit("tile.row_end - tile.row")
        loops.limits[columns] = Limit("own_columns")
        position = self._position()
        self._work, self.totals = indexer.evaluate(position, self._from_tile)
        self._partials = self._partial_stores(position) if self.totals else Work()

    def _position(self) -> tuple[Index, Index, Index]:
        """The batch, row and column of the form that a thread of the epilogue is at."""
        form, indexer, lanes = self.form, self.indexer, self.indexer.lanes()
        row, column = map(self.loops.index, self.nest.axes[3:])

        def whole(corner: str, inside: Index, extent: int) -> Index:
            value = indexer.position(of_tile(corner) + inside)
            return indexer.as_index(value, extent) if extent > 1 else ZERO

        vectors = (column - lanes) // form.width, form.columns // form.width
        return (
            whole("tile.batch", ZERO, form.batch),
            whole("tile.row", row, form.rows),
            whole(f"(tile.column / {form.width})", *vectors) * form.width + lanes,
        )

    def _from_tile(self, panel: int) -> Value:
        indexer, packed = self.indexer, Packed(self.form.dtype, self.form.width)
        # What the threads' rows were split from: the rows of one round.
        (row,) = map(self.loops.index, self.nest.leaves(P.TIDx, role="row")[0].sources())
        column = self.loops.index(self.nest.axes[4]) - indexer.lanes() + panel * self._panel
        form = f"load<{packed.width}>(pipeline.result_at({{0}}, {{1}}))"
        self._staged.append(indexer.make(form, str(packed), *map(indexer.position, (row, column))))
        return indexer.unpack(self._staged[-1], packed)

    def print(self, out: Printer) -> None:
        loops, nest, form = self.loops, self.nest, self.form
        rounds, *steps = nest.sequential("row", inlined=True)
        loads = vector_loads(self._work.values, {"row"})
        if not loads:  # the registers are free, so they hide the latency of shared memory
            for load in (loads := self._staged):
                load.packed = Packed(form.dtype, form.width)
        out.line(f"const int own_columns = Min::of({form.columns} - tile.column, {self._panel});")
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
                    do_lanes(out, self._work)
            out.line("pipeline.free_result();")
        if self.totals:
            self._store_partials(out)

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

    def _partial_stores(self, position: tuple[Index, Index, Index]) -> Work:
        indexer, form, (count, length) = self.indexer, self.form, self.partial_shape
        thread = f"tile.row / {self.tiling.rows} * {WARP_GROUP} + int(threadIdx.x)"
        each = indexer.number(count // form.batch)
        part = f"(tile.batch * {each} + ({thread}) / {self._summing})"
        first, stores = of_tile(part, count) * length + position[2], []
        for i, total in enumerate(self.totals):
            span, root = divmod(i, len(self.totals) // form.spans)
            value = indexer.named(f"{total.name}[{LANE}]", [LANE])
            place, at = len(indexer.layouts) + root, first + span * form.columns
            stores.append(indexer.store(place, total.dtype, at, count * length, value))
        return Work(stores)

    def _store_partials(self, out: Printer) -> None:
        along = self.nest.extent(P.TIDx, role="column")
        with out.unrolled(LANE, self.form.width):
            for total in self.totals:
                own = f"{total.name}[{LANE}]"
                out.line(f"{own} = over_lanes<{total.operator}, {along}, 32>({own});")
        with self.loops.within(out, "column", only=f"threadIdx.x % 32 < {along}"):
            do_lanes(out, self._partials)
