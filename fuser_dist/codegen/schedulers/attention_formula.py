"""An attention's mask and bias as CUDA: at one score, and as bounds over a tile of scores."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.launch import Number
from fuser_dist.codegen.printer import Printer
from fuser_dist.codegen.segment import Segment
from fuser_dist.codegen.values import LANE, Value, stored_type, value_type
from fuser_dist.ir.dtypes import BOOL, INT32, INT64, DType, compute_dtype
from fuser_dist.ir.index import ZERO, Index, Var, dot
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.nodes import Node, Tensor
from fuser_dist.ops.pointwise import broadcast_index

# The members of `Spot` and `Area` in attention_survey.cuh. The last three change within a tile.
_AXES = "batch", "key_head", "member", "query", "key"
_OF_QUERIES, _OF_KEYS = frozenset(["member", "query"]), frozenset(["key"])

# The ops that `Range` has, by their names. Those of the second kind need truth values.
_ON_RANGES = {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "where"}
_ON_RANGES |= {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
_ON_TRUTHS = {
    **dict.fromkeys(["logical_and", "bitwise_and"], "minimum"),
    **dict.fromkeys(["logical_or", "bitwise_or"], "maximum"),
    **dict.fromkeys(["logical_xor", "bitwise_xor"], "not_equal"),
    **dict.fromkeys(["logical_not", "bitwise_invert"], "logical_not"),
}
# Ops whose extremes lie where their operands have theirs.
_AT_CORNERS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "maximum": max,
    "minimum": min,
}


class FormulaIndexer(Indexer):
    """Positions are int64, which takes twice the instructions. Where they fit 32 bits whatever
    the data, it computes them so."""

    def __init__(self, segment: Segment, layouts: Sequence[Layout]) -> None:
        super().__init__(segment, layouts, 2)
        self._iterations = 2**63  # each element is read again for other heads
        self._extremes: dict[Tensor, tuple[int, int] | None] = {}

    def scalar(self, value: Any, dtype: DType) -> Value:
        """A number as an argument of the kernel."""
        bits = int.from_bytes(np.array(value).astype(dtype).tobytes(), "little", signed=True)
        return self.parameter(stored_type(dtype), Number(bits, dtype), ("scalar", bits, dtype))

    def constant(self, node: Node) -> Value:
        return self.scalar(node.op.fill, compute_dtype(node.outputs[0].dtype))

    def _element(self, node: Node, index: Sequence[Index]) -> Value:
        op, (result,) = node.op, node.outputs
        if result.dtype != INT64 or op.casts or not self._narrow_extremes(result):
            return super()._element(node, index)
        if op.fill is not None:
            value = self.scalar(op.fill, INT32)
        elif ramp := op.ramp:
            start = self.scalar(ramp.offset, INT32)
            value = self.make("{0} + {1}", "int", start, self.position(dot(index, ramp.strides)))
        else:
            assert op.template is not None
            wide = [self.read(t, broadcast_index(index, t.shape)) for t in node.inputs]
            operands = [self.make("{0}", "int", own) for own in wide]
            if divisor := _divisor(node):
                operands[1] = self.named(str(divisor))
            value = self.make(op.template, "int", *operands)
        return self.make("{0}", "int64", value)

    def _narrow_extremes(self, tensor: Tensor) -> tuple[int, int] | None:
        """The least and the greatest value that a tensor can have, if both fit 32 bits."""
        if tensor not in self._extremes:
            values = self._corners(tensor) if _is_whole(tensor) else []
            fits = values and min(values) >= -(2**31) and max(values) < 2**31
            self._extremes[tensor] = (min(values), max(values)) if fits else None
        return self._extremes[tensor]

    def _corners(self, tensor: Tensor) -> list[int]:
        node, op = tensor.node, tensor.op
        if op and op.fill is not None:
            return [int(op.fill)]
        if op and op.ramp:
            return list(op.ramp.span)
        if tensor.dtype != INT64:
            limits = None if tensor.dtype == BOOL else np.iinfo(tensor.dtype)
            return [limits.min, limits.max] if limits else [0, 1]
        if not (node and op and (op.casts or op.template)):
            return []
        operands = [own for own in map(self._narrow_extremes, node.inputs) if own]
        if len(operands) < len(node.inputs):
            return []
        if op.name in _AT_CORNERS:
            return [_AT_CORNERS[op.name](*corner) for corner in itertools.product(*operands)]
        if divisor := _divisor(node):
            return (
                [0, divisor - 1] if op.name == "remainder" else [n // divisor for n in operands[0]]
            )
        if op.name == "abs":
            return [0, *map(abs, operands[0])]
        is_choice = op.name == "where" or op.casts
        return [n for own in operands[-2:] for n in own] if is_choice else []


def _is_whole(tensor: Tensor) -> bool:
    return tensor.dtype.kind in "biu"


def _divisor(node: Node) -> int:
    """Of a division by a positive constant, which is far quicker if the source names it."""
    by = node.inputs[1].op if node.op.name in ("floor_divide", "remainder") else None
    return max(int(by.fill), 0) if by and by.fill else 0


class Spots:
    """Reads tensors [batch, head, query, key] at a `Spot`, and prints functions of one."""

    def __init__(
        self, indexer: FormulaIndexer, extents: Sequence[int], pairs: bool = False
    ) -> None:
        """`extents` has one for each member of a `Spot`. With `pairs`, two neighbouring keys are
        one vector, whose load the compiler shares between them."""
        self.indexer, self._pairs = indexer, pairs
        batch, key_head, member, query, key = (
            Index.of(Var(f"at.{axis}", n, loops=[axis])) if n > 1 else ZERO
            for axis, n in zip(_AXES, extents, strict=True)
        )
        if pairs:
            key = Index.of(Var("at.pair", extents[4] // 2, loops=["key"])) * 2 + indexer.lanes()
        self.index = batch, key_head * extents[2] + member, query, key

    def read(self, tensor: Tensor) -> Value:
        return self.indexer.read(tensor, broadcast_index(self.index, tensor.shape))

    def function(self, out: Printer, name: str, parameters: str, *lines: tuple[str, Value]) -> None:
        """Prints a lambda. Each of its lines has a place for one value."""
        with out.scope(f"const auto {name} = [&]({parameters})", [*_AXES, LANE]):
            out.line(*[f"const int {LANE} = at.lane;"] * self._pairs)
            for line, value in lines:
                out.line(line.format(out.name(value)))
        out.line(";")


class Bounds:
    """Bounds a mask over a tile, by interval arithmetic.

    Positions have their bounds at the tile's corners. Any other part that changes only with the
    query, or only with the key, is a *term*: a survey finds its bounds in one pass along that side.
    """

    def __init__(self, spots: Spots, mask: Tensor | None) -> None:
        self.spots, self.indexer = spots, spots.indexer
        self.of_queries: list[Value] = []
        self.of_keys: list[Value] = []
        self.has_unknowns = False  # parts that it cannot bound, such as a stored mask
        self._known: dict[Tensor, Value] = {}
        self._from_corners: dict[Tensor, bool] = {}
        self.keeps = spots.read(mask) if mask else self.indexer.named("true")
        self.value = self._bound(mask) if mask else self._point(self.keeps)

    @property
    def needs_survey(self) -> bool:
        return bool(self.of_queries or self.of_keys or self.has_unknowns)

    def _range(self, form: str, *operands: Value) -> Value:
        return self.indexer.make(form, "Range", *operands, loops=["key"])

    def _point(self, value: Value) -> Value:
        return self._range("Range::of({0})", value)

    def _sides(self, tensor: Tensor) -> list[frozenset[str]]:
        return [side for side in (_OF_QUERIES, _OF_KEYS) if side & self.spots.read(tensor).loops]

    def _follows_from_corners(self, tensor: Tensor) -> bool:
        if tensor not in self._from_corners:
            node = tensor.node
            self._from_corners[tensor] = (
                not self._sides(tensor)
                or bool(node and node.op.ramp)
                or bool(node and _rule(node) and all(map(self._follows_from_corners, node.inputs)))
            )
        return self._from_corners[tensor]

    def _bound(self, tensor: Tensor) -> Value:
        if tensor not in self._known:
            self._known[tensor] = self._new_bound(tensor)
        return self._known[tensor]

    def _new_bound(self, tensor: Tensor) -> Value:
        node, sides, value = tensor.node, self._sides(tensor), self.spots.read(tensor)
        if not sides:
            return self._point(value)
        if node and node.op.ramp:
            return self._of_positions(node.op.ramp)
        if len(sides) == 1 and not self._follows_from_corners(tensor):
            name = "of_keys" if sides == [_OF_KEYS] else "of_queries"
            getattr(self, name).append(value)
            return self._range(f"{name}[{len(getattr(self, name)) - 1}]")
        typed = f".as<{value_type(tensor.dtype)}>()"
        if node and (rule := _rule(node)):
            return self._range(rule + typed, *map(self._bound, node.inputs))
        self.has_unknowns = True
        return self._range("Range::all()" + typed)

    def _of_positions(self, ramp: Layout) -> Value:
        total = self._point(self.indexer.scalar(ramp.offset, INT64))
        index = dot(broadcast_index(self.spots.index, ramp.shape), ramp.strides)
        for atom, stride in index.terms.items():
            own = atom.key if atom.loops <= _OF_QUERIES | _OF_KEYS else f"Range::of({atom.key})"
            own = f"Range::multiply({own}, Range::of({stride}))" if stride != 1 else own
            total = self._range(f"Range::add({{0}}, {own})", total)
        return total


def _rule(node: Node) -> str | None:
    """The bounds of a node's result, with places for those of its operands."""
    op = node.op
    if not all(map(_is_whole, node.inputs + node.outputs)):
        return None
    if op.casts:
        return "{0}"
    name = op.name if op.template and op.name in _ON_RANGES else None
    if all(tensor.dtype == BOOL for tensor in node.inputs):
        name = _ON_TRUTHS.get(op.name, name)
    return name and f"Range::{name}({', '.join(f'{{{i}}}' for i in range(len(node.inputs)))})"
