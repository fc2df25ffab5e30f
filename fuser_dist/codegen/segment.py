"""`Segment`: the nodes of one generated kernel, and how they share its iteration space."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from fuser_dist.codegen.patterns import Pattern, coalesce, size_of
from fuser_dist.ir.nodes import Kind, Node, Tensor


class Root(NamedTuple):
    """A node that a kernel computes once for each element, with all that is inlined into it.

    `reads` has the roots and the tensors in memory that it reads, each with its patterns over the
    root's `size` iterations.
    """

    node: Node
    inlined: tuple[Node, ...]
    reads: Mapping[Tensor, frozenset[Pattern | None]]
    # Whether a reduction's operand is contiguous on an axis that it keeps.
    reads_across: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.node.op.iteration(self.node)[0])

    @property
    def rows(self) -> Pattern:
        """For a reduction or a constrained op: the axes that it keeps apart."""
        shape, axes = self.node.op.iteration(self.node)
        if self.node.op.kind is Kind.REDUCTION:
            return coalesce((n, i not in axes) for i, n in enumerate(shape))
        (axis,) = axes
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        return ((before, True), (shape[axis], False), (after, True))


class Level(Enum):
    """What a root's result varies with."""

    ELEMENT = "element"
    ROW = "row"
    COLUMN = "column"


class Frame(NamedTuple):
    """An iteration space of rows, the present runs of `space`, by columns, the others.

    In a greedy kernel, tensors may have other numbers of columns than `space` has.
    """

    space: Pattern
    levels: tuple[Level, ...]  # of each root
    feeds_back: bool = False  # whether elements are computed from their row's reductions

    @property
    def rows(self) -> int:
        return size_of(self.space)

    @property
    def columns(self) -> int:
        return size_of(self.space, False)

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def with_columns(self, columns: int) -> Pattern:
        if columns == self.columns:
            return self.space
        return tuple((extent if present else columns, present) for extent, present in self.space)


@dataclass(frozen=True, eq=False)
class Segment:
    scheduler: str
    frame: Frame
    roots: tuple[Node, ...]
    nodes: tuple[Node, ...]  # the roots and what is inlined into them, in order
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    in_step: frozenset[Tensor]  # the inputs of which each element is read by its own iteration only
    refusals: tuple[str, ...]  # why neighbours were not taken in
