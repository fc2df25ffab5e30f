"""Which scheduler takes a group of roots as one kernel, or why none does."""

from collections.abc import Sequence

from fuser_dist.codegen.patterns import Pattern, coalesce, complement, everywhere, size_of
from fuser_dist.codegen.segment import Frame, Level, Root
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.recipes import Recipe
from fuser_dist.ir.target import Target
from fuser_dist.ops.sorting import LONGEST_HELD

MOST_ROOTS = 32
MOST_NODES = 600
MOST_READS = 64  # a kernel's arguments must fit 4 KB
# Running sums over rows stay in registers: this many fit one block.
COLUMN_SUMS_PER_BLOCK = 40 * 1024
# Up to here a block or a cluster walks a row fast enough, even if there are few rows.
LONG_ROW = 256 * 1024
LONG_STRIDED_ROW = 2048  # for each block of a cluster


class Refusal(Exception):
    """Why a group is not one kernel, or why a schedule cannot be lowered."""


def accept(roots: Sequence[Root], target: Target) -> tuple[str, Frame]:
    """The scheduler's name and the frame, for roots in order. A single root is never refused."""
    if len(roots) > 1 and (
        len(roots) > MOST_ROOTS
        or sum(len(root.inlined) for root in roots) > MOST_NODES
        or len({tensor for root in roots for tensor in root.reads}) > MOST_READS
    ):
        raise Refusal("the kernel would be too large")
    name, frame = _accept(roots, target)
    for root in roots:
        if recipe := root.node.op.hand_schedule:
            _check_hand_schedule(root, recipe, roots, frame)
    return name, frame


def _check_hand_schedule(own: Root, recipe: Recipe, roots: Sequence[Root], frame: Frame) -> None:
    """The other roots must run over the axes that the hand schedule of `own` speaks of."""
    for root in roots:
        shape, axes = root.node.op.iteration(root.node)
        kept = tuple(n for i, n in enumerate(shape) if i not in axes)
        is_its_reduction = (kept, axes) == (own.node.outputs[0].shape, recipe.reduced_axes)
        fits = not axes or (root.node.op.kind is Kind.REDUCTION and is_its_reduction)
        if frame.feeds_back or not fits or (root is not own and root.node.op.hand_schedule):
            raise Refusal("a hand schedule does not cover both")


def _accept(roots: Sequence[Root], target: Target) -> tuple[str, Frame]:
    if any(root.node.op.scaled_block for root in roots):
        return "quantize", _quantizing(roots)
    by_kind = {kind: [r for r in roots if r.node.op.kind is kind] for kind in Kind}
    if by_kind[Kind.CONSTRAINED]:
        return "greedy", _greedy(roots, by_kind[Kind.CONSTRAINED])
    if not by_kind[Kind.REDUCTION]:
        return "pointwise", _frame(roots, everywhere(max(root.size for root in roots)))

    kept = {root.rows for root in by_kind[Kind.REDUCTION]}
    space = max(kept, key=lambda pattern: pattern[0][1])
    crossed = len(kept) > 1
    if crossed and (len(space) != 2 or kept != {space, complement(space)}):
        raise Refusal("the reductions are over different axes")
    frame = _frame(roots, space)
    sums = sum(root.rows != space for root in by_kind[Kind.REDUCTION])
    if sums * frame.columns > COLUMN_SUMS_PER_BLOCK * target.largest_cluster:
        raise Refusal("the sums over rows would not fit in registers")
    if frame.feeds_back and _leaves_device_idle(roots, frame, target):
        raise Refusal("the rows are too long and too few to give each to one block")
    return "normalization" if frame.feeds_back or crossed else "reduction", frame


def _leaves_device_idle(roots: Sequence[Root], frame: Frame, target: Target) -> bool:
    """Whether the rows are few, and so long that their blocks must read them again and again."""
    if frame.space[-1][1] or any(root.reads_across for root in roots):
        is_long = frame.columns > LONG_STRIDED_ROW * target.largest_cluster
        return is_long and frame.rows < 32 * target.multiprocessors
    held = {t for root in roots for t in root.reads if t.size * 2 >= frame.size}
    nbytes = frame.columns * sum(tensor.dtype.itemsize for tensor in held)
    fits = 0 < nbytes <= target.shared_bytes * target.largest_cluster * 7 // 8
    return frame.columns > LONG_ROW and frame.rows < target.multiprocessors and not fits


