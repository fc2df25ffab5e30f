"""Picks the nodes that are computed once for each element. All others are inlined into them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from fuser_dist.codegen.patterns import Pattern, compose, everywhere, operand_patterns
from fuser_dist.codegen.segment import Root
from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.lowering.fusing import SMALL_PART, Role, role
from fuser_dist.plan.buffers import Place

_WORTH_SHARING = 32  # instructions: dearer values with several uses are computed once
_WORTH_A_KERNEL = 48  # instructions that may be repeated to save one
_WORTH_A_TABLE = 10  # instructions: dearer values are computed before they are broadcast
_STRETCH = 16
_CACHED = 1 << 20  # bytes: a smaller table is cheap to look up again
_DEEPEST = 40
_DEAREST = 400
_MOST_LEAVES = 24
_MOST_DIGITS = 4096


class _Expression(NamedTuple):
    """The measures of a node with all that is inlined into it."""

    cost: int
    depth: int
    digits: int  # in an address, at worst: a reshape repeats its index for each axis
    leaves: frozenset[Tensor]  # what it reads
    is_scattered: bool = False  # whether neighbouring elements look up unrelated addresses

    @property
    def is_too_large(self) -> bool:
        return (
            self.cost > _DEAREST
            or self.depth > _DEEPEST
            or self.digits > _MOST_DIGITS
            or len(self.leaves) > _MOST_LEAVES
        )


def find_roots(
    fusion: Fusion, is_generated: Callable[[Node], bool], places: Mapping[Tensor, Place]
) -> dict[Node, Root]:
    uses: dict[Tensor, int] = {}
    widest: dict[Tensor, int] = {}  # the size of the largest pointwise consumer
    readers: dict[Tensor, Node | None] = {}  # the one node that reads it, past views
    for node in reversed(fusion.nodes):
        result, kind = node.outputs[0] if node.outputs else None, node.op.kind
        for tensor in dict.fromkeys(node.inputs):
            count, size = 1, result.size if result and kind is Kind.POINTWISE else 0
            reader: Node | None = node
            if result and kind is Kind.VIEW:
                reader = None if result in places else readers.get(result)
                count, size = uses.get(result, 1), widest.get(result, 0)
                count *= max(result.size, size) * SMALL_PART > tensor.size
            elif result and node.op.casts and result.nbytes > tensor.nbytes:
                size = max(size, widest.get(result, 0))  # a table should have the narrower type
            readers[tensor] = reader if readers.get(tensor, reader) is reader else None
            size = _STRETCH * tensor.size if node.op.rereads else size
            uses[tensor] = uses.get(tensor, 0) + count
            widest[tensor] = max(widest.get(tensor, 0), size)

    roots: dict[Node, Root] = {}
    inline: dict[Tensor, _Expression] = {}
    order = {node: i for i, node in enumerate(fusion.nodes)}
    contiguous = {tensor: place.layout.contiguous_axis for tensor, place in places.items()}
    for node in filter(is_generated, fusion.nodes):
        result, own = node.outputs[0], _expression(node, inline)
        axis = _contiguous_axis(node, contiguous)
        contiguous.setdefault(result, axis)
        is_root = result in places or role(node) is Role.ROOT or own.is_too_large
        is_root |= _narrows_a_scan(node)
        if not is_root and own.cost and node.op.kind is Kind.POINTWISE:
            shared = _is_worth_sharing(result, own, uses.get(result, 0), readers.get(result))
            broadcast = widest.get(result, 0) >= _STRETCH * result.size
            is_root = shared or (broadcast and _is_worth_a_table(result, own, roots))
        if is_root:
            across = node.op.kind is Kind.REDUCTION and axis is not None and result.shape[axis] > 1
            roots[node] = _root(node, inline, order)._replace(reads_across=across)
        else:
            inline[result] = own
    return roots


def _contiguous_axis(node: Node, known: Mapping[Tensor, int | None]) -> int | None:
    """The result's axis along which its operands lie in memory, as far as that is known."""
    for tensor in node.inputs:
        if (axis := known.get(tensor)) is not None and has_axes_of(node, tensor):
            return order.index(axis) if (order := node.op.permutation) else axis
    return None


def has_axes_of(node: Node, operand: Tensor) -> bool:
    """Whether an operand has the result's axes, in any order, and is not much smaller."""
    result = node.outputs[0]
    if node.op.keeps_order:
        return operand.shape == result.shape
    return len(operand.shape) == len(result.shape) and 2 * operand.size > result.size


def _expression(node: Node, inline: Mapping[Tensor, _Expression]) -> _Expression:
    # Each part of a concatenation is a branch, nested in the next one's, with an index of its own.
    branches = node.op.branches
    operands = node.inputs if branches else dict.fromkeys(node.inputs)
    parts = [inline.get(t) or _Expression(0, 0, 1, frozenset([t])) for t in operands]
    digits = max((part.digits for part in parts), default=1)
    if node.op.keeps_order:
        before, after = ([n for n in t.shape if n > 1] for t in (node.inputs[0], *node.outputs))
        digits *= len(before) if before != after else 1
    return _Expression(
        node.op.cost + sum(part.cost for part in parts),
        (len(parts) if branches else 1) + max((part.depth for part in parts), default=0),
        digits,
        frozenset[Tensor]().union(*(part.leaves for part in parts)),
        any(part.is_scattered for part in parts) or _looks_up_elements(node),
    )


def _looks_up_elements(node: Node) -> bool:
    """Each such read takes a memory sector of its own. A look-up of whole rows does not."""
    if not node.op.looks_up or node.inputs[0].nbytes <= _CACHED:
        return False
    return any(index.shape[-1:] > (1,) for index in node.inputs[1:])


def _is_worth_sharing(result: Tensor, own: _Expression, uses: int, reader: Node | None) -> bool:
    """If one node has all the uses, as in `y[1:] - y[:-1]`, its reads meet in the cache, and
    sharing would take another kernel."""
    if uses < 2 or own.is_scattered:
        return uses > 1
    if reader and reader.op.kind is Kind.POINTWISE:
        return own.cost > max(_WORTH_SHARING, _WORTH_A_KERNEL // (uses - 1))
    return own.cost > _WORTH_SHARING or _reads_more(result, own.leaves)


def _is_worth_a_table(result: Tensor, own: _Expression, roots: Mapping[Node, Root]) -> bool:
    """A dear value is, and so is the end of a norm: the kernel that finds its totals stores it."""
    return own.cost > _WORTH_A_TABLE or any(
        source.op is not None and source.op.kind is Kind.REDUCTION
        for total in own.leaves
        if total.node and total.node in roots and total.size * _STRETCH <= result.size
        for source in (total, *roots[total.node].reads)
    )


def _narrows_a_scan(node: Node) -> bool:
    """Inlined, it would make the scan's kernel store its wide sums."""
    if not node.op.casts or (scan := node.inputs[0].op) is None:
        return False
    return scan.scans and not scan.ends_kernel and node.outputs[0].nbytes < node.inputs[0].nbytes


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

    if node.op.scatters:
        visit(node, None)
    elif node.op.kind in (Kind.REDUCTION, Kind.CONSTRAINED):
        stack += [(tensor, None) for tensor in node.inputs[1:]]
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
