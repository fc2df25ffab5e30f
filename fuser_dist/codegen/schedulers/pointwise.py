"""Pointwise: one flat loop in the memory order of the first output."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.job import Job
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import LoopNest
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.sweep import Work, do_lanes, load_ahead, vector_loads, widest
from fuser_dist.codegen.values import LANE, Value
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.index import Index, reindex, unflatten
from fuser_dist.mesh.parallel_type import ParallelType as P
from fuser_dist.ops.pointwise import broadcast_index

THREADS = 256
BYTES_IN_FLIGHT = 32  # of one thread
MOST_ITEMS = 8


def evaluate(indexer: Indexer, index: Sequence[Index], shape: Shape) -> Work:
    """All roots at one position of `shape`."""
    tensors = [node.outputs[0] for node in indexer.segment.roots]
    indexer.roots.clear()
    return Work([s for t in tensors for s in indexer.define(t, reindex(index, shape, t.shape))])


def _partial_update(
    job: Job, indexer: Indexer, index: Sequence[Index]
) -> tuple[Work, Value] | None:
    """For `x = where(c, new, x)` in place, as of a cache: the store of `new`, and `c`. The rest of
    `x` is neither read nor written."""
    (node, *others), segment = job.segment.roots, job.segment
    if others or node.op.name != "where":
        return None
    if not any(segment.inputs[i] is node.inputs[2] for i in job.renewed):
        return None
    condition = indexer.read(node.inputs[0], broadcast_index(index, node.inputs[0].shape))
    if LANE in condition.loops:
        return None
    new = indexer.read(node.inputs[1], broadcast_index(index, node.inputs[1].shape))
    return Work(indexer.define(node.outputs[0], index, new)), condition


def schedule(job: Job) -> Code:
    size, reference = job.segment.frame.rows, job.layouts[len(job.segment.inputs)]
    order = sorted(range(len(reference.shape)), key=lambda axis: -abs(reference.strides[axis]))

    def at(indexer: Indexer, flat: Index) -> tuple[Work, Value | None]:
        """The work, and the condition under which there is any."""
        digits = unflatten(flat, reference.permute(order).shape)
        index = [digits[order.index(axis)] for axis in range(len(order))]
        partial = _partial_update(job, indexer, index)
        return partial or (evaluate(indexer, index, reference.shape), None)

    def do(work: Work, condition: Value | None, loop: str) -> None:
        with out.scope(f"if ({out.name(condition)})", [loop]) if condition else nullcontext():
            do_lanes(out, work)

    def attempt(width: int) -> tuple[Indexer, tuple[Work, Value | None]]:
        indexer = job.indexer(width)
        return indexer, at(
            indexer, indexer.variable("item", size // width) * width + indexer.lanes()
        )

    indexer, (work, condition) = widest(attempt, size, lambda width: width <= size)
    width, out = indexer.width, Printer(indexer)
    loads = vector_loads([condition] if condition else work.values, {"item"})
    loaded = sum(load.packed.nbytes for load in loads if load.packed)
    waves = size // (width * THREADS * 8 * job.target.multiprocessors)
    count = max(1, min(BYTES_IN_FLIGHT // max(loaded, 1), MOST_ITEMS, waves))
    vectors = indexer.number(size // width)

    @contextmanager
    def items() -> Iterator[None]:
        with out.unrolled("i", count):
            first = f"index_t(blockIdx.x) * {count * THREADS} + int(threadIdx.x)"
            out.line(f"const index_t item = {first} + i * {THREADS};")
            with out.scope(f"if (item < {vectors})", ["item"]):
                yield

    if count > 1:
        load_ahead(out, loads, count, items)
    with items():
        do(work, condition, "item")
    if size % width:
        indexer.width = 1
        out.line(f"const index_t tail = index_t({vectors}) * {width} + int(threadIdx.x);")
        with out.scope(f"if (blockIdx.x == 0 && tail < {indexer.number(size)})", ["tail"]):
            do(*at(indexer, indexer.variable("tail", size)), "tail")
        indexer.width = width

    nest = LoopNest(job.segment, [size])
    nest.tile(0, P.BIDx, (count, P.Group), (THREADS, P.TIDx), (width, P.Vectorize))
    return Code((out.launch("pointwise", nest),))
