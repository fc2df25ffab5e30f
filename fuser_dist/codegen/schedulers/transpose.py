"""Transpose: tensors that run along another axis than the first output cross shared memory."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fuser_dist.codegen.indexer import Access, Indexer
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import Limit, LoopNest, device_axes
from fuser_dist.codegen.loops import Loops, text
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.schedulers.pointwise import evaluate
from fuser_dist.codegen.sweep import (
    Statement,
    Work,
    do_lanes,
    large_accesses,
    power_of_two,
    sweep,
    vector_loads,
    widest,
)
from fuser_dist.codegen.values import Value, value_type
from fuser_dist.ir.domains import Domains, IterDomain
from fuser_dist.ir.dtypes import DType, compute_dtype
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.index import ZERO, Index, Var, dot
from fuser_dist.ir.layout import VECTOR_BYTES
from fuser_dist.mesh.parallel_type import ParallelType as P

THREADS = 256
SIDE = 64
TILE = 64 * 64
MOST_SHARED = 40 * 1024
MOST_CROSSING = 8
_MAIN, _CROSSING = ("line", "vector"), ("tile_line", "tile_vector")  # the roles within a tile


class Crossing(NamedTuple):
    """An access, linear in the axes of the iteration, that goes through a tile."""

    place: int
    dtype: DType
    strides: tuple[int, ...]
    offset: int

    def at(self, index: Sequence[Index]) -> Index:
        return dot(index, self.strides) + self.offset


class Tiling(NamedTuple):
    shape: Shape
    along: int  # the axis that the first output runs along
    across: int  # the axis that the crossing tensors run along
    crossings: tuple[Crossing, ...]


def find_tiling(problem: Problem) -> Tiling | None:
    """None unless a tensor has the first output's fastest axis, and another that is faster.

    So an operand whose axes are a subsequence of the output's never asks for a tile.
    """
    segment = problem.segment
    tensors = [segment.outputs[0], *segment.inputs, *(node.outputs[0] for node in segment.nodes)]
    for shape in dict.fromkeys(t.shape for t in tensors if t.size == segment.frame.rows):
        if sum(extent > 1 for extent in shape) > 1 and (tiling := _tiling_of(problem, shape)):
            return tiling
    return None


def _tiling_of(problem: Problem, shape: Shape) -> Tiling | None:
    axes = [Var(f"axis{i}", extent) for i, extent in enumerate(shape)]
    indexer = problem.indexer(1)
    evaluate(indexer, [Index.of(axis) if axis.high else ZERO for axis in axes], shape)

    def linear(access: Access) -> Crossing:
        strides = tuple(access.address.terms.get(axis, 0) for axis in axes)
        return Crossing(access.place, access.dtype, strides, access.address.constant)

    def fastest(access: Crossing) -> int:
        return min((abs(stride), i) for i, stride in enumerate(access.strides) if stride)[1]

    moving = [a for a in indexer.accesses if a.address.terms and not a.guarded]
    plain = [access for access in moving if access.address.terms.keys() <= {*axes}]
    accesses = list(dict.fromkeys(map(linear, plain)))
    along = next((fastest(a) for a in accesses if a.place == len(problem.segment.inputs)), None)
    others = [a for a in accesses if along is not None and a.strides[along] and fastest(a) != along]
    if along is None:
        return None
    # What a look-up or a concatenation reads cannot cross, so then the first output must.
    fixed = [a for a in large_accesses(indexer, math.prod(shape)) if a not in plain]
    ways = {_direction(a, axes) for a in fixed if axes[along].key in a.address.loops}
    if len(ways) == 1 and (way := ways.pop()) not in (None, along):
        crossings = [a for a in accesses if a.strides[way] and fastest(a) == along]
        crossings.sort(key=lambda crossing: -crossing.place)  # the outputs first
        return Tiling(shape, way, along, tuple(crossings[:MOST_CROSSING]))
    if not others:
        return None
    crossings = [access for access in others if fastest(access) == fastest(others[0])]
    return Tiling(shape, along, fastest(others[0]), tuple(crossings[:MOST_CROSSING]))


def _direction(access: Access, axes: Sequence[Var]) -> int | None:
    """The one axis along which it stays within a line of memory, if there is one."""
    atoms = [atom for atom, step in access.address.terms.items() if abs(step) == 1]
    if len(atoms) != 1 or not isinstance(atoms[0], Var):
        return None
    return next((i for i, axis in enumerate(axes) if axis.loops == atoms[0].loops), None)


def schedule(problem: Problem, tiling: Tiling) -> LoopNest:
    """A block for each tile. The crossing tensors are inlined at the tile, and held in shared
    memory. The threads then follow the first output: [BIDx..., Group, TIDx, Vectorize]."""
    shape, along, across, crossings = tiling
    held = sum(compute_dtype(c.dtype).itemsize for c in crossings)
    room = min(MOST_SHARED, problem.target.shared_bytes * 2 // 3)  # padding adds up to a half
    area = min(TILE, power_of_two(room // held + 1) // 2)
    # Without vectors, lines start within sectors, and long lines of the output waste least.
    has_vectors = _crossing_width(tiling) > 1 and shape[along] % 2 == 0
    threads, side = (THREADS, SIDE) if has_vectors else (2 * THREADS, SIDE // 2)
    height = min(power_of_two(shape[across]), max(side, area // power_of_two(shape[along])))
    length = min(power_of_two(shape[along]), area // height)

    def attempt(width: int) -> tuple[Indexer, LoopNest]:
        roles = [{across: _MAIN[0], along: _MAIN[1]}.get(i, "tile") for i in range(len(shape))]
        nest = LoopNest(Domains.of(map(IterDomain, shape)), roles, device_axes(problem.segment))
        nest.open |= {nest.axes[across], nest.axes[along]}
        down, lines = nest.split(nest.axes[across], height)
        right, line = nest.split(nest.axes[along], length)
        nest.move_last(down, right, lines, line)
        nest.roles |= {down: "tile", right: "tile"}
        others = [axis for axis in nest.axes if nest.roles[axis] == "tile"]
        for axis in [nest.merge(*others)] if others else []:
            axis.parallelize(P.BIDx)
        down.parallelize(P.BIDx)
        right.parallelize(P.BIDx)
        _spread(nest, lines, line, width, threads)
        nest.resident = 1024 // threads
        loops = Loops(nest, problem.indexer(width))
        _main_work(problem, tiling, loops)
        return loops.indexer, nest

    fits = math.gcd(shape[along], length)
    return widest(attempt, math.prod(shape), lambda width: fits % width == 0)[1]


def _crossing_width(tiling: Tiling, side: int = 0) -> int:
    """The most lanes at which all crossing tensors move as vectors, within a tile's `side`."""
    across, crossings = tiling.across, tiling.crossings
    if any(c.strides[across] != 1 for c in crossings):
        return 1
    steps = [
        s for c in crossings for s in (c.offset, *c.strides[:across], *c.strides[across + 1 :])
    ]
    most = min(VECTOR_BYTES // min(c.dtype.itemsize for c in crossings), 8)
    return math.gcd(most, side, tiling.shape[across], *steps)


def _spread(nest: LoopNest, lines: IterDomain, line: IterDomain, width: int, threads: int) -> None:
    """Deals the vectors of a tile out to the threads, line by line."""
    nest.uninlinable |= {lines, line}
    nest.tile(nest.merge(lines, nest.peel(line, width, P.Vectorize)), P.Group, (threads, P.TIDx))


def _pieces(nest: LoopNest, axis: int) -> tuple[IterDomain, IterDomain]:
    """Which tile, and where in it."""
    split = nest.axes[axis].use
    assert split is not None
    return split.outer, split.inner


def _slots(
    loops: Loops, tiling: Tiling, along: IterDomain, across: IterDomain
) -> dict[Crossing, Value]:
    """Where this element lies in each tile. Lines are padded, to spread a column over the banks."""
    at = loops.indexer.position(loops.index(along) * (across.extent + 1) + loops.index(across))
    tiles = enumerate(tiling.crossings)
    return {c: loops.indexer.make(f"tile_of{i} + {{0}}", "auto", at) for i, c in tiles}


def _main_work(problem: Problem, tiling: Tiling, loops: Loops) -> Work:
    """The roots at one position, with the tiles in place of the crossing tensors."""
    indexer, nest, first_output = loops.indexer, loops.nest, len(problem.segment.inputs)
    index = [loops.index(axis) if axis.extent > 1 else ZERO for axis in nest.axes]
    slots = _slots(loops, tiling, _pieces(nest, tiling.along)[1], _pieces(nest, tiling.across)[1])
    for c, slot in slots.items():
        if c.place < first_output:
            indexer.staged[c.place, c.at(index)] = indexer.make("*{0}", value_type(c.dtype), slot)
    stores = dict(enumerate(evaluate(indexer, index, tiling.shape).stores, first_output))
    crossed = {c.place: slot for c, slot in slots.items() if c.place >= first_output}
    statements = [Statement("*{1} = {0};", stores.pop(p).value, at) for p, at in crossed.items()]
    indexer.accesses = [access for access in indexer.accesses if access.place not in crossed]
    return Work(list(stores.values()), statements)


def _crossing_loops(main: Loops, tiling: Tiling) -> tuple[Loops, Mapping[int, Index]]:
    """The crossing tensors' own loops over one tile, and their index on its two axes."""
    axes = tiling.along, tiling.across
    sides = [_pieces(main.nest, axis)[1].extent for axis in axes]
    nest = LoopNest.over(None, **dict(zip(_CROSSING, sides, strict=True)))
    lines, line = nest.axes
    _spread(nest, lines, line, _crossing_width(tiling, line.extent), main.nest.extent(P.TIDx))
    loops, index = Loops(nest, main.indexer, "tile_"), {}
    for axis, own in zip(axes, nest.axes, strict=True):
        start = main.index(_pieces(main.nest, axis)[0]) * own.extent
        loops.limits[own] = Limit(f"{main.extent(main.nest.axes[axis])} - {text(start)}")
        index[axis] = start + loops.index(own)
    return loops, index


def lower(problem: Problem, tiling: Tiling, nest: LoopNest) -> Code:
    indexer, size = problem.indexer(nest.width), math.prod(tiling.shape)
    main, out = Loops(nest, indexer), Printer(indexer)
    work = _main_work(problem, tiling, main)
    crossing, within = _crossing_loops(main, tiling)
    indexer.width, (lines, line) = crossing.nest.width, crossing.nest.axes
    index = [within.get(i) or main.index(axis) for i, axis in enumerate(nest.axes)]
    filling, draining = [], []
    for i, (c, slot) in enumerate(_slots(crossing, tiling, lines, line).items()):
        nbytes = lines.extent * (line.extent + 1) * compute_dtype(c.dtype).itemsize
        out.line(f"auto* const tile_of{i} = {out.shared(value_type(c.dtype), nbytes)};")
        if c.place < len(problem.segment.inputs):
            value = indexer.load(c.place, c.dtype, c.at(index), size)
            filling.append(Statement("*{1} = {0};", value, slot))
        else:
            value = indexer.make("*{0}", value_type(c.dtype), slot)
            draining.append(indexer.store(c.place, c.dtype, c.at(index), size, value))

    passes = [(crossing, Work(statements=filling), _CROSSING), (main, work, _MAIN)]
    passes.append((crossing, Work(draining), _CROSSING))
    steps = nest.sequential("tile")
    with main.repeat(out, steps), main.within(out, "tile"):
        for number, (loops, work, roles) in enumerate(p for p in passes if p[1].values):
            out.line(*["__syncthreads();"] * bool(number or steps))
            indexer.width, loads = loops.nest.width, vector_loads(work.values, set(roles))
            whole = out.fresh("whole")  # a tile that no edge cuts needs no guards
            out.line(f"const bool {whole} = {loops.is_whole(*roles)};")
            for test, guarded in ((whole, False), (f"!{whole}", True)):
                with out.scope(f"if ({test})"), sweep(out, loops, loads, *roles, guarded=guarded):
                    do_lanes(out, work)
    return Code((out.launch("transpose", nest),))
