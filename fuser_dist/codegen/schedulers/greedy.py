"""Greedy: sorts and scans of short rows, fused with their neighbours. A team has each row.

Such an op needs its whole axis, so that axis is uninlinable. Its operand is computed left of it,
into an array over all that is right of there: in shared memory, or in scratch once that is full.
"""

import math
from collections import defaultdict
from contextlib import AbstractContextManager, ExitStack, nullcontext

from fuser_dist.codegen.acceptance import Refusal
from fuser_dist.codegen.indexer import Indexer, Store
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import BLOCKS, THREADS, LoopNest
from fuser_dist.codegen.loops import Loops, text
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.problem import Problem, element_at
from fuser_dist.codegen.schedulers.radix import counters, order_type
from fuser_dist.codegen.schedulers.totals import Total, combine_along_x
from fuser_dist.codegen.sweep import Statement, Work, ceil_div, do_lanes, power_of_two, widest
from fuser_dist.codegen.values import Value, identity_literal, value_type
from fuser_dist.ir.dtypes import INT32, DType, compute_dtype
from fuser_dist.ir.index import ZERO, Index, unflatten
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.mesh.parallel_type import ParallelType as P

ITEMS = 8  # of one thread, until a block is full
BLOCK = 128  # threads, where several rows share a block
MOST_THREADS = 1024
FEW = 64  # values that are sorted by counting, as in sort.cuh


