"""Which tiles a `matmul` kernel has, and in what order its clusters take them."""

from fuser_dist.codegen.printer import Printer, header
from fuser_dist.codegen.schedulers.matmul_form import Form, Operand
from fuser_dist.codegen.schedulers.matmul_tiles import Tiling, table_bytes
from fuser_dist.codegen.tile_instructions import WARP_GROUP
from fuser_dist.ir.index import Index, Var
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.target import Target


class TileOrder:
    """The tiles of a batch of whole products, in bands."""

    def __init__(self, form: Form, tiling: Tiling, target: Target) -> None:
        self.form, self.tiling, self.target = form, tiling, target
        self.extents = "{}, {}".format(*tiling.extents(form))  # of one cluster's tile

    @property
    def most_tiles(self) -> int:
        down, across = self.tiling.counts(self.form)
        return self.form.batch * down * across

    @property
    def band(self) -> int:
        return self.tiling.band(self.form, self.target)

    def mapped(self, operand: Operand) -> Layout:
        """What its tensor map describes. A `Tile` gives the coordinate on the first axis."""
        return operand.stored

    def prepare(self, out: Printer) -> None:
        """In all threads, before the block first synchronizes."""
        form, number = self.form, out.indexer.number
        band = number(self.band)
        out.line(
            f"const int rows = {number(form.rows)}, columns = {form.columns};",
            f"const int terms = {number(form.terms)}, band = {band};",
        )

    def place(self, out: Printer, number: str) -> None:
        """Declares `tile`: that of the cluster's first block. It may `break` if there is none."""
        out.line(f"Tile tile = dense_tile<{self.extents}>({number}, rows, columns, terms, band);")


class _GroupedOrder(TileOrder):
    """Each block first reads the groups' edges into `groups`, of groups.cuh."""

    def prepare(self, out: Printer) -> None:
        super().prepare(out)
        form, indexer = self.form, out.indexer
        out.include(header("groups"))
        edges = indexer.segment.nodes[0].inputs[:1:-1]  # any starts, then the ends
        kind = f"Groups<{form.groups}, {str(len(edges) > 1).lower()}>"
        length, threads = "rows" if form.grouped_axis == "m" else "terms", 4 * WARP_GROUP
        out.line(
            f"auto& groups = *({kind}*){out.shared('int', table_bytes(form))};",
            f"const int thread = threadIdx.y * {WARP_GROUP} + threadIdx.x;",
        )
        loop = f"for (int group = thread; group < {form.groups}; group += {threads})"
        with out.scope(loop, ["group"]):
            for i, tensor in enumerate(edges):
                edge = out.name(indexer.read(tensor, [Index.of(Var("group", form.groups))]))
                inside = f"{edge} < 0 ? 0 : {edge} > {length} ? {length} : {edge}"
                out.line(f"groups.given[group * {len(edges)} + {i}] = {inside};")
        out.line(f"groups.arrange<{self.tiling.extents(form)[0]}>(thread, {threads}, {length});")


class _GroupsOfRows(_GroupedOrder):
    @property
    def most_tiles(self) -> int:
        down, across = self.tiling.counts(self.form)
        return (down + 2 * self.form.groups) * across

    def place(self, out: Printer, number: str) -> None:
        out.line(
            f"Tile tile = groups.of_rows<{self.extents}>({number}, columns, terms, band);",
            "if (tile.row_end == 0) break;",
        )


class _GroupsOfTerms(_GroupedOrder):
    def mapped(self, operand: Operand) -> Layout:
        assert operand.transposed
        (_, terms, own), (_, step, one), offset = operand.stored
        return Layout((terms, terms, own), (step, step, one), offset)

    def prepare(self, out: Printer) -> None:
        super().prepare(out)
        out.line(f"groups.sort(thread, {4 * WARP_GROUP});")

    def place(self, out: Printer, number: str) -> None:
        arguments = f"{number}, gridDim.x / {self.tiling.cluster}, rows, columns, band"
        out.line(f"Tile tile = groups.of_terms<{self.extents}>({arguments});")


def order_of(form: Form, tiling: Tiling, target: Target) -> TileOrder:
    kinds = {"": TileOrder, "m": _GroupsOfRows, "k": _GroupsOfTerms}
    return kinds[form.grouped_axis](form, tiling, target)
