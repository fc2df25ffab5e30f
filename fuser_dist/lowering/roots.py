"""Picks the nodes that are computed once for each element. All others are inlined into them."""

from collections.abc import Callable, Mapping

from fuser_dist.codegen.patterns import Pattern, compose, everywhere, operand_patterns
from fuser_dist.codegen.segment import Root
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ops.boundary import KernelEnd
from fuser_dist.ops.indexing import Scatter

_WORTH_SHARING = 32  # instructions: dearer values with several uses are computed once
_WORTH_A_TABLE = 10  # instructions: dearer values are computed before they are broadcast
_STRETCH = 16
_DEEPEST = 40
_DEAREST = 400
_MOST_LEAVES = 24


def find_roots(
    fusion: Fusion, is_generated: Callable[[Node], bool], places: Mapping[Tensor, object]
) -> dict[Node, Root]:
    uses: dict[Tensor, int] = {}
    widest: dict[Tensor, int] = {}  # the size of the largest pointwise consumer
    for node in reversed(fusion.nodes):
        result, kind = node.outputs[0] if node.outputs else None, node.op.kind
        for tensor in dict.fromkeys(node.inputs):
            count, size = 1, result.size if result and kind is Kind.POINTWISE else 0
            if result and kind is Kind.VIEW:
                count, size = uses.get(result, 1), widest.get(result, 0)
            uses[tensor] = uses.get(tensor, 0) + count
            widest[tensor] = max(widest.get(tensor, 0), size)

    roots: dict[Node, Root] = {}
    inline: dict[Tensor, tuple[int, int, frozenset[Tensor]]] = {}  # cost, depth, what it reads
    order = {node: i for i, node in enumerate(fusion.nodes)}
    for node in filter(is_generated, fusion.nodes):
        result = node.outputs[0]
        parts = [inline.get(t) or (0, 0, frozenset([t])) for t in dict.fromkeys(node.inputs)]
        cost = node.op.cost + sum(part[0] for part in parts)
        depth = 1 + max((part[1] for part in parts), default=0)
        leaves = frozenset[Tensor]().union(*(part[2] for part in parts))
        is_root = (
            result in places
            or isinstance(node.op, KernelEnd)
            or node.op.kind in (Kind.REDUCTION, Kind.CONSTRAINED)
            or depth > _DEEPEST
            or cost > _DEAREST
            or len(leaves) > _MOST_LEAVES
        )
        if not is_root and cost and node.op.kind is Kind.POINTWISE:
            shared = uses.get(result, 0) > 1 and (
                cost > _WORTH_SHARING or _reads_more(result, leaves)
            )
            stretched = cost > _WORTH_A_TABLE and widest.get(result, 0) >= _STRETCH * result.size
            is_root = shared or stretched
        if is_root:
            roots[node] = _root(node, inline, order)
        else:
            inline[result] = cost, depth, leaves
    return roots


def _reads_more(result: Tensor, leaves: frozenset[Tensor]) -> bool:
    """Whether computing a tensor again moves more bytes than reading it."""
    size = result.size
    large = [leaf for leaf in leaves if leaf.size * 2 > size]
    return sum(leaf.dtype.itemsize for leaf in large) > result.dtype.itemsize


def _root(node: Node, inline: Mapping[Tensor, object], order: Mapping[Node, int]) -> Root:
    stack: list[tuple[Tensor, Pattern | None]] = []

    def visit(consumer: Node, pattern: Pattern | None) -> None:
        for tensor, own in zip(consumer.inputs, operand_patterns(consumer.rule), strict=True):
            stack.append((tensor, compose(pattern, own)))

    if isinstance(node.op, Scatter):
        visit(node, None)
    elif node.op.kind in (Kind.REDUCTION, Kind.CONSTRAINED):
        stack.append((node.inputs[0], everywhere(node.inputs[0].size)))
    else:
        visit(node, everywhere(node.outputs[0].size))
    seen: set[tuple[Tensor, Pattern | None]] = set()
    inlined: set[Node] = set()
    reads: dict[Tensor, frozenset[Pattern | None]] = {}
    while stack:
        tensor, pattern = entry = stack.pop()
        if tensor.node is None or tensor not in inline:
            reads[tensor] = reads.get(tensor, frozenset()) | {pattern}
        elif entry not in seen:
            seen.add(entry)
            inlined.add(tensor.node)
            visit(tensor.node, pattern)
    return Root(node, tuple(sorted(inlined, key=order.__getitem__)), reads)