def _quantizing(roots: Sequence[Root]) -> Frame:
    """Up to two roundings of matrices of one shape, and pointwise ops over the same elements."""
    rounding = [root.node for root in roots if root.node.op.scaled_block]
    if len({node.inputs[0].shape for node in rounding}) > 1:
        raise Refusal("the iteration spaces differ")
    if len(rounding) > 2:
        raise Refusal("more than two roundings to FP8 would not fit in registers")
    results, full = {t for node in rounding for t in node.outputs}, rounding[0].inputs[0].size
    for root in roots:
        op = root.node.op
        if (op.kind is not Kind.POINTWISE and not op.scaled_block) or op.hand_schedule:
            raise Refusal("rounding to FP8 shares its kernel with pointwise ops only")
        if not results.isdisjoint(root.reads):
            raise Refusal("what is rounded to FP8 can only be read from memory")
    return _frame(roots, everywhere(full))


def _greedy(roots: Sequence[Root], constrained: Sequence[Root]) -> Frame:
    space = constrained[0].rows
    frame = Frame(space, ())
    for root in roots:
        if root.node.op.kind is not Kind.POINTWISE:
            own = frame.with_columns(root.size // frame.rows)
            if root.size % frame.rows or coalesce(root.rows) != coalesce(own):
                raise Refusal("the constrained and reduced axes differ")
    any_width, is_strided = True, space[-1][0] > 1
    for node in (root.node for root in constrained):
        others = [root.node for root in roots if root.node is not node]
        if node.op.scatters or (node.op.scans and (is_long(node) or is_strided or node.inputs[1:])):
            if any(other.op.kind is not Kind.POINTWISE for other in others):
                raise Refusal(f"this {node.op.name} shares its kernel with pointwise ops only")
            any_width = False
        elif is_long(node) and others:
            raise Refusal("a sort of long rows takes several kernels")
    return _frame(roots, space, any_width)


def is_long(node: Node) -> bool:
    """Whether it is a constrained op whose rows are more than one block can hold."""
    shape, axes = node.op.iteration(node)
    return node.op.kind is Kind.CONSTRAINED and shape[axes[0]] > LONGEST_HELD


def _frame(roots: Sequence[Root], space: Pattern, any_width: bool = False) -> Frame:
    """Each root's level, if all read each other only at their own row and column."""
    frame = Frame(space, ())
    full = frame.size
    levels: dict[Tensor, Level] = {}
    reduced: set[Tensor] = set()  # what depends on a reduction of its row
    feeds_back = False
    for root in roots:
        kind, sources = root.node.op.kind, [t for t in root.reads if t in levels]
        width, rest = divmod(root.size, frame.rows)
        if root.size == full or (any_width and not rest and width > 1):
            level = Level.ELEMENT
        elif kind is Kind.POINTWISE and sources and levels[sources[0]] is not Level.ELEMENT:
            level = levels[sources[0]]
        else:
            raise Refusal("the iteration spaces differ")

        for source in sources:
            if levels[source] is level:
                aligned = source.size == root.size, everywhere(root.size)
            else:
                aligned = (
                    (levels[source], level) == (Level.ROW, Level.ELEMENT),
                    coalesce(frame.with_columns(width)),
                )
            if not aligned[0] or root.reads[source] != {aligned[1]}:
                raise Refusal("a result would be read at other positions than it is computed at")
        follows = not reduced.isdisjoint(sources)
        feeds_back |= follows and level is Level.ELEMENT

        result = root.node.outputs[0]
        if kind is Kind.REDUCTION:
            across = not any_width and root.rows != space
            level = Level.COLUMN if across else Level.ROW
        elif kind is Kind.CONSTRAINED and any_width and result.size == size_of(space):
            level = Level.ROW
        levels.update(dict.fromkeys(root.node.outputs, level))
        if follows or (kind is Kind.REDUCTION and level is Level.ROW):
            reduced.update(root.node.outputs)
    return Frame(space, tuple(levels[root.node.outputs[0]] for root in roots), feeds_back)
