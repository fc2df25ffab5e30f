"""A sort of rows that are too long for one block: a radix sort, with two kernels for each byte.

Each block has one part of a row. The first kernel counts the part's digits. The second adds up the
counts, and moves the values to their places. The first pass computes the operand, the last one
stores the results, and between them values and indices go back and forth in scratch memory.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from fuser_dist.codegen.launch import Code, Launch
from fuser_dist.codegen.loop_nest import Limit, LoopNest
from fuser_dist.codegen.loops import Loops, text
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.problem import Problem, element_at
from fuser_dist.codegen.sweep import Statement, Work, ceil_div, do_lanes, load_ahead, vector_loads
from fuser_dist.codegen.values import stored_type, value_type
from fuser_dist.errors import BackendError
from fuser_dist.ir.dtypes import INT32, INT64, DType, compute_dtype
from fuser_dist.ir.index import Index, Var
from fuser_dist.ir.nodes import Node
from fuser_dist.mesh.parallel_type import ParallelType as P
from fuser_dist.ops.sorting import Sort

THREADS = 512
ITEMS = 8
RESIDENT = 2  # blocks on one multiprocessor
DIGITS = 256
LONGEST = 2**31 - 2**24  # positions have 32 bits
_COUNTS, _RANGES, _COPIES = range(3)  # where these start among the scratch arrays


def order_type(node: Node) -> str:
    """The CUDA type that gives the keys of a sort's values."""
    assert isinstance(node.op, Sort)
    return f"Order<{stored_type(node.inputs[0].dtype)}, {str(node.op.descending).lower()}>"


def counters(threads: int) -> int:
    """How many integers a team needs to rank its digits."""
    return threads // 32 * DIGITS + 32


