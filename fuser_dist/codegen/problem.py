"""`Problem`: what a scheduler is given."""

from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.codegen.indexer import Indexer
from fuser_dist.codegen.launch import Prologue
from fuser_dist.codegen.meeting import Errand
from fuser_dist.codegen.patterns import Pattern
from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.index import Index, reindex, unflatten
from fuser_dist.ir.layout import Layout
from fuser_dist.ir.target import Target


class Problem(NamedTuple):
    segment: Segment
    layouts: Sequence[Layout]  # of the inputs, then the outputs
    target: Target
    in_place: tuple[int, ...] = ()  # the outputs that overwrite inputs, and those inputs
    renewed: tuple[int, ...] = ()  # the inputs that lie exactly where the first output does
    errand: Errand | None = None  # a transfer that a `matmul` kernel makes too
    prologue: Prologue | None = None

    def indexer(self, width: int) -> Indexer:
        return Indexer(self.segment, self.layouts, width, self.in_place, self.prologue)

    @property
    def first_scratch(self) -> int:
        return len(self.layouts)


def element_at(space: Pattern, row: Index, column: Index, shape: Shape) -> tuple[Index, ...]:
    """The index, in a tensor of `shape` that fills `space`, of one column of one row."""
    digits = {
        flag: iter(unflatten(index, [extent for extent, present in space if present == flag]))
        for flag, index in ((True, row), (False, column))
    }
    return reindex([next(digits[present]) for _, present in space], [n for n, _ in space], shape)
