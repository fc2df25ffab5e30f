"""What a program would cost with given input shardings, from its folded form."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fuser_dist.ir.fusion import Fusion, rewrite
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Kind, Tensor
from fuser_dist.ir.target import Rates, Target
from fuser_dist.lowering.fusing import viewed
from fuser_dist.lowering.local.localize import local_shape
from fuser_dist.lowering.pipeline import Program, lower, plan_rank
from fuser_dist.lowering.search.folding import Folded
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.lowering.spmd.reshard import reshard
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.plan.cost import arithmetic_seconds, link_seconds
from fuser_dist.plan.steps import Kernel, Start, Step


class Price(NamedTuple):
    seconds: float
    nbytes: int


def _copies(line: str) -> int:
    return getattr(line, "copies", 1)


def _inputs(folded: Folded, shardings: Mapping[int, Sharding]) -> list[Tensor]:
    inputs = enumerate(folded.whole.inputs)
    return [Tensor(t.shape, t.dtype, shardings[i]) if i in shardings else t for i, t in inputs]


def _placed(folded: Folded, inputs: Sequence[Tensor]) -> Fusion:
    return rewrite(folded.fusion, inputs=[inputs[i] for i in folded.inputs])


def sketch(folded: Folded, shardings: Mapping[int, Sharding], rates: Rates) -> Price:
    """A quick guess, which only decides what is worth a plan. The bytes are the arguments'."""
    inputs = _inputs(folded, shardings)
    compute = links = 0.0
    for node in reshard(_placed(folded, inputs), rates).nodes:
        op, copies = node.op, _copies(node.line)
        if isinstance(op, Communicating) and op.source.mesh is not None:
            ranks = op.last_group
            nbytes = op.nbytes(node.inputs[0].dtype)
            links += copies * link_seconds(op.routine, ranks, nbytes, rates)
        elif op.kind is Kind.LIBRARY:
            shapes = [tensor.placed.largest_shape() for tensor in node.inputs]
            memory = sum(t.shard_bytes for t in node.inputs + node.outputs) / rates.memory_bytes
            compute += copies * max(arithmetic_seconds(node, shapes, rates), memory)
        elif op.kind is not Kind.VIEW and node.inputs:
            # Most of these fuse, and never reach memory.
            compute += copies * node.outputs[0].shard_bytes / rates.memory_bytes / 4
    seconds = max(compute, links) + min(compute, links) / 3
    return Price(seconds, sum(tensor.shard_bytes for tensor in inputs))


def estimate(
    folded: Folded,
    shardings: Mapping[int, Sharding],
    rank: int,
    target: Target,
    overlap: bool | int,
) -> Price:
    """Plans the folded program, and counts each step and each lasting buffer for all layers."""
    inputs = _inputs(folded, shardings)
    fusion = lower(_placed(folded, inputs), overlap)
    layouts = [Layout.dense(local_shape(tensor.placed, rank)) for tensor in fusion.inputs]
    plan = plan_rank(Program(fusion, (), folded.donations, overlap), rank, layouts, target)
    if len(folded.fusion.nodes) == len(folded.whole.nodes):
        return Price(plan.estimated_seconds, plan.peak_bytes)
    spans = [span for span in plan.timeline if not isinstance(span.step, Start)]
    more = sum((_step_copies(step) - 1) * (end - start) for step, start, end in spans)
    kept = set(folded.inputs)
    arguments = sum(t.shard_bytes for i, t in enumerate(inputs) if i not in kept)
    return Price(
        plan.estimated_seconds + more, plan.peak_bytes + arguments + _more_bytes(fusion, folded)
    )


def _step_copies(step: Step) -> float:
    """A kernel at a seam has nodes of two layers."""
    if not isinstance(step, Kernel):
        return _copies(step.line)
    nodes = [node for node in step.nodes if node.inputs] or step.nodes
    return sum(_copies(node.line) for node in nodes) / len(nodes)


def _more_bytes(fusion: Fusion, folded: Folded) -> int:
    """What the dropped layers add to the peak.

    Saved activations pile up in forward. Gradients and results pile up as backward frees those,
    so the peak has all of one kind or all of the other.
    """
    saved: dict[Tensor, int] = {}
    later: dict[Tensor, int] = {}
    for node in fusion.nodes:
        for tensor in map(viewed, node.inputs) if node.op.kind is not Kind.VIEW else ():
            if tensor.node and tensor.node.inputs:
                made, read = tensor.node.scope, node.scope
                if made.phase < read.phase:
                    saved[tensor] = _copies(tensor.node.line)
                elif made.derived and not read.derived:
                    later[tensor] = _copies(node.line)
    for i, copies in enumerate(folded.output_copies):
        if i not in folded.donations:
            later[viewed(fusion.outputs[i])] = copies
    return max(sum(t.shard_bytes * (n - 1) for t, n in pile.items()) for pile in (saved, later))
