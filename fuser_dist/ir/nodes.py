"""Immutable nodes and tensors, and `Op`, the declaration that every op fills in.

Programs and cached plans share nodes, so a pass makes new ones and never changes one. Their
attributes are `Final`: mypy rejects an assignment, and planning pays nothing for the check.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Any, ClassVar, Final, NamedTuple, Protocol

import numpy as np

from fuser_dist.errors import TraceError
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.factors import Rule, Shape
from fuser_dist.ir.index import Index
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.recipes import Recipe
from fuser_dist.mesh.sharding import Sharding

Type = tuple[Shape, DType]


class Kind(Enum):
    VIEW = "view"  # renames elements
    POINTWISE = "pointwise"  # each result element can be computed alone
    REDUCTION = "reduction"
    CONSTRAINED = "constrained"  # needs a whole axis at once: sort, scan, scatter
    LIBRARY = "library"
    COLLECTIVE = "collective"
    CONSTANT = "constant"  # data that the plan carries


class Scope(NamedTuple):
    """The part of the program that a node belongs to.

    Forward is `phase` 0, and each pullback opens the next. Each checkpoint is a `region`, and 0 is
    outside them all. A `derived` node is part of a gradient, and so is not the user's own.
    `narrow_sums` is the option of the jitted function in which it, or its forward op, was traced.
    """

    phase: int = 0
    region: int = 0
    derived: bool = False
    narrow_sums: bool = False


class Tensor:
    """An input, or one result of a node. It has a sharding once that is decided."""

    __slots__ = ("dtype", "node", "shape", "sharding")

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        sharding: Sharding | None = None,
        node: "Node | None" = None,
    ) -> None:
        self.shape: Final = shape
        self.dtype: Final = dtype
        self.sharding: Final = sharding
        self.node: Final = node

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def shard_bytes(self) -> int:
        """The most that one rank holds."""
        return math.prod(self.placed.largest_shape()) * self.dtype.itemsize

    @property
    def op(self) -> "Op | None":
        return None if self.node is None else self.node.op

    @property
    def placed(self) -> Sharding:
        """The sharding, where it must be known."""
        assert self.sharding is not None
        return self.sharding

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


class Node:
    """An op applied to tensors. Its `line` of source is for messages, and decides nothing."""

    __slots__ = ("inputs", "line", "op", "outputs", "scope")

    def __init__(
        self,
        op: "Op",
        inputs: tuple[Tensor, ...],
        line: str,
        scope: Scope,
        types: Sequence[Type],
        shardings: Sequence[Sharding | None] | None = None,
    ) -> None:
        self.op: Final = op
        self.inputs: Final = inputs
        self.line: Final = line
        self.scope: Final = scope
        outputs: list[Tensor] = []
        for shape, dtype in types:
            sharding = shardings[len(outputs)] if shardings else None
            outputs.append(Tensor(shape, dtype, sharding, self))
        self.outputs: Final = tuple(outputs)

    @property
    def rule(self) -> Rule:
        return _rule(self.op, tuple([tensor.shape for tensor in self.inputs]))


@lru_cache(maxsize=8192)
def _rule(op: "Op", shapes: tuple[Shape, ...]) -> Rule:
    return op.rule(*shapes)


class Shard(NamedTuple):
    """One rank's view of a sharded node."""

    node: Node
    rank: int

    @property
    def shape(self) -> Shape:
        """The local shape of the first result."""
        return self.node.outputs[0].placed.local_shape(self.rank)

    def operand_blocks(self, operand: int, axis: int) -> np.ndarray:
        return self.node.inputs[operand].placed.blocks(axis, self.rank)

    def result_blocks(self, axis: int) -> np.ndarray:
        return self.node.outputs[0].placed.blocks(axis, self.rank)


class Stretches(NamedTuple):
    """Positions of operands along `axis`, end to end. A part names its operand by number."""

    axis: int
    parts: tuple[tuple[int, range], ...]


class Running(NamedTuple):
    """What a scan does: it combines along `axis`, from the end if `reverse`."""

    axis: int
    combine: str
    reverse: bool


