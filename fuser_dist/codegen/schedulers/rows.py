"""Reduction and normalization: threads sweep over a row, and combine their totals between sweeps.

Totals that span blocks which are no cluster go to scratch memory, and a second kernel finishes
them. So every sum has a fixed order.
"""

from collections.abc import Mapping

from fuser_dist.codegen.launch import Code, Launch
from fuser_dist.codegen.loop_nest import Hold, LoopNest
from fuser_dist.codegen.patterns import Pattern
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.schedulers.row_kernel import RowKernel
from fuser_dist.codegen.schedulers.row_program import choose_program
from fuser_dist.codegen.schedulers.row_shape import Rows, choose_shape
from fuser_dist.codegen.sweep import ceil_div
from fuser_dist.ir.nodes import Node
from fuser_dist.mesh.parallel_type import ParallelType as P

_MOST_SQUEEZED = 64  # nodes: a longer program gets all the registers it wants, and less unrolling


def schedule(problem: Problem) -> LoopNest:
    return _schedule(problem, problem.segment.frame.space, {}, False)


def lower(problem: Problem, nest: LoopNest) -> Code:
    first = RowKernel(problem, problem.segment.frame.space, nest, {})
    launch = first.launch(problem.segment.scheduler)
    if not first.unfinished:
        return Code((launch,))
    count, length = first.partial_shape
    partials = {total.node: problem.first_scratch + i for i, total in enumerate(first.unfinished)}
    scratch = tuple((count * length, total.dtype) for total in first.unfinished)
    return Code((launch, finish(problem, count, length, partials, nest.persistent)), scratch)


def finish(
    problem: Problem,
    count: int,
    length: int,
    partials: Mapping[Node, int],
    after_workers: bool = False,
) -> Launch:
    """The second kernel. `partials` has the place of each reduction's `count` by `length` sums."""
    space = (count, False), (length, True)
    nest = _schedule(problem, space, partials, after_workers)
    return RowKernel(problem, space, nest, partials, after_workers).launch("reduction")


def _schedule(
    problem: Problem, space: Pattern, partials: Mapping[Node, int], after_workers: bool
) -> LoopNest:
    """Rows become [Serial, BIDx, threads], and columns [Serial, blocks, Group, threads]."""
    program = choose_program(problem, space, partials, after_workers)
    nest, target = program.nest, problem.target
    rows, columns = nest.leaves(P.Serial)
    loaded = [load.packed.nbytes for load in program.loads if load.packed]
    kept = {value: packed.nbytes for own in program.kept for value, packed in own.items()}
    held = loaded + [nbytes for value, nbytes in kept.items() if value not in program.successors]
    registers = sum(ceil_div(nbytes, 4) for nbytes in (*loaded, *kept.values()))
    measures = Rows(
        *(rows.extent, columns.extent, nest.width, program.outer, len(program.sweeps)),
        *(sum(loaded), sum(held), registers, len(program.sums)),
        keeps=bool(kept),
        may_split=len(program.sweeps) == 1 and not partials,
        only_reads=not any(work.stores for work in program.sweeps),
    )
    shape = choose_shape(measures, target)
    across, along = (P.TIDx, P.TIDy) if program.outer else (P.TIDy, P.TIDx)
    nest.cluster, nest.persistent = shape.parts if shape.clustered else 1, bool(program.sums)
    is_short = len(problem.segment.nodes) <= _MOST_SQUEEZED
    nest.resident = shape.resident * is_short
    nest.unrolls = is_short or shape.hold is not Hold.SHARED or bool(program.sums)

    nest.open |= {rows, columns} if shape.streams else {rows}
    groups = nest.peel(rows, shape.across, across)
    if nest.persistent:
        at_once = max(shape.resident * target.multiprocessors // nest.cluster, 1)
        nest.peel(groups, min(groups.extent, at_once), P.BIDx)
    else:
        groups.parallelize(P.BIDx)
    parts = shape.parts, P.BIDy if shape.parts > nest.cluster else P.BIDx
    nest.tile(columns, P.Serial, parts, (shape.items, P.Group), (shape.along, along))

    if shape.hold:
        nest.uninlinable.add(columns)
        nest.hold, nest.stages = shape.hold, shape.stages
    elif shape.streams:
        nest.hold_last_groups()
    return nest
