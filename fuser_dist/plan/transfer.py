"""`Transfer`: one call of a transport, on dense local buffers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from fuser_dist.codegen.peers import ONE_SHOT
from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.factors import Shape
from fuser_dist.ir.layout import VECTOR_BYTES, Layout
from fuser_dist.ir.nodes import Kind, Node, Op, Tensor, Type


@dataclass(frozen=True)
class Transfer(Op):
    """`routine` names a method of the transport.

    "exchange" sends operand i to `sends[i]` and gets result i from `receives[i]`. The others work
    among `group`, in its order; the root of a "broadcast" or a "reduce" comes first in it.
    """

    kind = Kind.COLLECTIVE
    has_effect = True
    routine: str
    shapes: tuple[Shape, ...]
    dtype: DType
    group: tuple[int, ...] = field(default=(), repr=False)
    combine: str = "sum"
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    meeting: str = field(default="", repr=False)  # as `Collective.meeting`
    share: float = field(default=1.0, repr=False)  # of its rows, that are expected to travel
    origin: Node | None = field(default=None, repr=False, compare=False)  # in the global program

    @property
    def name(self) -> str:
        return self.routine

    @property
    def whole_bytes(self) -> int:
        """Of the larger buffer of an all-gather, a reduce-scatter or an all-reduce."""
        parts = len(self.group) if self.routine == "reduce_scatter" else 1
        return math.prod(self.shapes[0]) * parts * self.dtype.itemsize

    def through_peers(self, meeting: str) -> "Transfer":
        """With that `meeting`, if its kernel takes these sizes. The members all judge alike."""
        parts = 1 if self.routine == "allreduce" else len(self.group)
        fits = meeting == ONE_SHOT or self.whole_bytes // parts % VECTOR_BYTES == 0
        return replace(self, meeting=meeting) if meeting and self.whole_bytes and fits else self

    def accepts(self, layout: Layout, dtype: DType, result: int | None) -> bool:
        aligned = layout.offset * dtype.itemsize % VECTOR_BYTES == 0
        return layout.is_dense and (aligned or not self.meeting)

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(shape, self.dtype) for shape in self.shapes]
