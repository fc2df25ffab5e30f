"""Moves sums across ranks out of a loop: the mean of an all-reduce is the all-reduce of the mean.

A replicated weight's gradient thus accumulates as each rank's own partial sum, and is reduced once.
The reduce-scatter of a `Stored` weight's gradient stays inside, since it makes the accumulator
smaller.
"""

from fuser_dist.ir.dtypes import FLOATS, HALVES, compute_dtype
from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.lowering.microbatches.marks import LoopResult, Mean, has_loops, loops_of, varies
from fuser_dist.lowering.spmd.moves import Move
from fuser_dist.ops.pointwise import Cast


def take_means_early(fusion: Fusion) -> Fusion:
    return _behind_operands(_Mover(fusion).moved()) if has_loops(fusion) else fusion


class _Mover(Rewriter):
    def __init__(self, fusion: Fusion) -> None:
        super().__init__(fusion)
        self.inside = loops_of(fusion)
        self.leaving = self._leaving()

    def moved(self) -> Fusion:
        with self:
            for node in self.old.nodes:
                if isinstance(node.op, Mean):
                    self.define(node.outputs, [self._mean(node)])
                elif node not in self.leaving:
                    self.visit(node)
        return self.result()

    def _leaving(self) -> set[Node | None]:
        """The linear nodes from a collective to the `Mean` that alone reads them."""
        users, linear = self.old.consumers(), set[Node]()
        for node in reversed(self.old.nodes):
            own = users[node.outputs[0]] if node in self.inside else []
            ends = len(own) == 1 and (isinstance(own[0].op, Mean) or own[0] in linear)
            if ends and self._commutes(node):
                linear.add(node)
        leaving: set[Node | None] = set()
        for node in self.old.nodes:
            follows = any(tensor.node in leaving for tensor in node.inputs)
            if node in linear and (follows or node.op.kind is Kind.COLLECTIVE):
                leaving.add(node)
        return leaving

    def _commutes(self, node: Node) -> bool:
        """Whether the mean may be taken before `node`, with accumulators that are no larger."""
        varying = [i for i, tensor in enumerate(node.inputs) if varies(tensor, self.inside)]
        linear = (0,) if isinstance(node.op, Move) or node.op.casts else node.op.linear_in(node)
        if node.op.scatters and node.rule.combine == "sum":  # as for an embedding of positions
            linear = tuple(i for i, tensor in enumerate(node.inputs) if tensor.dtype in FLOATS)
        if not varying or not set(varying) <= set(linear) or len(node.outputs) > 1:
            return False
        return all(
            t.dtype in FLOATS
            and t.dtype.itemsize > 1
            and t.placed.combine == "sum"
            and _elements(t) <= _elements(node.outputs[0])
            for t in (*(node.inputs[i] for i in varying), *node.outputs)
        )

    def _mean(self, mean: Node) -> Tensor:
        """Emits the means of what the leaving nodes before `mean` read, then those nodes."""
        order, stack = [], [mean.inputs[0]]
        while stack:
            order.append(tensor := stack.pop())
            stack += tensor.node.inputs if tensor.node and tensor.node in self.leaving else ()
        means: dict[Tensor, Tensor] = {}
        for tensor in reversed(order):
            self.stand_at(mean)
            if tensor.node and tensor.node in self.leaving:
                self.line, op = tensor.node.line, tensor.node.op
                op = op.in_float32() if tensor.dtype in HALVES else op
                op = Cast(compute_dtype(tensor.dtype)) if op.casts else op
                operands = [means[operand] for operand in tensor.node.inputs]
            elif varies(tensor, self.inside):
                op, operands = mean.op, [self.new[tensor], self.new[mean.inputs[1]]]
            else:  # it is its own mean
                op, operands = Cast(compute_dtype(tensor.dtype)), [self.new[tensor]]
            if op != Cast(operands[0].dtype):
                operands = list(self.emit(op, *operands, shardings=[tensor.sharding]))
            means[tensor] = operands[0]
        return means[mean.inputs[0]]


def _elements(tensor: Tensor) -> int:
    return tensor.shard_bytes // tensor.dtype.itemsize


def _behind_operands(fusion: Fusion) -> Fusion:
    """Puts each result of a loop right behind its operand, which can then be freed."""
    inside = loops_of(fusion)
    followers: dict[Node | None, list[Node]] = {}
    for node in fusion.nodes:
        if isinstance(node.op, LoopResult) and varies(node.inputs[0], inside):
            followers.setdefault(node.inputs[0].node, []).append(node)
    early = {node for nodes in followers.values() for node in nodes}
    with Rewriter(fusion) as rewriter:
        for node in fusion.nodes:
            if node not in early:
                rewriter.visit(node)
            for result in followers.get(node, ()):
                rewriter.scope = node.scope._replace(region=0)  # no checkpoint may repeat it
                rewriter.define(result.outputs, rewriter.copy(result, rewriter.operands(result)))
    return rewriter.result()
