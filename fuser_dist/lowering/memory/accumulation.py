"""Uses up large temporaries when they appear, and not when the program gets round to them.

Fusion would compute `a + b + c + ...` in one kernel, and so keep every term until the last is
there. This pass works on the global program. It moves each addition up to its operands, and ends
a kernel after every few, which then overwrites the running total. The same goes for any generated
op whose result is smaller than what it frees.
"""

import itertools
from collections.abc import Mapping, Sequence, Set

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.ir.fusion import Fusion, Rewriter
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.lowering.fusing import (
    WORTH_FREEING,
    Role,
    bytes_in_memory,
    role,
    saves_memory,
    viewed,
)
from fuser_dist.ops.boundary import KernelEnd

_TERMS_KEPT = 2  # that may wait for a later term of their phase, so that q + k + v is one kernel
_MOST_ROUNDINGS = 4  # of a running total in half precision; then it goes on in float32


def accumulate(fusion: Fusion, late: Set[int] = frozenset()) -> Fusion:
    """The inputs at the positions `late` are cotangents, which are not there from the start."""
    if not any(role(node) is Role.BARRIER for node in fusion.nodes):
        return fusion
    return _with_kernel_ends(_moved_up(fusion, {fusion.inputs[i] for i in late}))


class _Expressions:
    """Follows the expressions that fusion would inline, and the temporaries that each keeps alive.

    `held` has their bytes for each tensor that is inlined into its one reader.
    """

    def __init__(self, fusion: Fusion) -> None:
        self.users, self.results = fusion.consumers(), set(fusion.outputs)
        self.roles = [role(node) for node in fusion.nodes]
        # How many barriers there are up to each node.
        self.epochs = list(itertools.accumulate(own is Role.BARRIER for own in self.roles))
        self.held: dict[Tensor, int] = {}

    def freed_by(self, node: Node, own: Role) -> int:
        """The bytes that a generated node frees, with all that is inlined into it."""
        freed, result = 0, node.outputs[0]
        for tensor in dict.fromkeys(node.inputs):
            users = self.users[tensor]
            if tensor in self.held:
                freed += self.held[tensor]
            elif users[-1] is node and viewed(tensor).node and tensor not in self.results:
                # The other views of a tensor may still need the rest of it.
                shared = own is Role.FREE and users[0] is not node
                freed += min(bytes_in_memory(t) for t in (tensor, *[result] * shared))
        users = self.users[result]
        if own is not Role.ROOT and users and users[0] is users[-1] and result not in self.results:
            self.held[result] = freed
        return freed


def _generates(node: Node, own: Role) -> bool:
    return own is not Role.BARRIER and node.op.kind is not Kind.LIBRARY


def _moved_up(fusion: Fusion, late: Set[Tensor]) -> Fusion:
    """An expression that frees memory follows the last node that it has to wait for."""
    nodes, expressions = fusion.nodes, _Expressions(fusion)
    after = {node: i for i, node in enumerate(nodes)}  # the position that each node follows
    ready: dict[Tensor, int] = {}  # from when on a tensor is there, or could be if it moved
    last_read: dict[Tensor, Node] = {}  # of each large temporary, so far
    moved: set[Node] = set()
    for i, (node, own) in enumerate(zip(nodes, expressions.roles, strict=True)):
        start = i
        if _generates(node, own) and late.isdisjoint(node.inputs):
            waits = [ready.get(tensor, 0) for tensor in node.inputs]
            waits += [after[last_read[t]] for t in node.inputs if t in last_read]
            start, freed = max(waits, default=0), expressions.freed_by(node, own)
            if expressions.epochs[start] < expressions.epochs[i] and freed >= WORTH_FREEING:
                if saves_memory(freed, sum(t.shard_bytes for t in node.outputs)):
                    stack = [node]
                    while stack:
                        moved.add(part := stack.pop())
                        after[part] = start
                        stack += [t.node for t in part.inputs if t.node and after[t.node] > start]
        for tensor in node.outputs:
            movable = tensor in expressions.held or tensor.nbytes < WORTH_FREEING
            ready[tensor] = start if movable else after[node]
        last_read |= {t: node for t in node.inputs if t.node and t.nbytes >= WORTH_FREEING}
    if not moved:
        return fusion
    with Rewriter(fusion) as rewriter:
        for node in sorted(nodes, key=after.__getitem__):
            rewriter.stand_at(node)
            if node in moved:
                rewriter.scope = node.scope._replace(phase=nodes[after[node]].scope.phase)
            rewriter.define(node.outputs, rewriter.copy(node, rewriter.operands(node)))
    return rewriter.result()


def _with_kernel_ends(fusion: Fusion) -> Fusion:
    """Stores an inlined result whose operands would otherwise stay alive across a barrier."""
    expressions = _Expressions(fusion)
    epochs = dict(zip(fusion.nodes, expressions.epochs, strict=True))
    ends: dict[Node, bool] = {}  # whether each is kept in float32
    roundings: dict[Tensor, int] = {}  # how often a running total has been stored
    for node, own in zip(fusion.nodes, expressions.roles, strict=True):
        if not _generates(node, own):
            continue
        result, freed = node.outputs[0], expressions.freed_by(node, own)
        if own is not Role.INLINED or result not in expressions.held:
            continue
        roundings[result] = max(roundings.get(tensor, 0) for tensor in node.inputs)
        reader = expressions.users[result][0]
        if freed < WORTH_FREEING or epochs[reader] == epochs[node]:
            continue
        kept = _TERMS_KEPT if reader.scope.phase == node.scope.phase else 1
        if saves_memory(freed, result.shard_bytes, kept) and role(reader) is not Role.BARRIER:
            expressions.held[result] = result.shard_bytes
            roundings[result] += 1
            often = result.dtype in HALVES and roundings[result] > _MOST_ROUNDINGS
            ends[node] = often and _adds(node) and _adds(reader)
    return _ended(fusion, ends) if ends else fusion


def _adds(node: Node) -> bool:
    return len(node.op.linear_in(node)) == 2 and node.op.in_float32() is not node.op


def _ended(fusion: Fusion, ends: Mapping[Node, bool]) -> Fusion:
    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node not in ends:
            return None
        shardings = [node.outputs[0].placed]
        op = node.op.in_float32() if ends[node] else node.op
        return rewriter.emit(
            KernelEnd(), *rewriter.emit(op, *inputs, shardings=shardings), shardings=shardings
        )

    rewriter = Rewriter(fusion)
    return rewriter.run(visit)
