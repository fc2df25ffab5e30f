"""Greedy, for a scatter: each warp owns a tile of the result, so no atomics blur the order.

The warp reads all indices, 32 at a time, and combines the values that fall into its tile. Where
neighbouring columns share their index, as in an embedding's gradient, its lanes take one each.
"""

import math

from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.job import Job
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.schedulers.row_program import Total
from fuser_dist.codegen.sweep import Work, ceil_div, do_lanes, power_of_two
from fuser_dist.codegen.values import Value
from fuser_dist.ir.index import ZERO, Index, reindex, unflatten
from fuser_dist.ir.nodes import Node
from fuser_dist.mesh.parallel_type import ParallelType as P
from fuser_dist.ops.arguments import replaced
from fuser_dist.ops.indexing import Scatter
from fuser_dist.ops.pointwise import broadcast_index

WARPS = 4
TILE = 2048  # elements of one warp
WIDEST = 128  # columns of a tile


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


def schedule(job: Job) -> Code:
    node = next(node for node in job.segment.roots if isinstance(node.op, Scatter))
    op, result = node.op, node.outputs[0]
    assert isinstance(op, Scatter)
    wide = op.axis < len(op.shape) - 1 and op.shape[-1] > 1
    wide = wide and "column" not in _target(job.indexer(1), node, True).loops
    targets, columns = op.shape[op.axis], op.shape[-1] if wide else 1
    rows = result.size // targets // columns
    width = min(power_of_two(columns), WIDEST)
    wanted = ceil_div(16 * job.target.multiprocessors, rows * ceil_div(columns, width))  # warps
    height = min(
        TILE // width,
        power_of_two(targets),
        max(32 // width, power_of_two(ceil_div(targets, wanted))),
    )

    indexer = job.indexer(1)
    out = Printer(indexer)
    at, source = _position(indexer, node, wide, "source")
    total = Total("tile", node, indexer.read(node.inputs[1], source))
    across, down = (
        indexer.number(ceil_div(*pair)) for pair in ((columns, width), (targets, height))
    )
    sources, last = indexer.number(node.inputs[1].size // rows // columns), indexer.number(targets)
    tiles = out.shared(total.ctype, WARPS * height * width * total.dtype.itemsize)
    out.line(
        f"const index_t warp = index_t(blockIdx.x) * {WARPS} + threadIdx.y, thread = threadIdx.x;",
        f"const index_t left = warp % {across} * {width};",
        f"const index_t top = warp / {across} % {down} * {height};",
        f"const index_t row = warp / {across} / {down};",
        f"if (row >= {indexer.number(rows)}) return;",
        f"{total.ctype}* const tile = {tiles} + threadIdx.y * {height * width};",
        f"for (int i = thread; i < {height * width}; i += 32) tile[i] = {total.identity};",
        "__syncwarp();",
    )
    with out.scope(f"#pragma unroll 4\nfor (index_t first = 0; first < {sources}; first += 32)"):
        out.line("const index_t candidate = first + thread;", "int64 target = -1;")
        with out.scope(f"if (candidate < {sources})", ["candidate"]):
            out.line(f"target = {out.name(_target(indexer, node, wide))} - top;")
        hits = f"uint32 hits = __ballot_sync(WARP, uint64(target) < {height})"
        with out.scope(f"for ({hits}; hits; hits &= hits - 1)", ["source"]):
            out.line(
                "const index_t source = first + __ffs(hits) - 1;",
                f"const int line = __shfl_sync(WARP, int(target), __ffs(hits) - 1) * {width};",
            )
            with out.unrolled("i", ceil_div(width, 32)):
                out.line("const index_t column = left + i * 32 + thread;")
                with out.scope(f"if (column < {columns})", ["column", "source"]):
                    do_lanes(out, Work(tasks=[total.task("[line + i * 32 + thread]")]))
    out.line("__syncwarp();")

    at[op.axis] = indexer.variable("target", targets) if targets > 1 else ZERO
    with out.scope(f"#pragma unroll 4\nfor (int i = thread; i < {height * width}; i += 32)"):
        out.line(f"const index_t target = top + i / {width}, column = left + i % {width};")
        with out.scope(f"if (target < {last} && column < {columns})", ["target", "column"]):
            value = indexer.make("tile[i]", total.ctype, loops=["target"])
            tensors = [root.outputs[0] for root in job.segment.roots]
            stores = [
                store
                for t in tensors
                for store in indexer.define(
                    t, reindex(at, op.shape, t.shape), value if t is result else None
                )
            ]
            do_lanes(out, Work(stores))

    warps = rows * ceil_div(columns, width) * ceil_div(targets, height)
    nest = LoopNest(job.segment, [warps, height * width])
    nest.uninlinable.append(nest.axes[1])
    nest.tile(0, P.BIDx, (WARPS, P.TIDy))
    nest.tile(1, P.Group, (32, P.TIDx))
    return Code((out.launch("greedy", nest),))
