"""`Transfer`: one call of a transport, on dense local buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fuser_dist.ir.dtypes import DType
from fuser_dist.ir.factors import Shape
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
    origin: Node | None = field(default=None, repr=False, compare=False)  # in the global program

    @property
    def name(self) -> str:
        return self.routine

    def infer(self, *inputs: Tensor) -> Sequence[Type]:
        return [(shape, self.dtype) for shape in self.shapes]
