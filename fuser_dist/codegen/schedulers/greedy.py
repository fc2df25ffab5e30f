"""Greedy: sorts and scans, fused with the ops around them. A warp or a block owns each row.

The operand of such an op is gathered in shared memory, or in scratch memory if it is too long.
"""

from collections import defaultdict
from functools import partial
from typing import Any

from fuser_dist.codegen.indexer import Store
from fuser_dist.codegen.job import Job, element_at
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.schedulers.totals import Total, combine_along_x
from fuser_dist.codegen.segment import Level
from fuser_dist.codegen.sweep import Task, Work, ceil_div, do_lanes, power_of_two
from fuser_dist.codegen.values import Value, identity_literal, value_type
from fuser_dist.errors import BackendError
from fuser_dist.ir.dtypes import INT32, DType, compute_dtype
from fuser_dist.ir.index import ZERO, Index, unflatten
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.mesh.parallel_type import ParallelType as P
from fuser_dist.ops.reduction import Reduce
from fuser_dist.ops.sorting import Scan, Sort

ITEMS = 8  # of one thread, until a block is full
MOST_THREADS = 1024
LONGEST_SORT = 2**31 - 2**24  # its positions have 32 bits
MOST_SELECTED = 64  # a top-k up to here takes its values one by one, and does not sort


def schedule(job: Job) -> Code:
    return _Kernel(job).code()


def _column_of(length: int) -> str:
    """Rows of each length have their own variable, so that they share no load."""
    return f"column{length}"