def schedule(problem: Problem) -> LoopNest:
    """Rows become BIDx, and columns [BIDy, Serial, TIDx (warps), Group, TIDx (lanes)]."""
    frame, (node,) = problem.segment.frame, problem.segment.roots
    if frame.columns > LONGEST:
        message = f"a GPU sorts rows of up to {LONGEST} values, got {frame.columns}"
        raise BackendError(message, node.line)
    # Each block reads the counts of all parts, which must stay small beside the row itself.
    filling = RESIDENT * problem.target.multiprocessors // frame.rows
    parts = max(1, min(filling, math.isqrt(frame.columns // 64)))
    room = problem.target.shared_bytes - 4 * (counters(THREADS) + 2 * DIGITS)
    item_bytes = compute_dtype(node.inputs[0].dtype).itemsize + INT32.itemsize
    items = max(1, min(ITEMS, room // (THREADS * item_bytes)))
    steps = ceil_div(frame.columns, parts * THREADS * items)
    nest = LoopNest.over(problem.segment, row=frame.rows, column=frame.columns)
    rows, columns = nest.axes
    nest.open.add(rows)
    rows.parallelize(P.BIDx)
    tile = (THREADS // 32, P.TIDx), (items, P.Group), (32, P.TIDx)
    nest.tile(columns, P.BIDy, (steps, P.Serial), *tile)
    nest.hold_last_groups()
    nest.resident = RESIDENT
    return nest


def lower(problem: Problem, nest: LoopNest) -> Code:
    passes = range(problem.segment.roots[0].inputs[0].dtype.itemsize)
    launches = [
        kernel(_Pass(problem, nest, number))
        for number in passes
        for kernel in (_Pass.count, _Pass.move)
    ]
    blocks, size = nest.extent(P.BIDx, P.BIDy), problem.segment.frame.size
    copies = [(size, dtype) for dtype in _carried(problem)] * min(len(passes) - 1, 2)
    return Code(tuple(launches), ((blocks * DIGITS, INT32), (blocks * 2, INT64), *copies))


def _carried(problem: Problem) -> list[DType]:
    """The types of what moves: the values, and their indices if anything reads those."""
    values, indices = problem.segment.roots[0].outputs
    return [values.dtype, *[INT32] * (indices in problem.segment.outputs)]


class _Pass:
    """Writes one of the two kernels of a pass. All passes but the first share their source."""

    def __init__(self, problem: Problem, nest: LoopNest, number: int) -> None:
        self.problem, self.nest, self.number = problem, nest, number
        self.node, self.frame = problem.segment.roots[0], problem.segment.frame
        self.indexer = problem.indexer(1)
        self.out, self.loops = Printer(self.indexer), Loops(nest, self.indexer)
        self.row, self.column = self.loops.flat_index("row"), self.loops.flat_index("column")
        self.carried = _carried(problem)
        self.threads, self.items = nest.extent(P.TIDx), nest.extent(P.Group)
        self.part, self.parts = text(self.loops.number(nest.leaves(P.BIDy))), nest.extent(P.BIDy)

    def _of_parts(self, array: int, dtype: DType, each: int) -> str:
        """A pointer to what the parts of this row tell each other."""
        place, at = self.problem.first_scratch + array, self.row * (self.parts * each)
        return self.out.name(self.indexer.address(place, dtype, at, True))

    def _copies(self, written_by: int) -> list[tuple[int, DType]]:
        """The places of the values and indices that a pass leaves for the next."""
        copies = min(self.carried[0].itemsize - 1, 2)
        start = self.problem.first_scratch + _COPIES + written_by % copies * len(self.carried)
        return list(enumerate(self.carried, start))

    @contextmanager
    def _row(self, shared_integers: int, knows_range: bool) -> Iterator[None]:
        out, options = self.out, f"{self.threads}, {self.items}, {self.parts}"
        number = self.indexer.number(self.number) if self.number else "0"
        counts = out.shared("int", 4 * shared_integers)
        with self.loops.within(out, "row"):
            out.line(f"RadixPass<{order_type(self.node)}, {options}> radix{{{number}, {counts}}};")
            if knows_range:
                out.line(f"radix.read_range({self._of_parts(_RANGES, INT64, 2)});")
                out.line("if (radix.pass >= radix.passes) return;")
            yield

    @contextmanager
    def _tiles(self, with_indices: bool) -> Iterator[None]:
        """For each tile: its `values` and `indices`, of which the first `length` count."""
        out, indexer, loops, source = self.out, self.indexer, self.loops, self.node.inputs[0]
        if self.number:
            at = self.row * self.frame.columns + self.column
            read = [indexer.load(*copy, at, 0) for copy in self._copies(self.number - 1)]
        else:
            at_source = element_at(self.frame.space, self.row, self.column, source.shape)
            value = indexer.rounded(indexer.read(source, at_source), source.dtype)
            read = [value, indexer.position(self.column)]
        item, names = text(loops.number(self.nest.leaves(P.Group))), ["values", "indices"]
        wanted = zip(names[: 1 + with_indices], read, strict=False)
        work = Work(statements=[Statement(f"{name}[{item}] = {{0}};", v) for name, v in wanted])
        tile = self.threads * self.items
        start = loops.number(self.nest.leaves(P.BIDy, P.Serial)) * tile
        indexer.make_room(start)
        with loops.repeat(out, self.nest.sequential("column", inlined=True)):
            left = f"{self.frame.columns} - ({text(start)})"
            out.line(
                f"const int length = Min::of<index_t>({left}, {tile});",
                f"{value_type(source.dtype)} values[{self.items}] = {{}};",
                f"int indices[{self.items}] = {{}};",
            )
            with out.scope("if (length > 0)"):
                load_ahead(out, loops, vector_loads(work.values, {"column"}), "column")
                with loops.items(out, "column"):
                    do_lanes(out, work)
                yield

    def count(self) -> Launch:
        out = self.out
        with self._row(2 * DIGITS, knows_range=self.number > 0):
            out.line("radix.clear_counts();")
            with self._tiles(with_indices=False):
                out.line("radix.count(values, length);")
            out.line(f"radix.write_counts({self._of_parts(_COUNTS, INT32, DIGITS)}, {self.part});")
            if not self.number:
                out.line(f"radix.write_range({self._of_parts(_RANGES, INT64, 2)}, {self.part});")
        return out.launch("greedy", self.nest)

    def move(self) -> Launch:
        out, tile, is_indexed = self.out, self.threads * self.items, len(self.carried) > 1
        dtype = compute_dtype(self.carried[0])
        values = out.shared(value_type(dtype), tile * dtype.itemsize)
        indices = out.shared("int", tile * 4) if is_indexed else "nullptr"
        with self._row(counters(self.threads) + 2 * DIGITS, knows_range=True):
            out.line(f"radix.read_counts({self._of_parts(_COUNTS, INT32, DIGITS)}, {self.part});")
            with self._tiles(is_indexed):
                out.line(f"radix.sort_tile(values, indices, length, {values}, {indices});")
                self._store_tile([values, indices][: len(self.carried)])
        return out.launch("greedy", self.nest)

    def _store_tile(self, arrays: list[str]) -> None:
        out, indexer, frame = self.out, self.indexer, self.frame
        nest = LoopNest.over(None, place=self.threads * self.items)
        nest.tile(nest.axes[0], P.Group, (self.threads, P.TIDx))
        loops = Loops(nest, indexer, "place_")
        loops.limits[nest.axes[0]] = Limit("length")
        place, kept = text(loops.flat_index("place")), self.node.outputs[0].size // frame.rows
        moved = [indexer.named(f"{array}[{place}]", ["place"]) for array in arrays]
        moved[0].exact_in = self.carried[0]

        def destination(extent: int) -> Index:
            return Index.of(Var("destination", extent, loops=["place"]))

        at = element_at(
            frame.with_columns(kept), self.row, destination(kept), self.node.outputs[0].shape
        )
        results = zip(self.node.outputs, moved, strict=False)
        stores = [store for tensor, own in results for store in indexer.define(tensor, at, own)]
        branches = {f"radix.pass + 1 == radix.passes && destination < {kept}": stores}
        if self.carried[0].itemsize > 1:
            to = self.row * frame.columns + destination(frame.columns)
            copies = zip(self._copies(self.number), moved, strict=True)
            branches["radix.pass + 1 < radix.passes"] = [
                indexer.store(*copy, to, 0, own) for copy, own in copies
            ]
        with loops.repeat(out, nest.sequential()), loops.within(out, "place"):
            out.line(f"const index_t destination = radix.destination({moved[0].form}, {place});")
            for test, own_stores in branches.items():
                with out.scope(f"if ({test})", ["place"]):
                    do_lanes(out, Work(own_stores))
