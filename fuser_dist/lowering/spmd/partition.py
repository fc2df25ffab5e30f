"""Chooses what forward saves for backward, by a minimum cut on bytes. The rest is recomputed."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.sparse import csgraph, csr_array

from fuser_dist.ir.fusion import Fusion, Rewriter, live_nodes, rewrite
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Target
from fuser_dist.lowering.fusing import Forecast, viewed
from fuser_dist.lowering.local.layouts import BARRIERS
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.ops.autodiff import CheckpointEnd

_UNCUTTABLE = 1 << 30  # SciPy's capacities are 32-bit
_LARGEST_PRICE = 1 << 20
_LONGEST_CHAIN = 2  # of tensors that forward stores, each of which backward makes from the last


def partition(fusion: Fusion) -> Fusion:
    """Each backward phase gets copies of what it recomputes, just before their first use."""
    phases: dict[int, list[Node]] = {}
    for node in fusion.nodes:
        phases.setdefault(node.scope.phase, []).append(node)
    if len(phases) < 2:
        return fusion
    stored = Forecast(fusion, Target()).in_memory()
    # What is never computed again: it must keep its bits, it lies far down a chain, or an earlier
    # phase has saved it.
    fixed = {viewed(node.inputs[0]) for node in fusion.nodes if node.op.needs_same_bits}
    fixed |= _down_a_chain(fusion, stored)
    order = {node: i for i, node in enumerate(fusion.nodes)}
    with Rewriter(fusion) as rewriter:
        for phase, nodes in sorted(phases.items()):
            recomputed = _recomputed(nodes, stored, fixed)
            read = [t for node in (*nodes, *recomputed) for t in node.inputs]
            fixed.update(
                t
                for t in read
                if t.node and t.node.scope.phase < phase and t.node not in recomputed
            )
            originals = {t: rewriter.new[t] for node in recomputed for t in node.outputs}
            for node in nodes:
                for early in sorted(_ancestors(node.inputs, recomputed), key=order.__getitem__):
                    recomputed.remove(early)
                    rewriter.stand_at(early)
                    rewriter.scope = early.scope._replace(phase=phase, region=0)
                    rewriter.define(early.outputs, rewriter.copy(early, rewriter.operands(early)))
                rewriter.visit(node)
            rewriter.new |= originals  # the copies serve their own phase only
    return rewriter.result()


def split(fusion: Fusion, results: int, phase: int) -> tuple[Fusion, Fusion, list[int]]:
    """Forward, which gives the first `results` outputs and then what it saves; and backward.

    Backward takes what was saved, then the inputs at the returned positions.
    """
    late = [node for node in fusion.nodes if node.scope.phase >= phase]
    read = [t for node in late for t in node.inputs] + list(fusion.outputs[results:])
    saved = [t for t in dict.fromkeys(read) if t.node and t.node.scope.phase < phase]
    outputs = (*fusion.outputs[:results], *saved)
    forward = Fusion(fusion.inputs, live_nodes(fusion.nodes, outputs), outputs)

    needed = set(read)
    used = [i for i, tensor in enumerate(fusion.inputs) if tensor in needed]
    taken = (*saved, *(fusion.inputs[i] for i in used))
    backward = Fusion(taken, tuple(late), fusion.outputs[results:])
    inputs = [Tensor(tensor.shape, tensor.dtype, tensor.sharding) for tensor in taken]
    return forward, rewrite(backward, inputs=inputs), used


def _ancestors(tensors: Iterable[Tensor], within: set[Node]) -> set[Node]:
    found: set[Node] = set()
    stack = list(tensors)
    while stack:
        tensor = stack.pop()
        if tensor.node in within and tensor.node not in found:
            found.add(tensor.node)
            stack += tensor.node.inputs
    return found


def _ends_checkpoint(tensor: Tensor) -> bool:
    """Whether it is a result of an outermost checkpoint, which backward may keep."""
    node = tensor.node
    return node is not None and isinstance(node.op, CheckpointEnd) and not node.scope.region


def _must_recompute(node: Node) -> bool:
    op = node.op
    gathers_stored = (
        isinstance(op, Communicating) and op.source.has_stored and not op.target.has_stored
    )
    return gathers_stored or node.scope.region != 0


def _down_a_chain(fusion: Fusion, stored: set[Tensor]) -> set[Tensor]:
    """The stored tensors that follow from several others by pointwise ops alone.

    A residual stream is such a chain. Backward needs its last link first, so one kernel would make
    the links of all layers again, and store them.
    """
    links: dict[Tensor, int] = {}
    for node in fusion.nodes:
        if node.op.kind in (Kind.VIEW, Kind.POINTWISE) and not _must_recompute(node):
            before = max([links.get(tensor, 0) for tensor in node.inputs], default=0)
            links.update({tensor: before + (tensor in stored) for tensor in node.outputs})
    return {t for t, count in links.items() if count > _LONGEST_CHAIN and t in stored}


def _recomputed(late: Sequence[Node], stored: set[Tensor], fixed: set[Tensor]) -> set[Node]:
    """The earlier nodes that the phase `late` runs again."""
    phase = late[0].scope.phase
    needed = list(
        dict.fromkeys(t for n in late for t in n.inputs if t.node and t.node.scope.phase < phase)
    )
    # If a library of this phase reads a tensor that is in memory already, recomputing the tensor
    # would only write it a second time.
    kept = {viewed(t) for node in late if node.op.kind in BARRIERS for t in node.inputs} & stored

    def may_recompute(tensor: Tensor) -> bool:
        node = tensor.node
        if node is None or _must_recompute(node):
            return node is not None
        return node.op.kind in (Kind.VIEW, Kind.POINTWISE) and (
            (tensor not in kept and tensor not in fixed) or not node.inputs
        )

    def price(tensor: Tensor) -> int | None:
        node = tensor.node
        if _ends_checkpoint(tensor):
            return tensor.nbytes
        if node and (_must_recompute(node) or node.op.kind is Kind.VIEW):
            return None
        return tensor.nbytes * (1 if tensor in stored else 2)  # it is written as well as read

    # A tensor is the edge from vertex 2i to 2i + 1; vertex 0 is the source and 1 the sink.
    number = {tensor: i for i, tensor in enumerate(needed, 1)}
    tensors = list(needed)
    edges = [(2 * i + 1, 1) for i in number.values()]
    for tensor in tensors:
        if tensor.node is None or _ends_checkpoint(tensor) or not may_recompute(tensor):
            edges.append((0, 2 * number[tensor]))
            continue
        for operand in dict.fromkeys(tensor.node.inputs):
            if operand not in number:
                tensors.append(operand)
                number[operand] = len(tensors)
            edges.append((2 * number[operand] + 1, 2 * number[tensor]))
    if not tensors:
        return set()
    prices = [price(tensor) for tensor in tensors]
    unit = max(p or 0 for p in prices) // _LARGEST_PRICE + 1
    capacities = [_UNCUTTABLE] * len(edges) + [
        _UNCUTTABLE if p is None else p // unit + 1 for p in prices
    ]
    edges += [(2 * i, 2 * i + 1) for i in number.values()]
    size = 2 * len(tensors) + 2
    graph = csr_array((np.array(capacities, np.int32), np.array(edges, np.int32).T), (size, size))
    spare = (graph - csgraph.maximum_flow(graph, 0, 1).flow) > 0
    # Of equal cuts take the one nearest to backward, which recomputes least.
    behind = set(csgraph.breadth_first_order(spare.T, 1, return_predecessors=False).tolist())
    return {tensor.node for tensor, i in number.items() if tensor.node and 2 * i in behind}
