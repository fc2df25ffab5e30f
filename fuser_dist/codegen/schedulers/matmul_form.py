"""How a product and its epilogue share one space of rows by columns, or why they cannot."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuser_dist.codegen.acceptance import Refusal
from fuser_dist.codegen.indexer import Indexer, Store
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.product_op import ProductOp
from fuser_dist.codegen.schedulers.totals import Total
from fuser_dist.codegen.segment import Level, Segment
from fuser_dist.codegen.sweep import Work, large_accesses, moves_as_vectors, vector_loads
from fuser_dist.codegen.tile_instructions import TILE_ARCH, can_map
from fuser_dist.codegen.values import Value, reachable
from fuser_dist.ir.dtypes import FLOAT32, HALVES, DType
from fuser_dist.ir.index import ZERO, Index, Var, flatten, reindex
from fuser_dist.ir.layout import VECTOR_BYTES, Layout
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Target

WIDEST = VECTOR_BYTES // 2  # lanes
_MOST_PANELS = 2
_MOST_SPANS = 3
_DRAW_INSTRUCTIONS = 25  # beyond its op's cost, since each round of Philox waits for the one before


class Operand(NamedTuple):
    place: int
    layout: Layout  # as [batch, the result's rows or columns, terms]

    @property
    def transposed(self) -> bool:
        """Whether its rows or columns are neighbours in memory, in place of its terms."""
        return self.layout.strides[1] == 1 and self.layout.shape[1] > 1

    @property
    def stored(self) -> Layout:
        """With the contiguous axis last. A matrix that is broadcast counts once."""
        layout = self.layout if self.layout.strides[0] else self.layout.narrow(0, 0, 1)
        return layout.permute((0, 2, 1)) if self.transposed else layout


class Form(NamedTuple):
    """The epilogue runs over `batch` by `rows` by `columns`.

    The product has `panels` times as many columns, and the epilogue's results `spans` times. A
    gated activation reads two panels, `silu(p[:, :n]) * p[:, n:]`. Its gradient writes two spans.
    """

    a: Operand
    b: Operand
    swapped: bool  # whether the kernel computes the product's transpose
    batch: int
    rows: int
    columns: int
    terms: int
    panels: int
    spans: int
    dtype: DType  # of the product
    grouped_axis: str
    groups: int
    edges: int  # the groups' ends and starts that it is given
    width: int = WIDEST  # the lanes of the epilogue's vectors
    loaded_bytes: int = 0  # by the epilogue, for each row and column
    stored_bytes: int = 0
    instructions: int = 0


class EpilogueIndexer(Indexer):
    """Reads the product from the block's tile, and all else as in any kernel."""

    def __init__(self, problem: Problem, form: Form) -> None:
        super().__init__(problem.segment, problem.layouts, form.width, problem.in_place)
        self.form, self.product = form, problem.segment.nodes[0]
        self._results: dict[Index, Sequence[Value]] = {}

    def _swapped(self, index: Sequence[Index]) -> Sequence[Index]:
        return (index[0], index[2], index[1]) if self.form.swapped else index

    def read(self, tensor: Tensor, index: Sequence[Index]) -> Value:
        if tensor.node is not self.product:
            return super().read(tensor, index)
        results = self._results.get(self._number(self._swapped(index)))
        if results is None:
            raise Refusal("it reads the product at other positions than a tile holds")
        return results[self.product.outputs.index(tensor)]

    def _number(self, index: Sequence[Index]) -> Index:
        form = self.form
        return flatten(index, (form.batch, form.rows, form.panels * form.columns))

    def evaluate(
        self, position: Sequence[Index], panel: Callable[[int], Value]
    ) -> tuple[Work, list[Total]]:
        """The stores at one batch, row and column, and the sums over rows for each span.

        `panel` gives the bare product there.
        """
        form, segment, op = self.form, self.segment, self.product.op
        assert isinstance(op, ProductOp)
        shape = form.batch, form.rows, form.spans * form.columns
        stores, totals = list[Store](), list[Total]()

        def shifted(count: int) -> Sequence[Index]:
            return *position[:2], position[2] + count * form.columns

        for i in range(form.panels):
            index = self._swapped(shifted(i))
            results = op.results(self, self.product, index, panel(i))
            results = [self.rounded(value, form.dtype) for value in results]
            self._results[self._number(shifted(i))] = results
            for tensor, value in zip(self.product.outputs, results, strict=True):
                stores += self.define(tensor, index, value) if tensor in self.places else []
        for i in range(form.spans):
            self.roots.clear()
            for node, level in zip(segment.roots, segment.frame.levels, strict=True):
                if node.op.kind is Kind.REDUCTION:
                    index = reindex(shifted(i), shape, node.inputs[0].shape)
                    value = self.read(node.inputs[0], index)
                    totals.append(Total(f"total{len(totals)}", node, value))
                elif level is Level.ELEMENT:
                    (tensor,) = node.outputs
                    stores += self.define(tensor, reindex(shifted(i), shape, tensor.shape))
        return Work(stores, [total.add("[lane]") for total in totals]), totals


