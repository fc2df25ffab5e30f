"""Takes the loop domain of a segment from the hand schedule of one of its results."""

from fuser_dist.codegen.acceptance import Refusal
from fuser_dist.codegen.launch import Code
from fuser_dist.codegen.loop_nest import SEQUENTIAL, THREADS, LoopNest, device_axes
from fuser_dist.codegen.problem import Problem
from fuser_dist.codegen.schedulers import pointwise, rows
from fuser_dist.ir.nodes import Kind, Node
from fuser_dist.mesh.parallel_type import ParallelType as P

_MOST = {P.BIDx: 2**31 - 1, P.BIDy: 65535, P.Group: 64}
_MOST_THREADS = 1024
_WIDTHS = (1, 2, 4, 8, 16)


def generate(problem: Problem, node: Node) -> Code:
    """Raises a `Refusal` that says why, if the schedule of `node` cannot be honoured."""
    recipe, segment = node.op.hand_schedule, problem.segment
    assert recipe is not None
    reductions = [root for root in segment.roots if root.op.kind is Kind.REDUCTION]
    if recipe.reduced_axes and not reductions:
        raise Refusal("the kernel that makes this result does not do its reduction")
    if reductions:
        extents = reductions[0].inputs[0].shape
        roles = ["column" if is_reduction else "row" for is_reduction in recipe.reductions]
    else:
        extents, roles = node.outputs[0].shape, [pointwise.ROLE] * len(recipe.reductions)
    nest = LoopNest(recipe.replay(extents), roles, device_axes(segment))
    _check_limits(nest)
    # A thread finishes one row before it starts the next, and a vector's lanes come last.
    if any(
        nest.domains.loop.index(own) < nest.domains.loop.index(row)
        for own in nest.leaves(*SEQUENTIAL, role="column")
        for row in nest.leaves(role="row")
    ):
        nest.move_last(*nest.leaves(role="column"))
    nest.move_last(*nest.leaves(P.Vectorize))
    nest.hold_last_groups()
    nest.uninlinable -= set(nest.leaves(role="row"))
    code = (rows.lower if reductions else pointwise.lower)(problem, nest)
    if any(launch.shared_bytes > problem.target.shared_bytes for launch in code.launches):
        raise Refusal("the totals of its threads do not fit in shared memory")
    return code


def _check_limits(nest: LoopNest) -> None:
    for kind, most in _MOST.items():
        if nest.extent(kind) > most:
            raise Refusal(f"its {kind.value} axes have extent {nest.extent(kind)}, over {most}")
    if nest.extent(*THREADS) > _MOST_THREADS:
        raise Refusal(f"a block has at most {_MOST_THREADS} threads, not {nest.extent(*THREADS)}")
    if len(nest.leaves(P.Vectorize)) > 1 or nest.width not in _WIDTHS:
        raise Refusal(f"one axis may be vectorized, and its extent must be one of {_WIDTHS}")
