"""Follows one tensor axis through the factor rules, and picks the nodes to cut along it."""

from collections.abc import Iterable, Iterator

from fuser_dist.ir.factors import Dim, Dims, factors_of
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.lowering.local.layouts import BARRIERS
from fuser_dist.lowering.overlap.chunks import Chunk, repeats
from fuser_dist.lowering.spmd.moves import Collective, Narrow
from fuser_dist.ops.streamed import Streamed

Axes = tuple[int | None, ...]


def hand_mark(node: Node) -> Streamed | None:
    """The node's op, if it only marks a Stream axis that was set by hand."""
    return node.op if isinstance(node.op, Streamed) else None


def node_axes(node: Node, tensor: Tensor, axis: int) -> Axes | None:
    """Where that axis is in each operand and result, if the op treats its positions alike."""
    op, tensors = node.op, node.inputs + node.outputs
    if isinstance(op, Collective | Narrow):
        follows = not isinstance(op, Chunk) and op.source.mesh in (None, op.target.mesh)
        return (axis, axis) if follows else None
    if op.on_chunk(node.outputs[0].shape) is None:
        return None
    rule = node.rule
    every = rule.operands + rule.results
    dim = every[tensors.index(tensor)][axis]
    if len(dim.factors) != 1 or dim.factors[0] in rule.whole:
        return None
    if any(dim.factors[0] in factors_of(axes) and dim not in axes for axes in every):
        return None

    def position(axes: Dims, wanted: Dim) -> int | None:
        return axes.index(wanted) if wanted in axes else None

    return tuple(position(axes, dim) for axes in every)


class Stream:
    """All that one axis reaches. `axes` has it for each tensor, `followers` for each operand and
    result of the nodes that can work on any part of it, in any order."""

    def __init__(self, fusion: Fusion, start: Tensor, axis: int, period: int) -> None:
        self.fusion, self.period = fusion, period
        self.users = fusion.consumers()
        self.axes = {start: axis} if repeats(start.placed, axis, period) else {}
        self.followers: dict[Node, Axes] = {}
        stack, seen = list(self.axes), set[Node]()
        while stack:
            tensor = stack.pop()
            for node in (tensor.node, *self.users[tensor]):
                if node is not None and node not in seen:
                    seen.add(node)
                    stack += self._follow(node, tensor)

    def _follow(self, node: Node, tensor: Tensor) -> list[Tensor]:
        """Returns the tensors that `node` adds."""
        axes = node_axes(node, tensor, self.axes[tensor])
        if axes is None:
            return []
        added: dict[Tensor, int] = {}
        for other, axis in zip(node.inputs + node.outputs, axes, strict=True):
            if axis is None:
                continue
            known = self.axes[other] if other in self.axes else added.setdefault(other, axis)
            if known != axis or not repeats(other.placed, axis, self.period):
                return []
        self.followers[node] = axes
        self.axes |= added
        return list(added)

    def can_chunk(self, node: Node) -> bool:
        """A sum over the axis adds up its chunks' results, unless it is a GEMM."""
        if node not in self.followers:
            return False
        sums = node.op.kind is Kind.REDUCTION and node.rule.combine == "sum"
        return self.followers[node][-1] is not None or sums

    def nearest(self, nodes: Iterable[Node], kind: Kind) -> set[Node]:
        """The barriers of `kind` before and after `nodes`, with only generated kernels between."""
        found: set[Node] = set()
        for forward in (False, True):
            stack, seen = list(nodes), set[Node]()
            while stack:
                for node in self._neighbours(stack.pop(), forward):
                    if node.op.kind is kind:
                        found.add(node)
                    elif node.op.kind not in BARRIERS and node not in seen:
                        seen.add(node)
                        stack.append(node)
        return found

    def _neighbours(self, node: Node, forward: bool) -> Iterator[Node]:
        """The nodes of the same phase with which a node can share chunks."""
        for tensor in node.outputs if forward else node.inputs:
            for other in self.users[tensor] if forward else [tensor.node]:
                if other and other.scope.phase == node.scope.phase and self.can_chunk(other):
                    producer, user = (node, other) if forward else (other, node)
                    if self.followers[producer][-1] is not None and self.takes_chunks(user, tensor):
                        yield other

    def takes_chunks(self, node: Node, tensor: Tensor) -> bool:
        return self.followers[node][node.inputs.index(tensor)] is not None

    def region(self, seeds: set[Node]) -> set[Node]:
        """`seeds`, the generated kernels after them, and what those would inline."""
        chunked = set(seeds)
        for node in self.fusion.nodes:
            if node in chunked:
                after = self._neighbours(node, True)
                chunked.update(other for other in after if other.op.kind not in BARRIERS)
        results = set(self.fusion.outputs)
        for node in reversed(self.fusion.nodes):
            if node.op.kind is Kind.VIEW and node in chunked and node not in seeds:
                if chunked.isdisjoint(self.users[node.outputs[0]]):
                    chunked.remove(node)
            elif node.op.kind in (Kind.VIEW, Kind.POINTWISE) and self.can_chunk(node):
                users = set(self.users[node.outputs[0]])
                inlined = all(u in chunked and u.op.kind not in BARRIERS for u in users)
                if inlined and users == set(self._neighbours(node, True)):
                    chunked.update([] if node.outputs[0] in results else [node])
        return chunked
