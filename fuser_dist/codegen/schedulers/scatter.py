"""Greedy, for a scatter: each warp owns a tile of the result, so no atomics blur the order.

The warp reads all indices, 32 at a time, and combines the values that fall into its tile. Where
neighbouring columns share their index, as in an embedding's gradient, its lanes take one each.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import Limit, LoopNest
from fuser_dist.codegen.loops import Loops, text
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.schedulers.totals import Total
from fuser_dist.codegen.sweep import (
    Work,
    ceil_div,
    do_lanes,
    power_of_two,
    sweep,
    vector_loads,
    widest,
)
from fuser_dist.codegen.values import Value, value_type
from fuser_dist.ir.domains import IterDomain
from fuser_dist.ir.dtypes import compute_dtype
from fuser_dist.ir.index import ZERO, Index, Var, reindex, unflatten
from fuser_dist.ir.nodes import Kind, Node
from fuser_dist.mesh.parallel_type import ParallelType as P
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.pointwise import broadcast_index

WARPS = 4
TILE = 2048  # elements of one warp
WIDEST = 128  # columns of a tile
ROUNDS = 8  # of 32 indices, in flight together
MOST_ITEMS = 8


class _Scatter(NamedTuple):
    """The result as `rows` matrices of `targets` by `columns`. A matrix's columns share indices."""

    node: Node
    axis: int
    columns: int

    @staticmethod
    def of(problem: Problem) -> "_Scatter":
        node = next(n for n in problem.segment.roots if n.op.kind is Kind.CONSTRAINED)
        shape, (axis,) = node.op.iteration(node)
        if axis < len(shape) - 1 and shape[-1] > 1:
            wide = _Scatter(node, axis, shape[-1])
            own = {"row": wide.rows, "column": wide.columns, "source": wide.sources}
            index = wide.source(*(Index.of(Var(*entry)) for entry in own.items()))
            if "column" not in wide.target(problem.indexer(1), index).loops:
                return wide
        return _Scatter(node, axis, 1)

    @property
    def targets(self) -> int:
        return self.node.outputs[0].shape[self.axis]

    @property
    def rows(self) -> int:
        return self.node.outputs[0].size // self.targets // self.columns

    @property
    def sources(self) -> int:
        """How many values each column of a matrix is given."""
        return self.node.inputs[1].size // self.rows // self.columns

    def result(self, row: Index, column: Index, target: Index) -> list[Index]:
        """The index of an element of the result."""
        kept = replaced(self.node.outputs[0].shape, self.axis, 1)
        at = list(unflatten(row, replaced(kept, len(kept) - 1, 1) if self.columns > 1 else kept))
        at[self.axis] = target if self.targets > 1 else ZERO
        return [*at[:-1], column] if self.columns > 1 else at

    def source(self, row: Index, column: Index, number: Index) -> list[Index]:
        """The index of one of the values that a column is given."""
        kept = replaced(self.node.outputs[0].shape, self.axis, 1)
        shapes = zip(self.node.inputs[1].shape, kept, strict=True)
        within = unflatten(number, [n if own == 1 else 1 for n, own in shapes])
        return [a + b for a, b in zip(self.result(row, column, ZERO), within, strict=True)]

    def target(self, indexer: Indexer, source: Sequence[Index]) -> Value:
        return indexer.read(self.node.inputs[0], broadcast_index(source, self.node.inputs[0].shape))


