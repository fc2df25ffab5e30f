"""What will fuse: the one model that all passes ask.

`role` says how a node takes part in kernels, and the segmenter starts from it. The global stage
runs before any rank has kernels, and before the order is fixed. So it goes by a `Forecast`, which
follows from the roles and the data flow alone.
"""

import itertools
from collections.abc import Sequence
from enum import Enum

from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Target
from fuser_dist.lowering.local.layouts import BARRIERS
from fuser_dist.lowering.local.libraries import expected_offer
from fuser_dist.lowering.local.offers import Surroundings
from fuser_dist.lowering.overlap.chunks import Stack

WORTH_FREEING = 1 << 16  # bytes
SMALL_PART = 16  # A slice this many times smaller is computed again, and is no reason to store.


class Role(Enum):
    FREE = "free"  # no work of its own: a view, a constant, or chunks that lie side by side
    INLINED = "inlined"  # computed by its readers, unless it has to lie in memory
    ROOT = "root"  # computed once for each element, in a generated kernel
    BARRIER = "barrier"  # a library call or a collective: nothing fuses across it


def role(node: Node) -> Role:
    op = node.op
    kind = op.kind
    if kind in BARRIERS:
        return Role.FREE if type(op) is Stack else Role.BARRIER
    if op.ends_kernel or kind is Kind.REDUCTION or kind is Kind.CONSTRAINED:
        return Role.ROOT
    return Role.INLINED if kind is Kind.POINTWISE and node.inputs else Role.FREE


def saves_memory(freed: int, taken: int, kept: int = 1) -> bool:
    """Whether a kernel frees much more than `kept` times what it takes, and so should not wait."""
    return freed - kept * taken >= max(WORTH_FREEING, taken / 2)


def viewed(tensor: Tensor) -> Tensor:
    """What a tensor is a view of."""
    while tensor.node and tensor.node.op.kind is Kind.VIEW:
        tensor = tensor.node.inputs[0]
    return tensor


def bytes_in_memory(tensor: Tensor) -> int:
    """The most that a rank stores for it. A broadcast counts as what it stretches."""
    own, node = tensor.shard_bytes, tensor.node
    if node is None or (node.inputs and node.op.kind is not Kind.VIEW):
        return own
    return min(own, sum(map(bytes_in_memory, node.inputs)))


class Forecast:
    """The steps that a global program is expected to become. Free nodes belong to none.

    A step is a library call with what it absorbs, a collective, or the generated nodes that are
    connected and follow the same barrier. Forward and each backward are apart.
    """

    def __init__(self, fusion: Fusion, target: Target) -> None:
        results = set(fusion.outputs)
        users: dict[Tensor, list[Node]] = {tensor: [] for tensor in fusion.inputs}  # in its phase
        for node in fusion.nodes:
            for tensor in node.inputs:
                if tensor.node and tensor.node.scope.phase != node.scope.phase:
                    results.add(tensor)
                else:
                    users[tensor].append(node)
            for tensor in node.outputs:
                users[tensor] = []
        self.fusion = fusion
        self.around = Surroundings(target, users, results)
        self.phases = [
            list(run) for _, run in itertools.groupby(fusion.nodes, lambda node: node.scope.phase)
        ]
        self.sources: dict[Node, list[Node]] = {}  # the working nodes of its phase that each reads
        self.step: dict[Node, Node] = {}  # each step is named by its first node
        for nodes in self.phases:
            self._group(self._working(nodes))

    def _working(self, nodes: Sequence[Node]) -> dict[Node, Role]:
        """The nodes that are not free. It notes their sources."""
        behind: dict[Node | None, list[Node]] = {}  # the working nodes that any node stands for
        working: dict[Node, Role] = {}
        for node in nodes:
            found: list[Node] = []
            for tensor in node.inputs:
                if more := behind.get(tensor.node):
                    found = list(dict.fromkeys(found + more)) if found else more
            if (own := role(node)) is Role.FREE:
                behind[node] = found
            else:
                self.sources[node], behind[node], working[node] = found, [node], own
        return working

    def _group(self, roles: dict[Node, Role]) -> None:
        step, sources = self.step, self.sources
        order = {node: i for i, node in enumerate(roles)}
        after: dict[Node, int] = {}  # the last barrier that a node needs, or is
        readers: dict[Node, list[Node]] = {node: [] for node in roles}
        for node, own in roles.items():
            if own is Role.BARRIER:
                offer = expected_offer(node, self.around)
                call, at = (offer.nodes, offer.at) if offer else ((node,), node)
                step |= dict.fromkeys(call, node)
                after |= dict.fromkeys(call, order[at])
            last = -1
            for source in sources[node]:
                readers[source].append(node)
                last = max(last, after[source])
            after.setdefault(node, last)

        generated = [node for node in roles if node not in step]
        for node in reversed(generated):  # what is inlined runs with its first reader
            inlined = roles[node] is Role.INLINED and self.around.results.isdisjoint(node.outputs)
            if inlined and readers[node] and step.keys().isdisjoint(readers[node]):
                after[node] = min(map(after.__getitem__, readers[node]))
        for first in generated:
            stack = [] if first in step else [first]
            while stack:
                node = stack.pop()
                if node not in step and after[node] == after[first]:
                    step[node] = first
                    stack += sources[node] + readers[node]

    def in_memory(self) -> set[Tensor]:
        """The tensors that are written to memory even if no later phase needs them."""
        stored = {*self.fusion.inputs, *map(viewed, self.fusion.outputs)}
        cheap: set[Node | None] = set()  # inlined from the inputs alone, so again for each reader
        for node, sources in self.sources.items():
            own = role(node)
            if own is Role.INLINED and cheap.issuperset(sources):
                cheap.add(node)
            if node.op.ends_kernel or self.step[node].op.kind in BARRIERS:
                stored.update(node.outputs)
            for tensor in map(viewed, node.inputs):
                if (source := tensor.node) is None or source.scope.phase != node.scope.phase:
                    continue
                if self.step.get(source) is not self.step[node]:
                    if own is Role.BARRIER or (source in self.step and source not in cheap):
                        stored.add(tensor)
                elif source.op.kind in BARRIERS:
                    stored.discard(tensor)  # a GEMM that adds its bias never writes the product
        return stored
