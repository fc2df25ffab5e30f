"""Greedy, for a scatter: each warp owns a tile of the result, so no atomics blur the order.

The warp reads all indices, 32 at a time, and combines the values that fall into its tile. Where
neighbouring columns share their index, as in an embedding's gradient, its lanes take one each.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.job import Job
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.schedulers.totals import Total
from fuser_dist.codegen.sweep import (
    Work,
    ceil_div,
    do_lanes,
    load_ahead,
    power_of_two,
    vector_loads,
    widest,
)
from fuser_dist.codegen.values import Value, value_type
from fuser_dist.ir.dtypes import compute_dtype
from fuser_dist.ir.index import ZERO, Index, reindex, unflatten
from fuser_dist.ir.nodes import Node
from fuser_dist.mesh.parallel_type import ParallelType as P
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.indexing import Scatter
from fuser_dist.ops.pointwise import broadcast_index

WARPS = 4
TILE = 2048  # elements of one warp
WIDEST = 128  # columns of a tile
ROUNDS = 8  # of 32 indices, in flight together
MOST_ITEMS = 8


def _position(
    indexer: Indexer, node: Node, wide: bool, source: str
) -> tuple[list[Index], list[Index]]:
    """The index of the result, but for its axis, and of the `source`th value combined there."""
    op, values = node.op, node.inputs[1].shape
    assert isinstance(op, Scatter)
    kept = replaced(op.shape, op.axis, 1)
    others = replaced(kept, len(kept) - 1, 1) if wide else kept
    at = list(unflatten(indexer.variable("row", math.prod(others)), others))
    if wide:
        at[-1] = indexer.variable("column", kept[-1])
    combined = [n if own == 1 else 1 for n, own in zip(values, kept, strict=True)]
    within = unflatten(indexer.variable(source, math.prod(combined)), combined)
    return at, [a + b for a, b in zip(at, within, strict=True)]


def _target(indexer: Indexer, node: Node, wide: bool) -> Value:
    index = _position(indexer, node, wide, "candidate")[1]
    return indexer.read(node.inputs[0], broadcast_index(index, node.inputs[0].shape))


class _Tiles(NamedTuple):
    """The result as `rows` matrices of `targets` by `columns`, in tiles of `height` by `width`."""

    rows: int
    targets: int
    columns: int
    height: int
    width: int

    @property
    def warps(self) -> int:
        return self.rows * ceil_div(self.targets, self.height) * ceil_div(self.columns, self.width)


def _tiles(job: Job, node: Node) -> _Tiles:
    op = node.op
    assert isinstance(op, Scatter)
    wide = op.axis < len(op.shape) - 1 and op.shape[-1] > 1
    wide = wide and "column" not in _target(job.indexer(1), node, True).loops
    targets, columns = op.shape[op.axis], op.shape[-1] if wide else 1
    rows, width = math.prod(op.shape) // targets // columns, min(power_of_two(columns), WIDEST)
    wanted = ceil_div(16 * job.target.multiprocessors, rows * ceil_div(columns, width))
    filling = max(32 // width, power_of_two(ceil_div(targets, wanted)))
    area = min(
        TILE, job.target.shared_bytes // (WARPS * compute_dtype(node.outputs[0].dtype).itemsize)
    )
    return _Tiles(rows, targets, columns, min(area // width, power_of_two(targets), filling), width)


def _epilogue(job: Job, node: Node, tiles: _Tiles, lanes: int) -> tuple[Indexer, Work]:
    """All roots, at one vector of the finished tile."""
    op, result, indexer = node.op, node.outputs[0], job.indexer(lanes)
    assert isinstance(op, Scatter)
    at = _position(indexer, node, tiles.columns > 1, "source")[0]
    at[op.axis] = indexer.variable("target", tiles.targets) if tiles.targets > 1 else ZERO
    if tiles.columns > 1:
        at[-1] = indexer.variable("vector", tiles.columns // lanes) * lanes + indexer.lanes()
    slot = indexer.position(indexer.variable("slot", TILE) * lanes + indexer.lanes())
    total = indexer.make("tile[{0}]", value_type(result.dtype), slot)
    stores = []
    for tensor in (root.outputs[0] for root in job.segment.roots):
        index = reindex(at, op.shape, tensor.shape)
        stores += indexer.define(tensor, index, total if tensor is result else None)
    return indexer, Work(stores)


def _combine(out: Printer, node: Node, tiles: _Tiles, total: Total) -> None:
    """Reads several rounds of indices at once, and then takes their hits in order."""
    indexer = out.indexer
    sources = indexer.number(node.inputs[1].size // tiles.rows // tiles.columns)
    with out.scope(f"for (index_t first = 0; first < {sources}; first += {32 * ROUNDS})"):
        out.line(f"int lines[{ROUNDS}];")
        with out.unrolled("round", ROUNDS):
            out.line(
                "const index_t wanted = first + round * 32 + thread;",
                f"const index_t candidate = Min::of<index_t>(wanted, {sources} - 1);",
            )
            with out.scope("", ["candidate"]):
                line = f"{out.name(_target(indexer, node, tiles.columns > 1))} - top"
                hit = f"uint64({line}) < {tiles.height} && wanted < {sources}"
                out.line(f"lines[round] = {hit} ? int({line}) : -1;")
        hits = "uint32 hits = __ballot_sync(WARP, lines[round] >= 0); hits; hits &= hits - 1"
        with out.unrolled("round", ROUNDS), out.scope(f"for ({hits})", ["source"]):
            out.line(
                "const index_t source = first + round * 32 + __ffs(hits) - 1;",
                "const int line = __shfl_sync(WARP, lines[round], __ffs(hits) - 1);",
            )
            with out.unrolled("i", ceil_div(tiles.width, 32)):
                out.line("const index_t column = left + i * 32 + thread;")
                with out.scope(f"if (column < {tiles.columns})", ["column", "source"]):
                    slot = f"[line * {tiles.width} + i * 32 + thread]"
                    do_lanes(out, Work(tasks=[total.task(slot)]))


def schedule(job: Job) -> Code:
    node = next(node for node in job.segment.roots if isinstance(node.op, Scatter))
    rows, targets, columns, height, width = tiles = _tiles(job, node)
    attempt, size = partial(_epilogue, job, node, tiles), node.outputs[0].size
    indexer, work = widest(attempt, size, lambda lanes: columns % lanes == 0)
    out, lanes, indexer.width = Printer(indexer), indexer.width, 1
    source = _position(indexer, node, columns > 1, "source")[1]
    total = Total("tile", node, indexer.read(node.inputs[1], source))
    across, down = (
        indexer.number(ceil_div(columns, width)),
        indexer.number(ceil_div(targets, height)),
    )
    shared = out.shared(total.ctype, WARPS * height * width * total.dtype.itemsize)
    out.line(
        f"const index_t warp = index_t(blockIdx.x) * {WARPS} + threadIdx.y, thread = threadIdx.x;",
        f"const index_t left = warp % {across} * {width};",
        f"const index_t top = warp / {across} % {down} * {height};",
        f"const index_t row = warp / {across} / {down};",
        f"if (row >= {indexer.number(rows)}) return;",
        f"{total.ctype}* const tile = {shared} + threadIdx.y * {height * width};",
        f"for (int i = thread; i < {height * width}; i += 32) tile[i] = {total.identity};",
        "__syncwarp();",
    )
    _combine(out, node, tiles, total)
    out.line("__syncwarp();")

    indexer.width, per_line, last = lanes, width // lanes, indexer.number(targets)
    count = min(ceil_div(height * per_line, 32), MOST_ITEMS)

    @contextmanager
    def items() -> Iterator[None]:
        with out.unrolled("i", count):
            out.line(
                f"const index_t slot = first + i * 32 + thread, target = top + slot / {per_line};",
                f"const index_t vector = left / {lanes} + slot % {per_line};",
            )
            inside = f"slot < {height * per_line} && target < {last} && vector < {columns // lanes}"
            with out.scope(f"if ({inside})", ["slot", "target", "vector"]):
                yield

    with out.scope(f"for (int first = 0; first < {height * per_line}; first += {32 * count})"):
        load_ahead(out, vector_loads(work.values, {"target"}), count, items)
        with items():
            do_lanes(out, work)

    nest = LoopNest(job.segment, [tiles.warps, height * width])
    nest.uninlinable.append(nest.axes[1])
    nest.tile(0, P.BIDx, (WARPS, P.TIDy))
    nest.tile(1, P.Group, (32, P.TIDx), *[(lanes, P.Vectorize)] * (lanes > 1))
    return Code((out.launch("greedy", nest),))
