"""The steps that an executor replays."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from fuser_dist.codegen.launch import Launch
from fuser_dist.codegen.segment import Segment
from fuser_dist.ir.nodes import Kind, Node
from fuser_dist.plan.buffers import Place
from fuser_dist.plan.transfer import Transfer


@dataclass(eq=False)
class Kernel:
    """A generated kernel, or a call of a library.

    A generated one reads its segment's inputs and writes its outputs; `launch` numbers these,
    then the `scratch`, in that order. On the `cpu` backend there is no launch.
    """

    scheduler: str
    work: Segment | Node
    reads: tuple[Place, ...]
    writes: tuple[Place, ...]
    launch: Launch | None = None
    scratch: tuple[Place, ...] = ()
    spare_multiprocessors: int = 0  # that it should leave to a transfer which runs beside it

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.work.nodes if isinstance(self.work, Segment) else (self.work,)

    @property
    def line(self) -> str:
        return self.nodes[-1].line

    @property
    def is_library(self) -> bool:
        return isinstance(self.work, Node)

    @cached_property
    def label(self) -> str:
        """What it computes, in a few words."""
        if isinstance(self.work, Node):
            return str(self.work.op).partition("<")[0]
        names = [
            node.op.name for node in self.nodes if node.inputs and node.op.kind is not Kind.VIEW
        ]
        return " ".join(dict.fromkeys(names or [self.nodes[-1].op.name]))

    @property
    def source(self) -> str | None:
        return self.launch.source if self.launch else None

    @property
    def vector_width(self) -> int | None:
        return self.launch.vector_width if self.launch else None

    @property
    def places(self) -> tuple[Place, ...]:
        return self.reads + self.writes + self.scratch


@dataclass(eq=False)
class Start:
    """Starts a transfer on the communication stream, after all compute steps before it."""

    transfer: Transfer
    reads: tuple[Place, ...]
    writes: tuple[Place, ...]
    line: str

    @property
    def places(self) -> tuple[Place, ...]:
        return self.reads + self.writes


@dataclass(eq=False)
class Wait:
    """Holds up the compute steps after it until a transfer is done."""

    start: Start

    @property
    def places(self) -> tuple[Place, ...]:
        return self.start.places

    @property
    def line(self) -> str:
        return self.start.line


Step: TypeAlias = Kernel | Start | Wait