def tensor_core_refusal(product: Node, target: Target) -> str | None:
    if target.arch != TILE_ARCH:
        return f"products are generated for sm_{TILE_ARCH}, and this GPU is sm_{target.arch}"
    first, second = (tensor.dtype for tensor in product.inputs[:2])
    if first not in HALVES or first != second or product.outputs[0].dtype not in (first, FLOAT32):
        return "products are generated for half precision only"
    return None


def find_form(problem: Problem) -> Form:
    """Raises `Refusal` if the `matmul` scheduler cannot generate this segment."""
    if reason := tensor_core_refusal(problem.segment.nodes[0], problem.target):
        raise Refusal(reason)
    refusals = []
    for swapped in (False, True):
        try:
            return _with_epilogue(problem, _bare_form(problem, swapped))
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _bare_form(problem: Problem, swapped: bool) -> Form:
    segment, product = problem.segment, problem.segment.nodes[0]
    op = product.op
    assert isinstance(op, ProductOp)
    if swapped and op.grouped_axis == "m":
        raise Refusal("groups of rows must stay rows")
    places = [segment.inputs.index(tensor) for tensor in product.inputs[:2]]
    order = (0, 2, 1) if op.grouped_axis == "k" else (0, 1, 2)
    a = Operand(places[0], problem.layouts[places[0]].permute(order))
    b = Operand(places[1], problem.layouts[places[1]].permute((0, 2, 1)))
    a, b = (b, a) if swapped else (a, b)
    if not all(can_map(own.stored, product.inputs[0].dtype) for own in (a, b)):
        raise Refusal("an operand's rows do not start on 16-byte boundaries")

    batch, (_, rows, terms), whole = product.outputs[0].shape[0], a.layout.shape, b.layout.shape[1]
    wide, rest = divmod(segment.frame.size, batch * rows)
    columns = min(wide, whole)
    if rest or whole % columns or wide % columns:
        raise Refusal("it runs over other rows and columns than the product")
    if whole > _MOST_PANELS * columns or wide > _MOST_SPANS * columns:
        raise Refusal("it is much narrower or much wider than the product")
    if columns % WIDEST:
        raise Refusal(f"the {columns} columns are no multiple of {WIDEST}")
    reduces = any(node.op.kind is Kind.REDUCTION for node in segment.roots)
    over_rows = segment.frame.space == ((batch * rows, False), (wide, True))
    if reduces and (not over_rows or segment.frame.feeds_back or op.grouped_axis):
        raise Refusal("it reduces over more than a tile holds")
    if reduces and _is_read_after_sums(segment):
        raise Refusal("it reads the product again once its sums are complete")
    groups = product.inputs[2].size if op.grouped_axis else 0
    edges = groups * len(product.inputs[2:])
    extents = batch, rows, columns, terms, whole // columns, wide // columns
    return Form(a, b, swapped, *extents, op.dtype, op.grouped_axis, groups, edges)


def _is_read_after_sums(segment: Segment) -> bool:
    """What follows a reduction runs in a second kernel, and there the tile is gone."""
    readers = {segment.nodes[0]}
    for node in segment.nodes[1:]:
        if node not in segment.roots and any(tensor.node in readers for tensor in node.inputs):
            readers.add(node)
    return any(
        tensor.node in readers
        for root, level in zip(segment.roots, segment.frame.levels, strict=True)
        if level is not Level.ELEMENT and root.op.kind is not Kind.REDUCTION
        for tensor in root.inputs
    )


def _with_epilogue(problem: Problem, form: Form) -> Form:
    """Tries the epilogue out. A vector of its widest large tensor should have 16 bytes."""
    indexer = EpilogueIndexer(problem, form)
    extents = {"tile": form.batch, "row": form.rows, "column": form.columns // form.width}
    batch, row, vector = (Index.of(Var(name, n)) if n > 1 else ZERO for name, n in extents.items())
    position = batch, row, vector * form.width + indexer.lanes()
    work, _ = indexer.evaluate(position, lambda i: indexer.named(f"panel{i}", ["row", "lane"]))
    size = form.batch * form.rows * form.columns
    large = large_accesses(indexer, size)
    if form.width == WIDEST and any(access.dtype.itemsize > 2 for access in large):
        return _with_epilogue(problem, form._replace(width=WIDEST // 2))
    if not moves_as_vectors(indexer, size):
        raise Refusal("its tensors are not all contiguous and aligned along the same axis")
    loads = vector_loads(work.values, {"row"})
    draws = sum(value.ctype == "Draws" for value in reachable(work.values, lambda _: False))
    nodes = problem.segment.nodes[1:]
    costs = (node.op.cost * math.prod(node.op.iteration(node)[0]) for node in nodes)
    return form._replace(
        instructions=sum(costs) // size + draws * _DRAW_INSTRUCTIONS,
        loaded_bytes=sum(load.packed.dtype.itemsize for load in loads if load.packed),
        stored_bytes=sum(store.packed.dtype.itemsize for store in work.stores),
    )
