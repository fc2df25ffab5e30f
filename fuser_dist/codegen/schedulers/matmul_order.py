"""Which tiles a `matmul` kernel has, and in what order its clusters take them."""

from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.schedulers.matmul_form import Form, Operand
from fuser_dist.codegen.schedulers.matmul_tiles import Tiling
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.target import Target


class TileOrder:
    """The tiles of a batch of whole products, in bands."""

    def __init__(self, form: Form, tiling: Tiling, target: Target) -> None:
        self.form, self.tiling, self.target = form, tiling, target
        self._arguments = ""

    @property
    def most_tiles(self) -> int:
        down, across = self.tiling.counts(self.form)
        return self.form.batch * down * across

    def mapped(self, operand: Operand) -> Layout:
        """What its tensor map describes. A `Tile` gives the coordinate on the first axis."""
        return operand.stored

    def prepare(self, out: Printer) -> None:
        """In all threads, before the block first synchronizes."""
        form, number = self.form, out.indexer.number
        band = number(self.tiling.band(form, self.target))
        self._arguments = f"{number(form.rows)}, {form.columns}, {number(form.terms)}, {band}"

    def place(self, out: Printer, number: str) -> None:
        """Declares `tile`: that of the cluster's first block. It may `break` if there is none."""
        height, width = self.tiling.extents(self.form)
        out.line(f"Tile tile = dense_tile<{height}, {width}>({number}, {self._arguments});")


def order_of(form: Form, tiling: Tiling, target: Target) -> TileOrder:
    return TileOrder(form, tiling, target)
