"""One scan and the pointwise ops around it. Blocks walk along their rows, a tile at a time.

If the rows are too few to fill the device, each is cut into parts. A first kernel then finds the
parts' totals, a second scans those, and the third starts each part from what lies before it.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext

from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.launch import Code, Launch
from fuser_dist.codegen.loop_nest import THREADS, LoopNest
from fuser_dist.codegen.loops import Loops, text
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.problem import Problem, element_at
from fuser_dist.codegen.segment import Segment
from fuser_dist.codegen.sweep import (
    Statement,
    Work,
    ceil_div,
    do_lanes,
    load_ahead,
    power_of_two,
    reads_other_way,
    require_vectors,
    runs_across_rows,
    vector_loads,
    widest,
)
from fuser_dist.codegen.values import LANE, Value, identity_literal, value_type
from fuser_dist.ir.dtypes import BOOL, FLOAT32, compute_dtype
from fuser_dist.ir.index import Index
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.mesh.parallel_type import ParallelType as P
from fuser_dist.ops.pointwise import broadcast_index

BLOCK = 256
TILE_BYTES = 64  # of one thread
LOADED_REGISTERS = 32  # of one thread. With more, too few blocks would share a multiprocessor
SHORT = 16  # elements of a row
# Threads across the rows, where loads and stores cross: by `outer`, without and with vectors.
CROSSED_SIDE = (8, 16), (16, 4)
MOST_FLOAT_STEPS = 16  # a float32 sum over more tiles is carried in float64


def takes(segment: Segment) -> bool:
    whole = [node for node in segment.roots if node.op.kind is not Kind.POINTWISE]
    same_size = all(node.outputs[0].size == segment.frame.size for node in segment.roots)
    return len(whole) == 1 and whole[0].op.scans and same_size


def _scan_of(problem: Problem) -> Node:
    return next(node for node in problem.segment.roots if node.op.scans)


def schedule(problem: Problem) -> LoopNest:
    """Vectors run along the rows or across them, whichever is contiguous in the results."""
    frame = problem.segment.frame

    def probe(outer: bool, width: int, is_crossed: bool) -> tuple[Indexer, list[Value]]:
        nest = _nest(problem, frame.columns, outer, width, is_crossed, may_split=True)
        kernel = _Kernel(problem, nest)
        return kernel.indexer, _loads(*kernel.program())

    is_strided, plain = frame.space[-1][0] > 1, probe(False, 1, False)[0]
    outer = frame.rows > 1 and runs_across_rows(plain, frame.size, is_strided, True)
    is_crossed = frame.rows > 1 and reads_other_way(plain, frame.size, outer)
    is_crossed &= not outer or frame.columns > SHORT  # a warp's short rows lie in few cache lines
    extent = frame.rows if outer else frame.columns
    if outer and is_crossed:  # each lane holds its own items, and more would not fit in registers
        extent = math.gcd(extent, 4)
    indexer, loads = widest(
        lambda w: probe(outer, w, is_crossed), frame.size, lambda w: extent % w == 0
    )
    registers = sum(ceil_div(load.packed.nbytes, 4) for load in loads if load.packed)
    return _nest(problem, frame.columns, outer, indexer.width, is_crossed, True, registers)


def _loads(operands: Sequence[Value], work: Work, needed: Value | None = None) -> list[Value]:
    return vector_loads(filter(None, [*operands, *work.values, needed]), {"column"})


def _nest(
    problem: Problem,
    length: int,
    outer: bool,
    width: int,
    is_crossed: bool,
    may_split: bool,
    registers: int = 1,
) -> LoopNest:
    """Along a row: [BIDy, Serial, TIDx (warps), Group, TIDx (lanes), Vectorize].
    With `outer` it is [BIDy, Serial, TIDy, Group], and TIDx and the vectors run across the rows.

    If it `is_crossed`, operands lie the other way. A warp then covers a few sectors' worth in both
    directions, with TIDx across the rows whichever way the vectors run. The loads of one item take
    so many `registers`.
    """
    frame, processors = problem.segment.frame, problem.target.multiprocessors
    nest = LoopNest.over(problem.segment, row=frame.rows, column=length)
    rows, columns = nest.axes
    nest.open.add(rows)
    nest.with_barriers.add("column")
    nest.gathers_lanes = is_crossed
    if width > 1:
        vectors = nest.peel(rows if outer else columns, width, P.Vectorize)
        rows, columns = (vectors, columns) if outer else (rows, vectors)
    vector_bytes = width * max(compute_dtype(_scan_of(problem).outputs[0].dtype).itemsize, 4)
    items = min(max(TILE_BYTES // vector_bytes, 4 if outer else 1), columns.extent)
    has_runs = len(_scan_of(problem).inputs) > 1  # each tile then costs more, so they stay large
    while items > 2 and items * registers > LOADED_REGISTERS and not has_runs:
        items = power_of_two(items) // 2
    useful = power_of_two(ceil_div(columns.extent, items))  # threads along a row
    is_crossed &= outer or useful > 4  # else a warp has enough rows anyway
    if is_crossed:
        side = min(power_of_two(rows.extent), CROSSED_SIDE[outer][width > 1])
        useful = max(useful, 32 // side)
    elif outer:
        # A warp reads whole lines of 128 bytes. Threads share a row only to fill the device.
        neighbours = ceil_div(frame.space[-1][0], width) if frame.space[-1][0] > 1 else rows.extent
        side = min(power_of_two(neighbours), max(8, 32 // width))
        if side >= 8:
            useful = min(useful, power_of_two(ceil_div(processors * 1024, rows.extent)))
    else:
        side, useful = 1, max(useful, min(4, power_of_two(columns.extent)))

    # One large block for each row saves the first two kernels, if that fills most of the device.
    along = min(useful, BLOCK // side)
    if ceil_div(rows.extent, BLOCK // along) < 3 * processors:
        along = min(useful, 2 * BLOCK // side)
    across = max(side, BLOCK // along) if outer or along <= 32 else 1
    across = max(side, 64 // along) if is_crossed else across
    parts, blocks = 1, ceil_div(rows.extent, across)
    if may_split and 4 * blocks < 3 * processors and columns.extent > 4 * along * items:
        along = min(along, BLOCK // side)
        parts = 4 * processors // blocks
    steps = ceil_div(columns.extent, parts * along * items)
    if parts == 1:  # all steps should be equally full
        items = ceil_div(columns.extent, along * steps)

    nest.tile(rows, P.BIDx, *[(across, P.TIDx if outer or is_crossed else P.TIDy)] * (across > 1))
    if outer:
        tile = [(along, P.TIDy), (items, P.Group)]
    else:
        kind, lanes = (P.TIDy, 32 // across) if is_crossed else (P.TIDx, 32)
        tile = [(along // lanes, kind)] * (along > lanes)
        tile += [(items, P.Group), (min(along, lanes), kind)]
    if parts > 1:
        nest.tile(columns, P.BIDy, (steps, P.Serial), *tile)
    else:
        nest.tile(columns, P.Serial, *tile)
    nest.move_last(*nest.leaves(P.Vectorize))
    looks_up = any(node.op.looks_up for node in problem.segment.nodes)
    if has_runs and outer:  # one block would take all registers
        nest.resident = 2 * BLOCK // max(along * across, BLOCK)
    elif looks_up and not has_runs and items * width <= 16:
        nest.resident = 4 * BLOCK // max(along * across, BLOCK)  # to hide two loads in a row
    is_one_tile = parts == steps == 1
    nest.uninlinable.update([columns] if is_one_tile else nest.leaves(P.Group))
    return nest


def lower(problem: Problem, nest: LoopNest) -> Code:
    parts, rows = nest.extent(P.BIDy), problem.segment.frame.rows
    if parts == 1:
        return Code((_Kernel(problem, nest).results(),))
    of_parts = _nest(problem, parts, rows > 1, 1, False, may_split=False)
    launches = (
        _Kernel(problem, nest).totals(),
        _Kernel(problem, of_parts).scanned_totals(),
        _Kernel(problem, nest).results(),
    )
    dtype = compute_dtype(_scan_of(problem).outputs[0].dtype)
    return Code(launches, ((parts * rows, dtype), (parts * rows, BOOL), (parts * rows, dtype)))


class _Kernel:
    """Writes one launch. Scratch has the parts' totals, whether each restarts, and their scan."""

    def __init__(self, problem: Problem, nest: LoopNest) -> None:
        self.problem, self.nest, self.frame = problem, nest, problem.segment.frame
        self.node = _scan_of(problem)
        assert self.node.op.running is not None
        self.running, self.dtype = self.node.op.running, compute_dtype(self.node.outputs[0].dtype)
        self.has_runs = len(self.node.inputs) > 1
        self.indexer = problem.indexer(nest.width)
        self.out, self.loops = Printer(self.indexer), Loops(nest, self.indexer)
        self.row, self.column = self.loops.flat_index("row"), self.loops.flat_index("column")
        self.part = self.loops.number(nest.leaves(P.BIDy))
        # Whether a thread's items follow each other in the row, and its lanes are other rows.
        self.outer = nest.leaves(P.Group, *THREADS, role="column")[-1].parallel_type is P.Group
        item, width = text(self.loops.number(nest.leaves(P.Group))), nest.width
        lane = f"{width - 1} - {LANE}" if self.running.reverse else LANE
        self.line = LANE if self.outer else "0"
        self.item = f"items[{self.line}][{item if self.outer else f'{item} * {width} + {lane}'}]"
        self.result = self.indexer.named(f"{self.item}.value", ["row", "column", LANE], stage=1)

    def _index(self, tensor: Tensor) -> Sequence[Index]:
        """A reverse scan takes the vectors from the row's end, and `item` turns their lanes."""
        column = self.column
        if self.running.reverse:
            lanes = self.indexer.lanes() * (not self.outer)
            column = (column - lanes) * -1 + lanes + (self.frame.columns - 1 - lanes.high)
        return element_at(self.frame.space, self.row, column, tensor.shape)

    def program(self) -> tuple[list[Value], Work, Value | None]:
        """The scan's operand and where it restarts, the stores, and where those are needed."""
        indexer, operands, stores = self.indexer, [], []
        for node in self.problem.segment.roots:
            index = self._index(node.outputs[0])
            if node is self.node:
                operands = [indexer.read(t, broadcast_index(index, t.shape)) for t in node.inputs]
            value = self.result if node is self.node else None
            stores += indexer.define(node.outputs[0], index, value)
        return operands[:2], Work(stores), operands[2] if self.has_runs else None

    def _scratch(self, array: int, part: Index) -> Value:
        place, dtype = self.problem.first_scratch + array, BOOL if array == 1 else self.dtype
        return self.indexer.address(place, dtype, part * self.frame.rows + self.row, True)

    def totals(self) -> Launch:
        sharing = text(self.loops.number(self.nest.leaves(*THREADS, role="column")))
        saves = [
            Statement(f"if (live && {sharing} == 0) *{{0}} = carry[{self.line}].{field};", at)
            for array, field in enumerate(("value", "restarts"))
            for at in [self._scratch(array, self.part)]
        ]
        return self._launch(self.program()[0], Work(), after=saves)

    def scanned_totals(self) -> Launch:
        indexer, first = self.indexer, self.problem.first_scratch
        at = self.column * self.frame.rows + self.row
        operands = [indexer.load(first, self.dtype, at, 0)]
        operands += [indexer.load(first + 1, BOOL, at, 0)] if self.has_runs else []
        return self._launch(
            operands, Work([indexer.store(first + 2, self.dtype, at, 0, self.result)])
        )

    def results(self) -> Launch:
        operands, work, needed = self.program()
        require_vectors(self.indexer, self.frame.size)
        resume = []
        if self.nest.extent(P.BIDy) > 1:
            form = f"if ({text(self.part)} > 0) carry[{self.line}].value = *{{0}};"
            resume.append(Statement(form, self._scratch(2, self.part - 1)))
        return self._launch(operands, work, needed, before=resume)

    def _launch(
        self,
        operands: Sequence[Value],
        work: Work,
        needed: Value | None = None,
        before: Sequence[Statement] = (),
        after: Sequence[Statement] = (),
    ) -> Launch:
        out, nest, loops, ctype = self.out, self.nest, self.loops, value_type(self.dtype)
        is_long = self.dtype == FLOAT32 and nest.extent(P.Serial) > MOST_FLOAT_STEPS
        wide = "double" if is_long and self.running.combine == "sum" else ctype
        kind = f"Stretch<{self.running.combine.capitalize()}, {{}}, {str(self.has_runs).lower()}>"
        groups, along = nest.extent(P.Group), nest.extent(*THREADS, role="column")
        stride = nest.extent(P.TIDx, role="row")
        lines, rounds = (nest.width, 1) if self.outer else (1, groups)
        count, warps = groups * nest.width // lines, ceil_div(stride * along, max(stride, 32))
        slots = out.shared("char", lines * stride * warps * 2 * self.dtype.itemsize * (warps > 1))
        out.line(
            f"typedef {kind.format(ctype)} Item;",
            f"const Item identity = {{{identity_literal(self.running.combine, self.dtype)}}};",
            f"{kind.format(wide)} carry[{lines}] = {{{', '.join(['{identity.value}'] * lines)}}};",
        )
        gather = [
            Statement(f"{self.item}.{field} = {{0}};", operand)
            for field, operand in zip(("value", "restarts"), operands, strict=False)
        ]
        with loops.clamped(out, "row"):
            do_lanes(out, Work(statements=before))
            with loops.repeat(out, nest.sequential("column", inlined=True)):
                out.line(f"Item items[{lines}][{count}];")
                with out.unrolled("at", lines * count):
                    out.line(f"items[at / {count}][at % {count}] = identity;")
                load_ahead(out, loops, _loads(operands, work, needed), "column")
                with loops.items(out, "column"):
                    do_lanes(out, Work(statements=gather))
                options = f"{stride}, {along}, {rounds}"
                out.line(f"scan_tile<{options}>(items, carry, identity, (Item*){slots});")
                self._store(work, needed)
            do_lanes(out, Work(statements=after))
        return out.launch("greedy", nest)

    def _store(self, work: Work, needed: Value | None) -> None:
        out, by_lane = self.out, needed is not None and LANE in needed.loops
        with self.loops.items(out, "column", only="live"):
            test = f"if ({out.name(needed)})" if needed and not by_lane else ""
            with out.scope(test, ["column"]) if test else nullcontext():
                do_lanes(out, work, only=needed if by_lane else None)
