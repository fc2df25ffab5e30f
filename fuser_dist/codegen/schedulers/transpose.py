"""Transpose: tensors that run along another axis than the first output cross shared memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from fuser_dist.codegen.indexer import VECTOR_BYTES, Access, Indexer
from fuser_dist.codegen.job import Job
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.schedulers.pointwise import evaluate
from fuser_dist.codegen.sweep import (
    Task,
    Work,
    ceil_div,
    do_lanes,
    load_ahead,
    power_of_two,
    vector_loads,
    widest,
)
from fuser_dist.codegen.values import Value, value_type
from fuser_dist.ir.dtypes import DType, compute_dtype
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.index import ZERO, Index, Var, dot, unflatten
from fuser_dist.mesh.parallel_type import ParallelType as P

THREADS = 256
SIDE = 64
TILE = 64 * 64
MOST_SHARED = 40 * 1024
MOST_CROSSING = 8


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


def find_tiling(job: Job) -> Tiling | None:
    """None unless a tensor has the first output's fastest axis, and another that is faster.

    So an operand whose axes are a subsequence of the output's never asks for a tile.
    """
    segment = job.segment
    tensors = [segment.outputs[0], *segment.inputs, *(node.outputs[0] for node in segment.nodes)]
    for shape in dict.fromkeys(t.shape for t in tensors if t.size == segment.frame.rows):
        if sum(extent > 1 for extent in shape) > 1 and (tiling := _tiling_of(job, shape)):
            return tiling
    return None


def _tiling_of(job: Job, shape: Shape) -> Tiling | None:
    axes = [Var(f"axis{i}", extent) for i, extent in enumerate(shape)]
    indexer = job.indexer(1)
    evaluate(indexer, [Index.of(axis) if axis.high else ZERO for axis in axes], shape)

    def linear(access: Access) -> Crossing:
        strides = tuple(access.address.terms.get(axis, 0) for axis in axes)
        return Crossing(access.place, access.dtype, strides, access.address.constant)

    def fastest(access: Crossing) -> int:
        return min((abs(stride), i) for i, stride in enumerate(access.strides) if stride)[1]

    plain = [a for a in indexer.accesses if a.address.terms and not a.guarded]
    accesses = list(dict.fromkeys(linear(a) for a in plain if a.address.terms.keys() <= {*axes}))
    along = next((fastest(a) for a in accesses if a.place == len(job.segment.inputs)), None)
    others = [a for a in accesses if along is not None and a.strides[along] and fastest(a) != along]
    if along is None or not others:
        return None
    crossings = [access for access in others if fastest(access) == fastest(others[0])]
    return Tiling(shape, along, fastest(others[0]), tuple(crossings[:MOST_CROSSING]))


class _Side:
    """The threads of a block, spread over a tile with their vectors along the axis `fast`."""

    def __init__(
        self, tiling: Tiling, sides: dict[int, int], fast: int, width: int, threads: int
    ) -> None:
        self.threads = threads
        self.shape, self.sides, self.fast, self.width = tiling.shape, sides, fast, width
        (self.slow,) = sides.keys() - {fast}
        self.count = ceil_div(math.prod(sides.values()), self.threads * width)
        self.names = f"vector{fast}", f"line{fast}"

    def _within(self, indexer: Indexer) -> dict[int, Index]:
        indexer.width = self.width
        vector = indexer.variable(self.names[0], self.sides[self.fast] // self.width)
        line = indexer.variable(self.names[1], self.sides[self.slow])
        return {self.fast: vector * self.width + indexer.lanes(), self.slow: line}

    def index(self, indexer: Indexer) -> list[Index]:
        others = [1 if axis in self.sides else n for axis, n in enumerate(self.shape)]
        index = list(unflatten(indexer.variable("batch", math.prod(others)), others))
        for axis, within in self._within(indexer).items():
            side = self.sides[axis]
            index[axis] = (
                indexer.variable(f"tile{axis}", ceil_div(self.shape[axis], side)) * side + within
            )
        return index

    def slot(self, indexer: Indexer, tile: str, pitches: dict[int, int]) -> Value:
        within = self._within(indexer)
        at = indexer.position(dot(list(within.values()), [pitches[axis] for axis in within]))
        return indexer.make(f"{tile} + {{0}}", "auto", at)

    @contextmanager
    def items(self, out: Printer, at_edge: bool) -> Iterator[None]:
        (vector, line), per_line = self.names, self.sides[self.fast] // self.width
        step = self.threads
        with out.unrolled("i", self.count):
            out.line(
                f"const index_t {vector} = i * {step} % {per_line} + threadIdx.x % {per_line};",
                f"const index_t {line} = i * {step} / {per_line} + threadIdx.x / {per_line};",
            )
            inside = f"{vector} * {self.width} < left{self.fast} && {line} < left{self.slow}"
            fills = per_line * self.sides[self.slow] >= self.threads
            with out.scope(f"if ({inside})" if at_edge or not fills else "", self.names):
                yield


def schedule(job: Job, tiling: Tiling) -> Code:
    shape, along, across, crossings = tiling
    size, held = math.prod(shape), sum(compute_dtype(c.dtype).itemsize for c in crossings)
    room = min(MOST_SHARED, job.target.shared_bytes * 2 // 3)  # padding adds up to a half
    area = min(TILE, power_of_two(room // held + 1) // 2)

    def is_aligned(c: Crossing, width: int) -> bool:
        steps = [c.offset, *(s for axis, s in enumerate(c.strides) if axis != across)]
        return c.strides[across] == 1 and all(step % width == 0 for step in steps)

    most = VECTOR_BYTES // min(c.dtype.itemsize for c in crossings)
    widths = [w for w in (8, 4, 2) if w <= most and shape[across] % w == 0]
    width = next((w for w in widths if all(is_aligned(c, w) for c in crossings)), 1)
    # Without vectors, lines start within sectors, and long lines of the output waste least.
    threads, side = (THREADS, SIDE) if width > 1 else (2 * THREADS, SIDE // 2)
    sides = {
        across: min(power_of_two(shape[across]), max(side, area // power_of_two(shape[along])))
    }
    sides[along] = min(power_of_two(shape[along]), area // sides[across])
    pitches = {across: 1, along: sides[across] + 1}  # padded, to spread a column over the banks
    crossing = _Side(tiling, sides, across, width, threads)
    tiles = {c: f"tile_of{i}" for i, c in enumerate(crossings)}
    inputs = [c for c in crossings if c.place < len(job.segment.inputs)]

    def attempt(width: int) -> tuple[Indexer, tuple[_Side, Work]]:
        indexer, side = job.indexer(width), _Side(tiling, sides, along, width, threads)
        index = side.index(indexer)
        for c in inputs:
            slot = side.slot(indexer, tiles[c], pitches)
            indexer.staged[c.place, c.at(index)] = indexer.make("*{0}", value_type(c.dtype), slot)
        stores = dict(
            zip(
                range(len(job.segment.inputs), len(job.layouts)),
                evaluate(indexer, index, shape).stores,
                strict=True,
            )
        )
        tasks = []
        for c in crossings:
            if c.place in stores:
                slot = side.slot(indexer, tiles[c], pitches)
                tasks.append(Task("*{1} = {0};", stores.pop(c.place).value, slot))
        crossed = {c.place for c in crossings} - {c.place for c in inputs}
        indexer.accesses = [a for a in indexer.accesses if a.place not in crossed]
        return indexer, (side, Work(list(stores.values()), tasks))

    fits = math.gcd(shape[along], sides[along])
    indexer, (main, work) = widest(attempt, size, lambda width: fits % width == 0)
    out = Printer(indexer)
    for c, tile in tiles.items():
        nbytes = sides[along] * pitches[along] * compute_dtype(c.dtype).itemsize
        out.line(f"auto* const {tile} = {out.shared(value_type(c.dtype), nbytes)};")
    first, second = (indexer.number(ceil_div(shape[axis], sides[axis])) for axis in (along, across))
    out.line(
        f"const index_t tile{along} = blockIdx.x % {first}, rest = blockIdx.x / {first};",
        f"const index_t tile{across} = rest % {second}, batch = rest / {second};",
    )

    for axis, side in sides.items():
        rest = f"{indexer.number(shape[axis])} - tile{axis} * {side}"
        out.line(f"const index_t left{axis} = Min::of<index_t>({rest}, {side});")
    out.line(f"const bool whole = left{along} * left{across} == {math.prod(sides.values())};")

    def sweep(side: _Side, work: Work) -> None:
        indexer.width = side.width
        for test, at_edge in (("whole", False), ("!whole", True)):
            items = partial(side.items, out, at_edge)
            with out.scope(f"if ({test})"):
                if loads := vector_loads(work.values, set(side.names)):
                    load_ahead(out, loads, side.count, items)
                with items():
                    do_lanes(out, work)

    index, filling, draining = crossing.index(indexer), [], []
    for c, tile in tiles.items():
        slot = crossing.slot(indexer, tile, pitches)
        if c in inputs:
            value = indexer.load(c.place, c.dtype, c.at(index), size)
            filling.append(Task("*{1} = {0};", value, slot))
        else:
            value = indexer.make("*{0}", value_type(c.dtype), slot)
            draining.append(indexer.store(c.place, c.dtype, c.at(index), size, value))
    if filling:
        sweep(crossing, Work(tasks=filling))
        out.line("__syncthreads();")
    sweep(main, work)
    if draining:
        out.line("__syncthreads();")
        sweep(crossing, Work(draining))

    indexer.width = main.width
    nest = LoopNest(
        job.segment, [size // shape[along] // shape[across], shape[across], shape[along]]
    )
    per_line = min(sides[along] // main.width, threads)
    nest.tile(0, P.BIDx)
    lines = threads // per_line
    nest.tile(1, P.BIDx, (ceil_div(sides[across], lines), P.Group), (lines, P.TIDx))
    repeats = sides[along] // main.width // per_line
    nest.tile(2, P.BIDx, (repeats, P.Group), (per_line, P.TIDx), (main.width, P.Vectorize))
    return Code((out.launch("transpose", nest, resident=1024 // threads),))