def schedule(problem: Problem) -> LoopNest:
    """The tiles become [BIDx, TIDy], and the inside of each [Serial, Group, TIDx, Vectorize]."""
    scatter, target = _Scatter.of(problem), problem.target
    rows, targets, columns = scatter.rows, scatter.targets, scatter.columns
    width = min(power_of_two(columns), WIDEST)
    wanted = ceil_div(16 * target.multiprocessors, rows * ceil_div(columns, width))
    filling = max(32 // width, power_of_two(ceil_div(targets, wanted)))
    itemsize = compute_dtype(scatter.node.outputs[0].dtype).itemsize
    area = min(TILE, target.shared_bytes // (WARPS * itemsize))
    height = min(area // width, power_of_two(targets), filling)

    def attempt(lanes: int) -> tuple[Indexer, LoopNest]:
        nest = LoopNest.over(problem.segment, row=rows, target=targets, column=columns)
        nest.open |= set(nest.axes[:2])
        down, lines = nest.split(nest.axes[1], height)
        right, line = nest.split(nest.axes[2], width)
        nest.roles |= {down: "row", right: "row"}
        nest.tile(nest.merge(nest.axes[0], down, right), P.BIDx, (WARPS, P.TIDy))
        inside = nest.merge(lines, nest.peel(line, lanes, P.Vectorize) if lanes > 1 else line)
        steps = nest.peel(inside, 32, P.TIDx)
        if steps.extent > MOST_ITEMS:
            nest.peel(steps, MOST_ITEMS, P.Group)
        else:
            steps.parallelize(P.Group)
        nest.hold_last_groups()
        loops = Loops(nest, problem.indexer(lanes))
        _epilogue(problem, scatter, loops)
        return loops.indexer, nest

    return widest(attempt, scatter.node.outputs[0].size, lambda lanes: columns % lanes == 0)[1]


def _pieces(nest: LoopNest) -> list[IterDomain]:
    """Which tile and where in it, for the targets and then for the columns."""
    return [
        piece for axis in nest.axes[1:] if axis.use for piece in (axis.use.outer, axis.use.inner)
    ]


def _epilogue(problem: Problem, scatter: _Scatter, loops: Loops) -> Work:
    """All roots, at one vector of the finished tile."""
    indexer, result, (_, lines, _, line) = (
        loops.indexer,
        scatter.node.outputs[0],
        _pieces(loops.nest),
    )
    row, target, column = map(loops.index, loops.nest.axes)
    slot = indexer.position(loops.index(lines) * line.extent + loops.index(line))
    total, stores = indexer.make("tile[{0}]", value_type(result.dtype), slot), []
    for tensor in (root.outputs[0] for root in problem.segment.roots):
        index = reindex(scatter.result(row, column, target), result.shape, tensor.shape)
        stores += indexer.define(tensor, index, total if tensor is result else None)
    return Work(stores)


def _combine(out: Printer, scatter: _Scatter, tiles: Loops) -> None:
    """Reads several rounds of indices at once, and then takes their hits in order."""
    indexer, (down, lines, right, line) = out.indexer, _pieces(tiles.nest)
    row, left = tiles.index(tiles.nest.axes[0]), tiles.index(right) * line.extent
    search = LoopNest.over(None, candidate=scatter.sources)
    search.open.add(search.axes[0])
    search.tile(search.axes[0], P.Serial, (ROUNDS, P.Group), (32, P.TIDx))
    spread = LoopNest.over(None, spot=line.extent)
    spread.tile(spread.axes[0], P.Group, (32, P.TIDx))
    candidates, spots = Loops(search, indexer, "search_"), Loops(spread, indexer, "spot_")
    spots.limits[spread.axes[0]] = Limit(
        f"Min::of<index_t>({scatter.columns} - {text(left)}, {line.extent})"
    )
    candidate, spot = candidates.flat_index("candidate"), spots.flat_index("spot")
    target = scatter.target(indexer, scatter.source(row, ZERO, candidate))
    source = scatter.source(row, left + spot, Index.of(Var("source", scatter.sources)))
    total = Total("tile", scatter.node, indexer.read(scatter.node.inputs[1], source))

    steps, rounds = search.sequential()
    found = f"lines[{text(candidates.value(rounds))}]"
    out.line(
        f"for (int at = threadIdx.x; at < {lines.extent * line.extent}; at += 32)",
        f"  tile[at] = {total.identity};",
        "__syncwarp();",
    )
    with candidates.repeat(out, [steps]):
        out.line(f"int lines[{ROUNDS}];")
        with candidates.repeat(out, [rounds]), candidates.clamped(out, "candidate"):
            own = f"{out.name(target)} - {text(tiles.index(down) * lines.extent)}"
            out.line(f"{found} = live && uint64({own}) < {lines.extent} ? int({own}) : -1;")
        hits = f"uint32 hits = __ballot_sync(WARP, {found} >= 0); hits; hits &= hits - 1"
        with candidates.repeat(out, [rounds]), out.scope(f"for ({hits})", ["source"]):
            first = candidates.value(search.axes[0]) - candidates.value(*search.leaves(P.TIDx))
            out.line(
                f"const index_t source = {text(first)} + __ffs(hits) - 1;",
                f"const int line = __shfl_sync(WARP, {found}, __ffs(hits) - 1);",
            )
            with spots.repeat(out, spread.sequential()), spots.within(out, "spot"):
                do_lanes(out, Work(statements=[total.add(f"[line * {line.extent} + spot]")]))
    out.line("__syncwarp();")


def lower(problem: Problem, nest: LoopNest) -> Code:
    scatter, indexer = _Scatter.of(problem), problem.indexer(nest.width)
    loops, out, (down, lines, right, line) = Loops(nest, indexer), Printer(indexer), _pieces(nest)
    work = _epilogue(problem, scatter, loops)
    loops.index(down), loops.index(right)  # the search needs them declared too
    dtype, area = compute_dtype(scatter.node.outputs[0].dtype), lines.extent * line.extent
    shared = out.shared(value_type(dtype), nest.extent(P.TIDy) * area * dtype.itemsize)
    out.line(f"auto* const tile = {shared} + threadIdx.y * {area};")
    with loops.repeat(out, nest.sequential("row")), loops.within(out, "row"):
        indexer.width = 1
        _combine(out, scatter, loops)
        indexer.width = nest.width
        with sweep(out, loops, vector_loads(work.values, {"target"}), "target", "column"):
            do_lanes(out, work)
        out.line(*["__syncwarp();"] * bool(nest.sequential("row")))
    return Code((out.launch("greedy", nest),))