def schedule(problem: Problem) -> LoopNest:
    """Rows become [BIDx, TIDy], and the longest of them [Serial, Group, TIDx, Vectorize]."""
    segment = problem.segment
    swept = [t for node in segment.roots if node.op.kind is not Kind.POINTWISE for t in node.inputs]
    tensors = swept + [t for node in segment.roots for t in node.outputs]
    longest = max(tensor.size for tensor in tensors) // segment.frame.rows
    threads = min(max(power_of_two(ceil_div(longest, ITEMS)), 32), MOST_THREADS)
    if longest <= FEW:  # rows share a warp, as far as they are enough to fill the device
        filling = 512 * problem.target.multiprocessors // segment.frame.rows
        threads = min(power_of_two(max(ceil_div(longest, ITEMS), min(filling, longest))), 32)

    def attempt(width: int) -> tuple[Indexer, LoopNest]:
        nest = LoopNest.over(segment, row=segment.frame.rows, column=longest)
        rows, columns = nest.axes
        nest.open.add(rows)
        nest.uninlinable.add(columns)
        nest.tile(rows, P.BIDx, *[(BLOCK // threads, P.TIDy)] * (threads <= 32))
        inner = (threads, P.TIDx), *[(width, P.Vectorize)] * (width > 1)
        if longest <= ITEMS * threads:
            nest.tile(columns, P.Group, *inner)
        else:
            nest.tile(columns, P.Serial, (4, P.Group), *inner)
        return _Kernel(problem, nest).indexer, nest

    def fits(width: int) -> bool:
        """Whether vectors leave at least half of the threads with work."""
        return longest % width == 0 and width * threads < 2 * longest and width <= ITEMS

    return widest(attempt, segment.frame.rows * longest, fits)[1]


def lower(problem: Problem, nest: LoopNest) -> Code:
    if set(nest.leaves(role="column")) & set(nest.domains.loop[: nest.inline_position]):
        raise Refusal("a sort or a scan needs its operand along the whole axis")
    return _Kernel(problem, nest).code()


class _Kernel:
    def __init__(self, problem: Problem, nest: LoopNest) -> None:
        self.problem, self.nest, self.frame = problem, nest, problem.segment.frame
        self.indexer = problem.indexer(1)
        self.out, self.loops = Printer(self.indexer), Loops(nest, self.indexer)
        self.row, self.threads = self.loops.flat_index("row"), nest.extent(P.TIDx)
        # The rows that a thread works on right of the inline position are all held at once.
        self.held = nest.sequential("row", inlined=False)
        self.item = self.loops.number(self.held)
        self.scratch: list[tuple[int, DType]] = []
        self.columns: dict[int, Loops] = {}  # for the rows of each length
        # By stage: the sweeps over rows of each length, the totals, and the routines after them.
        self.sweeps: dict[int, dict[int, tuple[list[Store], list[Statement]]]] = defaultdict(dict)
        self.totals: dict[int, list[Total]] = defaultdict(list)
        self.routines: dict[int, list[str]] = defaultdict(list)
        for node in problem.segment.roots:
            if node.op.kind is Kind.POINTWISE:
                self._define(node.outputs[0])
                continue
            operand = self.indexer.read(node.inputs[0], self._index(node.inputs[0]))
            (self._reduction if node.op.kind is Kind.REDUCTION else self._whole_axis)(node, operand)

    def _column(self, tensor: Tensor) -> Index:
        """Rows of each length are scheduled alike, with vectors if those divide them. Each has its
        own role, so they share no load. The indexer gets the width of this tensor's."""
        length = tensor.size // self.frame.rows
        if length not in self.columns:
            own = LoopNest.over(None, **{f"column{length}": length})
            rest, *pieces = self.nest.leaves(role="column")
            pieces = pieces[:-1] if length % self.nest.width else pieces
            own.tile(
                own.axes[0], rest.parallel_type, *((a.extent, a.parallel_type) for a in pieces)
            )
            self.columns[length] = Loops(own, self.indexer, "column_")
        self.indexer.width = self.columns[length].nest.width
        return self.columns[length].flat_index(f"column{length}") if length > 1 else ZERO

    def _index(self, tensor: Tensor) -> tuple[Index, ...]:
        column = self._column(tensor)
        if tensor.size == self.frame.rows:
            return unflatten(self.row, tensor.shape)
        space = self.frame.with_columns(tensor.size // self.frame.rows)
        return element_at(space, self.row, column, tensor.shape)

    def _sweep(self, tensor: Tensor, value: Value) -> tuple[list[Store], list[Statement]]:
        return self.sweeps[value.stage].setdefault(tensor.size // self.frame.rows, ([], []))

    def _define(self, tensor: Tensor, value: Value | None = None) -> None:
        for store in self.indexer.define(tensor, self._index(tensor), value):
            self._sweep(tensor, store.value)[0].append(store)

    def _array(self, dtype: DType, length: int) -> str:
        """A pointer to `length` values of the current row's own."""
        out, nest, teams = self.out, self.nest, self.nest.leaves(*THREADS, role="row")
        ctype, items = value_type(dtype), math.prod(axis.extent for axis in self.held)
        if self.threads < 32:  # so that the rows of a warp start in different memory banks
            length = (ceil_div(length, self.threads) | 1) * self.threads
        nbytes = nest.extent(P.TIDy) * items * length * dtype.itemsize
        if out.shared_bytes + nbytes + 8192 <= self.problem.target.shared_bytes:
            start = (
                f"{out.shared(ctype, nbytes)} + {text(self.loops.number(teams) * items * length)}"
            )
        else:
            teams = nest.leaves(*BLOCKS, *THREADS, role="row")
            place = self.problem.first_scratch + len(self.scratch)
            self.scratch.append((math.prod(axis.extent for axis in teams) * items * length, dtype))
            at = self.loops.number(teams) * (items * length)
            start = out.name(self.indexer.address(place, dtype, at, True))
        name = out.fresh("line")
        out.line(f"{ctype}* const {name} = {start};")
        return f"({name} + {text(self.item * length)})" if self.held else name

    def _whole_axis(self, node: Node, operand: Value) -> None:
        op, indexer, source, x = node.op, self.indexer, node.inputs[0], self.threads
        length, dtype = source.size // self.frame.rows, compute_dtype(source.dtype)
        values, ctype = self._array(dtype, length), value_type(dtype)
        operand = indexer.rounded(operand, source.dtype) if op.exact else operand
        gather = Statement(f"{values}[{text(self._column(source))}] = {{0}};", operand)
        self._sweep(source, operand)[1].append(gather)

        def element(array: str, ctype: str, at: Value) -> Value:
            line = indexer.named(array, ["row"], operand.stage + 1)
            return indexer.make("{0}[{1}]", ctype, line, at)

        column, routines = (
            indexer.position(self._column(node.outputs[0])),
            self.routines[operand.stage],
        )
        if scan := op.running:
            options = f"{x}, {length}, {scan.combine.capitalize()}, {str(scan.reverse).lower()}"
            identity = identity_literal(scan.combine, dtype)
            slots = self._array(dtype, 64) if x > 32 else values
            routines.append(f"scan_row<{options}>({values}, {identity}, {slots});")
        else:
            indices = self._array(INT32, length)
            counts = self._array(INT32, counters(x)) if length > FEW else "nullptr"
            options = (
                f"{order_type(node)}, {x}, {length}, {node.outputs[0].size // self.frame.rows}"
            )
            routines.append(f"sort_row<{options}>({values}, {indices}, {counts});")
            self._define(node.outputs[1], element(indices, "int64", column))
        self._define(node.outputs[0], element(values, ctype, column))

    def _each_row(self) -> AbstractContextManager[None]:
        return self.loops.items(self.out, "row") if self.held else nullcontext()

    def _reduction(self, node: Node, operand: Value) -> None:
        total = Total(self.out.fresh("total"), node, operand)
        self.totals[operand.stage].append(total)
        self._sweep(node.inputs[0], operand)[1].append(total.add(f"[{text(self.item)}]"))
        result = self.indexer.named(f"{total.name}[{text(self.item)}]", ["row"], operand.stage + 1)
        self._define(node.outputs[0], result)

    def code(self) -> Code:
        out, nest, loops = self.out, self.nest, self.loops
        steps = nest.sequential("row", inlined=True)
        out.line("const int turn = 0;")
        with ExitStack() as scopes:
            scopes.enter_context(loops.repeat(out, steps))
            if not self.held:
                # A warp's threads must stay together, so those past the end do the first row again.
                row = loops.within(out, "row") if self.threads >= 32 else loops.clamped(out, "row")
                scopes.enter_context(row)
            for stage in sorted(self.sweeps):
                self._stage(stage, is_repeated=bool(steps or self.held))
        return Code((out.launch("greedy", nest),), tuple(self.scratch))

    def _stage(self, stage: int, is_repeated: bool) -> None:
        """Rows that follow each other use the same shared memory, so a barrier parts them."""
        out, totals = self.out, self.totals[stage]
        barrier = ["__syncwarp();" if self.threads <= 32 else "__syncthreads();"] * is_repeated
        for total in totals:
            out.line(*total.start(math.prod(axis.extent for axis in self.held)))
        for length, (stores, statements) in self.sweeps[stage].items():
            loops, role = self.columns[length], f"column{length}"
            self.indexer.width = loops.nest.width
            with (
                self._each_row(),
                loops.repeat(out, loops.nest.sequential(role)),
                loops.within(out, role),
            ):
                do_lanes(out, Work(stores, statements))
        own = [total._replace(name=f"{total.name}[{text(self.item)}]") for total in totals]
        with self._each_row():
            out.line(*combine_along_x(out, own, self.threads, self.nest.extent(P.TIDy)))
            out.line(*self.routines[stage], *barrier)
