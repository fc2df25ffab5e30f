"""A `matmul` kernel whose spare warps make a transfer through peer memory.

The transfer may come "before" the product, and gather the rows of its first operand; "after" it,
and sum its result; or run "beside" it.
"""

from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.meeting import HEADERS, Errand
from fuser_dist.codegen.printer import Printer, header
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.schedulers.matmul import MatmulKernel, Registers
from fuser_dist.codegen.schedulers.matmul_form import Form
from fuser_dist.codegen.schedulers.matmul_order import TileOrder
from fuser_dist.codegen.schedulers.matmul_tiles import Tiling
from fuser_dist.codegen.sweep import ceil_div
from fuser_dist.codegen.tile_instructions import WARP_GROUP
from fuser_dist.ir.target import Target

_COURIERS = 3  # in a block
# A courier holds eight vectors. One that only copies can leave more to an epilogue that loads.
_COURIER_REGISTERS, _FEWEST_REGISTERS = 72, 56
_LEAST_LEAD = 768  # rows. With fewer, a wave reads its other operand faster than memory gives it.


class _GatheredOrder(TileOrder):
    """From this rank's own rows on, in bands that are just high enough to fill a wave."""

    @property
    def band(self) -> int:
        down, across = self.tiling.counts(self.form)
        workers = max(self.target.multiprocessors // self.tiling.cluster, 1)
        height = self.tiling.extents(self.form)[0]
        return min(max(ceil_div(workers, across), _LEAST_LEAD // height), down)

    def place(self, out: Printer, number: str) -> None:
        super().place(out, number)
        height = self.tiling.extents(self.form)[0]
        out.line(f"start_at_row<{height}>(tile, int(peers.me) * part_rows);")


class _SummedOrder(TileOrder):
    """Piece after piece, and each for all members at once."""

    def __init__(self, form: Form, tiling: Tiling, target: Target, errand: Errand) -> None:
        super().__init__(form, tiling, target)
        self.errand = errand

    @property
    def band(self) -> int:
        height = self.tiling.extents(self.form)[0]
        return self.errand.ranks * ceil_div(self.errand.band_rows, height)

    def place(self, out: Printer, number: str) -> None:
        arguments = f"{number}, rows, columns, terms, band, {self.errand.ranks}"
        out.line(f"Tile tile = dealt_tile<{self.extents}>({arguments});")


class MeetingKernel(MatmulKernel):
    def __init__(self, problem: Problem, form: Form, tiling: Tiling, nest: LoopNest) -> None:
        assert problem.errand is not None
        errand, when = problem.errand, problem.errand.order
        order: TileOrder | None = None
        if when == "before":
            order = _GatheredOrder(form, tiling, problem.target)
        if when == "after":
            order = _SummedOrder(form, tiling, problem.target, errand)
        super().__init__(problem, form, tiling, nest, order)
        self.errand, self.when = errand, when
        is_tight = errand.routine == "allgather" and form.loaded_bytes
        loading = _FEWEST_REGISTERS if is_tight else _COURIER_REGISTERS
        multiplying = self.registers.multiplying
        self.registers = Registers(loading, 512 - loading - 2 * multiplying, multiplying)
        lead_rows = errand.whole_bytes
        if when == "before":
            lead_rows = self.order.band * tiling.extents(form)[0]
        self._parameters = errand.parameters(lead_rows, form.rows * (when != "beside"))
        self._leave = f"meeting.leave(gridDim.x * {_COURIERS + (when != 'beside')});"

    def prepare(self) -> None:
        for name in HEADERS:
            self.out.include(header(name))
        self.indexer.parameters += self._parameters
        self.out.line(self.errand.declaration)

    def spare_warps(self) -> None:
        courier = "(warp - 1) * gridDim.x + blockIdx.x"
        self.out.line(f"meeting.carry({courier}, gridDim.x * {_COURIERS});", self._leave)

    def before_loading(self) -> None:
        if self.when == "before":
            column = f"term * {self._dtype.itemsize}"
            with self.out.scope(f"if ({column} % {self.errand.strip_bytes} == 0)"):
                self.out.line(f"meeting.wait_for_rows({self._rows}, {column});")
                self.out.line("fence_global_for_tiles();")

    def after_loading(self) -> None:
        if self.when == "before":
            self.out.line(self._leave)

    def after_storing(self) -> None:
        if self.when == "after":
            size = self.errand.dtype.itemsize
            columns = (
                f"tile.column * {size}, Min::of(tile.column + {self._panel}, columns) * {size}"
            )
            self.out.line(
                f"sync_some(1, {WARP_GROUP});",
                f"if (warp == 0) meeting.offer({self._rows}, {columns});",
            )

    def after_epilogues(self) -> None:
        if self.when == "after":
            self.out.line(f"if (warp == 0) {self._leave}")

    @property
    def _rows(self) -> str:
        return f"tile.row, Min::of(tile.row + {self.tiling.rows}, tile.row_end)"