class _Kernel:
    def __init__(self, job: Job) -> None:
        self.job, self.frame, self.indexer = job, job.segment.frame, job.indexer(1)
        self.out = Printer(self.indexer)
        tensors = [t for node in job.segment.roots for t in (*node.outputs, *self._swept(node))]
        self.longest = max(tensor.size for tensor in tensors) // self.frame.rows
        self.threads = min(max(power_of_two(ceil_div(self.longest, ITEMS)), 32), MOST_THREADS)
        self.across = 4 if self.threads == 32 else 1
        self.blocks = ceil_div(self.frame.rows, self.across)
        self.row = self.indexer.variable("row", self.frame.rows)
        self.scratch: list[tuple[int, DType]] = []
        # By stage: the sweeps over rows of each length, the totals, and the routines after them.
        self.sweeps: dict[int, dict[int, tuple[list[Store], list[Task]]]] = defaultdict(
            partial(defaultdict, lambda: ([], []))
        )
        self.totals: dict[int, list[Total]] = defaultdict(list)
        self.routines: dict[int, list[str]] = defaultdict(list)

    @staticmethod
    def _swept(node: Node) -> tuple[Tensor, ...]:
        return () if node.op.kind is Kind.POINTWISE else node.inputs

    def _column(self, tensor: Tensor) -> Index:
        length = tensor.size // self.frame.rows
        return self.indexer.variable(_column_of(length), length) if length > 1 else ZERO

    def _index(self, tensor: Tensor) -> tuple[Index, ...]:
        if tensor.size == self.frame.rows:
            return unflatten(self.row, tensor.shape)
        space = self.frame.with_columns(tensor.size // self.frame.rows)
        return element_at(space, self.row, self._column(tensor), tensor.shape)

    def _sweep(self, tensor: Tensor, value: Value) -> tuple[list[Store], list[Task]]:
        return self.sweeps[value.stage][tensor.size // self.frame.rows]

    def _define(self, tensor: Tensor, value: Value | None = None) -> None:
        for store in self.indexer.define(tensor, self._index(tensor), value):
            self._sweep(tensor, store.value)[0].append(store)

    def _array(self, dtype: DType, length: int) -> str:
        """An array of this team's own."""
        out, indexer, ctype = self.out, self.indexer, value_type(dtype)
        nbytes, name = self.across * length * dtype.itemsize, out.fresh("line")
        if out.shared_bytes + nbytes + 8192 <= self.job.target.shared_bytes:
            start = f"{out.shared(ctype, nbytes)} + threadIdx.y * {length}"
        else:
            teams, place = self.blocks * self.across, self.job.first_scratch + len(self.scratch)
            self.scratch.append((teams * length, dtype))
            start = out.name(
                indexer.address(place, dtype, indexer.variable("team", teams) * length, True)
            )
        out.line(f"{ctype}* const {name} = {start};")
        return name

    def _whole_axis(self, node: Node, operand: Value) -> None:
        op: Any = node.op
        indexer, source, x = self.indexer, node.inputs[0], self.threads
        length, dtype = source.size // self.frame.rows, compute_dtype(source.dtype)
        values, ctype = self._array(dtype, length), value_type(dtype)
        operand = indexer.rounded(operand, source.dtype) if op.exact else operand
        gather = Task(f"{values}[{_column_of(length)}] = {{0}};", operand)
        self._sweep(source, operand)[1].append(gather)

        def element(array: str, ctype: str, at: Value) -> Value:
            line = indexer.named(array, ["row"], operand.stage + 1)
            return indexer.make("{0}[{1}]", ctype, line, at)

        column, routines = (
            indexer.position(self._column(node.outputs[0])),
            self.routines[operand.stage],
        )
        if isinstance(op, Scan):
            group = min(ceil_div(length, x), 2 * ITEMS) | 1
            options = f"{x}, {group}, {op.combine.capitalize()}, {str(op.reverse).lower()}"
            identity, slots = identity_literal(op.combine, dtype), self._array(dtype, 32)
            routines.append(
                f"scan_row<{options}>({values}, index_t({length}), {identity}, {slots});"
            )
            self._define(node.outputs[0], element(values, ctype, column))
            return
        assert isinstance(op, Sort)
        if length > LONGEST_SORT:
            raise BackendError(
                f"a GPU sorts rows of up to {LONGEST_SORT} values, got {length}", node.line
            )
        selects = op.count <= MOST_SELECTED and op.count * 2 <= length
        indices = self._array(INT32, op.count if selects else length)
        call = f"_row<{x}, {str(op.descending).lower()}>({values}, {indices}, {length}"
        routines.append(
            f"select{call}, {op.count}, {self._array(INT32, 32)});" if selects else f"sort{call});"
        )
        index = element(indices, "int64", column)
        self._define(node.outputs[0], element(values, ctype, index if selects else column))
        self._define(node.outputs[1], index)

    def code(self) -> Code:
        out, indexer, frame = self.out, self.indexer, self.frame
        rows = indexer.number(frame.rows)
        out.line(
            f"const index_t team = index_t(blockIdx.x) * {self.across} + threadIdx.y, turn = 0;",
            f"if (team >= {rows}) return;",
            "const index_t row = team;",
        )
        for node, level in zip(self.job.segment.roots, frame.levels, strict=True):
            assert level is not Level.COLUMN
            if node.op.kind is Kind.POINTWISE:
                self._define(node.outputs[0])
                continue
            operand = indexer.read(node.inputs[0], self._index(node.inputs[0]))
            if isinstance(node.op, Reduce):
                total = Total(out.fresh("total"), node, operand)
                self.totals[operand.stage].append(total)
                self._sweep(node.inputs[0], operand)[1].append(total.task())
                self._define(node.outputs[0], indexer.named(total.name, ["row"], operand.stage + 1))
            else:
                self._whole_axis(node, operand)
        for stage in sorted(self.sweeps):
            out.line(*(f"{t.ctype} {t.name} = {t.identity};" for t in self.totals[stage]))
            for length, (stores, tasks) in self.sweeps[stage].items():
                column = _column_of(length)
                walk = f"{column} = threadIdx.x; {column} < {length}; {column} += {self.threads}"
                with out.scope(f"#pragma unroll 4\nfor (index_t {walk})", [column]):
                    do_lanes(out, Work(stores, tasks))
            out.line(*combine_along_x(out, self.totals[stage], self.threads, self.across))
            out.line(*self.routines[stage])

        nest = LoopNest(self.job.segment, [frame.rows, self.longest])
        nest.uninlinable.append(nest.axes[1])
        nest.tile(0, P.BIDx, *[(self.across, P.TIDy)] * (self.across > 1))
        nest.tile(1, P.Group, (self.threads, P.TIDx))
        return Code((out.launch("greedy", nest),), tuple(self.scratch))
