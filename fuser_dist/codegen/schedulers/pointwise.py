"""Pointwise: one flat loop in the memory order of the first output."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import LoopNest, device_axes
from fuser_dist.codegen.loops import Loops
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.sweep import (
    Work,
    do_lanes,
    large_accesses,
    require_vectors,
    sweep,
    vector_loads,
    widest,
)
from fuser_dist.codegen.values import LANE, Value, reachable
from fuser_dist.ir.domains import Domains, IterDomain
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.index import Index, reindex
from fuser_dist.mesh.parallel_type import ParallelType as P
from fuser_dist.ops.pointwise import broadcast_index

THREADS = 256
BYTES_IN_FLIGHT = 32  # of one thread
MOST_ITEMS = 8
MOST_LOOK_UPS = 4  # of single elements. More take so many registers that fewer blocks run.
MOST_UNROLLED = 4096  # instructions of one thread, by the ops' costs
MOST_SHIFTS = 6  # reads that count as one, since each still takes a register
LEAST_STORED = 4  # bytes. Rather than store less at a time, a kernel loads lane by lane
ROLE = "item"


def schedule(problem: Problem) -> LoopNest:
    """[BIDx, Group, TIDx, Vectorize], over all axes merged."""
    size, reference = problem.segment.frame.rows, problem.layouts[len(problem.segment.inputs)]
    shape, strides = reference.shape or (1,), reference.strides or (1,)
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))

    def attempt(
        width: int, gathers_lanes: bool = False
    ) -> tuple[Indexer, tuple[LoopNest, IterDomain, Work, list[Value]]]:
        own = Domains.of(map(IterDomain, shape))
        nest = LoopNest(own, [ROLE] * len(shape), device_axes(problem.segment))
        nest.gathers_lanes = gathers_lanes
        flat = nest.merge(*(nest.axes[axis] for axis in order))
        nest.open.add(flat)
        vectors = nest.peel(flat, width, P.Vectorize)
        loops = Loops(nest, problem.indexer(width))
        work = _work(problem, loops, [loops.index(axis) for axis in nest.axes])
        return loops.indexer, (nest, vectors, work[0], _loads(*work))

    # Long programs are bound by their arithmetic, and copies of them would only compile slowly.
    most = MOST_UNROLLED // max(sum(node.op.cost for node in problem.segment.nodes), 1)
    indexer, (nest, vectors, work, loads) = widest(attempt, size, lambda w: w <= min(size, most))
    fills_device = size >= MOST_ITEMS * THREADS * problem.target.multiprocessors
    itemsize = problem.segment.outputs[0].dtype.itemsize
    if fills_device and nest.width * itemsize < LEAST_STORED and _may_gather(work):
        gathering = partial(attempt, gathers_lanes=True)
        wide, its_vectors, *_ = widest(gathering, size, lambda w: w <= min(most, MOST_ITEMS))[1]
        if wide.width > nest.width:
            wide.tile(its_vectors, P.BIDx, (1, P.Group), (THREADS, P.TIDx))
            wide.hold_last_groups()
            return wide
    loaded = sum(load.packed.nbytes for load in loads if load.packed)
    if nest.width == 1:
        loaded = max(loaded - _shared_bytes(indexer, size), loaded // MOST_SHIFTS)
    waves = size // (nest.width * THREADS * 8 * problem.target.multiprocessors)
    count = max(1, min(BYTES_IN_FLIGHT // max(loaded, 1), MOST_ITEMS, waves, most // nest.width))
    if nest.width == 1 and any(node.op.looks_up for node in problem.segment.nodes):
        count = min(count, MOST_LOOK_UPS)
    nest.tile(vectors, P.BIDx, (count, P.Group), (THREADS, P.TIDx))
    nest.hold_last_groups()
    return nest


def _may_gather(work: Work) -> bool:
    """A thread would wait for each guarded load before it starts the next."""
    loads = [value for value in reachable(work.values, lambda _: False) if value.packed]
    return all(load.operands[-1].form == "true" for load in loads if load.operands[1:])


def _shared_bytes(indexer: Indexer, size: int) -> int:
    """What an iteration reads that others read too, as in a stencil or of a bias. It adds no
    traffic."""
    reads = {(a.place, a.address): a for a in indexer.accesses if a.address.terms}
    counts = Counter((a.place, a.size, a.dtype.itemsize) for a in reads.values())
    large = {access.place for access in large_accesses(indexer, size)}
    return sum(
        max(count - max(round(elements / size), place in large), 0) * itemsize
        for (place, elements, itemsize), count in counts.items()
    )


def lower(problem: Problem, nest: LoopNest) -> Code:
    indexer = problem.indexer(nest.width)
    loops, out = Loops(nest, indexer), Printer(indexer)

    def do(work: Work, condition: Value | None, role: str) -> None:
        with out.scope(f"if ({out.name(condition)})", [role]) if condition else nullcontext():
            do_lanes(out, work)

    work, condition = _work(problem, loops, [loops.index(axis) for axis in nest.axes])
    require_vectors(indexer, problem.segment.frame.size)
    with sweep(out, loops, _loads(work, condition), ROLE):
        do(work, condition, ROLE)
    if loops.has_tail:
        indexer.width = 1
        with loops.tail(out) as index:
            do(*_work(problem, loops, index), "tail")
    return Code((out.launch("pointwise", nest),))


def evaluate(indexer: Indexer, index: Sequence[Index], shape: Shape) -> Work:
    """All roots at one position of `shape`."""
    tensors = [node.outputs[0] for node in indexer.segment.roots]
    indexer.roots.clear()
    return Work([s for t in tensors for s in indexer.define(t, reindex(index, shape, t.shape))])


def _work(problem: Problem, loops: Loops, index: Sequence[Index]) -> tuple[Work, Value | None]:
    """The work at one position, and the condition under which there is any."""
    shape = tuple(axis.extent for axis in loops.nest.axes)
    partial = _partial_update(problem, loops.indexer, index, shape)
    return partial or (evaluate(loops.indexer, index, shape), None)


def _loads(work: Work, condition: Value | None) -> list[Value]:
    return vector_loads([condition] if condition else work.values, {ROLE})


def _partial_update(
    problem: Problem, indexer: Indexer, index: Sequence[Index], shape: Shape
) -> tuple[Work, Value] | None:
    """For `x = where(c, new, x)` in place, as of a cache: the store of `new`, and `c`. The rest of
    `x` is neither read nor written."""
    (node, *others), segment = problem.segment.roots, problem.segment
    if others or node.op.name != "where":
        return None
    if not any(segment.inputs[i] is node.inputs[2] for i in problem.renewed):
        return None
    index = reindex(index, shape, node.outputs[0].shape)
    condition = indexer.read(node.inputs[0], broadcast_index(index, node.inputs[0].shape))
    if LANE in condition.loops:
        return None
    new = indexer.read(node.inputs[1], broadcast_index(index, node.inputs[1].shape))
    return Work(indexer.define(node.outputs[0], index, new)), condition
