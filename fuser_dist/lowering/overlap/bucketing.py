"""Picks the small collectives that share a `Bucket`, and moves them next to each other."""

from collections.abc import Iterator, Mapping, Sequence

from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.fusing import bytes_in_memory
from fuser_dist.lowering.local.layouts import BARRIERS
from fuser_dist.lowering.overlap.buckets import Bucket
from fuser_dist.lowering.overlap.chunks import Chunk
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.lowering.spmd.routed import RoutedCollective

_FULL = 8  # times the size of the largest member
_MOST_HELD = 1 << 25  # bytes of temporaries that stay alive while their readers wait for a bucket

Members = Mapping[Node, Communicating]


def bucket(fusion: Fusion, rates: Rates) -> Fusion:
    """A collective is small if its bytes take less time than starting it does.

    One that a library call waits for is *urgent*. Those share buckets only with each other, so
    that they do not cut short the buckets of gradients.
    """
    small = rates.link_seconds * rates.link_bytes / 2
    for urgent in (False, True):
        members = _members(fusion, small, urgent)
        if len(members) > 1:
            nodes = _prefetched(fusion.nodes, members, _FULL * small, small)
            groups = list(_grouped(nodes, members, _FULL * small))
            fusion = _rewritten(fusion, groups, members) if len(groups) < len(nodes) else fusion
    return fusion


def _members(fusion: Fusion, small: float, urgent: bool) -> Members:
    found = {
        node: op
        for node in fusion.nodes
        if isinstance(op := node.op, Communicating)
        and not isinstance(op, Bucket | Chunk | RoutedCollective)
        and op.nbytes(node.inputs[0].dtype) <= small
        and not (urgent and op.source.mesh != op.target.mesh)  # it would stall a pipeline's stages
    }
    awaited: set[Node | None] = set()
    for node in reversed(fusion.nodes) if len(found) > 1 else ():
        if node.op.kind is Kind.LIBRARY or node in awaited:
            phase = node.scope.phase
            awaited.update([t.node for t in node.inputs if t.node and t.node.scope.phase == phase])
    return {node: op for node, op in found.items() if (node in awaited) == urgent}


def _prefetched(nodes: Sequence[Node], members: Members, full: float, small: float) -> list[Node]:
    """Moves up the members that need nothing of their phase, such as gathers of stored biases."""
    position = {node: i for i, node in enumerate(nodes)}
    cheap: set[Node] = set()  # small, and made from what was there before its phase
    first, nbytes = nodes[0], full
    for node in nodes:
        phase = node.scope.phase
        if any(t.node and t.node.scope.phase == phase and t.node not in cheap for t in node.inputs):
            continue
        if node in members:
            if nbytes >= full or first.scope.phase != phase:
                first, nbytes = node, 0
            nbytes += members[node].nbytes(node.inputs[0].dtype)
            stack = [node]
            while stack:
                position[part := stack.pop()] = position[first]
                stack += [
                    t.node for t in part.inputs if t.node and position[t.node] > position[part]
                ]
        elif node.op.kind in (Kind.VIEW, Kind.POINTWISE) and node.outputs[0].shard_bytes <= small:
            cheap.add(node)
    return sorted(nodes, key=position.__getitem__)


class _Window:
    """The nodes from one member on, until its bucket must close.

    A tensor's *round* counts the members that it has to wait for, one after the other. The nodes
    run round by round, and each round ends with its buckets.
    """

    def __init__(self, members: Members) -> None:
        self.members = members
        self.nodes: dict[Node, int] = {}  # each with its round
        self.rounds: dict[Tensor, int] = {}
        self.kept: set[Tensor] = set()  # those that are read in a later round than their own
        self.sent = self.held = 0  # the bytes of the members, and of `kept`

    def round_of(self, node: Node) -> int:
        return max([self.rounds.get(tensor, 0) for tensor in node.inputs], default=0)

    def add(self, node: Node) -> None:
        self.nodes[node] = own = self.round_of(node)
        for tensor in node.inputs if own else ():
            if self.rounds.get(tensor, own) < own and tensor not in self.kept:
                self.kept.add(tensor)
                self.held += bytes_in_memory(tensor)
        self.rounds.update(dict.fromkeys(node.outputs, own + (node in self.members)))
        if node in self.members:
            self.sent += self.members[node].nbytes(node.inputs[0].dtype)

    def groups(self) -> list[list[Node]]:
        """If no two members can share, the nodes keep their order."""
        found: dict[object, list[Node]] = {}
        for node, own in self.nodes.items():
            op = self.members.get(node)
            found.setdefault((own, _kind(node, op)) if op else node, []).append(node)
        if len(found) == len(self.nodes):
            return list(found.values())
        return sorted(found.values(), key=lambda g: (self.nodes[g[0]], g[0] in self.members))


def _kind(node: Node, op: Communicating) -> object:
    """Members with the same can share a call."""
    combine = op.source.combine if op.source.pending != op.target.pending else None
    return op.routine, op.source.mesh, op.target.mesh, op.mesh_axes, combine, node.inputs[0].dtype


def _grouped(nodes: Sequence[Node], members: Members, full: float) -> Iterator[list[Node]]:
    """The nodes in their new order, with the members of each bucket in one list."""
    window, phase = None, 0
    for node in nodes:
        if window and (
            node.scope.phase != phase
            or window.sent > full
            or window.held > _MOST_HELD
            or (node.op.kind in BARRIERS and node not in members and window.round_of(node))
        ):
            yield from window.groups()
            window = None
        phase = node.scope.phase
        if window or node in members:
            window = window or _Window(members)
            window.add(node)
        else:
            yield [node]
    yield from window.groups() if window else ()


def _rewritten(fusion: Fusion, groups: Sequence[Sequence[Node]], members: Members) -> Fusion:
    with Rewriter(fusion) as rewriter:
        for nodes in groups:
            if len(nodes) == 1:
                rewriter.visit(nodes[0])
                continue
            rewriter.stand_at(nodes[-1])
            first = members[nodes[0]]
            op = Bucket(
                *(first.source, first.target, first.routine, first.mesh_axes),
                tuple(members[node] for node in nodes),
                cause=f"a bucket of {len(nodes)} small ones, the first because {first.cause}",
            )
            results = [node.outputs[0] for node in nodes]
            operands = [rewriter.new[node.inputs[0]] for node in nodes]
            made = rewriter.emit(op, *operands, shardings=[tensor.sharding for tensor in results])
            rewriter.define(results, made)
    return rewriter.result()