class Reader(Protocol):
    """What code generation offers an op for stating one element of its result."""

    def read(self, tensor: Tensor, index: Sequence[Index]) -> Any:
        """The value of `tensor` at `index`."""

    def compute(self, template: str, dtype: DType, *operands: Any) -> Any:
        """A CUDA expression, with `{0}`, `{1}`, ... for the operands."""

    def rounded(self, value: Any, dtype: DType) -> Any:
        """`value` as it would be after a store as `dtype`."""

    def constant(self, node: Node) -> Any:
        """The `value` of the node's op, as a kernel argument."""

    def integer(self, index: Index) -> Any:
        """An index as an int64 value."""

    def as_index(self, value: Any, extent: int) -> Index:
        """A value known to lie below `extent`, as an index."""

    def choose(self, test: Index, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        """`yes()` where `test >= 0`, else `no()`. Each reads memory only where it is chosen."""

    def checked(self, value: Any, low: int, high: int, node: Node) -> Any:
        """`value`, which is reported to the host unless `low <= value < high`."""

    def random(self, bits: int, seed: Any, stream: Any, position: Any) -> Any:
        """The Philox bits of one element."""


@dataclass(frozen=True)
class Op:
    """An op with its static attributes. A subclass states everything about it in one place."""

    kind: ClassVar[Kind] = Kind.POINTWISE
    has_effect: ClassVar[bool] = False  # it runs even if nothing reads its results
    # Whether `local` copes with empty tensors. If not, it is skipped: empty operands give the
    # identity of the rule's `combine`.
    fills_empty: ClassVar[bool] = False
    # Whether it only says how its first operand should lie. If so, it has `target_sharding`.
    sets_sharding: ClassVar[bool] = False
    # Whether backward must see the very bits that its first operand had in forward. A value that
    # is computed again in another kernel may round differently.
    needs_same_bits: ClassVar[bool] = False
    # Whether a constrained op runs over its result, and reads its operands anywhere.
    scatters: ClassVar[bool] = False
    scans: ClassVar[bool] = False  # whether a constrained op can take its axis a stretch at a time
    # Whether, of the ranks' parts of a pending sum, only one holds each value and the rest zeros.
    looks_up: ClassVar[bool] = False
    # Whether it may raise a `FuserError` for the data of one rank. The others then raise it too.
    can_fail: ClassVar[bool] = False
    rereads: ClassVar[bool] = False  # each element of its operands is read for many of its result
    ends_kernel: ClassVar[bool] = False  # its result is stored, and only later kernels read it
    casts: ClassVar[bool] = False  # it gives its operand's values in another dtype
    # Whether element i of its result, counted row by row, is element i of its first operand.
    keeps_order: ClassVar[bool] = False
    branches: ClassVar[bool] = False  # each element comes from one operand, chosen by its position

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def exact(self) -> bool:
        """Whether half-precision operands are rounded first, though a kernel holds float32."""
        return False

    @property
    def cost(self) -> int:
        """Roughly the instructions that one element takes."""
        return 0 if self.kind is Kind.VIEW else 1

    @property
    def structure(self) -> Hashable:
        """What of it shapes a kernel's source. The rest reaches the kernel as arguments."""
        return self

    @property
    def fill(self) -> bool | int | float | None:
        """If it has no operands, and all its elements are one number: that number."""
        return None

    @property
    def ramp(self) -> Layout | None:
        """If it has no operands, and counts positions: the layout whose offsets are its values."""
        return None

    @property
    def template(self) -> str | None:
        """If it is a plain function of broadcast operands: its CUDA expression of `{0}`, ..."""
        return None

    @property
    def is_addition(self) -> bool:
        """Whether its result is the sum of its two operands."""
        return False

    @property
    def is_total(self) -> bool:
        """Whether its result is the sum of its operand over whole axes."""
        return False

    @property
    def indexed_axis(self) -> int | None:
        """If its second operand has positions in its first, axis for axis: the axis of those."""
        return None

    @property
    def permutation(self) -> tuple[int, ...] | None:
        """If it only reorders axes: the operand's axis for each axis of the result."""
        return None

    @property
    def scaled_block(self) -> Shape | None:
        """If it rounds matrices to FP8: the rows and the columns that share a scale."""
        return None

    @property
    def hand_schedule(self) -> Recipe | None:
        """The loop domain that the user gave its kernel."""
        return None

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        """The shape and dtype of each result."""
        raise NotImplementedError

    def rule(self, *shapes: Shape) -> Rule:
        """The factor rule for operands of these shapes."""
        raise NotImplementedError

    def target_sharding(self, *operands: Sharding) -> Sharding:
        """How the result of an op that `sets_sharding` lies, given how its operands do."""
        raise NotImplementedError

    def linear_in(self, node: Node) -> tuple[int, ...]:
        """The operands that may all be pending sums, which makes the result one."""
        return ()

    def in_float32(self) -> "Op":
        """The op that gives float32 in place of half precision, for a sum across ranks.

        An op whose result has its operand's dtype, or that has no such form, stays as it is.
        """
        return self

    def numpy(self, *arrays: np.ndarray) -> Any:
        """The meaning: one array, or a tuple of them. Half precision comes as float32."""
        raise NotImplementedError

    def element(self, reader: Reader, node: Node, index: Sequence[Index]) -> Any:
        """The CUDA value of one result element of a view or a pointwise op."""
        raise NotImplementedError

    def iteration(self, node: Node) -> tuple[Shape, tuple[int, ...]]:
        """The shape that a kernel runs over for it, and the axes of that which it needs at once."""
        return node.outputs[0].shape, ()

    def layout(self, shape: Shape) -> Layout | None:
        """How its result, of that shape, must lie in memory. None leaves it to the compiler."""
        return None

    def composite(self, *inputs: Tensor) -> Sequence[Tensor] | None:
        """The op in terms of others, for where no library has a kernel for it."""
        return None

    def gradient(
        self, cotangents: Sequence[Any], inputs: Any, outputs: Any
    ) -> Sequence[Any] | None:
        """Each operand's cotangent or None, over `TensorView`s; it may still be broadcast.

        None in place of them all has the `composite` differentiated.
        """
        raise TraceError(f"{self.name} has no gradient")

    def local(self, shard: Shard, *inputs: Tensor) -> "Op | Sequence[Tensor]":
        """What one rank applies to its parts of the operands: an op, or results built here."""
        return self

    def on_chunk(self, shape: Shape) -> "Op | None":
        """The op that makes a chunk of its result, of `shape`, from chunks of its operands.

        A chunk holds any positions of an axis in any order, so an op that tells positions apart
        gives None, and is never pipelined.
        """
        return None

    def shortlist(self, node: Node, ranks: Sequence[int]) -> "tuple[int, Op, Op] | None":
        """A way around gathering a whole axis, given how many ranks share each operand axis.

        It is the axis, an op that each rank applies to its part, and an op that finishes from
        the gathered results of the first.
        """
        return None

    def stretches(self, node: Node) -> Stretches | None:
        """What its result consists of, if it only picks and joins positions of one axis.

        Then only the positions that change owner travel, whatever its rule says.
        """
        return None

    @property
    def running(self) -> Running | None:
        """If it is a scan. Then only each rank's total travels, whatever its rule says."""
        return None

    def view(self, layout: Layout) -> Layout | None:
        """The layout of a view's result, given its operand's, if strides can say it."""
        return None

    def unview(self, layout: Layout, shape: Shape) -> Layout | None:
        """The layout that a view's operand needs for the result to have `layout`."""
        return None

    def slots(self, node: Node, layout: Layout) -> Sequence[Layout] | None:
        """Where each operand lies in a result with `layout`, if the op only sets them side by side.

        The operands' producers may then write straight into the result, and the op needs no kernel.
        """
        return None

    def accepts(self, layout: Layout, dtype: DType, result: int | None) -> bool:
        """Whether a library or collective can read this layout, or write it as that result."""
        return layout.is_dense

    def __str__(self) -> str:
        shown = [f for f in dataclasses.fields(self) if f.repr]
        attributes = ", ".join(f"{f.name}={getattr(self, f.name)}" for f in shown)
        return f"{self.name}<{attributes}>" if attributes else self.name

    def accepts_operand(self, operand: int, layout: Layout, dtype: DType) -> bool:
        """For an op whose operands differ in that."""
        return self.accepts(layout, dtype, None)
